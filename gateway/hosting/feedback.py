"""The route by which callers score and label their runs."""

from typing import TYPE_CHECKING, Annotated, Any

import msgspec
from msgspec import Meta

from sluiceway.evals.labels.stored import add_label, own_run
from sluiceway.gateway.hosting.runs import body_of
from sluiceway.gateway.http.routing import route
from sluiceway.gateway.http.wire import Http, tag_text
from sluiceway.policy.authority import Authority
from sluiceway.policy.identity import Caller
from sluiceway.store.errors import Refusal, bad_request, not_found
from sluiceway.store.records.base import append, new_id, now
from sluiceway.store.records.labels import Score
from sluiceway.store.store import Store
from sluiceway.store.summaries import narrow_to_runs
from sluiceway.store.warehouse import WarehouseBusy, as_dicts

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection

LONGEST_COMMENT = 4000


class Feedback(msgspec.Struct, forbid_unknown_fields=True):
    run: str | None = None
    """By default, the run of the header or the token."""
    score: Annotated[float, Meta(ge=0, le=1)] | None = None
    comment: Annotated[str, Meta(max_length=LONGEST_COMMENT)] | None = None
    expected: list[str] | None = None
    user: str | None = None
    """As in a model request, for an application that names its end users there."""


@route("/v1/feedback", "POST")
async def feedback(http: Http, store: Store, authority: Authority) -> None:
    """Scores one of the caller's runs, labels it with the route that it should have taken, or both.

    The body is `{run, score, comment?, expected?, user?}`. `score` is from 0 to 1, and may be left out
    where `expected` is given. `user` names the end user, as `x-sluiceway-user` does.
    """
    caller = await http.identify()
    await authority.count(caller, "state_requests_per_minute")
    given = await body_of(http, Feedback)
    if given.score is None and (given.expected is None or given.comment):
        raise bad_request(
            "Give a `score` from 0 to 1, an `expected` route, or both. A `comment` needs a score."
        )
    if not given.run and not (caller.run_named or caller.run_proven):
        raise bad_request("Name the run, in `run` or in the header x-sluiceway-run.")
    caller = await authority.with_body_user(caller, given.user or None)
    run_id, answer = tag_text(given.run or "") or caller.run_id, dict[str, object]()
    try:
        if given.expected is not None:
            label = await add_label(
                store, caller.tenant, run_id, given.expected, "feedback", authority=authority, caller=caller
            )
            run_id, answer = label.run_id, {"expected": label.expected}
        if given.score is not None:
            run = await own_run(store, authority, caller.tenant, run_id, caller)
            # What is said of a run is erased with the run's end user, or else with whoever said it.
            author = msgspec.structs.replace(
                caller, run_id=run.id, run_named=True, user_id=run.user_id or caller.user_id
            )
            await _add_score(store, authority, author, given.score, (given.comment or "").strip())
            run_id, answer = run.id, answer | {"score": given.score}
    except WarehouseBusy:
        raise Refusal(503, "unavailable", "The run cannot be looked up just now.", retry_after=5) from None
    await http.reply({"run": run_id} | answer, headers={"x-sluiceway-run": run_id})


async def _add_score(store: Store, authority: Authority, author: Caller, score: float, comment: str) -> None:
    def describe(duck: "DuckDBPyConnection") -> list[dict[str, Any]]:
        narrow_to_runs(duck, [author.run_id], ("ledger", "run_updates"))
        agents = "SELECT DISTINCT agent FROM ledger WHERE tenant = $1 AND agent IS NOT NULL ORDER BY 1"
        sql = f"SELECT graph, version, route, ARRAY({agents}) AS agents FROM runs WHERE tenant = $1"
        return as_dicts(duck.execute(sql, [author.tenant]))

    if not (described := await store.warehouse.query(describe)):
        raise not_found("run")
    record = Score(
        tenant=author.tenant,
        user_id=author.user_id,
        run_id=author.run_id,
        score=score,
        comment_id=new_id("comment") if comment else None,
        scored_at=now(),
        **described[0],
    )
    if record.comment_id:  # as a part of the run, so that what the run showed to be personal is masked in it
        await authority.snapshot(author, record.comment_id, comment)
    await store.db.write(lambda tx: append(tx, [record]))


ROUTES = [feedback]
