"""Storing the route that a run should have taken."""

from collections.abc import Sequence

from sluiceway.policy.authority import Authority
from sluiceway.policy.identity import Caller
from sluiceway.policy.model import LONGEST_NAME
from sluiceway.store.errors import bad_request, not_found
from sluiceway.store.records.base import append, now
from sluiceway.store.records.labels import Label
from sluiceway.store.store import Store

LONGEST_ROUTE = 100

_OWNER = """
    SELECT count(*) AS records, any_value(user_id) AS user_id FROM (
        SELECT user_id FROM run_updates WHERE tenant = $1 AND run_id = $2
        UNION ALL SELECT user_id FROM ledger WHERE tenant = $1 AND run_id = $2
    )"""


async def add_label(
    store: Store,
    tenant: str,
    run_id: str,
    expected: Sequence[str],
    source: str,
    *,
    authority: Authority,
    caller: Caller | None = None,
) -> Label:
    """Label one of a tenant's runs. With a `caller`, only a run of an end user whom that caller may see."""
    names = await storable(authority, tenant, expected)
    run_id = await authority.label(tenant, run_id)  # as it was masked when the run was tagged
    [run] = await store.warehouse.rows(_OWNER, tenant, run_id)
    if not run["records"] or (caller and not caller.may_see(run["user_id"])):
        raise not_found("run")
    label = Label(
        tenant=tenant, user_id=run["user_id"], run_id=run_id, expected=names, source=source, labelled_at=now()
    )
    await save_labels(store, [label])
    return label


async def storable(authority: Authority, tenant: str, route: Sequence[str]) -> list[str]:
    """A route's names, which anybody may have typed, bounded and masked."""
    if len(route) > LONGEST_ROUTE:
        raise bad_request(f"`expected` has more than {LONGEST_ROUTE} names.")
    if not all(0 < len(name.strip()) <= LONGEST_NAME for name in route):
        raise bad_request(f"Each name in `expected` must have 1 to {LONGEST_NAME} characters.")
    return [await authority.label(tenant, name.strip()) for name in route]


async def save_labels(store: Store, labels: Sequence[Label]) -> None:
    await store.db.write(lambda tx: append(tx, labels))
