"""Temporary DuckDB tables, which a read-only connection may still make."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import islice
from typing import TYPE_CHECKING

import msgspec

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection

CHUNK_ROWS = 50_000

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
