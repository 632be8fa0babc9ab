"""What a request for images, speech, a transcript, a moderation or a ranking is billed for."""

import math
from collections.abc import Callable
from decimal import Decimal
from typing import Annotated, NamedTuple

import msgspec
from msgspec import Meta

from sluiceway.conversation.values import Object, count, field
from sluiceway.gateway.llm.contents import Contents
from sluiceway.gateway.llm.endpoints.uploads import Upload
from sluiceway.gateway.llm.request import ModelName
from sluiceway.gateway.llm.settings import ModelSettings
from sluiceway.metering.media import audio_seconds
from sluiceway.metering.models import Model
from sluiceway.metering.prices import PICODOLLAR, Tariff
from sluiceway.metering.usage import Usage, openai_usage
from sluiceway.store.records.base import Json

IMAGE_TOKENS = {
    "low": 2048,
    "medium": 8192,
    **dict.fromkeys(("high", "auto", "standard", "hd", None), 32_768),
}
"""The most that is held for one image, by its quality."""
USUAL_IMAGE_TOKENS = 4160
PARTIAL_IMAGE_TOKENS = 300
SPOKEN_TOKENS_PER_BYTE = 1.5
USUAL_AUDIO = 16_000
"""Bytes a second, at 128 kbit/s."""
SHORTEST_BILLED_SECONDS = 10
TEMPLATE_TOKENS = 100
CHUNK_TOKENS, CHUNKS_PER_SEARCH = 500, 100
"""Cohere splits a long document, and bills each hundred pieces as one search."""


class Fields(msgspec.Struct):
    """Those that the gateway acts on. A form gives each as text."""

    model: ModelName | None = None
    models: None = None
    """OpenRouter would choose among them, past the policy and the hold."""
    n: Annotated[int, Meta(ge=1, le=1000)] | None = None
    speed: Annotated[float, Meta(ge=0.1, le=100)] | None = None
    stream: bool | None = None
    store: bool | None = None
    stream_format: str | None = None
    quality: str | None = None
    output_format: str | None = None
    response_format: str | None = None
    purpose: str | None = None
    input_file_id: str | None = None
    completion_window: str | None = None
    items: list[Object] | None = None
    documents: list[Json] | None = None


class Asked(NamedTuple):
    """A request's JSON or form."""

    body: Object
    fields: Fields
    files: list[Upload]


class Work(NamedTuple):
    """Counted both ways, since a model is priced either by a unit or by the token."""

    units: Decimal | int | None
    usage: Usage | None


class Bounds(NamedTuple):
    likely: Work
    most: Work


class Meter(NamedTuple):
    unit: str | None
    """The field of a price that applies, such as `per_image`."""
    bounds: Callable[[Asked, ModelSettings], Bounds]
    reported_units: Callable[[Object], Json] = lambda reply: None
    output: str = "output"
    """The kind of token that it writes."""

    def is_by_unit(self, tariff: Tariff | None) -> bool:
        return tariff is not None and self.unit in tariff.per_unit

    def cost(self, tariff: Tariff | None, work: Work) -> Decimal | None:
        if tariff and self.unit and self.unit in tariff.per_unit:
            return (
                None if work.units is None else (tariff.per_unit[self.unit] * work.units).quantize(PICODOLLAR)
            )
        if not (tariff and work.usage and "input" in tariff.kinds):
            return None
        usage = msgspec.structs.replace(work.usage)
        if self.output != "output":  # a model with one price for its output lists it as `output`
            is_listed = self.output in tariff.kinds
            setattr(usage, self.output, (getattr(usage, self.output) or usage.output) * is_listed)
        return tariff.cost(usage)

    def reported(self, reply: Object) -> Work:
        units = self.reported_units(reply)
        is_number = type(units) in (int, float) and 0 <= units < 10**9
        report = reply.get("usage") or field(reply, "meta", "billed_units") or field(reply, "meta", "tokens")
        if isinstance(report, dict) and "input_token_details" in report:  # a transcription's spelling
            report = report | {"input_tokens_details": report["input_token_details"]}
        return Work(Decimal(str(units)) if is_number else None, openai_usage(report))


def _bytes(value: Json) -> int:
    return len(value.encode() if isinstance(value, str) else msgspec.json.encode(value)) if value else 0


def _read(body: Object, settings: ModelSettings, images: int = 0) -> Usage:
    """At most a token for each byte."""
    contents = Contents(body)
    seen = (images + len(contents.media)) * (settings.image_tokens or Model().image_tokens)
    return Usage(input=sum(map(_bytes, contents.texts())) + TEMPLATE_TOKENS + seen, image_input=seen)


def _images(asked: Asked, settings: ModelSettings) -> Bounds:
    body, number = asked.body, asked.fields.n or 1
    earlier = sum(name in body for name in ("previous_request_id", "encrypted_edit_state", "mask"))
    given = body.get("images")
    most = _read(body, settings, len(asked.files) + earlier + (len(given) if isinstance(given, list) else 0))
    likely = Work(number, Usage(input=_bytes(body.get("prompt")) // 4, output=number * USUAL_IMAGE_TOKENS))
    if asked.fields.output_format in ("gif", "svg"):  # frames, or another model's work
        return Bounds(likely, Work(number, None))
    each = settings.max_output or IMAGE_TOKENS.get(asked.fields.quality)
    most.output = number * ((each or 0) + PARTIAL_IMAGE_TOKENS)
    return Bounds(likely, Work(number, most if each else None))


def _speech(asked: Asked, settings: ModelSettings) -> Bounds:
    text = asked.body.get("input")
    millions = Decimal(len(text) if isinstance(text, str) else _bytes(text)).scaleb(-6)
    spoken = math.ceil(_bytes(text) * SPOKEN_TOKENS_PER_BYTE / (asked.fields.speed or 1))
    most = _read(asked.body, settings)
    most.output = settings.max_output or 4 * spoken + TEMPLATE_TOKENS
    return Bounds(Work(millions, Usage(input=_bytes(text) // 4, output=spoken)), Work(millions, most))


def _transcript(asked: Asked, settings: ModelSettings) -> Bounds:
    def work(seconds: int, text: int, heard: int, written: int) -> Work:
        usage = Usage(input=text + heard * seconds, audio_input=heard * seconds, output=written * seconds)
        return Work(Decimal(seconds) / 60, usage)

    files = [each.content for each in asked.files]
    likely = work(sum(audio_seconds(each.head, each.size, USUAL_AUDIO) for each in files), 0, 17, 4)
    longest = max(sum(audio_seconds(each.head, each.size) + 1 for each in files), SHORTEST_BILLED_SECONDS)
    most = work(longest, _bytes(asked.body), 50, 50)
    return Bounds(likely, most if files and "file_url" not in asked.body else Work(None, None))


def _moderation(asked: Asked, settings: ModelSettings) -> Bounds:
    most = _read(asked.body, settings)
    return Bounds(Work(None, Usage(input=(most.input - most.image_input) // 4)), Work(None, most))


def _ranking(asked: Asked, settings: ModelSettings) -> Bounds:
    """The query is read again with each document."""
    rest = _read({name: value for name, value in asked.body.items() if name != "documents"}, settings).input
    sizes = [rest + _read({"content": each}, settings).input for each in asked.fields.documents or ()]

    def work(bytes_per_token: int) -> Work:
        chunks = sum(math.ceil(each / bytes_per_token / CHUNK_TOKENS) for each in sizes)
        return Work(math.ceil(chunks / CHUNKS_PER_SEARCH), Usage(input=sum(sizes) // bytes_per_token))

    return Bounds(work(4), work(1) if sizes else Work(None, None))


def _minutes(reply: Object) -> float | None:
    stated = (
        field(reply, "usage", "seconds"),
        field(reply, "usage", "prompt_audio_seconds"),
        reply.get("duration"),
    )
    return next((each / 60 for each in stated if isinstance(each, int | float)), None)


def _drawn(reply: Object) -> int | None:
    return len(reply["data"]) if isinstance(reply.get("data"), list) else None


IMAGES = Meter("per_image", _images, _drawn, "image_output")
SPEECH = Meter("per_million_characters", _speech, output="audio_output")
TRANSCRIPT = Meter("per_minute", _transcript, _minutes)
MODERATION = Meter(None, _moderation)
RANKING = Meter(
    "per_search", _ranking, lambda reply: count(field(reply, "meta", "billed_units", "search_units"))
)
