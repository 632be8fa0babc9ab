"""Masking for log lines, which belong to no tenant."""

import functools

from sluiceway.redaction.detector import Detector
from sluiceway.redaction.document import Document
from sluiceway.redaction.placeholders import UPSTREAM_PLACEHOLDER
from sluiceway.redaction.settings import PiiSettings
from sluiceway.redaction.threads import WouldBlock
from sluiceway.store.records.base import Masked

WITHHELD = Masked("[text withheld: masking failed]")


def mask_log(text: str, *, wait: bool = True) -> Masked:
    """The text with a bare type, such as `[EMAIL]`, for each value.

    A name model's guesses stay, as they are more often the names of agents and libraries.
    It raises only `WouldBlock`, and only if it may not `wait`.
    """
    try:
        document = Document(text, _detector(), wait=wait)
        masked = document.masked(document.sure, lambda kind, value: f"[{kind}]")
        return Masked(UPSTREAM_PLACEHOLDER.sub(r"[\1]", masked))
    except WouldBlock:
        raise
    except Exception:
        return WITHHELD


@functools.cache
def _detector() -> Detector:
    return Detector(PiiSettings())
