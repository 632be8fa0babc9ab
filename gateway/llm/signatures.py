"""A provider's signed thinking, carried whole in the signature field of the caller's API.

It is sealed, so that no client can alter it or pass text of its own round the masking inside it.
"""

import base64
import contextlib
import hashlib

import msgspec

from sluiceway.conversation.messages import SIGNED_TEXT, is_signed
from sluiceway.conversation.values import Object, objects, string
from sluiceway.store.records.base import Json
from sluiceway.store.sealing import BrokenSeal, TenantKeys

PREFIX = "translated.1."
"""Alone, it stands for thinking that nobody signed."""
UNSIGNED_FOR_GEMINI = "skip_thought_signature_validator"


def sealed(keys: TenantKeys, api: str, signed: Object) -> str:
    return PREFIX + encoded(keys.seal(msgspec.json.encode(signed), "thinking", api))


def unsealed(keys: TenantKeys, api: str, signature: str) -> Object | None:
    """What an upstream of this API wrote. Another API's upstream could not verify it."""
    with contextlib.suppress(BrokenSeal, ValueError):
        if signature.startswith(PREFIX) and signature != PREFIX:
            opened: Object = msgspec.json.decode(
                keys.unseal(decoded(signature.removeprefix(PREFIX)), "thinking", api)
            )
            return opened
    return None


def without_translated_thinking(message: Json) -> Json:
    """A message for an upstream of its own API, which would refuse our signatures. None if that is all."""
    if not isinstance(message, dict):
        return message
    if _is_ours(message):
        return None
    if any(map(_is_ours, objects(message.get("reasoning_details")))):
        return {name: each for name, each in message.items() if not name.startswith("reasoning")}
    if any(map(_is_ours, blocks := objects(message.get("content")))):
        kept = [each for each in blocks if not _is_ours(each)]
        return message | {"content": kept} if kept else None
    return message


def add_required_thinking(message: Object, required: str | None) -> None:
    """For a chat's message with calls. A fallback would otherwise refuse to go on with another's turn."""
    if not (calls := objects(message.get("tool_calls"))):
        return
    if required == "reasoning_content":
        message[required] = message.get(required) or ""
    elif required and not string(calls[0], "extra_content", "google", required):
        calls[0]["extra_content"] = {"google": {required: UNSIGNED_FOR_GEMINI}}


def encoded(data: bytes) -> str:
    return base64.urlsafe_b64encode(data).decode().rstrip("=")


def decoded(text: str) -> bytes:
    return base64.urlsafe_b64decode(text + "==")


def _is_ours(part: Object) -> bool:
    signature = string(part, "signature") or string(part, "encrypted_content") or string(part, "data")
    return bool(signature and signature.startswith(PREFIX))


def signed_id(block: Object) -> str:
    """Covers the text too, so that a true signature cannot carry other text past the masking."""
    signed = (block["signature"], block.get(SIGNED_TEXT[block["type"]]))
    return "signed " + hashlib.sha256(msgspec.json.encode(signed)).hexdigest()


def signed_blocks(body: Object) -> list[Object]:
    blocks = (block for each in objects(body.get("messages")) for block in objects(each.get("content")))
    return list(filter(is_signed, blocks))
