"""Sending a labelled set through a graph. The runs are ordinary ones, whose ids carry the batch's name."""

from decimal import Decimal

import msgspec

from sluiceway.evals.pacing import Pacer, Progress
from sluiceway.evals.selection import Selection, batch_prefix
from sluiceway.graph.codec import as_text
from sluiceway.graph.runtime import Runtime
from sluiceway.policy.authority import Authority
from sluiceway.policy.identity import Tags
from sluiceway.store.errors import SluicewayError
from sluiceway.store.records.base import Json, new_id
from sluiceway.store.store import Store

_HOPELESS = {"budget_exceeded", "permission_denied", "price_unknown", "rate_limit_exceeded"}


class Plan(msgspec.Struct, frozen=True, kw_only=True):
    name: str
    tenant: str
    graph: str
    version: str
    router_only: bool = False
    concurrency: int = 8
    max_cost: Decimal | None = None
    resume: bool = False

    @property
    def selection(self) -> Selection:
        return Selection(tenant=self.tenant, batch=self.name)


class Batch(msgspec.Struct, kw_only=True):
    name: str
    inputs: int
    """Distinct ones. An input that the file repeats is run once."""
    earlier: int
    """Done before this resume."""
    ran: int = 0
    failed: int = 0
    last_failure: str | None = None
    paused: int = 0
    """Runs that asked for an approval or an answer. They are cancelled there, so that nobody acts on them."""
    left: int = 0
    cost_usd: Decimal = Decimal(0)
    stopped: str | None = None


async def run_batch(
    store: Store, authority: Authority, runtime: Runtime, plan: Plan, inputs: list[Json], progress: Progress
) -> Batch:
    keys = await store.keyring.of(plan.tenant)
    by_digest = {keys.digest("input", as_text(each)): each for each in inputs}
    done = await _done_earlier(store, plan)
    due = [each for digest, each in by_digest.items() if digest not in done]
    batch = Batch(name=plan.name, inputs=len(by_digest), earlier=len(by_digest) - len(due))
    prefix = batch_prefix(plan.name)
    pacer = Pacer(
        store.db,
        lambda call: call.tenant == plan.tenant and call.run_id.startswith(prefix),
        plan.concurrency,
        plan.max_cost,
    )

    async def send(value: Json) -> None:
        caller = await authority.admit(plan.tenant, Tags())
        caller = msgspec.structs.replace(caller, run_id=prefix + new_id("run"), run_named=True)
        run = await runtime.run(caller, plan.graph, value, version=plan.version, route_only=plan.router_only)
        if run.status == "waiting":
            batch.paused += 1
            await runtime.cancel(caller, run.id)
        if run.status == "failed":
            batch.failed, batch.last_failure = batch.failed + 1, run.error.message if run.error else None
        # A run that ends at its hop limit, say, is a result. Only an outage is a reason to give up.
        pacer.note(run.error.message if run.error and run.error.status == 502 else None)
        if run.error and run.error.code in _HOPELESS:
            pacer.stop(run.error.message)

    batch.ran = await pacer.each(due, send, progress)
    batch.left, batch.cost_usd, batch.stopped = len(due) - batch.ran, pacer.spent, pacer.stopped
    return batch


async def _done_earlier(store: Store, plan: Plan) -> set[str]:
    runs, parameters = plan.selection.query()
    rows = await store.warehouse.rows(
        f"SELECT input_digest, graph, version, status, reason FROM ({runs})", *parameters
    )
    if rows and not plan.resume:
        raise SluicewayError(f"There is already a batch `{plan.name}`. Add --resume, or choose another name.")
    if plan.resume and not rows:
        raise SluicewayError(f"The tenant `{plan.tenant}` has no batch `{plan.name}` to resume.")
    for row in rows:
        same_reach = row["status"] != "done" or (row["reason"] == "route_only") == plan.router_only
        if (row["graph"], row["version"]) != (plan.graph, plan.version) or not same_reach:
            reach = "with" if row["reason"] == "route_only" else "without"
            raise SluicewayError(
                f"The batch `{plan.name}` began on version {row['version']} of `{row['graph']}`,"
                f" {reach} --router-only. Resume it the same way, or start another."
            )
    return {row["input_digest"] for row in rows if row["status"] in ("done", "waiting", "cancelled")}
