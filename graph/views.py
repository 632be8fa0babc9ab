"""What callers see of a run: its state, its pauses, and the events on its way."""

from collections.abc import Awaitable, Callable
from datetime import datetime
from decimal import Decimal
from typing import Literal

import msgspec

from sluiceway.graph.language import Language
from sluiceway.policy.tool_calls import Reason
from sluiceway.store.records.base import Json, Masked
from sluiceway.store.records.runs import RunStatus

PauseKind = Literal["approval", "question", "unknown_outcome"]
Role = Literal["user", "assistant"]


class Said(msgspec.Struct, frozen=True, kw_only=True):
    role: Role
    content: str
    at: datetime
    run: str | None = None
    """None for a message that was added with no run."""


class Action(msgspec.Struct, frozen=True, kw_only=True):
    """A tool call, a side effect or a request for approval. Long values are cut short."""

    name: str
    arguments: Json = None
    status: Literal["done", "failed", "unknown", "pending", "rejected", "expired", "withdrawn"]
    result: Json = None


class Approval(msgspec.Struct, frozen=True, kw_only=True):
    """Something that a run waits for. Only a `question` can be settled without an approver's key."""

    id: str
    kind: PauseKind
    node: str
    path: list[str]
    prompt: str
    details: Json = None
    """The arguments that the approval is bound to."""
    correctable: bool = False
    """They are a tool's, so the approver may correct them."""
    reasons: list[Reason] = []
    """Why the policy holds this tool call."""
    asked_at: datetime
    expires_at: datetime | None = None


class InboxItem(msgspec.Struct, frozen=True, kw_only=True):
    tenant: str
    run_id: str
    """The id that `get` and `decide` take."""
    id: str
    user_id: str | None = None
    graph: str
    kind: PauseKind
    status: str
    node: str
    path: list[str]
    prompt: Masked
    details: Masked
    """JSON text."""
    correctable: bool
    reasons: list[Masked] = []
    asked_at: datetime
    expires_at: datetime | None
    said_since: list[tuple[Role, Masked]] = []


class RunError(msgspec.Struct, frozen=True, kw_only=True):
    status: int
    """The HTTP status that fits: a refusal's own, 502 for a failed call, and otherwise 500."""
    code: str
    message: str
    node: str | None = None
    text: str | None = None
    """A model's refusal, or the beginning of an answer that was cut off or filtered."""


class RunView(msgspec.Struct, frozen=True, kw_only=True):
    id: str
    status: RunStatus
    output: Json = None
    """The result. For a run that failed, the last partial one. For one that waits, its answer so far."""
    route: list[str] = []
    approvals: list[Approval] = []
    reason: str | None = None
    error: RunError | None = None
    run_id: str
    """The run in the ledger. It differs from `id` only for a run's second graph and later ones."""
    graph: str
    version: str
    thread: str | None = None
    cost_usd: Decimal = Decimal(0)
    charges: dict[str, Decimal] = {}
    """By currency. Empty if the tenant had no `billing`."""
    input_tokens: int = 0
    output_tokens: int = 0
    language: Language = "en"
    """The customer's, in which the runtime words its own notices."""
    said_since: list[Said] = []
    """While it waits: what its conversation has said since it began."""


class TurnView(msgspec.Struct, frozen=True, kw_only=True):
    id: str
    status: RunStatus
    reason: str | None
    input: Json
    output: Json
    route: list[str]
    actions: list[Action]
    started_at: datetime
    cost_usd: Decimal
    charges: dict[str, Decimal]
    input_tokens: int
    output_tokens: int


class ThreadView(msgspec.Struct, frozen=True, kw_only=True):
    id: str
    digest: str
    """What stands for it in the `thread` column of SQL views."""
    graph: str
    turns: list[TurnView]
    messages: list[Said]
    cost_usd: Decimal
    charges: dict[str, Decimal]
    input_tokens: int
    output_tokens: int


class Started(msgspec.Struct, frozen=True, kw_only=True, tag="started"):
    """The first event that a listener gets."""

    id: str
    run_id: str


class Token(msgspec.Struct, frozen=True, kw_only=True, tag="token"):
    text: str
    path: list[str]
    final: bool
    """It comes from the model whose reply is the run's answer."""


class StepEnded(msgspec.Struct, frozen=True, kw_only=True, tag="step"):
    node: str
    kind: str
    path: list[str]
    stage: str | None
    status: str
    attempt: int


class Decided(msgspec.Struct, frozen=True, kw_only=True, tag="decision"):
    choice: str
    path: list[str]
    decided_by: str
    confidence: float | None


Event = Started | Token | StepEnded | Decided
Listener = Callable[[Event], Awaitable[None] | None]
