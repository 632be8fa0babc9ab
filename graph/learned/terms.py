"""Cutting text into the terms that a router counts. Chinese needs no dictionary: a character is a word."""

import re
import unicodedata
from collections.abc import Callable

MAX_CHARACTERS = 1000

_UNSPACED = "\u3040-\u30ff\u3400-\u9fff\U00020000-\U0003ffff"
_TOKEN = re.compile(rf"[{_UNSPACED}]|[^\W{_UNSPACED}]+|[^\w\s]")
_PLACEHOLDER = re.compile(r"[<\[]([A-Z][A-Z_]{0,40}?)_[0-9a-zA-Z]{1,32}[>\]]")


def normalise(text: str) -> str:
    if len(text) > MAX_CHARACTERS:
        text = f"{text[: MAX_CHARACTERS // 2]} {text[-MAX_CHARACTERS // 2 :]}"
    text = unicodedata.normalize("NFKC", text.encode(errors="replace").decode())
    return " ".join(_PLACEHOLDER.sub(r" \1 ", text).casefold().replace("’", "'").split())


def tokens(text: str) -> list[str]:
    return _TOKEN.findall(text.replace("'", ""))


def _words(words: list[str]) -> list[str]:
    return words + [f"{a} {b}" for a, b in zip(["^", *words], [*words, "$"], strict=True)]


def _letters(words: list[str]) -> list[str]:
    padded = [f" {word} " for word in words]
    return [w[at : at + size] for w in padded for size in (2, 3, 4, 5) for at in range(len(w) - size + 1)]


FAMILIES: dict[str, Callable[[list[str]], list[str]]] = {"words": _words, "letters": _letters}
