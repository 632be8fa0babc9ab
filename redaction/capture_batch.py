"""Turning some of one tenant's unmasked rows into masked records, in one transaction."""

import asyncio
import functools
import logging
import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

import msgspec

from sluiceway.redaction import unmasked, vault
from sluiceway.redaction.cache import Cache
from sluiceway.redaction.known import Known
from sluiceway.redaction.masker import Kept, Masker
from sluiceway.redaction.scope import Scope
from sluiceway.redaction.threads import Threads, WouldBlock
from sluiceway.redaction.unmasked import Item, Written
from sluiceway.store.database import Row, Tx
from sluiceway.store.message_groups import grouped
from sluiceway.store.records.base import Masked, append
from sluiceway.store.records.content import (
    Capture,
    Content,
    Message,
    MessageGroup,
    Snapshot,
    Text,
    append_content,
    read_messages,
)
from sluiceway.store.sealing import KeysByUser, TenantKeys
from sluiceway.store.store import Store

SHORTEST_SLICE, LONGEST_SLICE = 0.0002, 0.002

Found = dict[str, str]
Stored = Cache[Found]
"""By end user and digest, the values found in each stored message."""
WAITING: Found = {}
"""This very object stands for a message that has yet to be masked."""
REMEMBERED_MESSAGES = 50_000
HEAVIEST = REMEMBERED_MESSAGES // 4

log = logging.getLogger(__name__)


@dataclass(slots=True)
class _Entry:
    scope: Scope
    item: Item
    contents: list[Content] = field(default_factory=list)
    captures: list[Capture] = field(default_factory=list)
    vault_rows: list[Row] = field(default_factory=list)
    failed: dict[bytes, bytes] = field(default_factory=dict)


class Batch:
    def __init__(
        self,
        store: Store,
        keys: TenantKeys,
        masker: Masker,
        threads: Threads,
        memories: vault.Memories,
        stored: Stored,
    ) -> None:
        self.set_aside: list[int] = []
        """New rows, for what could not be masked."""
        self._store = store
        self._keys = keys
        self._masker = masker
        self._threads = threads
        self._memories = memories
        self._stored = stored
        self._entries: dict[int, _Entry] = {}
        self._found: dict[tuple[str | None, bytes], Found] = {}
        """As `Stored`, for the messages that this batch names."""
        self._learnt: dict[tuple[str | None, bytes | str], Found] = {}
        """What `Stored` gains when this batch commits."""
        self._missing: set[tuple[str | None, bytes]] = set()
        self._past: dict[tuple[str, str | None], tuple[vault.RunMemory, list[vault.News]]] = {}
        self._scopes: dict[tuple[str, str | None], Scope] = {}
        self._remembered = defaultdict[object, set[str]](set)

    async def store(self, rows: Sequence[Written]) -> None:
        db, seqs = self._store.db, [row.seq for row in rows]
        unread = [row.seq for row in rows if row.content is None]
        read = await db.read(lambda tx: unmasked.read(tx, self._keys, unread)) if unread else {}
        self._entries = {row.seq: _Entry(*held) for row in rows if (held := row.content or read.get(row.seq))}
        unknown = self._recognise()
        scopes = (entry.scope for entry in self._entries.values())
        self._scopes = {(scope.run_id, scope.thread): scope for scope in scopes if vault.has_past(scope)}
        self._past = {place: (self._memories.of(scope), []) for place, scope in self._scopes.items()}
        await db.read(lambda tx: self._look_up(tx, unknown))
        for place, (memory, news) in self._past.items():
            news[:] = news or await self._memories.scan(db, self._scopes[place], memory)
        pause_at = time.monotonic() + SHORTEST_SLICE
        for entry in self._entries.values():
            await self._mask(entry)
            if time.monotonic() > pause_at:
                pause_at = await _give_way()
        if await db.write(lambda tx: self._write(tx, seqs)):
            for name, found in self._learnt.items():
                self._stored.put(name, found, min(1 + len(found), HEAVIEST))
            self._missing -= self._learnt.keys()
        for key in self._missing:  # it has expired, so the next call that sends it stores it again
            self._stored.pop(key)

    def _recognise(self) -> dict[str | None, list[str]]:
        """Returns, by end user, the digests that only the database can know."""
        named = {
            (entry.scope.user_id, digest)
            for entry in self._entries.values()
            for digest in (*entry.item.request, *entry.item.reply)
        }
        unknown = defaultdict(list)
        for key, found in zip(named, self._stored.get_all(list(named)), strict=True):
            if found is None or found is WAITING:
                unknown[key[0]].append(key[1].hex())
                if found is WAITING:
                    self._missing.add(key)
            else:
                self._found[key] = found
        return unknown

    def _look_up(self, tx: Tx, unknown: dict[str | None, list[str]]) -> None:
        users = KeysByUser(tx, self._keys)
        for user_id, digests in unknown.items():
            if keys := users[user_id or ""]:
                for digest, text in read_messages(tx, keys, user_id, digests).items():
                    self._note(user_id, bytes.fromhex(digest), text.found)
        for place, (memory, news) in self._past.items():
            news[:] = self._memories.read(tx, self._scopes[place], memory)

    def _note(self, user_id: str | None, digest: bytes, found: Found) -> None:
        self._found[user_id, digest] = self._learnt[user_id, digest] = found

    async def _mask(self, entry: _Entry) -> None:
        scope, item, user_id = entry.scope, entry.item, entry.scope.user_id
        place = scope.run_id, scope.thread
        memory, news = self._past.get(place) or (self._memories.of(scope), [])
        new = {digest: raw for digest, raw in item.new.items() if (user_id, digest) not in self._found}
        resent = [found for digest in item.request if (found := self._found.get((user_id, digest)))]

        def mask() -> dict[bytes, Kept]:
            self._memories.recall(scope, memory, news)
            for found in resent:
                for value, kind in found.items():
                    memory.known.learn(value, kind)
            kept = self._mask_what_can_be(scope, memory.known, new)
            entry.vault_rows = vault.rows_to_remember(scope, memory, self._remembered[place, user_id])
            return kept

        size = sum(map(len, new.values())) + vault.size_of(news) + sum(map(len, resent))
        kept = await self._threads.run(scope.keys.tenant, size, mask, background=True)
        news.clear()
        if len(entry.vault_rows) > vault.ROWS_AT_ONCE:  # in one transaction, they would hold up every call
            await vault.save(self._store.db, self._keys, entry.vault_rows)
            entry.vault_rows = []
            news += await self._memories.scan(self._store.db, scope, memory)
            recall = functools.partial(self._memories.recall, scope, memory, news)
            await self._threads.run(scope.keys.tenant, vault.size_of(news), recall, background=True)
        self._memories.keep(scope, memory)
        entry.failed = {digest: raw for digest, raw in new.items() if digest not in kept}
        self._add_records(entry, kept)

    def _mask_what_can_be(self, scope: Scope, known: Known, new: dict[bytes, bytes]) -> dict[bytes, Kept]:
        try:
            return dict(zip(new, self._masker.for_storage(scope, known, [*new.values()]), strict=True))
        except WouldBlock:
            raise
        except Exception as error:
            if len(new) == 1:  # the error's message may quote the text
                log.error("Masking failed, so some content stays sealed as it came: %s", type(error).__name__)
                return {}
        singly = (self._mask_what_can_be(scope, known, {digest: raw}) for digest, raw in new.items())
        return {digest: kept for each in singly for digest, kept in each.items()}

    def _add_records(self, entry: _Entry, kept: dict[bytes, Kept]) -> None:
        item, tenant, user_id = entry.item, self._keys.tenant, entry.scope.user_id
        if item.step_id is not None:
            snapshot = Snapshot(tenant=tenant, user_id=user_id, run_id=item.run_id, step_id=item.step_id)
            entry.contents = [Content(snapshot, Text(each.body)) for each in kept.values()]
            return
        for digest in entry.failed:
            self._note(user_id, digest, {})
        learnt = self._learnt if item.is_worth_remembering else {}
        for digest, each in kept.items():
            message = Message(tenant=tenant, user_id=user_id, digest=digest.hex())
            entry.contents.append(Content(message, Text(each.body, each.found)))
            self._found[user_id, digest] = learnt[user_id, digest] = each.found
        if item.call_id is None:
            return
        request, groups = grouped([digest.hex() for digest in item.request])
        for name, members in groups.items():
            if (user_id, name) not in self._learnt and self._stored.get((user_id, name)) is None:
                group = MessageGroup(tenant=tenant, user_id=user_id, digest=name)
                entry.contents.append(Content(group, Text(Masked(" ".join(members)))))
                self._learnt[user_id, name] = {}
        reply = [digest.hex() for digest in item.reply]
        entry.captures = [
            Capture(
                tenant=tenant,
                user_id=user_id,
                run_id=item.run_id,
                call_id=item.call_id,
                request=request,
                reply=reply,
            )
        ]

    def _write(self, tx: Tx, seqs: Sequence[int]) -> bool:
        """Returns whether all was written."""
        removed = unmasked.remove(tx, seqs)
        entries = [entry for seq, entry in self._entries.items() if seq in removed]
        append_content(tx, self._keys, [each for entry in entries for each in entry.contents])
        append(tx, [each for entry in entries for each in entry.captures])
        vault.write_rows(tx, self._keys, [row for entry in entries for row in entry.vault_rows])
        self.set_aside = []
        for entry in entries:
            if entry.failed:
                rest = msgspec.structs.replace(entry.item, new=entry.failed, call_id=None)
                if written := unmasked.write(tx, entry.scope, rest, self._store.process.id):
                    self.set_aside.append(written.seq)
        return len(entries) == len(self._entries)


async def _give_way() -> float:
    """Returns when to pause next. A turn as long as the calls took keeps up, and delays them little."""
    paused = time.monotonic()
    await asyncio.sleep(0)
    resumed = time.monotonic()
    return resumed + min(max(resumed - paused, SHORTEST_SLICE), LONGEST_SLICE)
