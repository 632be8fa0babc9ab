"""Fitting a router to labelled inputs."""

import json
from collections.abc import Sequence
from pathlib import Path

import msgspec

from sluiceway.evals.label_files import LabelRow
from sluiceway.graph.learned.router import terms
from sluiceway.store.errors import SluicewayError


class FitReport(msgspec.Struct, frozen=True, kw_only=True):
    examples: int
    routes: int


def fit_router(
    rows: Sequence[LabelRow], out: Path, *, encoder: str | None = None, out_of_scope: str | None = None
) -> FitReport:
    from sklearn.feature_extraction.text import CountVectorizer
    from sklearn.linear_model import LogisticRegression

    if encoder:
        raise SluicewayError("This version cannot fit with an encoder.")
    rows = [row for row in rows if row.expected != (out_of_scope,)]
    routes = sorted({row.expected for row in rows})
    if len(routes) < 2:
        raise SluicewayError("A router needs examples of at least two routes.")
    counter = CountVectorizer(analyzer=terms)
    counts = counter.fit_transform([row.input or "" for row in rows])
    model = LogisticRegression().fit(counts, [routes.index(row.expected) for row in rows])
    pad = [0.0] * (len(routes) == 2)
    weights = {term: pad + model.coef_[:, at].tolist() for term, at in counter.vocabulary_.items()}
    out.mkdir(parents=True, exist_ok=True)
    saved = {"routes": routes, "weights": weights, "bias": pad + model.intercept_.tolist()}
    (out / "router.json").write_text(json.dumps(saved))
    return FitReport(examples=len(rows), routes=len(routes))
