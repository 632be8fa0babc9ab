"""Checks of each policy's `tools` against those listed and those called. A misspelt entry guards nothing."""

import difflib
from collections.abc import Iterator, Mapping

from sluiceway.cli.doctor.report import Report
from sluiceway.graph.calls import ToolDefinition
from sluiceway.policy.decisions import matches
from sluiceway.policy.model import Policy
from sluiceway.policy.tenants import Tenants
from sluiceway.policy.tool_calls import bare_names, prefixes_of, spellings
from sluiceway.policy.yaml_files import KeyPath, suggestion
from sluiceway.store.records.base import Json

LIKENESS = 0.75

Listed = Mapping[str, list[ToolDefinition]]


def check(report: Report, tenants: Tenants, listed: Listed, called: Mapping[str, set[str]]) -> None:
    """These are only warnings, since the app may have a tool that it has yet to call."""
    for tenant, loaded in tenants.policies.by_tenant.items():
        for at, doubt in _doubts(loaded.policy, listed, called.get(tenant, set())):
            report.add("warning", "policies", tenants.document(tenant).mistake(at, doubt))


def _doubts(policy: Policy, listed: Listed, called: set[str]) -> Iterator[tuple[KeyPath, str]]:
    servers = [each for each in listed if matches(policy.allow.mcp or (), each)]
    tools = [(server, tool) for server in servers for tool in listed[server]]
    seen = called | {bare for each in called for bare in bare_names(each, prefixes_of(*listed))}
    others = sorted({*seen, *(tool.name for _, tool in tools)} - policy.tools.keys())
    for name, rules in policy.tools.items():
        covered = [
            tool
            for server, tool in tools
            if any(matches((name,), each) for each in spellings(tool.name, server))
        ]
        if not (covered or any(matches((name,), each) for each in seen)):
            bare = next((name.removeprefix(each) for each in servers if name.startswith(each)), name)
            if close := _closest(bare, others):
                doubt = "no recent call has used" if close in seen else "no MCP server lists"
                yield ("tools", name), f"{doubt} `{name}`. Did you mean `{close}`?"
        known = {each.lower() for tool in covered for each in _argument_names(tool.schema)}
        for target in (rules.targets or ()) if known else ():
            if not known.issuperset(target.lower().split(".")):
                doubt = f"`{name}` has no argument `{target}`. {suggestion(target, known)}"
                yield ("tools", name, "targets"), doubt


def _closest(name: str, tools: list[str]) -> str | None:
    """A pattern such as `send_*` is compared with how each name begins."""
    end = len(name) - 1 if name.endswith("*") else None
    known = {each[:end].lower(): each for each in tools}
    found = difflib.get_close_matches(name[:end].lower(), known, 1, LIKENESS)
    return known[found[0]] if found else None


def _argument_names(schema: Json) -> Iterator[str]:
    """At any depth, as a target matches, and so also those in `$defs`."""
    if isinstance(schema, dict):
        if isinstance(properties := schema.get("properties"), dict):
            yield from properties
        schema = list(schema.values())
    for each in schema if isinstance(schema, list) else ():
        yield from _argument_names(each)
