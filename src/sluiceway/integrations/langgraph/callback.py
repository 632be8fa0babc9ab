"""Tagging each model call of a graph with its run, agent, node and end user."""

from collections.abc import Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any
from uuid import UUID
from weakref import WeakValueDictionary

from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.runnables.config import var_child_runnable_config
from langgraph.constants import START
from langgraph.types import Command

from sluiceway.integrations.langgraph.link import user_in
from sluiceway.integrations.tagging import Tagged, gateway_url, hops_header, tag_from, tag_headers
from sluiceway.store.records.base import new_id


@dataclass(eq=False)
class Run:
    """One invocation of the outermost graph."""

    id: str
    root: UUID
    resumes: bool
    nodes: list[str] = field(default_factory=list)
    has_reply: bool = False
    is_saved: bool = False
    """A `GatewaySaver` records its route, so that its calls need not."""


_begun: ContextVar[tuple[tuple[str, Run], ...]] = ContextVar("sluiceway_langgraph_runs", default=())
"""The runs that this task has begun, each with its thread."""


class GatewayCallback(BaseCallbackHandler):
    """One may serve any number of runs at once."""

    run_inline = True

    def __init__(self, url: str | None = None, *, user: str | None = None) -> None:
        self.gateway = gateway_url(url)
        self.user = user
        self._open: dict[UUID, Run] = {}
        self._by_step: WeakValueDictionary[UUID, Run] = WeakValueDictionary()
        tag_from(_current_tags)

    def on_chain_start(
        self,
        serialized: dict[str, Any],
        inputs: Any,
        *,
        run_id: UUID,
        parent_run_id: UUID | None = None,
        metadata: dict[str, Any] | None = None,
        **kwargs: Any,
    ) -> None:
        run, node = self.run_at(parent_run_id), (metadata or {}).get("langgraph_node")
        if run is None:
            run = self._open[run_id] = Run(
                new_id("run"), run_id, inputs is None or isinstance(inputs, Command)
            )
            _begun.set((*self._begun_here(), (str((metadata or {}).get("thread_id") or ""), run)))
        elif parent_run_id == run.root and node not in (None, START) and kwargs.get("name") == node:
            run.nodes.append(str(node))
        self._by_step[run_id] = run

    def on_tool_start(
        self, *args: Any, run_id: UUID, parent_run_id: UUID | None = None, **kwargs: Any
    ) -> None:
        if run := self.run_at(parent_run_id):
            self._by_step[run_id] = run

    on_retriever_start = on_tool_start

    def on_llm_end(self, *args: Any, parent_run_id: UUID | None = None, **kwargs: Any) -> None:
        if run := self.run_at(parent_run_id):
            run.has_reply = True

    def on_chain_end(self, *args: Any, run_id: UUID, **kwargs: Any) -> None:
        self._open.pop(run_id, None)

    on_chain_error = on_chain_end

    def run_at(self, step: UUID | None) -> Run | None:
        return self._by_step.get(step) if step else None

    def run_on_thread(self, thread: str) -> Run | None:
        """A checkpointer is not told which invocation it serves, but it is called in that one's context."""
        return dict(self._begun_here()).get(thread)

    def _begun_here(self) -> list[tuple[str, Run]]:
        return [(thread, run) for thread, run in _begun.get() if run.root in self._open]


def callback_in(config: Mapping[str, Any] | None) -> GatewayCallback | None:
    callbacks = (config or {}).get("callbacks") or ()
    return next(
        (each for each in getattr(callbacks, "handlers", callbacks) if isinstance(each, GatewayCallback)),
        None,
    )


def end_user(config: Mapping[str, Any] | None) -> str | None:
    callback = callback_in(config)
    return user_in(config) or (callback.user if callback else None)


def _current_tags() -> Tagged | None:
    config = var_child_runnable_config.get() or {}
    callback = callback_in(config)
    run = callback.run_at(getattr(config["callbacks"], "parent_run_id", None)) if callback else None
    if callback is None or run is None:
        return None
    metadata = config.get("metadata") or {}
    # The last part is the node. In a subgraph that is only `model` or `agent`, and the part before names it.
    nodes = [
        each.partition(":")[0]
        for each in metadata.get("langgraph_checkpoint_ns", "").split("|")
        if ":" in each
    ]
    agent = metadata.get("lc_agent_name") or (nodes[-2:] or [""])[0]
    route = "/".join(nodes[:-1] or nodes)
    headers = tag_headers(run=run.id, agent=agent[:256], route=route[:256], user=end_user(config))
    hops = hops_header(None if run.is_saved else run.nodes, begins=not run.has_reply)
    return Tagged(callback.gateway, headers | hops)
