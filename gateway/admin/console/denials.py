"""What policies refused, and what they would have refused or held but only observed."""

import re
from typing import TYPE_CHECKING, Any, NamedTuple

from litestar import Response, get
from litestar.di import NamedDependency

from sluiceway.evals.selection import SCORING_PREFIX
from sluiceway.gateway.admin.console import charts
from sluiceway.gateway.admin.console.pages import page
from sluiceway.gateway.admin.console.periods import HOUR
from sluiceway.gateway.admin.console.visits import UNTAGGED, Visit
from sluiceway.policy.decisions import USES, listed, section_of
from sluiceway.policy.model import Names, Policy
from sluiceway.store.errors import not_found
from sluiceway.store.summaries import narrow_to_runs
from sluiceway.store.warehouse import as_dicts, where

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection

PAGE_ROWS = 50
RULES = 12
_RULE = f"coalesce(rule, '{UNTAGGED}')"
_IS_DENIAL = "action IN ('denied', 'would_deny', 'would_hold')"
_AGENT_RULE = re.compile(r"agents\.(?P<agent>.+)\.(?P<rest>(allow|state|budget|limits)\.\w+)")
REASONS = {
    "allow": "The policy's list does not name it. To permit it, add it to that list.",
    "state": "The policy does not grant this use of stored state. Change that entry to permit it.",
    "state.per_user": "This namespace is kept for each end user, and the request named none.",
    "state.max_bytes": "The write would have exceeded the tenant's quota of stored state.",
    "budget": "Too little of this budget was left for the call. Raise it, or wait for its next period.",
    "limits": "The call went past this limit. The caller can slow down, or the policy can raise it.",
    "tools": "The policy's rules for this tool do not let the call through.",
    "approval": "The tool has `approval: observe`. With `approval: true`, this call would wait for a person.",
    "flow": "The run had read an untrusted result. With `flow: enforce`, this call would wait for a person.",
    "pii": "The policy's rules for personal data do not let this request through.",
    "keys": "The key lacks this right. Set it on the key's entry in the policy.",
    "people": "The person lacks this right. Set it on their entry in the policy.",
    "ownership": "The request named an id that this caller did not make.",
    "mcp.pin": "The server's tool is no longer the one that was pinned.",
    "cycle": "An agent was called again by one that it had called.",
    "depth": "Agents called each other more deeply than is allowed.",
}
"""By a rule, or by its first word."""


class Denials(NamedTuple):
    rules: list[dict[str, Any]]
    chart: charts.Chart
    entries: list[dict[str, Any]]
    older: int | None


@get("/denials")
async def list_denials(visit: NamedDependency[Visit]) -> Response[str]:
    before = visit.number("before")
    denials = await visit.gateway.store.warehouse.query(lambda duck: _read(duck, visit, before))
    return await page(visit, "denials.html", denials=denials)


@get("/denial")
async def show_denial(visit: NamedDependency[Visit]) -> Response[str]:
    seq = visit.number("seq") or 0
    entry = await visit.gateway.store.warehouse.query(lambda duck: _entry(duck, visit.tenant, seq))
    loaded = visit.gateway.authority.policies.by_tenant.get(entry["tenant"])
    rule, (kind, _, name) = entry["rule"] or "", (entry["subject"] or "").partition(":")
    section = (found["rest"] if (found := _AGENT_RULE.fullmatch(rule)) else rule).partition(".")[0]
    return await page(
        visit,
        "denial.html",
        entry=entry,
        attempt=next(
            (
                (use, name.partition(" (")[0] if rule == "flow" else name)
                for each, use in USES.items()
                if each == kind
            ),
            None,
        ),
        reason=REASONS.get(rule) or REASONS.get(section),
        has_changed=loaded and loaded.version != entry["policy_version"],
        # A list can hold addresses with secrets in them, so it is shown only to those who can read the file.
        listing=_listing(loaded.policy, rule) if loaded and not visit.viewer.tenant else None,
    )


def _entry(duck: "DuckDBPyConnection", tenant: str | None, seq: int) -> dict[str, Any]:
    filters, values = where({"tenant = ?": tenant, "seq = ?": seq})
    for entry in as_dicts(duck.execute(f"FROM audit WHERE {_IS_DENIAL} AND {filters}", values)):
        narrow_to_runs(duck, [entry["run_id"] or ""], ("ledger", "run_updates"))
        run = duck.execute("FROM runs WHERE tenant = ? AND run_id = ?", [entry["tenant"], entry["run_id"]])
        return entry | {"has_run": bool(run.fetchall())}
    raise not_found("denial")


def _listing(policy: Policy, rule: str) -> Names | None:
    """What the rule's list holds now, if the rule is a list."""
    found = _AGENT_RULE.fullmatch(rule)
    rules, rest = (policy.agents.get(found["agent"]), found["rest"]) if found else (policy, rule)
    kind = next((each for each in USES if rest == f"{section_of(each)}.{each}"), None)
    return listed(rules, kind) if rules and kind else None


def _read(duck: "DuckDBPyConnection", visit: Visit, before: int | None) -> Denials | None:
    filters, values = where(
        {
            "tenant = ?": visit.tenant,
            "action = ?": visit.query.get("action"),
            f"{_RULE} = ?": visit.query.get("rule"),
            # An admin's test of a version is nothing that the tenant's people did, or can open.
            "NOT starts_with(coalesce(run_id, ''), ?)": visit.viewer.tenant and SCORING_PREFIX,
        }
        | visit.during("happened_at")
    )

    def select(columns: str, rest: str = "") -> "DuckDBPyConnection":
        source = f"audit WHERE {_IS_DENIAL} AND {filters}"
        return duck.execute(f"SELECT {columns} FROM {source} {rest}", values)

    rules = as_dicts(
        select(
            f"""{_RULE} AS name, count(*) FILTER (action = 'denied') AS denied, count(*) - denied AS observed,
            min(happened_at) AS first, max(happened_at) AS last""",
            "GROUP BY name ORDER BY count(*) DESC, name",
        )
    )
    if not rules:
        return None
    first, last = min(row["first"] for row in rules), max(row["last"] for row in rules)
    first, last = sorted(visit.local(each, visit.clock) for each in (first, last))
    axis = charts.axis_for(visit.calendar.period, first, last, finest=60 * charts.SECOND)
    minutes = 15 if axis.step >= HOUR else 1  # every zone is whole quarters of an hour from UTC
    counts = select(f"time_bucket(INTERVAL {minutes} MINUTE, happened_at), {_RULE}, count(*)", "GROUP BY ALL")
    cells = [(axis.place(visit.local(at, visit.clock)), rule, count) for at, rule, count in counts.fetchall()]
    chart = charts.stacked(axis, [row["name"] for row in rules], cells, "{:,}".format, whole=True)
    entries = as_dicts(select("*", f"AND seq < {before or 2**62} ORDER BY seq DESC LIMIT {PAGE_ROWS + 1}"))
    older = entries[PAGE_ROWS - 1]["seq"] if len(entries) > PAGE_ROWS else None
    return Denials(rules[:RULES], chart, entries[:PAGE_ROWS], older)
