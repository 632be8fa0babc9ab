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
_one_spelling = msgspec.json.Decoder(float_hook=lambda text: int(n) if (n := float(text)) % 1 == 0 else n)


class ToolCall(NamedTuple):
    tool: str
    arguments: Object
    kind: str = ""
    """A built-in tool's type, by which a policy knows it."""

    def canonical(self) -> bytes:
        """The same in a model's reply and over MCP, whichever language the app between them is in."""
        arguments = _one_spelling.decode(msgspec.json.encode(self.arguments))
        return msgspec.json.encode((without_server(self.tool), arguments), order="sorted")


class Reason(msgspec.Struct, frozen=True, omit_defaults=True):
    """Why a call is held. It is shown to approvers, since it may quote an argument."""

    rule: str
    text: str


def what_is_held(name: str, details: Json, reasons: list[Reason], prompt: str | None = None) -> Json:
    """The snapshot that is kept under an approval's id. It lasts as long as the run's other text."""
    return {"name": name, "details": details, "prompt": prompt, "reasons": [each.text for each in reasons]}


def without_server(name: str) -> str:
    return _SERVER_PREFIX.sub("", name)


def rules_for(policy: Policy, *names: str) -> ToolRules:
    """All the entries that cover a tool of these names, as one. None can loosen another."""
    spellings = dict.fromkeys(each for name in names if name for each in (name, without_server(name)))
    found = [rules for name in spellings for rules in tool_rules(policy, name)]
    listed = [each.targets for each in found if each.targets is not None]
    return ToolRules(
        approval=any(each.approval for each in found),
        untrusted=any(each.untrusted for each in found),
        targets=tuple(name for each in listed for name in each) if listed else None,
    )


def may_hold(rules: ToolRules) -> bool:
    return rules.approval or rules.targets is not None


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
