"""One request's part in the flow rules: the mark that it comes with, and what its reply passes that on to."""

from collections.abc import Iterable, Sequence

from sluiceway.gateway.pipeline import reading
from sluiceway.gateway.pipeline.state import CallState
from sluiceway.policy.flow import (
    Flow,
    Subject,
    checked_subjects,
    exchange_subject,
    history_subject,
    is_in_a_run,
    subjects_of,
    task_subject,
)
from sluiceway.policy.model import Policy
from sluiceway.policy.tool_calls import ToolCall, has_flow_rules, may_hold
from sluiceway.store.records.base import Json
from sluiceway.store.sealing import TenantKeys


class Marking:
    def __init__(self, flow: Flow, policy: Policy, state: CallState) -> None:
        self._flow, self._policy = flow, policy
        self._caller, self._request = caller, request = state.caller, state.request
        self._messages = request.conversation.messages if request.conversation else []
        self._history = history_subject(name) if (name := request.masking_thread(caller)) else None
        self.subjects = subjects_of(caller, request.conversation is not None or is_in_a_run(caller))
        self.subjects += filter(None, [self._history])
        self.source: str | None = None
        """The untrusted tool that has reached the request."""

    async def enter(self, keys: TenantKeys) -> None:
        caller, request, messages = self._caller, self._request, self._messages
        if not has_flow_rules(self._policy):
            return
        spoken = request.messages(keys) if request.asks_an_agent else messages
        asked, earlier = reading.last_asked(messages), reading.last_exchange(messages)
        self.source = await self._flow.enter(
            caller,
            self.subjects,
            () if caller.run_proven or caller.parent_id or caller.outer_run else reading.said_in(spoken),
            history=self._history,
            task=task_subject(caller, asked) if asked else None,
            sources=[exchange_subject(caller, *earlier)] if earlier else [],
            has_summary=lambda: reading.has_summary(messages),
        )
        if self.source is None:
            offered = request.offered_tools()
            # The provider shows its own tools' results to the model within this one call.
            hosted = [(each.kind, each.name) for each in offered if each.is_hosted]
            await self._note_use([*reading.tools_in_history(messages, offered), *hosted])

    async def before_check(self, reply: Sequence[Json]) -> None:
        await self._note_use(zip(reading.run_by_provider(reply)))

    async def after_check(self, reply: Sequence[Json], calls: Sequence[ToolCall], passed: bool) -> None:
        caller, policy = self._caller, self._policy
        if self.source:
            asked, answer = reading.last_asked(self._messages), reading.text_in(reply)
            reached: list[Subject] = [exchange_subject(caller, asked, answer)] if answer else []
            reached += [task_subject(caller, each) for each in reading.tasks_in(calls) if each != asked]
            await self._flow.mark(caller, reached, self.source)
        # The app may hand a result to any agent in any form, so the run is marked before it has one.
        await self._note_use((each.tool, each.kind) for each in calls)
        if passed and policy.allow.mcp:
            ruled = [(each, self._flow.rules(caller, each.tool)) for each in calls]
            checked = [checked_subjects(caller, each, rules)[0] for each, rules in ruled if may_hold(rules)]
            await self._flow.mark(caller, checked, "-")

    async def _note_use(self, tools: Iterable[tuple[str, ...]]) -> None:
        """Each tool comes with all of its names."""
        untrusted = (
            names[0] for names in dict.fromkeys(tools) if self._flow.rules(self._caller, *names).untrusted
        )
        if self.source is None and (source := next(untrusted, None)):
            await self._flow.mark(self._caller, self.subjects, source)
            self.source = source
