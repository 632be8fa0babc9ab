"""Bounds on what costs a caller nothing, so that one in a loop cannot fill the disk."""

import asyncio
import contextlib
import contextvars
import logging
import time
from collections import Counter
from collections.abc import Hashable
from typing import Any

from cachetools import LRUCache

from sluiceway.policy.audit import write_audit
from sluiceway.store.errors import StoreUnavailable
from sluiceway.store.records.audit import Audit
from sluiceway.store.records.base import now
from sluiceway.store.store import Store

log = logging.getLogger(__name__)

BURST = 1000
"""Denials in a row that are all audited, for one key and rule. Each second earns one more."""
SUMMARY_SECONDS = 60
REMEMBERED_NAMES = 10_000
SUMMARIES = {
    "denied": "denials_omitted",
    "would_deny": "would_deny_omitted",
    "would_hold": "would_hold_omitted",
}


class Buckets:
    """Token buckets. Their keys must come from policies, and never from callers."""

    def __init__(self, used: dict[Any, tuple[float, float]] | None = None, now: float | None = None) -> None:
        """Buckets that several processes share come with the database's counts, and its time."""
        self._used = {} if used is None else used
        self._now = now

    def take(self, key: Hashable, amount: float, most: float, seconds: float) -> float:
        """`most` come back in `seconds`. Returns 0 if `amount` was taken, and else how long to wait."""
        moment = self._now or time.monotonic()
        used, at = self._used.get(key, (0, moment))
        used = max(0, used - (moment - at) * most / seconds) + amount
        if used > most and amount > 0:
            return (used - most) * seconds / most if most else seconds
        self._used[key] = used, moment
        return 0


class DenialLog:
    """Audits denials. Those of a flood are counted instead, and the counts are audited."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._buckets = Buckets()
        self._names = LRUCache[tuple[str, str | None, str | None], bool](REMEMBERED_NAMES)
        self._omitted = Counter[tuple[str, str, str | None, str | None]]()
        self._summarizing: asyncio.Task[None] | None = None

    async def write(self, entry: Audit, *, can_be_retried: bool = False) -> None:
        kind, name = (
            (entry.tenant, entry.action, entry.key, entry.rule),
            (entry.tenant, entry.rule, entry.subject),
        )
        # Whoever rolls a policy out needs every name that it would deny, so repeats must not hide new ones.
        is_new = entry.action != "denied" and not self._names.get(name)
        if can_be_retried:  # a rate limit, which callers are expected to run into
            wait = self._buckets.take((entry.tenant, entry.rule), 1, 1, 1)
        elif entry.tenant or entry.key:
            wait = self._buckets.take((*kind, is_new), 1, BURST, BURST)
        else:  # anybody can cause these, so only a minute earns one more
            wait = self._buckets.take(kind, 1, BURST, 60 * BURST)
        if not wait:
            if is_new:
                self._names[name] = True
            await write_audit(self._store, entry)
            return
        self._omitted[kind] += 1
        if self._summarizing is None or self._summarizing.done():
            self._summarizing = asyncio.create_task(self._keep_summarizing(), context=contextvars.Context())

    async def close(self) -> None:
        if self._summarizing:
            self._summarizing.cancel()
            await asyncio.wait([self._summarizing])
        try:
            await self._summarize()
        except StoreUnavailable:
            log.error("%d denials could not be audited.", self._omitted.total())

    async def _keep_summarizing(self) -> None:
        while self._omitted:
            await asyncio.sleep(SUMMARY_SECONDS)
            with contextlib.suppress(StoreUnavailable):
                await self._summarize()

    async def _summarize(self) -> None:
        counts, self._omitted = self._omitted, Counter()
        entries = [
            Audit(
                tenant=tenant, action=SUMMARIES[action], subject=str(n), key=key, rule=rule, happened_at=now()
            )
            for (tenant, action, key, rule), n in counts.items()
        ]
        try:
            if entries:
                await write_audit(self._store, *entries)
        except StoreUnavailable:
            self._omitted += counts
            raise
