"""Token counts, read from each provider's dialect into one shape."""

import msgspec

from sluiceway.store.records.base import Json

IMPLAUSIBLE = 10**9


class Usage(msgspec.Struct, kw_only=True):
    """Each detail is a part of `input` or `output`, never an addition to it."""

    input: int = 0
    cached: int = 0
    cache_write: int = 0
    cache_write_1h: int = 0
    """The part of `cache_write` that is kept for an hour."""
    audio_input: int = 0
    output: int = 0
    reasoning: int = 0
    audio_output: int = 0
    tool_uses: dict[str, int] = {}
    """Uses of hosted tools, by the names that `metering.prices` knows."""
    advisors: tuple[tuple[str, "Usage"], ...] = ()
    """Other models that the provider consulted. Their tokens are billed apart, at their own prices."""


def openai_usage(report: Json) -> Usage | None:
    """Chat completions, completions, embeddings and Responses, from any OpenAI-compatible server."""
    prompt = _count(report, "prompt_tokens") or _count(report, "input_tokens")
    completion = _count(report, "completion_tokens") or _count(report, "output_tokens")
    total = _count(report, "total_tokens")
    if not (prompt or completion or total):
        return None  # some servers send zeros where they have no counts
    inputs = report.get("prompt_tokens_details") or report.get("input_tokens_details")
    outputs = report.get("completion_tokens_details") or report.get("output_tokens_details")
    prompt = prompt or max(total - completion, 0)
    unlisted = max(total - prompt - completion, 0)  # Gemini's thinking appears only in the total
    cached = min(
        prompt,
        _count(inputs, "cached_tokens")
        or _count(report, "prompt_cache_hit_tokens")  # DeepSeek
        or _count(report, "num_cached_tokens")  # Mistral
        or _count(report, "cached_tokens"),  # Moonshot
    )
    written = _count(inputs, "cache_write_tokens") or _count(inputs, "cache_creation_input_tokens")  # Qwen
    written = min(written, prompt - cached)
    output = completion + unlisted
    return Usage(
        input=prompt,
        cached=cached,
        cache_write=written,
        audio_input=min(_count(inputs, "audio_tokens"), prompt - cached - written),
        output=output,
        reasoning=min(_count(outputs, "reasoning_tokens") or unlisted, output),
        audio_output=min(_count(outputs, "audio_tokens"), output),
    )


def anthropic_usage(report: Json) -> Usage | None:
    """The top-level counts leave out what a compaction or an advisor used."""
    listed = report.get("iterations")
    iterations = [each for each in listed if isinstance(each, dict)] if isinstance(listed, list) else []
    usage = _anthropic_tokens([report, *(each for each in iterations if each.get("type") == "compaction")])
    if not (usage.input or usage.output):
        return None
    if searches := _count(report.get("server_tool_use"), "web_search_requests"):
        usage.tool_uses = {"web_search": searches}
    usage.advisors = tuple(
        (str(each.get("model")), _anthropic_tokens([each]))
        for each in iterations
        if each.get("type") == "advisor_message"
    )
    return usage


def _anthropic_tokens(reports: list[Json]) -> Usage:
    """Anthropic's `input_tokens` leaves out what was read from the cache or written to it."""
    usage = Usage()
    for report in reports:
        cached = _count(report, "cache_read_input_tokens")
        written = _count(report, "cache_creation_input_tokens")
        output = _count(report, "output_tokens")
        usage.input += _count(report, "input_tokens") + cached + written
        usage.cached += cached
        usage.cache_write += written
        usage.cache_write_1h += min(
            _count(report.get("cache_creation"), "ephemeral_1h_input_tokens"), written
        )
        usage.output += output
        usage.reasoning += min(_count(report.get("output_tokens_details"), "thinking_tokens"), output)
    return usage


def _count(report: Json, name: str) -> int:
    value = report.get(name) if isinstance(report, dict) else None
    return int(value) if isinstance(value, int | float) and 0 < value < IMPLAUSIBLE else 0
