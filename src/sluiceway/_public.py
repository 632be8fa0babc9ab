"""The public Python API. Each name here, and each of its attributes with no underscore, is kept."""

from sluiceway.embedded import App, embed
from sluiceway.graph.agents import Agent, Remote
from sluiceway.graph.branches import fan_out, parallel
from sluiceway.graph.calls import CallFailed
from sluiceway.graph.context import Context
from sluiceway.graph.errors import CircuitOpen, Expired, GraphError, HandBack, LimitReached, Rejected
from sluiceway.graph.flows import END, branch, flow, then
from sluiceway.graph.graphs import Graph
from sluiceway.graph.nodes import node
from sluiceway.graph.parts import Node, Worker
from sluiceway.graph.patterns import sequence, stages, validate
from sluiceway.graph.resilience import Breaker, Retry
from sluiceway.graph.routing import Route, Router
from sluiceway.graph.run_info import RunInfo
from sluiceway.graph.state import Kept, Personal, State, Text, append, merge
from sluiceway.graph.supervisor import Member, Supervisor
from sluiceway.graph.tools import Skill, tool
from sluiceway.graph.views import Approval, Decided, Event, RunView, Started, StepEnded, Token
from sluiceway.store.errors import Refusal, SluicewayError

__all__ = [  # noqa: RUF022 (by topic)
    # State
    "State", "Text", "Kept", "Personal", "append", "merge",
    # Nodes, and joining them
    "Graph", "Node", "node", "Context", "Retry", "Breaker",
    "sequence", "flow", "branch", "then", "END", "parallel", "fan_out", "stages", "validate",
    # Agents, and choosing among them
    "Worker", "Agent", "Remote", "tool", "RunInfo", "Skill", "Supervisor", "Member", "Router", "Route",
    # Running
    "embed", "App", "RunView", "Approval", "Event", "Started", "Token", "StepEnded", "Decided",
    # Errors
    "SluicewayError", "Refusal", "CallFailed", "GraphError",
    "Rejected", "Expired", "HandBack", "CircuitOpen", "LimitReached",
]  # fmt: skip
