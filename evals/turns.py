"""The turns that came before a recorded run, and the part of a recorded request that is new."""

from collections.abc import Collection, Iterable, Sequence
from itertools import dropwhile, takewhile
from typing import TYPE_CHECKING

import msgspec

from sluiceway.conversation.messages import INSTRUCTING, role_of
from sluiceway.evals.recordings import RunKey, masked_texts
from sluiceway.evals.temp_tables import create_table
from sluiceway.store.records.base import Json
from sluiceway.store.summaries import narrow_to_runs

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection

TURNS_SHOWN = 10
"""To whoever labels a run."""

# Where the client keeps the history there is no thread, and a turn is looked for among its end user's runs.
_LINKS = """
    WITH updates AS NOT MATERIALIZED (
        SELECT *, coalesce(thread, user_id, '') AS among FROM run_updates
    ), near AS (
        SELECT
            tenant, run_id, among, context_digest, turn_digest(context_digest, input_digest) AS digest,
            started_at, route
        FROM updates SEMI JOIN (
            FROM updates SEMI JOIN asked USING (tenant, run_id) WHERE context_digest IS NOT NULL
        ) USING (tenant, among)
        QUALIFY row_number() OVER (PARTITION BY tenant, run_id ORDER BY seq DESC) = 1
    )
    SELECT later.tenant, later.run_id, earlier.run_id, earlier.route
    FROM near AS later ASOF JOIN near AS earlier
        ON later.tenant = earlier.tenant AND later.among = earlier.among
        AND later.context_digest = earlier.digest AND later.started_at >= earlier.started_at"""


class Turn(msgspec.Struct, frozen=True):
    run_id: str
    input: str
    output: str | None
    route: Sequence[str]


def earlier_turns(
    duck: "DuckDBPyConnection", runs: Collection[RunKey], most: int, *, narrow: bool = False
) -> dict[RunKey, list[Turn]]:
    """For each run, the last `most` turns before it whose input was captured, oldest first.

    With `narrow`, `duck` sees only those turns' snapshots afterwards, which is quicker for a few.
    """
    create_table(duck, "asked", {"tenant": "VARCHAR", "run_id": "VARCHAR"}, runs)
    links = duck.execute(_LINKS).fetchall()
    previous = {(tenant, later): (tenant, earlier) for tenant, later, earlier, _ in links}
    routes = {(tenant, earlier): route for tenant, _, earlier, route in links}

    def before(run: RunKey) -> list[RunKey]:
        found: list[RunKey] = []
        while run in previous and len(found) < most:
            found.append(run := previous[run])
        return found[::-1]

    chains = {run: before(run) for run in runs}
    wanted = {each for chain in chains.values() for each in chain}
    if narrow:
        narrow_to_runs(duck, [run_id for _, run_id in wanted], ("snapshots",))
    inputs, outputs = masked_texts(duck, wanted), masked_texts(duck, wanted, "output")
    turns = {key: Turn(key[1], text, outputs.get(key), routes[key]) for key, text in inputs.items()}
    return {run: [turns[each] for each in chain if each in turns] for run, chain in chains.items()}


def to_be_answered(last_first: Iterable[Json]) -> list[Json]:
    """What a request has after the model's last words, in order. It reads no further back than that."""

    def is_models(message: Json) -> bool:
        return role_of(message) == "assistant"

    said = (each for each in last_first if role_of(each) not in INSTRUCTING)
    # A request may end with the first words of its own reply.
    return list(takewhile(lambda each: not is_models(each), dropwhile(is_models, said)))[::-1]
