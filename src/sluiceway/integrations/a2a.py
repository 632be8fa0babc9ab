"""Carrying a run token through an agent that is built on a2a-sdk.

async def execute(self, context, event_queue):
    run = Run(context, "http://127.0.0.1:8400")
    model = openai.AsyncOpenAI(**run.openai)
    answer = await run.ask("billing", "Was order 7 paid?")
"""

import contextlib
import os
from collections.abc import AsyncIterator
from urllib.parse import quote

import httpx
from a2a.client import Client, ClientConfig, create_client
from a2a.helpers import get_message_text, get_text_parts, new_text_message
from a2a.server.agent_execution import RequestContext
from a2a.types import Role, SendMessageRequest, TaskState

from sluiceway.store.errors import SluicewayError

__all__ = ["Run"]


class Run:
    """The run that one request belongs to. Whatever goes through it is billed to that tenant and run."""

    def __init__(self, context: RequestContext, url: str | None = None) -> None:
        """`url` is the gateway's, or else SLUICEWAY_URL. Never the request's, which anyone could forge."""
        self.gateway = (url or os.environ.get("SLUICEWAY_URL", "")).rstrip("/").removesuffix("/v1")
        self.token: str = context.call_context.state.get("headers", {}).get("x-sluiceway-token", "")
        if not self.gateway:
            raise SluicewayError("Give the gateway's URL, or set SLUICEWAY_URL to it.")
        if not self.token:
            raise SluicewayError("This request has no run token. Call the agent at the gateway's /a2a/NAME.")

    @property
    def openai(self) -> dict[str, str]:
        """Arguments for `AsyncOpenAI`, `ChatOpenAI` and their like."""
        return {"base_url": f"{self.gateway}/v1", "api_key": self.token}

    def http(self) -> httpx.AsyncClient:
        """A client for /v1/state, /v1/whoami and the rest. The gateway applies the time limits."""
        headers = {"authorization": f"Bearer {self.token}"}
        return httpx.AsyncClient(
            base_url=self.gateway, headers=headers, timeout=httpx.Timeout(None, connect=10)
        )

    @contextlib.asynccontextmanager
    async def agent(self, name: str, *, streaming: bool = True) -> AsyncIterator[Client]:
        """The official client, for another agent or a graph."""
        async with self.http() as http:
            config = ClientConfig(
                httpx_client=http, streaming=streaming, supported_protocol_bindings=["JSONRPC", "HTTP+JSON"]
            )
            yield await create_client(f"{self.gateway}/a2a/{quote(name, safe='')}", config)

    async def ask(self, name: str, text: str) -> str:
        """Another agent's answer as text. For a task that asks questions, use `agent`."""
        request = SendMessageRequest(message=new_text_message(text, role=Role.ROLE_USER))
        async with self.agent(name, streaming=False) as client:
            [reply] = [each async for each in client.send_message(request)]
        if reply.HasField("message"):
            return get_message_text(reply.message)
        status = reply.task.status
        if status.state != TaskState.TASK_STATE_COMPLETED:
            state = TaskState.Name(status.state)
            raise SluicewayError(f"The task of `{name}` is in {state}. {get_message_text(status.message)}")
        texts = ["".join(get_text_parts(each.parts)) for each in reply.task.artifacts]
        return "\n".join(texts) or get_message_text(status.message)
