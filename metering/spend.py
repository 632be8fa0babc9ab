"""Reading the counters of the `spend` table, added up over periods."""

import functools
from collections.abc import Iterable

from sluiceway.metering.budgets import CounterState
from sluiceway.metering.periods import MONTH_NAME_LENGTH, Period
from sluiceway.store.database import Tx, marks

IS_MONTH = f"length(period) = {MONTH_NAME_LENGTH}"
IS_QUARTER = f"length(period) > {MONTH_NAME_LENGTH}"
SCOPES_AT_ONCE = 50

States = dict[tuple[str, str], dict[Period, CounterState]]
"""By tenant and scope."""


def read_states(tx: Tx, wanted: Iterable[tuple[str, str, Period]]) -> States:
    """A scope's periods are read in one statement, so that a settlement shows in all of its rows or none."""
    states: States = {}
    for tenant, scope, period in wanted:
        states.setdefault((tenant, scope), {})[period] = CounterState()
    alike: dict[tuple[Period, ...], list[tuple[str, str]]] = {}
    for key, own in states.items():
        alike.setdefault(tuple(own), []).append(key)
    for periods, keys in alike.items():
        for start in range(0, len(keys), SCOPES_AT_ONCE):
            some = {key: states[key] for key in keys[start : start + SCOPES_AT_ONCE]}
            tenants, scopes = zip(*some, strict=True)
            sql, values = _query(periods, tuple(set(tenants)), tuple(set(scopes)))
            for tenant, scope, position, sign, spent, held, calls in tx.all(sql, *values):
                if found := some.get((tenant, scope)):
                    found[periods[position]].add(sign * int(spent), sign * int(held), sign * int(calls))
    return states


@functools.lru_cache(maxsize=1024)
def _query(
    periods: tuple[Period, ...], tenants: tuple[str, ...], scopes: tuple[str, ...]
) -> tuple[str, list[str]]:
    selects, values = [], list[str]()
    own = f"FROM spend WHERE tenant IN ({marks(tenants)}) AND scope IN ({marks(scopes)})"
    for position, period in enumerate(periods):
        for sign, condition, bounds in _parts(period):
            if condition.endswith(IS_QUARTER):
                sums = f"sum(spent), sum(held), 0 {own} AND {condition} GROUP BY tenant, scope"
            else:  # a lifetime's months are added in Python, since they may pass SQLite's largest integer
                sums = f"spent, held, calls {own} AND {condition}"
            selects.append(f"SELECT tenant, scope, {position}, {sign}, {sums}")
            values += (*tenants, *scopes, *bounds)
    return " UNION ALL ".join(selects), values


def _parts(period: Period) -> list[tuple[int, str, tuple[str, ...]]]:
    """Each has a sign, a condition on rows, and its values."""
    if period.is_total:
        return [(1, IS_MONTH, ())]
    between = f"period >= ? AND period < ? AND {IS_QUARTER}"
    quarters = [(sign, between, (first, last)) for first, last, sign in period.quarters]
    return [*quarters] if period.row is None else [(1, "period = ?", (period.row,)), *quarters]
