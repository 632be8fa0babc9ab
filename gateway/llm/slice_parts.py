"""A request's slices as masking takes them. Only a slice that it has not seen is decoded."""

import functools
import hashlib
from collections.abc import Collection, Sequence

import msgspec

from sluiceway.conversation.values import Object
from sluiceway.gateway.llm.contents import Contents
from sluiceway.gateway.llm.signatures import signed_blocks, signed_id
from sluiceway.gateway.llm.slices import SETTINGS, TOOLS, Layout, Slice, as_body
from sluiceway.gateway.pipeline.slots import Slot
from sluiceway.redaction.parts import Part
from sluiceway.store.records.base import Json


class _Form(msgspec.Struct, frozen=True, gc=False, cache_hash=True):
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


def slice_parts(layout: Layout, slices: Sequence[Slice], issued: Collection[str]) -> list[Part]:
    parts, usual = [], _usual_forms(layout)
    for each in slices:
        spared = tuple([id_ for id_ in each.outline.signed_ids if id_ in issued]) if issued else ()
        form = _Form(layout, each.field, spared) if spared else usual[each.field]
        parts.append(Part(each.raw, each.digest, form))
    return parts


@functools.cache
def _usual_forms(layout: Layout) -> dict[str, _Form]:
    """Caches compare the very same object quickest."""
    fields = (TOOLS, SETTINGS, layout.messages, layout.instructions or "")
    return {each: _Form(layout, each) for each in fields}


def settings_part(layout: Layout, settings: Object) -> Part:
    raw = msgspec.json.encode(settings)
    return Part(raw, hashlib.sha256(raw).digest(), _usual_forms(layout)[SETTINGS])
