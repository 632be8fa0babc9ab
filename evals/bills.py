"""A tenant's month as a file to send to it: charges that add up to the cent, and no cost."""

import re
from collections.abc import Sequence
from decimal import ROUND_HALF_UP, Decimal
from typing import NamedTuple
from zoneinfo import ZoneInfo

from sluiceway.evals import periods
from sluiceway.evals.costs import cost_rows
from sluiceway.evals.spreadsheets import to_csv
from sluiceway.policy.tenants import Tenants
from sluiceway.store.errors import bad_request
from sluiceway.store.records.base import now
from sluiceway.store.store import Store

COUNTS = ("calls", "input_tokens", "cached_tokens", "output_tokens", "estimated_calls", "unpriced_calls")
NO_DECIMALS = "BIF CLP DJF GNF ISK JPY KMF KRW PYG RWF UGX VND VUV XAF XOF XPF"
THREE_DECIMALS = "BHD IQD JOD KWD LYD OMR TND"
READ_AS_NUMBER = re.compile(r"0[0-9]+|[0-9]{12,}|[0-9]+[eE][0-9]+")
"""Names that Excel would change: it drops leading zeros, and keeps 15 digits of a customer's 18."""


class Bill(NamedTuple):
    file: bytes
    month: str
    calls: int
    unpriced_calls: int
    warnings: list[str]
    """Why it may not be all that the tenant owes for the month."""


async def make_bill(
    store: Store, tenants: Tenants, tenant: str, month: str, by: Sequence[str], currency: str | None
) -> Bill:
    zone = tenants.policies.timezone(tenant)
    try:
        since, before = periods.month(month, zone)
    except ValueError as error:
        raise bad_request(str(error)) from None
    groups, month = list(dict.fromkeys(["tenant", "month", *by])), f"{since:%Y-%m}"
    rows = await cost_rows(store, groups, tenant=tenant, since=since, before=before)
    if not rows:
        await tenants.require_known(store.db, tenant)
    loaded = tenants.policies.by_tenant.get(tenant)
    terms = loaded.policy.billing if loaded else None
    found = sorted({row["currency"] for row in rows}) or [terms.currency if terms else "USD"]
    if currency is None:
        at_cost = any(row["currency"] == "USD" and row["charge"] == (row["cost_usd"] or -1) for row in rows)
        problems = [f"There are charges in {' and '.join(found)}."] * (len(found) > 1)
        if at_cost and terms and terms.per_dollar != 1:
            problems.append("Calls made before `billing` was set are charged at your cost, in USD.")
        if problems:
            raise bad_request(f"{' '.join(problems)} Name the `currency` to bill.")
    if (currency := (currency or found[0]).upper()) not in found:
        raise bad_request(f"{month} has charges only in {' and '.join(found)}.")

    warnings = [f"{month} has not ended in {zone}."] * (now().astimezone(ZoneInfo(zone)).date() < before)
    if others := [each for each in found if each != currency]:
        warnings.append(f"The month's charges in {' and '.join(others)} are not on this bill.")
    rows = [row for row in rows if row["currency"] == currency]
    rows.sort(key=lambda row: [row[name] or "" for name in groups])  # so that a cent never changes lines
    for row in rows:
        row |= {name: f"'{row[name]}" for name in groups if READ_AS_NUMBER.fullmatch(row[name] or "")}
    decimals = 0 if currency in NO_DECIMALS.split() else 3 if currency in THREE_DECIMALS.split() else 2
    units = _rounded([(row["charge"] or Decimal(0)).scaleb(decimals) for row in rows])
    sums = {name: sum(row[name] for row in rows) for name in COUNTS}
    total = dict.fromkeys(groups) | sums | {"tenant": "Total", "month": month, "currency": currency}
    lines = (
        row | {"charge": f"{Decimal(amount).scaleb(-decimals):f}"}
        for row, amount in zip([*rows, total], [*units, sum(units)], strict=True)
    )
    text = to_csv([*groups, *COUNTS, "charge", "currency"], lines)
    # Without the byte order mark, Excel misreads Chinese.
    return Bill(text.encode("utf-8-sig"), month, sums["calls"], sums["unpriced_calls"], warnings)


def _rounded(amounts: list[Decimal]) -> list[int]:
    """Whole numbers that add up to the rounded sum. Those with the largest remainders are rounded up."""
    wholes = [int(each) for each in amounts]
    left = int(sum(amounts, Decimal(0)).to_integral_value(ROUND_HALF_UP)) - sum(wholes)
    for place in sorted(range(len(amounts)), key=lambda at: wholes[at] - amounts[at])[:left]:
        wholes[place] += 1
    return wholes
