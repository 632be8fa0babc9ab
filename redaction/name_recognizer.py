"""A Presidio recogniser for people's names, on one spaCy model.

Small models often take a person for a company, or for nothing. So a proper noun also counts,
unless the model or the words around it show it to be a place, a date or a thing.
"""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import spacy
from presidio_analyzer import EntityRecognizer, RecognizerResult
from spacy.tokens import Doc, Token

from sluiceway.redaction.rules.cued_names import NOT_NAMES
from sluiceway.redaction.rules.rule import HAN

SCORE = 0.85
_PEOPLE = frozenset({"PERSON", "PER"})
_PLACES = frozenset({"GPE", "LOC", "FAC"})
_THINGS = frozenset({"DATE", "TIME", "LANGUAGE", "NORP", "MONEY", "QUANTITY", "LAW", "EVENT"})
_PROPER_NOUNS = frozenset({"NNP", "NNPS", "NR"})
_BEFORE_A_THING = frozenset({"the", "a", "an", "my", "your", "our", "their", "its", "in", "on", "#"})
_BEFORE_A_PLACE = frozenset({"at", "to", "from", "of", "near", "for", ",", "visit", "visiting"})
_NEVER = re.compile(
    rf"(?i){NOT_NAMES}|hi|hello|hey|dear|mrs?|ms|dr|order|invoice|(?:mon|tues|wednes|thurs|fri|satur|sun)day"
    "|january|february|march|july|september|october|november|december"
)
_COMPANY = re.compile(
    r"(?i)\b(?:inc|ltd|llc|corp|company|group|bank|university|airlines?|hotel|street|road)\b"
)
_NAME_WORD = re.compile(r"[~-]?[^\W\d_]+(?:['’.-][^\W\d_]+)*\.?")
_TRANSLITERATED = re.compile(rf"[{HAN}]{{1,4}}(?:[·•][{HAN}]{{1,4}})+")


class NameRecognizer(EntityRecognizer):
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        super().__init__(["PERSON"], name=folder.name)

    def load(self) -> None:
        self._nlp = spacy.load(self._folder, exclude=["parser", "lemmatizer", "senter", "attribute_ruler"])

    def analyze(self, text: str, entities: list[str], nlp_artifacts: Any = None) -> list[RecognizerResult]:
        with self._nlp.memory_zone():  # or the vocabulary would keep every word that it has ever seen
            doc = self._nlp(text)
            found = list(_chinese_names(doc) if self._nlp.lang == "zh" else _spaced_names(doc))
        return [RecognizerResult("PERSON", start, end, SCORE) for start, end in _joined(text, found)]


def _spaced_names(doc: Doc) -> Iterator[tuple[int, int]]:
    companies = {token.i for entity in doc.ents if _COMPANY.search(entity.text) for token in entity}
    in_a_thing = False
    for token in doc:
        text, before = token.text, doc[token.i - 1].lower_ if token.i else ""
        in_a_thing = (
            before in _BEFORE_A_THING
            or (token.ent_type_ in _PLACES and (before in _BEFORE_A_PLACE or len(doc) < 3))
            or (in_a_thing and text[0].isupper() and doc[token.i - 1].text[0].isupper())
        )
        if not _NAME_WORD.fullmatch(text) or _NEVER.fullmatch(text.rstrip(".")):
            continue
        # A word that stands alone is more likely a key or a status than a name.
        guessed = len(doc) > 1 and not in_a_thing and token.i not in companies and _is_proper(token)
        if token.ent_type_ in _PEOPLE or guessed:
            yield token.idx, token.idx + len(text)


def _is_proper(token: Token) -> bool:
    if token.ent_type_ in _THINGS:
        return False
    if not token.text.strip("~-").istitle():  # without a capital, it takes two proper nouns in a row
        around = token.doc[max(0, token.i - 1) : token.i + 2]
        return token.tag_ in _PROPER_NOUNS and sum(each.tag_ in _PROPER_NOUNS for each in around) > 1
    return token.tag_ in _PROPER_NOUNS or token.ent_type_ in ("ORG", "GPE")


def _chinese_names(doc: Doc) -> Iterator[tuple[int, int]]:
    for token in doc:
        proper = token.tag_ in _PROPER_NOUNS and token.ent_type_ not in _PLACES | _THINGS
        if token.ent_type_ in _PEOPLE or proper:
            yield token.idx, token.idx + len(token)
    yield from (match.span() for match in _TRANSLITERATED.finditer(doc.text))


def _joined(text: str, words: list[tuple[int, int]]) -> list[tuple[int, int]]:
    """Neighbouring words as one name. One letter alone is no name."""
    names: list[tuple[int, int]] = []
    for start, end in sorted(words):
        if names and text[names[-1][1] : start] in ("", " ", "-", " A ", " A. ", " I. "):
            names[-1] = names[-1][0], max(end, names[-1][1])
        else:
            names.append((start, end))
    return [(start, end) for start, end in names if end - start > 1]
