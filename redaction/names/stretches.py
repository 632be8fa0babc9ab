"""The stretches of a text that the English model has to read. Most words are far from any possible name."""

import re
from itertools import compress

from sluiceway.redaction.names.words import OTHER_LETTERS, TOKEN, Lexicon, is_glued

CONTEXT = 7
"""Words on each side. The model reads two, a name grows by three or four, and a brand may add one."""
CACHED_WORDS = 50_000
LONGEST_CACHED = 40

_OTHER = "\x7f"
"""Stands for a letter outside ASCII. A word that has one is always read."""
_OTHER_LETTER = re.compile(f"[{OTHER_LETTERS}]")
_SPACED = bytes(code if re.match(rf"(?a)[\w'{_OTHER}]", chr(code)) else ord(" ") for code in range(256))
_CONTEXT = re.compile(rb"(?:[ ']*+[^ ]++){%d}" % CONTEXT)
_NEXT = re.compile(rb" ([^ ]++)")


class Stretches(dict[bytes, bool]):
    """It remembers whether each word may begin a name."""

    def __init__(self, lexicon: Lexicon) -> None:
        self._lexicon = lexicon

    def __missing__(self, written: bytes) -> bool:
        word = written.decode()
        if word.isalpha():
            may_begin = self._lexicon.may_begin(word)
        else:
            may_begin = _OTHER in word or ("'" in word and self._is_either(word, "may_begin"))
        if len(self) >= CACHED_WORDS:
            self.clear()
        if len(word) <= LONGEST_CACHED:
            self[written] = may_begin
        return may_begin

    def of(self, text: str) -> list[list[int]]:
        """The start and end of each, in order."""
        if not text.isascii():
            text = _OTHER_LETTER.sub(_OTHER, text).replace("’", "'")
        spaced = b" %b " % text.encode("ascii", "replace").translate(_SPACED)
        words, backwards, found, at = spaced.split(), b"", list[list[int]](), 0
        for word in compress(words, map(self.__getitem__, words)):
            start = spaced.index(b" %b " % word, at)
            end = at = start + 1 + len(word)
            if word.isalpha() and is_glued(text, start, end - 1):
                continue
            while (following := _NEXT.match(spaced, end)) and self._may_follow(following[1]):
                end = following.end()
            # With one character more on each side, which may show that the outermost word is code.
            end = min(after.end(), len(text)) if (after := _CONTEXT.match(spaced, end)) else len(text)
            if not found or start > found[-1][1]:
                before = _CONTEXT.match(backwards := backwards or spaced[::-1], len(spaced) - start)
                start = max(0, len(spaced) - before.end() - 2) if before else 0
            if found and start <= found[-1][1]:
                found[-1][1] = max(found[-1][1], end)
            else:
                found.append([start, end])
        return found

    def _may_follow(self, written: bytes) -> bool:
        """One that may begin a name gets its own turn."""
        return not self[written] and self._is_either(written.decode(), "may_follow")

    def _is_either(self, word: str, trait: str) -> bool:
        """Whether an apostrophe joins or parts two words depends on what follows, so both are tried."""
        ways = (*TOKEN.findall(word), *filter(None, word.split("'"))) if "'" in word else (word,)
        return any(getattr(self._lexicon.word(each), trait) for each in ways)
