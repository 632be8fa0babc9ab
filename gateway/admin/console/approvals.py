"""The inbox of paused runs and held tool calls."""

import contextlib
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

import msgspec
from litestar import Response, get, post
from litestar.di import NamedDependency

from sluiceway.evals.recordings import RunKey, masked_texts
from sluiceway.gateway.admin.console.pages import page, redirect
from sluiceway.gateway.admin.console.run_rows import add_names
from sluiceway.gateway.admin.console.visits import Visit
from sluiceway.graph.storage import runs
from sluiceway.graph.views import InboxItem
from sluiceway.redaction.placeholders import PLACEHOLDER
from sluiceway.store.errors import Refusal, bad_request
from sluiceway.store.records.base import Json
from sluiceway.store.summaries import narrow_to_runs
from sluiceway.store.warehouse import WarehouseBusy

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection

PAGE_ITEMS = 50
VERDICTS = {"approved": True, "rejected": False, "answered": None}


class Pending(NamedTuple):
    item: InboxItem
    run_id: str
    """The run in the ledger, which a run's second graph shares with its first."""
    details: Json
    reasons: Sequence[str]
    user: str | None
    """The end user's name."""
    can_reveal: bool


@get("/approvals")
async def show_inbox(visit: NamedDependency[Visit]) -> Response[str]:
    keys = await visit.gateway.inbox.pending_keys(visit.tenant)
    paging = visit.paging(len(keys), PAGE_ITEMS)
    keys = keys[:: -1 if visit.query.get("order") == "newest" else 1][paging.start : paging.end]
    if (shown := (visit.tenant or "", visit.query.get("reveal", "")))[1] and shown not in keys:
        keys.insert(0, shown)  # a run's page links here, and does not know its place in the list
    waiting = [
        await _revealed(visit, each) if each.item.id == visit.query.get("reveal") else each
        for each in await _opened(visit, keys)
        if each.item.status == "pending"
    ]
    # What was decided is read back, so that the notice says what is on record, whatever a link claims.
    tenant = visit.viewer.within(visit.query.get("of")) or ""
    decided = await _opened(visit, [(tenant, visit.query["decided"])] if "decided" in visit.query else [])
    inputs = await _inputs(visit, [(each.item.tenant, each.run_id) for each in (*waiting, *decided)])
    return await page(
        visit, "approvals.html", approvals=waiting, decided=decided, inputs=inputs, paging=paging
    )


@post("/approvals")
async def decide(visit: NamedDependency[Visit]) -> Response[str]:
    form = await visit.form()
    tenant, run_id, approval, verdict = (form.get(name, "") for name in ("tenant", "run", "id", "verdict"))
    if verdict not in VERDICTS:
        raise bad_request(f"`verdict` must be one of {', '.join(VERDICTS)}.")
    caller = await visit.viewer.as_caller(visit.gateway, tenant)
    if not caller.approver:  # even for a question, which is another key's to answer
        refusal = Refusal(403, "permission_denied", "This needs an approver's key.", rule="keys.approver")
        await visit.gateway.authority.refuse(caller, refusal, "approvals", observable=False)
    note = (form.get("note", "").strip() or None) if verdict == "rejected" else None
    if await visit.gateway.inbox.graph_run_of(caller, approval):
        await visit.gateway.runtime.decide(
            caller,
            run_id,
            approval,
            approve=VERDICTS[verdict],
            answer=(form.get("answer") or None) if verdict == "answered" else note,
            arguments=_corrections(form) if verdict == "approved" else None,
            wait=False,
        )
    else:
        await visit.gateway.inbox.decide_held(caller, approval, VERDICTS[verdict], note)
    return redirect(visit.here(decided=approval, of=tenant, page=visit.query.get("page")))


def _corrections(form: Mapping[str, str]) -> dict[str, Json]:
    """The fields that were filled in. One named `json:NAME` stands for an argument that is not text."""
    corrections: dict[str, Json] = {}
    for field, text in form.items():
        kind, _, name = field.partition(":")
        if text and kind in ("text", "json"):
            corrections[name] = text
            with contextlib.suppress(msgspec.DecodeError):  # the tool's own type then names the mistake
                corrections[name] = msgspec.json.decode(text) if kind == "json" else text
    return corrections


async def pending(visit: Visit, tenant: str, run_id: str) -> list[Pending]:
    """What one run waits for."""
    return await _opened(visit, (await visit.gateway.inbox.pending_keys(tenant, run_id))[:PAGE_ITEMS])


async def _opened(visit: Visit, keys: list[tuple[str, str]]) -> list[Pending]:
    items = [item for key in keys if (item := await visit.gateway.inbox.masked(*key))]
    rows = await visit.gateway.store.db.read(
        lambda tx: [runs.find(tx, item.tenant, item.run_id) if item.graph else None for item in items]
    )
    users = [{"tenant": item.tenant, "user_id": item.user_id} for item in items]
    await add_names(visit, users)
    return [
        Pending(
            item,
            row.run_id if row else item.run_id,
            msgspec.json.decode(item.details),
            item.reasons,
            named["user"],
            can_reveal=bool(item.reasons) and any(map(PLACEHOLDER.search, (item.details, *item.reasons))),
        )
        for item, row, named in zip(items, rows, users, strict=True)
    ]


async def _revealed(visit: Visit, masked: Pending) -> Pending:
    """What the same key gets from /v1/approvals. Nobody can judge an address by its placeholder."""
    if not (visit.viewer.approver and visit.viewer.tenant):
        return masked
    caller = await visit.viewer.as_caller(visit.gateway, masked.item.tenant)
    if (real := await visit.gateway.inbox.revealed(caller, masked.item)) is None:
        return masked
    return masked._replace(details=real[0], reasons=[each.text for each in real[1]], can_reveal=False)


async def _inputs(visit: Visit, waiting: list[RunKey]) -> dict[RunKey, str]:
    """What each run was asked for. Somebody's open DuckDB shell must not keep people from deciding."""

    def read(duck: "DuckDBPyConnection") -> dict[RunKey, str]:
        narrow_to_runs(duck, [run_id for _, run_id in waiting], ("snapshots",))
        return masked_texts(duck, waiting)

    try:
        return await visit.gateway.store.warehouse.query(read, text=True) if waiting else {}
    except WarehouseBusy:
        return {}
