"""A graph served as the model `graph/NAME`."""

from sluiceway.gateway.http.wire import Http
from sluiceway.gateway.protocols.model_request import ModelRequest
from sluiceway.policy.identity import Caller
from sluiceway.store.errors import Refusal


async def serve_graph(http: Http, caller: Caller, request: ModelRequest) -> None:
    raise Refusal(501, "not_supported", "Graphs are not served yet.")
