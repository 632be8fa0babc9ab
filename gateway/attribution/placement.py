"""Where one request stands in its run, and what it and its reply change there."""

import functools

from sluiceway.gateway.attribution import conventions
from sluiceway.gateway.attribution.evidence import Evidence
from sluiceway.gateway.attribution.runs import AgentPosition, Hop, IssuedToolCall, NewHop, Run
from sluiceway.gateway.attribution.threads import HEADERS as THREAD_HEADERS
from sluiceway.gateway.attribution.turns import Request
from sluiceway.policy.identity import Caller
from sluiceway.store.records.runs import turn_digest

FIRST_AGENT = "supervisor"
"""For the agent that begins a run and hands work out, until the wire shows its name. It may never."""


class Placement:
    run: Run
    position: AgentPosition

    def __init__(self, evidence: Evidence, caller: Caller, request: Request) -> None:
        self.evidence, self.caller, self.request = evidence, caller, request
        session, asked = request.session, request.turn.asked
        self.fingerprint = evidence.fingerprint(request.tools, request.brief + "sub" * session.is_subagent)
        self.session = session.id and evidence.digest("session", session.id)
        self.asked = evidence.digest("asked", session.id, asked) if asked else None
        thread = next(filter(None, map(request.headers.get, THREAD_HEADERS)), None)
        self.thread = thread and evidence.digest("thread", thread)
        self._holds_input = False
        self.is_joined = False
        self.is_urgent = False
        """Another request may need its changes to the evidence before its reply has come."""
        self.claim: IssuedToolCall | None = None
        """The open call that it answers, which an equal request may be answering at this moment."""
        self.equal_calls: list[IssuedToolCall] = []
        """The calls of several runs, any of which may have handed it its task."""
        self.keeps_ids = False
        self.hops: list[NewHop] = []
        """Not yet recorded, and of any run."""
        self.fragments: list[str] = []
        """Runs that have turned out to be parts of this one."""
        self.is_changed = False
        """The run has a new position, or a name for its first agent."""

    @property
    def agent(self) -> str | None:
        return (self.position.is_first and self.run.first_agent) or self.position.name

    @functools.cached_property
    def introduced(self) -> str | None:
        """The name that its instructions give it."""
        may_be = any(b"personal goal" in each.raw for each in self.request.instructions)
        return conventions.introduced(self.request.instruction_text) if may_be else None

    def new_run(self, run_id: str, has_input: bool) -> Run:
        self._holds_input = has_input and bool(self.request.turn.asked)
        return Run(run_id, self.caller.trace_id)

    def digest_input(self) -> None:
        """It reads the whole history, so it waits until the run is to be recorded. Most calls never are."""
        if self._holds_input and not self.run.input_digest:
            self.run.input_digest, self.run.context_digest = self.input_digests()

    def input_digests(self) -> tuple[str | None, str | None]:
        """Of the user's last message, and of those before it."""
        digests = self.evidence.keys.digests("input", self.request.inputs())
        return digests[-1] if digests else None, functools.reduce(turn_digest, digests[:-1], None)

    def hop(self, issue: IssuedToolCall, name: str | None) -> None:
        self.hops.append(NewHop(issue.run_id, issue.key.entry, Hop(name, issue.call_id), issue.by))
