"""Metrics, spans and logs for a running gateway."""

import contextlib
import logging
from collections.abc import AsyncIterator
from typing import TYPE_CHECKING

from sluiceway.redaction.logs import MaskingFormatter

if TYPE_CHECKING:
    from sluiceway.gateway.gateway import Gateway


def configure_logging() -> None:
    """Send every logger's lines through the masker."""
    handler = logging.StreamHandler()
    handler.setFormatter(MaskingFormatter("%(asctime)s %(levelname)s %(message)s"))
    logging.basicConfig(handlers=[handler], force=True)
    logging.captureWarnings(True)


class Telemetry:
    def __init__(self, gateway: "Gateway") -> None:
        self._gateway = gateway

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        yield
