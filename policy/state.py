"""State namespaces: sealed JSON values with versions, lifetimes and a quota, under per-agent grants."""

import time
from typing import Literal, NamedTuple

from sluiceway.policy.authority import Authority
from sluiceway.policy.decisions import matches
from sluiceway.policy.flow import Flow, Subject, carry_mark, clear_mark, is_in_a_run, subjects_of
from sluiceway.policy.identity import Caller
from sluiceway.policy.model import LONGEST_NAME
from sluiceway.policy.tool_calls import has_flow_rules
from sluiceway.store.database import Tx
from sluiceway.store.errors import Refusal, bad_request, not_found
from sluiceway.store.sealing import TenantKeys
from sluiceway.store.store import Store

LARGEST_VALUE = 2**20
LARGEST_PAGE = 1000
ROW_OVERHEAD = 200
ABSENT = 0
"""The version of a key that does not exist."""

_SHELF = "tenant = ? AND namespace = ? AND user_id = ?"
_ALIVE = "(expires_at IS NULL OR expires_at > ?)"


class Entry(NamedTuple):
    value: bytes
    """JSON, exactly as it was put."""
    version: int


class Page(NamedTuple):
    keys: list[str]
    next: str | None
    """Pass it as `after` for the next page."""


class _Shelf(NamedTuple):
    """One namespace of one tenant, or of one of its end users."""

    keys: TenantKeys
    address: tuple[str, str, str]

    def digest(self, key: str) -> str:
        _check_name("key", key)
        return self.keys.digest("state key", key)

    def subject(self, digest: str) -> Subject:
        return Subject(("state", *self.address[1:], digest), is_shared=not self.address[2])


class State:
    def __init__(self, store: Store, authority: Authority) -> None:
        self._store = store
        self._authority = authority

    async def get(self, caller: Caller, namespace: str, key: str) -> Entry:
        shelf = await self._shelf(caller, "read", namespace)
        digest = shelf.digest(key)
        sql = f"SELECT value, version FROM state WHERE {_SHELF} AND digest = ? AND {_ALIVE}"
        row = await self._store.db.read(lambda tx: tx.one(sql, *shelf.address, digest, time.time()))
        if row is None:
            raise not_found("key")
        if reader := self._marks_of(caller):
            await Flow(self._store, self._authority).pass_on(caller, [shelf.subject(digest)], reader)
        return Entry(shelf.keys.unseal(row[0], "state", *shelf.address, digest), row[1])

    async def put(
        self,
        caller: Caller,
        namespace: str,
        key: str,
        value: bytes,
        *,
        ttl: float | None = None,
        if_version: int | None = None,
    ) -> int:
        """Store a JSON value, and return its version."""
        shelf = await self._shelf(caller, "write", namespace)
        digest = shelf.digest(key)
        if len(value) > LARGEST_VALUE:
            raise Refusal(413, "too_large", f"A state value can be at most {LARGEST_VALUE} bytes.")
        quota = self._authority.policy(caller.tenant).state.max_bytes
        size = len(value) + len(key.encode()) + ROW_OVERHEAD
        sealed_key = shelf.keys.seal(key.encode(), "state key", *shelf.address, digest)
        sealed = shelf.keys.seal(value, "state", *shelf.address, digest)
        writer = self._marks_of(caller)

        def write(tx: Tx) -> int:
            freed, _ = _remove(tx, shelf, digest, if_version)
            total, version = _count(tx, caller.tenant, size - freed)
            if total > quota and size > freed:
                message = f"This would exceed the tenant's state quota of {quota} bytes."
                raise Refusal(413, "quota_exceeded", message, rule="state.max_bytes")
            expires_at = None if ttl is None else time.time() + ttl
            row = (*shelf.address, digest, sealed_key, version, size, expires_at, sealed)
            tx.run("INSERT INTO state VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)", *row)
            # An unmarked writer leaves a mark as it is, since it may have read the value in no known run.
            carry_mark(tx, shelf.keys, caller, writer, [shelf.subject(digest)])
            return version

        return await self._store.db.write(write)

    async def prolong(self, caller: Caller, namespace: str, key: str, version: int, ttl: float) -> None:
        """Begin a value's lifetime again, unless it has been replaced since it was read."""
        shelf = await self._shelf(caller, "read", namespace)
        sql = f"UPDATE state SET expires_at = ? WHERE {_SHELF} AND digest = ? AND version = ?"
        row = time.time() + ttl, *shelf.address, shelf.digest(key), version
        await self._store.db.write(lambda tx: tx.run(sql, *row))

    async def delete(
        self, caller: Caller, namespace: str, key: str, *, if_version: int | None = None
    ) -> None:
        shelf = await self._shelf(caller, "write", namespace)
        digest, has_marks = shelf.digest(key), bool(self._marks_of(caller))

        def write(tx: Tx) -> None:
            freed, version = _remove(tx, shelf, digest, if_version)
            if version == ABSENT:
                raise not_found("key")
            _count(tx, caller.tenant, -freed)
            if has_marks:
                clear_mark(tx, shelf.keys, shelf.subject(digest))

        await self._store.db.write(write)

    async def keys(
        self, caller: Caller, namespace: str, *, after: str = "", limit: int = LARGEST_PAGE
    ) -> Page:
        """Names are sealed, so pages follow their digests, and only each page is in name order."""
        shelf = await self._shelf(caller, "read", namespace)
        if not 0 < limit <= LARGEST_PAGE:
            raise bad_request(f"`limit` must be 1 to {LARGEST_PAGE}.")
        if after and not after.isalnum():
            raise bad_request("`after` must be the `next` of an earlier page.")
        where = f"{_SHELF} AND digest > ? AND {_ALIVE}"
        sql = f"SELECT digest, name FROM state WHERE {where} ORDER BY digest LIMIT ?"
        rows = await self._store.db.read(
            lambda tx: tx.all(sql, *shelf.address, after, time.time(), limit + 1)
        )
        names = (
            shelf.keys.unseal(name, "state key", *shelf.address, digest) for digest, name in rows[:limit]
        )
        return Page(
            sorted(name.decode() for name in names), rows[limit - 1][0] if len(rows) > limit else None
        )

    async def drop_expired(self) -> None:
        moment = time.time()

        def drop(tx: Tx) -> None:
            for (tenant,) in tenants:
                tx.lock(f"state {tenant}")
                sql = "DELETE FROM state WHERE expires_at <= ? AND tenant = ? RETURNING size"
                _count(tx, tenant, -sum(size for (size,) in tx.all(sql, moment, tenant)))

        sql = "SELECT DISTINCT tenant FROM state WHERE expires_at <= ?"
        if tenants := sorted(await self._store.db.read(lambda tx: tx.all(sql, moment))):
            await self._store.db.write(drop)

    def _marks_of(self, caller: Caller) -> list[Subject]:
        applies = has_flow_rules(self._authority.policy(caller.tenant))
        return subjects_of(caller, is_in_a_run(caller)) if applies else []

    async def _shelf(self, caller: Caller, access: Literal["read", "write"], namespace: str) -> _Shelf:
        _check_name("namespace", namespace)
        await self._authority.require(caller, access, namespace)
        user_id = ""
        if matches(self._authority.policy(caller.tenant).state.per_user, namespace):
            if caller.user_id is None:
                message = "This namespace is kept per end user. Name one in x-sluiceway-user."
                refusal = Refusal(403, "permission_denied", message, rule="state.per_user")
                await self._authority.refuse(caller, refusal, observable=False)
            user_id = caller.user_id or ""
        keys = await self._store.keyring.of(caller.tenant, user_id)
        return _Shelf(keys, (caller.tenant, keys.digest("state namespace", namespace), user_id))


def recount(tx: Tx, tenant: str) -> None:
    """Set a tenant's quota use right after its rows were deleted from outside this module."""
    tx.lock(f"state {tenant}")
    total = "SELECT coalesce(sum(size), 0) FROM state WHERE tenant = ?"
    tx.run(f"UPDATE state_totals SET size = ({total}) WHERE tenant = ?", tenant, tenant)


def _remove(tx: Tx, shelf: _Shelf, digest: str, if_version: int | None) -> tuple[int, int]:
    """Delete a key if it is at the expected version. Returns the bytes freed and the version it had."""
    tx.lock(f"state {shelf.keys.tenant}")
    sql = f"DELETE FROM state WHERE {_SHELF} AND digest = ? RETURNING size, version, expires_at"
    size, version, expires_at = tx.one(sql, *shelf.address, digest) or (0, ABSENT, None)
    current = version if expires_at is None or expires_at > time.time() else ABSENT
    if if_version not in (None, current):
        found = f"is at version {current}" if current else "does not exist"
        raise Refusal(412, "version_conflict", f"The key {found}. Read it again.")
    return size, current


def _count(tx: Tx, tenant: str, growth: int) -> tuple[int, int]:
    sql = (
        "INSERT INTO state_totals VALUES (?, ?, 1) ON CONFLICT (tenant) DO UPDATE"
        " SET size = state_totals.size + excluded.size, version = state_totals.version + 1"
        " RETURNING size, version"
    )
    total, version = tx.all(sql, tenant, growth)[0]
    return total, version


def _check_name(what: str, name: str) -> None:
    if not 0 < len(name) <= LONGEST_NAME:
        raise bad_request(f"A state {what} must be 1 to {LONGEST_NAME} characters.")
