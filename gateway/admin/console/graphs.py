"""The graphs, and the routes seen for unchanged apps, drawn with their traffic or with one run's path."""

import asyncio
from typing import TYPE_CHECKING, Any, NamedTuple

from litestar import Response, get
from litestar.di import NamedDependency

from sluiceway.gateway.admin.console.bills import Amounts, amounts_for
from sluiceway.gateway.admin.console.diagram import Diagram, diagram
from sluiceway.gateway.admin.console.pages import page
from sluiceway.gateway.admin.console.traffic import Flow, on_app, on_graph
from sluiceway.gateway.admin.console.versions import listed
from sluiceway.gateway.admin.console.visits import Visit
from sluiceway.graph.definition.chart import chart_of
from sluiceway.graph.lifecycle.catalog import Version
from sluiceway.policy.identity import Caller
from sluiceway.store.errors import SluicewayError, not_found
from sluiceway.store.summaries import END, by_the_hour
from sluiceway.store.warehouse import as_dicts, where

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection

Rows = list[dict[str, Any]]

APPS = 50
_CALLS = "sum(calls) AS calls, sum(failed_calls) AS failed_calls, min(first_at) AS first_at"
_GRAPH = """version, place, agent, came_from, after_error, currency, sum(choices) AS choices,
    sum(visits) AS visits, sum(failures) AS failures"""
_APP = "place, came_from, currency, sum(visits) AS visits"


class Listed(NamedTuple):
    name: str
    description: str
    versions: list[str]
    flow: Flow


@get("/graphs")
async def list_graphs(visit: NamedDependency[Visit]) -> Response[str]:
    amounts, runtime, names = amounts_for(visit), visit.gateway.runtime, await _usable(visit)

    def read(duck: "DuckDBPyConnection") -> tuple[Rows, Rows]:
        runs = "graph, sum(visits) FILTER (place IS NULL) AS visits"
        apps = "tenant, key, sum(visits) FILTER (came_from = '') AS visits"
        return (
            _in_period(duck, visit, "graph_hours", runs, amounts, {}),
            _in_period(duck, visit, "app_hours", apps, amounts, {}),
        )

    rows, apps = await visit.gateway.store.warehouse.query(read)
    flows = {row["graph"]: Flow.of([row]) for row in rows}
    graphs = [
        Listed(name, runtime.description(name), runtime.versions(name), flows.get(name, Flow()))
        for name in names
    ]
    return await page(
        visit, "graphs.html", graphs=graphs, apps=apps[:APPS], app_count=len(apps), amounts=amounts
    )


@get("/graph")
async def show_graph(visit: NamedDependency[Visit]) -> Response[str]:
    name, amounts = visit.query.get("name", ""), amounts_for(visit)
    version = await _version(visit, name, visit.query.get("version"))
    rows = await visit.gateway.store.warehouse.query(
        lambda duck: _in_period(duck, visit, "graph_hours", _GRAPH, amounts, {"graph = ?": name})
    )
    traffic = on_graph(chart_of(version.worker), [row for row in rows if row["version"] == version.label])
    return await page(
        visit,
        "graph.html",
        name=name,
        version=version.label,
        description=visit.gateway.runtime.description(name),
        shares=visit.gateway.runtime.edits.shares(name),
        versions=await listed(visit, name),
        is_editable=version.source.supervisor is not None,
        elsewhere=Flow.of(row for row in rows if row["version"] != version.label),
        traffic=traffic,
        diagram=await asyncio.to_thread(diagram, traffic, amounts.currency),
        amounts=amounts,
        currencies={row["currency"] for row in rows},
    )


@get("/app")
async def show_app(visit: NamedDependency[Visit]) -> Response[str]:
    key, amounts = visit.query.get("key"), amounts_for(visit)
    rows = await visit.gateway.store.warehouse.query(
        lambda duck: _in_period(duck, visit, "app_hours", _APP, amounts, {"key = ?": key})
    )
    traffic = await asyncio.to_thread(on_app, rows)
    return await page(
        visit,
        "app.html",
        key=key,
        traffic=traffic,
        diagram=await asyncio.to_thread(diagram, traffic, amounts.currency),
        amounts=amounts,
        currencies={row["currency"] for row in rows},
    )


def traffic_of_run(duck: "DuckDBPyConnection", run: dict[str, Any], amounts: Amounts) -> Rows:
    """`duck` has been narrowed to the run."""
    summary, columns = ("graph_hours", _GRAPH) if run["graph"] else ("app_hours", _APP)
    conditions = {"tenant = ?": run["tenant"], "graph = ?": run["graph"]}
    return _sums(duck, f"{summary}_of(0, {END})", columns, amounts, conditions)


async def path_of_run(visit: Visit, run: dict[str, Any], rows: Rows, amounts: Amounts) -> Diagram | None:
    """None where there is only one box to draw, or where its version is gone or not the viewer's to see."""
    if run["graph"] is None:
        traffic = on_app(rows)
    else:
        try:
            traffic = on_graph(chart_of((await _version(visit, run["graph"], run["version"])).worker), rows)
        except SluicewayError:
            return None
    if len(traffic.chart.edges) < 2 or not traffic.edges:
        return None
    return await asyncio.to_thread(diagram, traffic, amounts.currency, numbered=True)


async def _usable(visit: Visit) -> list[str]:
    runtime, authority = visit.gateway.runtime, visit.gateway.authority
    await runtime.edits.catch_up()
    if visit.tenant is None:
        return runtime.names()
    caller, is_known = (
        Caller(tenant=visit.tenant, key=None, run_id=""),
        visit.tenant in authority.policies.by_tenant,
    )
    return [name for name in runtime.names() if is_known and authority.allows(caller, "graphs", name)]


async def _version(visit: Visit, graph: str, label: str | None) -> Version:
    """Only an admin sees a version that is not live."""
    runtime = visit.gateway.runtime
    if graph not in await _usable(visit):
        raise not_found("graph")
    if visit.viewer.tenant and label not in (None, *runtime.versions(graph)):
        raise not_found("version")
    return runtime.edits.runnable(graph, label)


def _in_period(
    duck: "DuckDBPyConnection",
    visit: Visit,
    summary: str,
    columns: str,
    amounts: Amounts,
    more: dict[str, Any],
) -> Rows:
    conditions = {"tenant = ?": visit.tenant} | visit.calendar.conditions | more
    return _sums(duck, by_the_hour(duck, summary), columns, amounts, conditions)


def _sums(
    duck: "DuckDBPyConnection", source: str, columns: str, amounts: Amounts, conditions: dict[str, Any]
) -> Rows:
    filters, values = where(conditions)
    sql = f"SELECT {columns}, {_CALLS}, {amounts.sum} AS amount FROM {source} WHERE {filters} GROUP BY ALL"
    return as_dicts(duck.execute(f"{sql} ORDER BY amount DESC NULLS LAST, calls DESC", values))
