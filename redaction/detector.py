"""Finding PII in a text: a prefilter picks the rules and the places, and Presidio's recognisers decide."""

import functools
import re
from collections.abc import Iterator
from typing import TYPE_CHECKING

import re2

from sluiceway.redaction.placeholders import PLACEHOLDER
from sluiceway.redaction.prefilter import Cursor, Prefilter
from sluiceway.redaction.rules import (
    chinese_addresses,
    cued_names,
    english_addresses,
    identifiers,
    phones,
    secrets,
)
from sluiceway.redaction.rules.rule import Rule
from sluiceway.redaction.settings import PiiSettings
from sluiceway.redaction.spans import BREAK, ENTITIES, Span

if TYPE_CHECKING:
    from sluiceway.redaction.names import NameFinder

RULES = (
    *identifiers.RULES,
    *secrets.RULES,
    *phones.RULES,
    *chinese_addresses.RULES,
    *english_addresses.RULES,
    *cued_names.RULES,
)
LONGEST_STRIDE = 4096

# Blanked before the rules look, since parts of them can pass for a card or an address.
_HARMLESS = re.compile(
    rf"{PLACEHOLDER.pattern}|\b[0-9a-fA-F]{{8}}(?:-[0-9a-fA-F]{{4}}){{3}}-[0-9a-fA-F]{{12}}\b"
    r"|\b(?:127\.0\.0\.1|0\.0\.0\.0)\b",
    re.ASCII,
)
_SECRET_LABEL = re.compile(r"(?i)(?:key|token|secret|bearer|password)\W{1,4}$")
_ready: set[Rule] = set()


class NotLoaded(Exception):
    """The text needs something slow, and the caller asked not to wait."""


class Detector:
    def __init__(self, settings: PiiSettings, names: "NameFinder | None" = None) -> None:
        self.entities = frozenset(ENTITIES if "*" in settings.entities else settings.entities)
        self._names = names if "PERSON" in self.entities else None
        self._own = [(pattern.name, pattern.compiled()) for pattern in settings.patterns]
        allowed = "|".join(".*".join(map(re2.escape, value.split("*"))) for value in settings.allow)
        self._allowed = re2.compile(f"(?is){allowed}") if allowed else None

    def suspects(self, text: str) -> bool:
        """False where `find` without a names model would surely find nothing."""
        return bool(self._suspected(text)[2]) or any(pattern.search(text) for _, pattern in self._own)

    def find(self, text: str, *, wait: bool = True) -> list[Span]:
        """Spans in no order, which may overlap. Unless it may `wait`, it loads nothing and runs no model."""
        blanked, encoded, rules = self._suspected(text)
        if not wait and (self._names or not _ready.issuperset(rules)):
            raise NotLoaded
        spans = list(self._own_spans(text)) if self._own else []
        for rule in rules:
            spans += _recognised(rule, blanked, encoded)
        if self._names:
            spans += self._names.find(blanked)
        return self.maskable(text, spans)

    def maskable(self, text: str, spans: list[Span]) -> list[Span]:
        """Without allowed values, and without placeholders, so that masking twice changes nothing."""
        if spans and "[" in text:
            spans = _around_placeholders(text, spans)
        if self._allowed:
            return [span for span in spans if not self._allowed.fullmatch(text[span.start : span.end])]
        return spans

    def _suspected(self, text: str) -> tuple[str, bytes, list[Rule]]:
        encoded = text.encode()
        fired = _prefilter().fired(encoded)
        if len(fired) > 1 and fired[-1] == len(RULES):
            text = _HARMLESS.sub(_blank, text)
            encoded = text.encode()
            fired = _prefilter().fired(encoded)
        return (
            text,
            encoded,
            [RULES[at] for at in fired if at < len(RULES) and RULES[at].type in self.entities],
        )

    def _own_spans(self, text: str) -> Iterator[Span]:
        offset = 0
        for part in text.split(BREAK):  # so that ^ and $ mean the ends of one string
            for name, pattern in self._own:
                group = pattern.groupindex.get("value", 0)
                for match in pattern.finditer(part):
                    start, end = match.span(group)
                    if start < end:
                        yield Span(offset + start, offset + end, name)
            offset += len(part) + 1


@functools.cache
def _prefilter() -> Prefilter:
    return Prefilter([*(rule.trigger for rule in RULES), _HARMLESS.pattern])


def _blank(match: re.Match[str]) -> str:
    is_a_key = match[0][0] != "[" and _SECRET_LABEL.search(
        match.string, max(0, match.start() - 12), match.start()
    )
    return match[0] if is_a_key else BREAK * len(match[0])


def _recognised(rule: Rule, text: str, encoded: bytes) -> Iterator[Span]:
    """Run a rule on a window around each trigger. Windows are bounded, so the time is linear in the text."""
    from sluiceway.redaction.recognizers import recognizer

    analyze = recognizer(rule).analyze
    _ready.add(rule)
    cursor = Cursor(rule.trigger, text, encoded)
    covered, stride = 0, rule.reach
    while (trigger := 0 if not covered and len(text) <= 3 * stride else cursor.next(covered)) is not None:
        stride = min(2 * stride, LONGEST_STRIDE) if covered and trigger < covered + stride else rule.reach
        covered = trigger + stride if len(text) > 3 * stride else len(text)
        start, end = max(0, trigger - rule.reach), covered + rule.reach
        while True:
            found = [(start + each.start, start + each.end) for each in analyze(text[start:end], [rule.type])]
            # A match that the window cut short, such as a long key, gets a wider one.
            if end >= len(text) or not any(
                left < covered + rule.reach // 2 and right >= end - 1 for left, right in found
            ):
                break
            end += end - start
        for left, right in found:
            if (left > start or not start) and (right < end or end >= len(text)):
                yield Span(left, right, rule.type)
                covered = max(covered, right if right - left > rule.reach else 0)


def _around_placeholders(text: str, spans: list[Span]) -> list[Span]:
    covered = bytearray(len(text))
    for match in PLACEHOLDER.finditer(text):
        covered[match.start() : match.end()] = b"\1" * len(match[0])
    result = []
    for span in spans:
        if covered.find(1, span.start, span.end) < 0:
            result.append(span)
            continue
        for part in re.finditer(b"\0+", covered[span.start : span.end]):
            start, end = span.start + part.start(), span.start + part.end()
            if any(map(str.isalnum, text[start:end])):
                result.append(Span(start, end, span.type))
    return result
