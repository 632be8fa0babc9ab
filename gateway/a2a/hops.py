"""One step of a run into an agent: whether it may be taken, and the token that the agent gets."""

import time
from collections.abc import Mapping

import msgspec

from sluiceway.policy.authority import Authority
from sluiceway.policy.identity import Caller
from sluiceway.store.database import Tx
from sluiceway.store.errors import Refusal
from sluiceway.store.records.calls import Call
from sluiceway.store.store import Store

DEEPEST = 16
"""Holds where no depth is set, and where the policy only observes."""
GRACE_SECONDS = 60


async def check_hop(authority: Authority, caller: Caller, name: str) -> None:
    path, depth = " → ".join((*caller.hops, name)), len(caller.hops) + 1
    limit = authority.policy(caller.tenant).limits.run_depth
    if depth > DEEPEST:
        refusal = Refusal(
            403, "depth_exceeded", f"No run may go deeper than {DEEPEST}: {path}.", rule="depth"
        )
        await authority.refuse(caller, refusal, path, observable=False)
    if name in caller.hops:
        refusal = Refusal(403, "agent_cycle", f"This call would close a cycle: {path}.", rule="cycle")
        await authority.refuse(caller, refusal, path)
    if limit is not None and depth > limit:
        message = f"This run may go {limit} deep (rule limits.run_depth), and this call is deeper: {path}."
        await authority.refuse(caller, Refusal(403, "depth_exceeded", message, rule="limits.run_depth"), path)


def route_to(caller: Caller, name: str) -> str:
    """The path of agents so far, as in `front/billing`. A route that somebody tagged stays."""
    if caller.route is None:
        return name
    is_path = caller.hops and f"/{caller.route}".endswith(f"/{caller.hops[-1]}")
    return f"{caller.route}/{name}" if is_path else caller.route


def holder(caller: Caller, name: str, call: Call) -> Caller:
    """Whom the token of this call stands for."""
    return msgspec.structs.replace(
        caller.as_agent(name),
        hops=(*caller.hops, name),
        parent_id=call.call_id,
        span_id=call.span_id or caller.span_id,
    )


class EndedTokens:
    """A token is dated for the longest task. This cuts it short once its task is seen to have ended."""

    def __init__(self, store: Store) -> None:
        self._store = store

    async def end(self, expiries: Mapping[str, float]) -> None:
        """Takes the calls that the tokens came with."""
        moment = time.time()
        rows = [(call_id, moment, expires) for call_id, expires in sorted(expiries.items())]

        def end(tx: Tx) -> None:
            tx.many("INSERT INTO ended_tokens VALUES (?, ?, ?) ON CONFLICT DO NOTHING", rows)
            tx.run("DELETE FROM ended_tokens WHERE expires_at < ?", moment)

        await self._store.db.write(end)

    async def has_ended(self, caller: Caller) -> bool:
        sql = "SELECT 1 FROM ended_tokens WHERE call_id = ? AND ended_at < ?"
        before = time.time() - GRACE_SECONDS
        return bool(await self._store.db.read(lambda tx: tx.one(sql, caller.parent_id, before)))
