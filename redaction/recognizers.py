"""The rules as Presidio recognisers. Each is compiled when a text first needs it.

They are called directly: Presidio's engine would run every one on the whole text, and wants a language model.
"""

import functools
from typing import Any

import regex  # type: ignore[import-untyped]

from sluiceway.redaction.presidio import analyzer, predefined
from sluiceway.redaction.rules.rule import Rule

SCORE = 0.6
LONG_WINDOW = 4096
"""Beyond this, as around a very long key, other threads run while a pattern is searched for."""
_STOCK = {
    "card": predefined.CreditCardRecognizer(replacement_pairs=[("-", ""), (" ", ""), (".", "")]),
    "iban": predefined.IbanRecognizer(),
    "ip": predefined.IpRecognizer(),
    "ssn": predefined.UsSsnRecognizer(),
}


class RuleRecognizer(analyzer.PatternRecognizer):
    def __init__(self, rule: Rule) -> None:
        super().__init__(
            rule.type, patterns=[analyzer.Pattern(rule.type, each, SCORE) for each in rule.patterns]
        )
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
    ) -> list[analyzer.RecognizerResult]:
        """As the base class does it, less the explanations and a timeout that would let text through."""
        return [
            analyzer.RecognizerResult(self._rule.type, match.start(), match.end(), SCORE)
            for search in self._searches
            for match in search(text, concurrent=len(text) > LONG_WINDOW)
            if self.validate_result(match[0])
        ]


@functools.cache
def recognizer(rule: Rule) -> analyzer.PatternRecognizer:
    return RuleRecognizer(rule) if rule.patterns else _STOCK[str(rule.stock)]
