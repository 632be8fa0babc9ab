"""Order lookup, as an a2a-sdk server. It holds no key: it calls its model and tools with a run token."""

import contextlib
from collections.abc import AsyncIterator

import aiohttp
import msgspec
from a2a.helpers import new_text_message
from a2a.server.agent_execution import AgentExecutor, RequestContext
from a2a.server.events import EventQueue
from a2a.server.request_handlers import DefaultRequestHandler
from a2a.server.routes import create_agent_card_routes, create_jsonrpc_routes
from a2a.server.tasks import InMemoryTaskStore
from a2a.types import AgentCapabilities, AgentCard, AgentInterface, AgentSkill
from a2a.utils.errors import InternalError, TaskNotCancelableError
from starlette.applications import Starlette

from sluiceway.conversation.values import Object
from sluiceway.demo.shop import REVISION
from sluiceway.integrations.a2a import Run
from sluiceway.store.records.base import new_id

INSTRUCTION = "Say where the order's parcel is, in the customer's language, and repeat any delivery note."


class OrderLookup(AgentExecutor):
    def __init__(self, gateway: str, http: aiohttp.ClientSession) -> None:
        self._gateway = gateway
        self._http = http

    async def execute(self, context: RequestContext, event_queue: EventQueue) -> None:
        run = Run(context, self._gateway)
        offers = [_offer(each) for each in (await self._shop(run, "tools/list"))["tools"]]
        messages: list[Object] = [
            {"role": "system", "content": INSTRUCTION},
            {"role": "user", "content": context.get_user_input()},
        ]
        while True:  # no limit of its own, so that only the gateway's caps end a loop
            asked = {"model": "fast", "messages": messages, "tools": offers}
            reply = (await self._post(run, "/v1/chat/completions", asked))["choices"][0]["message"]
            if not reply.get("tool_calls"):
                return await event_queue.enqueue_event(new_text_message(reply.get("content") or ""))
            messages += [reply, *[await self._use(run, call) for call in reply["tool_calls"]]]

    async def cancel(self, context: RequestContext, event_queue: EventQueue) -> None:
        raise TaskNotCancelableError

    async def _use(self, run: Run, call: Object) -> Object:
        name, arguments = call["function"]["name"], msgspec.json.decode(call["function"]["arguments"])
        result = await self._shop(run, "tools/call", name=name, arguments=arguments)
        return {"role": "tool", "tool_call_id": call["id"], "content": result["content"][0]["text"]}

    async def _shop(self, run: Run, method: str, **params: object) -> Object:
        message = {"jsonrpc": "2.0", "id": new_id("rpc"), "method": method, "params": params}
        return dict((await self._post(run, "/mcp/shop", message))["result"])

    async def _post(self, run: Run, path: str, body: Object) -> Object:
        headers = {"authorization": f"Bearer {run.token}", "mcp-protocol-version": REVISION}
        async with self._http.post(run.gateway + path, json=body, headers=headers) as response:
            if not response.ok:
                raise InternalError(f"Its call to {path} was answered with {response.status}.")
            return dict(await response.json())


def _offer(tool: Object) -> Object:
    function = {"name": tool["name"], "description": tool["description"], "parameters": tool["inputSchema"]}
    return {"type": "function", "function": function}


def a2a_app(gateway: str, http: aiohttp.ClientSession, url: str) -> Starlette:
    card = AgentCard(
        name="order_lookup",
        description="Says where an order's parcel is.",
        version="1",
        supported_interfaces=[AgentInterface(url=url, protocol_binding="JSONRPC", protocol_version="1.0")],
        capabilities=AgentCapabilities(),
        default_input_modes=["text/plain"],
        default_output_modes=["text/plain"],
        skills=[AgentSkill(id="track", name="Track", description="Finds a parcel.", tags=["shop"])],
    )
    handler = DefaultRequestHandler(OrderLookup(gateway, http), InMemoryTaskStore(), card)

    @contextlib.asynccontextmanager
    async def lifespan(_: Starlette) -> AsyncIterator[None]:
        yield
        await handler.aclose()

    routes = [*create_agent_card_routes(card), *create_jsonrpc_routes(handler, "/")]
    return Starlette(routes=routes, lifespan=lifespan)
