"""A graph's MCP calls: a small client that hands its messages straight to the pipeline."""

import asyncio
import contextlib
import itertools
import time
from collections.abc import Iterator
from dataclasses import dataclass

import msgspec
from multidict import CIMultiDict

from sluiceway.conversation.values import Object, field, objects, string
from sluiceway.gateway.http.errors import Unanswered
from sluiceway.gateway.mcp import messages
from sluiceway.gateway.mcp.decoder import text_of
from sluiceway.gateway.mcp.messages import FIRST_STATELESS, SESSION_HEADER, VERSION_HEADER, Message
from sluiceway.gateway.mcp.proxy import McpProxy
from sluiceway.gateway.pipeline.sinks import Discard, Gatherer
from sluiceway.graph.calls import CallFailed, ToolDefinition
from sluiceway.policy.identity import Caller
from sluiceway.store.errors import Refusal
from sluiceway.store.records.base import Json

WITH_SESSIONS = "2025-06-18"
"""The last revision in which a server keeps a stream open until it has answered."""
DISCOVER_SECONDS = 15
IDLE_SECONDS = 600
MOST_PAGES = 100
_UNKNOWN_OUTCOMES = ("upstream_timeout", "upstream_broken")


@dataclass(slots=True)
class _Connection:
    caller: Caller
    server: str
    headers: dict[str, str]
    used_at: float = 0


class PipelineTools:
    def __init__(self, proxy: McpProxy) -> None:
        self._proxy = proxy
        self._ids = itertools.count(1)
        self._connections: dict[tuple[str | None, ...], _Connection] = {}
        """One for each run, so that what a server keeps in a session stays with that run. Oldest first."""

    async def list(self, caller: Caller, server: str) -> list[ToolDefinition]:
        connection, found, params = await self._connect(caller, server), list[Object](), Object()
        for _ in range(MOST_PAGES):
            page = await self._ask(caller, connection, messages.LIST, params)
            found += objects(page.get("tools"))
            if not (cursor := string(page, "nextCursor")) or cursor == params.get("cursor"):
                return list({each["name"]: _definition(each) for each in found}.values())
            params = {"cursor": cursor}
        raise CallFailed(502, "upstream_broken", f"`{server}` has over {MOST_PAGES} pages of tools.")

    async def call(self, caller: Caller, server: str, tool: ToolDefinition, arguments: Object) -> str:
        connection = await self._connect(caller, server)
        if not tool.schema and connection.headers[VERSION_HEADER] >= FIRST_STATELESS:
            tool = next((each for each in await self.list(caller, server) if each.name == tool.name), tool)
        mirrored = {"mcp-name": messages.header_value(tool.name), **dict(_mirrored(tool.schema, arguments))}
        params = {"name": tool.name, "arguments": arguments}
        try:
            result = await self._ask(caller, connection, messages.CALL, params, mirrored)
        except CallFailed as error:
            if error.code in _UNKNOWN_OUTCOMES:  # so that a person is asked before a side effect is repeated
                raise TimeoutError(str(error)) from error
            raise
        if result.get("resultType", "complete") != "complete":
            raise CallFailed(422, "tool_error", f"`{tool.name}` asked for input, which a graph cannot give.")
        if result.get("isError"):
            raise CallFailed(422, "tool_error", text_of(result))
        return text_of(result)

    def timeout(self, server: str) -> float | None:
        return settings.timeout if (settings := self._proxy.servers.get(server)) else None

    async def close(self) -> None:
        while self._connections:
            await self._close(self._connections.popitem()[1])

    async def _connect(self, caller: Caller, server: str) -> _Connection:
        key = caller.tenant, caller.user_id, caller.run_id, server
        connection = self._connections.pop(key, None) or await self._open(caller, server)
        connection.used_at, self._connections[key] = time.monotonic(), connection
        oldest = next(iter(self._connections))
        if self._connections[oldest].used_at < time.monotonic() - IDLE_SECONDS:
            await self._close(self._connections.pop(oldest))
        return connection

    async def _open(self, caller: Caller, server: str) -> _Connection:
        connection = _Connection(caller, server, {VERSION_HEADER: FIRST_STATELESS})
        with contextlib.suppress(CallFailed, TimeoutError):
            async with asyncio.timeout(DISCOVER_SECONDS):  # some older servers ignore what they do not know
                found = await self._ask(caller, connection, messages.DISCOVER, {})
            if FIRST_STATELESS in (found.get("supportedVersions") or ()):
                return connection
        connection.headers[VERSION_HEADER] = WITH_SESSIONS
        params = {"protocolVersion": WITH_SESSIONS, "capabilities": {}, "clientInfo": messages.GATEWAY_INFO}
        found = await self._ask(caller, connection, messages.INITIALIZE, params)
        connection.headers[VERSION_HEADER] = string(found, "protocolVersion") or WITH_SESSIONS
        ready = messages.notification(messages.INITIALIZED)
        await self._proxy.call(caller, server, ready, CIMultiDict(connection.headers), Discard())
        return connection

    async def _close(self, connection: _Connection) -> None:
        if SESSION_HEADER in connection.headers:
            caller, headers = connection.caller, CIMultiDict(connection.headers)
            with contextlib.suppress(Refusal):
                await self._proxy.call(caller, connection.server, Message("DELETE"), headers, Discard())

    async def _ask(
        self,
        caller: Caller,
        connection: _Connection,
        method: str,
        params: Object,
        mirrored: dict[str, str] | None = None,
    ) -> Object:
        headers, reply = CIMultiDict(connection.headers), Object()
        if (version := headers[VERSION_HEADER]) >= FIRST_STATELESS:
            headers.update({"mcp-method": method} | (mirrored or {}))
            meta = {messages.VERSION_KEY: version, messages.CAPABILITIES_KEY: {}}
            params = params | {"_meta": meta}

        async def take(value: Object) -> None:
            reply.update({} if "method" in value else value)

        message, sink = messages.request(next(self._ids), method, params), Gatherer(take)
        try:
            await self._proxy.call(caller, connection.server, message, headers, sink)
        except Unanswered as error:
            raise CallFailed(error.status, error.code, error.message) from error
        if session := sink.headers.get(SESSION_HEADER):
            connection.headers[SESSION_HEADER] = session
        if not isinstance(result := reply.get("result"), dict):
            said = string(reply, "error", "message") or f"`{connection.server}` gave no answer."
            raise CallFailed(502, string(reply, "error", "data", "code") or "upstream_error", said)
        if code := string(result, "_meta", messages.ERROR_KEY):
            raise CallFailed(502, code, text_of(result))
        return result


def _definition(tool: Object) -> ToolDefinition:
    schema = tool["inputSchema"] if isinstance(tool.get("inputSchema"), dict) else {}
    is_read_only = field(tool, "annotations", "readOnlyHint") is True
    return ToolDefinition(tool["name"], string(tool, "description") or "", schema, is_read_only)


def _mirrored(schema: Json, value: Json) -> Iterator[tuple[str, str]]:
    """The arguments that a schema wants repeated in headers."""
    if (name := string(schema, "x-mcp-header")) and value is not None:
        text = value if isinstance(value, str) else msgspec.json.encode(value).decode()
        yield f"mcp-param-{name}", messages.header_value(text)
    for key, each in value.items() if isinstance(value, dict) else ():
        yield from _mirrored(field(schema, "properties", key), each)
