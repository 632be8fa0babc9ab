"""The journal: each finished step and call of a run, under a key that says where in the graph it was.

A run resumes by starting again from the top. Whatever the journal has is taken from it, not done again.
"""

import bisect
from collections.abc import Callable, Iterable, Iterator
from decimal import Decimal
from typing import Literal

import msgspec

from sluiceway.graph.codec import decode, encode, unpatched
from sluiceway.graph.errors import Failure
from sluiceway.graph.storage.runs import RouteChoice
from sluiceway.metering.charges import added_charges
from sluiceway.store.records.base import Json, Record

NULL = msgspec.Raw(b"null")
UNANSWERED = ("upstream_timeout", "upstream_broken")

Kind = Literal["step", "branch", "decision", "winner", "call", "intent", "task", "answer", "memory"]


class JournalEntry(msgspec.Struct, omit_defaults=True):
    key: str
    kind: Kind
    value: msgspec.Raw = NULL
    failure: Failure | None = None
    name: str = ""
    """Of a tool or a side effect."""
    arguments: Json = None
    """For an answer: the details that the person was shown."""
    request: str = ""
    """A fingerprint of what a model was asked, by which a replay notices a changed prompt."""
    usage: tuple[int, int, Decimal | None] | None = None
    charges: dict[str, Decimal] = {}
    order: tuple[int, ...] = ()
    """Where a decision stands in the route, however the branches were timed."""
    hop: RouteChoice | None = None
    code: str = ""
    """For an intent: the digest of the graph's code at the time. Release 0.1 stored none."""
    body: str = ""
    """For an intent: the digest of the side effect's function, which stays the same if it is renamed."""
    fingerprints: tuple[str, ...] = ()
    """For a tool's intent: those of its name and arguments, by which a repeat is recognised."""

    @property
    def place(self) -> str:
        """The key of the call. An intent's own key adds the number of the attempt."""
        return self.key.rpartition("!")[0] if self.kind == "intent" else self.key

    def result(self) -> msgspec.Raw:
        if self.failure:
            raise self.failure.error()
        return self.value


class Journal:
    """Held in memory only, and indexed so that no step has to read the whole of it.

    `StoredJournal` makes it last. The journals of replays and dry runs refuse new work instead.
    """

    def __init__(self, entries: Iterable[JournalEntry] = ()) -> None:
        self.entries: dict[str, JournalEntry] = {}
        self.totals = 0, 0, Decimal(0)
        self.charges: dict[str, Decimal] = {}
        self.memory: dict[str, Json] = {}
        """What later turns of the thread are to remember."""
        self.photos: list[str] = []
        """Those that came with answers."""
        self._decisions: list[JournalEntry] = []
        self._sorted_calls: list[JournalEntry] = []
        self._since_unknown_outcome: dict[str, list[JournalEntry]] = {}
        self._intents: dict[str, dict[str, list[JournalEntry]]] = {}
        """By the code that began them, and then by both name and body."""
        self._by_fingerprint: dict[str, list[JournalEntry]] = {}
        self._answers: dict[str, list[JournalEntry]] = {}
        for entry in entries:
            self._add(entry)

    def find(self, key: str, request: Callable[[], str] = str) -> JournalEntry | None:
        """`request` gives the fingerprint of what would be asked now. Only a replay compares it."""
        return self.entries.get(key)

    def checkpoint(self, key: str) -> JournalEntry | None:
        """The record of a step that need not run again."""
        return self.entries.get(key)

    def is_new(self, key: str) -> bool:
        """Whether the work at this place is about to be done for real."""
        return key not in self.entries

    def allow_new(self, key: str) -> None:
        """Called before a call or a pause that has no record. It raises if there may be none."""

    def note(self, entry: JournalEntry | None, *records: Record) -> None:
        """Add what can wait for the next commit, since nothing outside depends on it before then."""
        if entry:
            self._add(entry)

    async def commit(self, entry: JournalEntry | None, *records: Record) -> None:
        self.note(entry, *records)

    async def sync(self) -> None:
        """Wait until what is committed would survive a power cut."""

    def remember(self, name: str, value: Json) -> None:
        if name not in self.memory or self.memory[name] != value:
            self.note(JournalEntry(f"={name}", "memory", msgspec.Raw(encode(value))))

    def note_progress(self) -> None:
        """The next commit takes the run further than it has been, so earlier crashes no longer count."""

    def snapshot(self, step_id: str, value: Json) -> None:
        """Store a masked copy of a value."""

    async def declare(self, personal: list[str]) -> None:
        """Mask these texts in all that the run stores from now on."""

    def calls_in(self, prefix: str) -> list[JournalEntry]:
        """The finished calls, and the intents of side effects, whose keys begin with `prefix`."""
        first = bisect.bisect_left(self._sorted_calls, prefix, key=_key)
        return self._sorted_calls[first : bisect.bisect(self._sorted_calls, f"{prefix}\U0010ffff", key=_key)]

    def has_begun_effect(self, prefix: str) -> bool:
        return any(each.kind == "intent" for each in self.calls_in(prefix))

    def has_begun(self, place: str) -> bool:
        return place in self.entries or bool(self.calls_in(f"{place}!"))

    def answers_at(self, place: str) -> list[JournalEntry]:
        """In the order in which they were asked for."""
        return self._answers.get(place, [])

    def intents_like(self, name: str, arguments: Json, fingerprints: Iterable[str]) -> Iterator[JournalEntry]:
        """The latest first. Those of release 0.1 have no fingerprints, and are matched by their arguments."""
        for each in fingerprints:
            yield from reversed(self._by_fingerprint.get(each, ()))
        for intent in self._intents.get("", {}).get(name, ()):
            if (call := self.entries.get(intent.place)) and call.arguments == arguments:
                yield intent

    def spans_a_deploy(self, code: str) -> bool:
        return any(other != code for other in self._intents)

    def intents_of_other_code(self, code: str, name: str, body: str) -> Iterator[JournalEntry]:
        """The side effects of this name, or with this body, that were begun before a deploy."""
        for other, intents in self._intents.items():
            if other != code:
                yield from intents.get(name, ())
                yield from intents.get(body, ()) if body else ()

    def is_in_doubt(self, name: str, arguments: Json) -> bool:
        """Whether an earlier call like this one timed out, so that nobody knows if it took effect.

        A remote agent's task may have been reworded, so for those the arguments are not compared.
        """
        for call in reversed(self._since_unknown_outcome.get(name, ())):
            if was_unanswered(call):
                return True
            if call.arguments == arguments:
                return _timed_out(call)
        return False

    def route(self, outside: str | None = None) -> list[RouteChoice]:
        decisions = sorted(self._decisions, key=lambda each: each.order)
        return [each.hop for each in decisions if each.hop and not (outside and each.key.startswith(outside))]

    def actions(self, inside: str = "", outside: str | None = None) -> Iterator[dict[str, Json]]:
        """The tool calls and side effects that have finished, in order, by the prefixes of their keys."""
        for key, each in self.entries.items():
            is_wanted = each.kind == "call" and each.name and key.startswith(inside)
            if is_wanted and not (outside and key.startswith(outside)):
                result, failed = decode(unpatched(each.value)), bool(each.failure)
                yield {"name": each.name, "arguments": each.arguments, "result": result, "failed": failed}

    def _add(self, entry: JournalEntry) -> None:
        self.entries[entry.key] = entry
        if entry.kind == "memory":
            self.memory[entry.key[1:]] = decode(entry.value)
        if entry.kind == "answer":
            self.photos += decode(entry.value).get("photos", ())
            self._answers.setdefault(place_of_pause(entry.key), []).append(entry)
        for each in entry.fingerprints:
            self._by_fingerprint.setdefault(each, []).append(entry)
        if entry.hop:
            self._decisions.append(entry)
        if entry.usage:
            (tokens_in, tokens_out, cost), used = self.totals, entry.usage
            self.totals = tokens_in + used[0], tokens_out + used[1], cost + (used[2] or 0)
            if entry.charges or self.charges:
                self.charges = added_charges([(self.charges, cost), (entry.charges, used[2])])
        if entry.kind in ("call", "intent"):
            bisect.insort(self._sorted_calls, entry, key=_key)
        if entry.kind == "intent":
            for label in entry.name, entry.body:
                self._intents.setdefault(entry.code, {}).setdefault(label, []).append(entry)
        elif entry.name and (entry.name in self._since_unknown_outcome or has_unknown_outcome(entry)):
            self._since_unknown_outcome.setdefault(entry.name, []).append(entry)


def place_of_pause(key: str) -> str:
    return key.rpartition("?@")[0]


def _key(entry: JournalEntry) -> str:
    return entry.key


def was_unanswered(call: JournalEntry) -> bool:
    return bool(call.failure and call.failure.attributes.get("code") in UNANSWERED)


def has_unknown_outcome(call: JournalEntry) -> bool:
    return was_unanswered(call) or _timed_out(call)


def _timed_out(call: JournalEntry) -> bool:
    return bool(call.failure and any("Timeout" in kind for kind in call.failure.kinds))
