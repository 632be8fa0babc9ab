"""Estimating tokens with tiktoken, or from byte counts until (or unless) its file has loaded."""

import functools
import logging
import threading
from collections.abc import Iterable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tiktoken import Encoding

log = logging.getLogger(__name__)

ENCODING = "o200k_base"
SLICE = 4096
EXACT_CHARACTERS = 65_536
"""How much new text one estimate tokenises. The rest is judged by its bytes, so that no stream stalls."""
REMEMBERED_TEXTS = 50_000


class TokenCounter:
    def __init__(self) -> None:
        self._encoding: Encoding | None = None
        self._counts: dict[int, int] = {}

    def load_in_background(self) -> threading.Thread:
        thread = threading.Thread(target=self._load, name="tiktoken", daemon=True)
        thread.start()
        return thread

    def count(self, texts: Iterable[str]) -> int:
        """A history is sent again on every turn, so each text's count is remembered by its hash."""
        total, allowance = 0, EXACT_CHARACTERS
        for text in texts:
            count = self._counts.get(hash(text))
            if count is None and (self._encoding is None or len(text) > allowance):
                count = rough_count(text)
            elif count is None and self._encoding:
                allowance -= len(text)
                count = 0
                for start in range(0, len(text), SLICE):
                    count += len(self._encoding.encode_ordinary(text[start : start + SLICE]))
                if len(self._counts) >= REMEMBERED_TEXTS:
                    self._counts.clear()
                self._counts[hash(text)] = count
            total += count or 0
        return total

    def _load(self) -> None:
        try:
            self._encoding = _encoding()
        except Exception as error:  # a failed download can raise nearly anything
            log.warning(
                "tiktoken could not load %s (%s), so estimates come from byte counts."
                " To work offline, point TIKTOKEN_CACHE_DIR at a folder that holds it.",
                ENCODING,
                type(error).__name__,
            )


@functools.cache
def _encoding() -> "Encoding":
    """A copy of our own, without the 30 MB table that tiktoken keeps beside its Rust core for pickling."""
    from tiktoken import Encoding
    from tiktoken_ext.openai_public import ENCODING_CONSTRUCTORS  # type: ignore[import-untyped]

    encoding = Encoding(**ENCODING_CONSTRUCTORS[ENCODING]())
    encoding._mergeable_ranks = {}
    return encoding


def rough_count(text: str) -> int:
    """About four characters a token in English, and one in Chinese, where each takes three bytes."""
    wide = 0 if text.isascii() else (len(text.encode(errors="replace")) - len(text)) // 2
    return wide + (max(len(text) - wide, 0) + 3) // 4
