"""A governance and observability gateway for multi-agent systems.

Each public name is imported at its first use, so that the command line starts quickly.
"""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from sluiceway.embedded import App, embed
    from sluiceway.graph.agents import Agent, Remote
    from sluiceway.graph.branches import fan_out, parallel
    from sluiceway.graph.calls import CallFailed
    from sluiceway.graph.context import Context
    from sluiceway.graph.errors import CircuitOpen, Expired, GraphError, HandBack, LimitReached, Rejected
    from sluiceway.graph.flows import END, branch, flow, then
    from sluiceway.graph.graphs import Graph
    from sluiceway.graph.journal import Action
    from sluiceway.graph.mermaid import mermaid
    from sluiceway.graph.nodes import node
    from sluiceway.graph.patterns import sequence, stages, validate
    from sluiceway.graph.resilience import Breaker, Retry
    from sluiceway.graph.routing import Route, Router
    from sluiceway.graph.state import Kept, Personal, State, Text, append, merge
    from sluiceway.graph.supervisor import Member, Supervisor
    from sluiceway.graph.tools import Skill, tool
    from sluiceway.graph.views import Approval, Decided, Event, RunView, Started, StepEnded, Token
    from sluiceway.store.errors import Refusal, SluicewayError

_MODULES = {
    "embedded": "App embed",
    "graph.agents": "Agent Remote",
    "graph.branches": "fan_out parallel",
    "graph.calls": "CallFailed",
    "graph.context": "Context",
    "graph.errors": "CircuitOpen Expired GraphError HandBack LimitReached Rejected",
    "graph.flows": "END branch flow then",
    "graph.graphs": "Graph",
    "graph.journal": "Action",
    "graph.mermaid": "mermaid",
    "graph.nodes": "node",
    "graph.patterns": "sequence stages validate",
    "graph.resilience": "Breaker Retry",
    "graph.routing": "Route Router",
    "graph.state": "Kept Personal State Text append merge",
    "graph.supervisor": "Member Supervisor",
    "graph.tools": "Skill tool",
    "graph.views": "Approval Decided Event RunView Started StepEnded Token",
    "store.errors": "Refusal SluicewayError",
}

__all__ = [
    "END",
    "Action",
    "Agent",
    "App",
    "Approval",
    "Breaker",
    "CallFailed",
    "CircuitOpen",
    "Context",
    "Decided",
    "Event",
    "Expired",
    "Graph",
    "GraphError",
    "HandBack",
    "Kept",
    "LimitReached",
    "Member",
    "Personal",
    "Refusal",
    "Rejected",
    "Remote",
    "Retry",
    "Route",
    "Router",
    "RunView",
    "Skill",
    "SluicewayError",
    "Started",
    "State",
    "StepEnded",
    "Supervisor",
    "Text",
    "Token",
    "append",
    "branch",
    "embed",
    "fan_out",
    "flow",
    "merge",
    "mermaid",
    "node",
    "parallel",
    "sequence",
    "stages",
    "then",
    "tool",
    "validate",
]

if not TYPE_CHECKING:  # so that a type checker still rejects a misspelt name

    def __getattr__(name):
        for module, names in _MODULES.items():
            if name in names.split():
                return getattr(importlib.import_module(f"sluiceway.{module}"), name)
        raise AttributeError(f"module 'sluiceway' has no attribute {name!r}")
