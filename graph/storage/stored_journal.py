"""The table of journals: committing entries, through outages too, and reading them back."""

import asyncio
import time
from collections.abc import Callable

import msgspec

from sluiceway.graph.errors import Halt
from sluiceway.graph.storage import runs, stored
from sluiceway.graph.storage.journal import Journal, JournalEntry
from sluiceway.graph.storage.runs import RunRow
from sluiceway.redaction.redactor import Redactor
from sluiceway.redaction.scope import Scope
from sluiceway.store.database import Database, Tx
from sluiceway.store.errors import StoreUnavailable
from sluiceway.store.records.base import Json, Record, append
from sluiceway.store.sealing import TenantKeys

OUTAGE_SECONDS = 120.0
"""How long a commit is tried again while the database is away."""
RETRY_SECONDS = 0.5
_INSERT = (
    "INSERT INTO graph_journal (tenant, run, seq, user_id, entries) VALUES (?, ?, ?, ?, ?)"
    " ON CONFLICT DO NOTHING"
)


class StoredJournal(Journal):
    """Each commit is one row, written only while this process owns the run."""

    _row: RunRow
    _keys: TenantKeys
    _scope: Scope
    _on_progress: Callable[[], object]

    def __init__(self, db: Database, redactor: Redactor, entries: list[JournalEntry], seq: int) -> None:
        super().__init__(entries)
        self.seq = seq
        """The number of the last commit."""
        self.size = sum(len(each.value) for each in entries)
        """The bytes of its results."""
        self._db = db
        self._redactor = redactor
        self._entries: list[JournalEntry] = []
        self._records: list[Record] = []
        self._unwritten: list[tuple[int, bytes, list[Record]]] = []
        self._in_order = asyncio.Lock()
        self._halted = self._has_progress = False

    def begin_pass(
        self, row: RunRow, keys: TenantKeys, scope: Scope, on_progress: Callable[[], object]
    ) -> None:
        self._row, self._keys, self._scope, self._on_progress = row, keys, scope, on_progress
        self._halted = self._has_progress = False
        self._unwritten = []

    def note(self, entry: JournalEntry | None, *records: Record) -> None:
        if entry:
            self._add(entry)
            self._entries.append(entry)
            self.size += len(entry.value)
        self._records += records

    def add_answers(self, answers: list[JournalEntry]) -> None:
        """They are stored with their approvals, so they are not written here."""
        for each in answers:
            self._add(each)

    def note_progress(self) -> None:
        self._has_progress = True

    def snapshot(self, step_id: str, value: Json) -> None:
        self._redactor.snapshot(self._scope, step_id, value)

    async def declare(self, personal: list[str]) -> None:
        if personal:
            await self._redactor.declare(self._scope, personal)

    async def commit(self, entry: JournalEntry | None, *records: Record) -> None:
        self.note(entry, *records)
        give_up = time.monotonic() + OUTAGE_SECONDS
        async with self._in_order:
            if self._halted:
                raise Halt
            if not (self._entries or self._records or self._unwritten):
                return  # another branch's commit has written it
            clears_crashes = self._has_progress and self._row.crashes
            await self._write_until(give_up, self.take_pending())
            self._unwritten = []
            if clears_crashes:
                self._row = msgspec.structs.replace(self._row, crashes=0)
                self._on_progress()

    async def sync(self) -> None:
        try:
            await self._db.sync()
        except StoreUnavailable as error:
            self._halted = True
            raise Halt from error

    def take_pending(self) -> Callable[[Tx], bool]:
        """The write of all that has been noted. It says whether this process still owns the run."""
        row, clears_crashes = self._row, self._has_progress and self._row.crashes
        self.seq += 1
        sealed = stored.seal(self._keys, self._entries, "graph_journal", row.id, self.seq)
        # A commit that was cancelled, as by a timeout during an outage, is written with the next.
        batches = self._unwritten = [*self._unwritten, (self.seq, sealed, self._records)]
        self._entries, self._records = [], []

        def write(tx: Tx) -> bool:
            if not runs.holds(tx, row):
                return False
            for seq, entries, records in batches:
                if tx.run(_INSERT, row.tenant, row.id, seq, row.user_id, entries) and records:
                    append(tx, records)
            if clears_crashes:
                runs.clear_crashes(tx, row)
            return True

        return write

    async def _write_until(self, give_up: float, write: Callable[[Tx], bool]) -> None:
        cause = None
        while True:
            is_last_try = time.monotonic() >= give_up
            try:
                if await self._db.write(write):
                    return
                break
            except StoreUnavailable as error:
                if is_last_try:
                    cause = error
                    break
            await asyncio.sleep(RETRY_SECONDS)
        self._halted = True  # a later commit would leave a gap in the journal
        raise Halt from cause


def read_entries(tx: Tx, keys: TenantKeys, run: str) -> tuple[list[JournalEntry], int]:
    """A run's entries in order, and the number of its last commit."""
    sql = "SELECT seq, entries FROM graph_journal WHERE tenant = ? AND run = ? ORDER BY seq"
    rows = tx.all(sql, keys.tenant, run)
    batches = (
        stored.unseal(keys, sealed, list[JournalEntry], "graph_journal", run, seq) for seq, sealed in rows
    )
    return [entry for batch in batches for entry in batch], rows[-1][0] if rows else 0


def last_commit(tx: Tx, row: RunRow) -> int:
    sql = "SELECT max(seq) FROM graph_journal WHERE tenant = ? AND run = ?"
    return int(tx.all(sql, row.tenant, row.id)[0][0] or 0)
