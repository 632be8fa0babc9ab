"""End users, and each one's threads with their cost."""

from typing import TYPE_CHECKING, Any, NamedTuple

from litestar import Response, get
from litestar.di import NamedDependency

from sluiceway.gateway.admin.console.pages import page
from sluiceway.gateway.admin.console.run_rows import PARTS_READ, RUNS, TABLES, add_names, describe, whose_runs
from sluiceway.gateway.admin.console.visits import Visit
from sluiceway.policy.thread_names import thread_names
from sluiceway.store.summaries import PART_BITS, latest_first, narrow_to_runs, whole
from sluiceway.store.warehouse import as_dicts, where

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection

USERS_SHOWN = 50
RECENT_CALLS = 5000
RUNS_GROUPED = 5000
THREADS_SHOWN = 20
TURNS_SHOWN = 20
REFUSALS_SHOWN = 5


class Threads(NamedTuple):
    threads: list[dict[str, Any]]
    older: int | None
    is_cut: bool
    """There are more runs than are grouped into threads."""
    refusals: list[dict[str, Any]]
    """Requests that were refused before any call went out, and so made no run."""


@get("/users")
async def show_users(visit: NamedDependency[Visit]) -> Response[str]:
    warehouse = visit.gateway.store.warehouse
    whose = await whose_runs(visit) | {"thread = ?": visit.query.get("thread")}
    if "thread" not in visit.query:  # an eval may play an end user's words again, which is no visit of theirs
        whose["NOT starts_with(run_id, ?)"] = "eval."
    if not (visit.query.get("user", "").strip() or "thread" in visit.query):
        recent = await warehouse.query(lambda duck: _recent(duck, visit))
        parts = sorted({each["seq"] >> PART_BITS for each in recent})[-PARTS_READ:]
        await describe(visit, [each for each in recent if each["seq"] >> PART_BITS in parts])
        await add_names(visit, recent)
        return await page(visit, "users.html", recent=recent, found=None)
    found = await warehouse.query(lambda duck: _threads(duck, whose, visit.number("before")))
    await describe(visit, [run for thread in found.threads for run in thread["turns"][-TURNS_SHOWN:]])
    await add_names(visit, found.threads, "thread", "name", thread_names)
    return await page(visit, "users.html", found=found, turns_shown=TURNS_SHOWN, runs_grouped=RUNS_GROUPED)


def _recent(duck: "DuckDBPyConnection", visit: Visit) -> list[dict[str, Any]]:
    filters, values = where({"tenant = ?": visit.tenant, "NOT starts_with(run_id, ?)": "eval."})
    calls = (
        f"SELECT tenant, user_id, seq, started_at, run_id FROM ledger WHERE user_id IS NOT NULL AND {filters}"
    )
    seen: dict[tuple[str, str], dict[str, Any]] = {}
    for row in latest_first(duck, calls, values, None, RECENT_CALLS):
        seen.setdefault(
            row[:2], dict(zip(("tenant", "user_id", "seq", "seen_at", "run_id"), row, strict=True))
        )
    return list(seen.values())[:USERS_SHOWN]


def _threads(duck: "DuckDBPyConnection", whose: dict[str, object], before: int | None) -> Threads:
    """A page has whole threads, so that each cost is whole."""
    filters, values = where(whose)
    runs = duck.execute(
        f"""SELECT tenant, run_id, min(thread), min(context_key), min(turn_key), min(first_seq) AS place
        FROM (SELECT *, run AS run_id FROM {whole(duck, "run_places")}) WHERE {filters}
        GROUP BY ALL ORDER BY place DESC LIMIT {RUNS_GROUPED}""",
        values,
    ).fetchall()
    filters, values = where(whose | {"thread = ?": None})
    # A graph's approval looks unused here, and any other belongs to a run that is listed.
    refused = f"FROM run_stops WHERE refusal <> 'approval_unused' AND {filters} ORDER BY seq DESC LIMIT 100"
    ran = {run[:2] for run in runs}
    refusals = [] if whose["thread = ?"] or before else as_dicts(duck.execute(refused, values))
    refusals = [each for each in refusals if (each["tenant"], each["run_id"]) not in ran][:REFUSALS_SHOWN]

    left = [each for each in _grouped(runs) if before is None or each[-1][2] < before]
    shown, parts = list[list[tuple[str, str, int]]](), set[int]()
    for turns in left[:THREADS_SHOWN]:
        parts |= {seq >> PART_BITS for *_, seq in turns}
        if shown and len(parts) > PARTS_READ:
            break
        shown.append(turns)
    narrow_to_runs(duck, {run_id for turns in shown for _, run_id, _ in turns}, TABLES)
    rows = {(row["tenant"], row["run_id"]): row for row in as_dicts(duck.execute(f"FROM {RUNS}"))}
    # Erasure leaves nothing of a run that made no call.
    kept = ([rows[each[:2]] for each in turns if each[:2] in rows] for turns in shown)
    threads = [_summed(turns) for turns in kept if turns]
    older = shown[-1][-1][2] if len(shown) < len(left) else None
    return Threads(threads, older, len(runs) == RUNS_GROUPED, refusals)


def _grouped(latest: list[tuple[Any, ...]]) -> list[list[tuple[str, str, int]]]:
    """Threads, latest first. Where the client keeps the history, a run joins the one that it continues."""
    threads: dict[tuple[str, str], list[tuple[str, str, int]]] = {}
    by_turn: dict[tuple[str, int | None], str] = {}
    for tenant, run_id, thread, context, turn, seq in reversed(latest):
        name = by_turn[tenant, turn] = thread or (context and by_turn.get((tenant, context))) or run_id
        threads.setdefault((tenant, name), []).append((tenant, run_id, seq))
    return sorted(threads.values(), key=lambda turns: -turns[-1][2])


def _summed(turns: list[dict[str, Any]]) -> dict[str, Any]:
    """With the columns of `runs` that hold money."""
    currencies = {each["currency"] for each in turns if each["calls"]}
    thread = {"tenant": turns[0]["tenant"], "thread": turns[-1]["thread"]}
    for name in "cost_usd", "charge":
        known = [each[name] for each in turns if each[name] is not None]
        thread[name] = sum(known) if known and (name == "cost_usd" or len(currencies) < 2) else None
    return thread | {
        "currency": next(iter(currencies), None),
        "turns": sorted(turns, key=lambda each: each["started_at"]),
    }
