"""Masking for log lines, which belong to no tenant."""

import functools
import logging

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


class MaskingFormatter(logging.Formatter):
    """Masks the finished line, and so the message, its arguments and any traceback."""

    def format(self, record: logging.LogRecord) -> str:
        try:
            return mask_log(super().format(record))
        except Exception:  # logging would print the raw arguments of a record that it cannot format
            return f"{record.levelname}: cannot format the log line from {record.filename}:{record.lineno}"


@functools.cache
def _detector() -> Detector:
    return Detector(PiiSettings())
