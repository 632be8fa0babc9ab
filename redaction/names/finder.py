"""The two models behind one call. They load, with NumPy, when a text first needs them."""

import functools
import re
import threading
from collections.abc import Iterator
from typing import TYPE_CHECKING

from sluiceway.redaction.rules.rule import HAN
from sluiceway.redaction.spans import Span

if TYPE_CHECKING:
    from sluiceway.redaction.names.chinese import ChineseModel
    from sluiceway.redaction.names.english import EnglishModel
    from sluiceway.redaction.names.words import Lexicon

PIECE = 16_000
"""Characters given to a model at once, which bounds its memory."""
OVERLAP = 200

_CHINESE = re.compile(f"[{HAN}]{{2}}")
_loading = threading.Lock()


def find_names(text: str) -> Iterator[Span]:
    """Full names that a model is sure of have the type PERSON, and the rest MAYBE_PERSON."""
    english, chinese = models()
    for first in range(0, len(text), PIECE):
        offset = max(0, first - OVERLAP)
        piece = text[offset : first + PIECE + OVERLAP]
        spans = list(english.find(piece))
        if not piece.isascii() and _CHINESE.search(piece):
            spans += chinese.find(piece)
        for start, end, kind in spans:
            if first <= offset + start < first + PIECE:
                yield Span(offset + start, offset + end, kind)


def lexicon() -> "Lexicon":
    return models()[0].lexicon


def models() -> "tuple[EnglishModel, ChineseModel]":
    if are_loaded():
        return _models()
    with _loading:
        return _models()


def are_loaded() -> bool:
    return bool(_models.cache_info().currsize)


def forget_words() -> None:
    """Drop the words that were read lately, after an erasure."""
    if are_loaded():
        lexicon().word.cache_clear()
        models()[0].stretches.clear()


@functools.cache
def _models() -> "tuple[EnglishModel, ChineseModel]":
    from sluiceway.redaction.names.chinese import ChineseModel
    from sluiceway.redaction.names.english import EnglishModel
    from sluiceway.redaction.names.network import load_weights

    return EnglishModel(load_weights("english")), ChineseModel(load_weights("chinese"))
