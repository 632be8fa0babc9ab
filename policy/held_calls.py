"""Tool calls that wait for a person. An approval is spent before its call goes on, so it serves once."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Sequence
from typing import NamedTuple

import msgspec

from sluiceway.policy import held_rows
from sluiceway.policy.audit import chain
from sluiceway.policy.authority import Authority
from sluiceway.policy.held_rows import Details, HeldCall, HeldReply, Status, select
from sluiceway.policy.identity import Caller
from sluiceway.policy.tool_calls import Reason, ToolCall, holding_rule, what_is_held
from sluiceway.store.database import Tx, marks
from sluiceway.store.deleting import delete_rows
from sluiceway.store.errors import Refusal, not_found
from sluiceway.store.records.audit import HeldCallSettled
from sluiceway.store.records.base import new_id
from sluiceway.store.sealing import GATEWAY, KeysByUser, TenantKeys
from sluiceway.store.store import Store

MOST_PENDING = 1000
"""For each tenant."""
FOLLOW_UP_SECONDS = 600
"""How long a released call may take to reach its tool, and a rejection answers its repeats."""
KEPT_SECONDS = 86_400
"""After it expires, so that a late approver is told why."""
POLL_SECONDS = 0.2
EXPIRED_AT_ONCE = 200


class Wanted(NamedTuple):
    call: ToolCall
    reasons: list[Reason]


class NotApproved(Refusal):
    """It says nothing of the call, no part of which may reach the app."""

    def __init__(self, status: Status, ids: Sequence[str], note: str = "") -> None:
        number, code, message = _REFUSALS.get(status, _REFUSALS["expired"])
        message = message.format(", ".join(ids)) + (f" They said: {note}" if note else "")
        super().__init__(number, code, message, rule="tools")
        self.fields = {"approvals": list(ids)}


_REFUSALS = {
    "pending": (
        403,
        "approval_required",
        "A tool call is waiting for a person's approval ({}). Send the same request once it is approved.",
    ),
    "rejected": (403, "approval_rejected", "A person rejected this tool call ({})."),
    "expired": (403, "approval_expired", "This tool call's approval ({}) is no longer open."),
    **dict.fromkeys(
        ("released", "used"), (409, "approval_used", "Another request has used the approval {}.")
    ),
}
MOST_LATER_RUNS = 20
_ONE = "tenant = ? AND id = ?"
_REPLY = "tenant = ? AND request = ?"


class HeldCalls:
    def __init__(self, store: Store, authority: Authority) -> None:
        self._store = store
        self._db = store.db
        self._authority = authority
        self.is_stopping: Callable[[], bool] = lambda: False
        """A gateway that is shutting down lets nobody wait."""

    async def hold(self, caller: Caller, wanted: Wanted) -> str:
        """The approval for a call that is on its way to its tool."""
        keys, audit_keys = await self._keys(caller.tenant)
        label = await self._authority.label(caller.tenant, wanted.call.tool)
        began = time.time()
        ids = await self._db.write(lambda tx: self._ask(tx, keys, audit_keys, caller, [(wanted, label)], ""))
        await self._snapshot(caller, ids, began)
        return ids[0]

    async def hold_reply(
        self, caller: Caller, request: bytes, asked: bytes, reply: HeldReply, wanted: Sequence[Wanted]
    ) -> HeldReply:
        """Keep a reply for the same `request`. Another one with the same `asked` shares its approvals."""
        keys, audit_keys = await self._keys(caller.tenant)
        labelled = [(each, await self._authority.label(caller.tenant, each.call.tool)) for each in wanted]
        digest, seconds = (
            held_rows.request_digest(keys, caller, request),
            self._authority.policy(caller.tenant).approval_timeout,
        )

        def hold(tx: Tx) -> HeldReply:
            ids = self._ask(tx, keys, audit_keys, caller, labelled, keys.digest("asked", asked))
            held, moment = msgspec.structs.replace(reply, ids=ids), time.time()
            sealed = keys.for_user(tx, caller.user_id).seal(
                msgspec.msgpack.encode(held), "held_replies", digest
            )
            tx.run(f"DELETE FROM held_replies WHERE {_REPLY}", caller.tenant, digest)
            row = caller.tenant, digest, caller.user_id or "", moment, moment + seconds, sealed
            tx.run("INSERT INTO held_replies VALUES (?, ?, ?, ?, ?, ?)", *row)
            return held

        began = time.time()
        held = await self._db.write(hold)
        await self._snapshot(caller, held.ids, began)
        return held

    async def reply_to(self, caller: Caller, request: bytes) -> HeldReply | None:
        """The reply that is held for this request, unless its approvals are past."""
        keys = await self._store.keyring.of(caller.tenant)
        digest = held_rows.request_digest(keys, caller, request)

        def read(tx: Tx) -> HeldReply | None:
            if not (row := tx.one(f"SELECT sealed FROM held_replies WHERE {_REPLY}", caller.tenant, digest)):
                return None
            opened = keys.for_user(tx, caller.user_id).unseal(row[0], "held_replies", digest)
            reply = msgspec.msgpack.decode(opened, type=HeldReply)
            status, _ = held_rows.verdict_on(tx, caller.tenant, reply.ids, ("approved",))
            return reply if status in ("pending", "approved", "rejected") else None

        return await self._db.read(read)

    async def release(
        self, caller: Caller, request: bytes, reply: HeldReply, pulse: Callable[[], Awaitable[None]]
    ) -> None:
        """Wait for a reply's approvals and spend them, or raise. `pulse` is called while it waits."""
        digest = held_rows.request_digest(await self._store.keyring.of(caller.tenant), caller, request)

        def drop(tx: Tx) -> None:
            tx.run(f"DELETE FROM held_replies WHERE {_REPLY}", caller.tenant, digest)

        try:
            await self._wait(caller, reply.ids, ("approved",), pulse)
            await self._spend(caller, reply.ids, ("approved",), "released", drop)
        except NotApproved as refusal:
            # An app that began again may meet an earlier run's verdict. Nothing else shows that it stopped.
            is_new = reply.headers.get("x-sluiceway-run") == caller.run_id
            found = await self.find(caller, *reply.ids) if is_new else ()
            if is_new and all(caller.run_id not in (row.run_id, *held.later_runs) for row, held in found):
                await self._authority.refuse(caller, refusal, observable=False)
            raise

    async def use(
        self, caller: Caller, approval: str, pulse: Callable[[], Awaitable[None]] | None = None
    ) -> None:
        """Wait for a call's approval and spend it, or raise."""
        await self._wait(caller, [approval], ("approved", "released"), pulse)
        await self._spend(caller, [approval], ("approved", "released"), "used", None)

    async def use_released(self, caller: Caller, call: ToolCall) -> bool:
        """Spend the approval that this call was given in a reply of the same run, if there is one."""
        keys = await self._store.keyring.of(caller.tenant)
        found = await self._db.read(lambda tx: held_rows.matching(tx, keys, caller, call, ""))
        if released := [
            each.id for each in found if each.current == "released" and each.run_id == caller.run_id
        ]:
            await self.use(caller, released[0])
        return bool(released)

    async def give_back(self, caller: Caller, approval: str) -> None:
        """For a call that has certainly not been carried out."""
        sql = f"UPDATE held_calls SET status = 'released', expires_at = ? WHERE {_ONE} AND status = 'used'"
        await self._db.write(lambda tx: tx.run(sql, time.time() + FOLLOW_UP_SECONDS, caller.tenant, approval))

    async def decide(self, caller: Caller, approval: str, approve: bool, note: str) -> HeldCall:
        """`caller` must be an approver. The first decision stands, and repeating it is harmless."""
        keys, audit_keys = await self._keys(caller.tenant)
        verdict: Status = "approved" if approve else "rejected"

        def decide(tx: Tx) -> HeldCall:
            tx.lock(f"held calls {caller.tenant}")
            row = next(iter(select(tx, _ONE, caller.tenant, approval)), None)
            if row is None or not caller.may_see(row.user_id):
                raise not_found("approval")
            if row.current == "pending":
                self._move(tx, keys, audit_keys, caller, row, verdict, row.expires_at)
                if note:
                    own = keys.for_user(tx, row.user_id)
                    sealed = held_rows.seal(
                        own, row.id, msgspec.structs.replace(held_rows.unseal(own, row), note=note)
                    )
                    tx.run(f"UPDATE held_calls SET sealed = ? WHERE {_ONE}", sealed, row.tenant, row.id)
                return msgspec.structs.replace(row, status=verdict)
            if row.current == verdict or (approve and row.status in ("released", "used")):
                return row
            code = "approval_expired" if row.current == "expired" else "already_decided"
            raise Refusal(409, code, f"This approval is no longer open. It is {row.current}.")

        return await self._db.write(decide)

    async def pending(
        self, tenant: str | None, limit: int, seen_by: Caller | None = None
    ) -> list[tuple[HeldCall, Details]]:
        """Oldest first. None stands for every tenant."""
        where, whose = "status = 'pending' AND expires_at > ?", [] if tenant is None else [tenant]
        where += " AND tenant = ?" * len(whose)
        if seen_by and not seen_by.speaks_for_all:
            where += " AND user_id IN ('', ?)"
            whose.append(seen_by.user_id or "")
        where += " ORDER BY at LIMIT ?"
        return await self.opened(
            await self._db.read(lambda tx: select(tx, where, time.time(), *whose, limit))
        )

    async def find(self, caller: Caller, *ids: str) -> list[tuple[HeldCall, Details]]:
        rows = await self._db.read(lambda tx: held_rows.by_ids(tx, caller.tenant, ids))
        return await self.opened([row for row in rows if caller.may_see(row.user_id)])

    async def opened(self, rows: Sequence[HeldCall]) -> list[tuple[HeldCall, Details]]:
        """Those whose tenant has a policy, and whose end user has not been erased."""
        tenants = {row.tenant for row in rows} & self._authority.policies.by_tenant.keys()
        keys = {tenant: await self._store.keyring.of(tenant) for tenant in tenants}

        def read(tx: Tx) -> list[tuple[HeldCall, Details]]:
            by_user = {tenant: KeysByUser(tx, each) for tenant, each in keys.items()}
            return [
                (row, held_rows.unseal(own, row))
                for row in rows
                if row.tenant in keys and (own := by_user[row.tenant][row.user_id])
            ]

        return await self._db.read(read) if keys else []

    async def count_pending(self) -> dict[str, int]:
        sql = "SELECT tenant, count(*) FROM held_calls WHERE status = 'pending' GROUP BY tenant"
        return dict(await self._db.read(lambda tx: tx.all(sql)))

    async def expire_due(self) -> None:
        """Record the expiry of what nobody decided on. It cannot be approved meanwhile either."""
        where = f"status = 'pending' AND expires_at <= ? ORDER BY tenant LIMIT {EXPIRED_AT_ONCE}"
        if not (due := await self._db.read(lambda tx: select(tx, where, time.time()))):
            return
        keys, audit_keys = await self._keys(tenant := due[0].tenant)

        def expire(tx: Tx) -> None:
            tx.lock(f"held calls {tenant}")
            for row in select(tx, f"tenant = ? AND {where}", tenant, time.time()):
                nobody = Caller(tenant=tenant, key=None, run_id=row.run_id)
                self._move(tx, keys, audit_keys, nobody, row, "expired", row.expires_at)

        await self._db.write(expire)

    async def drop_expired(self) -> None:
        await delete_rows(self._db, "held_replies", "expires_at < ?", time.time())
        where = "status <> 'pending' AND expires_at < ?"
        await delete_rows(self._db, "held_calls", where, time.time() - KEPT_SECONDS)

    async def _snapshot(self, caller: Caller, ids: Sequence[str], since: float) -> None:
        for row, details in await self.find(caller, *ids):
            if row.at >= since or caller.run_id in details.later_runs:  # else an earlier request asked for it
                held = what_is_held(details.tool, details.arguments, details.reasons)
                await self._authority.snapshot(caller, row.id, held)

    async def _keys(self, tenant: str) -> tuple[TenantKeys, TenantKeys]:
        return await self._store.keyring.of(tenant), await self._store.keyring.of(GATEWAY)

    def _ask(
        self,
        tx: Tx,
        keys: TenantKeys,
        audit_keys: TenantKeys,
        caller: Caller,
        wanted: Sequence[tuple[Wanted, str]],
        asked: str,
    ) -> list[str]:
        """Each call's approval: the one that is open for it, or else a new one."""
        tx.lock(f"held calls {caller.tenant}")
        ids: list[str] = []
        for (call, reasons), label in wanted:
            known = (each for each in held_rows.matching(tx, keys, caller, call, asked) if each.id not in ids)
            rule = holding_rule(label, reasons)
            if found := next(known, None):
                ids.append(found.id)
                if asked and _joins(tx, keys.for_user(tx, found.user_id), found, caller.run_id):
                    chain(
                        tx,
                        audit_keys,
                        self._authority.entry(caller, "shared_approval_requested", found.id, rule),
                    )
                continue
            count = "SELECT count(*) FROM held_calls WHERE tenant = ? AND status = 'pending'"
            if tx.all(count, caller.tenant)[0][0] >= MOST_PENDING:
                message = f"{MOST_PENDING} of this tenant's tool calls are waiting for approval already."
                raise Refusal(429, "too_many_approvals", message, rule="tools")
            ids.append(approval := new_id("apr"))
            details, moment = Details(caller, call.tool, call.arguments, reasons), time.time()
            row = (
                *(caller.tenant, approval, caller.user_id or "", int(caller.user_in_body), caller.run_id),
                *(held_rows.action_digests(keys, caller, call)[0], asked, "pending", moment),
                *(moment + self._authority.policy(caller.tenant).approval_timeout, moment),
                held_rows.seal(keys.for_user(tx, caller.user_id), approval, details),
            )
            tx.run(f"INSERT INTO held_calls VALUES ({marks(row)})", *row)
            chain(tx, audit_keys, self._authority.entry(caller, "approval_requested", approval, rule))
        return ids

    async def _wait(
        self,
        caller: Caller,
        ids: Sequence[str],
        usable: Sequence[Status],
        pulse: Callable[[], Awaitable[None]] | None,
    ) -> None:
        """By polling, since the decision may come through any worker or replica."""
        deadline = time.monotonic() + self._authority.policy(caller.tenant).approval_wait
        while True:
            status, which = await self._db.read(
                lambda tx: held_rows.verdict_on(tx, caller.tenant, ids, usable)
            )
            if status != "pending":
                return
            if time.monotonic() >= deadline or self.is_stopping():
                raise NotApproved(status, which)
            await asyncio.sleep(min(POLL_SECONDS, deadline - time.monotonic()))
            if pulse:
                await pulse()

    async def _spend(
        self,
        caller: Caller,
        ids: Sequence[str],
        usable: Sequence[Status],
        to: Status,
        then: Callable[[Tx], None] | None,
    ) -> None:
        keys, audit_keys = await self._keys(caller.tenant)

        def spend(tx: Tx) -> tuple[Status, list[str]]:
            tx.lock(f"held calls {caller.tenant}")
            status, which = held_rows.verdict_on(tx, caller.tenant, ids, usable)
            soon = time.time() + FOLLOW_UP_SECONDS
            for row in held_rows.by_ids(tx, caller.tenant, ids):
                if status == "approved":
                    self._move(tx, keys, audit_keys, caller, row, to, soon)
                elif status == "rejected" and row.status == "pending":  # its reply will never be sent
                    self._move(tx, keys, audit_keys, caller, row, "withdrawn", row.expires_at)
                elif row.status == "rejected" and row.expires_at > soon:
                    tx.run(f"UPDATE held_calls SET expires_at = ? WHERE {_ONE}", soon, row.tenant, row.id)
            if status == "approved" and then:
                then(tx)
            return status, which

        status, which = await self._db.write(spend)
        if status != "approved":
            notes = [details.note for _, details in await self.find(caller, *which)]
            raise NotApproved(status, which, " ".join(filter(None, notes)))

    def _move(
        self,
        tx: Tx,
        keys: TenantKeys,
        audit_keys: TenantKeys,
        by: Caller,
        row: HeldCall,
        status: Status,
        expires_at: float,
    ) -> None:
        sql = f"UPDATE held_calls SET status = ?, expires_at = ? WHERE {_ONE}"
        tx.run(sql, status, expires_at, row.tenant, row.id)
        if row.status == "pending":
            tx.appended.append(HeldCallSettled(row.tenant, status, time.time() - row.at))
        own = KeysByUser(tx, keys)[row.user_id]
        later = held_rows.unseal(own, row).later_runs if own else ()
        action = status if status in ("approved", "rejected", "expired") else f"approval_{status}"
        for run_id, named in ((row.run_id, action), *((each, f"shared_{action}") for each in later)):
            inside = msgspec.structs.replace(by, run_id=run_id, user_id=row.user_id or None)
            chain(tx, audit_keys, self._authority.entry(inside, named, row.id))


def _joins(tx: Tx, keys: TenantKeys, row: HeldCall, run_id: str) -> bool:
    """Note that one more run waits for an approval. Returns whether that is new."""
    details = held_rows.unseal(keys, row)
    runs = details.later_runs
    if row.status != "pending" or run_id in (row.run_id, *runs) or len(runs) == MOST_LATER_RUNS:
        return False
    sealed = held_rows.seal(keys, row.id, msgspec.structs.replace(details, later_runs=(*runs, run_id)))
    tx.run(f"UPDATE held_calls SET sealed = ? WHERE {_ONE}", sealed, row.tenant, row.id)
    return True
