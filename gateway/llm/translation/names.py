"""Tools' names and calls' ids in forms that every API takes. Nothing is stored to turn them back."""

import contextlib
import hashlib
import re
import secrets

from sluiceway.gateway.llm.signatures import decoded, encoded
from sluiceway.metering.providers import LONGEST_ID

LONGEST_NAME = 64
ESCAPED = "sw--"
NONCE_CHARACTERS = 6
DEFAULT_NAMESPACE = "functions"

is_plain = re.compile(r"[A-Za-z0-9_-]+").fullmatch


def flat_name(name: str, namespace: str | None = None) -> str:
    flat = name if namespace in (None, DEFAULT_NAMESPACE) else f"{namespace}__{name}"
    if len(flat) <= LONGEST_NAME and is_plain(flat):
        return flat
    return f"{re.sub(r'[^A-Za-z0-9_-]', '_', flat)[-(LONGEST_NAME - 10) :]}_{digest(flat, 8)}"


def callers_id(issued: str, taken: set[str]) -> str:
    """An id that any provider takes later on. Some servers give none, or the same in every turn."""
    if not issued:
        return f"call_{secrets.token_hex(12)}"
    if issued not in taken and len(issued) <= LONGEST_ID and is_plain(issued) and not is_escaped(issued):
        return issued
    return ESCAPED + secrets.token_hex(NONCE_CHARACTERS // 2) + encoded(issued.encode())


def is_escaped(given: str) -> bool:
    return given.startswith(ESCAPED)


def issued_id(given: str) -> str:
    """Kimi, for one, needs its own ids back."""
    with contextlib.suppress(ValueError):
        if is_escaped(given):
            return decoded(given[len(ESCAPED) + NONCE_CHARACTERS :]).decode() or given
    return given


def digest(text: str, characters: int) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:characters]
