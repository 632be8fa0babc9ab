"""Taking a client's message to an MCP server, through the pipeline."""

from collections.abc import Mapping
from typing import Protocol

from multidict import MultiMapping

from sluiceway.gateway.mcp import messages
from sluiceway.gateway.mcp.call import McpCall
from sluiceway.gateway.mcp.forwarding import ForwardedStdio
from sluiceway.gateway.mcp.messages import INITIALIZE, SESSION_HEADER, Message
from sluiceway.gateway.mcp.pins import Pins
from sluiceway.gateway.mcp.remote import EVENT_ID, Remote
from sluiceway.gateway.mcp.sessions import Owned
from sluiceway.gateway.mcp.settings import McpSettings
from sluiceway.gateway.mcp.stdio import Stdio
from sluiceway.gateway.mcp.transport import Exchange
from sluiceway.gateway.pipeline.adapters import Adapter, Core
from sluiceway.gateway.pipeline.contract import Sink
from sluiceway.policy.identity import Caller
from sluiceway.policy.yaml_files import suggestion
from sluiceway.store.errors import Refusal, bad_request


class Settings(Protocol):
    @property
    def mcp(self) -> Mapping[str, McpSettings]: ...


class McpProxy(Adapter):
    def __init__(self, core: Core) -> None:
        super().__init__(core)
        self.servers: Mapping[str, McpSettings] = {}
        self._remote, self._stdio, self._pins = Remote(core.upstreams, core.peers), Stdio(), Pins(core.store)
        self._forwarded = ForwardedStdio(core, self._stdio, self._settings)

    def configure(self, config: Settings) -> None:
        self.servers = config.mcp
        self._stdio.keep_only(config.mcp)

    async def close(self) -> None:
        await self._stdio.close()

    async def call(
        self, caller: Caller, name: str, message: Message, headers: MultiMapping[str], sink: Sink
    ) -> None:
        core, settings = self.core, self._settings(caller, name)
        owned = Owned(core.ownership, await core.store.keyring.of(caller.tenant), caller, name)
        version = messages.version_of(message, headers)
        passed = messages.passed_headers(headers)
        exchange = Exchange(name, settings, caller.tenant, owned, message, passed, version)
        if message.method != INITIALIZE and (session_id := headers.get(SESSION_HEADER)):
            exchange.session = await owned.session(session_id)
        if message.verb == "GET" and (sealed := headers.get("last-event-id")):
            _resume(exchange, sealed)
        if message.verb == "DELETE" and exchange.session:
            await owned.end(exchange.session)
        transport = self._remote if settings.url else self._forwarded.transport_for(caller, name, message)
        await core.pipeline.call(
            caller, McpCall(exchange, headers, transport, core.authority, self._pins), sink
        )

    def _settings(self, caller: Caller, name: str) -> McpSettings:
        if name not in self.servers:
            allowed = [each for each in self.servers if self.core.authority.allows(caller, "mcp", each)]
            message = f"There is no MCP server of this name. {suggestion(name, allowed)}"
            raise Refusal(404, "server_not_found", message.strip())
        return self.servers[name]


def _resume(exchange: Exchange, sealed: str) -> None:
    """The rest of a stream passes the checks of the request that began it."""
    if (opened := exchange.owned.unseal(sealed, EVENT_ID)) is None:
        raise bad_request("This Last-Event-ID was not issued here.")
    exchange.last_event_id, id_, method, params = opened
    if method:
        exchange.message = messages.request(id_, method, params)
