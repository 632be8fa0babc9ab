"""The ids of things that a provider stores: those that a request presents, and those that a reply issues."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from sluiceway.conversation.messages import INSTRUCTING
from sluiceway.conversation.values import Object, field, objects, string
from sluiceway.store.records.base import Json

WHOLE_ITEM = "item"


class Reference(NamedTuple):
    """An id that a request presents, and that must be the caller's own."""

    kind: str
    """What to call it in a refusal."""
    id: str
    expands: bool = False
    """The provider puts an item that it has stored in its place."""


AT_PATHS = {
    "chat": {
        "prompt_cache_options.comparison_response_id": "response",
        "audio.voice.id": "voice",
        "cached_content": "cache",  # Gemini
        "cachedContent": "cache",
        "agent_id": "agent",  # Mistral
        "preset": "preset",  # OpenRouter
    },
    "responses": {
        "previous_response_id": "response",
        "prompt_cache_options.comparison_response_id": "response",
        "conversation": "conversation",
        "conversation.id": "conversation",
        "prompt.id": "prompt",
        "storage_routing.routing_key": "storage route",
        "preset": "preset",
    },
    "messages": {
        "thread.previous_message_id": "response",
        "diagnostics.previous_message_id": "message",
        "preset": "preset",
    },
    "media": {"voice.id": "voice", "previous_request_id": "image request"},
    "completions": {"preset": "preset"},
}
"""By API, the places that hold one id, and what it is the id of."""

IN_FIELDS = {
    "file_id": "file",
    "file_ids": "file",
    "vector_store_ids": "vector store",
    "container": "container",
    "container_id": "container",
    "skill_id": "skill",
    "tunnel_id": "MCP tunnel",
    "collection_ids": "collection",  # xAI
    "library_ids": "library",  # Mistral
    "knowledge_id": "knowledge base",  # Zhipu
    "cached_content": "cache",  # Gemini, which takes either spelling
    "cachedContent": "cache",
    "file_search_store_names": "file search store",
    "fileSearchStoreNames": "file search store",
    "rag_corpus": "corpus",
    "ragCorpus": "corpus",
    "datastore": "data store",
}
"""Fields that hold ids at any depth of a message, a tool or a provider's own settings."""

STORED_AT = (
    r"(?:ms|mm_file)://(?P<id>.+)",  # Moonshot's and MiniMax's files
    r"(?:oss|gs|s3|file)://.+",  # read with the provider account's rights, or from the server's disk
    r"https://generativelanguage\.googleapis\.com[:/].+",  # Gemini's files
)
"""Addresses that only the provider can open. Unless it holds an `id`, the whole address is the id."""
ADDRESS_FIELDS = frozenset(
    """url image_url video_url audio_url file_url document_url file_uri fileUri file_data data image
    video""".split()  # noqa: SIM905
)

USERS_OWN = frozenset(
    """parameters input_schema output_schema schema input_examples arguments metadata annotations citations
    results""".split()  # noqa: SIM905
)
"""In schemas, tool inputs, notes and citations, `file_id` makes the provider open nothing."""
CHAT_SETTINGS = ("tools", "extra_body", "google", "search_parameters")
"""A chat's other fields are often a local server's own, and hold the user's data."""

_PATHS = {api: [(path.split("."), kind) for path, kind in each.items()] for api, each in AT_PATHS.items()}
_STORED_AT = re.compile(rf"\s*(?:{'|'.join(STORED_AT)})", re.IGNORECASE | re.DOTALL)
_QWEN_FILE = re.compile(r"://(?<=(?i:fileid)://)\s*([\w-]+)", re.ASCII)  # a literal start is found quickly
_STARTS_WITH_FILE = re.compile(r"\s*fileid://", re.IGNORECASE)
_MOONSHOT_CACHE = re.compile(r"(?:cache_id|tag)\s*=\s*([^;]+)", re.IGNORECASE)


def presented_ids(endpoint: str, body: Object) -> Iterator[Reference]:
    for path, kind in _PATHS.get(endpoint, ()):
        if found := string(body, *path):
            yield Reference(kind, found)
    for model in (body.get("model") or "", *(body.get("models") or ())):
        if preset := model.partition("@preset/")[2]:
            yield Reference("preset", preset)
    messages = objects(body.get("input" if endpoint == "responses" else "messages"))
    for message in messages:
        yield from _in_text(message)
    if endpoint == "chat":
        yield from _in_chat(body, messages)
        return
    if endpoint == "responses":
        yield from _of_items(messages)
    yield from _in_fields(body)


def is_fit_for_path(stored_id: str) -> bool:
    """`..` would reach the upstream's other routes."""
    return bool(re.fullmatch(r"\w[\w.:=+-]*", stored_id))


def issued_by_item(item: Object) -> list[str | None]:
    """In one item of a Responses reply."""
    named = [string(item, "id"), container_of(item)]
    for part in (*objects(item.get("content")), *objects(item.get("output"))):
        for note in objects(part.get("annotations")):
            if note.get("type") in ("container_file_citation", "file_path"):  # files that the model made
                named.append(string(note, "file_id"))
    return named


def container_of(item: Object) -> str | None:
    return string(item, "container_id") or string(item, "environment", "container_id")


def issued_by_block(block: Object) -> Iterator[str]:
    """In one block of a Messages reply."""
    if (string(block, "type") or "").endswith("code_execution_tool_result"):  # files that the model made
        yield from (each.id for each in _in_fields(block))


def _is_stored_reasoning(item: Object) -> bool:
    """The provider puts the whole of it, which the item only sums up, into a later request's input."""
    return item.get("type") == "reasoning" and not (item.get("encrypted_content") or item.get("content"))


def _in_chat(body: Object, messages: list[Object]) -> Iterator[Reference]:
    for message in messages:
        if not isinstance(content := message.get("content"), str):
            yield from _in_fields(content)
        if "tools" in message:
            yield from _in_fields(message["tools"])
        if "audio" in message and (audio := string(message, "audio", "id")):
            yield Reference("audio", audio)
    yield from _in_fields([body.get(name) for name in CHAT_SETTINGS])


def _of_items(items: list[Object]) -> Iterator[Reference]:
    for item in items:
        if found := string(item, "id"):
            is_bare = item.get("type") == "item_reference" or not any(
                value for key, value in item.items() if key not in ("id", "type", "status")
            )
            yield Reference(
                "item reference" if is_bare else WHOLE_ITEM,
                found,
                expands=is_bare or _is_stored_reasoning(item),
            )
        if request := string(item, "approval_request_id"):
            yield Reference("approval request", request)


def _in_text(message: Object) -> Iterator[Reference]:
    """Qwen reads `fileid://ID` in instructions, and Moonshot a message with the role `cache`."""
    role, content = message.get("role"), message.get("content")
    for text in [content] if isinstance(content, str) else [each.get("text") for each in objects(content)]:
        if not isinstance(text, str):
            continue
        if role == "cache":
            yield from (Reference("cache", each.strip()) for each in _MOONSHOT_CACHE.findall(text) or [text])
        elif role in INSTRUCTING or _STARTS_WITH_FILE.match(text):
            yield from (Reference("file", each) for each in _QWEN_FILE.findall(text))


def _in_fields(value: Json) -> Iterator[Reference]:
    if isinstance(value, list):
        for each in value:
            if isinstance(each, (list, dict)):
                yield from _in_fields(each)
    elif isinstance(value, dict):
        for key, inner in value.items():
            if key in IN_FIELDS:
                yield from (Reference(IN_FIELDS[key], each) for each in _strings(field(inner, "id") or inner))
            elif key in ADDRESS_FIELDS:
                for match in filter(None, map(_STORED_AT.match, _strings(inner))):
                    yield Reference("file", (match["id"] or match[0]).strip())
            if isinstance(inner, (list, dict)) and not _is_users_own(value, key):
                yield from _in_fields(inner)


def _strings(value: Json) -> list[str]:
    return [each for each in (value if isinstance(value, list) else [value]) if isinstance(each, str)]


def _is_users_own(holder: Object, key: str) -> bool:
    return key in USERS_OWN or (key == "input" and (string(holder, "type") or "").endswith("tool_use"))
