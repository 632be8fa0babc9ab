"""A request's slices as masking takes them. Only a slice that it has not seen is decoded."""

import hashlib
from collections.abc import Collection
from typing import NamedTuple

import msgspec

from sluiceway.conversation.values import Object
from sluiceway.gateway.llm.contents import Contents
from sluiceway.gateway.llm.signatures import signed_blocks, signed_id
from sluiceway.gateway.llm.slices import SETTINGS, TOOLS, Layout, Slice, as_body
from sluiceway.gateway.pipeline.slots import Slot
from sluiceway.redaction.parts import Part
from sluiceway.store.records.base import Json


class _Form(NamedTuple):
    layout: Layout
    field: str
    spared: tuple[str, ...] = ()
    """The signed blocks whose text stays as it is."""

    def read(self, raw: bytes) -> list[Json]:
        return [slot.get() for slot in self._open(raw)[1]]

    def write(self, raw: bytes, values: list[Json]) -> bytes:
        body, slots = self._open(raw)
        for slot, value in zip(slots, values, strict=True):
            slot.set(value)
        if self.field == SETTINGS:
            return msgspec.json.encode(body)
        return msgspec.json.encode(body[TOOLS] if self.field == TOOLS else next(iter(body.values()))[0])

    def _open(self, raw: bytes) -> tuple[Object, list[Slot]]:
        contents = Contents(body := as_body(self.layout, self.field, msgspec.json.decode(raw)))
        if self.spared:
            contents.spare(block for block in signed_blocks(body) if signed_id(block) in self.spared)
        return body, contents.slots


def slice_part(layout: Layout, of: Slice, issued: Collection[str]) -> Part:
    spared = tuple([each for each in of.outline.signed_ids if each in issued]) if issued else ()
    return Part(of.raw, of.digest, _Form(layout, of.field, spared))


def settings_part(layout: Layout, settings: Object) -> Part:
    raw = msgspec.json.encode(settings)
    return Part(raw, hashlib.sha256(raw).digest(), _Form(layout, SETTINGS))
