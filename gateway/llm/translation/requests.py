"""A request in its upstream's API. An agent resends its history, so each turn is translated only once."""

import itertools
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from typing import NamedTuple

import msgspec
from cachetools import LRUCache

from sluiceway.conversation.messages import INSTRUCTING
from sluiceway.conversation.prompts import Thinking, ToolCall, Turn
from sluiceway.conversation.values import Object
from sluiceway.gateway.llm.destinations import Destination
from sluiceway.gateway.llm.request import Limits, ModelRequest
from sluiceway.gateway.llm.slices import REMEMBERED_BYTES, SETTINGS, TOOLS, Slice, SliceOutline, as_body
from sluiceway.gateway.llm.stored_ids import presented_ids
from sluiceway.gateway.llm.tools import OfferedTool
from sluiceway.gateway.llm.translation.base import Reader, Writer, texts_in
from sluiceway.gateway.llm.translation.chat import ChatReader, ChatWriter
from sluiceway.gateway.llm.translation.hints import HINTS, hints_among
from sluiceway.gateway.llm.translation.losses import Losses, Uncarried
from sluiceway.gateway.llm.translation.messages import MessagesReader, MessagesWriter, fitted_thinking
from sluiceway.gateway.llm.translation.reply_readers import (
    ChatReplyReader,
    MessagesReplyReader,
    ReplyReader,
    ResponsesReplyReader,
)
from sluiceway.gateway.llm.translation.responses import ResponsesReader, ResponsesWriter
from sluiceway.metering.models import Model
from sluiceway.metering.tokens import TextSize
from sluiceway.store.errors import bad_request


class TranslatedApi(NamedTuple):
    reader: type[Reader]
    writer: type[Writer]
    reply_reader: type[ReplyReader]


TRANSLATED = {
    "chat": TranslatedApi(ChatReader, ChatWriter, ChatReplyReader),
    "responses": TranslatedApi(ResponsesReader, ResponsesWriter, ResponsesReplyReader),
    "messages": TranslatedApi(MessagesReader, MessagesWriter, MessagesReplyReader),
}
ENTRY_BYTES = 500

_encode = msgspec.json.Encoder().encode
_NOTHING = SliceOutline(role="", size=TextSize.of([]))
_PLAIN_SETTINGS = Slice(b"{}", b"", _NOTHING, SETTINGS)
"""No setting that turns a tool on is translated, so none may be charged for."""


class Written(NamedTuple):
    """The tools, the instructions, or one side's turn."""

    raw: bytes
    """Messages are joined by commas, without brackets."""
    losses: frozenset[str] = frozenset()
    field: str = ""
    is_signed: bool = False
    called: dict[str, ToolCall] = {}
    """The caller's tools, by the names that the upstream knows them by."""
    outline: SliceOutline = _NOTHING


class Translation(NamedTuple):
    asked: ModelRequest
    sent: ModelRequest
    losses: Losses
    called: dict[str, ToolCall]
    max_output: int

    def drop(self, refused: Collection[str]) -> None:
        for name in hints_among(self.sent.body, refused):
            del self.sent.body[name]
            self.losses.add(TRANSLATED[self.asked.endpoint].reader.spelling.get(HINTS[name], HINTS[name]))

    def limits(self, held: Limits | None) -> Limits | None:
        """Messages requires an output limit, where the other APIs default to the model's own."""
        if self.sent.endpoint != "messages":
            return held
        limits = held or Limits({"max_tokens": self.sent.body.get("max_tokens", self.max_output)})
        thinking = fitted_thinking(self.sent.body.get("thinking"), limits.fields["max_tokens"])
        self.losses.update([TRANSLATED[self.asked.endpoint].reader.spelling["effort"]] * bool(thinking))
        return limits._replace(fields=limits.fields | thinking)


class Translator:
    def __init__(self) -> None:
        self._known = LRUCache[Hashable, Written](REMEMBERED_BYTES, lambda each: len(each.raw) + ENTRY_BYTES)
        self.observers: list[Callable[[tuple[str, str]], None]] = []
        """Each is told the tenant and the name of a field that was dropped."""

    def translate(self, request: ModelRequest, to: Destination, model: Model) -> Translation:
        """To the first of the upstream's APIs that can carry it."""
        refusals = []
        for api in to.apis:
            try:
                return _Job(request, api, to, self._known).translation(model)
            except Uncarried as refusal:
                refusals.append(refusal)
        raise refusals[0]

    def count(self, tenant: str, dropped: Iterable[str]) -> None:
        for name, observe in itertools.product(dropped, self.observers):
            observe((tenant, name))

    def forget(self) -> None:
        self._known.clear()


class _Job:
    def __init__(
        self, request: ModelRequest, api: str, to: Destination, known: LRUCache[Hashable, Written]
    ) -> None:
        self._request, self._api, self._to, self._known = request, api, to, known
        self._pair = f"{request.endpoint} {api} {to.provider.name}"
        self._losses = Losses()
        """Of the part that is being translated."""
        self._reader = TRANSLATED[request.endpoint].reader(self._losses)
        self._writer = TRANSLATED[api].writer(to.provider, request.keys, self._losses, self._reader.spelling)

    def translation(self, model: Model) -> Translation:
        request, api = self._request, self._writer.api
        settings = self._reader.read_settings(request.body)
        losses = Losses(self._losses)
        tools = self._once(self._tools, [each for each in request.slices[:-1] if each.outline.tools])
        messages = request.messages
        first = list(itertools.takewhile(lambda each: each.outline.role in INSTRUCTING, messages))
        instructions = self._once(self._instructions, first)
        turns, may_think = self._turns(messages[len(first) :])
        if request.endpoint == "messages" and messages and messages[-1].outline.role == "assistant":
            raise Uncarried("messages", "Only a Messages upstream continues an assistant's last message.")
        self._losses.clear()
        if not tools.raw:  # a choice among no tools is refused
            if settings.forced_tool or settings.tool_choice == "required":
                raise bad_request("`tool_choice` needs `tools`.")
            settings.tool_choice = settings.parallel_calls = None
        is_known = self._to.settings.max_output or not model.is_guess
        if is_known and (settings.max_output or 0) > model.max_output:  # it was chosen for another model
            settings.max_output = model.max_output
            self._writer.drop("max_output")
        body = {"model": request.model} | self._writer.settings(settings, model, may_think)
        body |= {"stream": True} if request.streams else {}
        losses.update(self._losses, tools.losses, instructions.losses, *[each.losses for each in turns])
        losses.update(request.headers.keys() & {"anthropic-beta"} if request.endpoint == "messages" else ())
        history = Written(b",".join([each.raw for each in turns if each.raw]), field=api.layout.messages)
        slices = [Slice(each.raw, b"", each.outline, each.field) for each in (tools, instructions, history)]
        sent = request.restated(api, body, [*[each for each in slices if each.raw], _PLAIN_SETTINGS])
        return Translation(request, sent, losses, tools.called, model.max_output)

    def _turns(self, messages: Sequence[Slice]) -> tuple[list[Written], bool]:
        """Also whether the assistant's turn under way, if there is one, began with signed thinking."""
        turns, began, seen = list[Written](), None, set[str]()
        for is_assistant, grouped in itertools.groupby(
            messages, lambda each: each.outline.role == "assistant"
        ):
            group = list(grouped)
            if is_assistant:
                ids = [each for message in group for each in message.outline.call_ids]
                self._writer.repeat = 0 if seen.isdisjoint(ids) else len(turns)
                seen.update(ids)
            turns.append(written := self._once(self._assistant if is_assistant else self._user, group))
            if is_assistant:
                began = began or written
            elif not group[0].outline.result_ids:
                began = None
        return turns, began is None or began.is_signed

    def _once(self, write: Callable[[Sequence[Slice]], Written], slices: Sequence[Slice]) -> Written:
        key = (self._pair, write.__name__, self._writer.repeat, *[each.digest for each in slices])
        try:
            return self._known[key]
        except KeyError:
            self._losses.clear()
        written = write(slices)._replace(losses=frozenset(self._losses))
        if len(written.raw) <= REMEMBERED_BYTES // 8:
            self._known[key] = written
        return written

    def _tools(self, slices: Sequence[Slice]) -> Written:
        bodies = (as_body(self._request.layout, each.field, each.decoded()) for each in slices)
        functions = [each for body in bodies for each in self._reader.functions(body)]
        latest = {each.name: each for each in functions}
        if any(latest[each.name].called != each.called for each in functions):
            raise Uncarried("tools", "Two of them would have one name.")
        raw = _encode([self._writer.function(each) for each in latest.values()]) if latest else b""
        offered = tuple(OfferedTool("", False, {}) for _ in latest)
        called = {name: each.called for name, each in latest.items()}
        return Written(
            raw, field=TOOLS, called=called, outline=msgspec.structs.replace(_NOTHING, tools=offered)
        )

    def _instructions(self, slices: Sequence[Slice]) -> Written:
        texts = texts_in([each for turn in self._read(slices) for each in turn.blocks])
        if not any(each.text.strip() for each in texts):
            return Written(b"")
        field, content = self._writer.instructions(texts)
        return Written(self._checked([{"role": "system", "content": content}], slices), field=field)

    def _assistant(self, slices: Sequence[Slice]) -> Written:
        blocks = [each for turn in self._read(slices) for each in turn.blocks]
        is_signed = bool(blocks and isinstance(blocks[0], Thinking) and self._writer.signed(blocks[0]))
        return Written(self._checked(list(self._writer.assistant(blocks)), slices), is_signed=is_signed)

    def _user(self, slices: Sequence[Slice]) -> Written:
        return Written(self._checked(list(self._writer.user(self._read(slices))), slices))

    def _read(self, slices: Sequence[Slice]) -> list[Turn]:
        return [self._reader.turn(each.decoded()) for each in slices]

    def _checked(self, messages: list[Object], slices: Sequence[Slice]) -> bytes:
        """Text that was inert in the caller's API must not name a stored file in the upstream's."""
        raw = _encode(messages)[1:-1]
        if b"://" in raw:
            checked = {reference.id for each in slices for reference in each.outline.references}
            for each in presented_ids(self._api, {self._writer.api.layout.messages: messages}):
                if each.kind == "file" and each.id not in checked:
                    raise Uncarried("content", "It would name a file that the provider stores.")
        return raw


def needs_translation(request: ModelRequest, to: Destination) -> bool:
    return not to.speaks(request.endpoint) and request.endpoint in TRANSLATED
