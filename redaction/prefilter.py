"""One linear pass that says which rules are worth running on a text, and where."""

import functools
from collections.abc import Sequence
from typing import Any

import re2

DFA_BYTES = 16 << 20


class Prefilter:
    def __init__(self, triggers: Sequence[str]) -> None:
        self._triggers = triggers
        self._set = re2.Set.SearchSet(_options())
        for trigger in (*triggers, "^"):
            self._set.Add(trigger)
        self._set.Compile()

    def fired(self, encoded: bytes) -> list[int]:
        """The triggers that match, in order."""
        found = sorted(self._set.Match(encoded) or ())
        # RE2 reports running out of memory as no match, which the last trigger, that always matches, shows up.
        return found[:-1] if found else list(range(len(self._triggers)))


class Cursor:
    """Steps through one trigger's matches. RE2 counts bytes and Python counts characters, so it keeps both."""

    def __init__(self, trigger: str, text: str, encoded: bytes) -> None:
        self._search = _compiled(trigger).search
        self._text = text
        self._encoded = encoded
        self._character = self._byte = 0

    def next(self, start: int) -> int | None:
        """Where the first match at or after `start` begins. `start` never goes back."""
        if start >= len(self._text):
            return None
        self._byte += len(self._text[self._character : start].encode())
        match = self._search(self._encoded, self._byte)
        if match is None:
            return None
        self._character = start + len(self._encoded[self._byte : match.start()].decode())
        self._byte = match.start()
        return self._character


@functools.cache
def _compiled(trigger: str) -> Any:
    return re2.compile(trigger.encode(), _options())


def _options() -> Any:
    options = re2.Options()
    options.max_mem = DFA_BYTES
    options.log_errors = False
    options.never_capture = True
    return options
