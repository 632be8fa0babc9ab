"""A place in a running graph: who is acting there, and how its steps and decisions are recorded."""

import asyncio
import math
import os
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any, Protocol

import msgspec

from sluiceway.graph.calls import Agents, Models, Tools
from sluiceway.graph.codec import encode, unpatched
from sluiceway.graph.errors import Failure, Halt, HandBack, NotRecorded, code_of
from sluiceway.graph.execution.thread_limits import ThreadLimits
from sluiceway.graph.state.values import Writes
from sluiceway.graph.storage.approvals import Pause, Pending
from sluiceway.graph.storage.journal import Journal, JournalEntry, place_of_pause
from sluiceway.graph.storage.runs import Photos, RouteChoice, RunRow, Start, moment
from sluiceway.graph.views import Decided, Event, StepEnded
from sluiceway.policy.authority import Authority
from sluiceway.policy.identity import Caller
from sluiceway.redaction.redactor import Redactor
from sluiceway.redaction.scope import Scope
from sluiceway.store.errors import StoreUnavailable
from sluiceway.store.records.base import Json, new_id
from sluiceway.store.records.runs import Step
from sluiceway.store.store import Store

Message = dict[str, Json]
PHOTOS_READ = "=photos read"


@dataclass(frozen=True)
class Services:
    store: Store
    authority: Authority
    redactor: Redactor
    models: Models
    agents: Agents
    tools: Tools
    leaving: asyncio.Event = field(default_factory=asyncio.Event)
    """Set when this process stops, and leaves its unfinished runs for another to resume."""
    threads: ThreadLimits = field(default_factory=ThreadLimits)
    untagged_thinkers: set[tuple[str, str]] = field(default_factory=set)
    """Each tenant and model whose last answer began with thinking that had no opening tag."""


class EventSink(Protocol):
    def is_listening(self) -> bool: ...

    def tell(self, event: Event) -> None: ...


class NoEvents:
    def is_listening(self) -> bool:
        return False

    def tell(self, event: Event) -> None:
        pass


class Past(Protocol):
    """What a run's thread did before it."""

    @property
    def awaited(self) -> list[str]:
        """A fingerprint of each approval that its earlier turns were waiting for when the run began."""

    async def memory(self, name: str) -> Json: ...

    async def photos(self) -> Photos: ...

    async def messages(self) -> list[Message]: ...

    async def routes(self, count: int) -> list[tuple[str, tuple[str, ...]]]: ...

    async def kept(self) -> Writes: ...


@dataclass(slots=True)
class Execution:
    """One pass over a run, from its top until it ends or pauses."""

    services: Services
    row: RunRow
    start: Start
    scope: Scope
    journal: Journal
    past: Past
    code: str
    """The digest of the graph's code."""
    events: EventSink = field(default_factory=NoEvents)
    pending: Pending = field(default_factory=dict)
    """The pauses that were open when the pass began."""
    resume_points: dict[Any, Any] = field(default_factory=dict)
    """Where each loop and fork was when it paused, if the last pass was made in this process."""
    correction_checks: dict[str, Callable[[dict[str, Json]], object]] = field(default_factory=dict)
    """By the key of a tool's pause. Each raises ValueError for arguments that do not fit the tool."""
    corrections: dict[str, dict[str, Json]] = field(default_factory=dict)
    """What approvers corrected, by the key of the tool's call."""
    partial: Json = None
    kept: Writes = field(default_factory=dict)
    open_effects: set[str] = field(default_factory=set)
    effect_locks: dict[str, asyncio.Lock] = field(default_factory=lambda: defaultdict(asyncio.Lock))
    """By fingerprint, so that of two like calls by models, the second sees how the first ended."""
    _open_details: dict[str, Json] | None = None

    def shown_at(self, place: str) -> list[Json]:
        """The details of each pause that there has been at this place, the latest last."""
        if self._open_details is None:
            self._open_details = {place_of_pause(k): each.request.details for k, each in self.pending.items()}
        answered = [each.arguments for each in self.journal.answers_at(place)]
        return [*answered, self._open_details[place]] if place in self._open_details else answered

    def top(self) -> "Frame":
        caller = self.start.caller
        tagged = msgspec.structs.replace(
            caller,
            span_id=self.start.span_id,
            route=caller.route or self.row.graph,
            graph=self.row.graph,
            version=self.row.version,
        )
        return Frame(self, tagged)


class NodeCall:
    """One call of a node's function or of an agent, which after a pause or a crash starts from its top.

    It holds what earlier passes journaled there that this one has not yet come back to.
    """

    def __init__(self, earlier: list[JournalEntry]) -> None:
        self.unreached = {each.place for each in earlier}
        self._intents = {each.place: each for each in earlier if each.kind == "intent"}
        self._settled: set[str] = set()

    def reach(self, key: str, settled: str | None = None) -> None:
        """`settled` is the name of the side effect here, if a person has said what became of it."""
        self.unreached.discard(key)
        self._intents.pop(key, None)
        if settled:
            self._settled.add(settled)

    def skipped_before(self, name: str) -> list[JournalEntry]:
        """The side effects that a new one of this name could be repeating."""
        return [
            each for each in self._intents.values() if each.name == name or each.name not in self._settled
        ]


class Frame(msgspec.Struct, eq=False):
    run: Execution
    caller: Caller
    key: str = ""
    """Made of names and visit counts, so that it is the same in every pass."""
    order: tuple[int, ...] = ()
    path: tuple[str, ...] = ()
    stage: str | None = None
    final: bool = True
    """Text produced here is the run's answer."""
    earlier: list[Message] | None = None
    """The earlier messages that an agent here is given. None stands for those of the run's thread."""
    hint: tuple[tuple[str, ...], float | None] | None = None
    """The rest of a route that a learned router was sure of, and its confidence."""
    node_calls: tuple[NodeCall, ...] = ()
    racing: bool = False
    """Inside a branch that is cancelled if another finishes first."""
    deadline: float = math.inf
    """When the nearest node's timeout runs out, on the event loop's clock."""
    branch: str = ""
    """The branch of each fork that this place is in. Members in different branches of one have no order."""
    sees_photos: bool = True
    after_failed: tuple[str, ...] = ()
    """The keys of the delegations that failed before this one, whose side effects it may repeat."""
    visits: dict[str, int] = {}
    children: int = 0

    def child(self, name: str, key: str | None = None) -> "Frame":
        """The frame for the next visit to `name`, under this frame's key or under `key`."""
        self.visits[name] = visit = self.visits.get(name, 0) + 1
        self.children += 1
        return Frame(
            self.run,
            self.caller,
            f"{self.key if key is None else key}/{name}#{visit}",
            (*self.order, self.children),
            self.path,
            self.stage,
            self.final,
            self.earlier,
            self.hint,
            self.node_calls,
            self.racing,
            self.deadline,
            self.branch,
            self.sees_photos,
            self.after_failed,
        )

    def branch_of(self, fork: tuple[int, ...], number: int) -> str:
        """The `branch` inside this one, of a fork that is known by an `order`."""
        return f"{self.branch}/{'.'.join(map(str, fork))}:{number}"

    def replace(self, **changes: Any) -> "Frame":
        return msgspec.structs.replace(self, **changes)

    def in_node_call(self, place: str) -> "Frame":
        call = NodeCall(self.run.journal.calls_in(f"{place}/"))
        return self.replace(node_calls=(*self.node_calls, call))

    def save_resume_point(self, name: object, point: object) -> None:
        if not self.node_calls:  # a node's function may start a graph differently each time
            self.run.resume_points[name] = point

    def calling(self, **changes: Any) -> "Frame":
        return self.replace(caller=msgspec.structs.replace(self.caller, **changes))

    def as_member(self, name: str) -> "Frame":
        """Inside a member: its policy narrows, and its calls are tagged with its name and path."""
        path = (*self.path, name)
        route = self.run.start.caller.route or "/".join(path)
        return self.replace(
            path=path, caller=msgspec.structs.replace(self.caller.as_agent(name), route=route)
        )

    def as_decider(self, name: str) -> "Frame":
        """Tag a supervisor's or router's own calls. One that is itself a member keeps its member name."""
        return self if self.path else self.replace(caller=self.caller.as_agent(name))

    async def conversation(self) -> list[Message]:
        return await self.run.past.messages() if self.earlier is None else self.earlier

    async def photos(self) -> Photos:
        """Those of this turn, answers to questions included, and of the last few turns."""
        if not self.sees_photos:
            return Photos([], [])
        own, earlier = await self.run.past.photos()
        return Photos(own + self.run.journal.photos, earlier)

    def note_photos_read(self) -> None:
        """Unless something has read them by the end of the run, the user is told."""
        if PHOTOS_READ not in self.run.journal.entries:
            self.run.journal.note(JournalEntry(PHOTOS_READ, "branch"))

    async def step(
        self, name: str, work: Callable[["Frame"], Awaitable[Json]], *, attempt: int = 1
    ) -> msgspec.Raw:
        """Do work once. Its result or its error is checkpointed, with a record and a masked snapshot."""
        journal = self.run.journal
        if recorded := journal.checkpoint(self.key):
            for call in self.node_calls:
                for each in journal.calls_in(f"{self.key}/"):
                    call.reach(each.place)
            return recorded.result()
        span = StepRecorder(self, name, attempt=attempt)
        try:
            value = msgspec.Raw(encode(await work(span.inside())))
        except Pause as pause:
            if any(each.key not in self.run.pending for each in pause.requests):
                journal.note(None, span.end("waiting"))
            raise
        except asyncio.CancelledError:
            journal.note(None, span.end("cancelled"))
            raise
        except NotRecorded:
            # In a replay: the recorded step may have failed before its call finished, as by a timeout.
            if (recorded := journal.find(self.key)) and recorded.failure:
                raise recorded.failure.error() from None
            raise
        except StoreUnavailable as error:
            raise Halt from error
        except Exception as error:
            await journal.commit(
                JournalEntry(self.key, "step", failure=Failure.of(error, name)), span.fail(error)
            )
            raise
        self.note_progress()
        await journal.commit(JournalEntry(self.key, "step", value), span.end(snapshot=unpatched(value)))
        return value

    def note_progress(self) -> None:
        """Report progress, unless the node is only redoing an earlier call with new arguments."""
        if not any(call.unreached for call in self.node_calls):
            self.run.journal.note_progress()


class StepRecorder:
    """Times one step, and makes its record."""

    def __init__(self, frame: Frame, node: str, kind: str = "node", attempt: int = 1) -> None:
        self._frame = frame
        self._node = node
        self._kind = kind
        self._attempt = attempt
        self._id = os.urandom(8).hex()
        self._began = time.time()

    def inside(self) -> Frame:
        frame = self._frame
        caller = msgspec.structs.replace(frame.caller, span_id=self._id)
        return frame.replace(caller=caller, visits={}, children=0)

    def fail(self, error: Exception) -> Step:
        message = Failure.of(error).message
        if isinstance(error, HandBack):
            self._kind = "handback"
            return self.end(snapshot={"reason": message})
        return self.end("failed", {"error": message}, error=code_of(error))

    async def decide(
        self,
        place: Frame,
        choice: str,
        by: str,
        confidence: float | None = None,
        snapshot: Json = None,
        *,
        fitted_on: bool = False,
    ) -> None:
        """Add a member to the route, unless an earlier pass has. `place` is where the member runs."""
        run, key = place.run, f"{place.key}>"
        if key not in run.journal.entries:
            step = self.end(
                snapshot=snapshot, choice=choice, decided_by=by, confidence=confidence, fitted_on=fitted_on
            )
            hop = RouteChoice(time.time(), choice, place.branch)
            await run.journal.commit(JournalEntry(key, "decision", order=place.order, hop=hop), step)
            run.events.tell(
                Decided(choice=choice, path=list(place.path), decided_by=by, confidence=confidence)
            )

    def conclude(self, place: Frame, by: str, confidence: float | None = None, snapshot: Json = None) -> None:
        """Record a decision that chose nobody, unless an earlier pass has."""
        journal, key = place.run.journal, f"{place.key}>"
        if key not in journal.entries:
            journal.note(
                JournalEntry(key, "decision"),
                self.end(snapshot=snapshot, decided_by=by, confidence=confidence),
            )

    def end(self, status: str = "done", snapshot: Json = None, **fields: Any) -> Step:
        frame, run = self._frame, self._frame.run
        step = Step(
            tenant=run.row.tenant,
            user_id=frame.caller.user_id,
            run_id=run.row.run_id,
            step_id=new_id("step"),
            kind=self._kind,
            graph=run.row.graph,
            graph_version=run.row.version,
            node=self._node,
            path=list(frame.path),
            stage=frame.stage,
            sampled=frame.caller.sampled,
            attempt=self._attempt,
            status=status,
            started_at=moment(self._began),
            duration_ms=(time.time() - self._began) * 1000,
            trace_id=frame.caller.trace_id,
            span_id=self._id,
            parent_span_id=frame.caller.span_id,
            **fields,
        )
        if self._kind == "decision":
            self._id = os.urandom(8).hex()  # one model reply may hold several decisions
        if snapshot is not None:
            run.journal.snapshot(step.step_id, snapshot)
        if self._kind != "decision" and run.events.is_listening():
            run.events.tell(
                StepEnded(
                    node=step.node,
                    kind=step.kind,
                    path=list(frame.path),
                    stage=step.stage,
                    status=status,
                    attempt=step.attempt,
                )
            )
        return step
