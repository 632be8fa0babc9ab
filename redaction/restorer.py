"""Putting a caller's own values back into a reply."""

import functools
import json
import re
from collections.abc import Mapping
from typing import Any
from urllib.parse import quote

import regex  # type: ignore[import-untyped]

from sluiceway.redaction.leaves import Leaves, replaced
from sluiceway.redaction.placeholders import (
    UNDERSCORE,
    UPSTREAM_LETTERS,
    holds_upstream_letters,
    kind_of,
)
from sluiceway.store.records.base import Json

LONGEST_SPELLING = 128
_BRACKETS = (
    (r"\[", r"\]"),
    (r"\\\[", r"\\\]"),  # Markdown
    (r"\\\\\[", r"\\\\\]"),  # Markdown inside JSON source
    (r"\\u005[Bb]", r"\\u005[Dd]"),
    ("%5[Bb]", "%5[Dd]"),
    ("&#(?:91|x5[Bb]);", "&#(?:93|x5[Dd]);"),
    ("[【［]", "[】］]"),
)


class Restorer:
    """Models drop, escape and encode a placeholder's brackets, so its letters are what names the value."""

    def __init__(self, values: Mapping[str, str], kinds: frozenset[str] | None = None) -> None:
        """`kinds` are the types of the values, for whoever knows them without reading all."""
        self._values = values
        self._kinds = kinds or frozenset(map(kind_of, values))

    def may_change(self, s: str) -> bool:
        """False where a whole text, or the JSON source that holds it, would come back as it is."""
        return holds_upstream_letters(s)

    def may_hold(self, fragment: str) -> bool:
        """Whether a fragment of a stream ends with what could be the start of a placeholder."""
        return bool(self._patterns[0].search(fragment)) and self.unfinished(fragment) < len(fragment)

    def text(self, s: str) -> str:
        return self._restored(s, json_source=False)

    def json_text(self, s: str) -> str:
        """Restore inside JSON source, or a piece of it, escaping each value so that it stays valid."""
        return self._restored(s, json_source=True)

    def value(self, v: Json) -> Json:
        texts = enumerate(Leaves(v).texts)
        return replaced(v, {at: new for at, text in texts if (new := self.text(text)) != text})

    def stream(self, json_source: bool = False) -> "StreamRestorer":
        return StreamRestorer(self, json_source)

    def unfinished(self, text: str) -> int:
        """Where the text's end could be the start of a placeholder, or else its length."""
        opening, spelling = self._patterns
        at = max(0, len(text) - LONGEST_SPELLING)
        while opened := opening.search(text, at):
            at = opened.start()
            if (rest := spelling.fullmatch(text, at, partial=True)) and rest.partial:
                return at
            at = whole.end() if (whole := spelling.match(text, at)) else at + 1
        return len(text)

    def _restored(self, text: str, json_source: bool) -> str:
        def restore(match: Any) -> str:
            value = self._values.get(f"[{re.sub(UNDERSCORE, '_', match['name'])}]")
            if value is None:
                return str(match[0])
            if match[0].startswith("%"):
                return quote(value, safe="", errors="replace")
            return json.dumps(value, ensure_ascii=False)[1:-1] if json_source else value

        return self._patterns[1].sub(restore, text) if holds_upstream_letters(text) else text

    @functools.cached_property
    def _patterns(self) -> tuple[re.Pattern[str], Any]:
        return _patterns(self._kinds)


class StreamRestorer:
    """Restores text that arrives in pieces, holding back only what could be the start of a placeholder."""

    def __init__(self, restorer: Restorer, json_source: bool) -> None:
        self._restorer = restorer
        self._restore = restorer.json_text if json_source else restorer.text
        self._held = ""

    @property
    def is_idle(self) -> bool:
        return not self._held

    def save(self) -> Any:
        """As JSON, from which another process can `resume`."""
        return self._held

    def resume(self, saved: Any) -> None:
        self._held = saved

    def feed(self, s: str) -> str:
        text = self._held + s
        cut = self._restorer.unfinished(text)
        self._held = text[cut:]
        return self._restore(text[:cut])

    def flush(self) -> str:
        held, self._held = self._held, ""
        return self._restore(held)


@functools.lru_cache(maxsize=256)
def _patterns(kinds: frozenset[str]) -> tuple[re.Pattern[str], Any]:
    """For the first character of a placeholder of these types, and for the whole of one."""
    kind = "|".join(each.replace("_", UNDERSCORE) for each in sorted(kinds))
    name = f"(?P<name>(?:{kind}){UNDERSCORE}{UPSTREAM_LETTERS})"
    spellings = [opening + name + closing for opening, closing in _BRACKETS]
    initials = "".join(each[0] for each in kinds)
    return re.compile(rf"[\[\\%&【［{initials}]"), regex.compile("|".join([*spellings, name]))
