"""Which model a destination really is, and so which prices and limits apply to it."""

import functools
import re
import time
from decimal import Decimal

import msgspec
from cachetools import LRUCache

from sluiceway.gateway.llm.decoding import ModelDecoder
from sluiceway.gateway.llm.destinations import Destination
from sluiceway.metering.models import LARGE_CONTEXT, Model, family_of
from sluiceway.metering.prices import PICODOLLAR, Tariff, listed_context, listed_tariff, own_tariff
from sluiceway.metering.quotes import CostFactors
from sluiceway.metering.usage import REGIONAL_SURCHARGE, Usage, reported_cost
from sluiceway.policy.model import LONGEST_NAME

MODELS_PER_NAME = 8

_SNAPSHOT = re.compile(r"-(\d{8}|\d{4}-\d\d-\d\d)$")


class Pricing:
    def __init__(self) -> None:
        self._served = LRUCache[tuple[str, str], tuple[str, ...]](10_000)
        """The models that replies have named, by address and requested name. The latest is first."""
        # Every call asks for these several times. They change only with what has served, and with the time.
        remember = functools.lru_cache(maxsize=4096)
        self.models, self.family = remember(self._models), remember(self._family)
        self._tariff, self._tariffs = remember(self._find_tariff), remember(self._find_tariffs)

    def _models(self, to: Destination) -> tuple[str, ...]:
        """Those that may answer. There are none for a deployment that has not answered yet."""
        served = self._served.get((to.upstream.base_url, to.model), ())
        if to.settings.base_model:
            return to.settings.base_model, *served
        return served if to.provider.has_deployments else (to.model, *served)

    def is_unknown(self, to: Destination) -> bool:
        return to.provider.has_deployments and not (to.settings.price or self.models(to))

    def note_reply(self, to: Destination, factors: CostFactors, decoder: ModelDecoder) -> None:
        name, known = _named(decoder) or to.model, self.models(to)
        if name not in known and not factors.other_models and not (known and name == to.model):
            key = to.upstream.base_url, to.model
            self._served[key] = (name, *self._served.get(key, ()))[:MODELS_PER_NAME]
            for cache in (self.models, self.family, self._tariff, self._tariffs):
                cache.cache_clear()

    def _family(self, to: Destination, name: str | None = None) -> Model:
        """With what the config says of it, unless `name` is some other model."""
        own, model = to.settings, name or next(iter(self.models(to)), to.model)
        family = family_of(model)
        window = max(listed_context(to.provider, model) or LARGE_CONTEXT, family.context_window or 0)
        if name:
            return msgspec.structs.replace(family, context_window=window)
        stated = (
            {} if own.image_tokens is None else {"image_tokens": own.image_tokens, "low_detail_tokens": None}
        )
        return msgspec.structs.replace(
            family,
            max_output=own.max_output or family.max_output,
            context_window=own.context_window or window,
            **stated,
        )

    def tariff(self, to: Destination, tier: str | None, name: str | None = None) -> Tariff | None:
        """The config's, or else that which is listed for `name`, or for the model that was asked for."""
        return self._tariff(to, tier, name, time.time() // 60)

    def tariffs(self, to: Destination, tier: str | None) -> tuple[Tariff, ...]:
        """Each at which it may answer, the expected one first. There are none if that one is unknown."""
        return self._tariffs(to, tier, time.time() // 60)

    def _find_tariffs(self, to: Destination, tier: str | None, minute: float) -> tuple[Tariff, ...]:
        if (expected := self.tariff(to, tier)) is None:
            return ()
        others = [self.tariff(to, tier, name) for name in self.models(to)[1:]]
        if to.provider.account_tier and tier in (None, "auto"):
            others.append(self.tariff(to, to.provider.account_tier))
        return tuple(dict.fromkeys((expected, *filter(None, others))))

    def _find_tariff(
        self, to: Destination, tier: str | None, name: str | None, minute: float
    ) -> Tariff | None:
        if to.settings.price:
            return own_tariff(to.settings.price, tier, to.provider)
        asked = self.models(to)[:1]
        if name is None or (name == to.model and asked):  # Azure's Responses repeat the deployment's name
            names: tuple[str, ...] = asked
        else:
            names = (name,) if to.provider.has_deployments and not to.settings.base_model else (name, *asked)
        if to.provider.has_deployments:  # Azure dates some models that their maker does not
            names += tuple(_SNAPSHOT.sub("", each) for each in names)
        found = next(filter(None, (listed_tariff(to.provider, each, tier) for each in names)), None)
        fee = next((fee for part, fee in to.provider.input_fees.items() if part in to.model.lower()), None)
        return found.with_input_fee(fee) if found and fee else found

    def surcharge(self, to: Destination, name: str | None = None) -> Decimal | int:
        pattern = None if to.settings.price else to.provider.regional_url
        is_regional = pattern and re.match(pattern, to.upstream.base_url)
        return REGIONAL_SURCHARGE if is_regional and family_of(name or to.model).regional_surcharge else 1

    def cost(
        self, to: Destination, factors: CostFactors, decoder: ModelDecoder | None, usage: Usage
    ) -> tuple[Decimal | None, Decimal | None, float]:
        """The bill, what the cache saved, and its discount. The reply says which model and tier served."""
        name = _named(decoder) if decoder else None
        served_tier = decoder.tier if decoder and isinstance(decoder.tier, str) else factors.tier
        tariff = self._served_by(to, factors, name, served_tier) or self._served_by(
            to, factors, name, factors.tier
        )
        usage.multiplier *= self.surcharge(to, name) * factors.discount
        if usage.cache_write_12h is None and factors.long_cache_write == "cache_write_12h":
            usage.cache_write_12h = usage.cache_write
        savings, discount = (
            (tariff.cache_savings(usage), tariff.cache_discount(usage)) if tariff else (None, 0)
        )
        is_final = decoder is not None and not decoder.usage_is_partial
        if (
            decoder
            and is_final
            and (reported := reported_cost(decoder.usage_report, to.provider)) is not None
        ):
            return reported.quantize(PICODOLLAR), savings, discount
        cost = tariff.cost(usage) if tariff else None
        for model, used in usage.others:
            is_own = _SNAPSHOT.sub("", model) == _SNAPSHOT.sub("", to.model)
            other = self.tariff(to, None) if is_own else listed_tariff(to.provider, model, None)
            part = other.cost(used) if other else None
            cost = None if cost is None or part is None else cost + part
        return (None, None, 0) if cost is None else (cost, savings, discount)

    def _served_by(
        self, to: Destination, factors: CostFactors, name: str | None, tier: str | None
    ) -> Tariff | None:
        if name and _is_alternative(to.model, name, factors.other_models):
            tariff = listed_tariff(to.provider, name, tier)
        else:
            tariff = self.tariff(to, tier, name)
        return tariff if tariff and covers(tariff, factors) else None


def covers(tariff: Tariff, factors: CostFactors) -> bool:
    """A price of input alone does for embeddings, and must not make a chat's output free."""
    return "input" in tariff.kinds and (not factors.generates or "output" in tariff.kinds)


def _named(decoder: ModelDecoder) -> str | None:
    name = decoder.served_model or decoder.model
    return name[:LONGEST_NAME] if isinstance(name, str) else None


def _is_alternative(asked: str, answered: str, others: list[str]) -> bool:
    """Whether one of the request's other models answered, and not a dated snapshot of the one asked for."""
    if answered == asked or not answered.startswith(tuple(others)):
        return False
    return answered in others or _SNAPSHOT.sub("", answered) != asked.removesuffix("-latest")
