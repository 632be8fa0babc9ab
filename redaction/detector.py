"""Finding PII in a text: a prefilter picks the rules and the places, and Presidio's recognisers decide."""

import functools
import re
import sys
from collections.abc import Iterable, Iterator
from itertools import islice

import re2

from sluiceway.redaction.errors import TooManyValues
from sluiceway.redaction.names.finder import are_loaded, find_names, models
from sluiceway.redaction.placeholders import PLACEHOLDER
from sluiceway.redaction.prefilter import Prefilter
from sluiceway.redaction.rules import (
    chinese_addresses,
    cued_names,
    cued_numbers,
    english_addresses,
    identifiers,
    phones,
    secrets,
)
from sluiceway.redaction.rules.rule import Rule
from sluiceway.redaction.settings import PiiSettings
from sluiceway.redaction.spans import BREAK, ENTITIES, Span
from sluiceway.redaction.tables import HEADER, tables
from sluiceway.redaction.threads import WouldBlock, pace
from sluiceway.redaction.windows import is_loaded, load, recognised

RULES = (
    *identifiers.RULES,
    *secrets.RULES,
    *phones.RULES,
    *chinese_addresses.RULES,
    *english_addresses.RULES,
    *cued_names.RULES,
    *cued_numbers.RULES,
)

# Parts of an id can pass for a number or a name, so ids are blanked. A key, an email or an IBAN may hold one.
_HARMLESS = re2.compile(
    rf"{PLACEHOLDER.pattern}|[0-9a-fA-F]{{8}}(?:-[0-9a-fA-F]{{4}}){{3}}-[0-9a-fA-F]{{12}}|[0-9a-f]{{26,}}"
    r"|\b(?:127\.0\.0\.1|0\.0\.0\.0)\b",
)
_AN_ID = Rule("", r"_[a-z]{17}\]|-[0-9a-fA-F]{4}-[0-9a-fA-F]{12}|[0-9a-f]{26}|127\.0\.0\.1|0\.0\.0\.0", ())
_MAY_HOLD_AN_ID = frozenset({"SECRET", "EMAIL", "IBAN"})
_NUMBERS = frozenset({"PHONE", "CARD", "IBAN", "SSN", "CN_ID", "BIRTH_DATE", "BANK_ACCOUNT", "ID_NUMBER"})


class Detector:
    def __init__(self, settings: PiiSettings, *, names: bool = True, most: int = sys.maxsize) -> None:
        """Without `names`, only the rules run, and a name needs a cue. Past `most` values, it refuses."""
        self._most = most
        self.entities = frozenset(ENTITIES if "*" in settings.entities else settings.entities)
        self._names = names and "PERSON" in self.entities
        self._own = [(pattern.name, pattern.compiled()) for pattern in settings.patterns]
        allowed = "|".join(".*".join(map(re2.escape, value.split("*"))) for value in settings.allow)
        self._allowed = re2.compile(f"(?is){allowed}") if allowed else None

    def suspects(self, text: str) -> bool:
        """False where the rules would surely find nothing."""
        if self._own and any(pattern.search(part) for part in text.split(BREAK) for _, pattern in self._own):
            return True
        return bool(self._suspected(text))

    def find(self, text: str, *, wait: bool = True) -> list[Span]:
        """Spans in no order, which may overlap. Unless it may `wait`, it loads nothing."""
        pace()
        suspected = self._suspected(text)
        if not (suspected or self._own or self._names):
            return []
        if not wait and not self._is_ready(rule for rule, _, _ in suspected):
            raise WouldBlock
        spans = list(self._own_spans(text)) if self._own else []
        for each in suspected:
            found = self._told_by_headers(text) if each[0] is HEADER else recognised(*each)
            spans += islice(found, self._most)
            self.check_count(len(spans))
        if len(spans) > 1:
            spans = _addresses_apart(text, spans)
        if self._names:
            spans += find_names(text)
        return self.maskable(text, spans)

    def check_count(self, values: int) -> None:
        if values >= self._most:
            raise TooManyValues

    def maskable(self, text: str, spans: list[Span]) -> list[Span]:
        """Without allowed values, and without placeholders, so that masking twice changes nothing."""
        if spans and "[" in text:
            spans = _around_placeholders(text, spans)
        if self._allowed:
            return [span for span in spans if not self._allowed.fullmatch(text[span.start : span.end])]
        return spans

    def load(self, *, wait: bool) -> None:
        if not self._is_ready(RULES):
            if not wait:
                raise WouldBlock
            models()
            for rule in RULES:
                load(rule)

    def _is_ready(self, rules: Iterable[Rule]) -> bool:
        return (are_loaded() or not self._names) and all(rule is HEADER or is_loaded(rule) for rule in rules)

    def _suspected(self, text: str) -> list[tuple[Rule, str, bytes]]:
        """The rules whose triggers fire, each with the text that it is to read."""
        encoded = text.encode()
        fired = _prefilter().fired(encoded)
        if not fired:
            return []
        rules = [(rule, text, encoded) for rule in fired]
        if len(fired) > 1 and fired[-1] is _AN_ID:
            text = _blanked(text)
            encoded = text.encode()
            rules = [each for each in rules if each[0].type in _MAY_HOLD_AN_ID]
            rules += [
                (rule, text, encoded)
                for rule in _prefilter().fired(encoded)
                if rule.type not in _MAY_HOLD_AN_ID
            ]
        return [each for each in rules if each[0].type in self.entities or each[0] is HEADER]

    def _told_by_headers(self, text: str) -> list[Span]:
        return [span for table in tables(text) for span in table.told if span.type in self.entities]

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
    return Prefilter([*RULES, HEADER, _AN_ID])


def _blanked(text: str) -> str:
    return str(_HARMLESS.sub(lambda match: BREAK * len(match[0]), text))


def _addresses_apart(text: str, spans: list[Span]) -> list[Span]:
    """An address gives up the digits that it took from a number beside it, for a house or a postcode."""
    if not any(span.type == "ADDRESS" for span in spans):
        return spans
    covered = bytearray(len(text))
    for start, end, kind in spans:
        if kind in _NUMBERS:
            covered[start:end] = b"\1" * (end - start)

    def apart(span: Span) -> Span:
        if span.type != "ADDRESS" or not (covered[span.start] or covered[span.end - 1]):
            return span
        own = [at for at in range(span.start, span.end) if not covered[at] and text[at].isalnum()]
        return Span(own[0], own[-1] + 1, span.type) if own else span

    return list(map(apart, spans))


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
