"""Turning a fault in masking into a refusal, so that nothing passes unmasked."""

import contextlib
import logging
from collections.abc import Iterator

from sluiceway.store.errors import Refusal
from sluiceway.store.sealing import BrokenSeal

log = logging.getLogger(__name__)

MOST_VALUES = 100_000
"""In one request. Each takes over a kilobyte while it is masked and remembered."""


class TooManyValues(Refusal):
    def __init__(self) -> None:
        message = f"At most {MOST_VALUES:,} personal values can be masked at once. Send the data in parts."
        super().__init__(413, "too_large", message)


@contextlib.contextmanager
def failing_closed(outcome: str = "the request was not sent") -> Iterator[None]:
    try:
        yield
    except TooManyValues:
        raise
    except Exception as error:
        # Any other message may quote the text.
        log.error("Masking failed: %s", error if isinstance(error, BrokenSeal) else type(error).__name__)
        raise Refusal(500, "masking_failed", f"Personal data could not be masked, so {outcome}.") from None
