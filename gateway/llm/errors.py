"""Reading an upstream's error, and adding to it where it alone would mislead."""

import contextlib
import re
from collections.abc import Callable

import msgspec

from sluiceway.conversation.values import Object, field, objects, string
from sluiceway.gateway.upstreams.retries import is_too_long
from sluiceway.store.errors import Refusal
from sluiceway.store.records.base import Json

LONGEST_ERROR = 2000

_BARE = re.compile(
    r"\W*(detail\W+)?(404\W*)?((page |file |resource )?not found|method not allowed)?\W*$"
    r"|\s*<(!doctype|html)|cannot (get|post) /|invalid url|unknown (path|url|endpoint)",
    re.IGNORECASE,
)
"""What web frameworks and proxies say of a path that they do not have."""


def missing_endpoint(status: int, error: bytes, upstream: str, path: str, advice: str) -> Refusal | None:
    """None if the error says something of its own, such as that a model does not exist."""
    if status not in (404, 405) or not _BARE.match(
        " ".join(upstream_refusal(status, error).message[:200].split())
    ):
        return None
    message = f"The upstream `{upstream}` answered {status}, and does not seem to serve {path}. {advice}"
    return Refusal(status, "not_supported", message)


def with_note(status: int, error: bytes, note: str, shape: Callable[[Refusal], Object]) -> bytes:
    """The upstream's words come first, since clients match them."""
    with contextlib.suppress(ValueError, RecursionError):
        if words := string(body := msgspec.json.decode(error), "error", "message"):
            body["error"]["message"] = f"{words} {note}"
            return msgspec.json.encode(body)
    refusal = upstream_refusal(status, error)
    refusal.message = f"{refusal.message} {note}".strip()
    return msgspec.json.encode(shape(refusal))


def upstream_refusal(status: int, data: bytes) -> Refusal:
    """The upstream's words stay, since clients match them. Those for a full context are added."""
    body: Json = None
    with contextlib.suppress(ValueError, RecursionError):
        body = msgspec.json.decode(data)
    body = next(iter(objects(body)), body)  # Gemini's is in a list
    error = field(body, "error") or field(body, "response", "error") or field(body, "base_resp") or body
    message = (
        string(error, "message")
        or string(error, "status_msg")
        or string(error)
        or data[:LONGEST_ERROR].decode(errors="replace")
    )
    if hosts := string(error, "metadata", "raw"):  # OpenRouter's own words say only that its host failed
        message = f"{message}: {upstream_refusal(0, hosts[:LONGEST_ERROR].encode()).message}"
    code = string(error, "code") or string(error, "type") or "upstream_error"
    if is_too_long(status, data):
        code = "context_length_exceeded"  # on which Codex compacts, as Claude Code does on the words
        message = message if "prompt is too long" in message else f"prompt is too long: {message}"
    return Refusal(status, code, message)
