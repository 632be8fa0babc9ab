"""One run as a tree of its steps and calls, with their masked content."""

from collections import Counter
from datetime import datetime
from decimal import Decimal
from typing import TYPE_CHECKING, Any

import msgspec

from sluiceway.evals.turns import to_be_answered
from sluiceway.store.errors import SluicewayError
from sluiceway.store.records.base import Json
from sluiceway.store.store import Store
from sluiceway.store.summaries import narrow_to_messages, narrow_to_runs
from sluiceway.store.warehouse import as_dicts

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection

Rows = list[dict[str, Any]]

TABLES = ("ledger", "run_updates", "step_attempts", "snapshots", "captures", "score_updates")
PARTS = ("request", "reply")


class Hop(msgspec.Struct, kw_only=True):
    """A step or a call."""

    id: str
    kind: str
    """A step's kind, or `llm`, `a2a` or `mcp` for a call."""
    name: str
    status: str
    started_at: datetime
    duration_ms: float
    cost_usd: Decimal | None = None
    """A call's own cost."""
    details: dict[str, Any]
    """The row of `steps` or of `calls`."""
    content: Json = None
    """A step's snapshot, or a call's `request` and `reply`, less the history that it `resent`."""
    resent: int = 0
    """How many messages of a call's request an earlier hop shows."""
    children: list["Hop"] = []


class Trajectory(msgspec.Struct, kw_only=True):
    run: dict[str, Any]
    """The row of `runs`."""
    input: Json
    output: Json
    hops: list[Hop]
    audit: Rows = []
    """Its refusals and approvals, in order. `held` is the snapshot of what an approval was for."""
    requests: dict[str, list[Json]] = {}
    """Each call's whole request."""


class NoSuchRun(SluicewayError):
    pass


async def trajectory(store: Store, run_id: str, tenant: str | None) -> Trajectory:
    """Without a tenant, the id has to be only one tenant's."""
    return await store.warehouse.query(lambda duck: read_trajectory(duck, run_id, tenant), text=True)


def _owner(duck: "DuckDBPyConnection", run_id: str) -> str:
    sql = "SELECT tenant FROM ledger WHERE run_id = $1 UNION SELECT tenant FROM run_updates WHERE run_id = $1"
    tenants = sorted(name for (name,) in duck.execute(sql, [run_id]).fetchall())
    if len(tenants) > 1:
        raise SluicewayError(f"Several tenants have a run with this id: {', '.join(tenants)}. Add --tenant.")
    return tenants[0] if tenants else ""


def read_trajectory(
    duck: "DuckDBPyConnection", run_id: str, tenant: str | None, most: int | None = None
) -> Trajectory:
    """With `most`, only so many of the first calls and steps. `duck` stays narrowed to the run."""
    narrow_to_runs(duck, [run_id], TABLES, whole_calls=True)
    tenant = tenant or _owner(duck, run_id)

    def rows(table: str, kept: str = "") -> Rows:
        return as_dicts(
            duck.execute(f"FROM {table} WHERE tenant = $1 AND run_id = $2 {kept}", [tenant, run_id])
        )

    runs = rows("runs")
    if not runs:
        raise NoSuchRun("There is no run with this id. `sluiceway runs` lists them.")
    snapshots = {row["step_id"]: msgspec.json.decode(row["body"]) for row in rows("snapshots") if row["body"]}
    first = f"ORDER BY started_at LIMIT {most or 'NULL'}"
    calls = [_call(row) for row in rows("calls", first)]
    captures = rows("captures", f"AND call_id IN (SELECT call_id FROM ledger WHERE tenant = $1 {first})")
    requests = _fill(calls, captures, _bodies(duck, tenant, captures))
    hops = [_step(row, snapshots.get(row["step_id"])) for row in rows("step_attempts", first)]
    audit = rows("audit", f"ORDER BY seq LIMIT {most or 'NULL'}")
    return Trajectory(
        run=runs[0],
        input=snapshots.get("input"),
        output=snapshots.get("output"),
        hops=_tree(hops + calls),
        audit=[row | {"held": snapshots.get(row["subject"])} for row in audit],
        requests=requests,
    )


def _bodies(duck: "DuckDBPyConnection", tenant: str, captures: Rows) -> dict[str, Json]:
    """The messages that are still stored, by digest."""
    narrow_to_messages(duck, {digest for row in captures for digest in (*row["request"], *row["reply"])})
    # Many end users may have a copy of one message, such as a system prompt.
    sql = "SELECT digest, unsealed(tenant, max(seq)) FROM sealed_messages WHERE tenant = ?"
    sql += " AND list_contains(?, coalesce(user_id, '')) GROUP BY tenant, digest"
    users = list({row["user_id"] or "" for row in captures}) or [""]
    found = duck.execute(sql, [tenant, users]).fetchall()
    return {digest: msgspec.json.decode(body) for digest, body in found if body}


def _fill(calls: list[Hop], captures: Rows, bodies: dict[str, Json]) -> dict[str, list[Json]]:
    """Give each call its content, and return the whole requests.

    History is shown at the first call that holds it. What a call asks is shown however often it was asked.
    """
    by_call, requests, shown = {row["call_id"]: row for row in captures}, {}, Counter[str]()
    for call in (each for each in calls if each.id in by_call):
        sent, reply = ([each for each in by_call[call.id][part] if each in bodies] for part in PARTS)
        whole = requests[call.id] = [bodies[each] for each in sent]
        asked = to_be_answered(reversed(whole))
        history = max(
            (at for at, each in enumerate(whole) if asked and each is asked[-1]), default=len(whole)
        )
        history, times, new = history + 1 - len(asked), Counter[str](), []
        for at, digest in enumerate(sent):
            times[digest] += 1
            if at >= history or times[digest] > shown[digest]:
                new.append(whole[at])
        shown |= times + Counter(reply)
        call.content, call.resent = (
            {"request": new, "reply": [bodies[each] for each in reply]},
            len(sent) - len(new),
        )
    return requests


def _step(row: dict[str, Any], snapshot: Json) -> Hop:
    return Hop(
        id=row["step_id"],
        kind=row["kind"],
        name=row["node"],
        status=row["error"] or row["status"],
        started_at=row["started_at"],
        duration_ms=row["duration_ms"],
        details=row,
        content=snapshot,
    )


def _call(row: dict[str, Any]) -> Hop:
    return Hop(
        id=row["call_id"],
        kind=row["kind"],
        name=row["model"] or row["alias"],
        status=f"{row['status']} {row['error']}" if row["error"] else str(row["status"]),
        started_at=row["started_at"],
        duration_ms=row["duration_ms"],
        cost_usd=row["cost_usd"],
        details=row,
    )


def _tree(hops: list[Hop]) -> list[Hop]:
    """A hop sits under the step or the agent call whose span it ran in."""
    by_span = {hop.details["span_id"]: hop for hop in hops if hop.details["span_id"]}
    agent_calls = {hop.id: hop for hop in hops if hop.kind == "a2a"}
    roots: list[Hop] = []
    for hop in sorted(hops, key=lambda each: each.started_at):
        parent = by_span.get(hop.details["parent_span_id"]) or agent_calls.get(
            hop.details.get("parent_id", "")
        )
        (parent.children if parent and parent is not hop else roots).append(hop)
    return roots
