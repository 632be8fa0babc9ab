"""Joining labels to runs, inside DuckDB.

The result is the temporary table `judged`: a row for each selected run, with `taken` and `expected` as
JSON text (`expected` is NULL where the run has no label). A label's raw input never enters DuckDB.
"""

import functools
import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from typing import TYPE_CHECKING, Literal

import msgspec

from sluiceway.evals.label_columns import LabelColumns, columns_of
from sluiceway.evals.label_files import LabelRow
from sluiceway.evals.report import LabelUse
from sluiceway.evals.scratch import CHUNK_ROWS, Chunk, chunk, create_table, load_table, select_runs
from sluiceway.evals.selection import Selection
from sluiceway.store.sealing import TenantKeys
from sluiceway.store.store import Store

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection

Labels = Sequence[LabelRow] | LabelColumns | Literal["people", "model"]
"""The rows of a file, or whose stored labels to use."""

LINES_SHOWN = 10

_KEPT = """tenant, run_id, status::ENUM('running', 'waiting', 'done', 'failed', 'cancelled') AS status,
    to_json(route)::VARCHAR AS taken, cost_usd, unpriced_calls::INTEGER AS unpriced_calls,
    duration_ms, started_at"""
# In order of precedence. A digest is keyed by its tenant, so it matches no other tenant's run.
_KEYS = {
    "by_tenant_run": "length(tenant) || ':' || tenant || run_id",
    "by_run": "run_id",
    "by_input": "input_digest",
}


class Matcher:
    """Made on the event loop, where tenants' keys are fetched, and then applied in the query's thread."""

    def __init__(self, labels: LabelColumns | str, keys: Sequence[TenantKeys]) -> None:
        self._labels = labels
        self._keys = keys

    def apply(self, duck: "DuckDBPyConnection", selection: Selection, also: Sequence[str] = ()) -> LabelUse:
        """Create `judged`. `also` names more columns of `runs` to keep in it."""
        labels = self._labels
        if isinstance(labels, str):
            select_runs(duck, selection, ", ".join([_KEPT, *also]))
            return _join_stored(duck, labels)
        use = LabelUse(source="file", total=len(labels.lines))
        passing = ["input_digest"] if "input_digest" not in also and not all(labels.runs) else []
        with ThreadPoolExecutor(1) as beside:  # Python hashes the inputs while DuckDB gathers the runs
            prepared = beside.submit(_prepare, labels, self._keys, use)
            select_runs(duck, selection, ", ".join([_KEPT, *also, *passing]))
        _join_file(duck, labels, *prepared.result(), use, passing)
        return use


async def matcher(store: Store, labels: Labels, tenant: str | None) -> Matcher:
    found = labels if isinstance(labels, str | LabelColumns) else columns_of(labels)
    if isinstance(found, str) or all(found.runs):
        return Matcher(found, [])
    tenants = await store.warehouse.rows(
        "SELECT DISTINCT tenant FROM run_updates WHERE tenant = coalesce(?, tenant)", tenant
    )
    return Matcher(found, [await store.keyring.of(row["tenant"]) for row in tenants])


def _join_stored(duck: "DuckDBPyConnection", whose: str) -> LabelUse:
    duck.execute(
        """CREATE OR REPLACE TEMP TABLE judged AS
        SELECT selected.*, to_json(expected)::VARCHAR AS expected
        FROM selected LEFT JOIN (FROM labels WHERE by_model = ?) USING (tenant, run_id)""",
        [whose == "model"],
    )
    duck.execute("DROP TABLE selected")
    return LabelUse(source=whose, total=duck.execute("SELECT count(expected) FROM judged").fetchall()[0][0])


def _join_file(
    duck: "DuckDBPyConnection",
    labels: LabelColumns,
    tables: dict[str, list[Chunk]],
    replaced: list[int],
    use: LabelUse,
    passing: list[str],
) -> None:
    import numpy as np

    for name, chunks in tables.items():
        load_table(duck, name, {"key": "VARCHAR", "place": "INTEGER", "expected": "VARCHAR"}, chunks)
        chunks.clear()
    duck.execute(
        f"""CREATE OR REPLACE TEMP TABLE judged AS
        SELECT selected.* {"".join(f"EXCLUDE ({name})" for name in passing)},
            coalesce({", ".join(f"{name}.expected" for name in tables)}) AS expected,
            {", ".join(f"{name}.place AS {name}" for name in tables)}
        FROM selected {" ".join(f"LEFT JOIN {name} ON {name}.key = {_KEYS[name]}" for name in tables)}"""
    )
    duck.execute("DROP TABLE selected")
    unmatched = np.ones(use.total, dtype=bool)
    unmatched[replaced] = False
    for name in tables:
        duck.execute(f"DROP TABLE {name}")
        places = duck.execute(f"SELECT {name} FROM judged WHERE {name} IS NOT NULL").fetchnumpy()[name]
        unmatched[places] = False
        if name == "by_run" and (shared := np.flatnonzero(np.bincount(places) > 1).tolist()):
            use.ambiguous, use.ambiguous_lines = (
                len(shared),
                [labels.lines[at] for at in shared[:LINES_SHOWN]],
            )
            unless_named = " AND by_tenant_run IS NULL" if "by_tenant_run" in tables else ""
            create_table(duck, "shared", {"place": "INTEGER"}, zip(shared, strict=True))
            duck.execute(f"UPDATE judged SET expected = NULL WHERE by_run IN (FROM shared){unless_named}")
    use.unmatched = int(unmatched.sum())
    use.unmatched_lines = [labels.lines[at] for at in np.flatnonzero(unmatched)[:LINES_SHOWN].tolist()]


def _prepare(
    labels: LabelColumns, keys: Sequence[TenantKeys], use: LabelUse
) -> tuple[dict[str, list[Chunk]], list[int]]:
    """The tables of keys that `_KEYS` names, and the places of the rows that later rows replace."""
    as_json = functools.cache(lambda route: msgspec.json.encode(route).decode())
    expected = list(map(as_json, labels.expected))
    # For each tenant that rows name (None for any), the place of the last row with each run id or input.
    by_run, by_input = (
        defaultdict[str | None, dict[str, int]](dict),
        defaultdict[str | None, dict[str, int]](dict),
    )
    replaced, conflicting = [], []
    for place, (tenant, run, text) in enumerate(zip(labels.tenants, labels.runs, labels.inputs, strict=True)):
        index, key = (by_run[tenant], run) if run else (by_input[tenant], text or "")
        if (earlier := index.setdefault(key, place)) != place:
            index[key] = place
            replaced.append(earlier)
            if expected[earlier].casefold() != expected[place].casefold():
                conflicting.append(labels.lines[earlier])
    use.repeated, use.conflicting = len(replaced), len(conflicting)
    use.conflicting_lines = conflicting[:LINES_SHOWN]

    tables: dict[str, list[Chunk]] = {name: [] for name in _KEYS}

    def add(table: str, names: list[str], places: list[int]) -> None:
        tables[table].append(chunk(names, places, [expected[place] for place in places]))

    for tenant, runs in by_run.items():
        for names, places in _in_chunks(runs):
            if tenant:
                add("by_tenant_run", [f"{len(tenant)}:{tenant}{name}" for name in names], places)
            else:
                add("by_run", names, places)
    for each in keys:
        own, general = by_input.get(each.tenant, {}), by_input.get(None, {})
        texts, digest = general | own if general and own else general or own, each.digest
        for index in (texts, _tidied(texts)):
            for names, places in _in_chunks(index):
                add("by_input", [digest("input", name) for name in names], places)
    return {name: chunks for name, chunks in tables.items() if chunks} or {"by_run": []}, replaced


def _tidied(texts: dict[str, int]) -> dict[str, int]:
    """A spreadsheet leaves spaces around a cell, and some systems save accents decomposed."""
    normal = unicodedata.normalize
    return {
        tidy: place
        for text, place in texts.items()
        if (tidy := normal("NFC", text.strip())) != text and tidy not in texts
    }


def _in_chunks(index: dict[str, int]) -> Iterator[tuple[list[str], list[int]]]:
    names, places = iter(index), iter(index.values())
    while some := list(islice(names, CHUNK_ROWS)):
        yield some, list(islice(places, CHUNK_ROWS))
