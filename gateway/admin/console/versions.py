"""For admins: editing a supervisor, scoring the new version, and moving traffic to it and back."""

import asyncio
import base64
from collections.abc import Awaitable
from decimal import Decimal, InvalidOperation
from typing import TYPE_CHECKING, NamedTuple
from urllib.parse import quote

from litestar import Response, get, post
from litestar.di import NamedDependency

from sluiceway.evals.changes.versions import Score, Scorer
from sluiceway.evals.recordings import RunKey, masked_texts
from sluiceway.gateway.admin.console.pages import PRIVATE, page, redirect
from sluiceway.gateway.admin.console.visits import Visit, link
from sluiceway.graph.editing.changes import Saved
from sluiceway.graph.editing.draft import Base, Draft
from sluiceway.graph.editing.text import as_yaml, differences
from sluiceway.graph.editing.versions import Versions
from sluiceway.graph.spec import GraphSpec, SupervisorSpec, references, supervisors
from sluiceway.graph.storage.stored import seal, unseal
from sluiceway.policy.decisions import decide
from sluiceway.store.errors import Refusal, SluicewayError, bad_request, not_found
from sluiceway.store.sealing import GATEWAY, BrokenSeal
from sluiceway.store.summaries import narrow_to_runs

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection

LARGEST_DRAFT = 2 << 20
LARGEST_CAP = 1000
FLIPS_SHOWN = 20
REFRESH_SECONDS = 2
_BASE = "console draft"


class Listed(NamedTuple):
    label: str
    share: float
    saved: Saved | None
    score: Score | None
    problem: str | None


async def listed(visit: Visit, graph: str) -> list[Listed]:
    """Live versions first, and then the newest. Empty unless this viewer can edit this graph."""
    edits = visit.gateway.runtime.edits
    if visit.viewer.tenant or graph not in edits.files:
        return []
    await edits.catch_up(graph)
    shares, scores = edits.shares(graph), {each.version: each for each in (await _scores(visit, graph))[::-1]}
    rows = [
        Listed(
            each, shares.get(each, 0), edits.edit(graph, each), scores.get(each), edits.problem(graph, each)
        )
        for each in edits.labels(graph)[::-1]
    ]
    return sorted(rows, key=lambda each: -each.share)


@get("/graph/versions")
async def show_version(visit: NamedDependency[Visit]) -> Response[str]:
    return await _version_page(visit, *await _asked(visit))


@get("/graph/edit")
async def begin_edit(visit: NamedDependency[Visit]) -> Response[str]:
    """`added` lists new members' rows, so that what was typed in them has a place after signing in again."""
    edits, graph, label = await _asked(visit)
    rows = {f"{key}.name": [""] for key in visit.query.get("added", "").split()}
    return await _editor(visit, Draft(edits.base(graph, label), rows))


@post("/graph/edit", request_max_body_size=LARGEST_DRAFT)
async def save_edit(visit: NamedDependency[Visit]) -> Response[str]:
    """The form carries the version that it began from, sealed, since the file may have changed meanwhile."""
    edits, form = await _edits(visit), await visit.form()
    keys = await visit.gateway.store.keyring.of(GATEWAY)
    try:
        base = unseal(keys, base64.urlsafe_b64decode(form.get("base", "")), Base, _BASE)
    except (ValueError, BrokenSeal):
        raise bad_request("This form is not one of the editor's.") from None
    draft = Draft(base, form.dict())
    if draft.added:
        return await _editor(visit, draft)
    try:
        saved = await edits.save(draft, visit.viewer.name)
    except Refusal as refusal:
        return await _editor(visit, draft, refusal)
    return redirect(link("/graph/versions", name=saved.graph, version=saved.label, done="saved"))


@post("/graph/score")
async def score_version(visit: NamedDependency[Visit]) -> Response[str]:
    (_, graph, label), form = await _asked(visit), await visit.form()

    async def start() -> None:
        if (tenant := form.get("tenant")) not in visit.gateway.authority.policies.by_tenant:
            raise bad_request("Choose a tenant.")
        cap = _number(form.get("cap", ""))
        if not (cap and 0 < cap <= LARGEST_CAP):
            raise bad_request(f"The cost cap must be above 0, and at most {LARGEST_CAP:,} dollars.")
        await visit.gateway.server.parts[Scorer].start(graph, label, tenant, cap, visit.viewer.name)

    return await _act(visit, start(), None)


@post("/graph/share")
async def share_version(visit: NamedDependency[Visit]) -> Response[str]:
    (edits, graph, label), form = await _asked(visit), await visit.form()

    async def share() -> None:
        if (percent := _number(form.get("percent", ""))) is None or percent not in range(101):
            raise bad_request("A share is a whole number from 0 to 100.")
        await edits.share(graph, label, int(percent), visit.viewer.name, form.get("seen", ""))

    return await _act(visit, share(), "shared")


@get("/graph/export")
async def export_version(visit: NamedDependency[Visit]) -> Response[str]:
    edits, graph, label = await _asked(visit)
    text = as_yaml(graph, edits.entry(graph), label, edits.base(graph, label).supervisor)
    name = quote(f"{graph}-{label}.yaml", safe="")
    headers = PRIVATE | {"content-disposition": f"attachment; filename*=UTF-8''{name}"}
    return Response(text, media_type="text/yaml", headers=headers)


async def _edits(visit: Visit) -> Versions:
    """A graph serves every tenant, so to one tenant's people these pages do not exist."""
    if visit.viewer.tenant:
        raise not_found("page")
    await visit.gateway.runtime.edits.catch_up()
    return visit.gateway.runtime.edits


async def _asked(visit: Visit) -> tuple[Versions, str, str]:
    edits, graph = await _edits(visit), visit.query.get("name", "")
    label = visit.query.get("version") or edits.runnable(graph, None).label
    edits.supervisor(graph, label)
    if graph not in edits.files:
        raise bad_request("This graph is written in Python, so it is changed in its own file.")
    return edits, graph, label


async def _act(visit: Visit, action: Awaitable[None], done: str | None) -> Response[str]:
    try:
        await action
    except Refusal as refusal:
        return await _version_page(visit, *await _asked(visit), refusal)
    return redirect(link("/graph/versions", **visit.kept(done=done)))


async def _editor(visit: Visit, draft: Draft, refusal: Refusal | None = None) -> Response[str]:
    sealed = seal(await visit.gateway.store.keyring.of(GATEWAY), draft.base, _BASE)
    response = await page(
        visit,
        "graph_edit.html",
        draft=draft,
        sealed=base64.urlsafe_b64encode(sealed).decode(),
        offered=visit.gateway.runtime.edits.offered(),
        refusal=refusal,
    )
    response.status_code = refusal.status if refusal else 200
    return response


async def _version_page(
    visit: Visit, edits: Versions, graph: str, label: str, refusal: Refusal | None = None
) -> Response[str]:
    rows, others = await listed(visit, graph), edits.without(graph, label)
    saved, spec = edits.edit(graph, label), edits.supervisor(graph, label)
    current = max(others, key=others.__getitem__, default=None)
    theirs = edits.supervisor(graph, current) if current else None
    parent = saved.before if saved else None
    # Where it did not come from the current version, promoting it would also undo what that one changed.
    bases = {"parent": parent, "current": None if parent == theirs else theirs}
    renamed = edits.other_names(graph, label)
    scores = [each for each in await _scores(visit, graph) if each.version == label]
    try:
        tenants, inputs = await visit.gateway.store.warehouse.query(
            lambda duck: (_labelled_tenants(duck), _inputs(duck, scores)), text=bool(scores)
        )
    except SluicewayError:  # a rollback must not depend on DuckDB
        tenants, inputs = sorted(visit.gateway.authority.policies.by_tenant), {}
    response = await page(
        visit,
        "graph_version.html",
        name=graph,
        versions=rows,
        this=next(each for each in rows if each.label == label),
        spec=spec,
        current=current,
        others=others,
        seen=edits.state(graph),
        is_outdated=saved and saved.file != edits.files[graph],
        differences={
            which: await asyncio.to_thread(differences, base, spec, renamed)
            for which, base in bases.items()
            if base and spec
        },
        routers=[sum(bool(s.router) for s in supervisors(each)) for each in (parent, spec)],
        denied=_denied(visit, graph, spec, theirs),
        scores=scores,
        labelled=[each for each in tenants if each in visit.gateway.authority.policies.by_tenant],
        inputs=inputs,
        flips_shown=FLIPS_SHOWN,
        splits=edits.splits[graph][::-1],
        refusal=refusal,
    )
    if refusal:
        response.status_code = refusal.status
    elif any(each.status == "running" for each in scores):
        response.headers["refresh"] = str(REFRESH_SECONDS)
    return response


async def _scores(visit: Visit, graph: str) -> list[Score]:
    scorer: Scorer = visit.gateway.server.parts[Scorer]
    return await scorer.scores(graph)


def _labelled_tenants(duck: "DuckDBPyConnection") -> list[str]:
    sql = "SELECT tenant FROM label_updates WHERE source <> 'model' GROUP BY 1 ORDER BY count(*) DESC, 1"
    return [tenant for (tenant,) in duck.execute(sql).fetchall()]


def _inputs(duck: "DuckDBPyConnection", scores: list[Score]) -> dict[RunKey, str]:
    flips = [flip for each in scores if each.comparison for flip in each.comparison.flips[:FLIPS_SHOWN]]
    if not flips:
        return {}
    narrow_to_runs(duck, [each.after_run for each in flips], ("snapshots",))
    return masked_texts(duck, [(each.tenant, each.after_run) for each in flips])


def _denied(
    visit: Visit, graph: str, spec: SupervisorSpec | None, current: SupervisorSpec | None
) -> dict[str, list[str]]:
    """The models and agents that are new in this version, with the graph's tenants that may not call them."""
    new, old = (
        {each[1:] for each in references(GraphSpec(supervisor=one))} if one else set()
        for one in (spec, current)
    )
    policies = [each.policy for each in visit.gateway.authority.policies.by_tenant.values()]
    served = [each for each in policies if decide(each, (), "graphs", graph).allowed] if new - old else []
    found = {
        name: [each.tenant for each in served if not decide(each, (), section, name).allowed]
        for section, name in sorted(new - old)
    }
    return {name: tenants for name, tenants in found.items() if tenants}


def _number(text: str) -> Decimal | None:
    try:
        return number if (number := Decimal(text[:20])).is_finite() else None
    except InvalidOperation:
        return None


HANDLERS = [show_version, begin_edit, save_edit, score_version, share_version, export_version]
