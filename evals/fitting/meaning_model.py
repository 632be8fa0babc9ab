"""Training the kernel model on sentence embeddings."""

import numpy as np
from scipy import linalg
from threadpoolctl import threadpool_limits  # type: ignore[import-untyped]

from sluiceway.graph.learned.scorers import Floats, Integers, MeaningScorer, centred, nearness

# Memory grows with the square of the examples (1 GB here), and the time of a decision in step with them.
MAX_EXAMPLES = 16_000
DIMENSIONS = 192
RIDGE = 0.05


def even_sample(labels: Integers, limit: int = MAX_EXAMPLES) -> Integers:
    """At most `limit` rows. Only the commonest routes lose any."""
    turn = np.zeros(len(labels), np.int64)
    random = np.random.default_rng(0)
    for label in np.unique(labels):
        members = np.flatnonzero(labels == label)
        turn[members] = random.permutation(len(members))
    return np.sort(np.argsort(turn, kind="stable")[:limit])


def fit_meaning(embeddings: Floats, labels: Integers, columns: int) -> MeaningScorer:
    sample = even_sample(labels)
    centre = embeddings[sample].mean(axis=0)
    points = centred(embeddings[sample], centre)
    # On a busy machine, BLAS's threads spend a second waiting for each other over this small problem.
    with threadpool_limits(1):
        axes = np.ascontiguousarray(np.linalg.eigh(points.T @ points)[1][:, -DIMENSIONS:].T)
    points = points @ axes.T
    kernel = nearness(points @ points.T.copy())
    kernel[np.diag_indices_from(kernel)] += RIDGE
    # The transpose is the same matrix in the order that LAPACK can factor without a copy.
    factor = linalg.cho_factor(kernel.T, overwrite_a=True, check_finite=False)
    votes = linalg.cho_solve(factor, np.eye(columns, dtype=np.float32)[labels[sample]], check_finite=False)
    return MeaningScorer(centre, axes, points, np.ascontiguousarray(votes.T))


def score_many(scorer: MeaningScorer, embeddings: Floats) -> Floats:
    points = centred(embeddings, scorer.centre) @ scorer.axes.T
    chunks = np.array_split(points, 1 + len(points) // 1000)
    return np.vstack([nearness(chunk @ scorer.examples.T) @ scorer.votes.T for chunk in chunks])
