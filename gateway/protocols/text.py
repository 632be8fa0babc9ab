"""Where user data sits in a model request or reply.

The rule is the same for every API, and fails closed: a value is user data unless its key is known
to hold protocol structure or binary data. So a field that a provider adds tomorrow is masked too.
"""

from collections.abc import Iterator
from typing import NamedTuple

import msgspec

from sluiceway.redaction.restorer import Restorer
from sluiceway.store.records.base import Json

STRUCTURE = frozenset(
    """model models role type id call_id tool_call_id tool_use_id item_id file_id file_ids container_id
    vector_store_ids previous_response_id comparison_response_id conversation approval_request_id status
    object index detail format media_type service_tier tool_choice stream stream_options cache_control
    include seed logit_bias logprobs n max_tokens max_completion_tokens max_output_tokens temperature top_p
    encoding_format encrypted_content encrypted_index signature extra_content""".split()  # noqa: SIM905
)
"""Never changed: ids and signatures must return exactly, and settings hold no text."""

NESTING = frozenset(
    """messages message content input output system prompt instructions tools functions tool_calls function
    function_call custom prediction summary source image_url input_audio audio file text response_format
    json_schema reasoning reasoning_details thinking output_config results action annotations citations
    web_search_options""".split()  # noqa: SIM905
)
"""Where more protocol structure may sit inside."""

SCHEMAS = frozenset({"parameters", "input_schema", "schema", "output_schema"})
SCHEMA_STRUCTURE = frozenset({"type", "required", "$ref", "$schema", "format", "pattern"})
JSON_TEXT = frozenset({"arguments", "partial_json"})
IMAGES = frozenset({"image_url", "input_image", "image", "computer_screenshot"})
FILES = frozenset({"file", "input_file", "document", "input_audio", "video_url"})


class Slot(NamedTuple):
    holder: Json
    key: str | int
    keyed: bool = False
    """The key may say what the value is (`customer_phone`), so the detector sees both."""

    def get(self) -> Json:
        return {self.key: self.holder[self.key]} if self.keyed else self.holder[self.key]

    def set(self, value: Json) -> None:
        if not self.keyed:
            is_masked_name = self.key == "name" and isinstance(value, str) and value != self.holder["name"]
            # OpenAI rejects a name that holds a placeholder's brackets.
            self.holder[self.key] = value.replace("[", "").replace("]", "") if is_masked_name else value
            return
        if self.key not in value:  # the key itself was masked
            del self.holder[self.key]
        self.holder.update(value)


class Contents:
    def __init__(self, body: Json = None) -> None:
        self.slots: list[Slot] = []
        self._read: list[Json] = []
        self.images = 0
        self.files = 0
        self.token_ids = 0
        """Text sent as token numbers, which cannot be read."""
        if body:
            self._walk_object(body)

    def texts(self) -> Iterator[str]:
        """Roughly what the model reads, for estimates."""
        for value in self._read:
            yield value if isinstance(value, str) else msgspec.json.encode(value).decode()

    def _walk_object(self, holder: dict[str, Json]) -> None:
        kind = holder.get("type")
        if isinstance(kind, str):
            self.images += kind in IMAGES
            self.files += kind in FILES
        for key, value in holder.items():
            if key in STRUCTURE or value is None or isinstance(value, bool) or _is_binary(holder, key, value):
                continue
            if key in SCHEMAS:
                self._read.append(value)
                self._walk_schema(holder, key)
            elif key == "name":
                if "role" in holder and holder["role"] not in ("tool", "function"):  # else a tool's
                    self._add(Slot(holder, key))
            elif key in NESTING and not (key == "input" and kind is not None):  # a tool call's input is data
                self._walk(holder, key)
            else:
                self._add(Slot(holder, key, keyed=key not in JSON_TEXT))

    def _walk(self, holder: Json, key: str | int) -> None:
        value = holder[key]
        if isinstance(value, dict):
            self._walk_object(value)
        elif isinstance(value, list):
            if value and all(isinstance(each, int) for each in value):
                self.token_ids += len(value)
                return
            for position in range(len(value)):
                self._walk(value, position)
        elif value:
            self._add(Slot(holder, key))

    def _add(self, slot: Slot) -> None:
        self.slots.append(slot)
        self._read.append(slot.holder[slot.key])

    def _walk_schema(self, holder: Json, key: str | int) -> None:
        """In a schema, a key such as `email` names a field and says nothing about the text under it."""
        value = holder[key]
        if isinstance(value, str):
            self.slots.append(Slot(holder, key))
        elif isinstance(value, list | dict):
            for inner in value if isinstance(value, dict) else range(len(value)):
                if inner not in SCHEMA_STRUCTURE or isinstance(value[inner], dict):
                    self._walk_schema(value, inner)


def _is_binary(holder: dict[str, Json], key: str, value: Json) -> bool:
    if not isinstance(value, str):
        return False
    if key == "data":
        return (
            holder.get("type") in ("base64", "redacted_thinking", "reasoning.encrypted") or "format" in holder
        )
    if key == "file_data" or (key == "result" and holder.get("type") == "image_generation_call"):
        return True
    return key in ("url", "image_url", "file_url") and value.startswith("data:") and ";base64," in value[:100]


def restore(value: Json, restorer: Restorer, wants_json: bool, key: str = "") -> Json:
    """A reply or an event with its placeholders turned back into values."""
    if isinstance(value, str):
        is_json = key in JSON_TEXT or (wants_json and key in ("content", "text"))
        return restorer.json_text(value) if is_json else restorer.text(value)
    if isinstance(value, list):
        return [restore(each, restorer, wants_json, key) for each in value]
    if not isinstance(value, dict):
        return value
    restored = {
        restorer.text(name): restore(each, restorer, wants_json, name) for name, each in value.items()
    }
    cited = value.get("text") or value.get("content")
    if isinstance(cited, str) and isinstance(restored.get("annotations"), list):
        _move_citations(restored["annotations"], cited, restorer)
    return restored


def _move_citations(annotations: list[Json], masked: str, restorer: Restorer) -> None:
    """Citations point into the masked text, whose length differs."""
    for annotation in annotations:
        span = annotation.get("url_citation", annotation) if isinstance(annotation, dict) else None
        for edge in ("start_index", "end_index"):
            if isinstance(span, dict) and isinstance(span.get(edge), int):
                span[edge] = len(restorer.text(masked[: span[edge]]))
