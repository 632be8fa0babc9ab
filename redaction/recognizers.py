"""The rules as Presidio recognisers. Importing this takes over a second, so it waits for a suspect text.

They are called directly: Presidio's engine would run every one on the whole text, and wants a language model.
"""

import functools
from typing import Any

import regex  # type: ignore[import-untyped]
from presidio_analyzer import Pattern, PatternRecognizer, RecognizerResult, predefined_recognizers

from sluiceway.redaction.rules.rule import Rule

SCORE = 0.6
_STOCK = {
    "card": predefined_recognizers.CreditCardRecognizer(replacement_pairs=[("-", ""), (" ", ""), (".", "")]),
    "iban": predefined_recognizers.IbanRecognizer(),
    "ip": predefined_recognizers.IpRecognizer(),
    "ssn": predefined_recognizers.UsSsnRecognizer(),
}


class RuleRecognizer(PatternRecognizer):
    def __init__(self, rule: Rule) -> None:
        super().__init__(rule.type, patterns=[Pattern(rule.type, each, SCORE) for each in rule.patterns])
        self._rule = rule
        self._stock = _STOCK[rule.stock] if rule.stock else None
        self._searches = [regex.compile(each).finditer for each in rule.patterns]

    def validate_result(self, pattern_text: str) -> bool:
        if self._stock:
            valid = self._stock.validate_result(pattern_text)
            return valid is not False and not self._stock.invalidate_result(pattern_text)
        return self._rule.check is None or self._rule.check(pattern_text)

    def analyze(
        self, text: str, entities: list[str], nlp_artifacts: Any = None, regex_flags: int | None = None
    ) -> list[RecognizerResult]:
        """As the base class does it, less the explanations and a timeout that would let text through."""
        return [
            RecognizerResult(self._rule.type, match.start(), match.end(), SCORE)
            for search in self._searches
            for match in search(text, concurrent=False)
            if self.validate_result(match[0])
        ]


@functools.cache
def recognizer(rule: Rule) -> PatternRecognizer:
    return RuleRecognizer(rule) if rule.patterns else _STOCK[str(rule.stock)]
