"""The evidence that all workers and replicas share, as one caller sees it.

Keys are keyed digests of the API key and the end user. Reads take a transaction. Most changes are collected,
to be written in another, which is the ledger's wherever they can wait for it.
"""

import contextlib
import hashlib
import time
from collections.abc import Iterable, Sequence
from typing import TypeVar

import msgspec

from sluiceway.conversation.values import Object
from sluiceway.gateway.attribution.runs import (
    AgentFingerprint,
    Expectation,
    IssuedToolCall,
    KnownAgent,
    Progress,
    RowKey,
    Run,
)
from sluiceway.policy.identity import Caller
from sluiceway.store.database import Database, Row, Tx, marks
from sluiceway.store.deleting import delete_rows
from sluiceway.store.sealing import BrokenSeal, Erased, TenantKeys

KEPT_SECONDS = 7 * 86_400
"""As long as an approval may wait."""
ROWS_PER_TENANT = 100_000
MOST_CANDIDATES = 32
MOST_EXPECTED = 256
AT_ONCE_SECONDS = 300
"""A call that is this much older than an equal one has probably been abandoned."""

_COLUMNS = "sealed, is_open, progress, doubts, at, expected_until, expectation"
_ISSUES = f"SELECT {_COLUMNS} FROM issued_calls"
_ONE = "WHERE tenant = ? AND handle = ? AND asked = ? AND entry = ?"
_ISSUE = f"INSERT INTO issued_calls VALUES ({'?, ' * 12}0, 0, 0, 0) ON CONFLICT DO NOTHING"
_PUT = (
    "INSERT INTO run_evidence VALUES (?, ?, ?, ?, ?) ON CONFLICT (tenant, digest)"
    " DO UPDATE SET user_id = excluded.user_id, at = excluded.at, sealed = excluded.sealed"
)

_encode = msgspec.msgpack.Encoder(order="deterministic").encode
_canonical = msgspec.json.Encoder(order="sorted").encode
_decode_expectation = msgspec.msgpack.Decoder(Expectation).decode
_Value = TypeVar("_Value")


class Evidence:
    def __init__(self, keys: TenantKeys, caller: Caller) -> None:
        self.keys = keys
        self.now = time.time()
        self._tenant, self._key, self._user = caller.tenant, caller.key, caller.user_id or ""
        self._scope = keys.digest("scope", _encode((caller.key, caller.user_id)))
        self._agents: dict[str, KnownAgent] = {}
        self._changes: list[tuple[str, tuple[object, ...]]] = []

    def digest(self, *parts: str) -> str:
        return self.keys.digest("joining", "\0".join((self._scope, *parts)).encode(errors="replace"))

    def signature(self, tool: str, arguments: Object) -> str:
        return self.signatures([tool], arguments)[0]

    def signatures(self, names: Sequence[str], arguments: Object) -> list[str]:
        """Shared by a key's end users, since a tool's protocol has no field that names one."""
        hashed = hashlib.sha256(_canonical(arguments)).hexdigest()
        return [
            self.keys.digest("signature", f"{self._key}\0{each}\0{hashed}".encode(errors="replace"))
            for each in names
        ]

    def fingerprint(self, tools: Iterable[str], brief: str) -> AgentFingerprint:
        """Shared by a key's end users, so that what one run shows of an agent names it in the next."""
        names = sorted(tools)
        by_tools = self.keys.digest("fingerprint", _encode((self._key, names)))
        return AgentFingerprint(
            self.keys.digest("fingerprint", by_tools + brief), by_tools if names else None
        )

    def agent(self, tx: Tx, fingerprint: str) -> KnownAgent:
        if fingerprint not in self._agents:
            self._agents[fingerprint] = self._get(tx, fingerprint, KnownAgent) or KnownAgent()
        return self._agents[fingerprint]

    def learn(self, fingerprint: str, **facts: object) -> None:
        """Of an agent that has been read."""
        before = self._agents[fingerprint]
        if (after := msgspec.structs.replace(before, **facts)) != before:
            self._agents[fingerprint] = after
            self._changes.append((_PUT, self._entry(fingerprint, after)))

    def run(self, tx: Tx, run_id: str) -> Run | None:
        return self._get(tx, self.digest("run", run_id), Run)

    def locked_run(self, tx: Tx, run_id: str) -> Run | None:
        tx.lock(self.digest("run", run_id))
        return self.run(tx, run_id)

    def is_ageing(self, run: Run) -> bool:
        """A run that goes on is stored again now and then, so that it outlasts its calls' evidence."""
        return run.stored_at < self.now - 60

    def store_run(self, tx: Tx, run: Run) -> None:
        stored = msgspec.structs.replace(run, stored_at=time.time())
        tx.run(_PUT, *self._entry(self.digest("run", run.id), stored))

    def by_handles(self, tx: Tx, handles: Sequence[str], asked: str | None = None) -> list[IssuedToolCall]:
        """With `asked`, only those that followed this user message. Open ones come first."""
        if not handles:
            return []
        where = f"tenant = ? AND handle IN ({marks(handles)}){' AND asked = ?' if asked else ''}"
        sql = f"{_ISSUES} WHERE {where} ORDER BY is_open DESC, at DESC LIMIT {len(handles) + MOST_CANDIDATES}"
        return self._issues(tx.all(sql, self._tenant, *handles, *filter(None, [asked])))

    def open_after(self, tx: Tx, asked: str) -> list[IssuedToolCall]:
        sql = f"{_ISSUES} WHERE asked = ? AND is_open = 1 ORDER BY at DESC LIMIT {MOST_CANDIDATES}"
        return self._issues(tx.all(sql, asked))

    def expected(self, tx: Tx, overdue: float = 0) -> list[tuple[Expectation, Row]]:
        """The newest calls that may yet cause a request. Only a row that fits is worth `opened`."""
        where = "scope = ? AND is_open = 1 AND expected_until > ?"
        sql = f"{_ISSUES} WHERE {where} ORDER BY expected_until DESC LIMIT {MOST_EXPECTED}"
        return [(_decode_expectation(row[-1]), row) for row in tx.all(sql, self._scope, self.now - overdue)]

    def pending(self, tx: Tx, signatures: Sequence[str], of_anyone: bool) -> list[IssuedToolCall]:
        """The calls that may be on their way to their tool, newest first."""
        whose = [] if of_anyone else [self._scope]
        sql = (
            f"SELECT scope, user_id, uses, {_COLUMNS} FROM issued_calls"
            f" WHERE signature IN ({marks(signatures)}) AND (is_open = 1 OR is_owed = 1)"
            f"{' AND scope = ?' * len(whose)} ORDER BY at DESC LIMIT {MOST_EXPECTED}"
        )
        found = []
        for scope, user_id, uses, *row in tx.all(sql, *signatures, *whose):
            issue = self.opened(tuple(row), scope)
            if issue and issue.kind == "tool" and (issue.is_open or issue.at > self.now - AT_ONCE_SECONDS):
                issue.uses, issue.user_id = uses, user_id or None
                found.append(issue)
        return found

    def take(self, tx: Tx, pending: list[IssuedToolCall]) -> IssuedToolCall | None:
        """The one that has been carried out least. The rest are owed a call, even once answered."""
        equal = [each for each in pending if each.at > pending[0].at - AT_ONCE_SECONDS]
        if taken := min(equal, key=lambda each: each.uses, default=None):
            owed = [(self._tenant, *each.key) for each in equal if not each.uses]
            tx.many(f"UPDATE issued_calls SET is_owed = 1 {_ONE} AND is_owed = 0", owed)
            tx.run(f"UPDATE issued_calls SET uses = uses + 1, is_owed = 0 {_ONE}", self._tenant, *taken.key)
        return taken

    def take_least_used(self, tx: Tx, equal: list[IssuedToolCall]) -> IssuedToolCall:
        """Equal requests take one each, the oldest first, even when they come at the same moment."""
        tx.lock(f"equal {self._scope}")
        uses = f"SELECT uses FROM issued_calls {_ONE}"
        taken = min(equal, key=lambda each: (tx.one(uses, self._tenant, *each.key) or (0,), each.at))
        tx.run(f"UPDATE issued_calls SET uses = uses + 1 {_ONE}", self._tenant, *taken.key)
        return taken

    def claim(self, tx: Tx, key: RowKey) -> bool:
        """Close a call. False if another request has done so."""
        return bool(tx.run(f"UPDATE issued_calls SET is_open = 0 {_ONE} AND is_open = 1", self._tenant, *key))

    def reopen(self, tx: Tx, key: RowKey) -> None:
        """Of equal calls it becomes the last choice, so that a spent run does not stop the others."""
        change = "is_open = 1, doubts = CASE WHEN doubts = 0 THEN 0 ELSE doubts + 1 END"
        tx.run(f"UPDATE issued_calls SET {change} {_ONE}", self._tenant, *key)

    def opened(self, row: Row, scope: str | None = None) -> IssuedToolCall | None:
        sealed, is_open, progress, doubts, at, expected_until, _ = row
        if at > self.now - KEPT_SECONDS and (
            issue := self._unseal(sealed, scope or self._scope, IssuedToolCall)
        ):
            issue.is_open = bool(is_open) and not (doubts and expected_until < self.now)
            issue.progress, issue.doubts, issue.at = Progress(progress), doubts, at
            return issue
        return None

    def issue(self, issue: IssuedToolCall, expectation: Expectation, seconds: float) -> None:
        at, sealed = time.time(), self.keys.seal(_encode(issue), "run_evidence", self._scope)
        whose = self._tenant, *issue.key, self._user, at, self._scope, issue.signature
        self._changes.append(
            (_ISSUE, (*whose, at + seconds, _encode(expectation), sealed, int(issue.is_open)))
        )

    def close(self, key: RowKey) -> None:
        self._update(key, "is_open = 0")

    def advance(self, key: RowKey, progress: Progress) -> None:
        self._update(key, "progress = ?, doubts = 0", int(progress))

    def doubt(self, key: RowKey, seconds: float) -> None:
        """It ends `seconds` after its first doubt, or an abandoned call would cast doubt for days."""
        once = "CASE WHEN doubts = 0 THEN ? ELSE expected_until END"
        self._update(key, f"doubts = doubts + 1, expected_until = {once}", self.now + seconds)

    def take_changes(self) -> list[tuple[str, tuple[object, ...]]]:
        changes, self._changes = self._changes, []
        return changes

    def is_erased(self, tx: Tx) -> bool:
        """A call that was under way must leave nothing behind."""
        with contextlib.suppress(Erased):
            self.keys.for_user(tx, self._user)
            return False
        return True

    def _update(self, key: RowKey, change: str, *values: object) -> None:
        self._changes.append((f"UPDATE issued_calls SET {change} {_ONE}", (*values, self._tenant, *key)))

    def _issues(self, rows: list[Row]) -> list[IssuedToolCall]:
        return list(filter(None, map(self.opened, rows)))

    def _entry(self, digest: str, value: object) -> tuple[object, ...]:
        sealed = self.keys.seal(_encode(value), "run_evidence", digest)
        return self._tenant, digest, self._user, time.time(), sealed

    def _get(self, tx: Tx, digest: str, kind: type[_Value]) -> _Value | None:
        sql = "SELECT sealed FROM run_evidence WHERE tenant = ? AND digest = ? AND at > ?"
        row = tx.one(sql, self._tenant, digest, self.now - KEPT_SECONDS)
        return self._unseal(row[0], digest, kind) if row else None

    def _unseal(self, sealed: bytes, binding: str, kind: type[_Value]) -> _Value | None:
        """What another version wrote, or what was altered, is no evidence."""
        try:
            return msgspec.msgpack.decode(self.keys.unseal(sealed, "run_evidence", binding), type=kind)
        except (BrokenSeal, msgspec.DecodeError):
            return None


def issued_tools(tx: Tx, keys: TenantKeys) -> set[str]:
    """The names of those that models have called, for any of a tenant's keys and end users."""
    evidence = Evidence(keys, Caller(tenant=keys.tenant, key=None, run_id=""))
    sql = f"SELECT scope, {_COLUMNS} FROM issued_calls WHERE tenant = ? AND signature <> ''"
    return {issue.tool for row in tx.all(sql, keys.tenant) if (issue := evidence.opened(row[1:], row[0]))}


async def drop_old_evidence(db: Database, most: int = ROWS_PER_TENANT) -> None:
    """Delete what has expired, and the oldest of what a tenant has too much of."""
    for table in ("issued_calls", "run_evidence"):
        await _drop_old(db, table, most)


async def _drop_old(db: Database, table: str, most: int) -> None:
    def cutoffs(tx: Tx) -> list[tuple[str, float]]:
        expired, found = time.time() - KEPT_SECONDS, []
        last_too_many = f"SELECT at FROM {table} WHERE tenant = ? ORDER BY at DESC LIMIT 1 OFFSET ?"
        for tenant, count, oldest in tx.all(f"SELECT tenant, count(*), min(at) FROM {table} GROUP BY tenant"):
            cutoff = max(expired, tx.all(last_too_many, tenant, most)[0][0]) if count > most else expired
            found += [(tenant, cutoff)] if oldest <= cutoff else []
        return found

    for tenant, cutoff in await db.scan(cutoffs):
        await delete_rows(db, table, "tenant = ? AND at <= ?", tenant, cutoff)
