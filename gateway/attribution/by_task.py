"""Finding the run of a new conversation, by the text that an earlier reply handed on."""

from sluiceway.gateway.attribution import conventions
from sluiceway.gateway.attribution.excerpts import Searched
from sluiceway.gateway.attribution.issuing import EXPECTED_SECONDS
from sluiceway.gateway.attribution.runs import (
    IssuedToolCall,
    KnownAgent,
    Progress,
    Strength,
)
from sluiceway.gateway.attribution.search import Found, Search
from sluiceway.policy.model import LONGEST_NAME


class ByTask:
    def __init__(self, search: Search) -> None:
        self._search, self._tx, self._placement = search, search.tx, search.placement
        self._evidence, self._request = search.placement.evidence, search.placement.request
        self._turn, self._fingerprint = self._request.turn, search.placement.fingerprint

    def by_task(self) -> Found | None:
        turn, session = self._turn, self._request.session
        if self._search.doubtful or not turn.asked or (session.id and not session.is_subagent):
            return None
        fitting, refused = self._expecting(turn.asked)
        # One that is taken can only be this request again, or a second agent that the same tool calls.
        untaken = [each for each in fitting if each.progress == Progress.WAITING]
        candidates = self._search.by_callers_ids(fitting if self._request.is_retry else untaken or fitting)
        if not candidates:
            if refused:
                self._search.doubtful = self._search.position(self._search.name_of(self._fingerprint))
            return None
        if len({each.run_id for each in candidates}) > 1:
            self._search.doubt(
                untaken,
                lambda key: self._evidence.advance(key, Progress.RETURNED),
                EXPECTED_SECONDS["output"],
            )
            self._placement.equal_calls = candidates
            is_one_agent = len({each.agent for each in candidates}) == 1
            for each in untaken:
                self._search.hop(self._search.run_of(each), each, each.agent if is_one_agent else None)
            self._search.doubtful = self._search.common(
                [self._search.position_after(each, each.agent) for each in candidates]
            )
            return None
        issue = min(candidates, key=lambda each: (each.progress, each.key.entry))
        run = self._search.run_of(issue)
        name = issue.agent or self._placement.introduced or self._search.name_of(self._fingerprint)
        self._evidence.advance(issue.key, Progress.TAKEN)
        self._placement.is_urgent = True
        if turn.is_relayed and turn.said and turn.said.outline.speaker:
            self._search.name_first(run, issue.by, turn.said.outline.speaker[:LONGEST_NAME])
        if issue.kind == "output" and not issue.agent and (position := self._search.was_here(run)):
            return run, position
        # With no name and no tools it is a step that checks or rewords an output: a cost, and no hop.
        if name or self._request.tools:
            self._search.hop(run, issue, name)
        return run, self._search.enter(issue, name)

    def _expecting(self, asked: str) -> tuple[list[IssuedToolCall], bool]:
        """The calls that this request fits best, and whether it may as well be another user's."""
        evidence = self._evidence
        expected = [
            each for each in evidence.expected(self._tx) if each[0].session == self._placement.session
        ]
        if not expected:
            return [], False
        text, known = Searched(evidence.keys, asked), self._search.known(self._fingerprint.whole)
        known_as = evidence.digest("agent", known.name) if known.name and not known.begins else None
        fitting: dict[tuple[Strength, int], list[IssuedToolCall]] = {}
        refused = False
        for expectation, row in expected:
            self._search.may_be_called |= bool(expectation.agent)
            held = [
                (task.alone if text.is_only(task.excerpt) else task.wrapped, task.excerpt.size)
                for task in expectation.tasks
                if text.holds(task.excerpt)
            ]
            strength, size = max(held, default=(Strength.FAINT, 0))
            if strength == Strength.FAINT and not (
                expectation.agent == known_as and (held or known.gets_no_task)
            ):
                continue
            if (issue := evidence.opened(row)) and self._fits(issue, strength):
                if strength == Strength.STRONG or self._is_surely_called(issue, known):
                    fitting.setdefault((strength, size), []).append(issue)
                else:
                    refused |= not known.leads and bool(issue.agent)
        # A call that has been taken must not hide one that is still waiting.
        best = max(
            fitting, key=lambda rank: (any(not each.progress for each in fitting[rank]), rank), default=None
        )
        return fitting[best] if best else [], refused

    def _fits(self, issue: IssuedToolCall, strength: Strength) -> bool:
        fingerprint, by, turn = self._fingerprint, issue.by, self._turn
        if not self._search.may_join(issue) or not (turn.is_fresh or issue.kind == "handoff"):
            return False
        if issue.progress and not self._request.is_retry and not self._may_take_again(issue):
            return False
        if issue.kind == "output" and not issue.agent and self._request.continues:
            return False  # a user may well send back what a reply has suggested
        if strength < Strength.STRONG:
            is_elsewhere = issue.thread and self._placement.thread not in (None, issue.thread)
            if is_elsewhere or (issue.progress and not self._request.is_retry) or self._is_another(issue):
                return False
        if self._request.session.is_subagent or turn.is_relayed:
            return fingerprint.whole != by.fingerprint.whole or not turn.is_relayed
        # Another user may be sending the same words just now, but to the agent that runs begin with.
        if fingerprint.whole == by.fingerprint.whole or fingerprint.whole in by.above:
            return False
        if strength == Strength.STRONG:
            is_same = fingerprint.tools and fingerprint.tools == by.fingerprint.tools
            return (
                not is_same
                or issue.agent not in (None, issue.tool)
                or (issue.kind == "output" and bool(self._placement.introduced))
            )
        return issue.tool not in self._request.tools

    def _may_take_again(self, issue: IssuedToolCall) -> bool:
        """A tool may try its agent again, or call a second one. An output goes to each agent once."""
        is_new = self._fingerprint.whole not in self._search.run_of(issue).positions
        return is_new if issue.kind != "tool" or issue.progress == Progress.RETURNED else True

    def _is_another(self, issue: IssuedToolCall) -> bool:
        """It is offered the agent that was chosen, or is not of the team that chose."""
        tools = self._request.tools
        offered = {*tools, *map(conventions.offered_handoff, tools.values())} - {None}
        return issue.agent in offered or (issue.kind == "handoff" and issue.in_team != self._request.is_team)

    def _is_surely_called(self, issue: IssuedToolCall, known: KnownAgent) -> bool:
        """Whether words that another user might send can only have come from this call."""
        if self._turn.is_relayed or self._request.session.is_subagent:
            return True
        if issue.agent is None:
            return not known.begins and not self._search.delegates()
        if known.name:
            return known.name == issue.agent or not known.begins
        introduction = self._request.instruction_text[:200].lower()
        return not known.begins or (not known.leads and issue.agent.lower() in introduction)

    def by_session(self) -> Found | None:
        """A coding agent's sub-agent whose task was not seen, or a call that one of its tools makes."""
        session = self._request.session
        if not session.id or self._search.doubtful or (self._request.tools and not session.is_subagent):
            return None
        rows = (
            row
            for expectation, row in self._evidence.expected(self._tx)
            if expectation.session == self._placement.session
        )
        working = [
            each
            for each in map(self._evidence.opened, rows)
            if each and each.kind == "tool" and self._search.may_join(each)
        ]
        if len({each.run_id for each in working}) != 1:
            return None
        launched = [each for each in working if each.names_agent and not each.progress]
        run, issue = self._search.run_of(working[0]), (launched or working)[0]
        if not (session.is_subagent and self._request.tools):
            return run, self._search.position_after(issue, None)
        name = issue.agent if len({each.agent for each in launched}) == 1 else None
        if launched:
            self._evidence.advance(issue.key, Progress.TAKEN)
            self._search.hop(run, issue, name)
        return run, self._search.position_after(issue, name)
