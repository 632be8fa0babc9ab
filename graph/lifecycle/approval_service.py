"""Where people's decisions come in: approving, rejecting, answering and cancelling, each audited."""

import logging
import time
from typing import NamedTuple

import msgspec

from sluiceway.graph.codec import as_text, decode, encode
from sluiceway.graph.execution import guarding
from sluiceway.graph.execution.frame import Services
from sluiceway.graph.execution.replies import json_in
from sluiceway.graph.lifecycle.catalog import Catalog
from sluiceway.graph.lifecycle.dry_run import check_decision
from sluiceway.graph.lifecycle.passes import PassResult, settle
from sluiceway.graph.lifecycle.thread_service import said_since
from sluiceway.graph.storage import approvals, runs
from sluiceway.graph.storage.approvals import Answer, ApprovalRow, Request
from sluiceway.graph.storage.journal import Journal
from sluiceway.graph.storage.runs import FINISHED, RunResult, RunRow
from sluiceway.graph.storage.stored_journal import read_entries
from sluiceway.graph.views import InboxItem
from sluiceway.policy.audit import chain
from sluiceway.policy.identity import Caller
from sluiceway.store.database import Tx, marks
from sluiceway.store.errors import Refusal, StoreUnavailable, bad_request, not_found
from sluiceway.store.records.base import Json, Masked
from sluiceway.store.sealing import GATEWAY

EXPIRED_AT_ONCE = 200

log = logging.getLogger(__name__)


class Decision(NamedTuple):
    approve: bool | None
    answer: Json
    arguments: dict[str, Json] | None
    photos: list[str]


class ApprovalService:
    def __init__(self, services: Services, catalog: Catalog) -> None:
        self._services = services
        self._catalog = catalog
        self._store = services.store
        self._authority = services.authority
        self._redactor = services.redactor

    async def decide(
        self, caller: Caller, run: RunRow, approval: str, decision: Decision, owner: str
    ) -> RunRow:
        """Record a decision. If the run was waiting, the process `owner` is to advance it."""
        keys = await self._store.keyring.of(run.tenant, run.user_id)
        row = await self._store.db.read(lambda tx: approvals.find(tx, run, approval))
        if row is None:
            raise not_found("approval")
        request = row.open_request(keys)
        if request.kind != "question" and not caller.approver:
            await self._authority.refuse(_in(run, caller), needs_approver(), approval, observable=False)
        answer = _answer(request, decision)
        if row.status == "pending":
            await check_decision(self._services, self._catalog, run, request, answer)
            if request.kind == "question":
                await guarding.note_answer(self._services, run.open_start(keys).caller, caller, answer.value)
        return await self._settle(caller, run, approval, answer, owner)

    async def expire_due(self, graphs: list[str], overdue_by: float, owner: str) -> None:
        await self._expire(time.time() - overdue_by, owner, f"graph IN ({marks(graphs)})", *graphs)

    async def expire_due_of(self, tenant: str, run: str, owner: str) -> None:
        await self._expire(time.time(), owner, "tenant = ? AND run = ?", tenant, run)

    async def next_expiry(self, run: RunRow) -> float | None:
        return await self._store.db.read(lambda tx: approvals.next_expiry(tx, run))

    async def cancel(self, caller: Caller, run: RunRow) -> RunRow:
        keys, audit_keys = (
            await self._store.keyring.of(run.tenant, run.user_id),
            await self._store.keyring.of(GATEWAY),
        )

        def cancel(tx: Tx) -> RunRow:
            if (now := runs.locked(tx, run)) is None:
                raise not_found("run")
            if now.status in FINISHED:
                return now
            approvals.withdraw(tx, now, approvals.pending_ids(tx, now))
            chain(tx, audit_keys, self._authority.entry(_in(run, caller), "run_cancelled", run.id))
            journal = Journal(read_entries(tx, keys, run.id)[0])
            return settle(tx, keys, now, journal, PassResult("cancelled", RunResult(), "cancelled"))

        return await self._store.db.write(cancel)

    async def inbox(self, tenant: str | None, limit: int) -> list[InboxItem]:
        whose = [] if tenant is None else [tenant]
        where = f"status = 'pending'{' AND tenant = ?' * len(whose)} ORDER BY asked_at, position LIMIT ?"
        pending = await self._store.db.read(lambda tx: self._with_runs(tx, where, *whose, limit))
        known = self._authority.policies.by_tenant
        return [await self._masked(row, run) for row, run in pending if run.tenant in known]

    async def item(self, tenant: str, approval: str) -> InboxItem | None:
        found = await self._store.db.read(
            lambda tx: self._with_runs(tx, "tenant = ? AND id = ?", tenant, approval)
        )
        return await self._masked(*found[0]) if found else None

    async def count_waiting(self) -> dict[str, int]:
        sql = "SELECT tenant, count(*) FROM graph_approvals WHERE status = 'pending' GROUP BY tenant"
        return dict(await self._store.db.read(lambda tx: tx.all(sql)))

    async def _expire(self, by: float, owner: str, which: str, *parameters: object) -> None:
        where = f"status = 'pending' AND expires_at <= ? AND {which} LIMIT {EXPIRED_AT_ONCE}"
        for row, run in await self._store.db.read(lambda tx: self._with_runs(tx, where, by, *parameters)):
            nobody = Caller(tenant=run.tenant, key=None, run_id=run.run_id)
            try:
                await self._settle(nobody, run, row.id, Answer("expired"), owner)
            except Refusal:
                continue  # it was decided just before it expired
            except StoreUnavailable:
                raise
            except Exception as error:  # one bad row must not hold up the others
                log.error("The approval %s cannot be expired: %s", row.id, type(error).__name__)

    async def _settle(self, caller: Caller, run: RunRow, approval: str, answer: Answer, owner: str) -> RunRow:
        keys, audit_keys = (
            await self._store.keyring.of(run.tenant, run.user_id),
            await self._store.keyring.of(GATEWAY),
        )

        def decide(tx: Tx) -> RunRow:
            now, row = runs.locked(tx, run), approvals.find(tx, run, approval)
            if now is None or row is None:
                raise not_found("approval")
            if encode(row.open_answer(keys)) == encode(answer):
                return now  # repeating a decision is harmless
            late = row.status == "pending" and row.expires_at and row.expires_at <= time.time()
            if row.status != "pending" or (late and answer.verdict != "expired"):
                state = "expired" if late else row.status
                code = "approval_expired" if state == "expired" else "already_decided"
                differs = _other_correction(row.open_answer(keys), answer)
                raise Refusal(409, code, f"This approval is no longer open. It is {state}.{differs}")
            approvals.settle(tx, keys, now, row, answer)
            actions: list[tuple[str, str]] = [(answer.verdict, approval)]
            if answer.arguments:  # only their names, because the audit log cannot be erased
                actions.append(("arguments_corrected", f"{approval}: {', '.join(sorted(answer.arguments))}"))
            chain(tx, audit_keys, *(self._authority.entry(_in(run, caller), *each) for each in actions))
            return (
                runs.move(tx, keys, now, "running", owner=owner, reason=None)
                if now.status == "waiting"
                else now
            )

        return await self._store.db.write(decide)

    def _with_runs(self, tx: Tx, where: str, *parameters: object) -> list[tuple[ApprovalRow, RunRow]]:
        rows = approvals.select(tx, where, *parameters)
        return [(row, run) for row in rows if (run := runs.find(tx, row.tenant, row.run))]

    async def _masked(self, row: ApprovalRow, run: RunRow) -> InboxItem:
        keys = await self._store.keyring.of(run.tenant, run.user_id)
        view, scope = row.view(keys), await self._authority.scope(run.open_start(keys).caller)
        said = await self._store.db.read(lambda tx: said_since(tx, keys, run))
        corrections = answer.arguments if (answer := row.open_answer(keys)) else None
        texts = [
            view.prompt,
            view.details | corrections if corrections and isinstance(view.details, dict) else view.details,
            [each.text for each in view.reasons],
            *(each.content for each in said),
        ]
        prompt, details, reasons, *since = msgspec.json.decode(await self._redactor.mask(scope, texts))
        return InboxItem(
            tenant=run.tenant,
            run_id=run.id,
            id=row.id,
            user_id=run.user_id or None,
            graph=run.graph,
            kind=view.kind,
            status=row.status,
            node=view.node,
            path=view.path,
            prompt=Masked(as_text(prompt)),
            details=Masked(encode(details).decode()),
            correctable=view.correctable,
            reasons=list(map(Masked, reasons)),
            asked_at=view.asked_at,
            expires_at=view.expires_at,
            said_since=[(each.role, Masked(as_text(text))) for each, text in zip(said, since, strict=True)],
        )


def needs_approver() -> Refusal:
    return Refusal(403, "permission_denied", "This needs an approver's key.", rule="keys.approver")


def _answer(request: Request, decision: Decision) -> Answer:
    kind, (approve, value, arguments, photos) = request.kind, decision
    if approve and (arguments or _is_correction(request, value)):
        return Answer("approved", arguments=arguments or value)
    if approve and _is_correction(request, _object_in(value)):
        raise bad_request(
            "This note is a JSON object in a string, and a note changes nothing. To correct the arguments,"
            ' send the object itself, as in {"approve": true, "answer": {"amount": 50}}.'
        )
    if approve is False:
        return Answer("rejected", value)
    if kind != "approval" and value is not None:
        return Answer("answered", value, photos=photos)
    if kind != "question" and approve is True:
        return Answer("approved", value)
    wanted = "`answer`" if kind == "question" else "`approve`, as true or false"
    raise bad_request(f"This {kind.replace('_', ' ')} needs {wanted}.")


def _object_in(note: Json) -> Json:
    """The object that a note spells, even if it is fenced or is not quite JSON."""
    text = json_in(note).strip() if isinstance(note, str) else ""
    if not (text.startswith("{") and text.endswith("}")):
        return None
    try:
        return decode(text)
    except (ValueError, RecursionError):
        return {"": text} if ":" in text else None


def _other_correction(applied: Answer | None, wanted: Answer) -> str:
    if (
        not (applied and applied.verdict == wanted.verdict == "approved")
        or applied.arguments == wanted.arguments
    ):
        return ""
    names = ", ".join(f"`{name}`" for name in sorted(applied.arguments or ()))
    if not wanted.arguments:
        return f" It was approved with a correction of {names}, which yours does not have."
    how = f"a different one, of {names}" if names else "its original arguments"
    return f" Your correction was not applied: it was approved with {how}."


def _is_correction(request: Request, answer: Json) -> bool:
    """Taking a correction for a note would run the call with its original arguments."""
    if request.kind != "approval" or not (answer and isinstance(answer, dict)):
        return False
    if request.is_from_a_node:  # `ctx.approve` returns the answer to the node
        return request.correctable
    return request.correctable or (
        isinstance(request.details, dict) and bool(answer.keys() & request.details)
    )


def _in(run: RunRow, caller: Caller) -> Caller:
    """For the audit log: the key that decided, in the run that it decided on."""
    return msgspec.structs.replace(caller, run_id=run.run_id, user_id=run.user_id or None)
