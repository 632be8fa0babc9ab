"""Fictional customers' messages. A model wrote and labelled them, and no text is in both files."""

from pathlib import Path

from sluiceway.evals.labels.files import LabelRow, read_labels


def customers() -> list[LabelRow]:
    """What the demo sends, and scores."""
    return read_labels(Path(__file__).with_name("customers.jsonl"))


def training() -> list[LabelRow]:
    """What the router is fitted on. An empty route marks a message that it should leave to the model."""
    return read_labels(Path(__file__).with_name("training.jsonl"))
