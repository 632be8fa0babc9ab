"""What tokens cost: the config's own prices, or else genai-prices'. All arithmetic is in Decimal."""

import bisect
import functools
import operator
import re
import time
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from decimal import Decimal
from typing import TYPE_CHECKING, Annotated

import msgspec
from msgspec import Meta

from sluiceway.metering.providers import UNKNOWN, Provider, listed_providers
from sluiceway.metering.usage import Usage

if TYPE_CHECKING:
    from genai_prices.types import ModelInfo, TieredPrices

PICODOLLAR = Decimal("1E-12")
ZERO = Decimal(0)

STANDARD_TIERS = frozenset({None, "auto", "default", "standard", "standard_only", "on_demand"})
DISCOUNT_TIERS = frozenset({"flex"})
"""Tiers that never cost more than the standard price, which stands in where theirs is unknown."""
BATCH = "batch"
BATCH_SHARE = Decimal("0.5")
"""Of the standard price of tokens, where no batch price is stated."""

Rates = Mapping[str, Decimal]
"""Dollars per million tokens, by the names in `TokenPrice`. A kind that is missing has no known price."""

_LISTED_RATES = {
    "input": "input_mtok",
    "cached_input": "cache_read_mtok",
    "cache_write": "cache_write_mtok",
    "cache_write_1h": "cache_write_1h_mtok",
    "audio_input": "input_audio_mtok",
    "image_input": "input_image_mtok",
    "output": "output_mtok",
    "reasoning": "output_reasoning_mtok",
    "audio_output": "output_audio_mtok",
    "image_output": "output_image_mtok",
}
_LISTED_TOOLS = {"web_search": "web_searches_kcount", "file_search": "storage_searches_kcount"}
_LISTED_UNITS = {"per_minute": ("audio_hours", 60), "per_million_characters": ("input_mchars", 1)}
UNITS = ("per_image", "per_minute", "per_million_characters", "per_search")
_DEFAULT_RATES: Mapping[str, tuple[str, Decimal | int]] = {
    "cached_input": ("input", 1),
    "explicit_cached_input": ("cached_input", 1),
    "cache_write": ("input", 1),
    "cache_write_1h": ("input", 2),
    "cache_write_12h": ("input", 2),
    "image_input": ("input", 1),
    "reasoning": ("output", 1),
}
_PARTS = {
    ("cached_input", "input"): "cached",
    ("explicit_cached_input", "cached_input"): "explicit_cached",
    ("cache_write", "input"): "cache_write",
    ("cache_write_1h", "cache_write"): "cache_write_1h",
    ("cache_write_12h", "cache_write"): "cache_write_12h",
    ("audio_input", "input"): "audio_input",
    ("image_input", "input"): "image_input",
    ("reasoning", "output"): "reasoning",
    ("audio_output", "output"): "audio_output",
    ("image_output", "output"): "image_output",
}
"""A kind of token and the kind that it is counted within, with its field in `Usage`."""
_part_counts = operator.attrgetter(*_PARTS.values())


def _about(text: str) -> Meta:
    return Meta(description=text)


class TokenPrice(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """US dollars per million tokens."""

    input: Annotated[Decimal, _about("Input that is neither read from a cache nor written to one.")]
    output: Annotated[Decimal | None, _about("Output. Only a model for embeddings does without it.")] = None
    cached_input: Annotated[
        Decimal | None, _about("Cache reads. Default: `input`, times 0.1 at Anthropic and 0.2 at DashScope.")
    ] = None
    explicit_cached_input: Annotated[
        Decimal | None, _about("Reads of DashScope's explicit cache. Default: half of `cached_input`.")
    ] = None
    cache_write: Annotated[
        Decimal | None, _about("Cache writes. Default: `input`, times 1.25 at Anthropic and DashScope.")
    ] = None
    cache_write_1h: Annotated[Decimal | None, _about("One-hour cache writes. Default: twice `input`.")] = None
    cache_write_12h: Annotated[Decimal | None, _about("12-hour cache writes. Default: twice `input`.")] = None
    image_input: Annotated[Decimal | None, _about("Images that the model reads. Default: `input`.")] = None
    audio_input: Annotated[Decimal | None, _about("Audio that the model hears. Default: unpriced.")] = None
    reasoning: Annotated[
        Decimal | None, _about("Thinking, and at DashScope the answer after it. Default: `output`.")
    ] = None
    audio_output: Annotated[Decimal | None, _about("Audio that the model speaks. Default: unpriced.")] = None
    image_output: Annotated[Decimal | None, _about("Images that the model draws. Default: unpriced.")] = None

    def __post_init__(self) -> None:
        """Refuse a price for one token. No model costs that much for one, or that little for a million."""
        for name in (*TokenPrice.__struct_fields__, "per_million_characters"):
            least = Decimal("0.001" if name in ("input", "output") else "0.0001")
            if 0 < (price := getattr(self, name, None) or ZERO) < least:
                meant = price.scaleb(6).normalize()
                raise ValueError(f"`{name}` is the price of a million. For {price:f} each, write {meant:f}.")


class Tier(TokenPrice, frozen=True, kw_only=True):
    """The prices of all of a call's tokens, once its input passes a size."""

    above: Annotated[int, _about("The number of input tokens above which these prices apply.")]


class TieredPrice(TokenPrice, frozen=True, kw_only=True):
    """US dollars per million tokens."""

    tiers: Annotated[tuple[Tier, ...], _about("Other prices for long inputs.")] = ()

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.output is not None and any(tier.output is None for tier in self.tiers):
            raise ValueError("each of `tiers` needs its own `output`.")
        if len({tier.above for tier in self.tiers}) < len(self.tiers):
            raise ValueError("two of `tiers` have the same `above`.")


class Price(TieredPrice, frozen=True, kw_only=True):
    """A model's prices, in US dollars per million tokens."""

    input: Annotated[
        Decimal | None, _about("Input that is neither read from a cache nor written to one.")
    ] = None  # type: ignore[assignment]
    service_tiers: Annotated[
        dict[str, TieredPrice], _about("Prices on tiers such as `priority`. Default for `batch`: half.")
    ] = {}
    tools: Annotated[dict[str, Decimal], _about("Dollars for each use of a hosted tool, by its type.")] = {}
    per_image: Annotated[Decimal | None, _about("Dollars for each image drawn, in place of tokens.")] = None
    per_minute: Annotated[Decimal | None, _about("Dollars for each minute transcribed, likewise.")] = None
    per_million_characters: Annotated[Decimal | None, _about("Dollars for speech, likewise.")] = None
    per_search: Annotated[Decimal | None, _about("Dollars for each hundred documents ranked, likewise.")] = (
        None
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.input is None and all(getattr(self, unit) is None for unit in UNITS):
            raise ValueError("a price needs `input`, or a price for a unit, such as `per_image`.")


@dataclass(frozen=True, eq=False)
class Tariff:
    """One model's prices at one time, on one service tier."""

    tiers: tuple[tuple[int, Rates], ...]
    """Each applies above its number of input tokens. The smallest is first."""
    per_tool_use: Mapping[str, Decimal]
    per_request: Decimal = ZERO
    per_unit: Mapping[str, Decimal] = field(default_factory=dict)
    """By the names in `UNITS`."""
    has_thinking_mode: bool = False

    def scaled(self, share: Decimal) -> "Tariff":
        tiers = ((above, {kind: rate * share for kind, rate in rates.items()}) for above, rates in self.tiers)
        return replace(self, tiers=tuple(tiers))

    def with_input_fee(self, fee: Decimal) -> "Tariff":
        def raised(rates: Rates) -> Rates:
            return {kind: rate + fee * ("input" in kind or "cache" in kind) for kind, rate in rates.items()}

        return replace(self, tiers=tuple((above, raised(rates)) for above, rates in self.tiers))

    @functools.cached_property
    def kinds(self) -> frozenset[str]:
        """Those that have a price at every size."""
        return frozenset.intersection(*(frozenset(rates) for _, rates in self.tiers))

    def reached(self, input_tokens: float) -> int:
        """How many of the tiers this much input reaches."""
        return bisect.bisect_left(self.tiers, input_tokens, key=operator.itemgetter(0))

    def rates(self, input_tokens: int) -> Rates:
        return self.tiers[self.reached(input_tokens) - 1][1]

    def dearest(self, kinds: tuple[str, ...], reached: int | None = None) -> Decimal:
        """The highest rate of those kinds that a call can be charged which reaches so many tiers."""
        return max([rates.get(kind, ZERO) for _, rates in self.tiers[:reached] for kind in kinds])

    def cost(self, usage: Usage) -> Decimal | None:
        """None if any part has no price."""
        rates, tokens = self.rates(usage.input), {"input": usage.input, "output": usage.output}
        for (kind, whole), count in filter(
            operator.itemgetter(1), zip(_PARTS, _part_counts(usage), strict=True)
        ):
            tokens[kind], tokens[whole] = count, tokens.get(whole, 0) - count
        if usage.reasoning and self.has_thinking_mode:
            tokens["reasoning"] += tokens.pop("output")
        try:
            millionths = sum([rates[kind] * count for kind, count in tokens.items() if count], ZERO)
            fees = sum([self.per_tool_use[tool] * uses for tool, uses in usage.tool_uses.items() if uses])
        except KeyError:
            return None
        return (millionths.scaleb(-6) * usage.multiplier + fees + self.per_request).quantize(PICODOLLAR)

    def cache_savings(self, usage: Usage) -> Decimal:
        if not usage.cached:
            return ZERO
        rates = self.rates(usage.input)
        paid = rates["explicit_cached_input" if usage.explicit_cached else "cached_input"]
        saved = (rates["input"] - paid) * usage.cached * usage.multiplier
        return saved.scaleb(-6).quantize(PICODOLLAR)

    def cache_discount(self, usage: Usage) -> float:
        """What a million of its uncached tokens would have saved, had they been read from the cache."""
        rates = self.rates(usage.input)
        paid = rates.get("cache_write" if usage.cache_write else "input", ZERO)
        return max(float((paid - rates.get("cached_input", paid)) * usage.multiplier), 0)


def own_tariff(own: Price, service_tier: str | None, at: Provider = UNKNOWN) -> Tariff | None:
    if service_tier == BATCH and BATCH not in own.service_tiers and (standard := own_tariff(own, None, at)):
        return standard.scaled(BATCH_SHARE)
    price = own if service_tier in STANDARD_TIERS else own.service_tiers.get(service_tier or "")
    if price is None and service_tier not in DISCOUNT_TIERS:
        return None
    price = price or own
    tiers = [(-1, price), *sorted(((tier.above, tier) for tier in price.tiers), key=lambda each: each[0])]
    stated = [
        (above, {kind: getattr(each, kind) for kind in TokenPrice.__struct_fields__}) for above, each in tiers
    ]
    units = {unit: getattr(own, unit) for unit in UNITS if getattr(own, unit) is not None}
    filled = tuple((above, _with_defaults(rates, at)) for above, rates in stated)
    return Tariff(filled, own.tools, ZERO, units, at.has_thinking_mode)


def listed_tariff(provider: Provider, model: str, service_tier: str | None) -> Tariff | None:
    """None where the price is unknown. For an unknown provider, the model's name has to tell."""
    tier = None if service_tier in STANDARD_TIERS else service_tier
    return _listed_tariff(provider, model, tier, int(time.time() // 60))


@functools.cache
def dearest_tariff(provider: Provider) -> Tariff:
    """No model that this provider serves has a higher price for input, or for output."""
    everyone = {each.id: each for each in listed_providers()}
    own = everyone[provider.name or ""]
    sources = [own, *(everyone[name] for name in own.fallback_model_providers or ())]
    tariffs = [listed_tariff(provider, model.id, None) for each in sources for model in each.models]
    every_rate = [rates for tariff in tariffs if tariff for _, rates in tariff.tiers]
    dearest = {kind: max(rates.get(kind, ZERO) for rates in every_rate) for kind in ("input", "output")}
    return Tariff(((-1, dearest),), {})


def listed_context(provider: Provider, model: str) -> int | None:
    info = _model_info(provider.name, _unrouted(provider, model)) or _model_info(None, model.lower())
    return info.context_window if info else None


def _with_defaults(stated: Mapping[str, Decimal | None], at: Provider = UNKNOWN) -> Rates:
    rates = {kind: rate for kind, rate in stated.items() if rate is not None}
    for kind, (base, times) in {**_DEFAULT_RATES, **at.cache_shares}.items():
        if base in rates:
            rates.setdefault(kind, rates[base] * times)
    return rates


@functools.lru_cache(maxsize=4096)
def _listed_tariff(provider: Provider, model: str, tier: str | None, minute: int) -> Tariff | None:
    """Cached by the minute, because some prices change with the date or the time of day."""
    info = _model_info(provider.name, _unrouted(provider, model))
    if info is None:
        return None
    context = {"service_tier": tier, "speed": tier, "processing": tier} if tier else {}
    has_tier = any(variant.when.items() <= context.items() for variant in info.price_variants or ())
    if tier == BATCH and not has_tier:
        standard = _listed_tariff(provider, model, None, minute)
        return standard and standard.scaled(provider.batch_share)
    if tier and not has_tier and tier not in DISCOUNT_TIERS:
        return None
    prices = info.get_prices(datetime.fromtimestamp(minute * 60, UTC), context)
    listed = {key: price for key, price in vars(prices).items() if price is not None}
    if not listed:  # a free model
        listed = dict.fromkeys(_LISTED_RATES.values(), ZERO)
    if "input_mtok" not in listed:
        units = {unit: listed[key] / per for unit, (key, per) in _LISTED_UNITS.items() if key in listed}
        return Tariff(((-1, {}),), {}, ZERO, units) if units else None  # or by pages, which nothing counts
    if not re.search("audio|realtime|omni|voxtral", info.id):  # these bill audio apart, listed or not
        listed.setdefault("input_audio_mtok", listed["input_mtok"])
    tiered = [price for price in listed.values() if hasattr(price, "tiers")]
    tiers = tuple(
        (above, _with_defaults({kind: _above(listed.get(key), above) for kind, key in _LISTED_RATES.items()}))
        for above in sorted({-1, *(each.start for price in tiered for each in price.tiers)})
    )
    per_thousand = {key: price.scaleb(-3) for key, price in listed.items() if isinstance(price, Decimal)}
    tools = {tool: per_thousand[key] for tool, key in _LISTED_TOOLS.items() if key in per_thousand}
    return Tariff(tiers, {**provider.tool_prices, **tools}, per_thousand.get("requests_kcount", ZERO))


def _unrouted(provider: Provider, model: str) -> str:
    return ":".join(part for part in model.lower().split(":") if part not in provider.routing_suffixes)


def _above(price: "Decimal | TieredPrices | None", input_tokens: int) -> Decimal | None:
    if price is None or isinstance(price, Decimal):
        return price
    return next((tier.price for tier in reversed(price.tiers) if tier.start <= input_tokens), price.base)


@functools.lru_cache(maxsize=4096)
def _model_info(provider: str | None, model: str) -> "ModelInfo | None":
    # The snapshot's own look-up remembers every miss, which invented names would grow without bound.
    providers = listed_providers()
    if provider:
        candidates = [each for each in providers if each.id == provider]
    else:
        candidates = [each for each in providers if each.model_match and each.model_match.is_match(model)]
        candidates += [each for each in providers if each.id == "openai"]  # its embeddings match no pattern
    return next(filter(None, (each.find_model(model, all_providers=providers) for each in candidates)), None)
