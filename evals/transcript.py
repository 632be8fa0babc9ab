"""A run as a conversation: who was asked what, whom they handed it to, what they did, and what they said."""

import contextlib
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from functools import partial
from typing import Any, Literal

import msgspec

from sluiceway.conversation.messages import Part, content_text, parts_of, role_of, text_of
from sluiceway.conversation.values import field as member
from sluiceway.evals.trajectory import Hop, Trajectory
from sluiceway.evals.turns import to_be_answered
from sluiceway.store.records.base import Json

_BOOKKEEPING = (
    "role",
    "type",
    "id",
    "index",
    "status",
    "kind",
    "tool_call_id",
    "call_id",
    "messageId",
    "contextId",
)
_WRAPPERS = {"content", "text", "parts", "tool_calls", "function", "output"}

Kind = Literal[
    "request", "said", "answer", "handoff", "handback", "tool", "held", "observed", "refused", "failed"
]
VERDICTS = ("approved", "rejected", "answered", "expired", "approval_withdrawn")


@dataclass
class Entry:
    kind: Kind
    agent: str | None = None
    """Who acted, or for a request who was asked."""
    name: str | None = None
    """The tool, the agent that was handed the work, or what was held, refused or failed."""
    text: Json = None
    result: Json = None
    """A tool's, or who decided on what was held."""
    status: str | None = None
    """An error, or the verdict on what was held."""
    rule: str | None = None
    reasons: Sequence[str] = ()
    """Why it was held, or else what the person was asked."""
    hop: Hop | None = None
    seen_as: set[str] = field(default_factory=set)
    """One action can show in a model's reply, as a step and as a call. These are the kinds that it has."""


def transcript(story: Trajectory) -> list[Entry]:
    writer = _Writer(story)
    for _, write in sorted(writer.events(), key=lambda each: each[0]):
        write()
    entries = writer.entries
    if story.input is not None and not any(each.kind == "request" for each in entries):
        entries.insert(0, Entry("request", text=story.input))
    said = [each for each in entries if each.kind == "said"]
    if story.output is None:
        if story.run["status"] == "done" and said and said[-1] is entries[-1]:
            said[-1].kind = "answer"
    elif said and said[-1] is entries[-1] and said[-1].text == story.output:
        said[-1].kind = "answer"
    else:
        entries.append(Entry("answer", text=story.output))
    return entries


def unpacked(value: Json) -> Json:
    """An object or an array that was sent as text, as itself."""
    if isinstance(value, str) and value.startswith(("{", "[")):
        with contextlib.suppress(ValueError, RecursionError):
            return msgspec.json.decode(value)
    return value


def gist(message: Json) -> Json:
    """What a message of any protocol says, without the wrappers that hold only one thing."""
    if isinstance(message, list):
        parts = [gist(each) for each in message]
        return "\n".join(parts) if all(isinstance(each, str) for each in parts) else parts
    if not isinstance(message, dict):
        # Python's `json.dumps` escapes all that is not ASCII.
        return _as_text(unpacked(message)) if isinstance(message, str) and "\\u" in message else message
    rest = {key: value for key, value in message.items() if value and key not in _BOOKKEEPING}
    if rest.keys() == {"name", "arguments"}:
        arguments = rest["arguments"]
        return f"{rest['name']}({gist(arguments) if isinstance(arguments, str) else _as_text(arguments)})"
    if rest and rest.keys() <= _WRAPPERS:
        return gist(list(rest.values()))
    if rest.keys() - _WRAPPERS == {"name"} and (said := [rest[key] for key in rest if key != "name"]):
        return f"{rest['name']}: {_as_text(gist(said))}"
    return rest


def _as_text(value: Json) -> str:
    return value if isinstance(value, str) else msgspec.json.encode(value).decode()


def _flattened(hops: list[Hop]) -> Iterator[Hop]:
    for hop in hops:
        yield hop
        yield from _flattened(hop.children)


def _plain(name: str | None) -> str:
    """Frameworks spell an agent's name in their own ways when they make a tool of it."""
    return re.sub(r"[\W_]", "", name or "").casefold()


class _Writer:
    def __init__(self, story: Trajectory) -> None:
        self.entries: list[Entry] = []
        self._story = story
        self._hops = list(_flattened(story.hops))
        failed = (hop for hop in self._hops if hop.details["error"] and "call_id" not in hop.details)
        self._in_failed_steps = {child.id for step in failed for child in step.children}
        """What has no words of its own is told by the step around it."""
        self._is_graph = story.run["graph"] is not None
        self._goes_by_tags = not any(hop.kind in ("decision", "a2a") for hop in self._hops)
        self._agent: str | None = None
        self._asked: dict[str, str | None] = {}
        """Who was first sent each text that is not answered yet. Others may be passed it too."""
        self._by_id: dict[str, list[Entry]] = {}
        self._results: set[tuple[str, str]] = set()

    def events(self) -> Iterator[tuple[datetime, Callable[[], None]]]:
        at_start = {"llm": self._model_call, "a2a": self._agent_call, "mcp": self._tool, "tool": self._tool}
        at_end = {"a2a": self._agent_reply, "decision": self._decision, "handback": self._handback}
        for hop in self._hops:
            ended = hop.started_at + timedelta(milliseconds=hop.duration_ms)
            if hop.kind in at_start:
                yield hop.started_at, partial(at_start[hop.kind], hop)
            if hop.kind in at_end:
                yield ended, partial(at_end[hop.kind], hop)
            if hop.details["error"] and hop.kind not in ("mcp", "tool"):
                yield ended, partial(self._failure, hop)
        for row in self._story.audit:
            yield row["happened_at"], partial(self._audited, row)

    def _model_call(self, hop: Hop) -> None:
        agent = hop.details["agent"]
        if self._goes_by_tags and agent and self._agent not in (None, agent):
            self._hand_off(hop, self._agent, agent, None)
        for message in to_be_answered(reversed(self._story.requests.get(hop.id, []))):
            parts = list(parts_of(message))
            for part in parts:
                if part.kind == "tool_result":
                    self._result(part, hop)
            if not self._is_graph:  # a graph's input and its tasks are on record as such
                self._request(text_of(parts), hop)
        self._agent = agent or self._agent
        reply = [part for each in _reply(hop) if role_of(each) != "error" for part in parts_of(each)]
        if text := "\n".join(part.value for part in reply if part.kind in ("text", "refusal")).strip():
            self.entries.append(Entry("said", agent, text=text, hop=hop))
        calls = [part for part in reply if part.kind == "tool_call"]
        for call in calls:
            self.entries.append(entry := Entry("tool", agent, call.name, unpacked(call.value), hop=hop))
            self._by_id.setdefault(call.id, []).append(entry)
        if text and not calls:
            self._asked = {asked: of for asked, of in self._asked.items() if of != agent}

    def _request(self, text: str, hop: Hop) -> None:
        last = self.entries[-1].text if self.entries and self.entries[-1].kind != "said" else None
        is_task = text in (last.values() if isinstance(last, dict) else [last])
        if text and text not in self._asked and not is_task:
            self.entries.append(Entry("request", hop.details["agent"], text=text, hop=hop))
        self._asked.setdefault(text, hop.details["agent"])

    def _result(self, part: Part, hop: Hop) -> None:
        """Some providers give every call the same id, so results go to calls in turn."""
        result, waiting = content_text(part.value) or part.value, self._by_id.get(part.id)
        if waiting:
            entry = waiting.pop(0)
            entry.seen_as |= {"mcp", "tool", "a2a"}  # it is over, so a later call is another
            if entry.kind == "tool" and entry.result is None:
                entry.result = unpacked(result)
        elif (part.id, str(result)) not in self._results:
            self.entries.append(self._call_in_history(part.id, unpacked(result), hop))
        self._results.add((part.id, str(result)))

    def _call_in_history(self, call_id: str, result: Json, hop: Hop) -> Entry:
        """One that an earlier run made, or that a framework wrote to show a member's return."""
        agent = hop.details["agent"]
        parts = (part for each in reversed(self._story.requests[hop.id]) for part in parts_of(each))
        call = next((each for each in parts if each.kind == "tool_call" and each.id == call_id), None)
        if call and agent and self._agent not in (None, agent) and _plain(agent) in _plain(call.name):
            return Entry("handoff", self._agent, agent, hop=hop)
        name, arguments = (call.name, unpacked(call.value)) if call else (None, None)
        return Entry("tool", agent, name, arguments, result, hop=hop, seen_as={"mcp", "tool", "a2a"})

    def _tool(self, hop: Hop) -> None:
        if hop.kind == "mcp":
            arguments = member(next(iter(self._story.requests.get(hop.id, [])), None), "content", "arguments")
            result = _said(_reply(hop)) or None
        else:
            arguments = member(hop.content, "arguments")
            result = member(hop.content, "error" if hop.details["error"] else "result")
        called = [each for each in self._unseen(hop) if _plain(each.name).endswith(_plain(hop.name))]
        entry = next((each for each in called if each.text == arguments), called[0] if called else None)
        if entry is None:
            self.entries.append(entry := Entry("tool", _actor(hop), hop.name, arguments))
        entry.seen_as.add(hop.kind)
        entry.result, entry.status, entry.hop = unpacked(result), hop.details["error"], hop

    def _decision(self, hop: Hop) -> None:
        if hop.details["choice"]:
            self._hand_off(hop, hop.name, hop.details["choice"], member(hop.content, "task"))

    def _agent_call(self, hop: Hop) -> None:
        if task := _said(self._story.requests.get(hop.id, [])):
            if self.entries or self._is_graph:
                self._hand_off(hop, hop.details["agent"], hop.details["alias"], task)
            else:
                self.entries.append(Entry("request", hop.details["alias"], text=task, hop=hop))
            self._asked.setdefault(task, hop.id)

    def _agent_reply(self, hop: Hop) -> None:
        text, last = _said(_reply(hop)), self.entries[-1] if self.entries else None
        if text and not hop.details["error"] and not (last and (last.kind, last.text) == ("said", text)):
            self.entries.append(Entry("said", hop.details["alias"], text=text, hop=hop))
        self._asked = {asked: of for asked, of in self._asked.items() if of != hop.id}

    def _hand_off(self, hop: Hop, by: str | None, to: str, task: Json) -> None:
        """The model's call that chose the agent becomes the hand-off, if there was one."""

        def names_it(entry: Entry) -> bool:
            values = entry.text.values() if isinstance(entry.text, dict) else ()
            return _plain(to) in _plain(entry.name) or to in values

        if (entry := next(filter(names_it, self._unseen(hop)[::-1]), None)) is None:
            self.entries.append(entry := Entry("handoff", by))
        entry.seen_as.add(hop.kind)
        entry.kind, entry.agent, entry.name, entry.hop = "handoff", entry.agent or by, to, entry.hop or hop
        entry.text, entry.result = task or entry.text or None, None
        if hop.kind == "decision":
            entry.hop = hop
        if entry.text == self._story.input:
            entry.text = None

    def _unseen(self, hop: Hop) -> list[Entry]:
        kinds = ("tool", "handoff") if hop.kind == "a2a" else ("tool",)
        return [each for each in self.entries if each.kind in kinds and hop.kind not in each.seen_as]

    def _handback(self, hop: Hop) -> None:
        self._add_once(
            Entry("handback", _actor(hop) or hop.name, text=member(hop.content, "reason"), hop=hop)
        )

    def _failure(self, hop: Hop) -> None:
        text = _said(_reply(hop)) if "call_id" in hop.details else member(hop.content, "error")
        if text or hop.id not in self._in_failed_steps:
            entry = Entry("failed", _actor(hop), hop.name, unpacked(text or None), status=hop.status, hop=hop)
            self._add_once(entry)

    def _add_once(self, entry: Entry) -> None:
        """Each step around the one that raised records the same."""
        last = self.entries[-1] if self.entries else None
        if not (last and entry.text and (last.kind, last.text) == (entry.kind, entry.text)):
            self.entries.append(entry)

    def _audited(self, row: dict[str, Any]) -> None:
        action, subject, rule = row["action"].removeprefix("shared_"), row["subject"], row["rule"]
        if action == "denied":
            self.entries.append(Entry("refused", row["agent"], subject, rule=rule))
        elif action == "would_hold":
            self.entries.append(Entry("observed", row["agent"], subject.removeprefix("tools:"), rule=rule))
        elif action == "approval_requested":
            held = row["held"] or {}
            entry = Entry(
                "held", row["agent"], held.get("name"), held.get("details"), status="waiting", rule=rule
            )
            entry.reasons = held.get("reasons") or list(filter(None, [held.get("prompt")]))
            self.entries.append(entry)
            self._by_id[subject] = [entry]
        elif action in VERDICTS:
            for entry in self._by_id.get(subject, ()):
                entry.status, entry.result = action.removeprefix("approval_"), row["key"]
                if action == "approved":
                    self._put_call_after(entry)

    def _put_call_after(self, held: Entry) -> None:
        """The model asked for it before it was held, but its result must not seem to precede the verdict."""
        waiting = [each for each in self.entries if each.kind == "tool" and not each.seen_as]
        named = [each for each in waiting if held.name and _plain(each.name).endswith(_plain(held.name))]
        if call := next((each for each in named if each.text == held.text), named[-1] if named else None):
            self.entries[:] = [*(each for each in self.entries if each is not call), call]


def _actor(hop: Hop) -> str | None:
    return hop.details.get("agent") or next(reversed(hop.details.get("path") or []), None)


def _reply(hop: Hop) -> list[Json]:
    return list(member(hop.content, "reply") or [])


def _said(messages: list[Json]) -> str:
    return text_of(part for each in messages for part in parts_of(each))
