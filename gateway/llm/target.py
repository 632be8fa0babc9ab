"""A model request at one destination: the limits that a budget puts on it, and what it is charged."""

import functools
import logging
import math
import time
from abc import ABC, abstractmethod
from decimal import Decimal
from typing import NamedTuple

import msgspec
from cachetools import LRUCache

from sluiceway.conversation.values import Object
from sluiceway.gateway.llm.access import Access, Admitted
from sluiceway.gateway.llm.contents import Contents
from sluiceway.gateway.llm.decoding import ModelDecoder
from sluiceway.gateway.llm.destinations import Destination
from sluiceway.gateway.llm.errors import LONGEST_ERROR, missing_endpoint, upstream_refusal, with_note
from sluiceway.gateway.llm.estimate import TokenEstimate
from sluiceway.gateway.llm.fitting import fitted
from sluiceway.gateway.llm.output_limits import (
    Corrections,
    OutputLimit,
    added_limits,
    corrected,
    output_limit,
)
from sluiceway.gateway.llm.pricing import Pricing
from sluiceway.gateway.llm.quoting import Quoter
from sluiceway.gateway.llm.request import (
    TOKENS_PER_MESSAGE,
    Limits,
    ModelRequest,
    add_search,
    always_searches,
)
from sluiceway.gateway.llm.reshaping import Reshaped
from sluiceway.gateway.llm.slices import Slice
from sluiceway.gateway.llm.translation.hints import MOST_HINTS, refused_hints
from sluiceway.gateway.llm.translation.losses import HEADER, Losses, Uncarried, fit_to_show
from sluiceway.gateway.llm.translation.replies import TranslatedReply
from sluiceway.gateway.llm.translation.requests import TRANSLATED, Translation, Translator, needs_translation
from sluiceway.gateway.pipeline.contract import Decoder, Incoming, ParsedRequest, Target, UpstreamReply
from sluiceway.gateway.upstreams.client import Outgoing
from sluiceway.metering.books import OpenCall
from sluiceway.metering.budgets import Hold, Quote, dollars
from sluiceway.metering.ledger import Ledger
from sluiceway.metering.prices import ZERO
from sluiceway.metering.providers import NEW_LIMIT
from sluiceway.metering.quotes import CostFactors, unpriced
from sluiceway.metering.tokens import TokenCounter
from sluiceway.metering.usage import Usage
from sluiceway.policy.identity import Caller
from sluiceway.store.errors import Refusal
from sluiceway.store.records.calls import Call

log = logging.getLogger(__name__)


class Metering(NamedTuple):
    """What all of a gateway's model calls share."""

    ledger: Ledger
    counter: TokenCounter
    pricing: Pricing
    quoter: Quoter
    corrections: LRUCache[tuple[str, str, str], Corrections]
    """By tenant too, since an error can quote whatever a caller sent."""
    translator: Translator


class BaseModelCall(ParsedRequest, ABC):
    """What a target reads of `call.ModelCall`, which imports this file."""

    parsed: ModelRequest
    factors: CostFactors | None
    admitted: Admitted
    is_masked: bool

    @functools.cached_property
    @abstractmethod
    def estimate(self) -> TokenEstimate: ...

    @abstractmethod
    def as_probe(self) -> "BaseModelCall": ...


class ProviderTarget(Target):
    """Any request at one provider."""

    heeds_keep_alives = False

    def __init__(self, caller: Caller, to: Destination, alias: str) -> None:
        self.caller, self.to, self.alias, self.upstream = caller, to, alias, to.upstream_name
        self.timeout, self.retries = to.timeout, to.upstream.retries
        self.scrubber = to.scrubber(caller.tenant)

    @abstractmethod
    def error_body(self, refusal: Refusal) -> Object:
        """In the caller's API."""

    def encode_error(self, refusal: Refusal, headers: dict[str, str]) -> tuple[int, bytes]:
        headers["content-type"] = "application/json"
        return refusal.status, msgspec.json.encode(self.error_body(refusal))

    def error_message(self, status: int, error: bytes) -> str:
        return upstream_refusal(status, error).message[:LONGEST_ERROR]

    def add_note(self, status: int, headers: dict[str, str], error: bytes, note: str) -> bytes:
        headers["content-type"] = "application/json"
        return with_note(status, error, note, self.error_body)


class ModelTarget(ProviderTarget):
    request: BaseModelCall

    def __init__(
        self,
        request: BaseModelCall,
        caller: Caller,
        to: Destination,
        alias: str,
        access: Access,
        metering: Metering,
    ) -> None:
        super().__init__(caller, to, alias)
        self.request, self._access = request, access
        self.model = (to.settings.model or alias) if request.factors else None
        self._metering, self._pricing = metering, metering.pricing
        self._take_factors(request.factors)
        self._sent = request.parsed
        """The request in the upstream's API."""
        self._translation: Translation | None = None
        self._translated_slices: list[Slice] | None = None
        """The slices that were translated. Masking replaces them, and the translation is then made again."""
        self._limit = OutputLimit({}, 0, None)
        self._known, self._uncounted = Corrections(), 0
        self._is_probe = False

    def translate(self) -> None:
        """Raises if the upstream's API cannot carry the request. A fallback waits until it is needed."""
        request, to = self.request, self.to
        if self._translated_slices is request.parsed.slices or not needs_translation(request.parsed, to):
            return
        self._translation = self._metering.translator.translate(request.parsed, to, self._pricing.family(to))
        self._sent, self._translated_slices = self._translation.sent, request.parsed.slices
        if (asked := request.factors) and (factors := self._sent.cost_factors()):
            framing = factors.hidden_tokens + len(request.parsed.slices) * TOKENS_PER_MESSAGE
            factors.hidden_tokens = max(asked.hidden_tokens, framing)
            factors.long_cache_write = asked.long_cache_write
            self._take_factors(factors)

    def probe(self) -> Target | None:
        """Only a reply says which model a deployment is, and so what to hold for it."""
        if not (self._factors and self._pricing.is_unknown(self.to)):
            return None
        probe = ModelTarget(
            self.request.as_probe(), self.caller, self.to, self.alias, self._access, self._metering
        )
        probe._is_probe = True
        return probe

    def estimate(self, entry: OpenCall) -> None:
        self.translate()  # an attempt's first step, and the first after masking
        call, factors = entry.call, self._factors
        call.cost_usd = ZERO
        if factors:
            call.input_tokens, call.usage_source = self.request.estimate.rough(), "estimated"
            tariff = self._pricing.tariff(self.to, factors.tier)
            call.cost_usd = tariff.cost(Usage(input=call.input_tokens)) if tariff else None
            entry.wait_seconds, entry.discount = factors.wait_seconds, factors.discount

    async def quote(self, smallest_budget: Decimal) -> Quote:
        assert self._factors
        if self._pricing.is_unknown(self.to) and not self._is_probe:
            raise unpriced(f"the deployment behind `{self.alias}`", "`base_model`")
        known = self._metering.corrections.get(self._key, Corrections())
        self._limit = self._output_limit(known)
        quote, self._uncounted = await self._metering.quoter.quote(
            self.request.estimate, self._factors, self.to, self.alias, self._limit, known, smallest_budget
        )
        return quote

    async def encode(self, call: Call, hold: Hold | None) -> Outgoing:
        sent, to, limits = self._sent, self.to, None
        if hold and self._factors:
            fields = self._limit.stated | added_limits(
                sent.body, self._limit, hold.output_limit or 0, to.provider
            )
            fields |= self._metering.quoter.price_limit(self._factors, to, sent.body)
            limits = Limits(fields, hold.tool_uses)
        if self._translation:
            self._translation.drop(self._metering.corrections.get(self._key, Corrections()).hints)
            return sent.encode(to, self.caller.tenant, self._translation.limits(limits), ())
        return fitted(sent, to.provider).encode(
            to, self.caller.tenant, limits, self.request.admitted.unowned.get(to.upstream_name, ())
        )

    def decoder(self) -> Decoder:
        """For a translated reply, `incoming` replaces `_decoder`: the ledger goes by the upstream's words."""
        self._decoder = self._callers_decoder = self.request.parsed.decoder(self.request.is_masked)
        return self._decoder

    def incoming(self, reply: UpstreamReply, headers: dict[str, str]) -> Incoming:
        api, translation = self._sent.endpoint, self._translation
        body: Incoming = reply
        if api not in TRANSLATED:
            return reply
        if reply.is_streaming != self.request.streams:
            body, headers["content-type"] = Reshaped(reply, api, self._new_decoder()), "application/json"
        if translation is None:
            self._decoder.must_answer = True
            return body
        self._decoder = self._new_decoder()
        self._decoder.read_headers(reply.headers)
        self._report(headers, translation.losses)
        return TranslatedReply(
            body,
            translation,
            self._decoder,
            lambda: self._guess(self.request.estimate.likely()),
            functools.partial(self._report, headers),
        )

    def reword(self, status: int, headers: dict[str, str], error: bytes) -> tuple[int, bytes]:
        other = "messages" if self._sent.path == "/chat/completions" else "chat"
        advice = (
            f"Check its `base_url`, and set its `api` to what it speaks, such as `api: [{other}]`."
            " Chat completions, Responses and Messages are then translated."
        )
        missing = self.model and missing_endpoint(status, error, self.upstream, self._sent.path, advice)
        if missing:
            return self.encode_error(missing, headers)
        if self._translation is None:
            return status, error
        self._report(headers, self._translation.losses)
        return self.encode_error(upstream_refusal(status, error), headers)

    def error_body(self, refusal: Refusal) -> Object:
        return self.request.parsed.error_body(refusal)

    async def authorize_reply(self, call: Call) -> None:
        await self._access.authorize_reply(
            self.caller, self.request.admitted, self.to, call, self._callers_decoder
        )

    def learn_from(self, status: int, error: bytes, hold: Hold | None) -> bool:
        name, corrections = self._limit.open_field, self._metering.corrections
        if status not in (400, 422):
            return False
        known = corrections.get(self._key, Corrections())
        if self._translation and (refused := refused_hints(self._sent.body, error)):
            corrections[self._key] = msgspec.structs.replace(
                known, hints=(*known.hints, *refused)[-MOST_HINTS:]
            )
            return True
        if not (name and hold and hold.output_limit):
            return False
        corrections[self._key] = corrected(known, error.decode(errors="replace"), name, hold.output_limit)
        return corrections[self._key] != self._known

    def bills_refusal(self, status: int, error: bytes) -> bool:
        return self.to.provider.bills_filtered_prompts and (
            status == 408 or (status == 400 and upstream_refusal(status, error).code == "content_filter")
        )

    def outlives_caller(self) -> bool:
        is_silent = not self.request.streams or not any(self._texts())
        return is_silent or self.to.provider.finishes_streams or self._works_unseen()

    def charge(self, entry: OpenCall, *, may_be_billed: bool, was_cut: bool) -> bool:
        call, factors, decoder = entry.call, self._factors, self._decoder
        if factors and decoder.is_unfinished:
            return False
        is_free = decoder.is_replayed or (
            decoder.error
            and not decoder.usage
            and (self.to.provider.waives_failures or not decoder.has_content)
        )
        if not (factors and may_be_billed) or is_free:
            call.usage_source = "none"
            self._apply(call, factors, Usage())
            return True
        went_on = was_cut and self.outlives_caller()
        if not decoder.error and (decoder.model or (call.status < 400 and not was_cut)):
            self._pricing.note_reply(self.to, factors, decoder)
        decoder.usage_is_partial |= not decoder.is_whole()
        is_reported = decoder.usage is not None and not decoder.usage_is_partial
        usage = (
            decoder.usage if decoder.usage and is_reported else self._guess(self.request.estimate.likely())
        )
        usage.tool_uses = factors.certain_tool_uses | usage.tool_uses
        call.usage_source = "reported" if is_reported else "estimated"
        self._apply(call, factors, usage)
        if entry.hold.amount and not is_reported:
            entry.likely_cost = call.cost_usd
            self._charge_no_less(entry, usage, went_on)
        call.history_tokens = round(call.input_tokens * self.request.parsed.history_share())
        return True

    async def settled(self) -> None:
        """Charge a background response when it is first seen to have ended. Later looks find it closed."""
        pending, decoder, ledger = self.request.admitted.background_call, self._decoder, self._metering.ledger
        if pending and decoder.is_final and (entry := await ledger.find_open(self.caller.tenant, pending)):
            call = entry.call
            call.status, call.error, call.finish_reason = 200, None, decoder.finish_reason
            call.usage_source = "reported" if decoder.usage else "estimated"
            self._apply(
                call, CostFactors(discount=entry.discount), decoder.usage or self._guess(call.input_tokens)
            )
            entry.likely_cost = call.cost_usd
            if entry.hold.amount and not decoder.usage and self._pricing.family(self.to).hides_thinking:
                call.cost_usd = dollars(entry.hold.amount)
            await ledger.settle(entry)

    @property
    def _key(self) -> tuple[str, str, str]:
        return self.caller.tenant, self.to.upstream_name, self.to.model

    def _new_decoder(self) -> ModelDecoder:
        decoder = self._sent.decoder(is_masked=False)
        decoder.must_answer = True
        return decoder

    def _take_factors(self, factors: CostFactors | None) -> None:
        if factors and self.to.settings.model and always_searches(self.to.model):
            add_search(factors := msgspec.structs.replace(factors))
        self._factors = factors

    def _report(self, headers: dict[str, str], losses: Losses) -> None:
        if losses:
            earlier = headers[HEADER].split(", ") if HEADER in headers else []
            headers[HEADER] = ", ".join(shown := fit_to_show([*earlier, *losses]))
            self._metering.translator.count(self.caller.tenant, {*shown} - {*earlier})

    def _output_limit(self, known: Corrections) -> OutputLimit:
        self._known, sent, provider = known, self._sent, self.to.provider
        if not (names := sent.output_limit_fields):
            return OutputLimit({}, 0, None)
        obeyed = provider.output_limits if NEW_LIMIT in names else names[:1]
        first = known.name or (NEW_LIMIT if self._pricing.family(self.to).needs_new_limit else None)
        if first and (first in obeyed or (known.name and first in names)):
            obeyed = (first, *obeyed)
        return output_limit(sent.body, names, obeyed, provider)

    def _charge_no_less(self, entry: OpenCall, usage: Usage, went_on: bool) -> None:
        """With no usage to go by, a budget is charged the most that the provider may have billed."""
        call, decoder, family = entry.call, self._decoder, self._pricing.family(self.to)
        usage.output = math.ceil(usage.output * family.token_margin)
        if decoder.usage is None:
            most = math.ceil(usage.input * family.token_margin) + self._uncounted
            usage.input = min(most, family.context_window or most)
        self._apply(call, self._factors, usage)
        is_unseen = went_on or (decoder.is_whole() and not decoder.error and self._works_unseen())
        held = dollars(entry.hold.amount)
        call.cost_usd = held if is_unseen or call.cost_usd is None else min(call.cost_usd, held)

    def _works_unseen(self) -> bool:
        """Whether it is billed for work that its reply does not show."""
        factors = self._factors
        return bool(
            factors and (factors.tools or factors.thinks or self._pricing.family(self.to).hides_thinking)
        )

    def _texts(self) -> list[str]:
        return list(Contents({"output": self._decoder.messages()}).texts())

    def _guess(self, input_tokens: int) -> Usage:
        usage = self._decoder.usage or Usage(input=input_tokens)
        usage.output = max(usage.output, self._metering.counter.count(self._texts()))
        return usage

    def _apply(self, call: Call, factors: CostFactors | None, usage: Usage) -> None:
        call.input_tokens = usage.input
        call.cached_tokens = usage.cached
        call.cache_write_tokens = usage.cache_write
        call.output_tokens, call.reasoning_tokens = usage.output, usage.reasoning
        decoder = None if call.usage_source == "none" else self._decoder
        costs = self._pricing.cost(self.to, factors, decoder, usage) if factors else (ZERO, ZERO, 0)
        call.cost_usd, call.cache_savings_usd, call.cache_discount = costs
        if call.cost_usd is None and usage.input:
            _warn_unpriced(call.model, call.upstream, int(time.monotonic() // 3600))


@functools.lru_cache(maxsize=256)
def _warn_unpriced(model: str | None, upstream: str | None, hour: int) -> None:
    """`hour` is part of the cache's key, so that the warning comes once an hour."""
    log.warning(
        "No price is known for `%s` at `%s`, or for a part of the call, so its cost is NULL."
        " Set `price` in the config.",
        model,
        upstream,
    )


def able_targets(request: BaseModelCall, targets: list[ModelTarget]) -> list[ModelTarget]:
    """Skip the leading targets to whose API the request cannot be translated."""
    refusals = []
    for position, target in enumerate(targets):
        try:
            target.translate()
        except Uncarried as refusal:
            refusals.append(refusal)
            request.note_skipped(target, refusal)
        else:
            return targets[position:]
    raise refusals[0]
