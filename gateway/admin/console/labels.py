"""The form that labels a run's route, and takes the label back."""

import difflib
from typing import TYPE_CHECKING, Any

from litestar import Response, post
from litestar.di import NamedDependency

from sluiceway.evals.labels.removing import remove_label
from sluiceway.evals.labels.stored import add_label
from sluiceway.evals.route import LONGEST_ROUTE, NO_MEMBER, speller
from sluiceway.gateway.admin.console.pages import page, redirect
from sluiceway.gateway.admin.console.visits import Visit
from sluiceway.policy.audit import write_audit
from sluiceway.policy.identity import Caller
from sluiceway.store.errors import not_found
from sluiceway.store.records.labels import BY_MODEL, Label
from sluiceway.store.summaries import narrow_to_runs
from sluiceway.store.warehouse import as_dicts

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection

RECENT_RECORDS = 100_000
MOST_MEMBERS = 1000


@post("/run")
async def label_run(visit: NamedDependency[Visit]) -> Response[str]:
    form, gateway = await visit.form(), visit.gateway
    tenant, run_id = visit.tenant, visit.query.get("id", "")
    if tenant not in gateway.authority.policies.by_tenant:
        raise not_found("tenant")
    if whose := form.get("remove"):
        source = BY_MODEL if whose == BY_MODEL else "console"
        return await _done(visit, await remove_label(gateway.store, tenant, run_id, source), "unlabelled")
    known = await members(visit, await gateway.store.warehouse.query(lambda duck: _run(duck, tenant, run_id)))
    spell = speller(known)
    expected = [spell(name.strip()) for name in form.getall("expected", []) if name.strip()]
    unknown = [name for name in expected if name not in known and name != NO_MEMBER]
    if unknown and not form.get("keep") and len(expected) <= LONGEST_ROUTE:
        likely = {name: next(iter(difflib.get_close_matches(name, known, n=1)), None) for name in unknown}
        response = await page(visit, "label_check.html", typed=expected, likely=likely, known=known)
        response.status_code = 422
        return response
    label = await add_label(gateway.store, tenant, run_id, expected, "console", authority=gateway.authority)
    return await _done(visit, label, "labelled")


async def members(visit: Visit, run: dict[str, Any]) -> list[str]:
    """The names that a run's route could hold: its graph's, or for an unchanged app, its tenant's of late."""
    known = set(run["route"] or ())
    if run["graph"] in visit.gateway.runtime.names():
        return sorted(known | visit.gateway.runtime.members(run["graph"]))
    recent = await visit.gateway.store.warehouse.query(lambda duck: _recent_members(duck, run["tenant"]))
    return sorted(known | recent)


async def _done(visit: Visit, label: Label, action: str) -> Response[str]:
    labeller = Caller(tenant=label.tenant, key=visit.viewer.name, run_id=label.run_id, user_id=label.user_id)
    await write_audit(visit.gateway.store, visit.gateway.authority.entry(labeller, action, "console"))
    return redirect(visit.here(done=action) + "#route")


def _run(duck: "DuckDBPyConnection", tenant: str, run_id: str) -> dict[str, Any]:
    narrow_to_runs(duck, [run_id], ("ledger", "run_updates"))
    for run in as_dicts(duck.execute("FROM runs WHERE tenant = ? AND run_id = ?", [tenant, run_id])):
        return run
    raise not_found("run")


def _recent_members(duck: "DuckDBPyConnection", tenant: str) -> set[str]:
    """Labels are no source, or one mistyped name would excuse the next."""
    [(newest,)] = duck.execute("SELECT seq FROM loading").fetchall()
    found = duck.execute(
        f"""SELECT name FROM (
            SELECT tenant, seq, unnest(route) AS name FROM run_updates
            UNION ALL SELECT tenant, seq, route FROM ledger WHERE NOT contains(route, '/')
        ) WHERE tenant = ? AND seq > ? GROUP BY name ORDER BY count(*) DESC, name LIMIT {MOST_MEMBERS}""",
        [tenant, newest - RECENT_RECORDS],
    )
    return {name for (name,) in found.fetchall()}
