"""The two versions of the team that the demo's config serves. Two members are remote A2A agents."""

from sluiceway import Remote
from sluiceway.demo.team import customer_service

# Both only read and advise, so after a crash they may safely get a task again.
_remote = Remote("order_lookup", idempotent=True), Remote("after_sales", idempotent=True)

by_model = customer_service(*_remote)
by_router = customer_service(*_remote, router="router")
