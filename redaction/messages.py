"""A message as bytes with a digest, by which whatever was learnt of it is found again when it is resent."""

import hashlib
from collections.abc import Iterable

import msgspec

from sluiceway.store.records.base import Json
from sluiceway.store.sealing import TenantKeys

DIGEST_BYTES = 16

_encode = msgspec.json.Encoder(enc_hook=str).encode


class RawMessage(msgspec.Struct, frozen=True, gc=False):
    raw: bytes
    """Our own JSON encoding. A caller's bytes could repeat a key, and so hide its first value."""
    digest: bytes


def raw_message(keys: TenantKeys, value: Json) -> RawMessage:
    raw = _encode(value)
    return RawMessage(raw, message_digest(keys, raw))


def message_digest(keys: TenantKeys, raw: bytes) -> bytes:
    return message_digests(keys, [raw])[0]


def message_digests(keys: TenantKeys, raws: Iterable[bytes]) -> list[bytes]:
    # SHA-256 runs in hardware. Cutting it short rules out length extension, which HMAC would cost more for.
    begin, digests = hashlib.sha256(keys.message_key).copy, []
    for raw in raws:
        hashed = begin()
        hashed.update(raw)
        digests.append(hashed.digest()[:DIGEST_BYTES])
    return digests
