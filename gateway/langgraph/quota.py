"""The quota on a tenant's checkpoints."""

import asyncio
import math
import time
from collections import defaultdict
from dataclasses import dataclass, field

from sluiceway.policy.authority import Authority
from sluiceway.policy.identity import Caller
from sluiceway.policy.state import ROW_OVERHEAD
from sluiceway.store.database import Tx
from sluiceway.store.errors import Refusal
from sluiceway.store.store import Store

FULL_SECONDS = 5
"""How soon a tenant that is full is measured again, in case threads have gone."""


@dataclass(slots=True)
class _Use:
    measured: int = 0
    at: float = -math.inf
    added: int = 0
    measuring: asyncio.Lock = field(default_factory=asyncio.Lock)


class CheckpointQuota:
    """Measuring reads every row, so it is done only once a hundredth of the quota has been written."""

    def __init__(self, store: Store, authority: Authority) -> None:
        self._store = store
        self._authority = authority
        self._uses = defaultdict[str, _Use](_Use)

    async def admit(self, caller: Caller, size: int) -> None:
        use = self._uses[caller.tenant]
        quota = self._authority.policy(caller.tenant).state.max_checkpoint_bytes
        async with use.measuring:
            seems_full = use.measured + use.added + size > quota
            if use.added > quota // 100 or (seems_full and time.monotonic() > use.at + FULL_SECONDS):
                use.measured = await self._store.db.scan(lambda tx: _measure(tx, caller.tenant))
                use.added, use.at = 0, time.monotonic()
        if use.measured + use.added + size > quota:
            rule = "state.max_checkpoint_bytes"
            message = f"This would exceed the tenant's quota of {quota} bytes of checkpoints (rule {rule})."
            refusal = Refusal(413, "quota_exceeded", message, rule=rule)
            await self._authority.refuse(caller, refusal, observable=False)
        use.added += size + ROW_OVERHEAD


def _measure(tx: Tx, tenant: str) -> int:
    sql = "SELECT coalesce(sum(length({}) + ?), 0) FROM langgraph_{} WHERE tenant = ?"
    parts = ("trail", "threads"), ("body", "checkpoints"), ("body", "values"), ("body", "writes")
    return sum(int(tx.all(sql.format(*each), ROW_OVERHEAD, tenant)[0][0]) for each in parts)
