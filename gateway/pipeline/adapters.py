"""What a protocol is given, and how it is registered."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

from litestar.handlers import BaseRouteHandler

from sluiceway.gateway.http.wire import ServerState
from sluiceway.gateway.pipeline.pipeline import Pipeline
from sluiceway.gateway.upstreams.client import Upstreams
from sluiceway.gateway.upstreams.peers import Peers
from sluiceway.metering.ledger import Ledger
from sluiceway.policy.authority import Authority
from sluiceway.policy.ownership import Ownership
from sluiceway.redaction.redactor import Redactor
from sluiceway.store.store import Store


class Core(NamedTuple):
    store: Store
    authority: Authority
    ownership: Ownership
    redactor: Redactor
    ledger: Ledger
    upstreams: Upstreams
    pipeline: Pipeline
    server: ServerState
    peers: Peers


class Adapter(ABC):
    """It makes a `ParsedRequest` of each request, and hands that to the pipeline."""

    def __init__(self, core: Core) -> None:
        self.core = core

    @abstractmethod
    def configure(self, config: Any) -> None:
        """Take its own sections of the config, at the start and after each edit."""

    def forget(self) -> None:  # noqa: B027
        """Drop any text that is held in memory, after an erasure."""

    async def close(self) -> None:  # noqa: B027
        """End whatever it has started."""


class Registration(NamedTuple):
    adapter: type[Adapter]
    routes: Sequence[BaseRouteHandler]
