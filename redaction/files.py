"""Masking a text on its own, with no tenant and no run."""

from collections import Counter

from sluiceway.redaction.detector import Detector
from sluiceway.redaction.document import Document
from sluiceway.redaction.known import Known
from sluiceway.redaction.leaves import is_json, positions
from sluiceway.redaction.spans import Span
from sluiceway.store.records.base import Json, Masked


def masked_file(text: str, detector: Detector) -> Masked:
    """The text with numbered placeholders, such as `[EMAIL_1]`. JSON and JSON Lines stay valid."""
    numbers: dict[tuple[str, str], int] = {}
    counts = Counter[str]()

    def spell(kind: str, value: str) -> str:
        if (kind, value) not in numbers:
            counts[kind] += 1
            numbers[kind, value] = counts[kind]
        return f"[{kind}_{numbers[kind, value]}]"

    lines = text.split("\n")
    parts = lines if all(is_json(line) for line in lines if line.strip()) else [text]
    document, spans = _scanned(parts, detector)
    return Masked("\n".join(document.masked(spans, spell)))


def spans_in(text: str, detector: Detector) -> list[Span]:
    """Where the PII is, by code point of the text as it was given."""
    spans = _scanned(text, detector)[1]
    if not spans or not is_json(text):
        return spans
    places = positions(text)
    return [Span(places[start], places[end], kind) for start, end, kind in spans]


def _scanned(value: Json, detector: Detector) -> tuple[Document, list[Span]]:
    document, known = Document(value, detector), Known()
    document.teach(known)
    return document, document.spans(known)
