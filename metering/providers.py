"""What differs among providers, in one table. A provider that is not listed gets the defaults."""

import functools
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from decimal import Decimal
from typing import TYPE_CHECKING, Literal

if TYPE_CHECKING:
    from genai_prices.types import Provider as ListedProvider

OLD_LIMIT, NEW_LIMIT = "max_tokens", "max_completion_tokens"
ApiName = Literal["chat", "responses", "messages"]
CHAT: tuple[ApiName, ...] = ("chat",)
OPENAI: tuple[ApiName, ...] = ("chat", "responses")
LONGEST_ID = 40
_CACHE_WRITE = {"cache_write": ("input", Decimal("1.25"))}
_SHORT_IDS = re.compile(rf".{{1,{LONGEST_ID}}}")


@dataclass(frozen=True, slots=True, eq=False)
class Provider:
    name: str | None = None
    """The config's `provider`, which is also genai-prices' id. None for an unknown server."""
    url: str | None = None
    """A pattern for its addresses, where genai-prices has none or too few."""
    apis: tuple[ApiName, ...] = ()
    """Those that it speaks, the best first. If none is listed, every call is relayed in its own."""

    follows_openai: bool = False
    """Its chats take all of OpenAI's fields, and a system message in any place."""
    refuses: tuple[str, ...] = ()
    """Fields of a chat that other servers take."""
    is_strict: bool = False
    """It refuses a chat's message that has a field which it does not know."""
    takes_cache_control: bool = False
    """It reads Anthropic's cache marks in OpenAI's APIs."""
    reasoning_field: str | None = "reasoning_content"
    """Where an assistant's earlier message has its thinking."""
    thinking_with_calls: Literal["reasoning_content", "thought_signature"] | None = None
    """What every earlier message with a call must have, even one that another model wrote."""
    needs_reply_to_results: bool = False
    """A user's message may not follow a tool's."""
    call_ids: re.Pattern[str] | None = None
    """The ids of tool calls that it takes, if it is known to refuse some."""

    output_limits: tuple[str, ...] = (OLD_LIMIT, NEW_LIMIT)
    """The names under which it obeys a chat's output limit. The gateway's own limit takes the first."""
    thinking_limit: str | None = None
    """The field that limits thinking, where `max_tokens` leaves thinking out."""
    unlimited_thinking: bool = False
    """No field limits thinking."""
    zero_is_unlimited: bool = False
    unlimited_tools: bool = False
    """No field limits how often its hosted tools run."""

    finishes_streams: bool = False
    """It finishes and bills a stream whose caller has hung up."""
    bills_filtered_prompts: bool = False
    """It bills the input of a request that its content filter refuses, or that it times out on."""
    waives_failures: bool = False
    """It does not bill a reply that ends in an error."""
    has_deployments: bool = False
    """A request names a deployment, and only the reply says which model that is."""
    input_fees: Mapping[str, Decimal] = field(default_factory=dict)
    """By a part of the deployment's name, what a million input tokens cost on top of the model's price."""
    account_tier: str | None = None
    """A dearer service tier that an account can make its default."""
    batch_share: Decimal = Decimal("0.5")
    """What a batch costs of the standard price, for a model with no listed batch price."""
    price_spread: int = 1
    """How many times the listed price it may charge, as it chooses among hosts. The request caps that."""
    routing_suffixes: tuple[str, ...] = ()
    """Endings of a model's name that only choose its host."""
    cache_shares: Mapping[str, tuple[str, Decimal]] = field(default_factory=dict)
    """The cache prices that a configured price leaves out, each as a share of another."""
    has_thinking_mode: bool = False
    """All of a reply that has any thinking costs the price of thinking."""
    regional_url: str | None = None
    """A pattern for the addresses at which newer models carry a surcharge."""
    reported_cost: tuple[str, ...] = ()
    """Where in `usage` it reports what it charged."""
    cost_unit: Decimal = Decimal(1)
    tool_prices: Mapping[str, Decimal] = field(default_factory=dict)
    """Dollars for each use, where genai-prices lists none."""


PROVIDERS = {
    each.name: each
    for each in (
        Provider(
            "anthropic",
            apis=("messages",),
            cache_shares={"cached_input": ("input", Decimal("0.1")), **_CACHE_WRITE},
        ),
        Provider("aws", finishes_streams=True),
        Provider(
            "azure",
            url=r"https://[\w-]+\.(openai|cognitiveservices)\.azure\.(cn|us)",
            apis=OPENAI,
            follows_openai=True,
            reasoning_field=None,
            call_ids=_SHORT_IDS,
            output_limits=(NEW_LIMIT, OLD_LIMIT),
            bills_filtered_prompts=True,
            has_deployments=True,
            input_fees={"model-router": Decimal("0.14")},
        ),
        Provider(
            "cerebras",
            apis=CHAT,
            is_strict=True,
            reasoning_field="reasoning",
        ),
        Provider(
            "dashscope",
            url=r"https://([\w.-]*dashscope[\w-]*|[\w.-]+\.maas)\.aliyuncs\.com",
            apis=OPENAI,
            takes_cache_control=True,
            output_limits=(NEW_LIMIT, OLD_LIMIT),
            thinking_limit="thinking_budget",
            unlimited_tools=True,
            finishes_streams=True,
            cache_shares={
                "cached_input": ("input", Decimal("0.2")),
                "explicit_cached_input": ("cached_input", Decimal("0.5")),
                **_CACHE_WRITE,
            },
            has_thinking_mode=True,
        ),
        Provider(
            "deepinfra",
            url=r"https://api\.deepinfra\.com",
            apis=CHAT,
            output_limits=(OLD_LIMIT,),
            reported_cost=("estimated_cost",),
        ),
        Provider(
            "deepseek", apis=OPENAI, thinking_with_calls="reasoning_content", output_limits=(OLD_LIMIT,)
        ),
        Provider("fireworks", is_strict=True),
        Provider(
            "google",
            apis=CHAT,
            reasoning_field=None,
            thinking_with_calls="thought_signature",
            finishes_streams=True,
        ),
        Provider(
            "groq",
            apis=OPENAI,
            is_strict=True,
            reasoning_field="reasoning",
            output_limits=(NEW_LIMIT, OLD_LIMIT),
            finishes_streams=True,
        ),
        Provider("minimax", apis=OPENAI, finishes_streams=True),
        Provider(
            "mistral",
            apis=CHAT,
            is_strict=True,
            needs_reply_to_results=True,
            refuses=("user",),
            reasoning_field=None,
            call_ids=re.compile(r"[A-Za-z0-9]{9}"),
            output_limits=(OLD_LIMIT,),
            finishes_streams=True,
        ),
        Provider("moonshotai", apis=CHAT, thinking_with_calls="reasoning_content"),
        Provider(
            "ollama",
            url=r"https?://([^/]+:11434|ollama\.com)(/|$)",
            reasoning_field="reasoning",
            output_limits=(OLD_LIMIT,),
            zero_is_unlimited=True,
        ),
        Provider(
            "openai",
            url=r"https://\w+\.api\.openai\.com",
            apis=("responses", "chat"),
            follows_openai=True,
            reasoning_field=None,
            call_ids=_SHORT_IDS,
            output_limits=(NEW_LIMIT, OLD_LIMIT),
            account_tier="priority",
            regional_url=r"https://\w+\.api\.openai\.com",
        ),
        Provider(
            "openrouter",
            url=r"https://\w+\.openrouter\.ai",
            follows_openai=True,
            takes_cache_control=True,
            reasoning_field="reasoning",
            finishes_streams=True,
            waives_failures=True,
            price_spread=3,
            routing_suffixes=("nitro", "floor", "exacto", "online"),
            reported_cost=("cost",),
        ),
        Provider(
            "perplexity",
            apis=OPENAI,
            output_limits=(OLD_LIMIT,),
            finishes_streams=True,
            reported_cost=("cost", "total_cost"),
        ),
        Provider("together", url=r"https://api\.together\.ai", apis=CHAT, output_limits=(OLD_LIMIT,)),
        Provider("vllm", reasoning_field="reasoning"),
        Provider(
            "x-ai",
            url=r"https://[\w-]+\.api\.x\.ai",
            batch_share=Decimal(1),
            unlimited_thinking=True,
            unlimited_tools=True,
            reported_cost=("cost_in_usd_ticks",),
            cost_unit=Decimal("1E-10"),
            tool_prices={"web_search": Decimal("0.005"), "code_interpreter": Decimal("0.005")},
        ),
        Provider("zai", apis=CHAT, output_limits=(OLD_LIMIT,)),
        Provider("zhipuai", apis=CHAT, output_limits=(OLD_LIMIT,)),
    )
}
UNKNOWN = Provider()


def listed_providers() -> "list[ListedProvider]":
    from genai_prices.data_snapshot import get_snapshot  # slow to import, and most commands do without it

    return get_snapshot().providers


@functools.cache
def provider_named(name: str | None) -> Provider:
    return PROVIDERS.get(name) or (replace(UNKNOWN, name=name) if name else UNKNOWN)


@functools.lru_cache(maxsize=256)
def provider_at(url: str) -> str | None:
    patterns = [(each.name, each.url) for each in PROVIDERS.values() if each.url]
    patterns += [(each.id, each.api_pattern) for each in listed_providers()]
    return next((name for name, pattern in patterns if re.match(pattern, url)), None)


def provider_names() -> list[str]:
    return sorted({*filter(None, PROVIDERS), *(each.id for each in listed_providers())})
