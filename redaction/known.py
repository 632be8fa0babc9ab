"""The values that a run has shown to be PII, and where they recur without the cue that gave them away."""

import functools
import hashlib
import re
import threading
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from sluiceway.redaction.names.finder import lexicon
from sluiceway.redaction.names.ordinary_words import is_language_or_tool
from sluiceway.redaction.placeholders import letters_of, upstream_placeholder
from sluiceway.redaction.spans import DECLARED, Span
from sluiceway.redaction.threads import pace
from sluiceway.redaction.view import View
from sluiceway.store.sealing import TenantKeys

FEW = 200
"""Up to this many values, one search for each beats one walk over the words of the text."""
LATEST_GUESSES = 64
CACHED_GUESSES = 4096
AT_ONCE = 1 << 18
"""Characters that are put in lower case in one call, during which no other thread runs."""
CONTEXT = 1024

_TOKEN = re.compile(r"[a-z]+|[0-9]+|\S")
_SPACED_NUMBER = re.compile(r"\+?[0-9 ().-]{8,}")
_NOT_DIGITS = re.compile(r"[^0-9]")
_NAME_PART = re.compile(r"\b[A-Z][^\W\d_]{2,}")
_USED_AS_A_WORD = re.compile(
    r"(?:^|(?<=[\n\0\"'])|(?<=[.!?:*-] ))\w+ "
    r"(?:I|you|we|they|it|me|us|them|the|an?|this|that|my|your|our|all|as)\b"
    r"|(?<=[\w.])|\w+(?:[(\[]|\.\w)|[A-Za-z]+_"
)


class _Form(NamedTuple):
    type: str
    capitalised: bool
    """A lone name is not followed in lower case."""
    plain: bool
    """A name such as Will is also a word, which has a capital where it opens a sentence or names a class."""


Forms = dict[str, _Form]
"""The ways in which a value comes back, in lower case."""


class Known:
    """It only grows."""

    def __init__(self) -> None:
        self.values: dict[str, str] = {}
        """The type of each value, as it was written."""
        self.learnt: list[str] = []
        self.guesses: tuple[str, ...] = ()
        """The latest names that a model was not sure of. They are followed only in what is stored."""
        self.bases: Sequence[Known] = ()
        """What the run's thread knows. It counts as known here, without being copied."""
        self.identity = object()
        """While it stays the same, what this was taught need not be taught again."""
        self.weight = 0
        self._forms: Forms = {}
        self._mark = b""
        self._longest_phrase = 0
        self._lengths: dict[str, tuple[int, ...]] = {}
        self._letters: dict[str, tuple[str, str]] = {}
        self._spelt = 0
        self._lock = threading.Lock()

    def __contains__(self, value: str) -> bool:
        return value in self.values or any(value in base.values for base in self.bases)

    @property
    def count(self) -> int:
        return len(self._forms) + sum([base.count for base in self.bases])

    @property
    def mark(self) -> bytes:
        """Equal for two runs that know the same forms, as when both send one history. Empty for none."""
        return b"".join([self._mark, *[base._mark for base in self.bases]])

    @property
    def longest_phrase(self) -> int:
        """The length of the longest value that has several spaces, or is Chinese."""
        return max(each._longest_phrase for each in (self, *self.bases))

    def build_on(self, bases: Sequence["Known"]) -> None:
        self.bases = bases
        self.identity = object()  # the old bases may have had a value that these lack

    def learn(self, value: str, kind: str) -> None:
        if value in self:
            return
        pace()
        with self._lock:
            self.weight += 400 + 2 * len(value)
            for lower, form in _forms(value, kind).items():
                if lower not in self._forms:
                    self._forms[lower] = form
                    first = _TOKEN.findall(lower[:64])[0]
                    if len(lower) not in (lengths := self._lengths.get(first, ())):
                        self._lengths[first] = (*lengths, len(lower))
                    step = f"{kind} {form.capitalised} {lower}".encode(errors="surrogatepass")
                    self._mark = hashlib.blake2b(self._mark + step, digest_size=16).digest()
            if value.count(" ") > 1 or not value.isascii():
                self._longest_phrase = max(self._longest_phrase, len(value))
            self.values[value] = kind
            self.learnt.append(value)

    def guess(self, names: Sequence[str]) -> None:
        for each in (self, *self.bases) if names else ():
            latest = dict.fromkeys([*reversed(names), *each.guesses])
            each.guesses = tuple(latest)[:LATEST_GUESSES]

    def look_for(self, guesses: Iterable[Forms]) -> None:
        """Quicker than learning them, for one that serves only to `find` guesses."""
        for forms in guesses:
            self._forms |= forms

    def spelt(self, keys: TenantKeys, letters: str) -> tuple[str, str] | None:
        """The type and the value whose upstream placeholder has these letters."""
        for each in (self, *self.bases):
            unspelt = each.learnt[(done := each._spelt) :]
            pace(10 * len(unspelt))
            for value in unspelt:
                pair = each.values[value], value
                each._letters[letters_of(upstream_placeholder(keys, *pair))] = pair
            each._spelt = done + len(unspelt)
            if letters in each._letters:
                return each._letters[letters]
        return None

    def find(self, text: str) -> list[Span]:
        if len(text) <= AT_ONCE:
            return self._find_all(text)
        spans = []
        margin = CONTEXT + max(
            [len(form) for each in (*self.bases, self) for form in list(each._forms)], default=0
        )
        for at in range(0, len(text), AT_ONCE):
            first = max(at - margin, 0)
            for start, end, kind in self._find_all(text[first : at + AT_ONCE + margin]):
                if at <= first + start < at + AT_ONCE:
                    spans.append(Span(first + start, first + end, kind))
        return spans

    def _find_all(self, text: str) -> list[Span]:
        lower = text.lower()
        return [span for each in (*self.bases, self) if each._forms for span in each._find(text, lower)]

    def _find(self, text: str, lower: str) -> list[Span]:
        spans = []
        is_many = len(self._forms) > FEW and self._lengths
        for start, form in self._walk(lower) if is_many else _search(lower, list(self._forms)):
            end = start + len(form)
            kind, capitalised, plain = self._forms[form]
            inside_word = _is_inside_a_word(lower, start, end)
            is_word = (capitalised and text[start].islower()) or (
                plain and _USED_AS_A_WORD.match(text, start)
            )
            if not (inside_word or is_word or (capitalised and is_language_or_tool(form, text, start, end))):
                spans.append(Span(start, end, kind))
        return spans

    def _walk(self, lower: str) -> Iterator[tuple[int, str]]:
        for token in _TOKEN.finditer(lower):
            for length in self._lengths.get(token[0][:64], ()):
                if (form := lower[token.start() : token.start() + length]) in self._forms:
                    yield token.start(), form


def _search(lower: str, forms: Sequence[str]) -> Iterator[tuple[int, str]]:
    for form in filter(lower.__contains__, forms):
        start = lower.find(form)
        while start >= 0:
            yield start, form
            start = lower.find(form, start + len(form))


def holds(lower: str, value: str) -> bool:
    """Whether a text in lower case has this value in any case, and not just as part of a longer word."""
    found = _search(lower, [value.lower()])
    return any(not _is_inside_a_word(lower, start, start + len(form)) for start, form in found)


def _is_inside_a_word(lower: str, start: int, end: int) -> bool:
    return _joined(lower, start) or _joined(lower, end)


def _joined(lower: str, at: int) -> bool:
    """Whether a position lies between two letters, or two digits. Chinese has no such word edges."""
    pair = lower[at - 1 : at + 1] if at else ""
    return len(pair) == 2 and pair.isascii() and (pair.isalpha() or pair.isdigit())


def _forms(value: str, kind: str) -> Forms:
    forms: Forms = {}
    for each in _spellings(View(value).text.strip(), kind):
        is_lone_name = kind == "PERSON" and each.isalpha()
        plain = is_lone_name and lexicon().is_common(each)
        forms.setdefault(each.lower(), _Form(kind, plain or (is_lone_name and each[0].isupper()), plain))
    return forms


@functools.lru_cache(maxsize=CACHED_GUESSES)
def guessed_forms(name: str) -> Forms:
    pace()
    return _forms(name, "PERSON")


def _spellings(value: str, kind: str) -> list[str]:
    """Very short ones would hide every count and initial."""
    shortest = 2 if kind == DECLARED or not value.isascii() else 5 if value.isdigit() else 3
    if len(value) < shortest:
        return []
    if kind != "IP" and _SPACED_NUMBER.fullmatch(value) and len(digits := _NOT_DIGITS.sub("", value)) >= 7:
        return [value, digits]
    if kind == "PERSON":
        parts = [value, *_NAME_PART.findall(value)]
        return [part for part in parts if not part.isalpha() or lexicon().may_be_name(part)]
    # A password such as "postgres" would hide that word wherever it stands.
    return [] if kind != DECLARED and value.isalpha() and lexicon().is_plain(value) else [value]
