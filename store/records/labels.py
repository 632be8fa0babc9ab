"""The routes that runs should have taken."""

from datetime import datetime

from sluiceway.store.records.base import Record

BY_MODEL = "model"
"""The source of labels that a model proposed. They are kept apart from people's."""


class Label(Record, kw_only=True):
    table = "label_updates"

    run_id: str
    expected: list[str]
    source: str
    """`feedback`, `terminal`, `console`, `file` or `model`."""
    labelled_at: datetime
