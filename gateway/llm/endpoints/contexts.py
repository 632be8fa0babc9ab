"""Counting a prompt's tokens, and compacting it. Both take a request in the shape of a model call."""

from collections.abc import Sequence

from sluiceway.conversation.values import Object
from sluiceway.gateway.http.routing import route
from sluiceway.gateway.http.wire import Http
from sluiceway.gateway.llm.call import ModelCall, Models
from sluiceway.gateway.llm.destinations import Destination
from sluiceway.gateway.llm.estimate import TokenEstimate
from sluiceway.gateway.llm.messages import Messages
from sluiceway.gateway.llm.request import Limits, ModelRequest
from sluiceway.gateway.llm.responses import Responses
from sluiceway.gateway.llm.routes import read_request
from sluiceway.gateway.llm.target import ModelTarget
from sluiceway.gateway.pipeline.limiting import Limiter
from sluiceway.gateway.pipeline.sinks import Buffer
from sluiceway.metering.quotes import CostFactors
from sluiceway.policy.identity import Caller
from sluiceway.redaction.messages import RawMessage
from sluiceway.store.errors import Refusal
from sluiceway.store.sealing import TenantKeys

NOT_SERVED = (404, 405, 501)
USUAL_MEDIA_TOKENS = 1600


class CountMessages(Messages):
    path = "/messages/count_tokens"

    def cost_factors(self) -> None:
        return None


class CountResponses(Responses):
    path = "/responses/input_tokens"

    def cost_factors(self) -> None:
        return None


class Compaction(Responses):
    path = "/responses/compact"
    output_limit_fields = ()  # type: ignore[assignment]

    def add_cost_factors(self, factors: CostFactors) -> None:
        factors.tools, factors.certain_tool_uses = [], {}  # they are read, and not run
        factors.takes_no_limit = True

    def adapt(self, body: Object, to: Destination, limits: Limits | None) -> None:
        pass


class NotSpoken(Refusal):
    def __init__(self, what: str, model: str) -> None:
        message = (
            f"The model `{model}` is at an upstream of another API, and {what} is not translated."
            if model
            else f"No upstream that this call may use speaks the API of {what}, which is not translated."
        )
        super().__init__(404, "not_supported", message)


class NativeCall(ModelCall):
    """No other API has this request, so it goes only to upstreams that speak its own."""

    takes_defaults = False

    def __init__(self, models: Models, request: ModelRequest) -> None:
        request.endpoint = request.path[1:].replace("/", ".")
        super().__init__(models, request)
        self.conversation = None

    def reaches(self, to: Destination) -> bool:
        return to.speaks(self.parsed.layout.endpoint)

    async def authorize(self, caller: Caller) -> tuple[Caller, Sequence[ModelTarget]]:
        caller, targets = await super().authorize(caller)
        if not targets:
            raise NotSpoken(
                self.what, await self._models.core.authority.label(caller.tenant, self.parsed.model)
            )
        return caller, targets

    @property
    def what(self) -> str:
        return self.parsed.path


class _Count(NativeCall):
    """Another model's count would mislead, and the prompt is not stored, since the real call follows."""

    def messages(self, keys: TenantKeys) -> Sequence[RawMessage]:
        return ()

    def reaches(self, to: Destination) -> bool:
        return to.alias == self.parsed.model and super().reaches(to)


@route("/v1/messages/count_tokens", "POST")
async def count_messages(http: Http, models: Models, limiter: Limiter) -> None:
    """Counts a Messages request's input: at the upstream if it can, and otherwise by tiktoken."""
    await _count(http, models, limiter, CountMessages, {})


@route("/v1/responses/input_tokens", "POST")
async def count_responses(http: Http, models: Models, limiter: Limiter) -> None:
    """Counts a Responses request's input: at the upstream if it can, and otherwise by tiktoken."""
    await _count(http, models, limiter, CountResponses, {"object": "response.input_tokens"})


@route("/v1/responses/compact", "POST")
async def compact(http: Http, models: Models, limiter: Limiter) -> None:
    """Compacts a conversation, at an upstream that speaks Responses."""
    caller, request = await read_request(http, models, limiter, Compaction)
    with http.until_disconnect():
        await models.core.pipeline.call(caller, NativeCall(models, request), http)


async def _count(http: Http, models: Models, limiter: Limiter, api: type[ModelRequest], rest: Object) -> None:
    caller, request = await read_request(http, models, limiter, api)
    call, reply = _Count(models, request), Buffer()
    with http.until_disconnect():
        try:
            await models.core.pipeline.call(caller, call, reply)
        except NotSpoken:
            reply.status = 404
        if reply.status not in NOT_SERVED:
            await reply.pass_to(http)
            return
        factors = ModelRequest.cost_factors(request)
        assert factors
        size = TokenEstimate(request, factors, call.admitted.stored_tokens, models.counter)
        tokens = size.likely() + USUAL_MEDIA_TOKENS * len(size.media)
        await http.reply(rest | {"input_tokens": tokens}, headers={"x-sluiceway-count": "estimated"})


ROUTES = [count_messages, count_responses, compact]
