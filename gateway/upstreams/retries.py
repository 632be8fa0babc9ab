"""When a failed attempt is worth another, and how long to wait for it."""

import contextlib
import email.utils
import random
import re
import time
from collections.abc import Mapping

FIRST_BACKOFF_SECONDS = 0.25
LONGEST_RETRY_WAIT = 10

_TOO_LONG = re.compile(
    r"context_length_exceeded|maximum (context|prompt|model) length"
    r"|exceed.{0,40}context[ _](window|size|limit|length)"
    r"|input token count.{0,40}exceeds|range of input length"
    r"|exceeded model token limit|prompt exceeds max length|context window exceeds|too large for model"
    r"|longer than the model.s context|reduce the length of the messages|tokens exceed the configured limit"
    r"|(prompt|input|request|characters|tokens)( is)?[ _]too[ _](long|large)|maximum number of tokens"
    r"|max(imum)? input (length|characters|tokens)|(输入|上下文|提示词|消息).{0,6}[过太]长"
    r"|exceeds? (the )?max(imum)? (length|message tokens)|max_seq_len|超长|超过最大长度",
    re.IGNORECASE,
)
"""Each provider words it in its own way."""
_UNPAID = re.compile(
    rb'"code": ?"(Arrearage|billing_hard_limit_reached)"|"message": ?"Your credit balance is too low'
)
"""DashScope, OpenAI and Anthropic say so with a 400."""


def is_retryable(status: int, headers: Mapping[str, str]) -> bool:
    """Whether the same request might succeed later, or somewhere else."""
    verdict = headers.get("x-should-retry")
    if verdict in ("true", "false"):
        return verdict == "true"
    # OpenRouter's 402 names a wait where the credit is only reserved for calls in flight.
    return status in (408, 409, 429) or status >= 500 or (status == 402 and "retry-after" in headers)


def is_unpaid(status: int, error: bytes) -> bool:
    return status == 400 and bool(_UNPAID.search(error[:4096]))


def is_too_long(status: int, error: bytes) -> bool:
    """Whether the upstream refused a prompt for not fitting the model's context window."""
    return status in (400, 413, 422, 500) and bool(_TOO_LONG.search(error[:4096].decode(errors="replace")))


def asked_wait(headers: Mapping[str, str]) -> float | None:
    """The seconds that the upstream asks to be left alone."""
    with contextlib.suppress(ValueError, OverflowError):
        if "retry-after-ms" in headers:
            return max(0, float(headers["retry-after-ms"]) / 1000)
        if (asked := headers.get("retry-after")) and asked[0].isdigit():
            return float(asked)
        if asked:
            return max(0, email.utils.parsedate_to_datetime(asked).timestamp() - time.time())
    return None


def retry_wait(headers: Mapping[str, str], retries_made: int) -> float | None:
    """Seconds to wait before a retry, or None if the upstream asks for longer than a caller should wait."""
    if (wait := asked_wait(headers)) is None:
        wait = FIRST_BACKOFF_SECONDS * 2**retries_made * random.uniform(0.75, 1)
    return wait if wait <= LONGEST_RETRY_WAIT else None
