"""Finding words in runs' masked text. There is no index: a search unseals the latest text, and goes back.

A call's text is what it was asked and what it replied. Its instructions and its history are not, or every
later turn of a conversation would match as well.
"""

import functools
import itertools
import re
import time
import unicodedata
from collections.abc import AsyncGenerator, Iterator, Mapping, Sequence
from datetime import datetime
from typing import TYPE_CHECKING, NamedTuple

import msgspec

from sluiceway.conversation.messages import parts_of, text_of
from sluiceway.evals.recordings import RunKey
from sluiceway.evals.transcript import unpacked
from sluiceway.evals.turns import to_be_answered
from sluiceway.store.database import Tx
from sluiceway.store.message_groups import ungrouped
from sluiceway.store.records.base import Json
from sluiceway.store.records.content import read_groups, read_messages, unsealed
from sluiceway.store.sealing import KeysByUser, TenantKeys
from sluiceway.store.store import Store
from sluiceway.store.summaries import latest_first
from sluiceway.store.warehouse import where

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection

PLACES_AT_ONCE = 4000
PARTS_AT_ONCE = 8
SLICE_SECONDS = 0.02
MESSAGES_AT_ONCE = 3
BEFORE, AFTER = 30, 200
"""The characters of an excerpt on each side of the first word."""
_CHINESE = re.compile("([\u4e00-\u9fff]{2,})")

PLACES = """(
    SELECT tenant, run_id, seq, user_id, recorded_at, request, reply FROM sealed_captures
    UNION ALL SELECT tenant, run_id, seq, user_id, recorded_at, NULL, NULL FROM sealed_snapshots
)"""


class Place(NamedTuple):
    """A call's capture, or a snapshot."""

    tenant: str
    run_id: str
    seq: int
    user_id: str | None
    recorded_at: datetime
    request: list[str] | None
    reply: list[str] | None


class Excerpt(NamedTuple):
    before: str
    word: str
    after: str


async def search(
    store: Store, words: Sequence[str], conditions: Mapping[str, object], before: int | None
) -> AsyncGenerator[tuple[Place, Excerpt | None], None]:
    """Each place, latest first, with an excerpt if one message there has all the words."""
    filters, values = where(conditions)
    words = [piece for word in words for piece in _pieces(word)]
    folded = [_fold(word) for word in words]

    def next_places(duck: "DuckDBPyConnection") -> list[Place]:
        rows = latest_first(
            duck, f"FROM {PLACES} WHERE {filters}", values, before, PLACES_AT_ONCE, PARTS_AT_ONCE
        )
        return [Place(*row) for row in rows]

    def look(tx: Tx, keys: dict[str, TenantKeys], places: list[Place]) -> list[Excerpt | None]:
        reader, found, deadline = _Reader(tx, keys), [], time.monotonic() + SLICE_SECONDS
        for place in places:
            texts = (text for text in reader.texts(place) if _has_all(_fold(text), folded))
            found.append(next((_excerpt(text, words[0]) for text in texts), None))
            if time.monotonic() > deadline:
                break
        return found

    while places := await store.warehouse.query(next_places):
        keys, before = await _keys(store, places), places[-1].seq
        while places:
            found = await store.db.scan(functools.partial(look, keys=keys, places=places))
            for each in zip(places, found, strict=False):
                yield each
            places = places[len(found) :]


async def requests_in(store: Store, places: Sequence[Place]) -> dict[RunKey, str]:
    """What each of these calls was asked, which stands in for the input of a run that has none on record."""
    keys = await _keys(store, places)

    def read(tx: Tx) -> dict[RunKey, str]:
        reader = _Reader(tx, keys)
        return {
            place[:2]: text_of(part for message in reader.asked(place) for part in parts_of(message))
            for place in places
        }

    return await store.db.scan(read) if places else {}


async def _keys(store: Store, places: Sequence[Place]) -> dict[str, TenantKeys]:
    return {tenant: await store.keyring.of(tenant) for tenant in {each.tenant for each in places}}


class _Reader:
    def __init__(self, tx: Tx, keys: dict[str, TenantKeys]) -> None:
        self._tx = tx
        self._keys = {tenant: KeysByUser(tx, each) for tenant, each in keys.items()}

    def texts(self, place: Place) -> Iterator[str]:
        if place.reply is not None:
            for message in (*self.asked(place), *self._messages(place, place.reply)):
                yield " ".join(
                    leaf for part in parts_of(message) for leaf in _leaves([part.name, part.value])
                )
        elif keys := self._keys[place.tenant][place.user_id or ""]:
            sql = "SELECT body, sealed FROM records WHERE seq = ? AND tenant = ? AND length(sealed) > 0"
            for row in self._tx.all(sql, place.seq, place.tenant):
                yield " ".join(_leaves(msgspec.json.decode(unsealed(keys, *row).body)))

    def asked(self, place: Place) -> list[Json]:
        if (keys := self._keys[place.tenant][place.user_id or ""]) is None:
            return []
        look_up = functools.partial(read_groups, self._tx, keys, place.user_id)
        digests = (each for top in (place.request or [])[::-1] for each in ungrouped([top], look_up)[::-1])
        batches = iter(lambda: list(itertools.islice(digests, MESSAGES_AT_ONCE)), [])
        return to_be_answered(message for some in batches for message in self._messages(place, some))

    def _messages(self, place: Place, digests: list[str]) -> list[Json]:
        keys = self._keys[place.tenant][place.user_id or ""]
        stored = read_messages(self._tx, keys, place.user_id, digests) if keys else {}
        return [msgspec.json.decode(stored[each].body) for each in digests if each in stored]


def _leaves(value: Json) -> Iterator[str]:
    left = [value]
    while left:
        value = unpacked(left.pop())  # a tool's arguments are JSON within JSON, where Chinese may be escaped
        if isinstance(value, dict | list):
            left += reversed(value.values() if isinstance(value, dict) else value)
        elif value not in (None, ""):
            yield str(value)


def _fold(text: str) -> str:
    """A Chinese keyboard types letters and digits at full width."""
    return unicodedata.normalize("NFKC", text).casefold()


def _pieces(word: str) -> list[str]:
    """Chinese is typed without spaces, also around an order's number."""
    pieces = list(filter(None, _CHINESE.split(word)))
    return pieces if min(map(len, pieces)) > 1 else [word]


def _has_all(text: str, words: Sequence[str]) -> bool:
    return all(word in text or (_CHINESE.fullmatch(word) and _has_apart(text, word)) for word in words)


def _has_apart(text: str, chinese: str) -> bool:
    """Whether it can be cut into words that are all in the text. A longer one is made of twos and threes."""
    cuts = {0}
    for start in range(len(chinese) - 1):
        if start in cuts:
            cuts.update(end for end in (start + 2, start + 3) if chinese[start:end] in text)
    return len(chinese) in cuts


def _excerpt(text: str, word: str) -> Excerpt:
    word = unicodedata.normalize("NFKC", word)
    found = re.search(re.escape(word), text, re.IGNORECASE)
    if not found and _CHINESE.fullmatch(word):
        found = re.search(word[:2], text)
    start, end = found.span() if found else (0, 0)
    lead = "…" * (start > BEFORE) + text[max(start - BEFORE, 0) : start]
    return Excerpt(lead, text[start:end], text[end : end + AFTER])
