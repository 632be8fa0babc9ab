"""The rate limit on failed sign-ins, over all workers and replicas.

Behind a proxy everybody has the guesser's address, so a credential that cannot be guessed always passes.
"""

import asyncio
import time

from sluiceway.gateway.http.wire import Scope
from sluiceway.policy.identity import key_digest
from sluiceway.store.database import Tx
from sluiceway.store.errors import Refusal
from sluiceway.store.sealing import GATEWAY
from sluiceway.store.store import Store

MOST_FAILURES = 20
WINDOW_SECONDS = 60
LONG_TOKEN = 32
"""The characters from which a token is taken to be beyond guessing."""


class Failures:
    """Counts by the peer's address. A forwarding header is the sender's to invent."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._one_at_a_time = asyncio.Lock()  # so that a flood takes one connection to the database

    async def screen(self, scope: Scope, given: str, *tokens: str | None) -> None:
        """Past the limit, a short token is refused even if it is right. Otherwise a guesser could go on."""
        short = [key_digest(token) for token in tokens if token and len(token) < LONG_TOKEN]
        if short and 0 < len(given) < LONG_TOKEN:
            await self.count(scope, has_failed=key_digest(given) not in short)

    async def count(self, scope: Scope, *, has_failed: bool = True) -> None:
        """Count a failure, or refuse the attempt if it is past the limit."""
        host = str(scope["client"][0]) if scope.get("client") else ""
        address = (await self._store.keyring.of(GATEWAY)).digest("failed sign-in", host.encode())

        def count(tx: Tx) -> None:
            tx.lock("failed_sign_ins")
            tx.run("DELETE FROM failed_sign_ins WHERE at <= ?", (now := time.time()) - WINDOW_SECONDS)
            sql = "SELECT count(*), min(at) FROM failed_sign_ins WHERE address = ?"
            [(failures, first)] = tx.all(sql, address)
            if failures >= MOST_FAILURES:
                message = "Too many sign-ins from this address have failed. Wait a minute."
                raise Refusal(429, "too_many_sign_ins", message, retry_after=first + WINDOW_SECONDS - now)
            if has_failed:
                tx.run("INSERT INTO failed_sign_ins VALUES (?, ?)", address, now)

        async with self._one_at_a_time:
            await self._store.db.write(count)
