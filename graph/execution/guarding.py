"""A policy's approvals and flow rules, for the tools that a graph runs itself. A held call pauses the run."""

from collections.abc import Iterable

from sluiceway.graph.execution.frame import Execution, Frame, Services
from sluiceway.policy.flow import Flow, exchange_subject, subjects_of
from sluiceway.policy.held_calls import HeldCalls
from sluiceway.policy.identity import Caller
from sluiceway.policy.targets import texts_in
from sluiceway.policy.tool_calls import Reason, ToolCall, has_flow_rules, may_hold, rules_for
from sluiceway.store.records.base import Json


async def begin(run: Execution, instructions: Iterable[str]) -> None:
    """The run's input, its thread's user messages and the instructions in its code name targets."""
    caller = run.start.caller
    if flow := _flow(run.services, caller):
        earlier = await run.past.messages()
        asked = [text for each in earlier if each["role"] == "user" for text in texts_in(each["content"])]
        answers = [each["content"] for each in earlier if each["role"] == "assistant"]
        # A client that keeps the conversation itself resends only its words.
        sources = [exchange_subject(caller, asked[-1], str(answers[-1]))] if asked and answers else []
        said = [*asked, *instructions, *texts_in(run.start.input)]
        await flow.enter(caller, subjects_of(caller), said, sources=sources)


async def end(run: Execution, output: Json) -> None:
    caller, asked = run.start.caller, run.start.input
    if (flow := _flow(run.services, caller)) and isinstance(asked, str) and isinstance(output, str):
        await flow.pass_on(caller, subjects_of(caller), [exchange_subject(caller, asked, output)])


async def note_answer(services: Services, run: Caller, by: Caller, answer: Json) -> None:
    """An agent's answer, which comes with a token, is a model's output."""
    if (flow := _flow(services, run)) and not by.run_proven:
        await flow.add_said(run, "\n".join(texts_in(answer)))


def is_guarded(frame: Frame, tool: str, server: str) -> bool:
    authority = frame.run.services.authority
    policy = authority.policy(frame.caller.tenant)
    return bool(policy.tools) and may_hold(
        rules_for(policy, tool, server=server, prefixes=authority.tool_prefixes)
    )


async def reasons_to_hold(frame: Frame, call: ToolCall) -> list[Reason]:
    services, caller = frame.run.services, frame.caller
    if frame.run.journal.has_begun(frame.key):
        return []
    reasons = await Flow(services.store, services.authority).reasons(caller, subjects_of(caller), call)
    # A node may be carrying out a call that was approved in a model's reply.
    if reasons and await HeldCalls(services.store, services.authority).use_released(caller, call):
        return []
    return reasons


async def note_use(frame: Frame, tool: str) -> None:
    """Before the tool runs, as its errors carry text too."""
    services, caller = frame.run.services, frame.caller
    if (flow := _flow(services, caller)) and flow.rules(caller, tool).untrusted:
        await flow.mark(caller, subjects_of(caller), tool)


def _flow(services: Services, caller: Caller) -> Flow | None:
    applies = has_flow_rules(services.authority.policy(caller.tenant))
    return Flow(services.store, services.authority) if applies else None
