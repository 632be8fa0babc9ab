from decimal import Decimal

import genai_prices
import pytest
from genai_prices.data_snapshot import get_snapshot

from sluiceway.metering.prices import PICODOLLAR, Price, listed_tariff, own_tariff
from sluiceway.metering.providers import UNKNOWN, provider_at, provider_named
from sluiceway.metering.usage import Usage, anthropic_usage, openai_usage


@pytest.mark.parametrize("provider", ["openai", "anthropic", "google", "deepseek", "mistral", "groq"])
def test_costs_equal_genai_prices_for_every_model_size_and_tier(provider):
    compared = 0
    for model in next(each for each in get_snapshot().providers if each.id == provider).models:
        for size, tier in [(2000, None), (400_000, None), (2000, "priority"), (2000, "flex")]:
            tariff = listed_tariff(provider_named(provider), model.id, tier)
            if tariff is None or "output" not in tariff.kinds:
                continue
            hourly = 100 if provider == "anthropic" and "-4" in model.id else 0
            ours = Usage(input=size, cached=700, cache_write=300, cache_write_1h=hourly, output=50)
            theirs = genai_prices.Usage(
                input_tokens=size,
                cache_read_tokens=700,
                cache_write_tokens=300,
                cache_write_1h_tokens=hourly,
                output_tokens=50,
            )
            context = {"service_tier": tier} if tier else None
            expected = genai_prices.calc_price(theirs, model.id, provider_id=provider, price_context=context)
            assert tariff.cost(ours) == expected.total_price.quantize(PICODOLLAR), (model.id, size, tier)
            compared += 1
    assert compared > 5


def test_a_name_alone_finds_the_price_and_an_unknown_one_finds_none():
    assert listed_tariff(UNKNOWN, "GPT-4o-mini", None).cost(Usage(input=10**6)) == Decimal("0.15")
    assert listed_tariff(UNKNOWN, "text-embedding-3-small", None).cost(Usage(input=10**6)) == Decimal("0.02")
    assert listed_tariff(UNKNOWN, "qwen-plus", None) is None
    assert listed_tariff(provider_named("openai"), "gpt-4o", "some-new-tier") is None


def test_the_configs_price_wins_and_its_gaps_cost_as_input():
    own = Price(input=Decimal("0.1"), output=Decimal("0.2"), cache_write=Decimal("0.3"))
    usage = Usage(input=3, cached=1, cache_write=1, output=1)

    assert own_tariff(own, "flex").cost(usage) == Decimal("0.0000007")


@pytest.mark.parametrize(
    ("report", "expected"),
    [
        ({"prompt_tokens": 9, "prompt_cache_hit_tokens": 4}, Usage(input=9, cached=4)),
        (
            {"prompt_tokens": 9, "prompt_tokens_details": {"cache_write_tokens": 5}},
            Usage(input=9, cache_write=5),
        ),
        ({"prompt_tokens": 9, "prompt_tokens_details": {"cached_tokens": 99}}, Usage(input=9, cached=9)),
        ({"total_tokens": 9}, Usage(input=9)),
        ({"prompt_tokens": 0, "completion_tokens": 0, "total_tokens": 0}, None),
    ],
)
def test_openai_dialects(report, expected):
    assert openai_usage(report) == expected


def test_anthropics_input_includes_its_cache():
    report = {
        "input_tokens": 3,
        "cache_read_input_tokens": 20,
        "cache_creation_input_tokens": 100,
        "output_tokens": 1,
    }
    report |= {
        "cache_creation": {"ephemeral_1h_input_tokens": 60},
        "server_tool_use": {"web_search_requests": 2},
    }

    expected = Usage(
        input=123, cached=20, cache_write=100, cache_write_1h=60, output=1, tool_uses={"web_search": 2}
    )
    assert anthropic_usage(report) == expected


@pytest.mark.parametrize(
    ("url", "name"),
    [
        ("https://api.together.ai/v1", "together"),
        ("https://eu.openrouter.ai/api/v1", "openrouter"),
        ("https://eu-west-1.api.x.ai/v1", "x-ai"),
        ("https://acme.openai.azure.cn/openai/v1", "azure"),
        ("https://ollama.com/v1", "ollama"),
    ],
)
def test_a_provider_is_known_at_each_of_its_addresses(url, name):
    assert provider_at(url) == name
