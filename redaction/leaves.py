"""The texts in a JSON value: its keys, strings and numbers, and those of any JSON inside a string."""

import json
import re
from collections.abc import Mapping

import msgspec

from sluiceway.store.records.base import Json

LONG_TEXT = 64
AT_ONCE = 1 << 16

_STRING, _NUMBER = r'"[^"\\]*+(?:\\.[^"\\]*+)*+"', r"-?\d[\d.eE+-]*+"
_TOKEN = re.compile(rf"({_STRING})(\s*+:)?|({_NUMBER}|[{{}}\[\]])")
_LEAF = re.compile(f"{_STRING}|{_NUMBER}")
_COLON = re.compile(r"\s*+:")
_CHARACTER = re.compile(r"\\u[dD][89abAB]..\\u....|\\u....|\\?.")
_OPENS = re.compile(r'\s*+(?:\{\s*+"|\[|")')
_MAY_OPEN = '{[" \n\r\t'
_MAY_HOLD_MORE = "{[ \\"
"""What a string that holds JSON begins with, as it is written inside JSON."""
_NO_KEYS = "", ""
_unquote = json.JSONDecoder().raw_decode
_check_json = msgspec.json.Decoder(msgspec.Raw).decode


def is_json(text: str) -> bool:
    """Whether a string is the source of a JSON object, array or string."""
    if text[:1] not in _MAY_OPEN or not _OPENS.match(text):
        return False
    try:
        _check_json(text)
    except (ValueError, RecursionError):
        return False
    return True


class Leaves:
    """The texts in the order in which they are written."""

    __slots__ = ("edges", "keys", "texts")

    def __init__(self, value: Json) -> None:
        self.texts: list[str] = []
        self.keys: list[tuple[str, str]] = []
        """The key that each text sits under, and that key's parent."""
        self.edges: list[int] = []
        """Where the texts of each long string, and of each item of the outermost list, begin and end."""
        for item in value if isinstance(value, list) else [value]:
            self._add(item, _NO_KEYS)
            self.edges.append(len(self.texts))

    def _add(self, value: Json, keys: tuple[str, str]) -> None:
        if isinstance(value, str):
            first = len(self.texts)
            self._add_text(value, keys)
            if len(value) >= LONG_TEXT:
                self.edges += first, len(self.texts)
        elif isinstance(value, dict):
            for name, item in value.items():
                self.texts.append(name)
                self.keys.append(_NO_KEYS)
                self._add(item, (name, keys[0]))
        elif isinstance(value, list):
            for item in value:
                self._add(item, keys)
        elif value is not None and not isinstance(value, bool):
            self.texts.append(str(value))
            self.keys.append(keys)

    def _add_text(self, text: str, keys: tuple[str, str]) -> None:
        add_text, add_keys = self.texts.append, self.keys.append
        if not is_json(text):
            add_text(text)
            add_keys(keys)
            return
        enclosing: list[tuple[str, str]] = []
        # A list of tokens is quicker, but a long one would be built with no other thread running.
        tokens = _TOKEN.findall(text) if len(text) < AT_ONCE else map(re.Match.groups, _TOKEN.finditer(text))
        for literal, colon, written in tokens:
            if literal:
                inner = _unquote(literal)[0] if "\\" in literal else literal[1:-1]
                if colon:
                    keys = inner, enclosing[-1][0]
                elif inner[:1] in _MAY_OPEN:
                    self._add_text(inner, keys)
                    continue
                add_text(inner)
                add_keys(_NO_KEYS if colon else keys)
            elif written in "{[":
                enclosing.append(keys)
            elif written in "}]":
                keys = enclosing.pop()
            else:
                add_text(written)
                add_keys(keys)


def replaced(value: Json, texts: Mapping[int, str]) -> Json:
    """With other `texts` at these positions of its `Leaves`. A changed number becomes a string."""
    return _Editor(texts).edited(value)


class _Editor:
    """Closures that called each other would be a cycle, and keep the texts until the collector came."""

    def __init__(self, texts: Mapping[int, str]) -> None:
        self._texts, self._at, self._last = texts, -1, max(texts, default=-1)

    def edited(self, value: Json) -> Json:
        if self._at >= self._last or value is None or isinstance(value, bool):
            return value
        if isinstance(value, dict):
            return {self._leaf(name): self.edited(item) for name, item in value.items()}
        if isinstance(value, list):
            return [self.edited(item) for item in value]
        return self._edited_source(value) if isinstance(value, str) and is_json(value) else self._leaf(value)

    def _leaf(self, old: Json) -> Json:
        self._at += 1
        return self._texts.get(self._at, old)

    def _edited_source(self, source: str) -> str:
        """Edits tokens in place, so that spacing, repeated keys and the digits of other numbers survive."""
        pieces, done = list[str](), 0
        for match in _LEAF.finditer(source):
            if self._at + 1 not in self._texts and match[0][1:2] not in _MAY_HOLD_MORE:
                self._at += 1
                continue
            old = _unquote(match[0])[0] if match[0][0] == '"' else match[0]
            if (new := self._leaf(old) if _COLON.match(source, match.end()) else self.edited(old)) != old:
                pieces += source[done : match.start()], json.dumps(new, ensure_ascii=False)
                done = match.end()
            if self._at >= self._last:
                break
        return "".join([*pieces, source[done:]])


def positions(source: str) -> list[int]:
    """Where each character of the texts in some JSON source was written, and where each text ends."""
    result: list[int] = []
    for match in _TOKEN.finditer(source):
        if not match[1]:
            result += range(match.start(), match.end() + 1) if match[0] not in "{}[]" else ()
            continue
        start, end = match.start(1) + 1, match.end(1) - 1
        written = [*(each.start() for each in _CHARACTER.finditer(source, start, end)), end]
        text = json.loads(match[1])
        result += [written[at] for at in positions(text)] if not match[2] and is_json(text) else written
    return result
