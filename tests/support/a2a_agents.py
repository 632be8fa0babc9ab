"""Agents built on a2a-sdk, on real sockets. Only what each does with a message is scripted."""

import asyncio
import contextlib
import itertools
import socket

import httpx
import uvicorn
from a2a.client import ClientConfig, create_client
from a2a.client.card_resolver import parse_agent_card
from a2a.helpers import new_task_from_user_message, new_text_message
from a2a.server.agent_execution import AgentExecutor
from a2a.server.request_handlers import DefaultRequestHandler
from a2a.server.routes import create_agent_card_routes, create_jsonrpc_routes, create_rest_routes
from a2a.server.tasks import (
    BasePushNotificationSender,
    InMemoryPushNotificationConfigStore,
    InMemoryTaskStore,
    TaskUpdater,
)
from a2a.types import (
    AgentCapabilities,
    AgentCard,
    AgentInterface,
    AgentSkill,
    ListTasksRequest,
    Part,
    Role,
    SendMessageRequest,
)
from starlette.applications import Starlette

DIALECTS = [(binding, version) for version in ("1.0", "0.3") for binding in ("JSONRPC", "HTTP+JSON")]
V1 = {"a2a-version": "1.0"}

_numbers = itertools.count(1)


class Turn(TaskUpdater):
    """One message to an agent, with the means to answer it."""

    def __init__(self, context, queue):
        super().__init__(queue, context.task_id, context.context_id)
        self.context = context
        self.text = context.get_user_input()
        self.headers = context.call_context.state["headers"]
        self.token = self.headers.get("x-sluiceway-token")

    async def answer(self, text, piece=None):
        piece = piece or len(text)
        for at in range(0, len(text), piece):
            parts, last = [Part(text=text[at : at + piece])], at + piece >= len(text)
            await self.add_artifact(parts, artifact_id="answer", append=at > 0, last_chunk=last)
        await self.complete()

    def say(self, text):
        return self.new_agent_message([Part(text=text)])


async def echo(turn):
    await turn.answer(f"You said: {turn.text}")


class Agent(AgentExecutor):
    """Serves JSON-RPC at /inner/rpc and REST at /inner/rest, in 1.0 and 0.3."""

    def __init__(self, behave=echo, *, dialects=DIALECTS, streaming=True, push=True):
        self.behave = behave
        self.turns = []
        self.paths = []
        """Of every request but those for its card."""
        self.cancelled = []
        self.socket = socket.create_server(("127.0.0.1", 0))
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # or each reply waits 40 ms
        self.url = f"http://127.0.0.1:{self.socket.getsockname()[1]}"
        paths = {"JSONRPC": "/inner/rpc", "HTTP+JSON": "/inner/rest"}
        listed = [
            AgentInterface(url=self.url + paths[binding], protocol_binding=binding, protocol_version=version)
            for binding, version in dialects
        ]
        self.card = AgentCard(
            name="Inner",
            description="Helps.",
            version="1",
            documentation_url=f"{self.url}/docs",
            supported_interfaces=[
                *listed,
                AgentInterface(url=self.url[7:], protocol_binding="GRPC", protocol_version="1.0"),
            ],
            capabilities=AgentCapabilities(
                streaming=streaming, push_notifications=push, extended_agent_card=True
            ),
            default_input_modes=["text/plain"],
            default_output_modes=["text/plain"],
            skills=[AgentSkill(id="help", name="Help", description="Helps.", tags=["help"])],
        )

    async def execute(self, context, event_queue):
        if context.current_task is None:
            await event_queue.enqueue_event(new_task_from_user_message(context.message))
        self.turns.append(turn := Turn(context, event_queue))
        await self.behave(turn)

    async def cancel(self, context, event_queue):
        self.cancelled.append(context.task_id)
        await TaskUpdater(event_queue, context.task_id, context.context_id).cancel()

    @contextlib.asynccontextmanager
    async def serving(self):
        configs = InMemoryPushNotificationConfigStore()
        async with httpx.AsyncClient(verify=False) as http:
            handler = DefaultRequestHandler(
                self,
                InMemoryTaskStore(),
                self.card,
                push_config_store=configs,
                push_sender=BasePushNotificationSender(http, configs),
                extended_agent_card=self.card,
            )
            routes = create_agent_card_routes(self.card)
            routes += create_jsonrpc_routes(handler, "/inner/rpc", enable_v0_3_compat=True)
            routes += create_rest_routes(handler, path_prefix="/inner/rest", enable_v0_3_compat=True)
            app = Starlette(routes=routes)

            async def noting(scope, receive, send):
                if ".well-known" not in scope["path"]:
                    self.paths.append(scope["path"])
                await app(scope, receive, send)

            async with serving(noting, self.socket), contextlib.aclosing(handler):
                yield self


@contextlib.asynccontextmanager
async def serving(app, listener):
    server = _Server(uvicorn.Config(app, lifespan="off", ws="none", log_config=None))
    task = asyncio.create_task(server.serve([listener]))
    while not server.started:
        await asyncio.sleep(0.002)
    try:
        yield
    finally:
        server.done.set()
        await task


class _Server(uvicorn.Server):
    """Stops at once, without the pauses of a graceful shutdown."""

    def __init__(self, config):
        super().__init__(config)
        self.done = asyncio.Event()

    async def main_loop(self):
        await self.done.wait()

    async def shutdown(self, sockets=None):
        self.servers[0].close()
        for connection in list(self.server_state.connections):
            connection.transport.abort()

    @contextlib.contextmanager
    def capture_signals(self):
        yield


class Town:
    """A gateway with agents behind it."""

    def __init__(self, site, stack):
        self.site = site
        self._stack = stack

    async def agent(self, name, behave=echo, settings=None, **options):
        agent = await self._stack.enter_async_context(Agent(behave, **options).serving())
        self.site.configure(agents={name: {"url": agent.url} | (settings or {})})
        return agent

    async def client(self, name, dialect=DIALECTS[0], key="acme-key", streaming=False, **tags):
        """The official client, led by the gateway's card to one of its interfaces."""
        headers = self.site.headers(key, **tags)
        http = await self._stack.enter_async_context(
            httpx.AsyncClient(headers=headers, timeout=20, verify=False)
        )
        card = parse_agent_card(
            (await http.get(f"{self.site.url}/a2a/{name}/.well-known/agent-card.json")).json()
        )
        [chosen] = [
            i for i in card.supported_interfaces if (i.protocol_binding, i.protocol_version) == dialect
        ]
        narrowed = AgentCard(capabilities=card.capabilities, supported_interfaces=[chosen])
        config = ClientConfig(
            httpx_client=http, streaming=streaming, supported_protocol_bindings=[dialect[0]]
        )
        return await create_client(narrowed, config)

    async def rpc(self, name, method, params, **options):
        headers = {} if "/" in method else V1
        body = {"jsonrpc": "2.0", "id": 7, "method": method, "params": params}
        return await self.site.request(
            "POST", f"/a2a/{name}", body, headers=headers | options.pop("headers", {}), **options
        )

    async def send(self, name, text="Hello?", *, fields=None, params=None, method="SendMessage", **options):
        message = {"messageId": f"m{next(_numbers)}", "role": "ROLE_USER", "parts": [{"text": text}]}
        return await self.rpc(name, method, {"message": message | (fields or {})} | (params or {}), **options)


def asking(text, configuration=None, **ids):
    return SendMessageRequest(
        message=new_text_message(text, role=Role.ROLE_USER, **ids), configuration=configuration
    )


async def collect(events):
    return [each async for each in events]


def task_of(reply):
    assert "result" in reply.json, reply.raw
    return reply.json["result"]["task"]


def answer_of(task):
    """Of a task as JSON, or as the SDK's object."""
    if isinstance(task, dict):
        return "".join(part["text"] for each in task["artifacts"] for part in each["parts"])
    return "".join(part.text for each in task.artifacts for part in each.parts)


async def listed_ids(client):
    """The tasks of all pages, and the last page's total."""
    pages = [await client.list_tasks(ListTasksRequest(page_size=1))]
    while token := pages[-1].next_page_token:
        pages.append(await client.list_tasks(ListTasksRequest(page_size=1, page_token=token)))
    return [task.id for page in pages for task in page.tasks], pages[-1].total_size
