"""The rules as Presidio recognisers. Importing this takes over a second, so it waits for a suspect text.

They are called directly: Presidio's engine would run every one on the whole text, and wants a language model.
"""

import functools
import logging

from presidio_analyzer import Pattern, PatternRecognizer, predefined_recognizers

from sluiceway.redaction.rules.rule import Rule

# At debug level it writes a line for every pattern tried, which a masking log formatter would feed back to it.
logging.getLogger("presidio-analyzer").setLevel(logging.WARNING)

SCORE = 0.6
CASE_SENSITIVE = 0x10  # DOTALL alone; Presidio's default would also ignore case


class RuleRecognizer(PatternRecognizer):
    def __init__(self, rule: Rule, patterns: list[Pattern]) -> None:
        super().__init__(rule.type, patterns=patterns)
        self._check = rule.check

    def validate_result(self, pattern_text: str) -> bool | None:
        return self._check(pattern_text) if self._check else None


@functools.cache
def recognizer(rule: Rule) -> PatternRecognizer:
    patterns = [Pattern(rule.type, pattern, SCORE) for pattern in rule.patterns]
    made: PatternRecognizer
    if rule.stock:
        made = getattr(predefined_recognizers, rule.stock)(patterns=patterns, supported_entity=rule.type)
        if rule.type == "CARD":
            made.replacement_pairs.append((".", ""))  # type: ignore[attr-defined]
    else:
        made = RuleRecognizer(rule, patterns)
    made.global_regex_flags = CASE_SENSITIVE
    made.analyze("", [rule.type])  # compiles the patterns, which is not safe to do in two threads at once
    return made
