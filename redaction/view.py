"""Text as a reader sees it: escapes decoded, full-width forms narrowed, invisible characters dropped."""

import re
from bisect import bisect_right

_PLAIN = {
    **{chr(code): chr(code - 0xFEE0) for code in range(0xFF10, 0xFF5B) if chr(code).isalnum()},
    **dict(zip("＠．＋＿／İ", "@.+_/I", strict=True)),  # İ alone grows when it is put in lower case
    **dict.fromkeys("－\u2010\u2011\u2012\u2013\u2212", "-"),
    **dict.fromkeys("\u00a0\u2007\u2009\u202f\u3000", " "),
    **dict.fromkeys("\u00ad\u200b\u200c\u200d\u200e\u200f\u202a\u202c\u202d\u2060\ufeff", ""),
}
_ESCAPED = {"n": "\n", "r": "\r", "t": "\t", '"': '"', "'": "'", "/": "/"}
_ODD = f"{''.join(_PLAIN)}\ud800-\udfff"
# It opens with one class of characters, which `re` looks for many times faster than for alternatives.
_WRITTEN = re.compile(
    rf"""[{_ODD}\\%\x1b](?:(?<=\\)\\{{0,7}}(?:u[0-9a-fA-F]{{4}}|[nrt"'/])|(?<=%)(?:40|2[0BbCc]|3[AaDd])"""
    r"|(?<=\x1b)\[[0-9;]{0,20}m|(?<![\\%\x1b]))"
)


class View:
    __slots__ = ("_ends", "_shifts", "text")

    def __init__(self, source: str) -> None:
        self._ends: list[float] = []
        self._shifts = [0]
        is_plain = source.isascii() and "\\" not in source and "%" not in source and "\x1b" not in source
        self.text = source if is_plain else _WRITTEN.sub(self._rewrite, source)

    def source_range(self, start: int, end: int) -> tuple[int, int]:
        return (
            start + self._shifts[bisect_right(self._ends, start + 0.5)],
            end + self._shifts[bisect_right(self._ends, end)],
        )

    def _rewrite(self, match: re.Match[str]) -> str:
        character = _plain(match[0])
        if lost := len(match[0]) - len(character):
            self._shifts.append(self._shifts[-1] + lost)
            # What was dropped lies between two characters, outside a span that starts or ends there.
            self._ends.append(match.end() - self._shifts[-1] + (0 if character else 0.5))
        return character


def _plain(written: str) -> str:
    if written[0] == "\x1b":  # a terminal's colour code
        return ""
    if written[0] == "%":
        return chr(int(written[1:], 16))
    if written[0] == "\\":
        code = written.lstrip("\\")
        written = _ESCAPED.get(code) or chr(int(code[1:], 16))
    return "\ufffd" if "\ud800" <= written <= "\udfff" else _PLAIN.get(written, written)
