"""A graph's model calls: the pipeline, with the reply gathered instead of sent on a socket."""

import msgspec
from multidict import CIMultiDict

from sluiceway.conversation.messages import content_text
from sluiceway.conversation.values import Object, string
from sluiceway.gateway.http.errors import Unanswered
from sluiceway.gateway.llm.call import Models
from sluiceway.gateway.llm.chat import Chat
from sluiceway.gateway.llm.chat_decoder import ChatDecoder
from sluiceway.gateway.pipeline.sinks import Gatherer
from sluiceway.gateway.upstreams.retries import is_too_long
from sluiceway.graph.calls import TOO_LONG, CallFailed, ModelReply, OnText
from sluiceway.metering.prices import listed_context
from sluiceway.policy.identity import Caller
from sluiceway.store.errors import Refusal

FILTER_CODES = ("content_filter", "content_policy_violation", "data_inspection_failed")


class PipelineModels:
    def __init__(self, models: Models) -> None:
        self._models = models

    async def chat(self, caller: Caller, request: Object, on_text: OnText | None = None) -> ModelReply:
        raw = msgspec.json.encode(request | {"stream": True} if on_text else request)
        decoder, errors = ChatDecoder(), list[Object]()

        async def take(value: Object) -> None:
            if value.get("error"):
                errors.append(value)
            if not sink.is_stream:
                return decoder.read_body(value)
            for delta in decoder.read_event(value) or ():
                if on_text and delta.channel == (0, "delta", "content"):
                    await on_text(delta.text)
            return None

        sink = Gatherer(take)
        try:
            parsed = await self._models.parse(Chat, caller, raw, CIMultiDict())
            call = (await self._models.call(caller, parsed, sink)).call
        except Unanswered as error:
            raise CallFailed(error.status, error.code, error.message) from error
        messages, first = decoder.messages(), errors[0]["error"] if errors else None
        code, said = string(first, "code") or "", string(first, "message")
        if code.startswith("approval_"):
            raise Refusal(403, code, said or "")
        if call.error == "permission_denied":
            raise Refusal(403, call.error, said or "The model called a tool that the policy denies.")
        if call.error or not (messages and isinstance(messages[0], dict)):
            status = call.status if call.status >= 400 else 502
            is_filtered = any(string(each, "error", "code") in FILTER_CODES for each in errors)
            code = "content_filter" if is_filtered else call.error or "upstream_error"
            if status == 413 or (status != 429 and is_too_long(400, msgspec.json.encode(errors))):
                code = TOO_LONG
            raise CallFailed(status, code, said or f"The model answered {status}.")
        if on_text and not sink.is_stream and (text := content_text(messages[0].get("content"))):
            await on_text(text)
        return ModelReply(
            call_id=call.call_id,
            message=messages[0],
            finish_reason=next(iter(decoder.stated_reasons.values()), None),
            input_tokens=call.input_tokens,
            output_tokens=call.output_tokens,
            cost_usd=call.cost_usd,
            charges={call.currency: call.charge} if call.currency and call.charge is not None else {},
        )

    def context_window(self, model: str) -> int | None:
        destinations = self._models.directory.resolve(model)
        windows = (to.settings.context_window or listed_context(to.provider, to.model) for to in destinations)
        return min(filter(None, windows), default=None)

    def timeout(self, model: str) -> float | None:
        return max((to.timeout for to in self._models.directory.resolve(model)), default=None)
