"""The two models that score routes, and how scores become a confidence. Fitting shares this arithmetic.

A score has one column per route, and a last one for "out of scope" if there were examples of that.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from sluiceway.graph.learned.terms import FAMILY_SHIFT, count_terms

Floats = NDArray[np.floating[Any]]
Integers = NDArray[np.integer[Any]]
Flags = NDArray[np.bool_]

KERNEL_SHARPNESS = 2.0
OWN_SCORE_WEIGHT = 0.3


@dataclass(frozen=True)
class TermCounts:
    terms: Integers
    repeats: Floats

    @classmethod
    def of(cls, normalised: str, families: Iterable[str]) -> Self:
        counts = count_terms(normalised, families)
        return cls(np.fromiter(counts, np.int64), np.fromiter(counts.values(), np.float32))


@dataclass(frozen=True)
class Vocabulary:
    terms: Integers
    """Sorted."""
    rarity: Floats
    """Each term's inverse document frequency."""

    def weigh(self, text: TermCounts) -> tuple[Integers, Floats]:
        """The places of a text's known terms, and their TF-IDF weights, of unit length in each family."""
        places = np.minimum(np.searchsorted(self.terms, text.terms), len(self.terms) - 1)
        known = self.terms[places] == text.terms
        family = text.terms >> FAMILY_SHIFT
        # Unknown terms count towards the length, so unfamiliar text scores low on every route.
        weights = (1 + np.log(text.repeats)) * np.where(known, self.rarity[places], self._unknown_rarity)
        weights /= np.sqrt(np.bincount(family, weights**2))[family]
        return places[known], weights[known]

    @cached_property
    def _unknown_rarity(self) -> float:
        return float(self.rarity.max())


@dataclass(frozen=True)
class TermScorer:
    """A linear model on terms. Most terms bear on few routes, so its matrix is kept as sparse rows."""

    starts: Integers
    columns: Integers
    values: Floats

    def score(self, places: Integers, weights: Floats, width: int) -> Floats:
        lengths = self.starts[places + 1] - self.starts[places]
        cells = np.repeat(self.starts[places] - lengths.cumsum() + lengths, lengths) + np.arange(
            lengths.sum()
        )
        scores = np.bincount(self.columns[cells], self.values[cells] * np.repeat(weights, lengths), width)
        return scores.astype(np.float64)


@dataclass(frozen=True)
class MeaningScorer:
    """Kernel ridge regression on sentence embeddings: each example votes by how near it is."""

    centre: Floats
    axes: Floats
    """A row for each principal direction that is kept."""
    examples: Floats
    votes: Floats
    """A row for each route, and a column for each example."""

    def score(self, embedding: Floats) -> Floats:
        # vecdot stays on this thread, where a matrix product would wake BLAS's pool for every decision.
        point = np.vecdot(self.axes, centred(embedding, self.centre))
        scores: Floats = np.vecdot(self.votes, nearness(np.vecdot(self.examples, point)))
        return scores


def centred(embeddings: Floats, centre: Floats) -> Floats:
    moved = embeddings - centre
    unit: Floats = moved / np.maximum(np.linalg.norm(moved, axis=-1, keepdims=True), 1e-9)
    return unit


def nearness(cosines: Floats) -> Floats:
    """Works in place, since in fitting this matrix takes most of the memory."""
    cosines -= 1
    cosines *= KERNEL_SHARPNESS
    return np.exp(cosines, out=cosines)


def best_and_evidence(scores: Floats, routes: int) -> tuple[Integers, Floats]:
    """For each row, the best route in scope, and how strongly the scores point to it.

    Its lead over the runner-up tells right from wrong; its own score tells familiar from off-topic.
    """
    rows, best = np.arange(len(scores)), scores[:, :routes].argmax(axis=1)
    others = scores.copy()
    others[rows, best] = -np.inf
    return best, (1 + OWN_SCORE_WEIGHT) * scores[rows, best] - others.max(axis=1)


def confidence(evidence: Floats, slope: float, intercept: float) -> Floats:
    """The logistic curve, in a form that cannot overflow."""
    chance: Floats = (1 + np.tanh((slope * evidence + intercept) / 2)) / 2
    return chance
