"""What to remember of a reply, so that the requests which follow from it will be known."""

import functools
import os
import time
from typing import Literal, NamedTuple

from sluiceway.conversation.messages import Part, parts_of, role_of, text_of
from sluiceway.conversation.values import Object
from sluiceway.gateway.attribution import conventions
from sluiceway.gateway.attribution.excerpts import excerpt_of
from sluiceway.gateway.attribution.placement import Placement
from sluiceway.gateway.attribution.runs import Expectation, IssuedToolCall, Progress, RowKey, Strength, Task
from sluiceway.gateway.attribution.written_calls import written_calls
from sluiceway.policy.model import LONGEST_NAME
from sluiceway.store.records.base import Json

EXPECTED_SECONDS = {"tool": 300, "handoff": 30, "output": 30, "answer": 0}
MOST_CALLS = 200
OWN_WORDS = 24
"""Bytes from which a text that a model wrote is not what some user happens to type."""
SHORTEST_TASK = 9
SHORTEST_WRAPPED = 16
JOINT = 160
LONGEST_ECHO, ECHO_WORDS = 16_000, 100
SAID, RETURNED = "said ", "returned "
"""Start the handles of answers, which have no ids."""


class Reply(NamedTuple):
    calls: list[Part]
    text: str
    response_id: str | None


def read_reply(messages: list[Json], response_id: str | None) -> Reply:
    read = [list(parts_of(each)) for each in messages if role_of(each) == "assistant"]
    calls = [part for parts in read for part in parts if part.kind == "tool_call"]
    return Reply(calls[:MOST_CALLS], "".join(map(text_of, read)), response_id)


def gist(value: Json) -> str:
    """The opening of what stays the same when an agent's output is passed on as a tool's result."""
    if isinstance(value, str):
        value = conventions.structured(value) or value
    return " ".join(" ".join(conventions.strings_in(value)).split(maxsplit=ECHO_WORDS)[:ECHO_WORDS])


class Issuer:
    def __init__(self, placement: Placement, call_id: str) -> None:
        self._placement = placement
        self._evidence, self._request = placement.evidence, placement.request
        self._call_id = call_id
        self._entry = f"{time.time_ns() // 1000:014x}{os.urandom(3).hex()}"
        self._has_handed_off = False
        self._count = 0
        self.expects_more = False

    @functools.cached_property
    def _asked(self) -> str:
        return self._request.turn.asked or ""

    def note(self, reply: Reply) -> None:
        calls = reply.calls
        if not calls and self._request.writes_calls:
            calls = written_calls(reply.text)[:MOST_CALLS]
        actions = [each for each in calls if not conventions.is_output(each.name)]
        for call in actions:
            self._note_call(call, reply)
        if reply.response_id and any(conventions.is_counted(each.id) for each in reply.calls):
            self._issue("answer", reply.response_id)
        if not actions:
            self._note_end(calls[0] if calls else None, reply.text)

    def note_calls_only(self, reply: Reply) -> None:
        """Of a run that is tagged, where nothing has to be inferred from text."""
        for call in reply.calls:
            signature = self._evidence.signature(call.name, call.arguments())
            self._issue("tool", call.id, tool=call.name[:LONGEST_NAME], signature=signature)

    def _note_call(self, call: Part, reply: Reply) -> None:
        placement, keys = self._placement, self._evidence.keys
        tool, arguments = self._request.tools.get(call.name), call.arguments()
        target = conventions.handoff_in(call, arguments, tool)
        named = conventions.agent_in(arguments, call.name)
        texts = conventions.texts_in(arguments)
        names_agent = bool(target or named) or conventions.speaks_of_agent(call.name)
        is_agent = names_agent or bool(tool and conventions.speaks_of_agent(tool.description))
        is_lookup = conventions.looks_up(call.name)
        declared = [arguments.get(name) for name in conventions.TASK_ARGUMENTS]
        tasks = [self._task(text, is_agent or text in declared, is_lookup) for text in texts]
        wording = [each.excerpt for each in tasks[:1]]
        if self._request.writes_calls or not call.id:
            wording += [excerpt_of(keys, each) for each in (call.id, reply.text) if each.strip()]
        gets_users_words = not placement.keeps_ids if target else named and conventions.hands_out(call.name)
        if gets_users_words and self._asked:
            tasks.append(Task(excerpt_of(keys, self._asked), Strength.WEAK, Strength.FAINT))
        elif self._is_sole_tool(call):
            tasks += self._same_question(arguments, choice := conventions.choice_in(arguments, tool))
            named = named or choice
        if self._request.is_one_prompt:  # the next prompt will be this one and this reply
            grown = excerpt_of(keys, self._asked[-JOINT:] + reply.text[:JOINT])
            tasks.insert(0, Task(grown, Strength.FAINT, Strength.FAINT))
        issue = self._issue(
            "handoff" if target else "tool",
            call.id,
            tasks,
            tool=call.name[:LONGEST_NAME],
            agent=(target or named or call.name)[:LONGEST_NAME] or None,
            names_agent=names_agent and any(len(each) >= SHORTEST_WRAPPED for each in texts),
            wording=wording,
            signature=self._evidence.signature(call.name, arguments),
        )
        # Of several handoffs in one reply, frameworks follow the first. Results show if the rest happen too.
        if (target and not self._has_handed_off) or (tool and conventions.is_agent(tool)):
            placement.hop(issue, issue.agent)
            self._has_handed_off = self._has_handed_off or bool(target)

    def _is_sole_tool(self, call: Part) -> bool:
        """Libraries ask for a structured output by offering its class as the only tool."""
        return len(self._request.tools) == 1 and call.name[:1].isupper()

    def _note_end(self, call: Part | None, text: str) -> None:
        placement, position, request = self._placement, self._placement.position, self._request
        output = call.arguments() if call else conventions.structured(text)
        fields = output if isinstance(output, dict) else {}
        choice, tasks = None, []
        if position.called_by:
            self._evidence.advance(position.called_by, Progress.RETURNED)
        else:
            self._note_answer(output, text)
            choice = conventions.choice_in(fields, request.tools.get(call.name) if call else None)
            if fields or request.tools or placement.is_joined or placement.introduced:
                written = filter(self._is_novel, conventions.texts_in(fields or {"": text}))
                tasks = [*map(self._task, written), *self._same_question(fields, choice)]
        if call or fields or tasks:  # an output that is not valid is asked for again
            issue = self._issue("output", call.id if call else "", tasks, agent=choice)
            if choice and position.is_first and request.turn.is_fresh:
                placement.hop(issue, None)  # it chose, and only a later call can show what came of that

    def _note_answer(self, output: Json, text: str) -> None:
        placement = self._placement
        if placement.run.may_be_called and OWN_WORDS <= len(echo := gist(output or text)) <= LONGEST_ECHO:
            self._issue("answer", RETURNED + echo)
        if text and (placement.position.path or self._request.is_team) and self._asked:
            self._issue("answer", SAID + text.strip())

    def _same_question(self, output: Object, choice: str | None) -> list[Task]:
        """Code that reads a verdict on the user's message passes that message on."""
        is_verdict = self._request.turn.is_fresh and any(isinstance(each, bool) for each in output.values())
        return [self._task(self._asked)] if (choice or is_verdict) and self._asked else []

    def _task(self, text: str, is_declared: bool = True, is_lookup: bool = False) -> Task:
        """A declared task is one whose argument or tool says that it is."""
        excerpt = excerpt_of(self._evidence.keys, text)
        is_one_word = text.isascii() and " " not in text  # such as an id, a path or an address
        if not is_declared and (is_lookup or is_one_word or excerpt.size < SHORTEST_TASK):
            return Task(excerpt, Strength.FAINT, Strength.FAINT)
        if self._is_novel(text) and not is_one_word:
            return Task(excerpt, Strength.STRONG, Strength.STRONG)
        return Task(
            excerpt, Strength.WEAK, Strength.WEAK if excerpt.size >= SHORTEST_WRAPPED else Strength.FAINT
        )

    def _is_novel(self, text: str) -> bool:
        is_users = text.strip() in self._asked and not self._placement.position.called_by
        return len(text.encode(errors="replace")) >= OWN_WORDS and not is_users

    def _issue(
        self,
        kind: Literal["tool", "handoff", "output", "answer"],
        handle: str,
        tasks: list[Task] | None = None,
        **fields: Json,
    ) -> IssuedToolCall:
        placement, evidence, caller = self._placement, self._evidence, self._placement.caller
        self._count += 1
        self.expects_more |= not handle.startswith(RETURNED) or kind != "answer"
        issue = IssuedToolCall(
            RowKey(evidence.digest("id", handle), placement.asked or "", f"{self._entry}{self._count:02x}"),
            kind,
            placement.run.id,
            placement.position,
            self._call_id,
            placement.run.outer_run,
            in_team=self._request.is_team,
            step=self._request.turn.steps + 1,
            trace_id=caller.trace_id if caller.span_id else None,
            thread=placement.thread,
            **fields,
        )
        agent = evidence.digest("agent", issue.agent) if issue.agent and kind == "tool" else ""
        expectation = Expectation(placement.session, agent, tasks or [])
        evidence.issue(issue, expectation, 0 if tasks is None else EXPECTED_SECONDS[kind])
        return issue
