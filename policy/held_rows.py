"""The table of held calls.

A call is `pending`, and then `approved`, `rejected`, `expired` or `withdrawn`. An approved one is `used`
when it goes to its tool. One in a model's reply is `released` to the app first, and may then be used.
"""

import time
from collections.abc import Sequence
from typing import Literal

import msgspec

from sluiceway.conversation.values import Object
from sluiceway.policy.identity import Caller
from sluiceway.policy.tool_calls import Reason, ToolCall
from sluiceway.store.database import Tx, marks
from sluiceway.store.sealing import TenantKeys

Status = Literal["pending", "approved", "rejected", "expired", "withdrawn", "released", "used"]


class Details(msgspec.Struct, frozen=True):
    caller: Caller
    tool: str
    arguments: Object
    reasons: list[Reason]
    note: str = ""
    """Why it was rejected."""
    later_runs: tuple[str, ...] = ()
    """Those that wait for it too, as when an application has begun again."""


class HeldCall(msgspec.Struct, frozen=True):
    tenant: str
    id: str
    user_id: str
    user_in_body: int
    run_id: str
    action: str
    asked: str
    status: Status
    at: float
    expires_at: float
    notify_at: float | None
    sealed: bytes

    @property
    def current(self) -> Status:
        is_open = self.status in ("pending", "approved", "released", "rejected")
        return "expired" if is_open and self.expires_at <= time.time() else self.status


class HeldReply(msgspec.Struct, frozen=True):
    """A model's reply, as its caller would have got it."""

    status: int
    headers: dict[str, str]
    data: bytes
    tools: list[str]
    """Those that it is held for, which the policy must still allow when it is released."""
    ids: list[str] = []


_COLUMNS = HeldCall.__struct_fields__


def select(tx: Tx, where: str, *parameters: object) -> list[HeldCall]:
    sql = f"SELECT {', '.join(_COLUMNS)} FROM held_calls WHERE {where}"
    return [HeldCall(*row) for row in tx.all(sql, *parameters)]


def seal(keys: TenantKeys, approval: str, details: Details) -> bytes:
    return keys.seal(msgspec.json.encode(details), "held_calls", approval)


def unseal(keys: TenantKeys, row: HeldCall) -> Details:
    return msgspec.json.decode(keys.unseal(row.sealed, "held_calls", row.id), type=Details)


def by_ids(tx: Tx, tenant: str, ids: Sequence[str]) -> list[HeldCall]:
    return select(tx, f"tenant = ? AND id IN ({marks(ids)})", tenant, *ids)


def verdict_on(tx: Tx, tenant: str, ids: Sequence[str], usable: Sequence[Status]) -> tuple[Status, list[str]]:
    """What stands in the way of these calls together, and which of them it is. Else `approved`."""
    found = {row.id: row.current for row in by_ids(tx, tenant, ids)}
    worst_first: tuple[Status, ...] = ("rejected", "expired", "withdrawn", "used", "released", "pending")
    for status in worst_first:
        if status not in usable and (which := [each for each in ids if found.get(each, "expired") == status]):
            return status, which
    return "approved", list(ids)


def matching(tx: Tx, keys: TenantKeys, caller: Caller, call: ToolCall, asked: str) -> list[HeldCall]:
    """The approvals that cover a call, those that would let it go first. `asked` is empty at the tool."""
    order = ["approved", "pending", "rejected"] if asked else ["released", "approved", "pending", "rejected"]
    actions = action_digests(keys, caller, call)
    where = f"tenant = ? AND action IN ({marks(actions)}) AND status IN ({marks(order)}) AND expires_at > ?"
    found = [
        row
        for row in select(tx, where, caller.tenant, *actions, *order, time.time())
        if not asked or row.asked in ("", asked)
        # A tool's protocol has no field for the end user that the model's request named.
        if row.user_id == (caller.user_id or "")
        or (row.status == "released" and row.user_in_body and caller.speaks_for_all)
    ]
    return sorted(found, key=lambda row: (order.index(row.status), row.at))


def action_digests(keys: TenantKeys, caller: Caller, call: ToolCall) -> list[str]:
    return [keys.digest("action", msgspec.json.encode(caller.key) + each) for each in call.canonical()]


def request_digest(keys: TenantKeys, caller: Caller, request: bytes) -> str:
    return keys.digest(
        "held request", msgspec.json.encode((caller.key, caller.agents, caller.user_id)) + request
    )
