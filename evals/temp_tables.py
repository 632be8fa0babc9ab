"""Temporary DuckDB tables, which a read-only connection may still make."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import islice
from typing import TYPE_CHECKING

import msgspec

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection

CHUNK_ROWS = 50_000


def create_table(
    duck: "DuckDBPyConnection", name: str, columns: Mapping[str, str], rows: Iterable[Sequence[object]]
) -> None:
    """Rows go in as a JSON array for each column, which is far quicker than binding each value."""
    duck.execute(f"CREATE OR REPLACE TEMP TABLE {name} ({', '.join(map(' '.join, columns.items()))})")
    values = ", ".join(f"""unnest(from_json(?, '["{kind}"]'))""" for kind in columns.values())
    rest = iter(rows)
    while some := list(islice(rest, CHUNK_ROWS)):
        arrays = [msgspec.json.encode(column).decode() for column in zip(*some, strict=True)]
        duck.execute(f"INSERT INTO {name} SELECT {values}", arrays)
