"""Whether a policy allows something, and by which rule. Pure functions of values."""

import re
from collections.abc import Iterable
from typing import Literal, NamedTuple

from sluiceway.policy.model import AgentRules, Names, Policy

Kind = Literal["models", "agents", "graphs", "tools", "service_tiers", "ids", "webhooks", "read", "write"]

STATE_KINDS = ("read", "write")
OPEN_UNLESS_LISTED = ("tools", "service_tiers")


class Decision(NamedTuple):
    allowed: bool
    path: tuple[str, ...]
    """Where the deciding list sits in the policy file."""

    @property
    def rule(self) -> str:
        return ".".join(self.path)


def decide(policy: Policy, agents: Iterable[str], kind: Kind, name: str) -> Decision:
    """The tenant must allow it, and so must each proven agent on the way that has a list of that kind."""
    section = "state" if kind in STATE_KINDS else "allow"
    is_in = _matches_url if kind == "webhooks" else matches
    listed = _listed(policy, section, kind)
    decision = Decision(
        kind in OPEN_UNLESS_LISTED if listed is None else is_in(listed, name), (section, kind)
    )
    for agent in agents:
        if decision.allowed and agent in policy.agents:
            listed = _listed(policy.agents[agent], section, kind)
            if listed is not None:
                decision = Decision(is_in(listed, name), ("agents", agent, section, kind))
    return decision


def matches(patterns: Names, name: str) -> bool:
    return name in patterns or any("*" in pattern and _matches(pattern, name) for pattern in patterns)


def _matches_url(patterns: Names, url: str) -> bool:
    """A `*` in a pattern's host must not run on into the URL's path or user name."""
    origin = _origin(url)
    if "@" in origin:
        return False
    return "*" in patterns or any(
        matches((each,), url) and matches((_origin(each),), origin) for each in patterns
    )


def _origin(url: str) -> str:
    return "/".join(re.split(r"[/\\?#]", url)[:3])


def _matches(pattern: str, name: str) -> bool:
    first, *middle, last = pattern.split("*")
    if not name.startswith(first):
        return False
    position = len(first)
    for piece in middle:
        position = name.find(piece, position)
        if position < 0:
            return False
        position += len(piece)
    return name.endswith(last, position)


def _listed(rules: Policy | AgentRules, section: str, kind: Kind) -> Names | None:
    listed: Names | None = getattr(getattr(rules, section), kind)
    return listed
