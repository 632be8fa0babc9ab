"""Calls from a graph to a remote agent."""

from typing import TYPE_CHECKING

from sluiceway.graph.calls import AgentReply, CallFailed, OnText
from sluiceway.policy.identity import Caller

if TYPE_CHECKING:
    from sluiceway.gateway.gateway import Gateway


class PipelineAgents:
    def __init__(self, gateway: "Gateway") -> None:
        self._gateway = gateway

    async def send(
        self,
        caller: Caller,
        agent: str,
        text: str,
        *,
        task_id: str | None = None,
        context_id: str | None = None,
        on_text: OnText | None = None,
    ) -> AgentReply:
        raise CallFailed(501, "not_supported", "Remote agents are not supported yet.")

    def timeout(self, agent: str) -> float | None:
        return None
