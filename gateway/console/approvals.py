"""The inbox of paused runs."""

from typing import NamedTuple

import msgspec
from litestar import Response, get, post
from litestar.di import NamedDependency

from sluiceway.gateway.console.pages import page, redirect
from sluiceway.gateway.console.visits import Visit
from sluiceway.graph import runs
from sluiceway.graph.views import InboxItem
from sluiceway.store.errors import bad_request
from sluiceway.store.records.base import Json

SHOWN = 50
VERDICTS = {"approved": True, "rejected": False, "answered": None}


class Pending(NamedTuple):
    item: InboxItem
    run_id: str
    """The run in the ledger, which a run's second graph shares with its first."""
    details: Json


@get("/approvals")
async def show_inbox(visit: NamedDependency[Visit]) -> Response[str]:
    return await page(visit, "approvals.html", approvals=await pending(visit, visit.tenant))


@post("/approvals")
async def decide(visit: NamedDependency[Visit]) -> Response[str]:
    form = await visit.form()
    tenant, run_id, approval, verdict = (form.get(name, "") for name in ("tenant", "run", "id", "verdict"))
    if verdict not in VERDICTS:
        raise bad_request(f"`verdict` must be one of {', '.join(VERDICTS)}.")
    await visit.gateway.runtime.decide(
        await visit.viewer.as_caller(visit.gateway, tenant),
        run_id,
        approval,
        approve=VERDICTS[verdict],
        answer=form.get("answer") or None,
        wait=False,
    )
    return redirect(visit.here(done=verdict))


async def pending(visit: Visit, tenant: str | None) -> list[Pending]:
    items = await visit.gateway.runtime.inbox(tenant, SHOWN)
    rows = await visit.gateway.store.db.read(
        lambda tx: [runs.find(tx, item.tenant, item.run_id) for item in items]
    )
    return [
        Pending(item, row.run_id, msgspec.json.decode(item.details))
        for item, row in zip(items, rows, strict=True)
        if row
    ]
