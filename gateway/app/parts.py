"""The parts that serve calls, put together."""

import functools
from collections.abc import Callable
from pathlib import Path

from sluiceway.evals.changes.versions import Scorer
from sluiceway.gateway.a2a.graph_calls import PipelineAgents
from sluiceway.gateway.a2a.proxy import AgentProxy
from sluiceway.gateway.a2a.push import PushRelay
from sluiceway.gateway.a2a.routes import AGENTS, HostedAgents
from sluiceway.gateway.app.config import Config
from sluiceway.gateway.approvals.inbox import Inbox
from sluiceway.gateway.attribution.attributor import RunAttributor
from sluiceway.gateway.hosting.agents import GraphAgents
from sluiceway.gateway.hosting.models import GraphModels
from sluiceway.gateway.http.wire import ServerState
from sluiceway.gateway.langgraph.routes import Persistence
from sluiceway.gateway.llm.call import Models
from sluiceway.gateway.llm.graph_calls import PipelineModels
from sluiceway.gateway.llm.routes import MODELS, HostedModels
from sluiceway.gateway.mcp.graph_calls import PipelineTools
from sluiceway.gateway.mcp.proxy import McpProxy
from sluiceway.gateway.mcp.routes import SERVERS
from sluiceway.gateway.pipeline.adapters import Core
from sluiceway.gateway.pipeline.limiting import Limiter
from sluiceway.gateway.pipeline.pipeline import Pipeline
from sluiceway.gateway.sso.sign_on import SignOn
from sluiceway.gateway.upstreams.client import Upstreams
from sluiceway.gateway.upstreams.peers import Peers
from sluiceway.graph.runtime import Runtime
from sluiceway.metering.ledger import Ledger
from sluiceway.policy.authority import Authority
from sluiceway.policy.ownership import Ownership
from sluiceway.policy.registry import Policies
from sluiceway.policy.state import State
from sluiceway.policy.tool_calls import prefixes_of
from sluiceway.redaction.redactor import Redactor
from sluiceway.store import locks
from sluiceway.store.broadcasts import Broadcasts
from sluiceway.store.store import Store

PROTOCOLS = (MODELS, AGENTS, SERVERS)


class Parts:
    def __init__(
        self, config: Config, config_path: Path | None, store: Store, policies: Policies, peers: Peers
    ) -> None:
        self.config, self.config_path, self.store, self.peers = config, config_path, store, peers
        is_one_of_many = bool(config.database or peers.others)
        self.broadcasts = Broadcasts(store) if is_one_of_many else None
        self.problems: dict[str, str] = {}
        """What is going wrong now, by background job."""
        self.on_edit: Callable[[], None] = lambda: None
        """Called once an edit to the config or to a policy file is in force."""
        self.redactor = redactor = Redactor(store)
        self.authority = authority = Authority(store, redactor, policies)
        self.ownership, self.state, self.ledger = Ownership(store), State(store, authority), Ledger(store)
        self.server = ServerState(authority)
        self.upstreams = Upstreams(self.server.memory)
        self.attributor = RunAttributor(store, authority, redactor)
        self.limiter = Limiter(authority, store if is_one_of_many else None)
        self.pipeline = Pipeline(
            store, authority, redactor, self.ledger, self.upstreams, self.limiter, self.attributor
        )
        core = Core(
            store,
            authority,
            self.ownership,
            redactor,
            self.ledger,
            self.upstreams,
            self.pipeline,
            self.server,
            peers,
        )
        self._adapters = [protocol.adapter(core) for protocol in PROTOCOLS]
        self.provide(*self._adapters, store, authority, self.state, self.limiter)
        self.models: Models = self.server.parts[Models]
        if self.broadcasts:
            self.models.access.balancer.share_through(self.broadcasts)
        agents: AgentProxy = self.server.parts[AgentProxy]
        self.model_calls = PipelineModels(self.models)
        calls = self.model_calls, PipelineAgents(agents), PipelineTools(self.server.parts[McpProxy])
        self.runtime = runtime = Runtime(store, authority, redactor, *calls, self.upstreams)
        self.provide(runtime, PushRelay(agents), Persistence(store, authority, redactor, self.state))
        self.inbox = Inbox(store, authority, redactor, runtime)
        self.sign_on = SignOn(store, authority, self.upstreams)
        self.scorer = Scorer(store, authority, redactor, runtime, lambda: self.server.is_draining)
        self.provide(self.inbox, self.sign_on, self.scorer)
        self.pipeline.guards.held.is_stopping = lambda: self.server.is_draining
        lock = functools.partial(locks.lock, store) if config.database else peers.lock
        self.server.parts[HostedModels] = GraphModels(runtime, authority, self.ownership, lock)
        self.server.parts[HostedAgents] = GraphAgents(runtime, store, authority, self.limiter)

    @property
    def local_url(self) -> str | None:
        return self.server.local_url

    def provide(self, *parts: object) -> None:
        """Let the routes' handlers ask for these by type."""
        self.server.parts |= {type(each): each for each in parts}

    def configure(self, config: Config) -> None:
        """Put a config in force. If its graphs cannot be built, nothing changes."""
        previous = self.config
        self._apply(config)
        try:
            folder = self.config_path.absolute().parent if self.config_path else Path.cwd()
            offered = {"models": [*config.models], "agents": [*config.agents], "mcp": [*config.mcp]}
            self.runtime.configure(config.graphs, folder, config.approval_webhook, offered)
        except BaseException:
            self._apply(previous)
            raise

    def forget(self) -> None:
        """Drop the text that is held in memory, after an erasure or an expiry."""
        self.redactor.forget()
        for each in self._adapters:
            each.forget()

    async def close_adapters(self) -> None:
        for each in self._adapters:
            await each.close()

    def _apply(self, config: Config) -> None:
        self.config, server = config, self.server
        server.max_body, server.admin_token, server.public_url = (
            config.max_body,
            config.admin_token,
            config.public_url,
        )
        server.max_upload, server.metrics_token = config.max_upload, config.metrics_token
        server.memory.limit = max(config.max_in_flight, 6 * config.max_body)  # so that the largest fits
        self.authority.tool_prefixes = prefixes_of(*config.mcp)
        self.sign_on.configure(config.oidc)
        for each in self._adapters:
            each.configure(config)
