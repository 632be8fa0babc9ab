"""The keys by which a file's labels find their runs: run ids, and tenant-keyed digests of inputs.

They are NumPy columns, which DuckDB reads where they lie.
"""

import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from sluiceway.evals.labels.columns import LabelColumns
from sluiceway.evals.labels.use import LINES_SHOWN, LabelUse
from sluiceway.store.sealing import TenantKeys

MOST_RESPELT = 100_000
"""A longer file was written by a program, and each spelling costs a hash."""
HASHED_AT_ONCE = 10_000

# In order of precedence. A digest is keyed by its tenant, so it matches no other tenant's run.
# Its 32 hex digits are held as two numbers, in a fifth of the memory.
JOINS = {
    "by_tenant_run": "by_tenant_run.owner = tenant AND by_tenant_run.run = run_id",
    "by_run": "by_run.run = run_id",
    "by_input": "(high::UHUGEINT << 64 | low)::UUID = try_cast(input_digest AS UUID)",
}

Column = NDArray[Any]
Table = dict[str, Column]
"""A label's `place` in the file, and the columns that `JOINS` matches on."""


class KeyTables(msgspec.Struct, frozen=True):
    tables: dict[str, Table]
    """Those of `JOINS` that have rows. None has a key twice."""
    routes: list[str]
    """The distinct expected routes, as JSON."""
    route_at: Column
    """For each place in the file, which of `routes` it expects."""
    counted: Column
    """For each place, whether no later row replaces it."""


def key_tables(labels: LabelColumns, keys: Sequence[TenantKeys], use: LabelUse) -> KeyTables:
    names = _objects([run or text or "" for run, text in zip(labels.runs, labels.inputs, strict=True)])
    tenants = _objects(labels.tenants)
    has_run, has_tenant = _objects(labels.runs).astype(bool), tenants.astype(bool)
    counted = _last_rows(labels, names, use)
    own, general = (np.flatnonzero(counted & has_run & each) for each in (has_tenant, ~has_tenant))
    tables = {
        "by_tenant_run": {"place": own, "owner": tenants[own], "run": names[own]},
        "by_run": {"place": general, "run": names[general]},
        "by_input": _by_input(names, tenants, counted & ~has_run, keys),
    }
    numbers = {route: number for number, route in enumerate(set(labels.expected))}
    return KeyTables(
        {name: table for name, table in tables.items() if len(table["place"])},
        [msgspec.json.encode(route).decode() for route in numbers],
        np.fromiter(map(numbers.__getitem__, labels.expected), np.int32, len(names)),
        counted,
    )


def _last_rows(labels: LabelColumns, names: Column, use: LabelUse) -> Column:
    """Of the rows for one run or input only the last counts, and `use` is told of the others."""
    counted = np.ones(len(names), bool)
    latest: dict[tuple[str | None, bool, str], int] = {}
    conflicting = []
    for place in _maybe_repeated(names):
        key = labels.tenants[place], not labels.runs[place], names[place]
        if (earlier := latest.setdefault(key, place)) != place:
            latest[key], counted[earlier] = place, False
            old, new = labels.expected[earlier], labels.expected[place]
            if old != new and [*map(str.casefold, old)] != [*map(str.casefold, new)]:
                conflicting.append(labels.lines[earlier])
    use.repeated, use.conflicting = int((~counted).sum()), len(conflicting)
    use.conflicting_lines = conflicting[:LINES_SHOWN]
    return counted


def _by_input(inputs: Column, tenants: Column, wanted: Column, keys: Sequence[TenantKeys]) -> Table:
    has_tenant = tenants.astype(bool)
    general, own = np.flatnonzero(wanted & ~has_tenant), defaultdict[str, list[int]](list)
    for place in np.flatnonzero(wanted & has_tenant).tolist():
        own[tenants[place]].append(place)
    found, digests = [general[:0]], bytearray()
    for each in keys:
        places = np.append(general, np.array(own[each.tenant], general.dtype))
        texts, origins = _spellings(inputs[places].tolist(), line_breaks=len(inputs) <= MOST_RESPELT)
        found.append(places[origins])
        for start in range(0, len(texts), HASHED_AT_ONCE):
            digests += bytes.fromhex("".join(each.digests("input", texts[start : start + HASHED_AT_ONCE])))
    high, low = np.frombuffer(digests, ">u8").reshape(-1, 2).T.astype(np.uint64, order="C")
    return {"place": np.concatenate(found), "high": high, "low": low}


def _spellings(texts: list[str], *, line_breaks: bool) -> tuple[Column, Column]:
    """Each distinct spelling, and which text it stands for. An exact text wins, and then a later one."""
    others = _tidied(texts)
    if line_breaks:
        others = _respelt(others | {text: at for at, text in enumerate(texts)}) | others
    spellings = _objects([*others, *texts])
    origins = np.append(np.fromiter(others.values(), int), np.arange(len(texts)))
    repeated = _maybe_repeated(spellings)
    wins = np.ones(len(spellings), bool)
    wins[repeated] = False
    wins[list({spellings[at]: at for at in repeated}.values())] = True
    return spellings[wins], origins[wins]


def _tidied(texts: list[str]) -> dict[str, int]:
    """Copying leaves spaces around a text or no-break ones in it, and some systems decompose accents."""
    normal = unicodedata.normalize
    return {
        tidy: at
        for at, text in enumerate(texts)
        if (not text.isascii() or text.strip() != text)
        and (tidy := normal("NFC", text.strip().replace("\xa0", " "))) != text
    }


def _respelt(texts: dict[str, int]) -> dict[str, int]:
    """A sheet keeps neither the kind of a line break nor one at the end, and a run's digest has both."""
    return {
        spelling: at
        for text, at in texts.items()
        for plain in [text.replace("\r\n", "\n").rstrip("\n")]
        for lines in (plain, plain + "\n")
        for spelling in (lines, lines.replace("\n", "\r\n"))
    }


def _maybe_repeated(texts: Column) -> list[int]:
    """The places of the texts that share a hash. Sorting hashes is far quicker than filling a dict."""
    hashes = np.fromiter(map(hash, texts), np.int64, len(texts))
    ordered = np.sort(hashes)
    shared = ordered[1:][ordered[1:] == ordered[:-1]]
    return np.flatnonzero(np.isin(hashes, shared)).tolist()


def _objects(values: Sequence[str | None]) -> Column:
    return np.fromiter(values, object, len(values))
