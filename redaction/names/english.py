"""Names in text that has spaces between its words. Each likely word is scored with two neighbours a side."""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from itertools import accumulate, compress, count, pairwise
from operator import itemgetter

import numpy as np

from sluiceway.redaction.names.network import Array, Network, Weights
from sluiceway.redaction.names.ordinary_words import (
    LANGUAGES,
    NEVER_NAMES,
    follows_a_german_article,
    follows_a_personal_cue,
    is_language_or_tool,
)
from sluiceway.redaction.names.stretches import Stretches
from sluiceway.redaction.names.words import EDGE, OFFSETS, TOKEN, Lexicon, Listed, Shape, folded, gap
from sluiceway.redaction.spans import BREAK, MAYBE_PERSON, Span

REACH = 2
WINDOW = np.arange(-REACH, REACH + 1)
NEIGHBOUR_MARGIN = 2.0
"""How far below the threshold a capitalised word may score and still be part of the name beside it."""
SURE_MARGIN = 3.0

_PARTICLES = frozenset("van von der den de da del della di dos du la le bin binti ibn al el".split())  # noqa: SIM905
_CODE_BEFORE = re.compile(
    r"""[\w\])] ?[-+|:=!]?= ?|\w[(\[]|=>|\$ |>>> |^\s*(?:(?:import|def|class|const|func|fn|var|export) """
    r"|from [\w.]+ import |(?:let|package|namespace|using|struct|interface|type|use|new) $)"
    r"|^\s{2,}(?:return|for|if|elif|while|with|raise|assert|yield|await|del|except|case) "
)
_ASSIGNED = re.compile(r"(?:, \w+)+ :?= ")
_TEXT_IN_CODE = re.compile(r"""^(?:[^"']|"[^"]*"|'[^']*')*+["']|#|//|/\*""")
_OFFSETS = np.array(OFFSETS)
_MAY_BEGIN = itemgetter(0)


class Passage:
    """A text as words and the gaps around them. Word `n` is `parts[2 * n + 1]`, and lies after two edges."""

    def __init__(self, text: str, lexicon: Lexicon) -> None:
        self.text = text
        self.parts = parts = ["", "", "", "", *TOKEN.split(f"{BREAK}{text}{BREAK}"), "", "", "", ""]
        self.words = words = [EDGE, EDGE, *map(lexicon.word, parts[5:-5:2]), EDGE, EDGE]
        self.candidates: list[int] = []
        last = 0
        for at in compress(count(), map(_MAY_BEGIN, words)):
            while at > last and not (gap(parts[2 * at]).glues_next or gap(parts[2 * at + 2]).glues_previous):
                self.candidates.append(last := at)
                if parts[2 * at + 2] in (" ", "-") and words[at + 1].may_follow:
                    at += 1

    def features(self, chosen: list[int]) -> Array:
        """A row for each of these words."""
        words, parts = self.words, self.parts
        rows = [
            words[at].features + gap(parts[2 * at]).as_before + gap(parts[2 * at + 2]).as_after
            for at in chosen
        ]
        features: Array = np.frombuffer(b"".join(rows), np.uint16).reshape(-1, len(_OFFSETS)) + _OFFSETS
        return features

    def edges(self) -> list[int]:
        """Word `n` runs from item `2 * n` to the next."""
        return list(accumulate(map(len, self.parts), initial=-1))[1:]


class EnglishModel:
    def __init__(self, weights: Weights) -> None:
        self.lexicon = Lexicon(weights)
        self.stretches = Stretches(self.lexicon)
        self.threshold = float(weights["threshold"])
        self._network = Network(weights)
        self._brands = frozenset(weights["brands"].tobytes().decode().split("\n"))

    def find(self, text: str) -> Iterator[Span]:
        if not (stretches := self.stretches.of(text)):
            return
        passage = Passage(BREAK.join([text[start:end] for start, end in stretches]), self.lexicon)
        if not passage.candidates:
            return
        joined = list(accumulate([end - start + 1 for start, end in stretches], initial=0))
        scores = dict(zip(passage.candidates, self._scores(passage).tolist(), strict=True))
        hits = [at for at, score in scores.items() if score >= self.threshold]
        edges, done = passage.edges() if hits else [], 0
        for hit in hits:
            if hit <= done:
                continue
            first, done = self._grown(passage, scores, hit, -1), self._grown(passage, scores, hit, 1)
            if self._is_brand(passage, first, done) or not (name := self._trimmed(passage, first, done)):
                continue
            within = bisect_right(joined, edges[2 * name[0]]) - 1
            shift = stretches[within][0] - joined[within]
            start, end = shift + edges[2 * name[0]], shift + edges[2 * name[-1] + 1]
            if not (self._is_ordinary(text, start, end) or _is_code(text, start, end)):
                named = [scores[at] for at in name if at in scores]
                is_sure = len(named) > 1 and min(named) >= self.threshold + SURE_MARGIN
                yield Span(start, end, "PERSON" if is_sure else MAYBE_PERSON)

    def _scores(self, passage: Passage) -> Array:
        needed = sorted({at + step for at in passage.candidates for step in range(-REACH, REACH + 1)})
        middles = [bisect_left(needed, at) for at in passage.candidates]
        vectors = self._network.embeddings.take(passage.features(needed).T, axis=0).sum(axis=0)
        return self._network.scores(vectors, np.add.outer(middles, WINDOW))

    def _grown(self, passage: Passage, scores: dict[int, float], end: int, step: int) -> int:
        """The last word of the name in one direction, over initials, particles and hyphens."""
        at, parts = end, passage.parts
        while abs((at := at + step) - end) <= 3:
            word, between, is_title = (
                parts[2 * at + 1],
                parts[2 * at + 1 - step],
                passage.words[at].shape == Shape.TITLE,
            )
            if between not in (" ", "-") and not (between == ". " and len(parts[2 * at - step]) == 1):
                break
            is_named = scores.get(at, -np.inf) >= self.threshold - NEIGHBOUR_MARGIN * is_title
            is_double = between == "-" and is_title and passage.words[end].shape == Shape.TITLE
            is_letter, has_stop = (
                len(word) == 1 and word.isascii() and word.isalpha(),
                parts[2 * at + 2] == ". ",
            )
            if is_named or is_double or (is_letter and has_stop and step < 0 and parts[2 * at] not in "'’."):
                end = at
            elif not (is_letter and (has_stop or word not in "Iai")) and word.lower() not in _PARTICLES:
                break
        return end

    def _trimmed(self, passage: Passage, first: int, last: int) -> range:
        """Without a greeting at either end, or a stray word in lower case beside a capitalised full name."""
        has_capitals = sum(word.shape == Shape.TITLE for word in passage.words[first : last + 1]) > 1

        def belongs(at: int) -> bool:
            word = folded(passage.parts[2 * at + 1])
            if word in NEVER_NAMES:
                return False
            if has_capitals and passage.words[at].shape == Shape.LOWER and word not in _PARTICLES:
                is_joined = "-" in (passage.parts[2 * at], passage.parts[2 * at + 2])
                return is_joined or self.lexicon.is_listed(word, Listed.GIVEN | Listed.SURNAME)
            return True

        kept = list(filter(belongs, range(first, last + 1)))
        return range(kept[0], kept[-1] + 1) if kept else range(0)

    def _is_ordinary(self, text: str, start: int, end: int) -> bool:
        """Whether this is a language, a nationality, a tool or a German noun."""
        name = folded(text[start:end])
        if LANGUAGES.issuperset(name.replace("-", " ").split()):
            return not follows_a_personal_cue(text, start)
        if name.isalpha() and follows_a_german_article(text, start):
            return not self.lexicon.is_listed(name, Listed.GIVEN)
        return is_language_or_tool(name, text, start, end)

    def _is_brand(self, passage: Passage, first: int, last: int) -> bool:
        """Whether the name, alone or with a word beside it, is that of a company, a product or a place."""
        words = [folded(word) for word in passage.parts[2 * first - 1 : 2 * last + 4 : 2]]
        phrases = (words[1:-1], words, *pairwise(words))
        return any(" ".join(each) in self._brands for each in phrases)


def _is_code(text: str, start: int, end: int) -> bool:
    """Whether this is an identifier in a program, outside its strings and comments, or part of a slug."""
    if text[start].islower() and "-" in (text[start - 1 : start], text[end : end + 1]):
        slug = text[max(0, start - 2) : start - 1] if text[end : end + 1] != "-" else text[end + 1 : end + 2]
        if slug.isalnum():
            return True
    if _ASSIGNED.match(text, end) or text.startswith("://", end):
        return True
    line = text[max(0, start - 120) : start].rpartition("\n")[2].rpartition(BREAK)[2]
    return " " not in text[start:end] and bool(_CODE_BEFORE.search(line)) and not _TEXT_IN_CODE.search(line)
