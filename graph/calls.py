"""How a graph reaches models and agents: through the gateway's pipeline, in process."""

from collections.abc import Awaitable, Callable
from decimal import Decimal
from typing import Protocol

import msgspec

from sluiceway.policy.identity import Caller
from sluiceway.store.errors import SluicewayError
from sluiceway.store.records.base import Json

OnText = Callable[[str], Awaitable[None]]


class ModelReply(msgspec.Struct, kw_only=True):
    call_id: str
    message: dict[str, Json]
    """The assistant message in the chat completions format, with masked values restored."""
    finish_reason: str | None = None
    input_tokens: int = 0
    output_tokens: int = 0
    cost_usd: Decimal | None = None


class AgentReply(msgspec.Struct, kw_only=True):
    call_id: str
    text: str
    needs_input: bool = False
    """The agent stopped to ask `text`. Answer by sending again with its task and context ids."""
    task_id: str | None = None
    context_id: str | None = None


class CallFailed(SluicewayError):
    """The upstream or the agent failed. A call that policy refuses raises `Refusal` instead."""

    def __init__(self, status: int, code: str, message: str) -> None:
        super().__init__(message)
        self.status = status
        self.code = code


class Models(Protocol):
    async def chat(
        self, caller: Caller, request: dict[str, Json], on_text: OnText | None = None
    ) -> ModelReply:
        """Send a chat completions request. With `on_text` it is streamed, and each piece is passed on."""

    def timeout(self, model: str) -> float | None:
        """The seconds that one attempt at this model may wait, or None if there is no such model."""


class TaskKeeper(Protocol):
    """Remembers the task that a message began, for as long as somebody means to wait for it."""

    async def keep(self, task_id: str) -> None: ...

    def forget(self) -> None: ...

    def will_be_followed(self) -> bool:
        """Whether a call that is being interrupted should leave its task running."""


class Agents(Protocol):
    async def send(
        self,
        caller: Caller,
        agent: str,
        text: str,
        *,
        task_id: str | None = None,
        context_id: str | None = None,
        on_text: OnText | None = None,
        keeper: TaskKeeper,
    ) -> AgentReply:
        """Send a message to a remote A2A agent, and wait until its task ends or needs input."""

    async def follow(
        self, caller: Caller, agent: str, task_id: str, on_text: OnText | None, keeper: TaskKeeper
    ) -> AgentReply:
        """Wait in the same way for a task that is under way, and send no message."""

    def is_idempotent(self, agent: str) -> bool:
        """Whether the config says that this agent may get a message twice."""

    def timeout(self, agent: str) -> float | None:
        """The seconds that this agent may take, or None if there is no such agent."""
