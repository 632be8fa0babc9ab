"""The texts in a JSON value: its keys, strings and numbers, and those of any JSON inside a string."""

import json
import re
from collections.abc import Callable

import msgspec

from sluiceway.store.records.base import Json

Visit = Callable[[str, str, str], str]
"""Takes a text, the key that it sits under and that key's parent, and returns the text to keep."""

_TOKEN = re.compile(r'("[^"\\]*+(?:\\.[^"\\]*+)*+")(\s*+:)?|-?\d[\d.eE+-]*+|[{}\[\]]')
_CHARACTER = re.compile(r"\\u[dD][89abAB]..\\u....|\\u....|\\?.")
_OPENS = re.compile(r'\s*+(?:\{\s*+"|\[|")')
_check_json = msgspec.json.Decoder(msgspec.Raw).decode


def is_json(text: str) -> bool:
    """Whether a string is the source of a JSON object, array or string."""
    if text[:1] not in '{[" \n\r\t' or not _OPENS.match(text):
        return False
    try:
        _check_json(text)
    except (ValueError, RecursionError):
        return False
    return True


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
        text = written if not literal else json.loads(literal) if "\\" in literal else literal[1:-1]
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
