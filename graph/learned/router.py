"""Deciding a route with a saved router."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

import msgspec

from sluiceway.graph.learned.terms import FAMILIES, normalise, tokens
from sluiceway.store.errors import SluicewayError


class Prediction(msgspec.Struct, frozen=True):
    route: tuple[str, ...]
    """The best guess among the routes that are in scope, however poor it is."""
    confidence: float
    sure: bool


def terms(text: str) -> set[str]:
    return {term for family in FAMILIES.values() for term in family(tokens(normalise(text)))}


class LearnedRouter:
    def __init__(self, saved: dict[str, Any]) -> None:
        self.routes: tuple[tuple[str, ...], ...] = tuple(map(tuple, saved["routes"]))
        self._saved = saved

    @classmethod
    def load(cls, folder: Path) -> Self:
        try:
            return cls(json.loads((folder / "router.json").read_text()))
        except (OSError, ValueError) as error:
            raise SluicewayError(
                f"{folder} holds no router. Make one with `sluiceway router fit`."
            ) from error

    def predict(self, text: str) -> Prediction:
        import numpy as np

        weights = self._saved["weights"]
        scores = np.sum([self._saved["bias"], *(weights[t] for t in terms(text) if t in weights)], axis=0)
        odds = np.exp(scores - scores.max())
        confidence = float(odds.max() / odds.sum())
        return Prediction(self.routes[int(scores.argmax())], confidence, confidence >= 0.8)

    def predict_many(self, texts: Sequence[str]) -> list[Prediction]:
        return [self.predict(text) for text in texts]
