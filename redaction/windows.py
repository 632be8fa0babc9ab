"""Running a recogniser on a window around each trigger. Windows are bounded, so the time is linear."""

import logging
from collections.abc import Callable, Iterator
from typing import Any

from sluiceway.redaction.prefilter import Cursor
from sluiceway.redaction.rules.rule import Rule
from sluiceway.redaction.spans import Span
from sluiceway.redaction.threads import pace

SHORTEST_STRIDE = 16
LONGEST_STRIDE = 2048

# Presidio's errors quote the text. It also logs as it loads, while a log line's masking may wait for that.
logging.getLogger("presidio-analyzer").setLevel(logging.CRITICAL)

_loaded: dict[Rule, Callable[[str, list[str]], list[Any]]] = {}


def is_loaded(rule: Rule) -> bool:
    return rule in _loaded


def recognised(rule: Rule, text: str, encoded: bytes) -> Iterator[Span]:
    """Each window answers for the triggers in one stride, which lengthens where they come thick."""
    if len(text) <= 2 * rule.reach:
        yield from _analysed(rule, text, 0, len(text))
        return
    cursor = Cursor(rule.trigger, text, encoded)
    covered, stride = 0, SHORTEST_STRIDE
    while (trigger := cursor.next(covered)) is not None:
        thick = covered and trigger < covered + 2 * rule.reach
        stride = min(4 * stride, LONGEST_STRIDE) if thick else SHORTEST_STRIDE
        covered = trigger + stride
        start, end = max(0, trigger - rule.reach), covered + rule.reach
        found = _analysed(rule, text, start, end)
        # A match that the window cut short, such as a long key, gets a wider one.
        while end < len(text) and any(
            span.end >= end - 1 and span.start < covered + rule.reach for span in found
        ):
            end += end - start
            found = _analysed(rule, text, start, end)
        for span in found:
            if (span.start > start or not start) and (span.end < end or end >= len(text)):
                yield span
                if span.end - span.start > rule.reach:
                    covered = max(covered, span.end)


def load(rule: Rule) -> Callable[[str, list[str]], list[Any]]:
    if rule not in _loaded:
        from sluiceway.redaction.recognizers import recognizer

        _loaded[rule] = recognizer(rule).analyze
    return _loaded[rule]


def _analysed(rule: Rule, text: str, start: int, end: int) -> list[Span]:
    pace()
    found = load(rule)(text[start:end], [rule.type])
    return [Span(start + each.start, start + each.end, rule.type) for each in found]
