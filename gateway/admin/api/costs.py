"""The `costs` and `bill` commands, over HTTP."""

import contextlib
from collections.abc import Iterator
from typing import Annotated, Any

import msgspec
from msgspec import Meta

from sluiceway.evals.bills import make_bill
from sluiceway.evals.costs import GROUPS, UnknownGroup, cost_rows, groups_in
from sluiceway.evals.periods import day_or_moment, month
from sluiceway.gateway.admin.api.operations import AdminRequest, Operation, Query
from sluiceway.store.errors import Refusal, bad_request
from sluiceway.store.warehouse import WarehouseBusy


class Report(Query, kw_only=True):
    by: Annotated[str, Meta(description=f"Any of {', '.join(GROUPS)}, with commas between.")] = "tenant"
    tenant: Annotated[str | None, Meta(description="Only this tenant's calls.")] = None
    month: Annotated[str | None, Meta(description="One month, such as 2027-01, or `last`.")] = None
    since: Annotated[str | None, Meta(description="A month, a date, a time, or an age such as 7d.")] = None
    until: Annotated[str | None, Meta(description="To the end of this month or date, or to this time.")] = (
        None
    )


class BillQuery(Query, kw_only=True):
    month: Annotated[str, Meta(description="One month, such as 2027-01, or `last`.")] = "last"
    by: Annotated[str, Meta(description="What each line is for, as in `costs`.")] = "model"
    currency: Annotated[str | None, Meta(description="Needed where the month has several.")] = None


class Costs(msgspec.Struct):
    data: Annotated[list[dict[str, Any]], Meta(description="The rows of `sluiceway costs --json`.")]


async def get_costs(request: AdminRequest) -> None:
    """Gives cost and tokens, as `sluiceway costs` does."""
    asked: Report = request.query
    if asked.month is not None and (asked.since or asked.until):
        raise bad_request("Give either `month`, or `since` and `until`.")
    try:
        since = None if asked.since is None else day_or_moment(asked.since, is_end=False)
        before = None if asked.until is None else day_or_moment(asked.until, is_end=True)
        if asked.month is not None:
            since, before = month(asked.month, request.tenants.policies.timezone(asked.tenant))
    except ValueError as error:
        raise bad_request(str(error)) from None
    groups = groups_in(asked.by)
    with _refusals():
        await request.store.warehouse.load()  # a query would settle for an old copy, and a bill must not
        rows = await cost_rows(request.store, groups, tenant=asked.tenant, since=since, before=before)
    if asked.tenant is not None and not rows:
        await request.tenants.require_known(request.store.db, asked.tenant)
    await request.http.reply(Costs(rows))


async def get_bill(request: AdminRequest) -> None:
    """Gives a month's charges as a CSV to send to the tenant, as `sluiceway bill` does.

    The header `x-sluiceway-warning` says if the month has not ended, or if charges are left out.
    """
    asked: BillQuery = request.query
    with _refusals():
        await request.store.warehouse.load()
        bill = await make_bill(
            request.store, request.tenants, request.tenant, asked.month, groups_in(asked.by), asked.currency
        )
    headers = {"content-type": "text/csv; charset=utf-8"}
    unpriced = [f"{bill.unpriced_calls} calls have no known price."] * bool(bill.unpriced_calls)
    if warnings := bill.warnings + unpriced:
        headers["x-sluiceway-warning"] = " ".join(warnings)
    await request.http.reply(bill.file, headers=headers)


@contextlib.contextmanager
def _refusals() -> Iterator[None]:
    try:
        yield
    except UnknownGroup as error:
        raise bad_request(str(error)) from None
    except WarehouseBusy as error:
        raise Refusal(503, "report_unavailable", str(error), retry_after=5) from None


OPERATIONS = [
    Operation("GET", "/admin/v1/costs", get_costs, Costs, query=Report),
    Operation("GET", "/admin/v1/tenants/{tenant}/bill", get_bill, str, query=BillQuery),
]
