"""The console's pages."""

from litestar import Response, Router, get
from litestar.di import NamedDependency, Provide

from sluiceway.gateway.admin.console import (
    approvals,
    costs,
    denials,
    graphs,
    labels,
    routing,
    run,
    runs,
    scores,
    signin,
    users,
    versions,
    waste,
)
from sluiceway.gateway.admin.console.pages import HEADERS, asset, error_page
from sluiceway.gateway.admin.console.visits import ROOT, Visit, visit_of
from sluiceway.store.errors import not_found

LARGEST_FORM = 256 * 1024


@get("/{rest:path}")
async def unknown_page(visit: NamedDependency[Visit]) -> Response[str]:
    raise not_found("page")


ROUTES = [
    Router(
        ROOT,
        route_handlers=[
            signin.sign_in_by_link,
            signin.sign_in,
            signin.go_to_provider,
            signin.return_from_provider,
            signin.sign_out,
            costs.show_costs,
            costs.export_costs,
            runs.list_runs,
            run.show_run,
            users.show_users,
            scores.show_scores,
            labels.label_run,
            approvals.show_inbox,
            approvals.decide,
            routing.show_routing,
            denials.list_denials,
            denials.show_denial,
            waste.show_waste,
            graphs.list_graphs,
            graphs.show_graph,
            graphs.show_app,
            *versions.HANDLERS,
            asset,
            unknown_page,
        ],
        dependencies={"visit": Provide(visit_of)},
        exception_handlers={Exception: error_page},
        response_headers=HEADERS,
        request_max_body_size=LARGEST_FORM,
    )
]
