"""The keys by which a file's labels find their runs: run ids, and tenant-keyed digests of inputs."""

import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import count, islice
from typing import cast

import msgspec

from sluiceway.evals.labels.columns import LabelColumns
from sluiceway.evals.labels.use import LINES_SHOWN, LabelUse
from sluiceway.evals.temp_tables import CHUNK_ROWS, Chunk, chunk
from sluiceway.store.sealing import TenantKeys

MOST_RESPELT = 100_000
"""A longer file was written by a program, and each spelling costs a hash."""

# In order of precedence. A digest is keyed by its tenant, so it matches no other tenant's run.
KEYS = {
    "by_tenant_run": "length(tenant) || ':' || tenant || run_id",
    "by_run": "run_id",
    "by_input": "input_digest",
}

Index = dict[str | None, dict[str, int]]
"""For each tenant that rows name (None for any), the place of the last row with each run id or input."""


def key_tables(
    labels: LabelColumns, keys: Sequence[TenantKeys], use: LabelUse
) -> tuple[dict[str, list[Chunk]], list[int]]:
    """Rows of (key, place, expected) for the tables in `KEYS`, and the places that later rows replace."""
    by_run, by_input, replaced = _index(labels, use)
    as_json = {route: msgspec.json.encode(route).decode() for route in set(labels.expected)}
    expected = list(map(as_json.__getitem__, labels.expected))
    tables: dict[str, list[Chunk]] = {name: [] for name in KEYS}

    def add(table: str, names: list[str], places: list[int]) -> None:
        tables[table].append(chunk(names, places, list(map(expected.__getitem__, places))))

    for tenant, runs in by_run.items():
        for names, places in _in_chunks(runs):
            if tenant:
                add("by_tenant_run", [f"{len(tenant)}:{tenant}{name}" for name in names], places)
            else:
                add("by_run", names, places)
    spellings = _respelt if len(labels.lines) <= MOST_RESPELT else _tidied
    for each in keys:
        own, general = by_input.get(each.tenant, {}), by_input.get(None, {})
        texts, digest = general | own if general and own else general or own, each.digest
        for index in (texts, spellings(texts)):
            for names, places in _in_chunks(index):
                add("by_input", [digest("input", name) for name in names], places)
    return {name: chunks for name, chunks in tables.items() if chunks} or {"by_run": []}, replaced


def _index(labels: LabelColumns, use: LabelUse) -> tuple[Index, Index, list[int]]:
    by_run: Index = defaultdict(dict)
    by_input: Index = defaultdict(dict)
    for index, column in (by_run, labels.runs), (by_input, () if any(labels.runs) else labels.inputs):
        if all(column) and not any(labels.tenants):  # most files are of one kind, and repeat nothing
            index[None] = dict(zip(cast(list[str], column), count()))
            if len(index[None]) == len(labels.lines):
                return by_run, by_input, []
            index.clear()
    replaced, conflicting = [], []
    for place, (tenant, run, text) in enumerate(zip(labels.tenants, labels.runs, labels.inputs, strict=True)):
        places, key = (by_run[tenant], run) if run else (by_input[tenant], text or "")
        if (earlier := places.setdefault(key, place)) != place:
            places[key] = place
            replaced.append(earlier)
            old, new = ([*map(str.casefold, labels.expected[at])] for at in (earlier, place))
            if old != new:
                conflicting.append(labels.lines[earlier])
    use.repeated, use.conflicting = len(replaced), len(conflicting)
    use.conflicting_lines = conflicting[:LINES_SHOWN]
    return by_run, by_input, replaced


def _tidied(texts: dict[str, int]) -> dict[str, int]:
    """Copying leaves spaces around a text or no-break ones in it, and some systems decompose accents."""
    normal = unicodedata.normalize
    return {
        tidy: place
        for text, place in texts.items()
        if (not text.isascii() or text.strip() != text)
        and (tidy := normal("NFC", text.strip().replace("\xa0", " "))) != text
        and tidy not in texts
    }


def _respelt(texts: dict[str, int]) -> dict[str, int]:
    """A sheet keeps neither the kind of a line break nor one at the end, and a run's digest has both."""
    tidied = _tidied(texts)
    spellings = {
        spelling: place
        for text, place in (tidied | texts).items()
        for plain in [text.replace("\r\n", "\n").rstrip("\n")]
        for lines in (plain, plain + "\n")
        for spelling in (lines, lines.replace("\n", "\r\n"))
    }
    return {text: place for text, place in (spellings | tidied).items() if text not in texts}


def _in_chunks(index: dict[str, int]) -> Iterator[tuple[list[str], list[int]]]:
    names, places = iter(index), iter(index.values())
    while some := list(islice(names, CHUNK_ROWS)):
        yield some, list(islice(places, CHUNK_ROWS))
