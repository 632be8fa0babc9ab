"""The digests in a call's ledger row, which store/views/6_waste.sql compares to find wasted calls."""

import re
import zlib
from collections.abc import Sequence

import msgspec

from sluiceway.conversation.messages import INSTRUCTING, Message, parts_of
from sluiceway.redaction.messages import message_digest
from sluiceway.store.records.base import Json
from sluiceway.store.records.calls import Call
from sluiceway.store.sealing import TenantKeys

_hands_off = re.compile(r"transfer_(back_)?to_|hand_?(off|over|back)", re.IGNORECASE).match
_encode = msgspec.json.Encoder(enc_hook=str, order="sorted").encode


def note_model_call(
    call: Call, keys: TenantKeys, identity: bytes, messages: Sequence[Message], reply: list[Json]
) -> None:
    """Beside a tool call, a reply's words do not count: a model that is stuck often varies them."""
    parts = [part for message in reply for part in parts_of(message)]
    uses = [(part.name, part.value) for part in parts if part.kind == "tool_call"]
    words = [part.value for part in parts if part.kind == "text" and part.value.strip()]
    call.request_digest = _short(message_digest(keys, identity))
    latest = _task_and_results(messages) or identity
    shown = message_digest(keys, latest)
    call.exchange_digest = _short(shown[:2] + message_digest(keys, shown + _encode(uses or words or reply)))
    call.hands_off = not words and any(_hands_off(name) for name, _ in uses)
    for each in messages:
        if each.outline.role not in INSTRUCTING:
            call.opening_digest = _short(each.digest)
            break


def note_tool_call(call: Call, keys: TenantKeys, arguments: Json, reply: list[Json]) -> None:
    asked = message_digest(keys, _encode((call.upstream, call.model, arguments)))
    call.request_digest = _short(asked)
    call.exchange_digest = _short(message_digest(keys, asked + _encode(reply)))


def _task_and_results(messages: Sequence[Message]) -> bytes:
    """The task, and what has come since the model last spoke, less the ids. Empty for a first request."""
    latest, is_new = [each.digest for each in messages[:1] if each.outline.role in INSTRUCTING], True
    for each in reversed(messages):
        outline = each.outline
        if outline.role == "assistant":
            is_new = False
        elif outline.role == "user" and not (outline.result_ids or outline.is_observation):
            latest.append(each.digest)
            if not is_new:
                break
        elif is_new:
            raw = each.raw if outline.result_ids else each.digest
            for call_id in outline.result_ids:
                raw = raw.replace(b'_id":%b' % _encode(call_id), b"", 1)
            latest.append(zlib.crc32(raw).to_bytes(4))  # quicker than the keyed digest, which follows
    return b"" if is_new and not (messages and messages[-1].outline.result_ids) else b"".join(latest)


def _short(digest: bytes) -> int:
    return int.from_bytes(digest[:4])
