"""Finding PII in a text."""

import re

from sluiceway.redaction.settings import PiiSettings
from sluiceway.redaction.spans import ENTITIES, Span

BREAK = "\0"
_SIMPLE = {
    "EMAIL": re.compile(r"[A-Za-z0-9._+-]{1,64}@[A-Za-z0-9-]+(?:\.[A-Za-z0-9-]+)*\.[A-Za-z]{2,}"),
    "PHONE": re.compile(r"(?<![0-9A-Za-z-])(?:1[3-9]\d{9}|\d{3}-\d{3}-\d{4})(?![0-9A-Za-z])"),
}


class Detector:
    def __init__(self, settings: PiiSettings, names: object = None) -> None:
        self.entities = frozenset(ENTITIES if "*" in settings.entities else settings.entities)
        self.quick = True

    def suspects(self, text: str) -> bool:
        return bool(self.find(text))

    def find(self, text: str) -> list[Span]:
        return [Span(*m.span(), kind) for kind, rule in _SIMPLE.items() for m in rule.finditer(text)]

    def maskable(self, text: str, spans: list[Span]) -> list[Span]:
        return spans
