"""What the pipeline needs of a protocol: a parsed request, the targets it may go to, and a decoder."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterable, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from decimal import Decimal
from typing import ClassVar, NamedTuple, Protocol

from multidict import MultiMapping

from sluiceway.conversation.messages import Conversation
from sluiceway.conversation.replies import Delta, FinishReason, PlainText
from sluiceway.conversation.values import Object
from sluiceway.gateway.pipeline.slots import Slot
from sluiceway.gateway.upstreams.client import Outgoing, Upstreams
from sluiceway.gateway.upstreams.health import Health
from sluiceway.gateway.upstreams.scrubbing import Scrubber
from sluiceway.metering.books import OpenCall
from sluiceway.metering.budgets import FREE, Hold, Quote
from sluiceway.policy.decisions import Kind
from sluiceway.policy.identity import Caller
from sluiceway.redaction.history import Turns
from sluiceway.redaction.messages import RawMessage
from sluiceway.store.errors import Refusal
from sluiceway.store.records.base import Json
from sluiceway.store.records.calls import Call, CallKind
from sluiceway.store.sealing import TenantKeys


class OfferedName(NamedTuple):
    name: str
    """What a reply calls the tool."""
    kind: str
    """What a policy calls it."""
    is_hosted: bool
    """The provider runs it."""


class Sink(Protocol):
    """Where a reply goes. Awaiting `send` is what slows the upstream down for a slow caller."""

    async def start(self, status: int, headers: dict[str, str]) -> None: ...

    async def send(self, data: bytes) -> None: ...


class Incoming(Protocol):
    """The body of an upstream's reply. See `upstreams.client.Reply`."""

    status: int
    is_streaming: bool

    async def whole(self) -> bytes: ...

    async def read(self) -> bytes: ...

    async def read_within(self, seconds: float) -> bytes | None: ...


class UpstreamReply(Incoming, Protocol):
    """The same, from its headers on."""

    @property
    def headers(self) -> MultiMapping[str]: ...

    async def detect_stream(self, was_asked_for: bool) -> None:
        """Set `is_streaming`."""


@dataclass(slots=True)
class ToolUse:
    """The tool that a request runs, or whose result it fetches."""

    name: str
    arguments: Object
    """After masking, they are what the tool will get."""
    starts: bool
    """False where it only fetches the result of an earlier request."""
    continues: bool = False
    """It answers a question that an earlier round of the same call asked."""
    server: str = ""
    """Clients may put it before the name when they offer the tool to a model."""


class Decoder(ABC):
    """Reads one reply, whole or event by event."""

    has_content = True
    """Until a stream has some, its events are held back, so that an error can still be retried."""
    has_ended = False
    """The stream's last event has come."""
    error: str | None = None
    """The ledger's code for an error that came under a success status."""
    error_status: int | None = None
    """The status that this error stands for, if it is the call itself that failed."""
    finish_reason: FinishReason | None = None
    response_id: str | None = None
    """The id by which a later request can continue from this reply."""
    is_opaque = False
    """Going by its headers, it is a file or a recording, which is passed on as it arrives."""
    needs_authorizing = False
    """It has read tools or ids that its target has yet to see."""
    has_calls = False
    """It has read the beginning of a tool call."""
    plain: PlainText | None = None
    """Set by an event that, sent again with other text, would only add that text. The relay clears it."""

    @property
    def asks_for_input(self) -> bool:
        """The tool has not finished, and the caller is to send its call again with an answer."""
        return False

    def read_headers(self, headers: MultiMapping[str]) -> None:  # noqa: B027
        pass

    @abstractmethod
    def read_body(self, body: Object) -> None: ...

    @abstractmethod
    def read_event(self, event: Object) -> Sequence[Delta] | None:
        """Returns the text in the event, or None if the caller should not get the event."""

    @abstractmethod
    def read_other(self, data: bytes, is_whole_body: bool) -> None:
        """A body or an event that is not a JSON object."""

    @abstractmethod
    def messages(self) -> list[Json]:
        """The reply so far. It is the same whether it was streamed or not."""

    def is_whole(self) -> bool:
        """Whether a stream that stopped here has said all that it had to."""
        return self.has_ended

    def is_empty(self, body: Object) -> bool:
        """Whether a whole body, which it has read, has no answer in it, and no error either."""
        return False

    def rewrite(self, value: Object) -> bool:
        """Change a body or an event in place before the caller sees it. Returns whether it did."""
        return False

    def closes(self, event: Object, channel: Hashable) -> bool:
        """Whether no more text can follow on a channel after this event."""
        return True

    def citations(self, event: Object) -> Iterable[tuple[list[Object], str]]:
        """The annotations that an event adds to a streamed text, with that text so far."""
        return ()

    def encode(self, channel: Hashable, text: str) -> bytes:
        """An event that carries nothing but this text. Only a decoder that returns deltas needs it."""
        raise NotImplementedError


class ParsedRequest(ABC):
    kind: ClassVar[CallKind]
    endpoint: str
    """Its name in the ledger."""
    headers: MultiMapping[str]
    returned_headers: ClassVar[tuple[str, ...]] = ()
    """Upstream headers that the caller gets, beyond those of every protocol."""
    conversation: Conversation | None = None
    thread: str | None = None
    """The name that its body gives its conversation."""
    asks_an_agent = False
    """Its `messages` are a user's words, though it has no `conversation`."""
    streams = False
    wants_json = False
    """The reply's text is itself JSON."""
    is_repeatable = True
    """It may be sent again after a failure."""
    starts_work = False
    """Budgets apply. Reading back what has been paid for is always allowed."""
    skips_rate_limits = False
    """It is part of a call that has been counted already, such as a list's later page."""
    is_recorded = True
    """False for a protocol's housekeeping, which gets no row in the ledger."""
    is_for_tool: ClassVar[bool] = False
    """Its upstream acts on real values, and its reply is nothing that a model wrote."""
    tool_use: ToolUse | None = None
    skipped: tuple[str, ...] = ()
    """Why targets were not tried, for the error if the others fail."""
    barred: Sequence[tuple[str, bool]] = ()
    """The fallbacks that the policy does not allow, each with whether it is for a prompt that is too long."""

    def note_skipped(self, target: "Target", why: Refusal) -> None:
        self.skipped += (f"`{target.alias}` at `{target.upstream}` was skipped: {why.message}",)

    @abstractmethod
    async def authorize(self, caller: Caller) -> tuple[Caller, Sequence["Target"]]:
        """Check its target and its ids. Returns the caller, with the ids' end user, and where it may go."""

    def permissions(self) -> Iterable[tuple[Kind, str]]:
        """What else the policy has to allow."""
        return ()

    def offered_tools(self) -> Sequence[OfferedName]:
        return ()

    def identity(self) -> bytes | None:
        """The same for a request that is sent again. None unless its reply can hold tool calls."""
        return None

    def estimated_tokens(self) -> int:
        return 0

    @abstractmethod
    def messages(self, keys: TenantKeys) -> Sequence[RawMessage]:
        """Its content, for capture."""

    def masking_thread(self, caller: Caller) -> str | None:
        """Names a conversation that the upstream keeps, whose turns have to share their placeholders."""
        return None

    @abstractmethod
    async def slots(self, caller: Caller) -> list[Slot]:
        """Every place that holds the user's data."""

    def turns(self) -> Turns | None:
        """Where its conversation's turns lie among the latest `slots`."""
        return None

    def expect_masked_reply(self, keys: TenantKeys) -> None:  # noqa: B027
        """Called before `slots`, if the tenant's policy masks replies."""

    def apply_masking(self) -> None:  # noqa: B027
        """Called once some of its slots have been changed."""

    @abstractmethod
    def error_event(self, refusal: Refusal) -> bytes:
        """An event that makes the protocol's official client raise."""


class Target(ABC):
    """One request at one upstream. The defaults are for a call that has no price of its own."""

    request: ParsedRequest
    alias: str
    """The name that the caller asked for, or that of a fallback, fit to store."""
    upstream: str
    model: str | None = None
    timeout: float
    heeds_keep_alives = True
    """Whether a stream's comments and pings put off the `timeout`, as they must for a long task."""
    retries: int
    scrubber: Scrubber
    health: Health | None = None
    is_larger = False
    """It is tried only if the request is too long for the others."""

    def probe(self) -> "Target | None":
        """A request that has to be answered before a budget can hold this one."""
        return None

    def estimate(self, entry: OpenCall) -> None:
        """Fill in what the call is charged if the gateway crashes, and no budget holds more."""
        entry.call.cost_usd = Decimal(0)

    async def quote(self, smallest_budget: Decimal) -> Quote:
        return FREE

    @abstractmethod
    async def encode(self, call: Call, hold: Hold | None) -> Outgoing:
        """`hold` has the limits that the request must carry, if a budget is enforced."""

    @abstractmethod
    def decoder(self) -> Decoder:
        """A new one for each attempt. The methods below are about the latest."""

    def send(self, upstreams: Upstreams, request: Outgoing) -> AbstractAsyncContextManager[UpstreamReply]:
        return upstreams.send(request, self.upstream, self.timeout, self.heeds_keep_alives)

    def incoming(self, reply: UpstreamReply, headers: dict[str, str]) -> Incoming:
        """A successful reply in the caller's protocol. The caller gets what is added to `headers`."""
        return reply

    @abstractmethod
    async def authorize_reply(self, call: Call) -> None:
        """Check the tools that the reply has named so far and claim its ids, before the caller sees them."""

    def reword(self, status: int, headers: dict[str, str], error: bytes) -> tuple[int, bytes]:
        """The upstream's error, as the caller gets it."""
        return status, error

    def error_message(self, status: int, error: bytes) -> str:
        """The upstream's own words, for a note on another target's error."""
        return ""

    def add_note(self, status: int, headers: dict[str, str], error: bytes, note: str) -> bytes:
        """The reworded error, with words of the gateway's own after its message."""
        return error

    def learn_from(self, status: int, error: bytes, hold: Hold | None) -> bool:
        """Whether the upstream refused a field of the gateway's, which the next attempt will correct."""
        return False

    def bills_refusal(self, status: int, error: bytes) -> bool:
        """Whether the upstream bills for the request in spite of this error."""
        return False

    def outlives_caller(self) -> bool:
        """Whether, if its connection were closed now, the upstream might bill for more than has been seen."""
        return False

    def charge(self, entry: OpenCall, *, may_be_billed: bool, was_cut: bool) -> bool:
        """Fill in the tokens and the cost. Returns False if the upstream is still at work on the call."""
        entry.call.cache_savings_usd = Decimal(0)
        return True

    async def settled(self) -> None:  # noqa: B027
        """Called once the ledger has the call."""
