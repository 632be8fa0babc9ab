"""A label file by column, which is how a million rows fit in little time and memory."""

from collections.abc import Sequence
from pathlib import Path

import msgspec

from sluiceway.evals.labels.files import LabelRow, read_labels
from sluiceway.evals.route import NO_MEMBER, Route

BLOCK_BYTES = 1 << 16
"""Small enough for a block's rows to stay in the processor's cache."""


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
    routes: dict[Route, Route] = {}
    tenants: dict[str | None, str | None] = {}
    with path.open("rb") as file:
        while lines := file.readlines(BLOCK_BYTES):
            rows = list(map(decode, lines))
            runs, inputs = [row.run for row in rows], [row.input for row in rows]
            if not _are_tidy(runs):
                return None
            if not all(runs) and not all(inputs) and (None, None) in zip(runs, inputs, strict=True):
                return None
            found.runs.extend(runs)
            found.inputs.extend(inputs)
            # Rows share one copy of each tenant and route.
            found.tenants.extend([row.tenant and tenants.setdefault(row.tenant, row.tenant) for row in rows])
            found.expected.extend([routes.setdefault(row.expected, row.expected) for row in rows])
    members = {name for route in routes for name in route}
    if not _are_tidy([*members, *set(found.tenants)]) or NO_MEMBER in map(str.casefold, members):
        return None
    return msgspec.structs.replace(found, lines=range(1, len(found.runs) + 1))


def _are_tidy(names: list[str | None]) -> bool:
    given = [name for name in names if name is not None]
    return all(given) and given == list(map(str.strip, given))
