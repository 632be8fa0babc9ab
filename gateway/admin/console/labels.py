"""The form that labels a run's route."""

from litestar import Response, post
from litestar.di import NamedDependency

from sluiceway.evals.labels.stored import add_label
from sluiceway.gateway.admin.console.pages import redirect
from sluiceway.gateway.admin.console.visits import Visit
from sluiceway.policy.audit import write_audit
from sluiceway.policy.identity import Caller
from sluiceway.store.errors import not_found


@post("/run")
async def label_run(visit: NamedDependency[Visit]) -> Response[str]:
    form, gateway = await visit.form(), visit.gateway
    tenant, run_id = visit.tenant, visit.query.get("id", "")
    if tenant not in gateway.authority.policies.by_tenant:
        raise not_found("tenant")
    expected = [name for name in form.getall("expected", []) if name.strip()]
    label = await add_label(gateway.store, tenant, run_id, expected, "console", authority=gateway.authority)
    labeller = Caller(tenant=tenant, key=visit.viewer.name, run_id=label.run_id, user_id=label.user_id)
    await write_audit(gateway.store, gateway.authority.entry(labeller, "labelled", "console"))
    return redirect(visit.here(done="labelled"))
