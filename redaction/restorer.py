"""Putting a caller's own values back into a reply."""

import json
from bisect import bisect_left
from collections.abc import Mapping
from functools import cached_property

from sluiceway.redaction.leaves import rewritten
from sluiceway.redaction.placeholders import PLACEHOLDER
from sluiceway.store.records.base import Json


class Restorer:
    def __init__(self, values: Mapping[str, str]) -> None:
        self._values = values

    def text(self, s: str) -> str:
        return PLACEHOLDER.sub(lambda match: self._values.get(match[0], match[0]), s)

    def json_text(self, s: str) -> str:
        """Restore inside JSON source, or a piece of it, escaping each value so that it stays valid."""
        return PLACEHOLDER.sub(
            lambda match: json.dumps(self._values.get(match[0], match[0]), ensure_ascii=False)[1:-1], s
        )

    def value(self, v: Json) -> Json:
        return rewritten(v, lambda text, key, parent: self.text(text))

    def stream(self, json_source: bool = False) -> "StreamRestorer":
        return StreamRestorer(self, json_source)

    def could_become_placeholder(self, tail: str) -> bool:
        at = bisect_left(self._sorted, tail)
        return at < len(self._sorted) and self._sorted[at] != tail and self._sorted[at].startswith(tail)

    @cached_property
    def _sorted(self) -> list[str]:
        return sorted(self._values)


class StreamRestorer:
    """Restores text that arrives in pieces, holding back only the start of one of its own placeholders."""

    def __init__(self, restorer: Restorer, json_source: bool) -> None:
        self._restorer = restorer
        self._restore = restorer.json_text if json_source else restorer.text
        self._held = ""

    def feed(self, s: str) -> str:
        text, self._held = self._held + s, ""
        bracket = text.rfind("[")
        if bracket < 0:
            return text
        if self._restorer.could_become_placeholder(text[bracket:]):
            text, self._held = text[:bracket], text[bracket:]
        return self._restore(text)

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held
