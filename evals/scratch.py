"""Temporary DuckDB tables, which a read-only connection may still make. They live in memory."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import islice, pairwise
from typing import TYPE_CHECKING

import msgspec

from sluiceway.evals.selection import Selection

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection

CHUNK_ROWS = 50_000
SLICE_RECORDS = 1_000_000
MOST_SLICES = 4

Chunk = list[str]
"""Some rows, as a JSON array for each column. That is far quicker than binding each value."""


def chunk(*columns: object) -> Chunk:
    return [msgspec.json.encode(column).decode() for column in columns]


def create_table(
    duck: "DuckDBPyConnection", name: str, columns: Mapping[str, str], rows: Iterable[Sequence[object]]
) -> None:
    def chunks(rest: Iterator[Sequence[object]]) -> Iterator[Chunk]:
        while some := list(islice(rest, CHUNK_ROWS)):
            yield chunk(*zip(*some, strict=True))

    load_table(duck, name, columns, chunks(iter(rows)))


def load_table(
    duck: "DuckDBPyConnection", name: str, columns: Mapping[str, str], chunks: Iterable[Chunk]
) -> None:
    duck.execute(f"CREATE OR REPLACE TEMP TABLE {name} ({', '.join(map(' '.join, columns.items()))})")
    values = ", ".join(f"""unnest(from_json(?, '["{kind}"]'))""" for kind in columns.values())
    for each in chunks:
        duck.execute(f"INSERT INTO {name} SELECT {values}", each)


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
