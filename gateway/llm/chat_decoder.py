"""Reading a chat completion. A stream's deltas are merged into the message that a plain reply would have."""

from collections.abc import Hashable, Iterator

from sluiceway.conversation.replies import Delta, DeltaKind, PlainText, finish_reason
from sluiceway.conversation.values import Object, field, objects, string
from sluiceway.gateway.http.sse import json_event
from sluiceway.gateway.llm.decoding import ModelDecoder, index_of
from sluiceway.metering.usage import openai_usage
from sluiceway.store.records.base import Json

KINDS: dict[str, DeltaKind] = {
    **dict.fromkeys(("content", "text"), "text"),
    **dict.fromkeys(("reasoning", "reasoning_content", "thinking", "summary"), "thinking"),
    "refusal": "refusal",
    "arguments": "arguments",
    **dict.fromkeys(("input", "transcript"), "other"),
}
"""The fields whose fragments join. Any other field of a delta's inner objects takes its latest value."""

Channel = tuple[Json, ...]
"""A choice's index, then the path to a text in it. An item of a list is its position and its `index`."""

_OUTCOMES = frozenset({"error", "base_resp", "x_groq", "finish_reason"})


class _Text(list[str]):
    """Fragments that are joined once, at the end."""


class ChatDecoder(ModelDecoder):
    def __init__(self, hides_usage: bool = False) -> None:
        super().__init__()
        self.stated_reasons: dict[int, str | None] = {}
        """Each choice's `finish_reason`, in the provider's own word."""
        self._hides_usage = hides_usage
        self._whole: list[Json] = []
        self._merged: dict[int, Object] = {}
        self._finishes_early = False
        self._latest: Object = {}
        self._head: Object = {}
        """The latest event that names the reply. Those of Azure's content filter do not."""
        self._misnumbered: list[tuple[Object, int]] = []
        self._fragments = _Text()
        self._repeatable: Delta | None = None
        """The latest event's fragment, if the event did nothing but add that to `_fragments`."""

    def read_body(self, body: Object) -> None:
        choices = self._read_totals(body)
        for choice in choices:
            message = choice.get("message") or {"role": "assistant", "content": choice.get("text")}
            self._whole.append(message)
            functions = [
                each.get("function") or each.get("custom") for each in objects(field(message, "tool_calls"))
            ]
            for name in filter(
                None, (string(each, "name") for each in (*functions, field(message, "function_call")))
            ):
                self._call_tool(name)
            self._issue(string(message, "audio", "id"))
            self.has_content |= bool(field(message, "content"))
            self._read_ending(body, choice, message)

    def read_event(self, event: Object) -> list[Delta] | None:
        if self._repeatable and (more := self._more_of(self._repeatable, event)):
            self.plain = PlainText(more.key, self._fragments)
            return [more]
        self._latest, self._misnumbered = event, []
        self._head = event if event.get("id") or not self._head else self._head
        deltas: list[Delta] = []
        for choice in (choices := self._read_totals(event)):
            index, delta = index_of(choice), choice.get("delta")
            message = self._merged.get(index) or self._merged.setdefault(
                index, {"role": "assistant", "content": None}
            )
            if isinstance(delta, dict):
                self._merge(message, delta, (index, "delta"), deltas)
            elif string(choice, "text"):
                self._add_text(message, "content", Delta("text", (index, "text"), choice, "text"), deltas)
            elif "content_filter_offsets" in choice and "text" not in choice:  # Azure's asynchronous filter
                choice["delta"], self._was_mended = {}, True
            self._finishes_early |= bool(deltas and self.stated_reasons.get(index))
            self._read_ending(event, choice, delta)
        if not choices:
            self._read_bare_error(event)
        is_ordinary = len(choices) == len(deltas) == 1 and not (self._misnumbered or self.finish_reason)
        self._repeatable = (
            deltas[0] if is_ordinary and _is_all_of(choices[0].get("delta"), deltas[0]) else None
        )
        is_text_alone = self._repeatable and _has_no_outcome(event)
        self.plain = PlainText(deltas[0].key, self._fragments) if is_text_alone else None
        is_usage_alone = self._hides_usage and event.get("usage") and not event.get("choices")
        return None if is_usage_alone and not self.error else deltas

    def is_whole(self) -> bool:
        return self.has_ended or (bool(self.stated_reasons) and all(self.stated_reasons.values()))

    def messages(self) -> list[Json]:
        messages = self._whole or [_joined(each) for each in self._merged.values()]
        for message in () if self._whole else messages:
            for call in objects(message.get("tool_calls")):
                call.pop("index", None)
                call.setdefault("type", "custom" if "custom" in call else "function")
                if isinstance(function := call.get("function"), dict):
                    function.setdefault("arguments", "")
        return messages

    def rewrite(self, value: Object) -> bool:
        """SDKs join a call's fragments by `index`, and fail where it is missing or wrong."""
        for call, position in self._misnumbered:
            call["index"] = position
        return (self._was_mended and super().rewrite(value)) or bool(self._misnumbered)

    def so_far(self) -> Object:
        """The first choice's message, with its texts still in fragments."""
        return self._merged.get(0, {})

    def closes(self, event: Object, channel: Hashable) -> bool:
        assert isinstance(channel, tuple)
        return self.has_ended or (bool(self.stated_reasons.get(channel[0])) and not self._finishes_early)

    def citations(self, event: Object) -> Iterator[tuple[list[Object], str]]:
        for choice in objects(event.get("choices")):
            if type(text := field(self._merged.get(index_of(choice)), "content")) is _Text:
                yield objects(field(choice, "delta", "annotations")), "".join(text)

    def encode(self, channel: Hashable, text: str) -> bytes:
        assert isinstance(channel, tuple)
        inner: Json = text
        for step in reversed(channel[1:]):
            inner = {step: inner} if isinstance(step, str) else [{"index": step[1], **inner}]
        head = {key: self._head[key] for key in ("id", "object", "created", "model") if key in self._head}
        return json_event(head | {"choices": [{"index": channel[0], **inner, "finish_reason": None}]})

    def _more_of(self, plain: Delta, event: Object) -> Delta | None:
        """Nearly every event is the last one again with other text, and so need not be merged."""
        try:
            holder = event["choices"][0]["delta"]
            if plain.kind == "arguments":
                holder = holder["tool_calls"][0]["function"]
            text = holder[plain.key]
        except (LookupError, TypeError):
            return None
        holder[plain.key] = plain.holder[plain.key]
        is_same = event["choices"] == self._latest["choices"]
        holder[plain.key] = text
        if is_same and text and type(text) is str and _has_no_outcome(event):
            self._fragments.append(text)
            return Delta(plain.kind, plain.channel, holder, plain.key)
        return None

    def _read_totals(self, value: Object) -> list[Object]:
        """Returns its choices. The last usage counts, since some servers repeat a running total."""
        if report := value.get("usage") or ("x_groq" in value and field(value, "x_groq", "usage")):
            self._read_usage(report)
        self.model = value.get("model") or self.model
        self.tier = value.get("service_tier") or self.tier
        if error := value.get("error") or ("base_resp" in value and field(value, "base_resp", "status_code")):
            self._fail(error)  # `base_resp` is MiniMax's
        choices = objects(value.get("choices"))
        if not choices and (stated := string(value, "finish_reason")):
            self.stated_reasons = dict.fromkeys(self.stated_reasons, stated)
            self.finish_reason = finish_reason(stated, self.has_calls)
        return choices

    def _read_usage(self, report: Json) -> None:
        if usage := openai_usage(report):
            self.usage, self.usage_report = usage, report

    def _read_ending(self, value: Object, choice: Object, message: Json) -> None:
        if "usage" in choice and not value.get("usage"):  # Moonshot
            self._read_usage(choice["usage"])
        stated = choice.get("finish_reason") or field(message, "finish_reason") or value.get("finish_reason")
        if stated and isinstance(stated, str) and stated != "null":
            self.stated_reasons[index_of(choice)] = stated
            self.finish_reason = finish_reason(stated, self.has_calls)
            if stated == "error" and not self.error:  # OpenRouter
                self._fail(choice.get("error"))
        else:
            self.stated_reasons.setdefault(index_of(choice), None)

    def _merge(self, into: Object, delta: Object, channel: Channel, deltas: list[Delta]) -> None:
        for key, value in delta.items():
            if isinstance(value, str):
                if key in KINDS or (len(channel) == 2 and key not in ("role", "finish_reason", "name")):
                    kind = (
                        "thinking"
                        if "thinking" in channel or "reasoning_details" in channel
                        else KINDS.get(key, "other")
                    )
                    is_answer = kind == "text" and channel[2:3] == ("content",)
                    at = (*channel[:2], "content") if is_answer else (*channel, key)
                    self._add_text(into, key, Delta(kind, at, delta, key), deltas)
                elif value and key != "finish_reason":
                    self._set(into, key, value, channel[-1])
            elif isinstance(value, dict):
                if not isinstance(into.get(key), dict):
                    into[key] = {}
                self._merge(into[key], value, (*channel, key), deltas)
            elif isinstance(value, list):
                for item in objects(value):
                    items = _items_at(into, key)
                    self.has_calls |= key == "tool_calls"  # its name may come after its arguments
                    position = _position_of(item, items, is_call=key == "tool_calls")
                    index = position if key == "tool_calls" else index_of(item, position)
                    self._merge(items[position], item, (*channel, key, (position, index)), deltas)
                    if key == "tool_calls" and item.get("index") != position:
                        self._misnumbered.append((item, position))
            elif value is not None:
                into[key] = value

    def _add_text(self, into: Object, key: str, delta: Delta, deltas: list[Delta]) -> None:
        text, so_far = delta.holder[delta.key], into.get(key)
        if type(so_far) is list and so_far:  # Mistral goes from a list of parts to plain text
            if text and so_far[-1].get("type") != "text":
                so_far.append({"type": "text"})
            return self._add_text(so_far[-1], "text", delta, deltas) if text else None
        if type(so_far) is not _Text and (text or key != "content"):
            so_far = into[key] = _Text()
        if text and so_far is not None:
            so_far.append(text)
            self._fragments = so_far
            deltas.append(delta)
            self.has_content = True
        return None

    def _set(self, into: Object, key: str, value: str, within: Json) -> None:
        if key == "name" and within in ("function", "custom", "function_call"):
            is_split = string(into, "name") not in (None, value) and not into.get("arguments")
            value = into["name"] + value if is_split else value
            self._call_tool(value)
        elif key == "id" and within == "audio":
            self._issue(value)
        if key != "id" or "id" not in into:  # some servers make up another for each fragment
            into[key] = value


def _has_no_outcome(event: Object) -> bool:
    return not event.get("usage") and _OUTCOMES.isdisjoint(event)


def _is_all_of(delta: Json, fragment: Delta) -> bool:
    """Whether a choice's delta says nothing but this text, or this piece of a call's arguments."""
    if fragment.kind != "arguments":
        return delta is fragment.holder and _filled(delta) <= {"role", fragment.key}
    match delta:
        case {"tool_calls": [{"function": function} as call]} if function is fragment.holder:
            says_more = _filled(delta) - {"role", "tool_calls"} or _filled(function) - {"arguments"}
            return not says_more and _filled(call) <= {"index", "id", "type", "function"}
    return False


def _filled(holder: Object) -> set[str]:
    return {key for key, value in holder.items() if value}


def _items_at(holder: Object, key: str) -> list[Object]:
    if type(before := holder.get(key)) is not list:
        holder[key] = [{"type": "text", "text": before}] if before and type(before) is _Text else []
    items: list[Object] = holder[key]
    return items


def _position_of(item: Object, items: list[Object], is_call: bool) -> int:
    """Where an item goes on from, or else a new place. Servers leave `index` out, or give every call 0."""
    index, given_id = item.get("index"), item.get("id")
    for position in range(len(items) - 1, -1, -1):
        earlier = items[position]
        is_known = is_call and given_id and earlier.get("id") == given_id
        if is_known and (earlier.get("index") == index or not _has_name(item)):
            return position
        if index is not None and earlier.get("index") not in (index, None):
            continue
        if is_call and _begins_call(item, earlier):
            continue
        goes_on = "signature" in item or not KINDS.keys().isdisjoint(item)
        if is_call or (goes_on and earlier.get("type") == item.get("type")):
            return position
        break
    if is_call and items and not (given_id or _has_name(item)):
        return len(items) - 1  # arguments under an index that no call has
    items.append({})
    return len(items) - 1


def _has_name(call: Object) -> bool:
    return bool(string(call, "function", "name") or string(call, "custom", "name"))


def _begins_call(item: Object, earlier: Object) -> bool:
    if not _has_name(item):
        return False
    if item.get("id") and earlier.get("id"):
        return True
    so_far, more = field(earlier, "function", "arguments"), string(item, "function", "arguments") or "{"
    return type(so_far) is _Text and bool(so_far) and so_far[-1].endswith("}") and more.startswith("{")


def _joined(value: Json) -> Json:
    if type(value) is _Text:
        return "".join(value)
    if isinstance(value, list):
        return [_joined(each) for each in value]
    return {key: _joined(each) for key, each in value.items()} if isinstance(value, dict) else value
