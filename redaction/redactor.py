"""The one door through which users' text passes on its way to a provider, a record or a span."""

import threading
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

import msgspec

from sluiceway.redaction import vault
from sluiceway.redaction.capture import CaptureQueue
from sluiceway.redaction.errors import failing_closed
from sluiceway.redaction.history import History, Recalled, Turns
from sluiceway.redaction.masker import Masker, Upstream
from sluiceway.redaction.messages import RawMessage
from sluiceway.redaction.names.finder import models
from sluiceway.redaction.parts import encode, in_place_of, part_of
from sluiceway.redaction.replies import ReplyFilter, ReplyMasker
from sluiceway.redaction.restorer import Restorer
from sluiceway.redaction.scope import Scope
from sluiceway.redaction.settings import PiiSettings
from sluiceway.redaction.spans import DECLARED
from sluiceway.redaction.threads import Threads, may_wait, pace
from sluiceway.store.database import Row, Tx
from sluiceway.store.errors import Refusal
from sluiceway.store.records.base import Json, Masked
from sluiceway.store.sealing import TenantKeys
from sluiceway.store.store import Store

RECALLED_BYTES = 4 << 20

T = TypeVar("T")


class Outbound(msgspec.Struct, frozen=True):
    values: list[Json]
    changed: bool
    restorer: Restorer | None


class Redactor:
    def __init__(self, store: Store) -> None:
        self._db = store.db
        self._masker = Masker()
        self._memories = vault.Memories()
        self._threads = Threads()
        self._recalled = Recalled(RECALLED_BYTES)
        self._queue = CaptureQueue(store, self._masker, self._threads, self._memories)

    @property
    def hits(self) -> Counter[tuple[str, str]]:
        """Values found, by tenant and type. A message that is resent counts once."""
        return self._masker.hits()

    @property
    def shed(self) -> Counter[str]:
        """Captures and snapshots that could not be masked, by tenant."""
        return self._queue.failed

    @property
    def queued_bytes(self) -> int:
        return self._queue.queued_bytes

    async def start(self) -> None:
        self._queue.start()

    def warm_up(self) -> None:
        """Load the name models in the background, so that the first request need not wait for them."""
        threading.Thread(target=models, name="sluiceway-names").start()

    async def flush(self, tenant: str | None = None) -> None:
        await self._queue.flush(tenant)

    async def close(self) -> None:
        await self._queue.close()
        self._threads.close()

    def forget(self) -> None:
        """Drop what is held in memory, after an erasure or a purge."""
        self._masker.forget()
        self._memories.clear()
        self._recalled.clear()
        self._queue.forget()

    async def label(self, keys: TenantKeys, settings: PiiSettings, text: str) -> Masked:
        """A short name that a caller chose, fit to store. Masking it again changes nothing."""
        with failing_closed():
            return await self._threads.run(
                keys.tenant, len(text), lambda: self._masker.tag(keys, settings, text)
            )

    async def outbound(self, scope: Scope, values: list[Json], turns: Turns | None = None) -> Outbound:
        """Apply the tenant's `pii.upstream` rule to every place in one request where user data sits.

        A value may be a `Part`, and then so is its masked form. What is unchanged comes back as it was given.
        """
        mode = scope.settings.upstream
        if mode == "allow":
            return Outbound(values, False, None)
        with failing_closed():
            request = self._masker.recognise(scope, [part_of(value) for value in values])
            history = History(scope, request.digests, turns, self._recalled)
        memory = self._memories.of(scope)

        # An inferred run restores nothing from its rows, but it should not write them again on each turn.
        has_rows = vault.has_past(scope) or memory.has_written

        def read(tx: Tx) -> tuple[list[vault.News], list[Row]]:
            return self._memories.read(tx, scope, memory) if has_rows else [], history.read(tx)

        news, earlier = await self._db.read(read) if history.places or has_rows else ([], [])
        if has_rows and not news:
            news = await self._memories.scan(self._db, scope, memory)

        def mask() -> tuple[Upstream, Restorer | None, list[Row], list[Row]]:
            self._memories.recall(scope, memory, news)
            history.recall(earlier)
            result = self._masker.for_upstream(scope, memory.known, request, history)
            turn = history.rows(result.followed)
            if mode == "mask":
                return result, None, vault.rows_to_remember(scope, memory), turn
            supplied: dict[str, str] = {}
            for each in result.sent.values():
                supplied |= each.supplied
            pace(10 * len(supplied))
            if mode == "block":  # a name model's guess is no ground for a refusal, so it goes masked
                return result, vault.restorer(scope, [], supplied), [], []
            return (
                result,
                vault.restorer(scope, news if vault.has_past(scope) else [], supplied),
                vault.rows_to_restore(scope, memory, supplied),
                turn,
            )

        size = request.new_bytes + vault.size_of(news) + vault.ROW_BYTES * len(earlier)
        result, restorer, rows, turn = await self._run(scope, size, mask)
        self._memories.keep(scope, memory)
        if types := ", ".join(sorted(result.refused)):
            message = f"The request holds personal data ({types}), which this tenant's policy does not send."
            raise Refusal(403, "pii_blocked", message, rule="pii.upstream")
        await self._save(scope, memory, rows, turn)
        masked = values.copy()
        for at, each in result.sent.items():
            masked[at] = in_place_of(values[at], each.part)
        return Outbound(masked, bool(result.sent), restorer)

    async def restorer(self, scope: Scope) -> ReplyFilter | None:
        """For the reply to a request that has no body, such as fetching a stored response."""
        is_reversible = scope.settings.upstream == "reversible"
        return await self.reply_filter(scope, await self.outbound(scope, []) if is_reversible else None)

    async def reply_filter(self, scope: Scope, request: Outbound | None) -> ReplyFilter | None:
        """What a reply has to pass through: the request's restorer, and the tenant's `pii.reply` rule."""
        restorer = request.restorer if request else None
        if scope.settings.reply == "allow":
            return restorer
        memory, detector = self._memories.of(scope), self._masker.detector(scope.settings)
        await self._run(scope, 0, lambda: detector.load(wait=may_wait()))  # it then serves on the event loop
        if scope.settings.upstream == "allow":  # else just recalled
            await self._recall(scope, memory)
        sent = request.values if request and scope.settings.upstream != "allow" else []
        return ReplyMasker(scope, detector, memory.known, restorer, sent, self._threads)

    def capture(
        self, scope: Scope, call_id: str, request: Sequence[RawMessage], reply: Sequence[RawMessage]
    ) -> Callable[[Tx], None] | None:
        """Returns what has to be written in the transaction that writes the call's ledger row."""
        return self._queue.capture(scope, call_id, request, reply)

    def snapshot(self, scope: Scope, step_id: str, value: Json) -> None:
        self._queue.snapshot(scope, step_id, value)

    async def declare(self, scope: Scope, values: Iterable[str]) -> None:
        """Mask these values wherever they appear in the run from now on."""
        memory = self._memories.of(scope)
        fresh = [value for value in values if value.strip() and value not in memory.own.kept]

        def learn() -> list[Row]:
            for value in fresh:
                memory.known.learn(value, DECLARED)
            return vault.rows_to_remember(scope, memory)

        if fresh:
            await self._recall(scope, memory)  # a value whose row has gone is stored again
            rows = await self._run(scope, vault.ROW_BYTES * len(fresh), learn)
            self._memories.keep(scope, memory)
            await self._save(scope, memory, rows)

    async def mask(self, scope: Scope, value: Json) -> Masked:
        """A value as JSON text with the stored placeholders, for spans and exports."""
        await self._queue.flush(scope.keys.tenant)  # queued content may hold the cue for a value in this one
        await self._recall(scope, memory := self._memories.of(scope))
        with failing_closed():
            source = encode(value)
        [kept] = await self._run(
            scope, len(source), lambda: self._masker.for_storage(scope, memory.known, [source])
        )
        self._memories.keep(scope, memory)
        return kept.body

    async def _run(self, scope: Scope, size: int, work: Callable[[], T]) -> T:
        with failing_closed():
            return await self._threads.run(scope.keys.tenant, size, work)

    async def _recall(self, scope: Scope, memory: vault.RunMemory) -> None:
        if vault.has_past(scope):
            news = await self._db.read(lambda tx: self._memories.read(tx, scope, memory))
            news = news or await self._memories.scan(self._db, scope, memory)
            await self._run(scope, vault.size_of(news), lambda: self._memories.recall(scope, memory, news))
            self._memories.keep(scope, memory)

    async def _save(
        self, scope: Scope, memory: vault.RunMemory, rows: list[Row], turn: Sequence[Row] = ()
    ) -> None:
        await vault.save(self._db, scope.keys, rows, turn)
        if rows and not memory.has_written:
            memory.has_written = True
            self._memories.keep(scope, memory)
        if len(rows) > vault.ROWS_AT_ONCE:  # or the run's next call, however small, would read them all
            await self._recall(scope, memory)
