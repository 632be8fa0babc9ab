"""Deciding a route with a saved router. Importing this is cheap: numpy and ONNX wait for `load`."""

from pathlib import Path
from typing import TYPE_CHECKING, Self

import msgspec

if TYPE_CHECKING:
    from sluiceway.graph.learned.model import Model


class Prediction(msgspec.Struct, frozen=True):
    route: tuple[str, ...]
    """The best guess among the routes that are in scope, however poor it is."""
    confidence: float
    """The estimated chance that `route` is right."""
    sure: bool


class LearnedRouter:
    """Safe to share between threads. A decision reads a bounded part of its text."""

    def __init__(self, model: "Model") -> None:
        self._model = model
        self.routes = model.settings.routes

    @classmethod
    def load(cls, folder: Path) -> Self:
        from sluiceway.graph.learned.model import Model

        return cls(Model.load(Path(folder)))

    def predict(self, text: str) -> Prediction:
        route, confidence = self._model.decide(text)
        return Prediction(route, confidence, sure=confidence >= self._model.settings.threshold)
