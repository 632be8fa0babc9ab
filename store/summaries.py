"""Keeping and using the summaries of views/4_console.sql, which stand in for indexes in the DuckDB file."""

import functools
import re
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

import msgspec

from sluiceway.store.database import Row
from sluiceway.store.records.kinds import duckdb_table
from sluiceway.store.schema import numbered_files

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection

SUMMARIES = ("ledger_hours", "run_places", "message_places", "waste_marks", "graph_hours", "app_hours")
END = 2**62
PART_BITS = 18
"""As in the macro `part_of`."""
MOST_STRETCHES = 48
MOST_WAITING_PARTS = 2


def summarise(duck: "DuckDBPyConnection", is_crowded: bool = False) -> None:
    """Add the parts that have been loaded in full since the last time.

    Each takes some 90 MB for a moment, so a crowded process lets a few wait. Queries read those in full.
    """
    [(first, before)] = duck.execute(
        "SELECT part_of(before_seq), part_of(seq + 1) FROM summarised, loading"
    ).fetchall()
    for part in range(first, before - MOST_WAITING_PARTS * is_crowded):
        low, high = f"start_of({part:d})", f"start_of({part + 1:d})"
        for table in SUMMARIES:
            duck.execute(f"INSERT INTO {table} FROM {table}_of({low}, {high})")
        duck.execute(f"UPDATE summarised SET before_seq = {high}")


def forget_turns(duck: "DuckDBPyConnection", tenant: str, user_id: str | None) -> None:
    """They are hashes of what was said, so erasure removes them."""
    whose = "tenant = $1 AND ($2::VARCHAR IS NULL OR user_id = $2)"
    duck.execute(
        f"UPDATE run_places SET context_key = NULL, turn_key = NULL WHERE {whose}", [tenant, user_id]
    )


def summarised_before(duck: "DuckDBPyConnection") -> int:
    return int(duck.execute("FROM summarised").fetchall()[0][0])


def hourly_ledger(duck: "DuckDBPyConnection") -> str:
    """A subquery for the whole ledger, added up by hour, tenant, agent, route and model."""
    return whole(duck, "ledger_hours")


def by_the_hour(duck: "DuckDBPyConnection", summary: str) -> str:
    """The `whole` of an hourly summary, with the names by which `calls` tells the time."""
    return f"(SELECT hour AS started_at, local_hour AS local_started_at, * FROM {whole(duck, summary)})"


def whole(duck: "DuckDBPyConnection", summary: str) -> str:
    """A subquery for a summary, with the records that it does not hold yet."""
    return f"(FROM {summary} UNION ALL FROM {summary}_of({summarised_before(duck):d}, {END}))"


def latest_first(
    duck: "DuckDBPyConnection",
    records: str,
    values: Sequence[object],
    before: int | None,
    most: int,
    most_parts: int | None = None,
) -> list[Row]:
    """The last rows of a query, whose third column is `seq`. It reads no more of the file than they lie in.

    It also stops once they lie in more than `most_parts` parts.
    """
    [(end,)] = duck.execute("SELECT seq + 1 FROM loading").fetchall()
    end, window, rows = min(end, before or end), 1 << PART_BITS, list[Row]()
    while end > 0 and len(rows) < most and len({row[2] >> PART_BITS for row in rows}) <= (most_parts or END):
        within = f"seq >= {end - window} AND seq < {end} ORDER BY seq DESC LIMIT {most - len(rows)}"
        rows += duck.execute(f"FROM ({records}) WHERE {within}", values).fetchall()
        end, window = end - window, window * 4
    return rows


def narrow_to_runs(
    duck: "DuckDBPyConnection", run_ids: Iterable[str], tables: Sequence[str], *, whole_calls: bool = False
) -> None:
    """From now on, this connection sees only these runs in `tables`, and so in the views over them.

    That holds any tenant's runs with these ids, so a query still has to name its tenant. Without
    `whole_calls`, the ledger keeps only what the `runs` view and the list of runs read.
    """
    _want(duck, run_ids)
    places = "SELECT first_seq, last_seq FROM run_places WHERE key IN (SELECT run_key(id) FROM wanted_ids)"
    stretches = _stretches(duck, places)
    for table in {*tables, *["audit"] * ("ledger" in tables)}:  # the `runs` view reads both
        columns = _run_columns() if table == "ledger" and not whole_calls else "*"
        _shadow(duck, duckdb_table(table), columns, "run_id", stretches)


def narrow_to_messages(duck: "DuckDBPyConnection", digests: Iterable[str]) -> None:
    _want(duck, digests)
    places = "SELECT seq, seq FROM message_places WHERE key IN (SELECT message_key(id) FROM wanted_ids)"
    _shadow(duck, duckdb_table("messages"), "*", "digest", _stretches(duck, places))


@functools.cache
def _run_columns() -> str:
    words = set(re.findall(r"[a-z_]+", numbered_files("views")["2_runs.sql"]))
    return f"COLUMNS('^(model|input_tokens|utc_offset_minutes|{'|'.join(sorted(words))})$')"


def _want(duck: "DuckDBPyConnection", ids: Iterable[str]) -> None:
    duck.execute(
        """CREATE OR REPLACE TEMP TABLE wanted_ids AS SELECT unnest(from_json(?, '["VARCHAR"]')) AS id""",
        [msgspec.json.encode(list(ids)).decode()],
    )


def _stretches(duck: "DuckDBPyConnection", places: str) -> list[tuple[int, int]]:
    """Ranges of sequence numbers that hold these places, and all that is not summarised yet."""
    found = duck.execute(
        f"""SELECT part_of(low) AS part, min(low), max(high) FROM ({places}) AS places(low, high)
        GROUP BY part UNION ALL SELECT part_of(before_seq), before_seq, {END} FROM summarised ORDER BY part"""
    ).fetchall()
    stretches: list[tuple[int, int]] = []
    for at, (part, low, high) in enumerate(found):
        follows = at and part == found[at - 1][0] + 1
        stretches.append((stretches.pop()[0] if follows else low, high))
    return stretches if len(stretches) <= MOST_STRETCHES else [(stretches[0][0], END)]


def _shadow(
    duck: "DuckDBPyConnection", table: str, columns: str, key: str, stretches: list[tuple[int, int]]
) -> None:
    if len(stretches) > 2 and duck.execute(f"SELECT count(*) FROM {table}").fetchall()[0][0] < 1 << PART_BITS:
        stretches = [(stretches[0][0], END)]  # each scan would read the same few blocks
    # DuckDB skips blocks by one range in each scan, and a temporary table hides a stored one of its name.
    scans = " UNION ALL ".join(f"FROM {table} WHERE seq BETWEEN {low} AND {high}" for low, high in stretches)
    duck.execute(
        f"CREATE TEMP TABLE {table} AS SELECT {columns} FROM ({scans}) WHERE {key} IN (FROM wanted_ids)"
        " ORDER BY seq"  # or else the scans run one after another, to keep their order
    )
