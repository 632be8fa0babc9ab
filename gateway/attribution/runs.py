"""A run as the wire has shown it so far. These values hold names and digests, and no text."""

import enum
from datetime import datetime
from typing import Literal, NamedTuple

import msgspec

from sluiceway.gateway.attribution.excerpts import Excerpt
from sluiceway.store.records.base import now

MOST_HOPS = 256
MOST_POSITIONS = 64

NO_HOP = ""
"""In place of a hop's name: the handoff was chosen, and did not happen."""


class AgentFingerprint(NamedTuple):
    """What tells one agent's requests from another's."""

    whole: str
    """A digest of its instructions and its tools' names."""
    tools: str | None
    """A digest of the names alone, which survives a prompt that holds the time or the customer."""


class KnownAgent(msgspec.Struct, frozen=True, omit_defaults=True):
    """What earlier runs have shown of the agent that has some fingerprint."""

    name: str | None = None
    is_ambiguous: bool = False
    """It has had two names."""
    begins: bool = False
    """Runs have begun with it."""
    leads: bool = False
    """Runs have begun with it, and it hands work out."""
    gets_no_task: bool = False
    """Its tool has been seen to call it with none of the model's words."""
    keeps_ids: bool = False
    """Its handoffs pass their ids on, so that no guess from text is needed."""


class RowKey(NamedTuple):
    handle: str
    asked: str
    entry: str
    """Unique, and sorts in the order in which calls were issued."""


class AgentPosition(msgspec.Struct, frozen=True, omit_defaults=True):
    """One agent's place in a run."""

    fingerprint: AgentFingerprint
    name: str | None = None
    path: tuple[str, ...] = ()
    """Empty for the agent that the run began with."""
    within: tuple[str, ...] = ()
    """The path of the agent that called this one as a tool, or called the one that handed to it."""
    called_by: RowKey | None = None
    """The tool call that its answer goes back to."""
    parent_id: str | None = None
    above: tuple[str, ...] = ()
    """The fingerprints of the agents on the way here."""
    brief: str = ""
    """A digest of its instructions."""

    @property
    def is_first(self) -> bool:
        return not (self.path or self.parent_id)


class Hop(NamedTuple):
    name: str | None
    """None where the wire has not named the agent."""
    call_id: str = ""
    """The call whose reply chose it."""


class NewHop(NamedTuple):
    run_id: str
    entry: str
    hop: Hop
    by: AgentPosition | None = None
    """Set where the hop is an inferred decision."""


class Run(msgspec.Struct, omit_defaults=True):
    id: str
    trace_id: str | None
    started_at: datetime = msgspec.field(default_factory=now)
    input_digest: str | None = None
    context_digest: str | None = None
    hops: dict[str, Hop] = {}
    """By the entry of the tool call that made each. The names are masked."""
    positions: dict[str, AgentPosition] = {}
    first_agent: str | None = None
    is_fragment: bool = False
    """It is part of some other run, and the evidence does not say which."""
    outer_run: str | None = None
    """As in `Caller`."""
    may_be_called: bool = False
    """It began while a tool was at work, which may turn out to have begun it."""
    resumes: str | None = None
    """A hook made this id up to resume that run."""
    resumed_route: list[str] = []
    is_tagged: bool = False
    """Its calls' own tags give its route."""
    is_recorded: bool = False
    has_input: bool = False
    """Its input's snapshot has been taken."""
    stored_at: float = 0

    @property
    def route(self) -> list[str]:
        """In the order in which they were chosen, whichever was the quickest to start."""
        return [hop.name for _, hop in sorted(self.hops.items()) if hop.name]

    @property
    def is_route_known(self) -> bool:
        return not self.is_fragment and all(hop.name is not None for hop in self.hops.values())

    @property
    def branches(self) -> list[str]:
        """Agents that one reply called ran side by side."""
        calls = [hop.call_id for _, hop in sorted(self.hops.items()) if hop.name]
        found = [
            f"/{calls.index(by)}:{at}" if by and calls.count(by) > 1 else "" for at, by in enumerate(calls)
        ]
        return found if any(found) else []

    @property
    def shown(self) -> object:
        """What its record says of its route."""
        return self.route, self.is_route_known

    def after_pause(self, hops: list[str]) -> list[str]:
        """The whole route of the run that this one resumes. A paused node begins again."""
        earlier = self.resumed_route
        return earlier + (hops[1:] if earlier[-1:] == hops[:1] else hops)

    def add(self, new: NewHop) -> bool:
        """Returns whether the hop had no name until now."""
        before = self.hops.get(new.entry)
        if (before is None and len(self.hops) >= MOST_HOPS) or (before and new.hop.name is None):
            return False
        self.hops[new.entry] = new.hop
        return before is None or before.name is None

    def place(self, position: AgentPosition) -> None:
        self.positions.pop(position.fingerprint.whole, None)
        self.positions[position.fingerprint.whole] = position
        if len(self.positions) > MOST_POSITIONS:
            del self.positions[list(self.positions)[1]]  # the first is the one that the run returns to


class Strength(enum.IntEnum):
    """How surely a request that holds some text was caused by the call that held it."""

    FAINT = 0
    """Many might send it. It counts only for an agent that this tool is known to call."""
    WEAK = 1
    """Another user might, but to the agent that runs begin with."""
    STRONG = 2
    """The model wrote it."""


class Task(msgspec.Struct, array_like=True, frozen=True):
    excerpt: Excerpt
    alone: Strength
    """As the whole of a user message."""
    wrapped: Strength


class Expectation(msgspec.Struct, array_like=True, frozen=True):
    """How to know a request that this call causes and that holds no id. It is all digests."""

    session: str
    agent: str
    """Of the name that the agent would have."""
    tasks: list[Task]


class Progress(enum.IntEnum):
    WAITING = 0
    TAKEN = 1
    """An agent has begun the task."""
    RETURNED = 2


class IssuedToolCall(msgspec.Struct, omit_defaults=True):
    """A tool call, or an answer, that the gateway saw a model make."""

    key: RowKey
    kind: Literal["tool", "handoff", "output", "answer"]
    """An output may be passed on by the application's code. An answer is only ever seen again."""
    run_id: str
    by: AgentPosition
    call_id: str
    outer_run: str | None = None
    tool: str = ""
    agent: str | None = None
    """The name of whichever agent turns out to get the work."""
    names_agent: bool = False
    """The call says that it starts an agent."""
    in_team: bool = False
    """Its framework relays agents' words as user messages."""
    step: int = 0
    """Which of the turn's replies it was in, counted from 1."""
    wording: list[Excerpt] = []
    """What a history that is kept as text may show of it."""
    trace_id: str | None = None
    thread: str | None = None
    signature: str = ""
    is_open: bool = True
    """No request has shown its result."""
    progress: Progress = Progress.WAITING
    doubts: int = 0
    """How many requests have fitted both it and another run's."""
    uses: int = 0
    """How many calls to its tool have been taken for it."""
    user_id: str | None = None
    at: float = 0
