"""What people say of runs: the routes that they should have taken, and scores."""

from datetime import datetime

from sluiceway.store.records.base import Record

BY_MODEL = "model"
"""The source of labels that a model proposed. They are kept apart from people's."""


class Label(Record, kw_only=True):
    table = "label_updates"

    run_id: str
    expected: list[str] | None
    """None removes the run's label."""
    source: str
    """`feedback`, `terminal`, `console`, `file` or `model`."""
    labelled_at: datetime


class Score(Record, kw_only=True):
    """It says what the run was when it was scored, so that a report on scores need not look for the runs."""

    table = "score_updates"

    run_id: str
    score: float
    comment_id: str | None = None
    """The step id of the snapshot that holds the comment."""
    graph: str | None = None
    version: str | None = None
    route: list[str] | None = None
    agents: list[str] = []
    scored_at: datetime
