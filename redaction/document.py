"""One JSON value, scanned once, from which masked copies are made."""

import functools
import re
from bisect import bisect_right
from collections.abc import Callable, Iterator
from itertools import accumulate, groupby, pairwise
from typing import NamedTuple

from sluiceway.redaction.blobs import SHORTEST_BLOB, is_blob
from sluiceway.redaction.detector import Detector
from sluiceway.redaction.known import Known
from sluiceway.redaction.leaves import Leaves, replaced
from sluiceway.redaction.spans import BREAK, MAYBE_PERSON, Span, merged
from sluiceway.redaction.telling_keys import key_type, names_a_thing, told_type
from sluiceway.redaction.view import View
from sluiceway.store.records.base import Json

Spell = Callable[[str, str], str]
"""Takes a type and a value, and returns the placeholder."""
Find = Callable[[str], list[Span]]
NEIGHBOURS = 12

_NUL = re.compile(r"\0|\\{1,8}u0000")


class Findings(NamedTuple):
    sure: list[Span]
    detected: list[Span]
    """With the names that a model is not sure of."""

    def sure_types(self, spans: list[Span]) -> set[str]:
        """The types of what is masked, guesses aside."""
        return {span.type for span in (*self.sure, *set(spans) - set(self.detected))}


class Document:
    """All of a value's texts are joined and scanned together. Spans are positions in the joined source."""

    __slots__ = ("_cuts", "_detector", "_starts", "_texts", "_views", "detected", "sure", "value")

    def __init__(
        self,
        value: Json,
        detector: Detector,
        *,
        wait: bool = True,
        find_apart: Find | None = None,
        findings: Findings | None = None,
    ) -> None:
        """`find_apart` gets each long string and each item of a list alone, so it may have seen them before.

        With the `findings` of an equal document, nothing is scanned.
        """
        leaves = Leaves(value)
        texts = ["" if len(text) >= SHORTEST_BLOB and is_blob(text) else text for text in leaves.texts]
        self.value = value
        self._detector = detector
        self._texts = texts
        self._starts = list(accumulate([len(text) + 1 for text in texts], initial=0))
        self._cuts = sorted({0, *(leaves.edges if find_apart else ()), len(texts)})
        self._views: list[tuple[int, View]] | None = None
        self.sure, self.detected = findings or self._scan(
            leaves, find_apart or functools.partial(detector.find, wait=wait)
        )

    def teach(self, known: Known) -> None:
        for value, kind in self.lessons():
            known.learn(value, kind)

    def lessons(self) -> Iterator[tuple[str, str]]:
        """The values that a run should mask wherever they recur, with their types."""
        return ((self._text(start, end).replace(BREAK, ""), kind) for start, end, kind in self.sure)

    def guesses(self) -> list[str]:
        """Names that a model is not sure of. A provider sees them masked only where they stand."""
        if self.sure is self.detected:
            return []
        return [self._text(start, end) for start, end, _ in sorted(set(self.detected) - set(self.sure))]

    def spans(self, known: Known) -> list[Span]:
        """What was detected, and where the run's known values recur."""
        recurring = self.recurring(known) if known.count else None
        return merged([*self.detected, *recurring]) if recurring else self.detected

    def recurring(self, known: Known) -> list[Span]:
        return self._found_by(lambda text: self._detector.maskable(text, known.find(text)))

    def masked(self, spans: list[Span], spell: Spell) -> Json:
        if not spans:
            return self.value
        self._views = None  # each may be a copy of a long text
        starts, changed = self._starts, {}
        for at, within in groupby(spans, lambda span: bisect_right(starts, span.start) - 1):
            text, offset, parts, done = self._texts[at], starts[at], list[str](), 0
            for start, end, kind in within:
                parts += text[done : start - offset], spell(kind, text[start - offset : end - offset])
                done = end - offset
            changed[at] = "".join([*parts, text[done:]])
        return replaced(self.value, changed)

    def _text(self, start: int, end: int) -> str:
        """No span crosses from one text to the next."""
        at = bisect_right(self._starts, start) - 1
        return self._texts[at][start - self._starts[at] : end - self._starts[at]]

    def _scan(self, leaves: Leaves, find: Find) -> Findings:
        starts, detector = self._starts, self._detector
        spans = self._found_by(find, detector.check_count)
        if told := _told(leaves):
            wholes = [Span(starts[at], starts[at + 1] - 1, kind) for at, kind in _settled(told)]
            spans += detector.maskable(
                BREAK.join(self._texts), [each for each in wholes if each.type in detector.entities]
            )
        if not spans:
            return Findings(spans, spans)
        sure, guesses = merged(span for span in spans if span.type != MAYBE_PERSON), []
        for start, end, kind in spans:
            at = bisect_right(starts, start) - 1
            if kind == MAYBE_PERSON and not names_a_thing(*leaves.keys[at], leaves.texts[at]):
                guesses.append(Span(start, end, "PERSON"))
        return Findings(sure, merged([*sure, *guesses]) if guesses else sure)

    def _found_by(self, find: Find, check_count: Callable[[int], None] | None = None) -> list[Span]:
        """Spans of the views as spans of the source, cut where a tenant's pattern ran from text to text."""
        starts, result = self._starts, []
        if self._views is None:
            self._views = [
                (starts[first], View(BREAK.join(self._texts[first:end])))
                for first, end in pairwise(self._cuts)
            ]
            if sum([view.text.count(BREAK) + 1 for _, view in self._views]) > len(self._texts):
                self._views += self._without_nuls()
        for offset, view in self._views:
            for span in find(view.text):
                start, end = view.source_range(span.start, span.end)
                start, end = offset + start, offset + end
                while start < end:
                    following = starts[bisect_right(starts, start)]
                    if start < following - 1:
                        result.append(Span(start, min(end, following - 1), span.type))
                    start = following
            if check_count:
                check_count(len(result))
        return result

    def _without_nuls(self) -> Iterator[tuple[int, View]]:
        """A text's own NUL may part two values, or be noise in one, as in UTF-16. It is read both ways."""
        for start, text in zip(self._starts, self._texts, strict=False):
            if _NUL.search(text):  # a view drops a zero-width space
                yield start, View(_NUL.sub(lambda nul: "\u200b" * len(nul[0]), text))


def _told(leaves: Leaves) -> list[tuple[int, str]]:
    """The texts whose keys say what they are."""
    telling = {keys for keys in set(leaves.keys) if keys[0] and key_type(keys[0][-64:], keys[1][-64:])}
    return [
        (at, kind)
        for at, keys in enumerate(leaves.keys if telling else ())
        if keys in telling and (kind := told_type(*keys, leaves.texts[at]))
    ]


def _settled(told: list[tuple[int, str]]) -> Iterator[tuple[int, str]]:
    """A doubtful name is a person's where a telling key stands within a few texts of it."""
    sure = {index for index, kind in told if kind != MAYBE_PERSON}
    for index, kind in told:
        if kind != MAYBE_PERSON:
            yield index, kind
        elif not sure.isdisjoint(range(index - NEIGHBOURS, index + NEIGHBOURS + 1)):
            yield index, "PERSON"
