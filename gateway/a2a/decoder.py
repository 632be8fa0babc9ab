"""Following an agent's reply on its way to the caller."""

from collections.abc import Callable, Hashable

from sluiceway.conversation.replies import Delta
from sluiceway.conversation.values import Object, field, objects
from sluiceway.gateway.a2a.dialects import JSONRPC, SENDS, Operation
from sluiceway.gateway.a2a.errors import code_of, malformed
from sluiceway.gateway.a2a.parts import is_text, mend, parts_of
from sluiceway.gateway.a2a.progress import (
    AT_REST,
    FAILED,
    TERMINAL,
    Progress,
    either,
    reports_failure,
    unwrapped,
)
from sluiceway.gateway.a2a.request import Request
from sluiceway.gateway.http.sse import json_event
from sluiceway.gateway.pipeline.contract import Decoder
from sluiceway.gateway.upstreams.scrubbing import Scrubber
from sluiceway.store.records.base import Json

_ABOUT_WORK = (*SENDS, Operation.GET, Operation.CANCEL, Operation.SUBSCRIBE)


class AgentDecoder(Decoder):
    needs_authorizing = True  # any event may name a task, or end it

    def __init__(
        self, agent: str, request: Request, outward: Callable[[Json], bool], scrub: Scrubber
    ) -> None:
        """`outward` turns the ids and addresses in a result into those that the caller knows."""
        self.progress = Progress()
        self._agent = agent
        self._request, self._dialect = request, request.dialect
        self._outward = outward
        self._scrub = scrub
        self._was_scrubbed = False
        self._channels: dict[str, tuple[str, int]] = {}
        """By artifact. One that is replaced starts a new channel, which no held-back text runs into."""
        self._ids: Object = {}
        self._kind: str | None = None
        self._fields: Object = {}

    def save(self) -> Json:
        """Enough for another process to `resume` the artifacts that are under way."""
        return [self.progress.state, self._ids, [*self._channels.values()]]

    def resume(self, saved: Json) -> None:
        self.progress.state, self._ids, channels = saved
        self._channels = {name: (name, version) for name, version in channels}

    def read_body(self, body: Object) -> None:
        self._read(body)

    def read_event(self, event: Object) -> list[Delta]:
        is_first = self.progress.state is None
        self._read(event)
        state = self.progress.state
        asks = self._kind == "statusUpdate" and state == "input-required" and self._request.is_send
        is_last = (state in TERMINAL and (is_first or self._kind != "message")) or asks
        self.has_ended = self.has_ended or bool(self.error) or is_last or self._fields.get("final") is True
        if self._kind != "artifactUpdate":
            return []
        name = self._artifact_name()
        _, version = self._channels.get(name, (name, 0))
        channel = self._channels[name] = name, version + (not self._fields.get("append"))
        parts = parts_of(self._fields.get("artifact"))
        return [Delta("text", channel, part, "text") for part in parts if is_text(part)]

    def read_other(self, data: bytes, is_whole_body: bool) -> None:
        if data.strip() or (self._request.operation in _ABOUT_WORK and self.progress.state is None):
            raise malformed(self._agent)

    def is_whole(self) -> bool:
        return self.has_ended or self.progress.state in AT_REST

    def messages(self) -> list[Json]:
        progress = self.progress
        if not self._request.is_send and progress.state not in AT_REST:
            return []  # a poll that found the agent still at work
        return [
            {"role": "assistant", "content": text} for text in (progress.product, progress.remark) if text
        ]

    def rewrite(self, value: Object) -> bool:
        mended = [mend(parts_of(each)) for each in objects(self._fields.get("artifacts"))]
        changed = self._outward(self._dialect.result_in(value)) or any(mended) or self._was_scrubbed
        if self._kind == "artifactUpdate":
            self._ids = {key: either(self._fields, key) for key in ("taskId", "contextId")}
        return changed

    def closes(self, event: Object, channel: Hashable) -> bool:
        if self.is_whole() or channel not in self._channels.values():
            return True
        is_last = self._kind == "artifactUpdate" and bool(either(self._fields, "lastChunk"))
        return is_last and channel == self._channels[self._artifact_name()]

    def encode(self, channel: Hashable, text: str) -> bytes:
        assert isinstance(channel, tuple)
        dialect = self._dialect
        artifact = {"artifactId": channel[0], "parts": [dialect.part(text)]}
        update = dialect.event("artifactUpdate", self._ids | {"artifact": artifact, "append": True})
        return json_event(self._request.answer(update))

    def _read(self, value: Object) -> None:
        self._kind, self._fields = None, {}
        fields = unwrapped(self._dialect.result_in(value))[1]
        has_failure = any(
            map(reports_failure, (fields, *objects(field(self._dialect.result_in(value), "tasks"))))
        )
        clean = self._scrub.value(value, is_error=has_failure)
        self._was_scrubbed = clean is not value
        if self._was_scrubbed:  # before anything is taken from it to be stored
            value.clear()
            value.update(clean)
        if value.get("error"):
            if not isinstance(value["error"], dict):
                raise malformed(self._agent)
            self.error = code_of(value["error"])
        elif self._request.operation in _ABOUT_WORK:
            self._kind, self._fields = unwrapped(self._dialect.result_in(value))
            if self._kind is None:
                raise malformed(self._agent)
            self.progress.take(self._kind, self._fields)
            if self.progress.state in FAILED and self._request.is_send:
                self.error = f"task_{self.progress.state}"
        elif self._dialect.binding == JSONRPC and "jsonrpc" not in value:
            raise malformed(self._agent)

    def _artifact_name(self) -> str:
        return str(either(self._fields.get("artifact"), "artifactId"))
