"""Recording runs that some other framework drives."""

import asyncio
import copy
from collections.abc import Callable, Sequence

import msgspec

from sluiceway.gateway.attribution.evidence import Evidence
from sluiceway.gateway.attribution.placement import FIRST_AGENT, Placement
from sluiceway.gateway.attribution.runs import NewHop, Run
from sluiceway.policy.authority import Authority
from sluiceway.policy.identity import Caller
from sluiceway.redaction.redactor import Redactor
from sluiceway.store.database import Tx
from sluiceway.store.records.base import Record, append, new_id, now
from sluiceway.store.records.runs import RunStatus, RunUpdate, Step
from sluiceway.store.store import Store

Write = Callable[[Tx], None]


class _FirstUpdate(RunUpdate, kw_only=True):
    """Can be found again, by another replica or after a restart."""

    def once(self) -> str:
        return f"run {self.run_id}"


class Recorder:
    def __init__(self, authority: Authority, redactor: Redactor) -> None:
        self._authority = authority
        self._redactor = redactor

    async def changes(self, placement: Placement, caller: Caller, is_run: bool) -> Write | None:
        """Take all that a call has changed so far. A lone call gets no record: the ledger says all of it."""
        run, evidence = placement.run, placement.evidence
        hops = [await self._masked(caller, placement, each) for each in placement.hops]
        is_due = is_run and (placement.is_changed or not run.is_recorded or evidence.is_ageing(run))
        touched = {hop.run_id for hop, _ in hops} | {*placement.fragments, *[run.id] * is_due}
        if run.id in touched:
            placement.digest_input()
        own, fragments, statements = copy.copy(run), placement.fragments, evidence.take_changes()
        placement.hops, placement.fragments = [], []
        if run.id in touched:
            placement.is_changed, run.is_recorded, run.stored_at = False, True, evidence.now

        def write(tx: Tx) -> None:
            if evidence.is_erased(tx):
                return
            for run_id in sorted(touched):
                stored = evidence.locked_run(tx, run_id)
                seen = own if run_id == own.id else stored or Run(run_id, None, is_fragment=True)
                merged = _merged(stored, seen)
                merged.is_fragment |= run_id in fragments
                steps = [step for hop, step in hops if hop.run_id == run_id and merged.add(hop) and step]
                if not stored or merged.shown != stored.shown:
                    _record(tx, caller, merged, steps, is_inferred=any(hop.by for hop, _ in hops))
                evidence.store_run(tx, merged)
            for sql, parameters in statements:
                tx.run(sql, *parameters)

        return write if touched or statements else None

    async def keep_input(self, placement: Placement, caller: Caller) -> None:
        """Store the user's message, masked, if it is the run's input."""
        placement.digest_input()
        run, text = placement.run, placement.request.turn.asked
        if text and run.input_digest and not run.has_input:
            scope = await self._authority.scope(caller)
            if scope.keys.digest("input", text) == run.input_digest:
                run.has_input = placement.is_changed = True
                # After the call's own capture, whose earlier messages may be what marks a name in this one.
                asyncio.get_running_loop().call_soon(self._redactor.snapshot, scope, "input", text)

    async def labels(self, caller: Caller, names: Sequence[str]) -> list[str]:
        return [name and await self._authority.label(caller.tenant, name) for name in names]

    async def _masked(self, caller: Caller, placement: Placement, new: NewHop) -> tuple[NewHop, Step | None]:
        if not (new.hop.name and new.by):
            return new, None
        by = new.by.name or ""
        if new.by.is_first:
            by = (new.run_id == placement.run.id and placement.run.first_agent) or by or FIRST_AGENT
        node, choice, *path = await self.labels(caller, [by, new.hop.name, *new.by.path])
        step = Step(
            tenant=caller.tenant,
            user_id=caller.user_id,
            run_id=new.run_id,
            step_id=new_id("step"),
            kind="decision",
            node=node,
            path=path,
            choice=choice,
            decided_by="inferred",
            started_at=now(),
        )
        return new._replace(hop=new.hop._replace(name=choice)), step


def _merged(stored: Run | None, own: Run) -> Run:
    """Other calls of the run, here or on other replicas, may have changed it since this one read it."""
    merged = copy.copy(stored or own)
    merged.hops, merged.positions = dict(merged.hops), dict(merged.positions)
    for position in own.positions.values():
        merged.place(position)
    merged.first_agent = own.first_agent or merged.first_agent
    merged.has_input = own.has_input or merged.has_input
    return merged


def _record(tx: Tx, caller: Caller, run: Run, steps: Sequence[Record], is_inferred: bool) -> None:
    """With an empty route, the `runs` view goes by the calls' tags."""
    may_have_begun, run.is_recorded = caller.run_named and not run.is_recorded, True
    if caller.run_named and is_graphs(tx, caller.tenant, run.id):
        append(tx, steps)
        return
    first = _first_update(tx, caller, run.id) if may_have_begun else None
    if first:
        run.input_digest, run.context_digest, run.has_input = first.input_digest, first.context_digest, True
    # The wire never says that a run has ended, so the view takes the status from its last call.
    update = (_FirstUpdate if may_have_begun and not first else RunUpdate)(
        tenant=caller.tenant,
        user_id=caller.user_id,
        run_id=run.id,
        status="done",
        route=[] if run.is_tagged else run.route,
        branches=[] if run.is_tagged else run.branches,
        route_unknown=not (run.is_route_known or run.is_tagged),
        input_digest=run.input_digest,
        context_digest=run.context_digest,
        inferred=caller.inferred or is_inferred or run.is_fragment,
        started_at=run.started_at,
        updated_at=now(),
    )
    append(tx, [*steps, update] if run.hops or not first else steps)


async def conclude(
    store: Store, caller: Caller, route: list[str], asked: str | None, status: RunStatus
) -> None:
    """Give its whole route and its real input to a run that a hook's calls have begun."""
    keys = await store.keyring.of(caller.tenant)

    def write(tx: Tx) -> None:
        alias = Evidence(keys, caller).run(tx, caller.run_id)
        whole = alias.after_pause(route) if alias and alias.resumes else route
        first = _first_update(tx, caller, (alias and alias.resumes) or caller.run_id)
        if first is None and caller.speaks_for_all:  # a hook does not see an end user who is named in a body
            sql = "SELECT body FROM records WHERE tenant = ? AND once = ?"
            row = tx.one(sql, caller.tenant, f"run {caller.run_id}")
            first = msgspec.json.decode(row[0], type=RunUpdate) if row else None
        if first and not is_graphs(tx, caller.tenant, first.run_id):
            digest = keys.digest("input", asked) if asked else first.input_digest
            last = msgspec.structs.replace(
                first, route=whole, input_digest=digest, status=status, updated_at=now()
            )
            append(tx, [last])

    await store.db.write(write)


def has_input(tx: Tx, caller: Caller) -> bool:
    """Whether a named run of which there is no evidence has begun all the same."""
    return is_graphs(tx, caller.tenant, caller.run_id) or _first_update(tx, caller, caller.run_id) is not None


def is_graphs(tx: Tx, tenant: str, run_id: str) -> bool:
    """A caller may name any run. That of one of the gateway's own graphs must keep its status and route."""
    return tx.one("SELECT 1 FROM graph_runs WHERE tenant = ? AND run_id = ?", tenant, run_id) is not None


def _first_update(tx: Tx, caller: Caller, run_id: str) -> RunUpdate | None:
    sql = "SELECT body FROM records WHERE tenant = ? AND user_id = ? AND once = ?"
    row = tx.one(sql, caller.tenant, caller.user_id or "", f"run {run_id}")
    return msgspec.json.decode(row[0], type=RunUpdate) if row else None
