"""Token counts, read from each provider's dialect into one shape."""

from collections import defaultdict
from collections.abc import Mapping
from decimal import Decimal

import msgspec

from sluiceway.metering.providers import Provider
from sluiceway.store.records.base import Json

IMPLAUSIBLE = 10**9
REGIONAL_SURCHARGE = Decimal("1.1")
BILLED_REFUSALS = ("bio", "frontier_llm", "reasoning_extraction")
"""Anthropic reports tokens for any refusal. Of those that come before any output, it bills only these."""


class Usage(msgspec.Struct, kw_only=True):
    """Each detail is a part of `input` or `output`, never an addition to it."""

    input: int = 0
    cached: int = 0
    explicit_cached: int = 0
    """The part of `cached` that the request had marked, where that has a price of its own."""
    cache_write: int = 0
    cache_write_1h: int = 0
    """The part of `cache_write` that is kept for an hour."""
    cache_write_12h: int | None = None
    """Likewise for twelve hours. None where the provider does not say."""
    audio_input: int = 0
    image_input: int = 0
    output: int = 0
    reasoning: int = 0
    audio_output: int = 0
    image_output: int = 0
    tool_uses: dict[str, int] = {}
    """The uses of hosted tools that the provider bills."""
    others: tuple[tuple[str, "Usage"], ...] = ()
    """Other models' work on the same request, which is billed apart, at their own prices."""
    multiplier: Decimal | int = 1
    """A surcharge or a discount on the price of its tokens."""


def openai_usage(report: Json) -> Usage | None:
    """Chat completions, completions, embeddings and Responses, from any OpenAI-compatible server."""
    counts = _counts(report)
    prompt = counts["prompt_tokens"] or counts["input_tokens"]
    completion = counts["completion_tokens"] or counts["output_tokens"]
    total = counts["total_tokens"]
    if not (prompt or completion or total):
        return None  # some servers send zeros where they have no counts
    details = report.get("prompt_tokens_details") or report.get("input_tokens_details")
    inputs = _counts(details)
    outputs = _counts(report.get("completion_tokens_details") or report.get("output_tokens_details"))
    prompt = prompt or max(total - completion, 0)
    unlisted = max(total - prompt - completion, 0)  # Gemini's and xAI's thinking is only in the total
    cached = min(
        prompt,
        inputs["cached_tokens"]
        or counts["prompt_cache_hit_tokens"]  # DeepSeek
        or counts["num_cached_tokens"]  # Mistral
        or counts["cached_tokens"],  # Moonshot
    )
    written = inputs["cache_write_tokens"] or inputs["cache_creation_input_tokens"]  # Qwen
    written = min(written, prompt - cached)
    by_lifetime = details.get("cache_write_tokens_details") if written else None
    output, fresh = completion + unlisted, prompt - cached - written
    audio_input = min(inputs["audio_tokens"], fresh)
    audio_output = min(outputs["audio_tokens"], output)
    image_output = min(outputs["image_tokens"], output - audio_output)
    return Usage(
        input=prompt,
        cached=cached,
        explicit_cached=cached if cached and isinstance(details, dict) and details.get("cache_type") else 0,
        cache_write=written,
        cache_write_12h=min(_counts(by_lifetime)["ttl_12h_tokens"], written) if by_lifetime else None,
        audio_input=audio_input,
        image_input=min(inputs["image_tokens"], fresh - audio_input),
        output=output,
        reasoning=min(outputs["reasoning_tokens"] or unlisted, output - audio_output - image_output),
        audio_output=audio_output,
        image_output=image_output,
    )


def anthropic_usage(report: Json, refusals: Mapping[str | None, str | None] = {}) -> Usage | None:
    """The top-level counts leave out compactions, advisors, and attempts that a fallback replaced.

    `refusals` has the category of each refusal by model, and under None that of the reply itself.
    """
    listed = report.get("iterations")
    iterations = [each for each in listed if isinstance(each, dict)] if isinstance(listed, list) else []
    usage = _anthropic_tokens([report, *(each for each in iterations if each.get("type") == "compaction")])
    if not (usage.input or usage.output):
        return None
    if searches := _counts(report.get("server_tool_use"))["web_search_requests"]:
        usage.tool_uses = {"web_search": searches}
    answered = [each.get("model") for each in iterations if each.get("type") == "fallback_message"]
    for each in iterations:
        model, used = str(each.get("model")), _anthropic_tokens([each])
        was_replaced = each.get("type") == "message" and answered and model not in answered
        if each.get("type") == "advisor_message" or (was_replaced and _is_billed(used, refusals.get(model))):
            usage.others += ((model, used),)
    if report.get("inference_geo") == "us":
        for part in (usage, *(used for _, used in usage.others)):
            part.multiplier = REGIONAL_SURCHARGE
    if None in refusals and not _is_billed(usage, refusals[None]):
        usage.multiplier = 0
    return usage


def reported_cost(report: Json, provider: Provider) -> Decimal | None:
    """What the provider says that it charged, in dollars. Other servers' `cost` may be in any currency."""
    amount = report
    for name in provider.reported_cost:
        amount = amount.get(name) if isinstance(amount, dict) else None
    if not (provider.reported_cost and _is_amount(amount)):
        return None
    cost = Decimal(str(amount)) * provider.cost_unit
    if report.get("is_byok") and isinstance(details := report.get("cost_details"), dict):
        # With the customer's own key, OpenRouter charges only its fee and the host charges the rest.
        hosts = details.get("upstream_inference_cost")
        return cost + Decimal(str(hosts)) if _is_amount(hosts) else None
    return cost


def _is_billed(declined: Usage, category: str | None) -> bool:
    return bool(declined.output) or category in BILLED_REFUSALS


def _anthropic_tokens(reports: list[Json]) -> Usage:
    """Anthropic's `input_tokens` leaves out what was read from the cache or written to it."""
    usage = Usage()
    for report in reports:
        counts = _counts(report)
        cached = counts["cache_read_input_tokens"]
        written = counts["cache_creation_input_tokens"]
        output = counts["output_tokens"]
        usage.input += counts["input_tokens"] + cached + written
        usage.cached += cached
        usage.cache_write += written
        usage.cache_write_1h += min(
            _counts(report.get("cache_creation"))["ephemeral_1h_input_tokens"], written
        )
        usage.output += output
        usage.reasoning += min(_counts(report.get("output_tokens_details"))["thinking_tokens"], output)
    return usage


def _is_amount(value: Json) -> bool:
    return type(value) in (int, float) and 0 <= value < IMPLAUSIBLE**1.5


def _counts(report: Json) -> defaultdict[str, int]:
    """Whatever is missing, or is not a plausible count, is 0."""
    counts: defaultdict[str, int] = defaultdict(int)
    for name, value in report.items() if isinstance(report, dict) else ():
        if value and isinstance(value, (int, float)) and 0 < value < IMPLAUSIBLE:
            counts[name] = int(value)
    return counts
