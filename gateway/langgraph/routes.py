"""The routes behind the LangGraph checkpointer and store. They speak MessagePack, and refuse in JSON."""

from collections.abc import Awaitable, Callable
from typing import TypeVar

import msgspec
from litestar.handlers import BaseRouteHandler

from sluiceway.gateway.attribution.recording import conclude
from sluiceway.gateway.http.memory import PIECE
from sluiceway.gateway.http.routing import route
from sluiceway.gateway.http.wire import Http
from sluiceway.gateway.langgraph import messages
from sluiceway.gateway.langgraph.checkpoints import Checkpoints
from sluiceway.gateway.langgraph.items import Items
from sluiceway.gateway.langgraph.quota import CheckpointQuota
from sluiceway.policy.authority import Authority
from sluiceway.policy.identity import Caller
from sluiceway.policy.state import State
from sluiceway.redaction.redactor import Redactor
from sluiceway.store.errors import bad_request
from sluiceway.store.store import Store

T = TypeVar("T")


class Persistence:
    def __init__(self, store: Store, authority: Authority, redactor: Redactor, state: State) -> None:
        self.store, self.authority, self.state = store, authority, state
        self.checkpoints = Checkpoints(store, authority, redactor)
        self.quota = CheckpointQuota(store, authority)


def _route(
    name: str, kind: type[T], serve: Callable[[Persistence, Caller, T], Awaitable[object]]
) -> BaseRouteHandler:
    decoder = msgspec.msgpack.Decoder(kind)

    async def handle(http: Http, parts: Persistence) -> None:
        """Serves the classes in `sluiceway.integrations.langgraph`, and no other client."""
        caller = await http.identify()
        await parts.authority.count(caller, "state_requests_per_minute")
        body = await http.body()
        try:
            request = decoder.decode(body)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            raise bad_request(f"This route cannot read the body: {error}.") from None
        if isinstance(request, messages.PutCheckpoint | messages.PutWrites):
            await parts.authority.require(caller, "write", request.namespace)  # or a reader could use it up
            await parts.quota.admit(caller, len(body))
        answer = msgspec.msgpack.encode(await serve(parts, caller, request))
        if len(answer) > PIECE:
            await http.reserve(len(answer))
        await http.reply(answer, headers={"content-type": "application/msgpack"})

    return route(f"/v1/langgraph/{name}", "POST")(handle)


async def _store(
    parts: Persistence, caller: Caller, operations: list[messages.Operation]
) -> list[messages.Found]:
    items = Items(parts.store, parts.authority, parts.state, caller)
    return [await items.apply(each) for each in operations]


async def _path(parts: Persistence, caller: Caller, put: messages.PutPath) -> None:
    if caller.run_named and not caller.run_proven:
        nodes = [await parts.authority.label(caller.tenant, each) for each in put.nodes]
        await conclude(parts.store, caller, nodes, put.asked, "failed" if put.has_failed else "done")


ROUTES = [
    _route("put", messages.PutCheckpoint, lambda parts, *asked: parts.checkpoints.put(*asked)),
    _route("writes", messages.PutWrites, lambda parts, *asked: parts.checkpoints.put_writes(*asked)),
    _route("find", messages.FindCheckpoints, lambda parts, *asked: parts.checkpoints.find(*asked)),
    _route("delete", messages.DeleteThread, lambda parts, *asked: parts.checkpoints.delete(*asked)),
    _route("store", list[messages.Operation], _store),
    _route("path", messages.PutPath, _path),
]
