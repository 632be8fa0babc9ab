"""The few shapes of panel and query that the dashboards are made of."""

from collections.abc import Mapping, Sequence
from typing import Any

from grafana_foundation_sdk.builders import bargauge, common, dashboard, prometheus, stat, timeseries
from grafana_foundation_sdk.models import common as options
from grafana_foundation_sdk.models import dashboard as model

SOURCE = options.DataSourceRef("prometheus", "${datasource}")
TENANT = 'tenant=~"$tenant"'
TAG = "sluiceway"

Panel = Any  # the SDK's panel builders share no base class


def of(metric: str, *matchers: str) -> str:
    """A metric of the chosen tenants."""
    return f"sluiceway_{metric}{{{', '.join((TENANT, *matchers))}}}"


def total(selector: str, by: str = "") -> str:
    """The increase over the dashboard's time range."""
    return f"{_sum(by)}(increase({selector}[$__range]))"


def rate(selector: str, by: str = "") -> str:
    return f"{_sum(by)}(rate({selector}[$__rate_interval]))"


def shared(selector: str, by: str) -> str:
    """A gauge that comes from the database, so that every replica reports the same value."""
    return f"max by ({by}) ({selector})"


def quantile(fraction: float, histogram: str, by: str = "") -> str:
    buckets = rate(f"sluiceway_{histogram}_bucket", f"le, {by}" if by else "le")
    return f"histogram_quantile({fraction}, {buckets})"


def share(part: str, whole: str) -> str:
    """A ratio that is 0, and not absent, where the part has never been counted."""
    return f"({part} or 0 * {whole}) / ({whole} > 0)"


def number(
    title: str, about: str, query: str, unit: str, *, warn: Sequence[float] = (), width: int = 4
) -> Panel:
    panel = stat.Panel().graph_mode(options.BigValueGraphMode.NONE).reduce_options(_last()).no_value("0")
    panel.thresholds(_thresholds(warn))
    return _common(panel, title, about, unit, width, 4).with_target(_query(query, "", "A").instant())


def ranking(
    title: str, about: str, query: str, legend: str, unit: str, *, warn: Sequence[float] = (), width: int = 8
) -> Panel:
    """The ten largest, as bars."""
    panel = bargauge.Panel().orientation(options.VizOrientation.HORIZONTAL).reduce_options(_last())
    panel.display_mode(options.BarGaugeDisplayMode.BASIC).min(0).thresholds(_thresholds(warn))
    name = legend.replace("}}", "}").replace("{{", "${__field.labels.")
    panel.no_value("None").display_name(name)  # without one, Grafana leaves a lone bar unnamed
    if unit == "percentunit":
        panel.max(1)
    top = _query(f"sort_desc(topk(10, {query}))", legend, "A").instant()
    return _common(panel, title, about, unit, width, 8).with_target(top)


def lines(
    title: str, about: str, queries: Mapping[str, str], unit: str, *, stacked: bool = False, width: int = 12
) -> Panel:
    """`queries` maps each legend to its query."""
    panel = timeseries.Panel().min(0).fill_opacity(35 if stacked else 0)
    panel.legend(common.VizLegendOptions().show_legend(True).placement(options.LegendPlacement.BOTTOM))
    tooltip = common.VizTooltipOptions().mode(options.TooltipDisplayMode.MULTI)
    panel.tooltip(tooltip.sort(options.SortOrder.DESCENDING))
    if stacked:
        panel.stacking(common.StackingConfig().mode(options.StackingMode.NORMAL))
    for name, (legend, query) in zip("ABCDEF", queries.items(), strict=False):
        panel.with_target(_query(query, legend, name).range())
    return _common(panel, title, about, unit, width, 8)


def board(
    uid: str, title: str, about: str, since: str, rows: Mapping[str, Sequence[Panel]]
) -> model.Dashboard:
    tenants = (
        dashboard.QueryVariable("tenant")
        .label("Tenant")
        .datasource(SOURCE)
        .query("label_values(sluiceway_spend_usd, tenant)")
        .refresh(model.VariableRefresh.ON_TIME_RANGE_CHANGED)
        .sort(model.VariableSort.ALPHABETICAL_ASC)
        .multi(True)
        .include_all(True)
        .all_value(".*")
        .current(model.VariableOption(selected=True, text="All", value="$__all"))
    )
    others = dashboard.DashboardLink("Sluiceway").type(model.DashboardLinkType.DASHBOARDS).tags([TAG])
    made = (
        dashboard.Dashboard(f"Sluiceway: {title}")
        .uid(f"sluiceway-{uid}")
        .description(about)
        .tags([TAG])
        .timezone("utc")  # the zone of a tenant that names none
        .time(f"now-{since}", "now")
        .refresh("1m")
        .tooltip(model.DashboardCursorSync.CROSSHAIR)
        .link(others.include_vars(True).keep_time(True))
        .with_variable(dashboard.DatasourceVariable("datasource").label("Data source").type("prometheus"))
        .with_variable(tenants)
    )
    for heading, panels in rows.items():
        made.with_row(dashboard.Row(heading))
        for panel in panels:
            made.with_panel(panel)
    built = made.build()
    for link in built.links or ():
        link.placement = None  # the SDK's default hides it in a menu
    for number, each in enumerate(built.panels or (), start=1):
        each.id_val = number
    return built


def _sum(by: str) -> str:
    return f"sum by ({by}) " if by else "sum"


def _query(expression: str, legend: str, name: str) -> prometheus.Dataquery:
    return prometheus.Dataquery().datasource(SOURCE).expr(expression).legend_format(legend).ref_id(name)


def _last() -> common.ReduceDataOptions:
    return common.ReduceDataOptions().calcs(["lastNotNull"])


def _thresholds(warn: Sequence[float]) -> dashboard.ThresholdsConfig:
    steps = [model.Threshold(None, "green" if warn else "blue")]
    steps += [model.Threshold(at, colour) for at, colour in zip(warn, ("orange", "red"), strict=False)]
    return dashboard.ThresholdsConfig().mode(model.ThresholdsMode.ABSOLUTE).steps(steps)


def _common(panel: Panel, title: str, about: str, unit: str, width: int, height: int) -> Panel:
    return panel.title(title).description(about).datasource(SOURCE).unit(unit).span(width).height(height)
