"""Checks of each policy's `tools` against what its MCP servers list. A misspelt entry guards nothing."""

import difflib
from collections.abc import Iterator, Mapping

from sluiceway.cli.doctor.report import Report
from sluiceway.graph.calls import ToolDefinition
from sluiceway.policy.decisions import matches
from sluiceway.policy.model import Policy
from sluiceway.policy.tenants import Tenants
from sluiceway.policy.yaml_files import KeyPath, suggestion
from sluiceway.store.records.base import Json

LIKENESS = 0.75


def check(report: Report, tenants: Tenants, listed: Mapping[str, list[ToolDefinition]]) -> None:
    """These are only warnings, since the app may have tools of its own."""
    for tenant, loaded in tenants.policies.by_tenant.items():
        for at, doubt in _doubts(loaded.policy, listed):
            report.add("warning", "policies", tenants.document(tenant).mistake(at, doubt))


def _doubts(policy: Policy, listed: Mapping[str, list[ToolDefinition]]) -> Iterator[tuple[KeyPath, str]]:
    servers = [each for each in listed if matches(policy.allow.mcp or (), each)]
    tools = [(server, tool) for server in servers for tool in listed[server]]
    others = {tool.name.lower(): tool.name for _, tool in tools if tool.name not in policy.tools}
    for name, rules in policy.tools.items():
        covered = [
            tool
            for server, tool in tools
            if matches((name,), tool.name) or matches((name,), f"mcp__{server}__{tool.name}")
        ]
        if not covered:
            bare = next((name.removeprefix(each) for each in servers if name.startswith(each)), name)
            for close in difflib.get_close_matches(bare.lower(), others, 1, LIKENESS):
                yield ("tools", name), f"no MCP server lists `{name}`. Did you mean `{others[close]}`?"
        known = {each.lower() for tool in covered for each in _argument_names(tool.schema)}
        for target in (rules.targets or ()) if known else ():
            if not known.issuperset(target.lower().split(".")):
                doubt = f"`{name}` has no argument `{target}`. {suggestion(target, known)}"
                yield ("tools", name, "targets"), doubt


def _argument_names(schema: Json) -> Iterator[str]:
    """At any depth, as a target matches, and so also those in `$defs`."""
    if isinstance(schema, dict):
        if isinstance(properties := schema.get("properties"), dict):
            yield from properties
        schema = list(schema.values())
    for each in schema if isinstance(schema, list) else ():
        yield from _argument_names(each)
