"""What the English model knows about a word, and about the punctuation between two words."""

import enum
import functools
import re
import unicodedata
from bisect import bisect_left
from itertools import accumulate
from struct import Struct
from typing import NamedTuple
from zlib import crc32

import numpy as np

from sluiceway.redaction.names.network import Weights
from sluiceway.redaction.rules.cued_names import NOT_NAMES
from sluiceway.redaction.rules.rule import HAN

CACHED_WORDS = 20_000
LONGEST_WORD = 32
COLUMNS = ("frequency", "capitalised", "shouted", "title_cluster", "lower_cluster", "lists")
"""`frequency` is a log-probability plus 20, and the next two are log-odds against lower case, plus `EVEN`."""
EVEN = 8

_SIZES = (16, 64, 64, 64, 1024, 1024, 512, 8192, 2048, 2048, 512, 32, 512, 512)
"""How many values each feature has: twelve of a word, and one of the gap on each side."""
*OFFSETS, FEATURES = accumulate(_SIZES, initial=0)
_pack_word, _pack_gap = Struct("12H").pack, Struct("H").pack

OTHER_LETTERS = "À-ÖØ-öø-ɏ\u0300-\u036fΆ-ӿḀ-ỿ"
_LETTER = f"A-Za-z{OTHER_LETTERS}"
TOKEN = re.compile(rf"([{_LETTER}0-9_]++(?:['’](?:[tT]\b|[{_LETTER}]{{3,}}+))?|[{HAN}]++)")
_PREFIXED = re.compile(r"(?:Ma?c|De|Di|Da|Du|La|Le|Van|[ODLNd]['’])[A-Z][^\W\dA-Z_]+")
_PINYIN = re.compile(
    "(?:(?:[zcs]h|[bpmfdtnlgkhjqxrzcsyw])(?:[iu]?a(?:ng|[noi])?|i?ong|[ei]ng?|ei|ou|[iu][eoiun]?|[eo])){1,2}"
)
_NEVER = frozenset(
    f"{NOT_NAMES}|mr|mrs|ms|mx|dr|prof|hi|hey|hello|dear|thx|pls|plz|im|regards|cheers".split("|")
)
_CHINESE_CUES = "叫是找给和跟与系让诉问请的说先女经老在用到"
_SPACES = re.compile(r"[^\S\n]+")
_LINE_BREAK = re.compile(r" ?\n[ >]*")
"""With the marks that quote a line of a mail."""
_GLUE_BEFORE, _GLUE_AFTER = "/\\$#&%`=", "([{=/\\@`"
_GLUES_NEXT = re.compile(
    rf"(?:^[.@:]|[\s)\]]\.|[{re.escape(_GLUE_BEFORE)}]|::|->|--|\n\s*@|^<|[^\s]<|\.\./?)\Z"
)
_GLUES_PREVIOUS = re.compile(rf"[{re.escape(_GLUE_AFTER)}]|[.<]\Z|::|->| [-+*|:!]?=")


class Shape:
    """Plain numbers, since an enum's members are slow to reach."""

    EDGE, LOWER, TITLE, UPPER, INITIAL, LETTER, NUMBER, CODE, CHINESE = range(9)


class Listed(enum.IntFlag):
    GIVEN = 1
    COMMON_GIVEN = 2
    SURNAME = 4
    COMMON_SURNAME = 8
    PLACE = 16
    BRAND = 32
    TECHNICAL = 64


class Word(NamedTuple):
    may_begin: bool
    """Whether it is worth scoring. Most words are not."""
    may_follow: bool
    """Whether it is worth scoring after a word that is, as "baker" is after "john"."""
    shape: int
    features: bytes


class Gap(NamedTuple):
    glues_previous: bool
    """The word before it is part of a path, a call or other code."""
    glues_next: bool
    as_before: bytes
    as_after: bytes


EDGE = Word(False, False, Shape.EDGE, _pack_word(*[0] * 12))


def folded(word: str) -> str:
    """In lower case and without accents."""
    if word.isascii():
        return word.lower()
    letters = unicodedata.normalize("NFD", word.lower().replace("’", "'"))
    return "".join(each for each in letters if not unicodedata.combining(each))


def key_of(lower: str) -> int:
    return crc32(lower.encode())


class Lexicon:
    """Words are looked up by a checksum, in arrays, which load far faster than a dictionary of strings."""

    def __init__(self, weights: Weights) -> None:
        keys = np.cumsum(weights["key_steps"], dtype=np.uint32)
        self._keys = keys.data
        self._buckets = (keys >> 16).searchsorted(np.arange((1 << 16) + 1, dtype=np.uint32)).data
        self._rows = np.stack([weights[name] for name in COLUMNS], axis=1).astype(np.uint16).reshape(-1).data
        self.word = functools.lru_cache(maxsize=CACHED_WORDS)(self._word)

    def is_plain(self, word: str) -> bool:
        """Whether this is an everyday or technical word, usually written in lower case."""
        frequency, capitalised, *_, lists = self._row(folded(word))
        return (frequency >= 4 and capitalised <= EVEN) or lists & (_TECHNICAL | _NAMES) == _TECHNICAL

    def is_common(self, word: str) -> bool:
        return self._row(folded(word))[0] >= 7 and self.is_plain(word)

    def may_be_name(self, word: str) -> bool:
        """False for a word such as "Desk", which is common and is on no list of names."""
        return not self.is_common(word) or self.is_listed(word, _NAMES)

    def may_be_full_name(self, words: list[str]) -> bool:
        """False for a title such as "Desk Lamp"."""
        return self.is_listed(words[0], _COMMON_GIVEN) or not all(map(self.is_plain, words))

    def is_listed(self, word: str, lists: int) -> bool:
        return bool(self._row(folded(word))[-1] & lists)

    def may_begin(self, letters: str) -> bool:
        """As `word` has it, for a third of the cost. The word is in ASCII."""
        if (
            not Shape.LOWER <= (shape := _shape(letters)) <= Shape.UPPER
            or (lower := letters.lower()) in _NEVER
        ):
            return False
        frequency, capitalised, shouted, _, _, lists = self._row(lower)
        return _may_begin(shape, frequency, capitalised, shouted, lists)

    def _row(self, lower: str) -> list[int]:
        key = key_of(lower)
        at = bisect_left(self._keys, key, self._buckets[key >> 16], self._buckets[(key >> 16) + 1])
        if at == len(self._keys) or self._keys[at] != key:
            return [0] * len(COLUMNS)
        return self._rows[at * len(COLUMNS) : (at + 1) * len(COLUMNS)].tolist()

    def _word(self, text: str) -> Word:
        shape = _shape(text)
        if shape >= Shape.NUMBER:
            return _unworded(shape, _CHINESE_CUES.find(text[0]) + 1, _CHINESE_CUES.find(text[-1]) + 1)
        lower = folded(text)
        frequency, capitalised, shouted, title_cluster, lower_cluster, lists = self._row(lower)
        case = shape if shape <= Shape.UPPER else 0
        is_rare = frequency < 8
        features = _pack_word(
            shape + 8 * (lower[0] > "ͯ" and shape == Shape.TITLE),
            frequency + 16 * case,
            capitalised + 16 * case,
            shouted + 16 * case,
            title_cluster,
            lower_cluster,
            lists + 128 * case,
            0 if is_rare else key_of(lower) % 8191 + 1,
            key_of(lower[-3:]) % 2015 + 33 if is_rare else 0,
            key_of(lower[:3]) % 2015 + 33 if is_rare else 0,
            key_of(lower[-2:]) % 511 + 1 if is_rare else 0,
            min(len(lower), 15) + 16 * bool(frequency < 11 and _PINYIN.fullmatch(lower)),
        )
        may_begin = may_follow = False
        if case and lower not in _NEVER:
            may_begin = _may_begin(shape, frequency, capitalised, shouted, lists)
            may_follow = shape == Shape.TITLE or frequency < (12 if lists & _NAMES else 4)
        return Word(may_begin, may_begin or may_follow, shape, features)


def _may_begin(shape: int, frequency: int, capitalised: int, shouted: int, lists: int) -> bool:
    is_acronym, is_proper = shouted > max(capitalised, EVEN), capitalised >= EVEN or not frequency
    if lists & _COMMON_GIVEN:
        return not (shape == Shape.UPPER and is_acronym)
    if shape == Shape.UPPER:
        return is_proper and not is_acronym and bool(lists & _GIVEN_OR_COMMON)
    if frequency >= 9 and capitalised <= EVEN + 1:  # "Ask" and "Hmm" often open a sentence
        return shape == Shape.TITLE and frequency < 11 and bool(lists & _GIVEN_OR_COMMON)
    if shape == Shape.TITLE:
        if lists & _GIVEN_OR_COMMON:
            return True
        return (capitalised >= EVEN - 1 or frequency < 6) and lists & (_TECHNICAL | _NAMES) != _TECHNICAL
    return not lists & _TECHNICAL and (
        (is_proper and not is_acronym) or frequency < (7 if lists & _NAMES else 3)
    )


_NAMES = int(Listed.GIVEN | Listed.SURNAME)
_GIVEN_OR_COMMON = int(Listed.GIVEN | Listed.COMMON_SURNAME)
_TECHNICAL = int(Listed.TECHNICAL)
_COMMON_GIVEN = int(Listed.COMMON_GIVEN)


@functools.cache
def _unworded(shape: int, first: int, last: int) -> Word:
    return Word(False, False, shape, _pack_word(shape, 0, 0, 0, 0, 0, 0, 0, last, first, 0, 0))


def _shape(text: str) -> int:
    if "\u4e00" <= text[0] <= "\u9fff":
        return Shape.CHINESE
    if not text.isalpha():
        if text[0].isdigit():
            return Shape.NUMBER
        if not folded(text).replace("'", "").isalpha():
            return Shape.CODE
    if len(text) == 1:
        return Shape.INITIAL if text.isupper() else Shape.LETTER
    if len(text) > LONGEST_WORD:
        return Shape.CODE
    if text.islower():
        return Shape.LOWER
    if text.isupper():
        return Shape.UPPER
    return Shape.TITLE if text[1:].islower() or _PREFIXED.fullmatch(text) else Shape.CODE


def is_glued(text: str, start: int, end: int) -> bool:
    """Whether the character on either side of a word is enough to show that it is part of code."""
    return (start > 0 and text[start - 1] in _GLUE_BEFORE) or (end < len(text) and text[end] in _GLUE_AFTER)


@functools.lru_cache(maxsize=4096)
def gap(text: str) -> Gap:
    marks = _LINE_BREAK.sub("\n", _SPACES.sub(" ", text))
    marks = "".join(each if each.isascii() else "'" if each in "‘’" else "…" for each in marks)
    marks = marks.replace("\0", "\n\n")
    return Gap(
        bool(_GLUES_PREVIOUS.match(text)),
        bool(_GLUES_NEXT.search(text)),
        _pack_gap(key_of(marks[-2:]) % 512),
        _pack_gap(key_of(marks[:2]) % 512),
    )
