"""The latest turn of a conversation, as far as it shows which run it belongs to."""

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence

from sluiceway.conversation.messages import (
    INSTRUCTING,
    Conversation,
    Message,
    Part,
    Tool,
    content_text,
    is_observation,
    is_summary,
    opens_summary,
    text_of,
)
from sluiceway.gateway.attribution.sessions import session_of

ITEMS_READ = 200
"""Only the end of a long turn is read. The latest ids are the ones that matter."""
KEPT_BYTES = 1 << 20
PERSON = "user"
"""Where a user message has this name, those with other names are agents' words that a framework relays."""


class Turn:
    """A request's last user message and what follows it. That is one run, as far as it has come.

    An ordinary tool loop is placed by its last results alone, so the rest is read only when it is asked for.
    """

    def __init__(
        self, question: Message | None, since: Sequence[Message], is_relayed: Callable[[Message], bool]
    ) -> None:
        self._question = question
        self._asked = _own_words(question) if question else None
        self._since, self._is_relayed = since, is_relayed
        latest = (each for each in reversed(since) if each.outline.role not in INSTRUCTING)
        last = next(latest, None)
        self.is_fresh = last is None
        """Nothing follows the user's message."""
        self.is_relayed = last is not None and is_relayed(last)
        """It ends with another agent's words."""
        ending = itertools.chain([last] if last else [], latest)
        self._ending = list(itertools.islice(itertools.takewhile(self._is_result, ending), ITEMS_READ))
        self.awaited = [each for message in self._ending for each in message.outline.result_ids if each]
        """The ids of the results that the request ends with."""
        self.observed = last if self._ending and not self.awaited else None
        """A result that the request ends with and that has no id."""

    @property
    def asked(self) -> str | None:
        """None where the history was trimmed, or is kept by the provider."""
        return _own_words(self._question) if self._asked is None and self._question else self._asked

    def drop_long_question(self) -> None:
        """The turn lasts as long as its call, so from now on a long one is decoded at each use."""
        if self._question and len(self._question.raw) > KEPT_BYTES:
            self._asked = None

    @property
    def ends_in_summary(self) -> bool:
        """Nobody has spoken since the history was replaced by its summary."""
        last = self._question if self.is_fresh else self._latest[0]
        if last is None or (self.is_fresh and not opens_summary(self.asked or "")):
            return False
        return set(map(is_summary, _own_parts(last))) == {True}

    def _is_result(self, message: Message) -> bool:
        return message.outline.role != "assistant" and not self._is_relayed(message)

    @functools.cached_property
    def _latest(self) -> list[Message]:
        return [each for each in reversed(self._since[-ITEMS_READ:]) if each.outline.role not in INSTRUCTING]

    @functools.cached_property
    def steps(self) -> int:
        """How many of the model's replies follow the user's message."""
        roles = itertools.groupby([each.outline.role for each in self._since])
        return [role for role, _ in roles].count("assistant")

    @functools.cached_property
    def ids(self) -> list[str]:
        """Of tool calls, the latest first."""
        outlines = (each.outline for each in self._latest)
        shown = (call_id for each in outlines for call_id in (*each.result_ids, *reversed(each.call_ids)))
        return list(filter(None, dict.fromkeys(shown)))

    @functools.cached_property
    def last_reply(self) -> list[Message]:
        replies = itertools.groupby(reversed(self._since), lambda each: each.outline.role == "assistant")
        return next((list(messages) for is_reply, messages in replies if is_reply), [])

    @functools.cached_property
    def said(self) -> Message | None:
        """The last plain answer of an agent."""
        plain = (each for each in self._latest if not each.outline.call_ids)
        return next((each for each in plain if not self._is_result(each)), None)

    def speaker(self, call_id: str) -> str | None:
        """The agent that made a tool call, where the framework names it."""
        outlines = (each.outline for each in reversed(self._since))
        return next((each.speaker for each in outlines if call_id in each.call_ids), None)

    def answer_to(self, call_id: str) -> Message | None:
        return next((each for each in reversed(self._since) if call_id in each.outline.result_ids), None)

    def result(self, call_id: str) -> str | None:
        parts = message.parts() if (message := self.answer_to(call_id)) else ()
        results = (each for each in parts if each.kind == "tool_result" and each.id == call_id)
        return next((content_text(each.value) for each in results), None)


class Request:
    def __init__(self, conversation: Conversation, headers: Mapping[str, str]) -> None:
        self._messages = messages = conversation.messages
        self.tools: dict[str, Tool] = {tool.name: tool for tool in conversation.tools}
        self.previous_response = conversation.previous_response
        self.headers = headers
        self.session = session_of(headers)
        self.is_retry = headers.get("x-stainless-retry-count", "0") != "0"
        self.instructions = list(
            itertools.takewhile(lambda each: each.outline.role in INSTRUCTING, messages[:4])
        )
        self.brief = "".join([each.digest.hex() for each in self.instructions])
        """A digest of the instructions, which is empty if there are none."""
        # No bound method, since the turn would then keep the messages in a cycle, long after their call.
        self._is_relayed = functools.partial(_is_relayed, messages)
        users = (at for at in reversed(range(len(messages))) if messages[at].outline.role == "user")
        start = next(filter(self._asks, users), -1)
        self.turn = Turn(messages[start] if start >= 0 else None, messages[start + 1 :], self._is_relayed)

    @functools.cached_property
    def instruction_text(self) -> str:
        return "\n".join(each.text() for each in self.instructions)

    @functools.cached_property
    def writes_calls(self) -> bool:
        """Whether it is told to act in its text, and to wait for what it will then be shown."""
        return any(b"Observation:" in each.raw for each in self.instructions or self._messages[:1])

    @property
    def is_one_prompt(self) -> bool:
        """Its instructions, question and earlier steps are all in one message."""
        return len(self._messages) == 1 and not self.tools and self.writes_calls

    @functools.cached_property
    def continues(self) -> bool:
        messages = self._messages
        has_history = len(messages) > 2 and any(each.outline.role == "assistant" for each in messages)
        return has_history or bool(self.previous_response)

    @functools.cached_property
    def is_team(self) -> bool:
        """Its framework relays agents' words as user messages."""
        return _is_team(self._messages)

    def inputs(self) -> list[str]:
        """The user's message of each turn. Of several in a row, the last is the input."""
        spoken = [at for at, each in enumerate(self._messages) if each.outline.role not in INSTRUCTING]
        asks = list(map(self._asks, spoken))
        ends = zip(spoken, asks, [*asks[1:], False], strict=False)
        return [
            _own_words(self._messages[at]) for at, is_asking, goes_on in ends if is_asking and not goes_on
        ]

    def _asks(self, at: int) -> bool:
        """Whether a person wrote this message."""
        message = self._messages[at]
        outline = message.outline
        if outline.role != "user" or outline.result_ids or self._is_relayed(message):
            return False
        # In chat completions a tool's result cannot hold an image, so a user message brings it.
        follows_tool = at > 0 and self._messages[at - 1].outline.role == "tool"
        if follows_tool and any(each.kind == "other" for each in message.parts()):
            return False
        return not (outline.is_observation and self.continues)


def _is_team(messages: Sequence[Message]) -> bool:
    return any(each.outline.speaker == PERSON for each in messages[:8])


def _is_relayed(messages: Sequence[Message], message: Message) -> bool:
    outline = message.outline
    return outline.speaker not in (None, PERSON) and outline.role == "user" and _is_team(messages)


def _own_words(message: Message) -> str:
    return text_of(_own_parts(message))


def _own_parts(message: Message) -> list[Part]:
    """Without the notes that a framework puts beside them."""
    parts = message.parts()
    if len(parts) > 1:
        parts = [each for each in parts if not is_observation([each])] or parts
    return parts
