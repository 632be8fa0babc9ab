"""Passing on a stream's events without decoding them. Nearly each is the last one again, with other text."""

import re
from collections.abc import Callable

import msgspec

from sluiceway.conversation.replies import PlainText

_TEXT = re.compile(rb'"[^"\\]*+(?:\\.[^"\\]*+)*+"')
_PADDED = b',"obfuscation":"'
"""OpenAI ends each event with random letters, which hide the length of its text."""
_PADDING = re.compile(rb'\w*+"\}\n\n')
_decode = msgspec.json.Decoder(str).decode


class Repeats:
    def __init__(self, needs_reading: Callable[[str], bool] | None = None) -> None:
        self._needs_reading = needs_reading
        self._fragments: list[str] | None = None
        self._head = self._tail = b""
        self._is_padded = False

    def expect(self, raw: bytes, plain: PlainText | None) -> None:
        """Takes each event that was decoded. `plain` is None unless the caller got it as it came."""
        self._fragments = None
        if plain is None or raw.count(key := b'"%b"' % plain.key.encode()) != 1:
            return
        start = raw.index(key) + len(key + b":")
        start += raw.startswith(b" ", start)
        if text := _TEXT.match(raw, start):
            self._head, self._tail = raw[:start], raw[text.end() :]
            before, padded, padding = self._tail.rpartition(_PADDED)
            self._is_padded = bool(padded and _PADDING.fullmatch(padding))
            self._tail = before + padded if self._is_padded else self._tail
            # With an escape, the key that was found might be another than the one that was decoded.
            self._fragments = plain.fragments if (self._head + self._tail).find(b"\\") < 0 else None

    def take(self, raw: bytes) -> bool:
        """Whether the event repeats the last. If so, its text has been added to the reply."""
        if self._fragments is None or not raw.startswith(self._head):
            return False
        if not (found := _TEXT.match(raw, len(self._head))) or not raw.startswith(self._tail, found.end()):
            return False
        end = found.end() + len(self._tail)
        if not (_PADDING.fullmatch(raw, end) if self._is_padded else end == len(raw)):
            return False
        try:
            text = _decode(found[0])
        except (msgspec.DecodeError, UnicodeDecodeError):
            return False
        if not text or (self._needs_reading and self._needs_reading(text)):
            return False
        self._fragments.append(text)
        return True
