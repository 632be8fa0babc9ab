"""What is valid in a policy but probably not meant."""

from collections.abc import Collection, Iterator, Mapping

from sluiceway.policy.decisions import Kind, decide, matches
from sluiceway.policy.model import Policy
from sluiceway.policy.yaml_files import KeyPath, suggestion
from sluiceway.store.records.base import now

NARROWED: dict[str, tuple[Kind, ...]] = {
    "allow": ("models", "agents", "graphs", "tools", "service_tiers", "ids", "webhooks"),
    "state": ("read", "write"),
}


def doubts(policy: Policy, defined: Mapping[str, Collection[str]]) -> Iterator[tuple[KeyPath, str]]:
    """`defined` has the config's models, agents and graphs."""
    for number, key in enumerate(policy.keys):
        if key.has_expired(now()):
            yield ("keys", number), f"the key `{key.name}` has expired."
    for kind, names in defined.items():
        for number, name in enumerate(getattr(policy.allow, kind) or ()):
            if "*" not in name and not matches(tuple(names), name):
                yield ("allow", kind, number), f"`{name}` is not in the config. {suggestion(name, names)}"
    for agent, rules in policy.agents.items():
        for section, kinds in NARROWED.items():
            for kind in kinds:
                for number, name in enumerate(getattr(getattr(rules, section), kind) or ()):
                    if "*" not in name and not decide(policy, (), kind, name).allowed:
                        doubt = (
                            f"the tenant itself is denied `{name}`, and an agent's rules cannot widen that."
                        )
                        yield ("agents", agent, section, kind, number), doubt
