"""The texts in a JSON value: its keys, strings and numbers, and those of any JSON inside a string."""

import json
import re
from collections.abc import Callable

import msgspec

from sluiceway.store.records.base import Json

Visit = Callable[[str, str, str], str]
"""Takes a text, the key that it sits under and that key's parent, and returns the text to keep."""

LONG_TEXT = 64

_TOKEN = re.compile(r'("[^"\\]*+(?:\\.[^"\\]*+)*+")(\s*+:)?|-?\d[\d.eE+-]*+|[{}\[\]]')
_CHARACTER = re.compile(r"\\u[dD][89abAB]..\\u....|\\u....|\\?.")
_OPENS = re.compile(r'\s*+(?:\{\s*+"|\[|")')
_MAY_OPEN = '{[" \n\r\t'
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
    """The texts that `rewritten` visits, in its order, without the cost of a copy."""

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
        for token in _TOKEN.finditer(text):
            literal, colon = token.groups()
            if literal:
                inner = _unquote(literal)[0] if "\\" in literal else literal[1:-1]
                if colon:
                    keys = inner, enclosing[-1][0]
                elif inner[:1] in _MAY_OPEN:
                    self._add_text(inner, keys)
                    continue
                add_text(inner)
                add_keys(_NO_KEYS if colon else keys)
            elif (written := token[0]) in "{[":
                enclosing.append(keys)
            elif written in "}]":
                keys = enclosing.pop()
            else:
                add_text(written)
                add_keys(keys)


def rewritten(value: Json, visit: Visit, key: str = "", parent: str = "") -> Json:
    """A copy in which each text has been through `visit`, in order. A changed number becomes a string."""
    if isinstance(value, str):
        return _rewritten_source(value, visit, key, parent) if is_json(value) else visit(value, key, parent)
    if isinstance(value, dict):
        return {visit(name, "", ""): rewritten(item, visit, name, key) for name, item in value.items()}
    if isinstance(value, list):
        return [rewritten(item, visit, key, parent) for item in value]
    if value is None or isinstance(value, bool):
        return value
    text = str(value)
    kept = visit(text, key, parent)
    return value if kept == text else kept


def _rewritten_source(source: str, visit: Visit, key: str, parent: str) -> str:
    """Edits tokens in place, so that spacing, repeated keys and the digits of other numbers survive."""
    enclosing: list[tuple[str, str]] = []

    def token(match: re.Match[str]) -> str:
        nonlocal key, parent
        written, literal, colon = match[0], match[1], match[2]
        if written in "{[":
            enclosing.append((key, parent))
            return written
        if written in "}]":
            key, parent = enclosing.pop()
            return written
        text = written if not literal else _unquote(literal)[0] if "\\" in literal else literal[1:-1]
        if colon:
            key, parent = text, enclosing[-1][0]
        kept = visit(text, "", "") if colon else rewritten(text, visit, key, parent)
        return written if kept == text else json.dumps(kept, ensure_ascii=False) + (colon or "")

    return _TOKEN.sub(token, source)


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
