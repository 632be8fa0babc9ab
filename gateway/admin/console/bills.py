"""Where a tenant is billed, its own people see its charges and never the operator's cost."""

import re
from typing import NamedTuple

from sluiceway.gateway.admin.console.visits import Visit
from sluiceway.policy.model import Billing
from sluiceway.store.warehouse_tables import literal


def own_billing(visit: Visit) -> Billing | None:
    """None for an admin, and for a tenant that pays the cost."""
    tenant = visit.viewer.tenant
    return visit.gateway.authority.policy(tenant).billing if tenant else None


class Amounts(NamedTuple):
    """The money that a viewer may see, for SQL over rows with `cost_usd`, `charge` and `currency`."""

    column: str
    currency: str

    @property
    def sum(self) -> str:
        if self.column == "cost_usd":
            return "sum(cost_usd)"
        return f"sum(charge * (currency = {literal(self.currency)})::INT)"


def amounts_for(visit: Visit, currency: str | None = None) -> Amounts:
    if billing := own_billing(visit):
        asked = visit.query.get("currency", "")
        return Amounts("charge", currency or (asked if re.fullmatch("[A-Z]{3}", asked) else billing.currency))
    return Amounts("cost_usd", "USD")
