"""The most that a request can cost at one destination."""

from decimal import Decimal

import msgspec

from sluiceway.conversation.values import Object
from sluiceway.gateway.llm.destinations import Destination
from sluiceway.gateway.llm.estimate import TokenEstimate
from sluiceway.gateway.llm.output_limits import Corrections, OutputLimit
from sluiceway.gateway.llm.pricing import Pricing, covers
from sluiceway.metering.budgets import SHORTEST_REPLY, Quote, picodollars
from sluiceway.metering.media import MediaCounter
from sluiceway.metering.models import Model
from sluiceway.metering.prices import Tariff, dearest_tariff, listed_tariff
from sluiceway.metering.quotes import Candidate, CostFactors, quote, unpriced
from sluiceway.metering.tokens import TokenCounter

NEGLIGIBLE_SHARE = Decimal("0.001")
SHORTEST_ROOM = 256


class Quoter:
    def __init__(self, pricing: Pricing, counter: TokenCounter) -> None:
        self._pricing = pricing
        self._media = MediaCounter(counter)

    async def quote(
        self,
        size: TokenEstimate,
        factors: CostFactors,
        to: Destination,
        label: str,
        limit: OutputLimit,
        known: Corrections,
        smallest_budget: Decimal,
    ) -> tuple[Quote, int]:
        """Also returns the tokens that it holds for what is not the request's own text."""
        family, media = self._pricing.family(to), size.media
        is_unlimited = factors.takes_no_limit or (to.provider.unlimited_thinking and family.hides_thinking)
        unlimited = family.max_output if is_unlimited else 0
        kinds = {each.kind for each in media}
        factors = msgspec.structs.replace(
            factors,
            output_tokens=max(limit.tokens, factors.output_tokens) + unlimited,
            needs_output_limit=limit.open_field is not None,
            surcharge=factors.surcharge * self._pricing.surcharge(to) * to.provider.price_spread,
            hears="audio" in kinds,
            may_hear=bool(size.stored_tokens) or bool(kinds - {"image"}),
        )
        if factors.tools and to.provider.unlimited_tools and not factors.certain_tool_uses:
            factors.unbounded = "this provider's hosted tools"
        priced = [(tariff, family) for tariff in self._own_tariffs(to, factors, label)]
        others = [self._listed(to, name, factors, "one of `models`") for name in factors.other_models]
        uncounted = {model: size.stored_tokens + size.opaque_tokens for _, model in (*priced, *others)}
        for model in uncounted if media else ():
            uncounted[model] += await self._media.most_tokens(media, model)

        def consulted(name: str) -> Candidate:
            return Candidate(*self._listed(to, name, CostFactors(), "the advisor's model"), 0, 0)

        def quote_for(text: dict[Model, int]) -> Quote:
            candidates = [
                Candidate(tariff, m, text[m] + size.token_ids, uncounted[m])
                for tariff, m in (*priced, *others)
            ]
            most = self._most_output(size, to, family, known, text[family] + uncounted[family])
            return quote(factors, candidates[: len(priced)], candidates[len(priced) :], consulted, most)

        # Text is not tokenised if even a token for each byte is negligible.
        found = quote_for(dict.fromkeys(uncounted, size.text.bytes))
        input_cost = found.terms[0].fixed - found.terms[0].per_output_token * factors.output_tokens
        if input_cost > picodollars(smallest_budget * NEGLIGIBLE_SHARE) or known.context_window:
            found = quote_for({model: await size.most(model) for model in uncounted})
        return found, uncounted[family]

    def price_limit(self, factors: CostFactors, to: Destination, body: Object) -> Object:
        """The field that keeps OpenRouter from a host that is dearer than was held."""
        if (spread := to.provider.price_spread) == 1:
            return {}
        others = (listed_tariff(to.provider, name, factors.tier) for name in factors.other_models)
        tariffs = list(filter(None, (self._pricing.tariff(to, factors.tier), *others)))
        routing = body["provider"] if isinstance(body.get("provider"), dict) else {}
        most = dict(routing["max_price"]) if isinstance(routing.get("max_price"), dict) else {}
        for name, kind in (("prompt", "input"), ("completion", "output")):
            held = float(max(each.dearest((kind,)) for each in tariffs) * spread)
            most[name] = min(most[name], held) if type(most.get(name)) in (int, float) else held
        return {"provider": routing | {"max_price": most}}

    def _own_tariffs(self, to: Destination, factors: CostFactors, label: str) -> tuple[Tariff, ...]:
        if self._pricing.is_unknown(to):
            return (dearest_tariff(to.provider),)
        tariffs = self._pricing.tariffs(to, factors.tier)
        if not (tariffs and covers(tariffs[0], factors)):
            raise unpriced(f"`{label}` on this service tier" if factors.tier else f"`{label}`")
        return tariffs

    def _listed(self, to: Destination, name: str, factors: CostFactors, what: str) -> tuple[Tariff, Model]:
        tariff = listed_tariff(to.provider, name, factors.tier)
        if tariff is None or not covers(tariff, factors):
            raise unpriced(what)
        return tariff, self._pricing.family(to, name)

    def _most_output(
        self, size: TokenEstimate, to: Destination, family: Model, known: Corrections, read: int
    ) -> int:
        """Some servers refuse a limit that does not fit into the context window beside the input."""
        if self._pricing.is_unknown(to):
            return SHORTEST_REPLY
        most = min(family.max_output, known.max_output or family.max_output)
        if window := known.context_window:
            return min(most, max(window - read - SHORTEST_ROOM, (window - size.likely()) // 4, SHORTEST_ROOM))
        return most
