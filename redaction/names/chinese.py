"""Names in Chinese text. Each character is scored with three neighbours a side, and no segmenting."""

import re
from collections.abc import Iterator

import numpy as np

from sluiceway.redaction.names.network import Array, Network, Weights
from sluiceway.redaction.rules.cued_names import SURNAME
from sluiceway.redaction.rules.rule import HAN
from sluiceway.redaction.spans import BREAK, MAYBE_PERSON, Span

REACH = 3
WINDOW = np.arange(-REACH, REACH + 1)
LENGTHS = (2, 3, 4)
"""Of the dictionary's words. The classes of those that begin or end at a character are among its features."""
CLASSES = 64
SLOT_BITS = 21
NEIGHBOUR_MARGIN = 1.0
SURE_MARGIN = 3.0

_FAR_FROM_CHINESE = re.compile(rf"([^{HAN}][^{HAN}]{{5}})[^{HAN}]+([^{HAN}]{{6}})")
_FULL_NAME = re.compile(rf"{SURNAME}[{HAN}]{{2}}|.+·.+")
_COURTESY = "先生|女士|小姐|太太"
_JOB = (
    "老师|老師|经理|經理|医生|醫生|师傅|師傅|教授|律师|主任|老板|同学|阿姨|总(?![是共计结部额数体算要会有])"
)
_TITLE = re.compile(f"{_COURTESY}|{_JOB}")
# Many surnames also end a word, as in 语文老师 and 感谢先生, so before a job only the plainest count.
_TITLED_SURNAME = re.compile(
    rf"(?:(?!(?<=[谢感多])谢|(?<=[对双男女])方|[向于党管常曾任解祝]){SURNAME}(?={_COURTESY})"
    r"|(?<![紧这那一行本上下每])(?:欧阳|司马|上官|诸葛|[王李张刘陈杨黄赵吴周徐孙朱胡郭何林罗郑梁宋唐韩冯邓曹彭"
    rf"肖董袁潘蒋蔡杜苏魏吕丁沈姚卢姜崔谭汪廖贾邹孟秦邱尹薛張劉陳楊黃趙吳孫鄭]))(?={_COURTESY}|{_JOB})"
)
_RUN = re.compile(rb"\x01+(?:\x02\x01+)*")
_MARGIN = BREAK * (REACH + max(LENGTHS))
_FIRST_FEATURES = CLASSES * np.arange(2 * len(LENGTHS))[:, None]
_MULTIPLIER = np.uint32(2654435761)


def word_hashes(codes: Array) -> Iterator[Array]:
    """For each of `LENGTHS`, a hash of the word of that length at each position of the last axis."""
    mixed = codes * _MULTIPLIER
    for length in LENGTHS:
        mixed = ((mixed[..., :-1] >> 15) ^ mixed[..., :-1] ^ codes[..., length - 1 :]) * _MULTIPLIER
        yield mixed


class Dictionary:
    """A slot holds a word's class, under some bits of its hash that tell it from others with that slot."""

    def __init__(self, weights: Weights) -> None:
        self.characters = weights["characters"].astype(np.uint32)
        """The number of each code point. A traditional character has that of its simplified form."""
        self.traits = weights["traits"].astype(np.intp)
        """The features of each numbered character."""
        self._slots = np.zeros(1 << SLOT_BITS, np.uint16)
        self._slots[np.cumsum(weights["slot_steps"])] = (
            weights["checks"] * np.uint16(CLASSES) + weights["classes"]
        )

    def read(self, text: str) -> tuple[Array, Array]:
        """The number of each character but the last few, and rows for the words that begin and end there."""
        codes = self.characters.take(code_points(text), mode="clip")
        size = len(codes) - max(LENGTHS) + 1
        slots, checks = slot_and_check(np.array([hashes[:size] for hashes in word_hashes(codes)]))
        found = self._slots.take(slots) ^ (checks * CLASSES)
        found *= found < CLASSES
        words = np.zeros((2 * len(LENGTHS), size), np.intp)
        words[::2] = found
        for place, length in enumerate(LENGTHS):
            words[2 * place + 1, length - 1 :] = found[place, : 1 - length]
        words += _FIRST_FEATURES
        return codes[:size], words


def slot_and_check(hashes: Array) -> tuple[Array, Array]:
    return hashes >> (32 - SLOT_BITS), (hashes >> 5) & 63


class ChineseModel:
    def __init__(self, weights: Weights) -> None:
        self.threshold = float(weights["threshold"])
        self._dictionary = Dictionary(weights)
        self._network = Network(weights)
        self._vectors = self._network.embeddings[self._dictionary.traits].sum(axis=1)
        self._brands = re.compile(weights["brands"].tobytes().decode().replace("\n", "|"))

    def find(self, text: str) -> Iterator[Span]:
        """A surname before a title is found by rule, wherever it stands, and the title stays."""
        for title in _TITLE.finditer(text):
            surname = _TITLED_SURNAME.search(text, max(0, title.start() - 2), title.end())
            if surname and surname.end() == title.start():
                yield Span(*surname.span(), MAYBE_PERSON)
        yield from self._scored(text)

    def _scored(self, text: str) -> Iterator[Span]:
        padded, middles = passages(text)
        if not len(middles):
            return
        codes, words = self._dictionary.read(padded)
        vectors = self._network.embeddings.take(words, axis=0).sum(axis=0)
        vectors += self._vectors.take(codes, axis=0)
        found = self._network.scores(vectors, middles[:, None] + WINDOW)
        if found.max() < self.threshold:
            return
        points = code_points(text)
        scores = np.full(len(text), -np.inf)
        scores[is_han(points)] = found
        marks = (scores >= self.threshold - NEIGHBOUR_MARGIN) + np.uint8(2) * (points == ord("·"))
        for run in _RUN.finditer(marks.tobytes()):
            start, end = run.span()
            if (title := _TITLE.search(text, max(start, end - 2), end + 1)) and title.start() < end:
                end = title.start()
            named = [score for score in scores[start:end].tolist() if score > -np.inf]
            if len(named) > 1 and max(named) >= self.threshold and not self._is_brand(text, start, end):
                is_sure = min(named) >= self.threshold + SURE_MARGIN and _FULL_NAME.fullmatch(
                    text, start, end
                )
                yield Span(start, end, "PERSON" if is_sure else MAYBE_PERSON)

    def _is_brand(self, text: str, start: int, end: int) -> bool:
        brands = self._brands.finditer(text, max(0, start - REACH), end + REACH)
        return any(brand.start() <= start and end <= brand.end() for brand in brands)


def is_han(points: Array) -> Array:
    return (points >= 0x4E00) & (points <= 0x9FFF)


def passages(text: str) -> tuple[str, Array]:
    """The text without the long stretches that have no Chinese, and where its Chinese characters are."""
    kept = _FAR_FROM_CHINESE.sub(r"\1\2", f"{_MARGIN}{text}{_MARGIN}")
    return kept, np.flatnonzero(is_han(code_points(kept)))


def code_points(text: str) -> Array:
    return np.frombuffer(text.encode("utf-32-le", "surrogatepass"), np.uint32)
