"""Cost and tokens from the ledger, grouped and filtered."""

from collections.abc import Sequence
from datetime import datetime
from typing import Any

from sluiceway.policy.end_users import user_names
from sluiceway.policy.yaml_files import suggestion
from sluiceway.redaction.redactor import Redactor
from sluiceway.redaction.settings import PiiSettings
from sluiceway.store.errors import SluicewayError
from sluiceway.store.store import Store
from sluiceway.store.warehouse import where

GROUPS = {
    "tenant": "tenant",
    "agent": "agent",
    "route": "route",
    "model": "model",
    "user": "user_id",
    "key": "key",
    "day": "strftime(started_at::DATE, '%Y-%m-%d')",
    "month": "strftime(date_trunc('month', started_at), '%Y-%m')",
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
}


async def cost_rows(
    store: Store,
    by: Sequence[str],
    *,
    tenant: str | None = None,
    since: datetime | None = None,
    before: datetime | None = None,
) -> list[dict[str, Any]]:
    """A row for each group, with the columns `by` and then `TOTALS`. Times are UTC."""
    for group in by:
        if group not in GROUPS:
            raise SluicewayError(f"Cannot group by `{group}`. {suggestion(group, GROUPS)}")
    columns = [f'{GROUPS[group]} AS "{group}"' for group in by] + [
        f"{sql} AS {name}" for name, sql in TOTALS.items()
    ]
    if "user" in by:
        columns.append("any_value(tenant) AS users_tenant")
    filters, values = where({"tenant = ?": tenant, "started_at >= ?": since, "started_at < ?": before})
    order = [f'"{group}"' for group in by if group in ("tenant", "day", "month")]
    rows = await store.warehouse.rows(
        f"FROM (SELECT {', '.join(columns)} FROM calls WHERE {filters} GROUP BY ALL)"
        f" ORDER BY {', '.join([*order, 'cost_usd DESC NULLS LAST', 'calls DESC'])}",
        *values,
    )
    if "user" in by:
        await _name_users(store, rows)
    return rows


async def _name_users(store: Store, rows: list[dict[str, Any]]) -> None:
    """An erased end user keeps only the random id. A name that is itself PII shows as its placeholder."""
    redactor, names = Redactor(store), {}
    for row in rows:
        tenant = row.pop("users_tenant")
        if row["user"] and tenant not in names:
            names[tenant] = await user_names(store, tenant)
        if row["user"] and (name := names[tenant].get(row["user"])):
            row["user"] = redactor.tag(await store.keyring.of(tenant), PiiSettings(), name)
