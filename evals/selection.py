"""Which recorded runs a command looks at."""

import math
from datetime import UTC, datetime
from itertools import pairwise
from typing import TYPE_CHECKING

import msgspec

from sluiceway.store.warehouse import where

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection

SLICE_RECORDS = 1_000_000
MOST_SLICES = 4

GROUPINGS = {
    "tenant": "tenant",
    "graph": "graph",
    "version": "version",
    "hour": "strftime(started_at, '%Y-%m-%d %H:00')",
    "day": "strftime(started_at, '%Y-%m-%d')",
    "week": "strftime(started_at, '%G-W%V')",
    "month": "strftime(started_at, '%Y-%m')",
}


LABELLING_PREFIX = "eval-labelling."
"""Starts the run ids of the calls that propose labels. They are in the ledger, but are nobody's route."""
NOT_LABELLING = f"NOT starts_with(run_id, '{LABELLING_PREFIX}')"
SCORING_BATCH = "scoring"
SCORING_PREFIX = f"eval.{SCORING_BATCH}_"
"""Starts the ids of the runs by which the console scores a version. They are no traffic of the tenant's."""
NOT_SCORING = f"NOT starts_with(run_id, '{SCORING_PREFIX}')"

# Two parts of the id of a batch's run, as `trial_prefix` writes them. Each is empty where it is left out.
CONVERSATION = r"regexp_extract(run_id, '^eval\.[^.]+\.c([0-9a-f]+)\.', 1)"
REPEAT = r"regexp_extract(run_id, '\.r([0-9]+)\.run_', 1)"


class Selection(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """Each field that is set narrows the runs. With no tenant it spans them all, as an operator's view."""

    tenant: str | None = None
    graph: str | None = None
    version: str | None = None
    batch: str | None = None
    """The name of an `eval run`. Of a turn that it resumed, only the last try counts."""
    run: str | None = None
    since: datetime | None = None
    until: datetime | None = None
    is_eval: bool | None = None
    """False leaves out the runs that `eval run` made. The console's scoring runs have to be asked for."""

    def query(self) -> tuple[str, list[object]]:
        """A query for the selected rows of `runs`, and its parameters."""
        conditions = {
            "tenant = ?": self.tenant,
            "graph = ?": self.graph,
            "version = ?": self.version,
            "starts_with(run_id, ?)": self.batch and batch_prefix(self.batch),
            "run_id = ?": self.run,
            "is_eval = ?": self.is_eval,
            "started_at >= ?": self.since and _stored(self.since),
            "started_at < ?": self.until and _stored(self.until),
        }
        filters, values = where(conditions)
        sql = f"SELECT * FROM runs WHERE {NOT_LABELLING} AND {filters}"
        if not (self.batch or self.run or self.is_eval):
            sql += f" AND {NOT_SCORING}"
        if self.batch:
            trial = f"tenant, input_digest, context_digest, {CONVERSATION}, {REPEAT}"
            sql += f" QUALIFY row_number() OVER (PARTITION BY {trial} ORDER BY started_at DESC) = 1"
        return sql, values

    def describe(self) -> str:
        given = [
            f"{name} {value:%Y-%m-%d %H:%M}" if isinstance(value, datetime) else f"{name} {value}"
            for name, value in msgspec.structs.asdict(self).items()
            if value is not None
        ]
        return ", ".join(given) or "all runs"


EVERY_RUN = Selection()


def batch_prefix(batch: str) -> str:
    return f"eval.{batch}."


def trial_prefix(batch: str, conversation: str, repeat: int) -> str:
    """Starts the ids of the runs of one input or conversation, on one of its repeats."""
    return batch_prefix(batch) + f"c{conversation}." * bool(conversation) + f"r{repeat}." * (repeat > 1)


def select_runs(duck: "DuckDBPyConnection", selection: Selection, columns: str) -> None:
    """Create `selected`. Many runs are gathered a range of ids at a time, to keep memory down."""
    runs, parameters = selection.query()
    query = f"SELECT {columns} FROM ({runs})"
    [(records,)] = duck.execute(
        "SELECT greatest((SELECT count(*) FROM ledger), count(*)) FROM run_updates"
    ).fetchall()
    slices = min(math.ceil(records / SLICE_RECORDS), MOST_SLICES)
    if slices < 2 or selection.batch or selection.run:
        duck.execute(f"CREATE OR REPLACE TEMP TABLE selected AS {query}", parameters)
        return
    [(cuts,)] = duck.execute(
        "SELECT quantile_disc(run_id, ?) FROM (SELECT run_id FROM ledger USING SAMPLE 2%)",
        [[place / slices for place in range(1, slices)]],
    ).fetchall()
    duck.execute(f"CREATE OR REPLACE TEMP TABLE selected AS {query} LIMIT 0", parameters)
    for low, high in pairwise(["", *(cuts or ()), None]):
        within = "run_id >= ? AND (? IS NULL OR run_id < ?)"
        duck.execute(f"INSERT INTO selected {query} WHERE {within}", [*parameters, low, high, high])


def _stored(moment: datetime) -> datetime:
    return moment.astimezone(UTC).replace(tzinfo=None) if moment.tzinfo else moment
