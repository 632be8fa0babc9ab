"""Which tenant made each id that lives at a provider or an agent.

Tenants share upstream credentials, so the upstream cannot keep their responses, files or tasks apart.
An id has a `space` (such as one agent's tasks), within which it is unique.
"""

import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

import msgspec

from sluiceway.policy.identity import Caller
from sluiceway.store.database import Tx, marks
from sluiceway.store.records.base import Json
from sluiceway.store.sealing import GATEWAY
from sluiceway.store.store import Store

IDS_PER_QUERY = 500


class Claims(NamedTuple):
    own: dict[str, Json]
    """The ids that are open to the caller, each with the detail that was noted when it was claimed."""
    foreign: set[str]
    """Those of another tenant or end user. Any id in neither has no known owner."""


class Ownership:
    def __init__(self, store: Store) -> None:
        self._store = store

    async def look_up(self, caller: Caller, space: str, ids: Sequence[str]) -> Claims:
        keys = await self._store.keyring.of(caller.tenant)
        by_digest = await self._by_digest(space, ids)
        digests = list(by_digest)

        def find(tx: Tx) -> Claims:
            own, owned = {}, set()
            for start in range(0, len(digests), IDS_PER_QUERY):
                some = digests[start : start + IDS_PER_QUERY]
                sql = f"SELECT digest, tenant, user_id, detail FROM owners WHERE digest IN ({marks(some)})"
                for digest, tenant, user_id, detail in tx.all(sql, *some):
                    owned.add(by_digest[digest])
                    if tenant == caller.tenant and caller.may_see(user_id):
                        own[by_digest[digest]] = msgspec.json.decode(keys.unseal(detail, "owners", digest))
            return Claims(own, owned - own.keys())

        return await self._store.db.read(find)

    async def claim(self, caller: Caller, space: str, ids: Sequence[str], detail: Json = None) -> None:
        await self._store.db.write(await self.claiming(caller, space, ids, detail))

    async def claiming(
        self, caller: Caller, space: str, ids: Sequence[str], detail: Json = None
    ) -> Callable[[Tx], None]:
        """The write that notes ids as issued to the caller. Claiming again replaces the detail."""
        keys = await self._store.keyring.of(caller.tenant)
        plain, at = msgspec.json.encode(detail), time.time()
        rows = [
            (digest, caller.tenant, caller.user_id or "", at, keys.seal(plain, "owners", digest))
            for digest in sorted(await self._by_digest(space, ids))
        ]
        sql = (
            "INSERT INTO owners VALUES (?, ?, ?, ?, ?)"
            " ON CONFLICT (digest, tenant) DO UPDATE SET at = excluded.at, detail = excluded.detail"
        )
        return lambda tx: tx.many(sql, rows)

    async def _by_digest(self, space: str, ids: Sequence[str]) -> dict[str, str]:
        # Under the gateway's key, so that one tenant's claim is found when another presents the id.
        keys = await self._store.keyring.of(GATEWAY)
        return {keys.digest("owned id", msgspec.json.encode((space, each))): each for each in ids}
