"""A tool call, wherever it is seen, and what a policy's `tools` say of it."""

import re
from typing import NamedTuple

import msgspec

from sluiceway.conversation.values import Object
from sluiceway.policy.decisions import tool_rules
from sluiceway.policy.model import Policy, ToolRules
from sluiceway.redaction.redactor import Redactor
from sluiceway.redaction.scope import Scope
from sluiceway.store.records.base import Json

_SERVER_PREFIX = re.compile(r"^mcp__.+?__(?=.)")
"""How coding agents show an MCP server's tool to their model."""
_PREFIXES = ("mcp__{}__", "mcp_{}__", "mcp_{}_", "{}__", "{}_", "{}-")
"""What clients put before a tool's name to tell one server's tools from another's."""
_one_spelling = msgspec.json.Decoder(float_hook=lambda text: int(n) if (n := float(text)) % 1 == 0 else n)


class ToolCall(NamedTuple):
    tool: str
    arguments: Object
    kind: str = ""
    """A built-in tool's type, by which a policy knows it."""
    server: str = ""
    """The MCP server that it is on its way to."""

    def canonical(self) -> list[bytes]:
        """How it is known, and then how it may have been in a model's reply, in any language of app."""
        arguments = msgspec.json.encode(
            _one_spelling.decode(msgspec.json.encode(self.arguments)), order="sorted"
        )
        names = dict.fromkeys(map(without_server, spellings(self.tool, self.server)))
        return [msgspec.json.encode((name, msgspec.Raw(arguments))) for name in names]


class Reason(msgspec.Struct, frozen=True, omit_defaults=True):
    """Why a call is held. It is shown to approvers, since it may quote an argument."""

    rule: str
    text: str


def what_is_held(name: str, details: Json, reasons: list[Reason], prompt: str | None = None) -> Json:
    """The snapshot that is kept under an approval's id. It lasts as long as the run's other text."""
    return {"name": name, "details": details, "prompt": prompt, "reasons": [each.text for each in reasons]}


def without_server(name: str) -> str:
    return _SERVER_PREFIX.sub("", name)


def prefixes_of(*servers: str) -> tuple[str, ...]:
    return tuple(each.format(server) for server in servers for each in _PREFIXES)


def spellings(tool: str, server: str) -> tuple[str, ...]:
    """A tool's own name, and then those under which a client of its server may offer it to a model."""
    return tool, *(each + tool for each in (prefixes_of(server) if server else ()))


def bare_names(name: str, prefixes: tuple[str, ...]) -> tuple[str, ...]:
    """What its server may call a tool that a model knows by this name."""
    fitting = filter(name.startswith, prefixes) if name.startswith(prefixes) else ()
    return without_server(name), *map(name.removeprefix, fitting)


def rules_for(policy: Policy, *names: str, server: str = "", prefixes: tuple[str, ...] = ()) -> ToolRules:
    """All the entries that cover a tool of these names, as one. None can loosen another.

    `server` is the tool's own, where that is known. `prefixes` are those of any server that it may be from.
    """
    known = (
        each for name in names if name for each in (*spellings(name, server), *bare_names(name, prefixes))
    )
    found = [rules for name in dict.fromkeys(known) for rules in tool_rules(policy, name)]
    listed = [each.targets for each in found if each.targets is not None]
    approvals = {each.approval for each in found}
    return ToolRules(
        approval=True in approvals or ("observe" if "observe" in approvals else False),
        untrusted=any(each.untrusted for each in found),
        targets=tuple(name for each in listed for name in each) if listed else None,
    )


def may_hold(rules: ToolRules) -> bool:
    return bool(rules.approval) or rules.targets is not None


def has_flow_rules(policy: Policy) -> bool:
    return any(each.untrusted for each in policy.tools.values())


def guards_tools(policy: Policy) -> bool:
    return any(each.untrusted or each.approval for each in policy.tools.values())


async def masked_call(
    redactor: Redactor, scope: Scope, tool: str, arguments: Json, reasons: list[Reason]
) -> Object:
    """A held call as webhooks and the console show it."""
    masked = await redactor.mask(scope, [tool, arguments, [each.text for each in reasons]])
    tool, arguments, texts = msgspec.json.decode(masked)
    shown = [{"rule": each.rule, "text": text} for each, text in zip(reasons, texts, strict=True)]
    return {"tool": tool, "arguments": arguments, "reasons": shown}


def holding_rule(label: str, reasons: list[Reason]) -> str:
    """The rule that the audit log names for a held call. `label` is the tool's name, as it may be stored."""
    return f"tools.{label}.{'approval' if reasons[0].rule == 'approval' else 'targets'}"
