"""Estimating tokens with tiktoken, or from byte counts until (or unless) its file has loaded."""

import asyncio
import functools
import logging
import math
import random
import threading
import time
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, NamedTuple

from sluiceway.metering.models import Model

if TYPE_CHECKING:
    from tiktoken import Encoding

log = logging.getLogger(__name__)

ENCODING = "o200k_base"
SLICE = 4096
EXACT_CHARACTERS = 65_536
"""How much new text one estimate tokenises. The rest is judged by samples, so that no stream stalls."""
HUGE_CHARACTERS = 1 << 20
"""Longer texts take turns to be counted, since each is decoded for as long as that takes."""
SAMPLES = 64
SAMPLE_CHARACTERS = 256
LOADING_SECONDS = 2


class TextSize(NamedTuple):
    characters: int
    bytes: int
    tokens: int | None = None
    """By tiktoken, once they have been counted."""
    digits: int = 0

    @classmethod
    def of(cls, texts: Iterable[str]) -> "TextSize":
        characters = size = 0
        for text in texts:
            characters += len(text)
            size += len(text) if text.isascii() else len(text.encode(errors="replace"))
        return cls(characters, size, None if size else 0)

    @classmethod
    def total(cls, sizes: Sequence["TextSize"]) -> "TextSize":
        characters, size, tokens, digits = zip(*sizes, strict=True)
        return cls(sum(characters), sum(size), None if None in tokens else sum(tokens), sum(digits))

    def rough_tokens(self) -> int:
        """About four characters a token in English, and one in Chinese, where each takes three bytes."""
        wide = (self.bytes - self.characters) // 2
        return wide + (max(self.characters - wide, 0) + 3) // 4

    def most_tokens(self, model: Model) -> int:
        """Whichever tokenizer the model has. No token is less than a byte."""
        if self.tokens is None:
            return self.bytes
        most = self.tokens * model.token_margin
        if not model.uses_o200k:  # others may take a token for each digit, and for each byte of Chinese
            most += self.digits * 2 / 3 + (self.bytes - self.characters) / 2
        return min(math.ceil(most), self.bytes)


class TokenCounter:
    def __init__(self) -> None:
        self._encoding: Encoding | None = None
        self._loader: threading.Thread | None = None
        self._loaded_by = 0.0
        self.huge_turn = asyncio.Lock()

    def load_in_background(self) -> threading.Thread:
        thread = threading.Thread(target=self._load, name="tiktoken", daemon=True)
        thread.start()
        self._loader, self._loaded_by = thread, time.monotonic() + LOADING_SECONDS
        return thread

    @property
    def is_loaded(self) -> bool:
        return self._encoding is not None

    async def loading(self) -> None:
        """Wait briefly for the tokenizer, so that the first calls are not held at a token for each byte."""
        while self._loader and self._loader.is_alive() and time.monotonic() < self._loaded_by:
            await asyncio.sleep(0.02)

    def measure(self, texts: Sequence[str]) -> TextSize:
        size = TextSize.of(texts)
        if self._encoding is None:
            return size
        digits = sum(map(_digits, texts))
        return size._replace(tokens=sum(_exact_count(self._encoding, text) for text in texts), digits=digits)

    def count(self, texts: Iterable[str]) -> int:
        """An estimate, by samples where the text is long."""
        if self._encoding is None:
            return sum(map(rough_count, texts))
        joined = "".join(texts)
        return (_exact_count if len(joined) <= EXACT_CHARACTERS else _sampled_count)(self._encoding, joined)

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


def _digits(text: str) -> int:
    if len(text) > EXACT_CHARACTERS:  # so that it is not copied whole
        return sum(_digits(text[at : at + SLICE]) for at in range(0, len(text), SLICE))
    raw = text.encode(errors="replace")
    return len(raw) - len(raw.translate(None, b"0123456789"))


def _exact_count(encoding: "Encoding", text: str) -> int:
    return sum(len(encoding.encode_ordinary(text[at : at + SLICE])) for at in range(0, len(text), SLICE))


def _sampled_count(encoding: "Encoding", text: str) -> int:
    """Prose has a token for four characters, and a table of numbers one for less than two."""
    step = len(text) // SAMPLES
    if step <= SAMPLE_CHARACTERS:
        return _exact_count(encoding, text)
    starts = (part * step + random.randrange(step - SAMPLE_CHARACTERS) for part in range(SAMPLES))
    tokens = sum(_exact_count(encoding, text[at : at + SAMPLE_CHARACTERS]) for at in starts)
    return math.ceil(tokens * len(text) / (SAMPLES * SAMPLE_CHARACTERS))


@functools.cache
def _encoding() -> "Encoding":
    """A copy of our own, without the 30 MB table that tiktoken keeps beside its Rust core for pickling."""
    from tiktoken import Encoding
    from tiktoken_ext.openai_public import ENCODING_CONSTRUCTORS  # type: ignore[import-untyped]

    encoding = Encoding(**ENCODING_CONSTRUCTORS[ENCODING]())
    encoding._mergeable_ranks = {}
    return encoding


def rough_count(text: str) -> int:
    return TextSize.of([text]).rough_tokens()
