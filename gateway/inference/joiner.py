"""Placing an untagged call in its run."""

from sluiceway.gateway.protocols.base import Exchange
from sluiceway.policy.authority import Authority
from sluiceway.policy.identity import Caller
from sluiceway.redaction.redactor import Redactor
from sluiceway.store.records.base import Json
from sluiceway.store.records.calls import Call
from sluiceway.store.store import Store


class Placing:
    async def answered(self, call: Call, reply: list[Json], response_id: str | None) -> None:
        """Called once, before the call is settled and before the caller sees the reply's end."""


class Joiner:
    def __init__(self, store: Store, authority: Authority, redactor: Redactor) -> None:
        pass

    async def place(self, caller: Caller, exchange: Exchange) -> tuple[Caller, Placing | None]:
        return caller, None

    def forget(self) -> None:
        """Drop what is held in memory, after an erasure."""
