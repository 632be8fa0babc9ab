"""Signs of bad routing that need no labels."""

from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING

from sluiceway.evals.route import FAILED
from sluiceway.evals.scoring.outcomes import Outcome
from sluiceway.evals.scoring.report import AgentHealth
from sluiceway.evals.selection import EVERY_RUN, NOT_LABELLING, NOT_SCORING, Selection

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection

UNTAGGED = "(untagged)"


def health(
    duck: "DuckDBPyConnection", selection: Selection, outcomes: Sequence[Outcome]
) -> list[AgentHealth]:
    found: dict[str, AgentHealth] = {}

    def of(agent: str | None) -> AgentHealth:
        return found.setdefault(agent or UNTAGGED, AgentHealth(agent or UNTAGGED))

    for outcome in outcomes:
        for agent, visits in Counter(name for name in outcome.whole_route if name != FAILED).items():
            of(agent).runs += outcome.spend.runs
            of(agent).loops += outcome.spend.runs * (visits > 1)
    selected = "SEMI JOIN judged USING (tenant, run_id)"
    if selection == EVERY_RUN:
        selected = f"WHERE {NOT_LABELLING} AND {NOT_SCORING}"
    for agent, calls, retries, tokens, history in duck.execute(
        f"""SELECT coalesce(agent, route), count(*), count_if(attempt > 1),
            sum(input_tokens), sum(history_tokens)
        FROM ledger {selected} GROUP BY ALL"""
    ).fetchall():
        row = of(agent)
        row.calls, row.retries, row.input_tokens = calls, retries, tokens
        row.history_share = history / tokens if tokens else None
    for agent, handbacks, retries in duck.execute(
        f"""SELECT node, count_if(kind = 'handback'), count_if(attempt > 1)
        FROM (FROM step_attempts WHERE kind = 'handback' OR attempt > 1) {selected} GROUP BY ALL"""
    ).fetchall():
        # A hand-back is recorded by the member, and also by the node inside it that began it.
        if agent in found and found[agent].runs:
            of(agent).handbacks += handbacks
        if retries:
            of(agent).retries += retries
    return [found[agent] for agent in sorted(found)]
