"""The parts of a request. An agent resends most of them, so their values are read only when they are new."""

import hashlib
from collections.abc import Hashable
from typing import Protocol

import msgspec

from sluiceway.redaction.messages import RawMessage
from sluiceway.store.records.base import Json

encode = msgspec.json.Encoder(enc_hook=str).encode
decode = msgspec.json.Decoder().decode


class Form(Hashable, Protocol):
    """Where the user's data sits in a part's JSON. Equal forms find the same values."""

    def read(self, raw: bytes) -> list[Json]: ...

    def write(self, raw: bytes, values: list[Json]) -> bytes: ...


class Part(RawMessage, frozen=True, gc=False):
    form: Form

    def values(self) -> list[Json]:
        return self.form.read(self.raw)


class _Whole:
    def read(self, raw: bytes) -> list[Json]:
        return [decode(raw)]

    def write(self, raw: bytes, values: list[Json]) -> bytes:
        return encode(values[0])


_WHOLE = _Whole()


def part_of(value: Part | Json) -> Part:
    if type(value) is Part:
        return value
    raw = encode(value)
    return Part(raw, hashlib.sha256(raw).digest(), _WHOLE)


def in_place_of(value: Part | Json, masked: Part) -> Part | Json:
    """The masked form of what `part_of` was given."""
    return masked if type(value) is Part else decode(masked.raw)
