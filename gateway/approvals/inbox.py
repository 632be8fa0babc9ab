"""All that waits for a person: graphs' pauses and held tool calls, as one list."""

import time
from datetime import datetime

import msgspec

from sluiceway.graph.codec import encode
from sluiceway.graph.lifecycle.approval_service import needs_approver
from sluiceway.graph.runtime import Runtime
from sluiceway.graph.storage import runs
from sluiceway.graph.storage.runs import moment
from sluiceway.graph.views import InboxItem, PauseKind, RunView, Said
from sluiceway.policy.authority import Authority
from sluiceway.policy.end_users import user_names
from sluiceway.policy.held_calls import HeldCalls
from sluiceway.policy.held_rows import Details, HeldCall, Status, by_ids
from sluiceway.policy.identity import Caller
from sluiceway.policy.tool_calls import Reason, masked_call
from sluiceway.redaction.redactor import Redactor
from sluiceway.store.database import Tx
from sluiceway.store.errors import bad_request, not_found
from sluiceway.store.records.base import Json, Masked
from sluiceway.store.store import Store

LONGEST_NOTE = 2000


class Waiting(msgspec.Struct, frozen=True, kw_only=True):
    """With its real values, for an approver."""

    id: str
    run_id: str
    kind: PauseKind = "approval"
    graph: str | None = None
    tool: str | None
    arguments: Json
    """A tool's, or else the details that a graph's pause gave."""
    prompt: str
    reasons: list[Reason]
    agent: str | None
    user: str | None = None
    thread: str | None = None
    asked_at: datetime
    expires_at: datetime | None
    said_since: list[Said] = []
    """In a graph's conversation, where the customer may have withdrawn the request."""


class Decided(msgspec.Struct, frozen=True):
    id: str
    run_id: str
    status: Status


class Inbox:
    def __init__(self, store: Store, authority: Authority, redactor: Redactor, runtime: Runtime) -> None:
        self._store = store
        self._authority = authority
        self._redactor = redactor
        self._runtime = runtime
        self._held = HeldCalls(store, authority)

    async def waiting(self, caller: Caller, limit: int) -> list[Waiting]:
        """What this approver may see, oldest first."""
        views = await self._runtime.waiting(caller, limit)
        users = await self._users_of(caller.tenant, views)
        paused = [
            Waiting(
                id=each.id,
                run_id=run.id,
                kind=each.kind,
                graph=run.graph,
                tool=each.node if each.correctable else None,
                arguments=each.details,
                prompt=each.prompt,
                reasons=each.reasons,
                agent=each.path[-1] if each.path else None,
                user=users.get(run.id),
                thread=run.thread,
                asked_at=each.asked_at,
                expires_at=each.expires_at,
                said_since=run.said_since,
            )
            for run in views
            for each in run.approvals
        ]
        calls = await self._held.pending(caller.tenant, limit, caller)
        # An MCP call takes only the id of its run's end user.
        ids = {row.user_id for row, details in calls if row.user_id and not details.caller.user}
        names = await user_names(self._store, caller.tenant, *ids) if ids else {}
        held = [
            Waiting(
                id=row.id,
                run_id=row.run_id,
                tool=details.tool,
                arguments=details.arguments,
                prompt=f"Run `{details.tool}`?",
                reasons=details.reasons,
                agent=details.caller.agent,
                user=details.caller.user or names.get(row.user_id),
                thread=details.caller.thread,
                asked_at=moment(row.at),
                expires_at=moment(row.expires_at),
            )
            for row, details in calls
        ]
        return sorted([*paused, *held], key=lambda each: each.asked_at)[:limit]

    async def pending_keys(self, tenant: str | None, run_id: str | None = None) -> list[tuple[str, str]]:
        """The tenant and id of all that waits, oldest first. None stands for every tenant, or every run."""
        filters = {"tenant": tenant, "run_id": run_id}
        given = {name: value for name, value in filters.items() if value is not None}
        sql = f"""SELECT tenant, id FROM (
            SELECT paused.tenant, paused.id, runs.run_id, asked_at, position FROM graph_approvals AS paused
            JOIN graph_runs AS runs ON (runs.tenant, runs.id) = (paused.tenant, paused.run)
            WHERE paused.status = 'pending'
            UNION ALL SELECT tenant, id, run_id, at, 0 FROM held_calls
            WHERE status = 'pending' AND expires_at > ?
        ) AS waiting WHERE {" AND ".join(["TRUE", *(f"{name} = ?" for name in given)])}
        ORDER BY asked_at, position, id"""
        rows = await self._store.db.read(lambda tx: tx.all(sql, time.time(), *given.values()))
        return [(whose, each) for whose, each in rows if whose in self._authority.policies.by_tenant]

    async def masked(self, tenant: str, approval: str) -> InboxItem | None:
        """One item for the console, even if it has been decided."""
        if not approval.isprintable() or tenant not in self._authority.policies.by_tenant:
            return None
        rows = await self._store.db.read(lambda tx: by_ids(tx, tenant, [approval]))
        for row, details in await self._held.opened(rows):
            return await self._masked(row, details)
        return await self._runtime.inbox_item(tenant, approval)

    async def revealed(self, caller: Caller, item: InboxItem) -> tuple[Json, list[Reason]] | None:
        """An item's real details and reasons, for an approver."""
        if item.graph:
            run = await self._runtime.get(caller, item.run_id)
            return next(((each.details, each.reasons) for each in run.approvals if each.id == item.id), None)
        held = await self._held.find(caller, item.id)
        return next(((details.arguments, details.reasons) for _, details in held), None)

    async def count(self) -> dict[str, int]:
        paused, held = await self._runtime.count_waiting(), await self._held.count_pending()
        return {tenant: paused.get(tenant, 0) + held.get(tenant, 0) for tenant in {*paused, *held}}

    async def graph_run_of(self, caller: Caller, approval: str) -> str | None:
        """The run whose pause has this id, which the runtime decides on."""
        if not approval.isprintable():
            raise not_found("approval")
        sql = "SELECT run FROM graph_approvals WHERE tenant = ? AND id = ?"
        row = await self._store.db.read(lambda tx: tx.one(sql, caller.tenant, approval))
        return str(row[0]) if row else None

    async def decide_held(self, caller: Caller, approval: str, approve: bool | None, note: Json) -> Decided:
        if not caller.approver:
            await self._authority.refuse(caller, needs_approver(), "approvals", observable=False)
        if approve is None:
            raise bad_request("This approval needs `approve`, as true or false.")
        is_note = isinstance(note, str) and len(note) <= LONGEST_NOTE and not (approve and "{" in note)
        if note is not None and not is_note:  # taking a correction for a note would run the call as it was
            raise bad_request(
                "A held call is approved as it is. To change it, reject it, and say why in an `answer`"
                f" of up to {LONGEST_NOTE} characters."
            )
        row = await self._held.decide(caller, approval, approve, note or "")
        return Decided(row.id, row.run_id, row.current)

    async def status_of_held(self, caller: Caller, approval: str) -> Decided:
        """For an approver, or for the key whose call it is."""
        for row, details in await self._held.find(caller, approval):
            if caller.approver or caller.key == details.caller.key:
                return Decided(row.id, row.run_id, row.current)
        raise not_found("approval")

    async def _users_of(self, tenant: str, views: list[RunView]) -> dict[str, str | None]:
        keys = await self._store.keyring.of(tenant)

        def read(tx: Tx) -> dict[str, str | None]:
            rows = filter(None, (runs.find(tx, tenant, each.id) for each in views))
            return {row.id: row.open_start(keys.for_user(tx, row.user_id)).caller.user for row in rows}

        return await self._store.db.read(read)

    async def _masked(self, row: HeldCall, details: Details) -> InboxItem:
        scope = await self._authority.scope(details.caller)
        shown = await masked_call(self._redactor, scope, details.tool, details.arguments, details.reasons)
        return InboxItem(
            tenant=row.tenant,
            run_id=row.run_id,
            id=row.id,
            user_id=details.caller.user_id or None,
            graph="",
            kind="approval",
            status=row.current,
            node=shown["tool"],
            path=list(filter(None, [details.caller.agent])),
            prompt=Masked(f"Run `{shown['tool']}`?"),
            details=Masked(encode(shown["arguments"]).decode()),
            reasons=[Masked(each["text"]) for each in shown["reasons"]],
            correctable=False,
            asked_at=moment(row.at),
            expires_at=moment(row.expires_at),
        )
