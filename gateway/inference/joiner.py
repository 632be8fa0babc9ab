"""Placing an untagged call in its run, and recording the run's route.

This changes only the labels of a call. It proves nothing: the rules of an inferred agent do not
apply, and an inferred run is not `run_named`, so masked values are restored only to the request
that holds them.
"""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Sequence
from urllib.parse import unquote

import msgspec

from sluiceway.gateway.inference.evidence import Evidence
from sluiceway.gateway.inference.memory import Memory
from sluiceway.gateway.inference.reasoning import Placement
from sluiceway.gateway.inference.recording import record_run
from sluiceway.gateway.inference.runs import MOST_HOPS, Run
from sluiceway.gateway.inference.turns import Reply, Request, plain_question, read_reply
from sluiceway.gateway.protocols.base import Exchange
from sluiceway.policy.authority import Authority
from sluiceway.policy.identity import Caller
from sluiceway.policy.model import LONGEST_NAME
from sluiceway.redaction.redactor import Redactor
from sluiceway.store.records.base import Json, Record, new_id, now
from sluiceway.store.records.calls import Call
from sluiceway.store.records.runs import RunUpdate, Step
from sluiceway.store.store import Store

log = logging.getLogger(__name__)

CONVERSATIONS = ("chat", "responses", "messages")
HOPS_HEADER = "x-sluiceway-hops"
"""A hook's word on the route so far: percent-encoded names, each after a slash."""
BEGINS = "//"
"""Starts that header on a run's first call, whose last user message is the run's input."""


class Placing:
    def __init__(self, note: Callable[[Call, Reply], Awaitable[None]]) -> None:
        self._note = note

    async def answered(self, call: Call, reply: list[Json], response_id: str | None) -> None:
        """Called once, before the call is settled and before the caller sees the reply's end."""
        try:
            await self._note(call, read_reply(reply, response_id))
        except Exception as error:
            _give_up(error)


class Joiner:
    def __init__(self, store: Store, authority: Authority, redactor: Redactor) -> None:
        self.memory = Memory()
        self._store = store
        self._authority = authority
        self._redactor = redactor

    async def place(self, caller: Caller, exchange: Exchange) -> tuple[Caller, Placing | None]:
        if caller.run_proven or exchange.endpoint not in CONVERSATIONS:
            return caller, None
        try:
            if caller.run_named and HOPS_HEADER in exchange.headers:
                return caller, await self._take_hooks_word(caller, exchange)
            if _is_tagged(caller):
                return caller, None
            question = plain_question(exchange.body)
            if question is None or self.memory.may_await(caller.tenant, question):
                return await self._infer(caller, exchange)
        except Exception as error:
            _give_up(error)
        return caller, None

    def forget(self) -> None:
        """Drop what is held in memory, after an erasure."""
        self.memory.clear()

    async def _infer(self, caller: Caller, exchange: Exchange) -> tuple[Caller, Placing | None]:
        placement = Placement(await self._evidence(caller), caller, Request(exchange))
        run, seat, has_route = placement.run, placement.seat, caller.route is not None
        names = await self._labels(caller, [seat.name] if seat.name else [])
        placed = msgspec.structs.replace(
            caller,
            run_id=run.id,
            agent=caller.agent or (names[0] if names else None),
            route=caller.route or "/".join(await self._labels(caller, seat.path)) or None,
            parent_id=seat.parent_id,
            trace_id=caller.trace_id if caller.span_id else run.trace_id,
        )
        if (placed.run_id, placed.agent, placed.route) != (caller.run_id, caller.agent, caller.route):
            placed = msgspec.structs.replace(placed, inferred=True)
        await self._record_hops(placed, placement, has_route, is_run=placement.is_joined)

        async def note(call: Call, reply: Reply) -> None:
            placement.note(reply, call.call_id)
            # An agent that could have handed over has chosen a route even by answering itself.
            await self._record_hops(placed, placement, has_route, is_run=seat.name is not None)
            if placement.holds_input and (reply.calls or seat.name):
                await self._keep_input(placed, placement.request.turn.asked)

        return placed, Placing(note)

    async def _record_hops(self, caller: Caller, placement: Placement, has_route: bool, is_run: bool) -> None:
        """A lone call gets no record of a run: the ledger says all there is to say."""
        hops, placement.hops = placement.hops, []
        changed = dict.fromkeys(hop.issue.run for hop in hops)
        if is_run and not placement.run.is_recorded:
            changed[placement.run] = None
        for run in changed:
            run.is_recorded = True
            records: list[Record] = []
            for issue, name in (hop for hop in hops if hop.issue.run is run):
                by, choice, *path = await self._labels(caller, [issue.by.name or "", name, *issue.by.path])
                records.append(_decision(caller, run, by, choice, path))
            route = [] if has_route else await self._labels(caller, run.route)
            inferred = bool(route) or caller.inferred
            await record_run(self._store, caller, run.id, [*records, _update(caller, run, route, inferred)])

    async def _take_hooks_word(self, caller: Caller, exchange: Exchange) -> Placing | None:
        evidence, word = await self._evidence(caller), exchange.headers[HOPS_HEADER]
        hops = [unquote(each)[:LONGEST_NAME] for each in word.split("/")[:MOST_HOPS] if each]
        run, asked = evidence.run_named(caller.run_id), None
        if run is None:
            asked = Request(exchange).turn.asked if word.startswith(BEGINS) else None
            run = Run(caller.run_id, caller.trace_id, evidence.keys.digest("input", asked) if asked else None)
            evidence.keep(run)
        if len(hops) > len(run.hops) or not run.is_recorded:  # parallel calls may arrive out of order
            run.hops, run.is_recorded = list(enumerate(hops)), True
            update = _update(caller, run, await self._labels(caller, hops), inferred=False)
            await record_run(self._store, caller, run.id, [update])
        return Placing(lambda *_: self._keep_input(caller, asked)) if asked else None

    async def _keep_input(self, caller: Caller, text: str | None) -> None:
        # Queued after the call's own capture, whose earlier messages may be what marks a name in this one.
        scope = await self._authority.scope(caller)
        asyncio.get_running_loop().call_soon(self._redactor.snapshot, scope, "input", text)

    async def _evidence(self, caller: Caller) -> Evidence:
        return Evidence(self.memory, await self._store.keyring.of(caller.tenant), caller)

    async def _labels(self, caller: Caller, names: Sequence[str]) -> list[str]:
        return [await self._authority.label(caller.tenant, name) for name in names]


def _is_tagged(caller: Caller) -> bool:
    """A key's own agent does not count: a whole app may run under it, as beside a sidecar."""
    return caller.run_named and caller.agent is not None and not caller.agents


def _update(caller: Caller, run: Run, route: list[str], inferred: bool) -> RunUpdate:
    # The wire never says that a run has ended, so the `runs` view goes by its last call.
    return RunUpdate(
        tenant=caller.tenant,
        user_id=caller.user_id,
        run_id=run.id,
        status="done",
        route=route,
        input_digest=run.input_digest,
        inferred=inferred,
        started_at=run.started_at,
        updated_at=now(),
    )


def _decision(caller: Caller, run: Run, by: str, choice: str, path: list[str]) -> Step:
    return Step(
        tenant=caller.tenant,
        user_id=caller.user_id,
        run_id=run.id,
        step_id=new_id("step"),
        kind="decision",
        node=by,
        path=path,
        choice=choice,
        decided_by="inferred",
        started_at=now(),
    )


def _give_up(error: Exception) -> None:
    log.warning("A call was left out of its run: %s", type(error).__name__)  # its message may quote the text
