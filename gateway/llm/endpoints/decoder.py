"""Reading the reply of an endpoint in the table."""

import re
from collections.abc import Callable
from decimal import Decimal

from multidict import MultiMapping

from sluiceway.conversation.replies import Delta
from sluiceway.conversation.values import Object, objects, string
from sluiceway.gateway.llm.decoding import ModelDecoder
from sluiceway.gateway.llm.endpoints.meters import Fields, Work
from sluiceway.gateway.llm.endpoints.table import Endpoint
from sluiceway.gateway.llm.stored_ids import issued_by_item
from sluiceway.store.records.base import Json

SUBTITLES = ("srt", "vtt")

_CUE_END = re.compile(rb"--> (?:(\d{1,3}):)?(\d\d):(\d\d)")


class EndpointDecoder(ModelDecoder):
    def __init__(self, endpoint: Endpoint, fields: Fields) -> None:
        super().__init__()
        self.body: Object = {}
        self.reported = Work(None, None)
        self.rewriter: Callable[[Object], bool] | None = None
        self._endpoint, self._fields = endpoint, fields
        self._awaited = fields.n or 1

    def read_headers(self, headers: MultiMapping[str]) -> None:
        kind, endpoint = headers.get("content-type", ""), self._endpoint
        is_audio = endpoint.name == "audio.speech" and not ("json" in kind or "event-stream" in kind)
        is_subtitles = endpoint.name.startswith("audio.tr") and self._fields.response_format in SUBTITLES
        self.is_opaque = endpoint.downloads or is_audio or is_subtitles
        if self._fields.store:  # a later edit of the image names this request
            self._issue(headers.get("x-request-id"))

    def read_body(self, body: Object) -> None:
        self.body, self.model, issues = body, string(body, "model"), self._endpoint.issues
        if body.get("error") and "id" not in body:
            self._fail(body["error"])
        elif meter := self._endpoint.meter:
            self.reported = meter.reported(body)
        elif issues == "id":
            self._issue(string(body, "id"))
        elif issues == "items":
            self._issue(*(each for item in objects(body.get("data")) for each in issued_by_item(item)))

    def read_event(self, event: Object) -> list[Delta]:
        kind, meter = string(event, "type") or "", self._endpoint.meter
        if kind == "error" or event.get("error"):
            self._fail(event.get("error") or event)
            return []
        self.has_content = True
        if meter and (usage := meter.reported(event).usage):
            if (earlier := self.reported.usage) and kind.endswith(".completed"):  # one for each image
                usage.output = usage.output + earlier.output
                usage.image_output = usage.image_output + earlier.image_output
            self.reported = Work(None, usage)
        if kind.endswith((".completed", ".done")):
            self.body, self._awaited = event, self._awaited - 1
            self.has_ended = self._awaited <= 0
            if meter and self.has_ended:
                self.reported = self.reported._replace(units=meter.reported(event).units)
        return []

    def read_other(self, data: bytes, is_whole_body: bool) -> None:
        if not self.is_opaque:
            super().read_other(data, is_whole_body and bool(data))
        elif self._fields.response_format in SUBTITLES and (cues := _CUE_END.findall(data)):
            hours, minutes, seconds = (int(each or 0) for each in cues[-1])
            self.reported = Work(hours * 60 + minutes + Decimal(seconds + 1) / 60, None)

    def rewrite(self, value: Object) -> bool:
        return bool(self.rewriter and self.rewriter(value))

    def is_whole(self) -> bool:
        return self.has_ended or bool(self.body)

    def messages(self) -> list[Json]:
        text = string(self.body, "text") if self._endpoint.meter else None
        return [{"role": "assistant", "content": text}] if text else []
