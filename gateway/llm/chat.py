"""Requests for chat completions, and for the older completions and embeddings that share its shapes."""

from typing import ClassVar

from sluiceway.conversation.values import Object, field, string
from sluiceway.gateway.llm.chat_decoder import ChatDecoder
from sluiceway.gateway.llm.destinations import Destination
from sluiceway.gateway.llm.request import TOKENS_PER_MESSAGE, Count, Fields, Limits, ModelRequest
from sluiceway.gateway.llm.slices import Layout
from sluiceway.gateway.llm.tools import chat_tools
from sluiceway.metering.quotes import CostFactors
from sluiceway.store.records.base import Json


class _Fields(Fields):
    functions: list[Json] | None = None
    best_of: Count = None
    max_tokens: Count = None
    max_completion_tokens: Count = None
    n_predict: Count = None


class Chat(ModelRequest):
    layout = Layout("chat", chat_tools, "messages")
    path = "/chat/completions"
    fields = _Fields
    output_limit_fields: ClassVar[tuple[str, ...]] = ("max_completion_tokens", "max_tokens", "n_predict")

    @property
    def wants_json(self) -> bool:
        return string(self.body, "response_format", "type") in ("json_object", "json_schema")

    def add_cost_factors(self, factors: CostFactors) -> None:
        factors.choices = max(factors.choices, self.body.get("best_of") or 1)
        factors.speaks = "audio" in self.body
        if factors.tools and not factors.certain_tool_uses:
            factors.unbounded = "a hosted tool in a chat completion"

    def adapt(self, body: Object, to: Destination, limits: Limits | None) -> None:
        if self.streams and to.upstream.stream_usage:
            body["stream_options"] = (body.get("stream_options") or {}) | {"include_usage": True}

    def decoder(self, is_masked: bool) -> ChatDecoder:
        return ChatDecoder(hides_usage=not field(self.body, "stream_options", "include_usage"))


class Completions(Chat):
    layout = Layout("completions", chat_tools, "prompt")
    path = "/completions"
    output_limit_fields = ("max_tokens", "n_predict")
    takes_text, is_conversation = True, False
    probe_body = {"prompt": "Hi"}

    def add_cost_factors(self, factors: CostFactors) -> None:
        super().add_cost_factors(factors)
        factors.choices *= _inputs(self)


class Embeddings(ModelRequest):
    layout = Layout("embeddings", chat_tools, "input")
    path = "/embeddings"
    fields = _Fields
    takes_text, is_conversation = True, False
    probe_body = {"input": "Hi"}

    def add_cost_factors(self, factors: CostFactors) -> None:
        factors.generates = False
        factors.hidden_tokens += TOKENS_PER_MESSAGE * _inputs(self)

    def decoder(self, is_masked: bool) -> ChatDecoder:
        return ChatDecoder()


def _inputs(request: ModelRequest) -> int:
    """A list of numbers is one input, in tokens."""
    given = request.messages[0].decoded()["content"]
    return len(given) if isinstance(given, list) and given and not isinstance(given[0], int) else 1
