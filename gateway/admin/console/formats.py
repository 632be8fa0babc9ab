"""How numbers, times and recorded content read on a page. Everything here returns plain text."""

import re
import statistics
from collections.abc import Callable, Iterable, Mapping
from datetime import UTC, datetime
from decimal import Decimal
from typing import Any

import msgspec

from sluiceway.evals.scoring import wording
from sluiceway.evals.transcript import gist
from sluiceway.redaction.placeholders import PLACEHOLDER
from sluiceway.store.records.base import Json, now

LONGEST_TEXT = 6000
_PLACEHOLDER = re.compile(f"({PLACEHOLDER.pattern})")
_MISLEADING = re.compile("[\u202a-\u202e\u2066-\u2069\U000e0000-\U000e007f]")
"""These reorder the text around them or hide letters, so a person would approve what they did not read."""


def money(amount: Decimal | int | None, currency: str | None = "USD") -> str:
    """Other currencies go by their codes, since several share a sign."""
    if amount is None:
        return "unknown"
    dollars = wording.money(Decimal(amount))
    return dollars if currency == "USD" else f"{dollars.removeprefix('$')} {currency or ''}".strip()


def exactly(
    amount: Decimal | None, column: Iterable[Decimal | None], currency: str | None = "USD"
) -> tuple[str, str, str]:
    """Unrounded, and with as many decimals as its `column` needs, so that the column adds up to the eye.

    Returns the digits that matter most, the other digits, and the currency's code if it has no sign.
    """
    if amount is None:
        return "unknown", "", ""
    amounts = [Decimal(each) for each in column if each] or [Decimal(amount)]
    places = max(2, *(-int(each.normalize().as_tuple().exponent) for each in (Decimal(amount), *amounts)))
    text = f"{'$' * (currency == 'USD')}{amount:,.{places}f}"
    cut = len(text) - places + max(2, 2 - statistics.median_low(amounts).adjusted())
    return text[:cut], text[cut:], "" if currency == "USD" else f" {currency or ''}"


def spent(run: Mapping[str, Any], is_billed: object) -> str:
    """For a row of `runs`."""
    return money(run["charge"], run["currency"]) if is_billed else money(run["cost_usd"])


def compact(number: float) -> str:
    for suffix, size in ("B", 1e9), ("M", 1e6), ("k", 1e3):
        if number >= size * (10 if suffix == "k" else 1):
            return f"{number / size:,.1f}".removesuffix(".0") + suffix
    return f"{number:,.0f}"


def milliseconds(length: float) -> str:
    return f"{length:.1f} ms" if 0 < length < 9.95 else wording.duration(length / 1000)


def distance(when: datetime) -> str:
    seconds = (now() - when.replace(tzinfo=UTC)).total_seconds()
    for unit, size in ("day", 86_400), ("hour", 3600), ("minute", 60):
        if abs(seconds) >= size:
            amount = wording.count(int(abs(seconds) // size), unit)
            return f"{amount} ago" if seconds > 0 else f"in {amount}"
    return "just now" if seconds >= 0 else "in under a minute"


def readable(value: Json, whole: bool = False) -> str:
    """Long text is cut, unless it is `whole`, as what somebody approves has to be."""
    text = value if isinstance(value, str) else msgspec.json.format(msgspec.json.encode(value)).decode()
    text = _MISLEADING.sub(lambda match: f"<U+{ord(match[0]):04X}>", text)
    if (cut := len(text) - LONGEST_TEXT) > 0 and not whole:
        return f"{text[:LONGEST_TEXT]}… ({cut:,} more characters; `sluiceway runs show --full` prints them)"
    return text


def around_placeholders(text: str) -> list[str]:
    """Text and placeholders by turns."""
    return _PLACEHOLDER.split(text)


def speaker(message: Json) -> str:
    role = isinstance(message, dict) and (message.get("role") or message.get("type"))
    return role.removeprefix("ROLE_").lower().replace("_", " ")[:40] if isinstance(role, str) else "message"


FILTERS: dict[str, Callable[..., object]] = {
    each.__name__: each
    for each in (
        *(money, compact, milliseconds, distance, readable, around_placeholders, speaker, gist),
        *(exactly, spent, wording.percent, wording.interval),
    )
} | {"number": "{:,}".format, "counted": wording.count}
