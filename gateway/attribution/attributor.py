"""Placing an untagged call in its run, and recording the run's route.

This changes only the labels of a call. It proves nothing: the rules of an inferred agent do not
apply, and an inferred run is not `run_named`, so masked values are restored only to the request
that holds them.
"""

import contextlib
import logging
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import NamedTuple
from urllib.parse import unquote

import msgspec

from sluiceway.conversation.messages import Conversation
from sluiceway.conversation.values import Object
from sluiceway.gateway.attribution import reasoning
from sluiceway.gateway.attribution.by_history import ByHistory
from sluiceway.gateway.attribution.evidence import MOST_CANDIDATES, Evidence
from sluiceway.gateway.attribution.issuing import Issuer, Reply, read_reply
from sluiceway.gateway.attribution.placement import FIRST_AGENT, Placement
from sluiceway.gateway.attribution.recording import Recorder, Write, has_input
from sluiceway.gateway.attribution.runs import (
    MOST_HOPS,
    AgentPosition,
    Hop,
    IssuedToolCall,
    NewHop,
    RowKey,
    Run,
)
from sluiceway.gateway.attribution.search import Search
from sluiceway.gateway.attribution.turns import Request
from sluiceway.policy.authority import Authority
from sluiceway.policy.identity import Caller
from sluiceway.redaction.redactor import Redactor
from sluiceway.store.database import Tx
from sluiceway.store.errors import StoreUnavailable
from sluiceway.store.records.base import Json
from sluiceway.store.records.calls import Call
from sluiceway.store.sealing import TenantKeys
from sluiceway.store.store import Store

log = logging.getLogger(__name__)

RUN_HEADER = "x-sluiceway-run"
HOPS_HEADER = "x-sluiceway-hops"
"""What a hook reports of the route so far: percent-encoded names, each after a slash.

Any other value says that a checkpointer is recording the run.
"""
BEGINS = "//"
"""Starts that header on a run's first call, whose last user message is the run's input."""
RESUMES = "/+/"
"""Starts it where the hook has made the run's id up, for a run that was paused under another."""

AttributionHook = Callable[[Call, list[Json], str | None], Awaitable[Write | None]]
"""Takes a call, its reply and the reply's id, once, before the caller sees the reply's end.

What it returns is written with the call's row in the ledger.
"""


class _Placed(NamedTuple):
    caller: Caller
    on_reply: AttributionHook | None = None
    on_failure: Callable[[], Awaitable[None]] | None = None
    """Lets the same request find its run again, if it is refused or fails."""


class RunAttributor:
    def __init__(self, store: Store, authority: Authority, redactor: Redactor) -> None:
        self._store = store
        self._recorder = Recorder(authority, redactor)

    async def place(self, caller: Caller, conversation: Conversation, headers: Mapping[str, str]) -> _Placed:
        is_from_hook = caller.run_named and HOPS_HEADER in headers
        if caller.run_proven or (_is_tagged(caller) and RUN_HEADER not in headers and not is_from_hook):
            return _Placed(caller)
        try:
            keys, request = await self._store.keyring.of(caller.tenant), Request(conversation, headers)
            if is_from_hook or _is_tagged(caller):
                placed = await self._follow(keys, caller, request, headers.get(HOPS_HEADER))
            else:
                placed = await self._infer(keys, caller, request)
            request.turn.drop_long_question()
            return placed
        except Exception as error:
            _log_failure(error)
        return _Placed(caller)

    async def place_tool_call(self, caller: Caller, names: Sequence[str], arguments: Object) -> Caller:
        """`names` are those under which the model may know the tool."""
        if caller.run_proven or caller.checks_calls:
            return caller
        is_named = caller.names_run_itself
        asking = caller if is_named else msgspec.structs.replace(caller, run_named=False)
        if (issue := await self._take_pending(asking, names, arguments)) is None:
            return caller
        if issue.user_id and not caller.user_id:
            caller = msgspec.structs.replace(caller, user_id=issue.user_id, user_in_body=True)
        agent, *path = await self._recorder.labels(caller, [issue.by.name or "", *issue.by.path])
        return msgspec.structs.replace(
            caller,
            run_id=issue.run_id,
            outer_run=issue.outer_run,
            agent=caller.agent or agent or None,
            route=caller.route or "/".join(path) or None,
            parent_id=issue.call_id,
            trace_id=caller.trace_id if caller.span_id else issue.trace_id or caller.trace_id,
            inferred=issue.run_id != caller.run_id,
        )

    async def _take_pending(
        self, caller: Caller, names: Sequence[str], arguments: Object
    ) -> IssuedToolCall | None:
        """The model's call that a caller is now carrying out. Equal calls take one each."""
        evidence = Evidence(await self._store.keyring.of(caller.tenant), caller)
        signatures = evidence.signatures(names, arguments)

        def pending(tx: Tx) -> list[IssuedToolCall]:
            found = evidence.pending(tx, signatures, of_anyone=caller.speaks_for_all)
            return [each for each in found if not caller.run_named or each.run_id == caller.run_id]

        def take(tx: Tx) -> IssuedToolCall | None:
            tx.lock(f"pending {signatures[0]}")
            taken = evidence.take(tx, found := pending(tx))
            if taken and any(each.user_id != taken.user_id for each in found):
                taken.user_id = None  # a guess could file one end user's data under another
            return taken

        return await self._store.db.write(take) if await self._store.db.read(pending) else None

    async def _infer(
        self, keys: TenantKeys, caller: Caller, request: Request, tries: int = MOST_CANDIDATES
    ) -> _Placed:
        def read(tx: Tx) -> Placement:
            reasoning.place(tx, placement := Placement(Evidence(keys, caller), caller, request))
            if caller.run_named and not placement.run.stored_at:
                placement.run.has_input = has_input(tx, caller)
            return placement

        placement = await self._store.db.read(read)
        run, position = placement.run, placement.position
        run.is_tagged = caller.route is not None
        if (equal := placement.equal_calls) and not placement.is_joined:
            taken = await self._store.db.write(lambda tx: placement.evidence.take_least_used(tx, equal))
            run.outer_run = taken.outer_run or taken.run_id
        agent, *path = await self._recorder.labels(caller, [placement.agent or "", *position.path])
        placed = msgspec.structs.replace(
            caller,
            run_id=run.id,
            outer_run=run.outer_run,
            agent=caller.agent or agent or None,
            route=caller.route or "/".join(path) or None,
            parent_id=position.parent_id,
            trace_id=caller.trace_id if caller.span_id else run.trace_id,
        )
        if (placed.run_id, placed.agent, placed.route) != (caller.run_id, caller.agent, caller.route):
            placed = msgspec.structs.replace(placed, inferred=True)
        is_run = placement.is_joined or run.is_fragment or run.id != caller.run_id
        is_written = placement.is_urgent or placement.hops
        claim = placement.claim.key if placement.claim and is_written and tries else None
        if is_written and not await self._write(placement, placed, is_run, claim):
            return await self._infer(keys, caller, request, tries - 1)

        async def reopen() -> None:
            if claim:
                with contextlib.suppress(StoreUnavailable):
                    await self._store.db.write(lambda tx: placement.evidence.reopen(tx, claim))

        async def note(call: Call, reply: Reply) -> Write | None:
            (issuer := Issuer(placement, call.call_id)).note(reply)
            if position.is_first and not call.agent and any(each.hop.name for each in placement.hops):
                call.agent, call.inferred = FIRST_AGENT, True
            # An agent that could have handed over has chosen a route even by answering itself.
            has_route = is_run or issuer.expects_more or bool(agent) or RUN_HEADER in request.headers
            if has_route:
                await self._recorder.keep_input(placement, placed)
            return await self._recorder.changes(placement, placed, has_route)

        return _Placed(placed, _hook(note), reopen)

    async def _follow(
        self, keys: TenantKeys, caller: Caller, request: Request, report: str | None
    ) -> _Placed:
        """A run that its tags name. Its first call's user message is its input, by which labels match."""
        is_recorded_here = report is None or report.startswith("/")
        resumes = report is not None and report.startswith(RESUMES)

        def read(tx: Tx) -> tuple[Placement, Run | None]:
            placement = Placement(evidence := Evidence(keys, caller), caller, request)
            run, alias = evidence.run(tx, caller.run_id), None
            if resumes and run and run.resumes:
                alias, run = run, evidence.run(tx, run.resumes) or Run(run.resumes, caller.trace_id)
            issue = ByHistory(Search(tx, placement)).answer_calls(
                run.id if run else None if resumes else caller.run_id
            )
            if resumes and not run and issue and (run := evidence.run(tx, issue.run_id)):
                # The route of a run with no hops shows its one agent, which is no hop.
                earlier = [] if issue.by.is_first and run.route == [issue.by.name] else run.route
                alias = Run(caller.run_id, None, resumes=run.id, resumed_route=earlier)
                alias.place(issue.by)
            placement.run = run or placement.new_run(
                caller.run_id, report is None or report.startswith(BEGINS)
            )
            placement.run.is_fragment |= resumes and not run
            placement.run.has_input |= not run and has_input(tx, caller)
            return placement, alias

        placement, alias = await self._store.db.read(read)
        hops = [
            unquote(each) for each in (report or "").removeprefix(RESUMES).split("/")[: MOST_HOPS + 1] if each
        ]
        route = await self._recorder.labels(caller, hops if is_recorded_here else [])
        if alias:
            caller, route = _resumed(caller, alias), alias.after_pause(route)
            if not alias.stored_at:
                await self._store.db.write(lambda tx: placement.evidence.store_run(tx, alias))
        run, path = placement.run, tuple(caller.route.split("/")) if caller.route else ()
        placement.position = AgentPosition(placement.fingerprint, caller.agent, path)
        if len(route) >= len(run.hops) and route != run.route:  # parallel calls may arrive out of order
            placement.hops = [NewHop(run.id, f"{at:03x}", Hop(name)) for at, name in enumerate(route)]
        if placement.is_urgent or placement.hops or (report and is_recorded_here and not run.is_recorded):
            await self._write(placement, caller, is_run=bool(report) and is_recorded_here)

        async def note(call: Call, reply: Reply) -> Write | None:
            Issuer(placement, call.call_id).note_calls_only(reply)
            if is_recorded_here:
                await self._recorder.keep_input(placement, caller)
            return await self._recorder.changes(placement, caller, is_run=is_recorded_here)

        return _Placed(caller, _hook(note))

    async def _write(
        self, placement: Placement, caller: Caller, is_run: bool, claim: RowKey | None = None
    ) -> bool:
        """False, with nothing written, if another request has answered the call to `claim` meanwhile."""
        if (changes := await self._recorder.changes(placement, caller, is_run)) is None:
            return True

        def write(tx: Tx) -> bool:
            if is_first := claim is None or placement.evidence.claim(tx, claim):
                changes(tx)
            return is_first

        return await self._store.db.write(write)


def _resumed(caller: Caller, alias: Run) -> Caller:
    """The hook does not know the path of the agent that it resumes with."""
    paths = ("/".join(each.path) for each in alias.positions.values() if each.name == caller.agent)
    return msgspec.structs.replace(
        caller, run_id=alias.resumes, route=caller.route or next(paths, "") or None
    )


def _hook(note: Callable[[Call, Reply], Awaitable[Write | None]]) -> AttributionHook:
    async def answered(call: Call, reply: list[Json], response_id: str | None) -> Write | None:
        try:
            return await note(call, read_reply(reply, response_id if call.endpoint == "responses" else None))
        except Exception as error:
            _log_failure(error)
            return None

    return answered


def _is_tagged(caller: Caller) -> bool:
    """A key's own agent does not count: a whole app may run under it, as beside a sidecar."""
    return caller.run_named and caller.agent is not None and not caller.agents


def _log_failure(error: Exception) -> None:
    log.warning("A call was left out of its run: %s", type(error).__name__)  # its message may quote the text
