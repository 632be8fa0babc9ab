"""LangGraph's store, on top of state, whose grants, quota, lifetimes and erasure it thereby has.

The item `k` of the namespace `("memories", "u1")` is the state key `u1/k` of the namespace `memories`.
"""

import asyncio
import time
from collections.abc import AsyncIterator
from typing import Annotated
from urllib.parse import unquote

import msgspec

from sluiceway.gateway.langgraph.filters import fits, passes
from sluiceway.gateway.langgraph.messages import (
    Found,
    GetItem,
    Item,
    ListNamespaces,
    Operation,
    PutItem,
    SearchItems,
)
from sluiceway.gateway.langgraph.threads import namespace_user
from sluiceway.policy.authority import Authority
from sluiceway.policy.identity import Caller
from sluiceway.policy.state import State
from sluiceway.store.errors import Refusal, bad_request
from sluiceway.store.records.base import Json
from sluiceway.store.store import Store

Address = tuple[tuple[str, ...], str]


class _Stored(msgspec.Struct):
    value: dict[str, Json]
    created_at: float
    updated_at: float
    seconds: Annotated[float, msgspec.Meta(gt=0, le=1e12)] | None = None
    """Its lifetime, which a read can begin again."""


class Items:
    def __init__(self, store: Store, authority: Authority, state: State, caller: Caller) -> None:
        self._store = store
        self._authority = authority
        self._state = state
        self._caller = caller

    async def apply(self, operation: Operation) -> Found:
        match operation:
            case GetItem():
                read = await self._get(operation.namespace, operation.key)
                return Found(
                    [await self._item(operation, operation.namespace, operation.key, *read)] if read else []
                )
            case PutItem():
                await self._put(operation)
                return Found()
            case SearchItems():
                return Found(await self._search(operation))
            case ListNamespaces():
                return Found(namespaces=await self._namespaces(operation))

    async def _get(self, namespace: tuple[str, ...], key: str) -> tuple[_Stored, int] | None:
        """With its version."""
        try:
            entry = await self._state.get(self._caller, *_state_address(namespace, key))
            return msgspec.json.decode(entry.value, type=_Stored), entry.version
        except msgspec.ValidationError:  # put there through /v1/state, in some other shape
            return None
        except Refusal as refusal:
            if refusal.status != 404:
                raise
            return None

    async def _put(self, put: PutItem) -> None:
        caller, (root, key) = self._caller, _state_address(put.namespace, put.key)
        if put.value is None:
            try:
                return await self._state.delete(caller, root, key)
            except Refusal as refusal:
                if refusal.status != 404:
                    raise
                return None
        try:
            value = msgspec.json.decode(put.value, type=dict[str, Json])
        except (msgspec.DecodeError, RecursionError):
            raise bad_request("An item's value must be a JSON object.") from None
        before = (
            await self._get(put.namespace, put.key) if self._authority.allows(caller, "read", root) else None
        )
        at = time.time()
        stored = msgspec.json.encode(_Stored(value, before[0].created_at if before else at, at, put.seconds))
        version = await self._state.put(caller, root, key, stored, ttl=put.seconds)
        user_id = namespace_user(self._authority, caller, root) or ""
        keys = await self._store.keyring.of(caller.tenant, user_id)
        row = caller.tenant, user_id, keys.digest("langgraph root", root)
        sql = (
            "INSERT INTO langgraph_roots VALUES (?, ?, ?, ?, ?)"
            " ON CONFLICT (tenant, user_id, digest) DO UPDATE SET version = excluded.version"
        )
        sealed = keys.seal(root.encode(), "langgraph_roots", *row)
        await self._store.db.write(lambda tx: tx.run(sql, *row, version, sealed))
        return None

    async def _search(self, search: SearchItems) -> list[Item]:
        found: list[Item] = []
        to_skip = search.offset
        async for namespace, key in self._addresses(search.prefix[:1]):
            if len(found) == search.limit:
                break
            if namespace[: len(search.prefix)] == search.prefix:
                await asyncio.sleep(0)  # SQLite is read on the event loop, and a filter may read many
                read = await self._get(namespace, key)
                if read and passes(read[0].value, search.filter) and (to_skip := to_skip - 1) < 0:
                    found.append(await self._item(search, namespace, key, *read))
        return found

    async def _item(
        self,
        asked: GetItem | SearchItems,
        namespace: tuple[str, ...],
        key: str,
        stored: _Stored,
        version: int,
    ) -> Item:
        if asked.refreshes and stored.seconds:
            await self._state.prolong(self._caller, *_state_address(namespace, key), version, stored.seconds)
        value = msgspec.json.encode(stored.value).decode()
        return Item(
            namespace=namespace,
            key=key,
            value=value,
            created_at=stored.created_at,
            updated_at=stored.updated_at,
        )

    async def _namespaces(self, listing: ListNamespaces) -> list[tuple[str, ...]]:
        roots = (path[:1] for end, path in listing.conditions if end == "prefix" and path[:1] != ("*",))
        namespaces = {
            namespace[: listing.depth]
            async for namespace, _ in self._addresses(next(roots, ()))
            if all(fits(namespace, *condition) for condition in listing.conditions)
        }
        return sorted(namespaces)[listing.offset : listing.offset + listing.limit]

    async def _addresses(self, root: tuple[str, ...]) -> AsyncIterator[Address]:
        """In order, under one root, or else under all that the caller may read."""
        known = {} if root else await self._readable_roots()
        for name in root or sorted(known):
            addresses = await self._addresses_under(name)
            if name in known and not addresses:
                await self._forget_root(known[name])
            for address in addresses:
                yield address

    async def _addresses_under(self, root: str) -> list[Address]:
        addresses: list[Address] = []
        after: str | None = ""
        while after is not None:
            keys, after = await self._state.keys(self._caller, root, after=after)
            for *labels, key in (map(unquote, each.split("/")) for each in keys):
                addresses.append(((root, *labels), key))
            await asyncio.sleep(0)
        return sorted(addresses)

    async def _readable_roots(self) -> dict[str, tuple[str, str, str, int]]:
        caller, keys = self._caller, await self._store.keyring.of(self._caller.tenant, self._caller.user_id)
        sql = "SELECT * FROM langgraph_roots WHERE tenant = ? AND user_id IN ('', ?)"
        rows = await self._store.db.scan(lambda tx: tx.all(sql, caller.tenant, caller.user_id or ""))
        named = ((keys.unseal(row[4], "langgraph_roots", *row[:3]).decode(), row[:4]) for row in rows)
        return {
            name: row
            for name, row in named
            if self._authority.allows(caller, "read", name)
            and namespace_user(self._authority, caller, name) == row[1]
        }

    async def _forget_root(self, row: tuple[str, str, str, int]) -> None:
        sql = "DELETE FROM langgraph_roots WHERE tenant = ? AND user_id = ? AND digest = ? AND version = ?"
        await self._store.db.write(lambda tx: tx.run(sql, *row))


def _state_address(namespace: tuple[str, ...], key: str) -> tuple[str, str]:
    if not namespace:
        raise bad_request("A namespace needs at least one label.")
    parts = (each.replace("%", "%25").replace("/", "%2F") for each in (*namespace[1:], key))
    return namespace[0], "/".join(parts)
