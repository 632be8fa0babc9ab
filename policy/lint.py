"""What is valid in a policy but probably not meant."""

import itertools
from collections.abc import Collection, Iterator, Mapping

from sluiceway.policy.decisions import USES, Kind, decide, listed, matches, section_of
from sluiceway.policy.model import Policy
from sluiceway.policy.tool_calls import has_flow_rules
from sluiceway.policy.yaml_files import KeyPath, suggestion
from sluiceway.store.records.base import now

DEAR_CURRENCIES = frozenset("BHD CHF EUR FKP GBP GIP JOD KWD KYD OMR SHP USD".split())  # noqa: SIM905
"""Those of which a US dollar may be less than one."""


def undefined_names(policy: Policy, defined: Mapping[str, Collection[str]]) -> Iterator[tuple[KeyPath, str]]:
    """`defined` has the config's models, agents, MCP servers and graphs."""
    lists = {("allow",): policy.allow} | {
        ("agents", agent, "allow"): rules.allow for agent, rules in policy.agents.items()
    }
    for (at, allow), (section, names) in itertools.product(lists.items(), defined.items()):
        for number, name in enumerate(getattr(allow, section) or ()):
            may_match = "*" in name and any("*" in each or matches((name,), each) for each in names)
            if not (name == "*" or may_match or matches(tuple(names), name)):
                yield (*at, section, number), f"`{name}` is not in the config. {suggestion(name, names)}"


def doubts(
    policy: Policy,
    defined: Mapping[str, Collection[str]],
    needs: Mapping[str, Collection[tuple[Kind, str]]],
    fallbacks: Mapping[str, Collection[str]],
) -> Iterator[tuple[KeyPath, str]]:
    """`needs` has what each graph may call, and `fallbacks` those of each model or pattern."""
    for number, key in enumerate(policy.keys):
        if key.has_expired(now()):
            yield ("keys", number), f"the key `{key.name}` has expired."
        if key.agent and key.agent not in policy.agents:
            yield (
                ("keys", number),
                f"`{key.agent}` has no rules in `agents`, so this key has all the tenant's rights.",
            )
    budgets = policy.budget, *(each.budget for each in policy.agents.values())
    if policy.budget.alert and all(
        each.day is each.week is each.month is each.total is None for each in budgets
    ):
        yield ("budget", "alert"), "the tenant and its agents have no budget, so no alert will be sent."
    for name, tool in policy.tools.items():
        if tool.targets is not None and not has_flow_rules(policy):
            yield ("tools", name), f"no tool is `untrusted`, so the `targets` of `{name}` are never checked."
        if tool.approval is True and policy.mode == "observe":
            yield (
                ("tools", name),
                f"`{name}` is still held. To only record its calls, set `approval: observe`.",
            )
    if policy.mode == "observe" and policy.flow == "enforce" and has_flow_rules(policy):
        yield ("mode",), "flow rules still hold calls. To only record those too, set `flow: observe`."
    if (terms := policy.billing) and terms.rate and terms.rate < 1 and terms.currency not in DEAR_CURRENCIES:
        doubt = (
            f"this says that a US dollar is {terms.rate} {terms.currency}. Did you mean {1 / terms.rate:.2f}?"
        )
        yield ("billing", "rate"), doubt
    yield from undefined_names(policy, defined)
    allowed = policy.allow.models or ()
    for model, others in fallbacks.items():
        is_used = matches(allowed, model) or any(
            matches((model,), each) for each in allowed if each not in fallbacks
        )
        for name in dict.fromkeys(others) if is_used else ():
            if not decide(policy, (), "models", name).allowed:
                yield (
                    ("allow", "models"),
                    f"`{model}` cannot fall back to `{name}`, which is not listed here.",
                )
    for graph, calls in needs.items():
        for kind, name in dict.fromkeys(calls) if graph in (policy.allow.graphs or ()) else ():
            if not decide(policy, (), kind, name).allowed:
                yield (
                    ("allow", kind),
                    f"the graph `{graph}` may need to {USES[kind]} `{name}`, which is denied.",
                )
    for agent, rules in policy.agents.items():
        for kind in USES:
            for number, name in enumerate(listed(rules, kind) or ()):
                if "*" not in name and not decide(policy, (), kind, name).allowed:
                    doubt = f"the tenant itself is denied `{name}`, and an agent's rules cannot widen that."
                    yield ("agents", agent, section_of(kind), kind, number), doubt
