"""How large a request is, and the most that it can cost."""

import math
from decimal import Decimal

from sluiceway.gateway.destinations import Destination
from sluiceway.gateway.protocols.base import Demand, Exchange
from sluiceway.metering.budgets import Quote, picodollars
from sluiceway.metering.prices import ZERO, Tariff
from sluiceway.metering.tokens import TokenCounter, rough_count
from sluiceway.store.errors import Refusal

HIDDEN_PROMPT_TOKENS = 80
IMAGES_PER_FILE = 10
TOOL_USES = 5
TOKENS_PER_TOOL_USE = 8000
SHORT_REQUEST_BYTES = 4096
NEGLIGIBLE_SHARE = Decimal("0.001")


class Size:
    """Worked out only as far as something needs to know, because tokenising is a tenth of a call's CPU."""

    def __init__(self, exchange: Exchange, stored_tokens: int, counter: TokenCounter) -> None:
        self.demand = demand = exchange.demand()
        self.starts_work = exchange.starts_work
        self.contents = exchange.contents()
        self._unseen = stored_tokens + self.contents.token_ids + demand.hidden_tokens if demand else 0
        self._counter = counter
        self._counted: int | None = None

    @property
    def input_tokens(self) -> int:
        if self._counted is None:
            self._counted = self._counter.count(self.contents.texts()) + self._unseen if self.demand else 0
        return self._counted

    @property
    def rough_input_tokens(self) -> int:
        return sum(map(rough_count, self.contents.texts())) + self._unseen

    def most_input_tokens(self) -> int | None:
        """No token is shorter than a byte. None for a long request, where that says too little."""
        size = 0
        for text in self.contents.texts():
            size += len(text[: SHORT_REQUEST_BYTES + 1].encode(errors="replace"))
            if size > SHORT_REQUEST_BYTES:
                return None
        return size + self._unseen


def quote(size: Size, demand: Demand, to: Destination, label: str, smallest_budget: Decimal) -> Quote:
    """A short request is not tokenised if even one token for each byte is negligible to its budgets."""
    if (most := size.most_input_tokens()) is not None:
        generous = _quote(most, size, demand, to, label)
        if generous.fixed <= picodollars(smallest_budget * NEGLIGIBLE_SHARE):
            return generous
    return _quote(size.input_tokens, size, demand, to, label)


def added_tool_limit(demand: Demand) -> int | None:
    """The limit to put on hosted tools, where the caller set none."""
    return TOOL_USES if demand.hosted_tools and not demand.tool_use_limit else None


def covers(tariff: Tariff, demand: Demand) -> bool:
    """A price of input alone does for embeddings, and must not make a chat's output free."""
    return demand.output_limit == 0 or "output" in tariff.per_million or "input" not in tariff.per_million


def _quote(text_tokens: int, size: Size, demand: Demand, to: Destination, label: str) -> Quote:
    tool_uses = (demand.tool_use_limit or TOOL_USES) if demand.hosted_tools else 0
    media = (size.contents.images + IMAGES_PER_FILE * size.contents.files) * to.settings.image_tokens
    tokens = math.ceil(text_tokens * demand.margin) + HIDDEN_PROMPT_TOKENS + media
    tokens += tool_uses * TOKENS_PER_TOOL_USE
    inputs = ["input", "cache_write"]
    if demand.long_cache_write:
        inputs.append("cache_write_1h")
    if size.contents.files:
        inputs.append("audio_input")
    outputs = ["output", "audio_output"] if demand.audio else ["output"]
    fixed = per_output_token = ZERO
    for tariff in _tariffs(demand, to, label):
        for_input = (max([tariff.rate(unit, tokens) for unit in inputs]) * tokens).scaleb(-6)
        for_tools = _dearest_use(tariff, demand.hosted_tools) * tool_uses if tool_uses else ZERO
        fixed = max(fixed, for_input + for_tools + tariff.per_request)
        per_output_token = max(per_output_token, *[tariff.rate(unit, tokens).scaleb(6) for unit in outputs])
    return Quote(
        fixed=math.ceil(fixed.scaleb(12)),
        per_output_token=per_output_token * demand.choices,
        output_tokens=to.settings.max_output if demand.output_limit is None else demand.output_limit,
        may_shorten=demand.output_limit is None,
    )


def _tariffs(demand: Demand, to: Destination, label: str) -> list[Tariff]:
    """Of each model that might answer."""
    own = to.tariff(demand.tier)
    if own is None or not covers(own, demand):
        raise _unpriced(f"`{label}` on this service tier" if demand.tier else f"`{label}`")
    tariffs = [own]
    for model in demand.other_models:
        other = to.listed_tariff(demand.tier, model)
        if other is None or not covers(other, demand):
            raise _unpriced("one of `models`")
        tariffs.append(other)
    return tariffs


def _dearest_use(tariff: Tariff, hosted_tools: list[str]) -> Decimal:
    if any(tool not in tariff.per_tool_use for tool in hosted_tools if tool != "mcp"):
        raise _unpriced("one of this request's hosted tools")
    return max(tariff.per_tool_use.get(tool, ZERO) for tool in hosted_tools)


def _unpriced(what: str) -> Refusal:
    message = f"No price is known for {what}, so it cannot be used under a budget. Set `price` in the config."
    return Refusal(403, "price_unknown", message, rule="budget")
