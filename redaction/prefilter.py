"""Linear passes that say which rules are worth running on a text, and where."""

import functools
import re
from collections.abc import Sequence
from typing import Any

import re2

from sluiceway.redaction.rules.rule import Rule

DFA_BYTES = 16 << 20


class Prefilter:
    def __init__(self, rules: Sequence[Rule]) -> None:
        atoms = list(dict.fromkeys(atom for rule in rules for atom in rule.clues or (rule.trigger,)))
        self._needs = [
            (rule, {atoms.index(atom) for atom in rule.clues or (rule.trigger,)}) for rule in rules
        ]
        # An automaton has a state for each way in which a text can be partway through all its patterns at
        # once, and builds each as it first meets it. Words and shapes together make three times as many.
        self._sets = [
            _Set({at: atom for at, atom in enumerate(atoms) if _spells_a_word(atom) == spells})
            for spells in (True, False)
        ]
        self._candidates = functools.lru_cache(maxsize=4096)(self._rules_for)

    def fired(self, encoded: bytes) -> list[Rule]:
        """The rules whose triggers match, in order."""
        candidates = self._candidates(*[frozenset(each.match(encoded) or ()) for each in self._sets])
        if not candidates:
            return candidates
        return [rule for rule in candidates if not rule.clues or _compiled(rule.trigger).search(encoded)]

    def _rules_for(self, *matches: frozenset[int]) -> list[Rule]:
        # Out of memory, RE2 reports no match, even of `^`. Then every rule is tried.
        pairs = zip(self._sets, matches, strict=True)
        matched = {each.atoms[at] for each, found in pairs for at in found}
        return [rule for rule, needs in self._needs if needs <= matched or not all(matches)]


class _Set:
    def __init__(self, atoms: dict[int, str]) -> None:
        self.atoms = [*atoms, -1]
        patterns = re2.Set.SearchSet(_options())
        for atom in (*atoms.values(), "^"):
            patterns.Add(atom)
        patterns.Compile()
        self.match = patterns.Match


def _spells_a_word(atom: str) -> bool:
    return bool(re.search("[A-Za-z]{3}", re.sub(r"\[.*?\]", "", atom)))


class Cursor:
    """Steps through one trigger's matches. RE2 counts bytes and Python characters, so it keeps both."""

    def __init__(self, trigger: str, text: str, encoded: bytes) -> None:
        self._search = _compiled(trigger).search
        self._text = text
        self._encoded = encoded
        self._character = self._byte = 0

    def next(self, start: int) -> int | None:
        """Where the first match at or after `start` begins. `start` never goes back."""
        if start >= len(self._text):
            return None
        self._byte += len(self._text[self._character : start].encode())
        match = self._search(self._encoded, self._byte)
        if match is None:
            return None
        first = match.span()[0]
        self._character = start + len(self._encoded[self._byte : first].decode())
        self._byte = first
        return self._character


@functools.cache
def _compiled(trigger: str) -> Any:
    return re2.compile(trigger.encode(), _options())


def _options() -> Any:
    options = re2.Options()
    options.max_mem = DFA_BYTES
    options.log_errors = False
    options.never_capture = True
    return options
