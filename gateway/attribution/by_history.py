"""Finding the run of a conversation that goes on, by what its history shows of earlier replies."""

from collections.abc import Callable, Sequence

from sluiceway.gateway.attribution import conventions
from sluiceway.gateway.attribution.excerpts import Searched
from sluiceway.gateway.attribution.issuing import (
    EXPECTED_SECONDS,
    LONGEST_ECHO,
    OWN_WORDS,
    RETURNED,
    SAID,
    gist,
)
from sluiceway.gateway.attribution.runs import (
    NO_HOP,
    AgentPosition,
    Hop,
    IssuedToolCall,
    NewHop,
    Progress,
    Run,
)
from sluiceway.gateway.attribution.search import Found, Search, narrowed
from sluiceway.policy.model import LONGEST_NAME

IDS_READ = 32
RETURN_SECONDS = 30
SUMMARY_SECONDS = 600
"""How long a model may take to summarise a history."""


class ByHistory:
    def __init__(self, search: Search) -> None:
        self._search, self._tx, self._placement = search, search.tx, search.placement
        self._evidence, self._request = search.placement.evidence, search.placement.request
        self._turn, self._fingerprint = self._request.turn, search.placement.fingerprint

    def answer_calls(self, run_id: str | None) -> IssuedToolCall | None:
        """Close the calls whose results the request ends with, in this run or in any. Returns one."""
        self._search.named = run_id
        issued = list(self._issued(self._turn.awaited[:IDS_READ]).values())
        for each in issued:
            self._evidence.close(each.key)
        return issued[0] if len({each.run_id for each in issued}) == 1 else None

    def by_id(self) -> Found | None:
        turn = self._turn
        if turn.asked is None and (previous := self._request.previous_response):
            for response in self._evidence.by_handles(self._tx, [self._evidence.digest("id", previous)])[:1]:
                self._search.named = self._search.named or response.run_id
        issued = self._issued(turn.awaited[:IDS_READ])
        if turn.awaited and not (issued or self._search.doubtful) and self._is_anothers(turn.awaited[0]):
            self._search.doubtful = AgentPosition(self._fingerprint)
            return None
        is_loop = issued and all(each.kind == "tool" and self._resembles(each) for each in issued.values())
        if not is_loop:
            issued |= self._issued([each for each in turn.ids[:IDS_READ] if each not in turn.awaited])
        if len({each.run_id for each in issued.values()}) > 1:
            # A counted id in the older history may be another run's too. The latest results decide.
            latest = {each.run_id for key, each in issued.items() if key in turn.awaited}
            issued = {
                key: each
                for key, each in issued.items()
                if {each.run_id} == latest or not conventions.is_counted(key)
            }
            if len({each.run_id for each in issued.values()}) != 1:
                self._search.doubtful = AgentPosition(self._fingerprint)
                return None
        if not issued or (self._search.doubtful and turn.awaited and turn.awaited[0] not in issued):
            return None
        awaited = [key for key in issued if key in turn.awaited]
        return self._continue(issued, awaited, turn.result)

    def by_step(self) -> Found | None:
        """A history whose ids are missing, or in its text, or not those that the model gave."""
        turn, asked = self._turn, self._placement.asked
        if self._search.doubtful or not (asked and (turn.observed or turn.awaited)):
            return None
        candidates = [
            each
            for each in self._evidence.open_after(self._tx, asked)
            if each.kind != "answer" and each.step == turn.steps and self._search.may_join(each)
        ]
        if signatures := self._signatures():
            candidates = [each for each in candidates if each.signature in signatures]
        return self._answering(candidates)

    def by_call(self) -> Found | None:
        """Such a history after it was trimmed or summarised, so that only its last call is as it was."""
        turn = self._turn
        has_own_id = not all(map(conventions.is_counted, turn.awaited))
        if (self._search.doubtful and has_own_id) or not (turn.observed or turn.awaited):
            return None
        signatures = list(self._signatures())[:IDS_READ]
        pending = self._evidence.pending(self._tx, signatures, of_anyone=False) if signatures else []
        return self._answering(list(filter(self._search.may_join, pending)))

    def by_summary(self) -> Found | None:
        """A history of which only a summary is left goes on from the last reply in its conversation."""
        placement, evidence = self._placement, self._evidence
        if self._search.named or not self._turn.ends_in_summary:
            return None
        rows = evidence.expected(self._tx, SUMMARY_SECONDS)
        issued = (evidence.opened(row) for each, row in rows if each.session == placement.session)
        waiting = [
            each
            for each in issued
            if each and each.kind != "answer" and each.thread == placement.thread
            if self._is_alike(each) or (each.kind == "output" and each.by.fingerprint.tools)
        ]
        if not (waiting and (placement.thread or placement.caller.user_id)):
            # It may be any user's, so it takes a lone run's caps and is no part of it.
            placement.equal_calls = waiting if len({each.run_id for each in waiting}) == 1 else []
            return None
        # The call that asked for the summary may have begun a run of its own, after the one that waits.
        issue, *earlier = sorted(waiting, key=lambda each: -each.at)
        if (issue.kind, issue.step) == ("output", 1) and earlier and earlier[0].kind == "tool":
            issue = earlier[0]
        evidence.close(issue.key)
        run = self._search.run_of(issue)
        return run, self._returning(run)

    def by_prompt(self) -> Found | None:
        """A loop that adds each step to its one message."""
        if not (self._request.is_one_prompt and self._turn.asked):
            return None
        evidence, prompt = self._evidence, Searched(self._evidence.keys, self._turn.asked)
        rows = (
            row
            for each, row in evidence.expected(self._tx)
            if each.tasks and prompt.holds(each.tasks[0].excerpt)
        )
        issued = filter(None, map(evidence.opened, rows))
        candidates = [each for each in issued if self._resembles(each) and self._search.may_join(each)]
        if not (candidates and (issue := self._choose(candidates, is_awaited=True))):
            return None
        evidence.close(issue.key)
        self._placement.is_urgent = True
        return self._search.run_of(issue), issue.by

    def by_answer(self) -> Found | None:
        """A member's answer, in a history that shows no id of the way there."""
        said, evidence = self._turn.said, self._evidence
        if not (said and self._turn.asked) or (self._turn.awaited and self._search.doubtful):
            return None
        answers = evidence.by_handles(self._tx, [evidence.digest("id", SAID + said.text().strip())])
        asked = evidence.keys.digest("input", self._turn.asked)
        candidates = [
            each
            for each in answers
            if each.is_open and each.at > evidence.now - RETURN_SECONDS and self._search.may_join(each)
            # A member that was sent a task of its own may return to the task, or to the run's input.
            if each.key.asked == self._placement.asked or self._search.run_of(each).input_digest == asked
        ]
        if not (candidates and (issue := self._choose(candidates, is_awaited=True))):
            return None
        evidence.close(issue.key)
        self._placement.is_urgent = True
        run = self._search.run_of(issue)
        if speaker := said.outline.speaker:
            self._name_speaker(run, issue, speaker[:LONGEST_NAME])
        if self._turn.is_relayed and not self._search.was_here(run):  # the team's next speaker
            name = self._search.name_of(self._fingerprint)
            self._search.hop(run, issue, name)
            return run, self._search.enter(issue, name)
        return run, self._returning(run)

    def _answering(self, candidates: list[IssuedToolCall]) -> Found | None:
        # The same words in another application are not this conversation.
        candidates = [
            each for each in candidates if each.is_open and (each.kind == "handoff" or self._is_alike(each))
        ]
        if not (candidates and (chosen := self._choose(candidates, is_awaited=True))):
            return None
        self._placement.is_urgent, observed = True, self._turn.observed
        issued = {each.key.entry: each for each in candidates if each.call_id == chosen.call_id}
        return self._continue(issued, list(issued), lambda _: observed.text() if observed else "")

    def _is_anothers(self, call_id: str) -> bool:
        return bool(self._evidence.by_handles(self._tx, [self._evidence.digest("id", call_id)]))

    def _issued(self, ids: Sequence[str]) -> dict[str, IssuedToolCall]:
        """Some servers number their ids from 0 in every reply. The user's message then tells runs apart."""
        evidence, placement, found = self._evidence, self._placement, {}
        handles = {each: evidence.digest("id", each) for each in ids}
        counted = set(filter(conventions.is_counted, ids))
        rows = evidence.by_handles(self._tx, [handles[each] for each in counted], placement.asked)
        rows += evidence.by_handles(self._tx, [handles[each] for each in ids if each not in counted])
        rows = list(filter(self._search.may_join, rows))
        for call_id, handle in handles.items():
            candidates = [each for each in rows if each.key.handle == handle]
            is_awaited = call_id in self._turn.awaited
            if is_awaited and candidates and (call_id in counted or len(candidates) > 1):
                placement.is_urgent = True  # or the next run with this id would find two that are open
            if candidates and (issue := self._choose(candidates, is_awaited)):
                found[call_id] = issue
        return found

    def _choose(self, candidates: list[IssuedToolCall], is_awaited: bool) -> IssuedToolCall | None:
        """Of calls that are alike so far, the one that this request answers."""
        if len({each.run_id for each in candidates}) > 1:
            candidates = narrowed(candidates, lambda each: each.key.asked == self._placement.asked)
            candidates = self._search.by_callers_ids(candidates)
            if not is_awaited:
                return candidates[0] if len({each.run_id for each in candidates}) == 1 else None
            signatures = self._signatures()
            shown = Searched(self._evidence.keys, "\n".join(each.text() for each in self._turn.last_reply))
            candidates = narrowed(candidates, lambda each: each.signature in signatures)
            candidates = narrowed(candidates, lambda each: each.step == self._turn.steps)
            candidates = narrowed(candidates, lambda each: each.is_open or self._request.is_retry)
            best = max(sum(map(shown.holds, each.wording)) for each in candidates)
            candidates = narrowed(candidates, lambda each: sum(map(shown.holds, each.wording)) == best)
            candidates = narrowed(candidates, lambda each: each.kind == "handoff" or self._resembles(each))
            candidates = narrowed(candidates, lambda each: each.progress != Progress.TAKEN)
        chosen = candidates[0] if len({each.run_id for each in candidates}) == 1 else self._one_of(candidates)
        if is_awaited and chosen.is_open:
            self._placement.claim = self._placement.claim or chosen
        return chosen

    def _one_of(self, equal: list[IssuedToolCall]) -> IssuedToolCall:
        """Each goes on once, so that none leaves its budget. They may swap, so their routes are unknown."""
        placement = self._placement
        context = placement.input_digests()[1]
        equal = narrowed(equal, lambda each: placement.claim and each.run_id == placement.claim.run_id)
        equal = narrowed(equal, lambda each: each.by.fingerprint == self._fingerprint)
        equal = narrowed(equal, lambda each: self._search.run_of(each).context_digest == context)
        equal = narrowed(equal, lambda each: each.is_open)
        # One that is old, or often passed over, may have been abandoned.
        chosen = max(equal, key=lambda each: (-each.doubts * each.is_open, each.key.entry))
        if len({each.run_id for each in equal}) > 1:
            for each in [each for each in equal if each.is_open] or [chosen]:
                self._evidence.doubt(each.key, EXPECTED_SECONDS["tool"])
                placement.fragments.append(each.run_id)
        placement.is_urgent = True
        return chosen

    def _signatures(self) -> set[str]:
        calls = (part for each in self._turn.last_reply for part in each.parts() if part.kind == "tool_call")
        return {self._evidence.signature(each.name, each.arguments()) for each in calls}

    def _continue(
        self, issued: dict[str, IssuedToolCall], awaited: list[str], result_of: Callable[[str], str | None]
    ) -> Found:
        run, handed_to = self._search.run_of(next(iter(issued.values()))), None
        for key, issue in issued.items():
            if speaker := self._turn.speaker(key):
                self._search.name_first(run, issue.by, speaker[:LONGEST_NAME])
            if not (key in awaited or (issue.is_open and self._turn.answer_to(key))):
                continue
            # A coding agent's sub-agent may start after the tool that launched it has answered.
            if issue.is_open and not (self._placement.session and issue.names_agent and not issue.progress):
                self._evidence.close(issue.key)
            if issue.kind == "tool" and self._resembles(issue):
                self._learn_from_result(issue, key)
            elif name := self._handoff(issue, result_of(key)):
                if issue.progress == Progress.WAITING and issue.by.fingerprint.tools:
                    self._search.learn(issue.by.fingerprint.tools, keeps_ids=True)
                self._search.hop(run, issue, name)
                handed_to = handed_to or ((issue, name) if key in awaited else None)
            elif issue.key.entry in run.hops and issue.kind != "tool" and key in awaited:
                self._search.hop(run, issue, NO_HOP)
        if handed_to:
            return run, self._search.enter(*handed_to)
        # A tool's result goes back to the agent that called the tool.
        callers = (issued[key].by for key in awaited if self._is_alike(issued[key]))
        return run, next(callers, None) or self._returning(run)

    def _handoff(self, issue: IssuedToolCall, result: str | None) -> str | None:
        if result is None or conventions.was_ignored(result):
            return None
        announced = conventions.announced_handoff(result)
        if issue.kind == "handoff":
            return announced or (issue.agent if self._fingerprint != issue.by.fingerprint else None)
        return announced or conventions.named_by(issue.tool, conventions.HANDOFF)

    def _learn_from_result(self, issue: IssuedToolCall, key: str) -> None:
        """A tool has called an agent if its result is the answer of a conversation that began meanwhile."""
        message = self._turn.answer_to(key)
        if issue.progress or issue.doubts or not issue.is_open:
            return
        answers = []
        if (
            message
            and len(message.raw) < LONGEST_ECHO
            and len(echo := gist(self._turn.result(key))) >= OWN_WORDS
        ):
            found = self._evidence.by_handles(self._tx, [self._evidence.digest("id", RETURNED + echo)])
            answers = [each for each in found if each.at > issue.at and each.run_id != issue.run_id]
        if answers and issue.agent:
            self._search.hop(self._search.run_of(issue), issue, issue.agent)
            self._search.learn_name(answers[0].by.fingerprint, issue.agent)
            self._search.learn(answers[0].by.fingerprint.whole, begins=False, gets_no_task=True)
            self._placement.fragments += [each.run_id for each in answers if len(answers) == 1]
        elif issue.names_agent and not self._placement.session:
            self._search.hop(self._search.run_of(issue), issue, None)

    def _resembles(self, issue: IssuedToolCall) -> bool:
        return self._fingerprint.whole == issue.by.fingerprint.whole or issue.tool in self._request.tools

    def _is_alike(self, issue: IssuedToolCall) -> bool:
        """An agent may be given no tools when it is asked to sum their results up."""
        return self._resembles(issue) or (
            issue.kind == "tool" and issue.by.brief == self._request.brief != ""
        )

    def _returning(self, run: Run) -> AgentPosition:
        """The position of an agent that nobody handed to, such as a supervisor whose member has finished."""
        if position := self._search.was_here(run):
            return position
        name = self._search.name_of(self._fingerprint)
        return self._search.position(name, (name,) if name else ())

    def _name_speaker(self, run: Run, answer: IssuedToolCall, name: str) -> None:
        """An agent that took its turn unnamed is named when its words are relayed."""
        self._search.name_first(run, answer.by, name)
        if answer.by.parent_id and answer.by.name is None:
            self._search.learn_name(answer.by.fingerprint, name)
            for entry, hop in run.hops.items():
                if hop.name is None and hop.call_id == answer.by.parent_id:
                    self._placement.hops.append(NewHop(run.id, entry, Hop(name, hop.call_id)))
