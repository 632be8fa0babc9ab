"""Joining labels to runs, inside DuckDB.

The result is the temporary table `judged`: a row for each selected run, with `taken` and `expected` as
JSON text (`expected` is NULL where the run has no label). Raw label text never enters DuckDB.
"""

import functools
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import islice
from typing import TYPE_CHECKING, Literal

import msgspec

from sluiceway.evals.label_files import LabelRow
from sluiceway.evals.report import LabelUse, Route
from sluiceway.evals.selection import Selection
from sluiceway.store.sealing import TenantKeys
from sluiceway.store.store import Store

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection

Labels = Sequence[LabelRow] | Literal["people", "model"]
"""The rows of a file, or whose stored labels to use."""

LINES_SHOWN = 10
CHUNK_ROWS = 50_000

_KEPT = """
    runs.tenant, runs.run_id, graph, version, status, to_json(route)::VARCHAR AS taken, cost_usd,
    unpriced_calls, duration_ms, started_at"""
# In order of precedence. A digest is keyed by its tenant, so it matches no other tenant's run.
_JOINS = {
    "by_tenant_run": "by_tenant_run.key = run_id AND by_tenant_run.tenant = runs.tenant",
    "by_run": "by_run.key = run_id",
    "by_input": "by_input.key = input_digest",
}


class Matcher:
    """Made on the event loop, where tenants' keys are fetched, and then applied in the query's thread."""

    def __init__(self, labels: Labels, keys: Sequence[TenantKeys]) -> None:
        self._labels = labels
        self._keys = keys

    def apply(self, duck: "DuckDBPyConnection", selection: Selection, also: str = "") -> LabelUse:
        """Create `judged`. `also` names more columns of `runs` to keep, each after a comma."""
        if isinstance(self._labels, str):
            return _match_stored(duck, selection, _KEPT + also, self._labels)
        return _match_rows(duck, selection, _KEPT + also, self._labels, self._keys)


async def matcher(store: Store, labels: Labels, tenant: str | None) -> Matcher:
    if isinstance(labels, str) or all(row.run for row in labels):
        return Matcher(labels, [])
    tenants = await store.warehouse.rows(
        "SELECT DISTINCT tenant FROM run_updates WHERE tenant = coalesce(?, tenant)", tenant
    )
    return Matcher(labels, [await store.keyring.of(row["tenant"]) for row in tenants])


def create_table(
    duck: "DuckDBPyConnection", name: str, columns: Mapping[str, str], rows: Iterable[Sequence[object]]
) -> None:
    """A temporary table. Rows go in as JSON by column, which is far quicker than binding each value."""
    duck.execute(f"CREATE OR REPLACE TEMP TABLE {name} ({', '.join(map(' '.join, columns.items()))})")
    values = ", ".join(f"""unnest(from_json(?, '["{kind}"]'))""" for kind in columns.values())
    rest = iter(rows)
    while chunk := list(islice(rest, CHUNK_ROWS)):
        parameters = [msgspec.json.encode(column).decode() for column in zip(*chunk, strict=True)]
        duck.execute(f"INSERT INTO {name} SELECT {values}", parameters)


def _match_stored(duck: "DuckDBPyConnection", selection: Selection, columns: str, whose: str) -> LabelUse:
    runs, parameters = selection.query()
    duck.execute(
        f"""CREATE OR REPLACE TEMP TABLE judged AS
        SELECT {columns}, to_json(expected)::VARCHAR AS expected FROM ({runs}) AS runs
        LEFT JOIN (FROM labels WHERE by_model = ?) USING (tenant, run_id)""",
        [*parameters, whose == "model"],
    )
    return LabelUse(source=whose, total=duck.execute("SELECT count(expected) FROM judged").fetchall()[0][0])


def _match_rows(
    duck: "DuckDBPyConnection",
    selection: Selection,
    columns: str,
    rows: Sequence[LabelRow],
    keys: Sequence[TenantKeys],
) -> LabelUse:
    import numpy as np

    use = LabelUse(source="file", total=len(rows))
    by_run, by_input, replaced = _index(rows, use)
    as_json = functools.cache(_json)
    shape = {"tenant": "VARCHAR", "key": "VARCHAR", "place": "INTEGER", "expected": "VARCHAR"}
    sources: dict[str, Iterable[tuple[str | None, str, int]]] = {}
    if by_run.keys() - {None}:
        sources["by_tenant_run"] = (
            (tenant, run, place) for tenant, runs in by_run.items() if tenant for run, place in runs.items()
        )
    if None in by_run:
        sources["by_run"] = ((None, run, place) for run, place in by_run[None].items())
    if by_input or not sources:
        sources["by_input"] = _digests(by_input, keys)
    for name, source in sources.items():
        filled = ((tenant, key, place, as_json(rows[place].expected)) for tenant, key, place in source)
        create_table(duck, name, shape, filled)
    by_run.clear()
    by_input.clear()

    runs, parameters = selection.query()
    duck.execute(
        f"""CREATE OR REPLACE TEMP TABLE judged AS
        SELECT {columns}, coalesce({", ".join(f"{name}.expected" for name in sources)}) AS expected,
            {", ".join(f"{name}.place AS {name}" for name in sources)}
        FROM ({runs}) AS runs {" ".join(f"LEFT JOIN {name} ON {_JOINS[name]}" for name in sources)}""",
        parameters,
    )
    unmatched = np.ones(len(rows), dtype=bool)
    unmatched[replaced] = False
    for name in sources:
        duck.execute(f"DROP TABLE {name}")
        places = duck.execute(f"SELECT {name} FROM judged WHERE {name} IS NOT NULL").fetchnumpy()[name]
        unmatched[places] = False
        if name == "by_run" and (shared := np.flatnonzero(np.bincount(places) > 1).tolist()):
            use.ambiguous, use.ambiguous_lines = len(shared), [rows[at].line for at in shared[:LINES_SHOWN]]
            unless_named = " AND by_tenant_run IS NULL" if "by_tenant_run" in sources else ""
            create_table(duck, "shared", {"place": "INTEGER"}, zip(shared, strict=True))
            duck.execute(f"UPDATE judged SET expected = NULL WHERE by_run IN (FROM shared){unless_named}")
    use.unmatched = int(unmatched.sum())
    use.unmatched_lines = [rows[place].line for place in np.flatnonzero(unmatched)[:LINES_SHOWN]]
    return use


_Index = dict[str | None, dict[str, int]]
"""For each tenant that rows name (None for any), the place of the last row with each run id or input."""


def _index(rows: Sequence[LabelRow], use: LabelUse) -> tuple[_Index, _Index, list[int]]:
    by_run: _Index = defaultdict(dict)
    by_input: _Index = defaultdict(dict)
    replaced, conflicting = [], []
    for place, row in enumerate(rows):
        index, key = (by_run[row.tenant], row.run) if row.run else (by_input[row.tenant], row.input or "")
        if (earlier := index.setdefault(key, place)) != place:
            index[key] = place
            replaced.append(earlier)
            if _json(rows[earlier].expected).casefold() != _json(row.expected).casefold():
                conflicting.append(rows[earlier].line)
    use.repeated, use.conflicting = len(replaced), len(conflicting)
    use.conflicting_lines = conflicting[:LINES_SHOWN]
    return by_run, by_input, replaced


def _digests(by_input: _Index, keys: Sequence[TenantKeys]) -> Iterator[tuple[None, str, int]]:
    for tenant in keys:
        own, general = by_input.get(tenant.tenant, {}), by_input.get(None, {})
        texts = general | own if general and own else general or own
        # A spreadsheet leaves spaces around a cell, and some systems save accents decomposed.
        tidied = {
            tidy: place
            for text, place in texts.items()
            if (tidy := unicodedata.normalize("NFC", text.strip())) != text and tidy not in texts
        }
        digest = tenant.digest
        for each in (texts, tidied):
            yield from ((None, digest("input", text), place) for text, place in each.items())


def _json(route: Route) -> str:
    return msgspec.json.encode(route).decode()
