"""The routes that runs should have taken."""

from datetime import datetime

from sluiceway.store.records.base import Record


class Label(Record, kw_only=True):
    table = "label_updates"

    run_id: str
    expected: list[str]
    source: str
    """`feedback`, `terminal`, `console` or `model`. A model's labels are kept apart from people's."""
    labelled_at: datetime
