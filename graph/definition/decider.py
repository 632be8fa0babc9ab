"""How a supervisor or a router chooses: it guesses, and while it is unsure it asks the user."""

import functools
import logging
import os
import re
from collections.abc import Awaitable, Callable, Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import msgspec

from sluiceway.graph.codec import as_text, decode, encode
from sluiceway.graph.definition.parts import Part
from sluiceway.graph.errors import GraphError
from sluiceway.graph.execution.concurrency import invoke
from sluiceway.graph.execution.durable import wait_for
from sluiceway.graph.execution.frame import Frame, StepRecorder
from sluiceway.graph.language import say
from sluiceway.graph.learned.router import EarlierTurn, LearnedRouter
from sluiceway.graph.storage.journal import JournalEntry
from sluiceway.store.records.base import Json

log = logging.getLogger(__name__)


class Guess(NamedTuple):
    route: tuple[str, ...]
    confidence: float | None
    sure: bool
    by: str = "router"
    stays: bool | None = None
    fitted_on: bool = False

    def rest(self) -> tuple[tuple[str, ...], float | None] | None:
        """The hint for the level below."""
        return (self.route[1:], self.confidence) if self.route[1:] else None

    async def record(self, span: StepRecorder, place: Frame, snapshot: dict[str, Json]) -> None:
        """Add its first name to the run's route."""
        shown = snapshot if self.stays is None else snapshot | {"stays": self.stays}
        await span.decide(place, self.route[0], self.by, self.confidence, shown, fitted_on=self.fitted_on)


class Decision(NamedTuple):
    guess: Guess | None
    """None where nothing was sure."""
    text: str
    """The request, with the user's answers added."""


class Decider:
    def __init__(
        self,
        name: str,
        choices: dict[str, str],
        parts: Mapping[str, Part],
        learned: str | os.PathLike[str] | None,
        question: str | None,
        max_questions: int,
    ) -> None:
        """`choices` has each one's description, and `parts` what it runs. `learned` is a router's folder."""
        self.choices = choices
        self.max_questions = max_questions
        self._parts = parts
        self._name = name
        self._folder = learned
        self._question = question
        self.router: LearnedRouter | None = None

    def prepare(self, config_folder: Path) -> None:
        if self._folder is None:
            return
        router = LearnedRouter.load(config_folder / self._folder)
        if not any(route[0] in self.choices for route in router.routes):
            raise GraphError(f"The router in {self._folder} knows none of: {', '.join(self.choices)}.")
        if router.is_outdated:
            _warn_of_old_router(config_folder / self._folder)
        self.router = router

    async def decide(
        self,
        frame: Frame,
        span: StepRecorder,
        text: str,
        *,
        among: Collection[str] = (),
        rule: Callable[[], Awaitable[str | None]] | None = None,
        model: Callable[[str], Awaitable[Guess]] | None = None,
        on_answer: Callable[[str], None] | None = None,
    ) -> Decision:
        """The first that is sure of the `rule`, the learned router and the `model`, or else the user."""
        among, latest = among or self.choices, text
        for asked in range(self.max_questions + 1):
            if rule and (ruled := await rule()) in among:
                return Decision(Guess((str(ruled),), None, True, "rule"), text)
            # The words that left it unsure would only blur it.
            guess = await self._predict(frame, latest, in_conversation=not asked)
            if guess and any(step.route[0] not in among for step in self.steps(guess)):
                guess = guess._replace(sure=False)
            if model and not (guess and guess.sure):
                guess = await model(text)
            if guess and guess.sure:
                return Decision(guess, text)
            if asked == self.max_questions:
                break
            turn = frame.child("ask")
            span.conclude(turn, guess.by if guess else "rule", guess.confidence if guess else None)
            question = self._question_for(frame, among)
            latest = as_text(wait_for(turn, "question", self._name, question, any_wording=True).value)
            text = f"{text}\n{latest}"
            if on_answer:
                on_answer(text)
            names = {self._label(name): name for name in among} | {name: name for name in among}
            if named := named_in(latest, names):
                return Decision(Guess((names[named],), None, True, "user"), text)
        return Decision(None, text)

    def steps(self, guess: Guess) -> list[Guess]:
        """A route's choices at this level, each with the names that lead on down from it."""
        steps = [[guess.route[0]]]
        for name in guess.route[1:]:
            if name in self.choices and not self._is_below(steps[-1][0], name):
                steps.append([name])
            else:
                steps[-1].append(name)
        return [guess._replace(route=tuple(each)) for each in steps]

    def _is_below(self, choice: str, name: str) -> bool:
        return choice in self._parts and any(name in each.choices for each in _deciders(self._parts[choice]))

    def _can_run(self, guess: Guess) -> bool:
        """A name that is no choice may be a finer label. One that can open a route is a missing member."""
        opening = {route[0] for route in self.router.routes} if self.router else set()
        return all(
            choice in self.choices
            and all(self._is_below(choice, name) for name in opening.intersection(rest))
            for choice, *rest in (step.route for step in self.steps(guess))
        )

    def _label(self, name: str) -> str:
        """What a user is shown of a choice. Its name is the developer's."""
        return self.choices[name].strip().rstrip(".。") or name.replace("_", " ")

    def _question_for(self, frame: Frame, names: Collection[str]) -> str:
        choices = (self._label(name) for name in names)
        return self._question or say("which", frame.run.start.language, "; ".join(choices))

    async def _predict(self, frame: Frame, text: str, *, in_conversation: bool) -> Guess | None:
        """Journaled even where there is no router, so that adding or refitting one alters no paused run."""
        journal, key = frame.run.journal, frame.child("guess").key
        if recorded := journal.find(key):
            earlier: Guess | None = decode(recorded.value, Guess | None)
            return earlier
        if self._folder is not None and self.router is None:
            raise GraphError("A learned router is loaded only as a node or a member, not through `ctx.run`.")
        guess = None
        if frame.hint and frame.hint[0][0] in self.choices:
            guess = Guess(*frame.hint, sure=True)
        elif self.router:
            guess = await invoke(
                _guess, self.router, text, await _earlier_turns(frame) if in_conversation else ()
            )
            guess = guess._replace(sure=guess.sure and self._can_run(guess))
        journal.note(JournalEntry(key, "branch", msgspec.Raw(encode(guess))))
        return guess


def guesses(entries: Iterable[JournalEntry], *, sure: bool) -> set[str]:
    """The keys at which a learned router was sure, or was not."""
    found = (each for each in entries if each.kind == "branch" and re.search(r"/guess#\d+$", each.key))
    values = {each.key: msgspec.json.decode(each.value) for each in found}
    return {key for key, value in values.items() if isinstance(value, list) and value[2:3] == [sure]}


@functools.cache  # several graphs and versions may share one
def _warn_of_old_router(folder: Path) -> None:
    log.warning(
        "The router in %s was fitted by an earlier release, and is unsure of every message with a negation,"
        " even one that it used to route. Fit it again with `sluiceway router fit`.",
        folder,
    )


def _guess(router: LearnedRouter, text: str, earlier: Sequence[EarlierTurn]) -> Guess:
    found = router.predict(text, earlier)
    fitted_on = router.was_fitted_on(text, [turn.text for turn in earlier])
    return Guess(found.route, found.confidence, found.sure, stays=found.stays, fitted_on=fitted_on)


async def _earlier_turns(frame: Frame) -> list[EarlierTurn]:
    turns: list[EarlierTurn] = []
    for message in await frame.conversation():
        if message["role"] == "user":
            turns.append(EarlierTurn(as_text(message["content"])))
        elif message["role"] == "assistant" and turns:
            turns[-1] = turns[-1]._replace(reply=as_text(message["content"]))
    # A client that keeps the history may have rewritten it, or have had its last turn elsewhere.
    for text, route in await frame.run.past.routes(1) if turns else ():
        if text == turns[-1].text:
            turns[-1] = turns[-1]._replace(route=route)
    return turns


def _deciders(part: Part) -> list[Decider]:
    return [each._decider for each in part._walk() if each._decider]


def named_in(answer: str, members: Collection[str]) -> str | None:
    return next((name for name in members if name.casefold() == answer.strip(" \n.。").casefold()), None)
