"""The keys by which a file's labels find their runs: run ids, and tenant-keyed digests of inputs.

They are NumPy columns, which DuckDB reads where they lie.
"""

import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from sluiceway.evals.labels.files import LabelRow, conversations
from sluiceway.evals.labels.use import LINES_SHOWN, LabelUse
from sluiceway.graph.execution.history import without_photo_marks
from sluiceway.store.records.runs import turn_digest
from sluiceway.store.sealing import TenantKeys

MOST_RESPELT = 100_000
"""A longer file was written by a program, and each spelling costs a hash."""
HASHED_AT_ONCE = 10_000

# In order of precedence. A digest is keyed by its tenant, so it matches no other tenant's run.
# Its 32 hex digits are held as two numbers, in a fifth of the memory.
JOINS = {
    "by_tenant_run": "by_tenant_run.owner = tenant AND by_tenant_run.run = run_id",
    "by_run": "by_run.run = run_id",
    "by_turn": "(by_turn.high::UHUGEINT << 64 | by_turn.low)::UUID = turn",
    "by_input": "(by_input.high::UHUGEINT << 64 | by_input.low)::UUID = try_cast(input_digest AS UUID)",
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


def key_tables(labels: Sequence[LabelRow], keys: Sequence[TenantKeys], use: LabelUse) -> KeyTables:
    names = _objects([row.run or row.input or "" for row in labels])
    tenants = _objects([row.tenant for row in labels])
    has_run, has_tenant = _objects([row.run for row in labels]).astype(bool), tenants.astype(bool)
    threads = _threads(labels)
    contexts = _contexts(labels, threads)
    is_turn = np.zeros(len(labels), bool)
    is_turn[list(contexts)] = True
    counted = _last_rows(labels, names, contexts, use)
    own, general = (np.flatnonzero(counted & has_run & each) for each in (has_tenant, ~has_tenant))
    tables = {
        "by_tenant_run": {"place": own, "owner": tenants[own], "run": names[own]},
        "by_run": {"place": general, "run": names[general]},
        "by_turn": _by_turn(labels, threads, counted & is_turn, keys),
        "by_input": _by_input(names, tenants, counted & ~has_run & ~is_turn, keys),
    }
    expected = [row.expected for row in labels]
    numbers = {route: number for number, route in enumerate(set(expected))}
    return KeyTables(
        {name: table for name, table in tables.items() if len(table["place"])},
        [msgspec.json.encode(route).decode() for route in numbers],
        np.fromiter(map(numbers.__getitem__, expected), np.int32, len(names)),
        counted,
    )


def _threads(labels: Sequence[LabelRow]) -> list[list[int]]:
    """The places of each conversation's rows."""
    places = {id(row): place for place, row in enumerate(labels) if row.thread}
    found = conversations(labels[place] for place in places.values())
    return [[places[id(row)] for row in rows] for rows in found]


def _contexts(labels: Sequence[LabelRow], threads: list[list[int]]) -> dict[int, int]:
    """For each row that finds its run as a turn, a hash of the inputs before it."""
    found = {}
    for places in threads:
        context = 0
        for place in places:
            if not labels[place].run:
                found[place] = context
            context = hash((context, labels[place].input))
    return found


def _last_rows(labels: Sequence[LabelRow], names: Column, contexts: dict[int, int], use: LabelUse) -> Column:
    """Of the rows for one run or input only the last counts, and `use` is told of the others."""
    counted = np.ones(len(names), bool)
    latest: dict[object, int] = {}
    conflicting = []
    for place in _maybe_repeated(names):
        row = labels[place]
        key = row.tenant, not row.run, names[place], contexts.get(place)
        if (earlier := latest.setdefault(key, place)) != place:
            latest[key], counted[earlier] = place, False
            old, new = labels[earlier].expected, row.expected
            if differs := old != new and [*map(str.casefold, old)] != [*map(str.casefold, new)]:
                conflicting.append(labels[earlier].line)
            use.repeated += differs or place not in contexts  # conversations often begin alike
    use.conflicting, use.conflicting_lines = len(conflicting), sorted(conflicting)[:LINES_SHOWN]
    return counted


def _by_turn(
    labels: Sequence[LabelRow], threads: list[list[int]], wanted: Column, keys: Sequence[TenantKeys]
) -> Table:
    """A turn is known by its input and all those before it, either as they are written or tidied."""
    exact: dict[str, int] = {}
    tidy: dict[str, int] = {}
    for places in threads:
        texts = [labels[place].input or "" for place in places]
        tidied = list(map(_tidy, texts))
        for each in keys:
            if labels[places[0]].tenant in (None, each.tenant):
                for found, spelling in [(exact, texts), (tidy, tidied)][: 1 + (tidied != texts)]:
                    digests = accumulate(each.digests("input", spelling), turn_digest)
                    found.update(pair for pair in zip(digests, places, strict=True) if wanted[pair[1]])
    tidy |= exact
    return _by_digest(np.fromiter(tidy.values(), int), bytes.fromhex("".join(tidy)))


def _by_digest(places: Column, digests: bytes | bytearray) -> Table:
    high, low = np.frombuffer(digests, ">u8").reshape(-1, 2).T.astype(np.uint64, order="C")
    return {"place": places, "high": high, "low": low}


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
    return _by_digest(np.concatenate(found), digests)


def _spellings(texts: list[str], *, line_breaks: bool) -> tuple[Column, Column]:
    """Each distinct spelling, and which text it stands for. An exact text wins, and then a later one."""
    others = {tidy: at for at, tidy in enumerate(map(_tidy, texts)) if tidy != texts[at]}
    if line_breaks:
        others = _respelt(others | {text: at for at, text in enumerate(texts)}) | others
    spellings = _objects([*others, *texts])
    origins = np.append(np.fromiter(others.values(), int), np.arange(len(texts)))
    repeated = _maybe_repeated(spellings)
    wins = np.ones(len(spellings), bool)
    wins[repeated] = False
    wins[list({spellings[at]: at for at in repeated}.values())] = True
    return spellings[wins], origins[wins]


def _tidy(text: str) -> str:
    """Copying leaves spaces around a text or no-break ones in it, and some systems decompose accents.

    A thread's messages also mark their photos, which a run's input does not.
    """
    text = without_photo_marks(text.strip()).rstrip()
    return text if text.isascii() else unicodedata.normalize("NFC", text.replace("\xa0", " "))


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
