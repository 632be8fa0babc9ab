"""A label file by column, which is how a million rows fit in little time and memory."""

import functools
from collections.abc import Sequence
from pathlib import Path

import msgspec

from sluiceway.evals.labels.files import LabelRow, read_labels
from sluiceway.evals.route import NO_MEMBER, Route

BLOCK_BYTES = 1 << 20


class LabelColumns(msgspec.Struct, frozen=True):
    lines: Sequence[int]
    tenants: list[str | None]
    runs: list[str | None]
    inputs: list[str | None]
    expected: list[Route]


class _Plain(msgspec.Struct, forbid_unknown_fields=True, gc=False):
    expected: Route
    input: str | None = None
    run: str | None = None
    tenant: str | None = None


def columns_of(rows: Sequence[LabelRow]) -> LabelColumns:
    return LabelColumns(
        [row.line for row in rows],
        [row.tenant for row in rows],
        [row.run for row in rows],
        [row.input for row in rows],
        [row.expected for row in rows],
    )


def read_columns(path: Path) -> LabelColumns:
    """The same as `read_labels` gives, and several times quicker for JSON Lines that need no tidying."""
    try:
        plain = _read_plain(path) if path.is_file() else None  # a pipe cannot be read twice
    except (OSError, ValueError, RecursionError):
        plain = None
    return plain or columns_of(read_labels(path))


def _read_plain(path: Path) -> LabelColumns | None:
    decode = msgspec.json.Decoder(_Plain).decode
    found = LabelColumns((), [], [], [], [])
    one_copy = functools.cache(lambda value: value)
    with path.open("rb") as file:
        while lines := file.readlines(BLOCK_BYTES):
            rows = list(map(decode, lines))
            runs, tenants, routes = (
                [row.run for row in rows],
                [row.tenant for row in rows],
                [row.expected for row in rows],
            )
            names = [*runs, *set(tenants), *(name for route in set(routes) for name in route)]
            given = list(filter(None, names))
            if "" in names or given != list(map(str.strip, given)):
                return None
            if any(name.casefold() == NO_MEMBER for route in set(routes) for name in route):
                return None
            if not all(runs) and any(row.input is None and row.run is None for row in rows):
                return None
            found.tenants.extend(map(one_copy, tenants) if any(tenants) else tenants)
            found.runs.extend(runs)
            found.inputs.extend([row.input for row in rows])
            found.expected.extend(map(one_copy, routes))
    return msgspec.structs.replace(found, lines=range(1, len(found.runs) + 1))
