"""Masking for log lines, which belong to no tenant."""

import functools

from sluiceway.redaction.detector import Detector
from sluiceway.redaction.document import Document
from sluiceway.redaction.placeholders import UPSTREAM_PLACEHOLDER
from sluiceway.redaction.settings import PiiSettings
from sluiceway.store.records.base import Masked

WITHHELD = Masked("[text withheld: masking failed]")


def mask_log(text: str) -> Masked:
    """The text with a bare type, such as `[EMAIL]`, for each value. It never raises."""
    try:
        document = Document(text, _detector())
        masked = document.masked(document.detected, lambda kind, value: f"[{kind}]")
        return Masked(UPSTREAM_PLACEHOLDER.sub(r"[\1]", masked))
    except Exception:
        return WITHHELD


@functools.cache
def _detector() -> Detector:
    return Detector(PiiSettings())
