"""Cost and tokens from the ledger, grouped and filtered."""

from collections.abc import Mapping, Sequence
from datetime import date, datetime
from typing import TYPE_CHECKING, Any

from sluiceway.policy.end_users import user_names
from sluiceway.policy.thread_names import thread_names
from sluiceway.policy.yaml_files import suggestion
from sluiceway.redaction.redactor import Redactor
from sluiceway.redaction.settings import PiiSettings
from sluiceway.store.errors import SluicewayError
from sluiceway.store.store import Store
from sluiceway.store.summaries import by_the_hour
from sluiceway.store.warehouse import as_dicts, where

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection

GROUPS = {
    "tenant": "tenant",
    "agent": "agent",
    "route": "route",
    "model": "model",
    "alias": "alias",
    "upstream": "upstream",
    "user": "user_id",
    "thread": "thread",
    "key": "key",
    "day": "strftime(local_started_at::DATE, '%Y-%m-%d')",
    "month": "strftime(date_trunc('month', local_started_at), '%Y-%m')",
}
TOTALS = {
    "calls": "count(*)",
    "input_tokens": "sum(input_tokens)",
    "cached_tokens": "sum(cached_tokens)",
    "output_tokens": "sum(output_tokens)",
    # A failed attempt's zero must not make a group of unpriced calls look free.
    "cost_usd": "if(bool_or(cost_usd IS NULL AND input_tokens > 0), nullif(sum(cost_usd), 0), sum(cost_usd))",
    "estimated_calls": "count(*) FILTER (usage_source = 'estimated')",
    "unpriced_calls": "count(*) FILTER (cost_usd IS NULL AND input_tokens > 0)",
    "charge": "if(bool_or(cost_usd IS NULL AND input_tokens > 0), nullif(sum(charge), 0), sum(charge))",
}
COLUMNS = [*TOTALS, "currency"]
HOURLY_TOTALS = {name: f"sum({name})" for name in TOTALS} | {
    name: f"if(sum(unpriced_calls) > 0, nullif(sum({name}), 0), sum({name}))"
    for name in ("cost_usd", "charge")
}
"""The same totals, from the ledger's hourly summary."""
NAMES = {"user": user_names, "thread": thread_names}
THREADED_CALLS = """(
    SELECT calls.* REPLACE (coalesce(calls.thread, of_run) AS thread) FROM calls
    LEFT JOIN (SELECT tenant, run_id, min(thread) AS of_run FROM calls GROUP BY ALL) USING (tenant, run_id)
)"""
"""A call that names no thread counts toward that of its run."""


class UnknownGroup(SluicewayError):
    pass


def groups_in(text: str) -> list[str]:
    return list(dict.fromkeys(name.strip().lower() for name in text.split(",")))


async def cost_rows(
    store: Store,
    by: Sequence[str],
    *,
    tenant: str | None = None,
    since: date | None = None,
    before: date | None = None,
    conditions: Mapping[str, object] | None = None,
) -> list[dict[str, Any]]:
    """A row for each group and currency, with the columns `by` and then `COLUMNS`.

    A date is a day of each call's tenant, and a datetime is UTC. `conditions` are for `where`, on agent,
    route and model.
    """
    for group in by:
        if group not in GROUPS:
            raise UnknownGroup(f"Cannot group by `{group}`. {suggestion(group, GROUPS)}")
    whole_hours = not any(
        isinstance(end, datetime) and (end.minute or end.second or end.microsecond) for end in (since, before)
    )
    hourly = bool(by) and whole_hours and not {"user", "thread", "key", "upstream", "alias"} & {*by}
    columns = [f'{GROUPS[group]} AS "{group}"' for group in by]
    columns += [f"{sql} AS {name}" for name, sql in (HOURLY_TOTALS if hourly else TOTALS).items()]
    columns.append("currency")
    if named := [group for group in by if group in NAMES]:
        columns.append("any_value(tenant) AS names_tenant")
    filters, values = where(
        {
            "tenant = ?": tenant,
            f"{_clock(since)} >= ?": since,
            f"{_clock(before)} < ?": before,
            **(conditions or {}),
        }
    )
    order = [f'"{group}"' for group in by if group in ("tenant", "day", "month")]

    def read(duck: "DuckDBPyConnection") -> list[dict[str, Any]]:
        source = by_the_hour(duck, "ledger_hours") if hourly else "calls"
        source = THREADED_CALLS if "thread" in by else source
        return as_dicts(
            duck.execute(
                f"FROM (SELECT {', '.join(columns)} FROM {source} WHERE {filters} GROUP BY ALL)"
                f" ORDER BY {', '.join([*order, 'cost_usd DESC NULLS LAST', 'calls DESC'])}",
                values,
            )
        )

    rows = await store.warehouse.query(read)
    if named:
        await _show_names(store, rows, named)
    return rows


def _clock(end: date | None) -> str:
    return "started_at" if isinstance(end, datetime) else "local_started_at"


async def _show_names(store: Store, rows: list[dict[str, Any]], groups: list[str]) -> None:
    """What has been erased keeps only its id. A name that is itself PII shows as its placeholder."""
    redactor, names = Redactor(store), {}
    for row in rows:
        tenant = row.pop("names_tenant")
        for group in filter(row.get, groups):
            if (tenant, group) not in names:
                names[tenant, group] = await NAMES[group](store, tenant)
            if name := names[tenant, group].get(row[group]):
                row[group] = await redactor.label(await store.keyring.of(tenant), PiiSettings(), name)
