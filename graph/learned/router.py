"""Deciding a route with a saved router. Importing this is cheap: numpy and ONNX wait for `load`."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, Self

import msgspec

from sluiceway.graph.learned.terms import digests

if TYPE_CHECKING:
    from sluiceway.graph.learned.conversation import Conversation
    from sluiceway.graph.learned.model import Model

EARLIER_TURNS = 8


class EarlierTurn(NamedTuple):
    text: str
    reply: str | None = None
    route: tuple[str, ...] | None = None
    """The route that it took. None where that is not known, as when the client keeps the history."""


class Prediction(msgspec.Struct, frozen=True, omit_defaults=True):
    route: tuple[str, ...]
    """The best guess among the routes that are in scope, however poor it is."""
    confidence: float
    """The estimated chance that `route` is right."""
    sure: bool
    stays: bool | None = None
    """Whether `route` is that of the turn before. None for a first turn."""


class LearnedRouter:
    """Safe to share between threads. A decision reads a bounded part of its text."""

    def __init__(self, model: "Model") -> None:
        self._model = model
        self.routes = model.settings.routes
        self.is_outdated = model.negations is None

    @classmethod
    def load(cls, folder: Path) -> Self:
        from sluiceway.graph.learned.model import Model

        return cls(Model.load(Path(folder)))

    def conversation(self) -> "Conversation":
        from sluiceway.graph.learned.conversation import Conversation

        return Conversation(self._model)

    def predict(self, text: str, earlier: Sequence[EarlierTurn] = ()) -> Prediction:
        """Only the turns from the last one whose route is known bear on the decision."""
        conversation, recent = self.conversation(), earlier[-EARLIER_TURNS:]
        known = max((place for place, turn in enumerate(recent) if turn.route is not None), default=0)
        for turn in recent[known:]:
            if turn.route is None:
                conversation.predict(turn.text)
            conversation.answered(turn.reply, turn.route)
        return conversation.predict(text)

    def was_fitted_on(self, text: str, earlier: Sequence[str] = ()) -> bool:
        """Whether it learned from this input, either alone or after these `earlier` inputs."""
        known = self._model.fitted_on
        *_, in_conversation = digests([*earlier, text])
        return known is not None and any(each in known for each in (in_conversation, *digests([text])))
