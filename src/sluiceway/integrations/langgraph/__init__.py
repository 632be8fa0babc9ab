"""A checkpointer, a store and a callback for existing LangGraph graphs. Needs the `langgraph` extra."""

from sluiceway.integrations.langgraph.callback import GatewayCallback
from sluiceway.integrations.langgraph.saver import GatewaySaver
from sluiceway.integrations.langgraph.store import GatewayStore

__all__ = ["GatewayCallback", "GatewaySaver", "GatewayStore"]
