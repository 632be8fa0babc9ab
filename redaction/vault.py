"""What each run and thread has shown to be PII: in memory, and sealed in the database.

The database lets a run carry on after a restart or on another replica. A row with an owner may be
restored for that key and end user. A row with none only keeps its value masked.
The rows of a place are numbered as they commit, so a call reads only those that its process has not seen.
"""

import functools
import threading
import time
from collections import ChainMap
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import msgspec

from sluiceway.redaction.cache import Cache
from sluiceway.redaction.known import Known
from sluiceway.redaction.placeholders import kind_of, upstream_placeholder
from sluiceway.redaction.restorer import Restorer
from sluiceway.redaction.scope import Scope
from sluiceway.store.database import Database, Row, Tx, marks
from sluiceway.store.errors import newer
from sluiceway.store.sealing import KeysByUser, NewerSeal, TenantKeys

FORMAT = 1
NOBODY = ""
UNFOLLOWED = "?"
"""Marks a value that is restored but teaches the run nothing, such as a name model's guess."""
MEMORY_BYTES = 48 << 20
LONE_CALL_BYTES = 8 << 20
PLACES_AT_ONCE = 500
ROWS_AT_ONCE = 200
FIRST_ROWS, MOST_ROWS, WRITE_SECONDS = 8, 48, 0.002
"""For a transaction on SQLite."""
ROW_BYTES = 100
"""The length of text that costs about as much to handle as one row."""

_encode = msgspec.json.Encoder().encode
_ADD = (
    "INSERT INTO vault (tenant, place, owner, digest, user_id, at, sealed, seq)"
    " VALUES (?, ?, ?, ?, ?, ?, ?, {}) ON CONFLICT DO NOTHING"
)
_NEXT = "(SELECT coalesce(max(seq), 0) + 1 FROM vault WHERE tenant = ? AND place = ? AND seq IS NOT NULL)"


@dataclass(slots=True)
class Place:
    """What the rows of one run or one thread hold, as far as they have been read."""

    name: str
    known: Known = field(default_factory=Known)
    seq: int = -1
    oldest: dict[str, tuple[float, str, str]] = field(default_factory=dict)
    """Each end user's oldest row. While it is there, neither retention nor erasure has taken any."""
    saved: set[tuple[str, str]] = field(default_factory=set)
    """The owner of each row, and its placeholder with any mark."""
    kept: set[str] = field(default_factory=set)
    """The values that are followed."""
    supplied: dict[str, dict[str, str]] = field(default_factory=dict)
    """By owner, the values by placeholder."""
    kinds: set[str] = field(default_factory=set)

    def take(self, rows: Sequence[Row]) -> None:
        for seq, owner, digest, sealed, user_id, at, keys in rows:
            if seq <= self.seq:  # a parallel call has read it too
                continue
            placeholder, value, *marked = _opened(keys.unseal(sealed, "vault", self.name, owner, digest))
            if marked:
                self.known.guess([value])
            else:
                self.known.learn(value, kind_of(placeholder))
                self.kept.add(value)
            if owner != NOBODY:
                self.kinds.add(kind_of(placeholder))
                self.supplied.setdefault(owner, {})[placeholder] = value
            self.saved.add((owner, placeholder + "".join(marked)))
            row = at, owner, digest
            self.oldest[user_id] = min(self.oldest.get(user_id, row), row)
        self.seq = max([self.seq, *[row[0] for row in rows]])

    def weight(self) -> int:
        """An empty one counts for more than it takes, so that small runs never fill the memory."""
        return 8000 + self.known.weight + 400 * len(self.saved)


class News(NamedTuple):
    """Rows that a place has not taken yet."""

    place: Place
    rows: list[Row]


@dataclass(slots=True)
class RunMemory:
    own: Place
    threads: dict[str, Place] = field(default_factory=dict)
    unsaved: dict[str, str] = field(default_factory=dict)
    """Known values that the database may lack, each with the end user in whose call it first showed.
    Its row is theirs, whoever's call writes it."""
    noted: int = 0
    """How many known values have been through `unsaved`."""
    has_written: bool = False
    lock: threading.Lock = field(default_factory=threading.Lock)

    @property
    def known(self) -> Known:
        return self.own.known

    def places(self, scope: Scope) -> list[Place]:
        return [self.own] if scope.thread is None else [self.own, self.threads[scope.thread]]

    def join(self, name: str, thread: Place) -> None:
        if self.threads.get(name) is not thread:
            self.threads = self.threads | {name: thread}
            self.known.build_on([each.known for each in self.threads.values()])


class Memories:
    """Lone calls have a small cache of their own, so that a flood of them pushes no real run out."""

    def __init__(self) -> None:
        self._runs = Cache[RunMemory](MEMORY_BYTES)
        self._lone = Cache[RunMemory](LONE_CALL_BYTES)
        self._threads = Cache[Place](MEMORY_BYTES // 2)

    def of(self, scope: Scope) -> RunMemory:
        keys, key = scope.keys, (scope.keys.tenant, scope.run_id)
        memory = self._runs.get(key)
        is_cached = memory is not None
        memory = memory or self._lone.get(key) or RunMemory(Place(keys.digest("vault run", scope.run_id)))
        if scope.thread is not None:
            thread = memory.threads.get(scope.thread) or self._threads.get((keys.tenant, scope.thread))
            memory.join(scope.thread, thread or Place(keys.digest("vault thread", scope.thread)))
        if scope.lasting and not is_cached:
            self.keep(scope, memory)  # at once, so that the run's parallel branches share it
        return memory

    def keep(self, scope: Scope, memory: RunMemory) -> None:
        """The largest counts as half of a cache, so that it neither empties it nor is dropped at once."""
        tenant, weight = scope.keys.tenant, memory.own.weight()
        if scope.lasting or memory.own.saved or weight > LONE_CALL_BYTES // 2:
            self._runs.put((tenant, scope.run_id), memory, min(weight, MEMORY_BYTES // 2))
        elif memory.known.weight or memory.has_written:
            self._lone.put((tenant, scope.run_id), memory, weight)
        if scope.thread is not None:
            thread = memory.threads[scope.thread]
            self._threads.put((tenant, scope.thread), thread, min(thread.weight(), MEMORY_BYTES // 4))

    def read(self, tx: Tx, scope: Scope, memory: RunMemory, most: int = ROWS_AT_ONCE) -> list[News]:
        """What `recall` needs, or nothing if that takes a `scan`. A place that lost rows starts afresh."""
        users, tenant, result = KeysByUser(tx, scope.keys), scope.keys.tenant, []
        exists = "SELECT 1 FROM vault WHERE tenant = ? AND place = ? AND owner = ? AND digest = ? AND at = ?"
        find = "SELECT seq, owner, digest, sealed, user_id, at FROM vault WHERE tenant = ? AND place = ?"
        for place in memory.places(scope):
            if not all(
                users[user_id] and tx.one(exists, tenant, place.name, owner, digest, at)
                for user_id, (at, owner, digest) in place.oldest.copy().items()
            ):
                place = Place(place.name, place.known if place is memory.own else Known())
            # SQLite plans a statement anew each time if its limit is a parameter.
            rows = tx.all(f"{find} AND seq > ? LIMIT {most + 1:d}", tenant, place.name, place.seq)
            if len(rows) > most:
                return []
            result.append(News(place, [(*row, keys) for row in rows if (keys := users[row[4]])]))
        return result

    async def scan(self, db: Database, scope: Scope, memory: RunMemory) -> list[News]:
        """As `read`, for any number of rows, off the event loop."""
        return await db.scan(lambda tx: self.read(tx, scope, memory, 1 << 40))

    def recall(self, scope: Scope, memory: RunMemory, news: Sequence[News]) -> None:
        """Learn the values of stored rows. It may be called off the event loop."""
        for place, rows in news:
            place.take(rows)
        if news:
            memory.own = news[0].place
            if scope.thread is not None:
                memory.join(scope.thread, news[1].place)

    def clear(self) -> None:
        for cache in (self._threads, self._runs, self._lone):
            cache.clear()


def has_past(scope: Scope) -> bool:
    return scope.lasting or scope.thread is not None


def size_of(news: Sequence[News]) -> int:
    return ROW_BYTES * sum([len(each.rows) for each in news])


def owner_of(scope: Scope) -> str:
    return scope.keys.digest("vault owner", _encode((scope.key, scope.user_id)))


def read_places(tx: Tx, scope: Scope, places: Sequence[str]) -> list[Row]:
    """Each ends with the keys that open it."""
    users, rows = KeysByUser(tx, scope.keys), []
    find = "SELECT place, owner, digest, sealed, user_id FROM vault WHERE tenant = ? AND place IN"
    for start in range(0, len(places), PLACES_AT_ONCE):
        some = places[start : start + PLACES_AT_ONCE]
        rows += tx.all(f"{find} ({marks(some)})", scope.keys.tenant, *some)
    return [(*row, keys) for *row, user_id in rows if (keys := users[user_id])]


def restorer(scope: Scope, news: Sequence[News], supplied: dict[str, str]) -> Restorer | None:
    """For the values of this request, and those that this key and end user supplied before."""
    owner = owner_of(scope)
    earlier = [place for place, _ in news if owner in place.supplied]
    kinds = frozenset(map(kind_of, supplied)).union(*[place.kinds for place in earlier])
    values = ChainMap(supplied, *[place.supplied[owner] for place in earlier])
    return Restorer(values, kinds) if kinds else None


def rows_to_restore(scope: Scope, memory: RunMemory, supplied: dict[str, str]) -> list[Row]:
    """New rows for values that the caller has just supplied."""
    if not supplied:
        return []
    _note_unsaved(scope, memory)
    known = memory.known
    pairs = [pair if pair[1] in known else (*pair, UNFOLLOWED) for pair in supplied.items()]
    return _new_rows(scope, memory, owner_of(scope), pairs)


def rows_to_remember(scope: Scope, memory: RunMemory, queued: set[str] | None = None) -> list[Row]:
    """New rows for the known values that the database lacks, less those `queued` for the same write."""
    if not has_past(scope) or not (unsaved := _note_unsaved(scope, memory)):
        return []
    values = [value for value in unsaved if queued is None or value not in queued]
    if queued is not None:
        queued.update(values)
    kinds = memory.known.values
    spelt = [(upstream_placeholder(scope.keys, kinds[value], value), value) for value in values]
    return _new_rows(scope, memory, NOBODY, spelt, unsaved)


def write_rows(tx: Tx, keys: TenantKeys, rows: Sequence[Row], turns: Sequence[Row] = ()) -> None:
    """Seal each new row's last column under its end user's key. An erased user's are dropped.

    The rows of `turns` are read whole, and so need no numbers.
    """
    users = KeysByUser(tx, keys)

    def sealed(some: Sequence[Row]) -> list[Row]:
        return [(*row[:6], own.seal(row[6], "vault", *row[1:4])) for row in some if (own := users[row[4]])]

    if numbered := sealed(rows):
        for place in sorted({row[1] for row in numbered}):  # in one order, so that replicas cannot deadlock
            tx.lock(f"vault {place}")
        tx.many(_ADD.format(_NEXT), [(*row, *row[:2]) for row in numbered])
    if others := sealed(turns):
        tx.many(_ADD.format("NULL"), others)


async def save(db: Database, keys: TenantKeys, rows: Sequence[Row], turns: Sequence[Row] = ()) -> None:
    """A few at a time, so that other calls' writes get their turn.

    SQLite writes on the event loop. While a thread is masking, each row there waits for the interpreter
    several times, and takes a hundred times as long. So the last transaction's time sets the next one's size.
    """

    def write(some: Sequence[Row], turns: Sequence[Row], tx: Tx) -> float:
        began = time.monotonic()
        write_rows(tx, keys, some, turns)
        return time.monotonic() - began

    done, size = 0, FIRST_ROWS if db.has_one_writer else ROWS_AT_ONCE
    while done < len(rows) or turns:
        some, done = rows[done : done + size], done + size
        last, turns = (turns, ()) if done >= len(rows) else ((), turns)
        seconds = await db.write(functools.partial(write, some, last))
        if db.has_one_writer:
            size = min(2 * size, MOST_ROWS) if seconds < WRITE_SECONDS else max(size // 4, 1)


def _opened(plain: bytes) -> list[str]:
    """A row's placeholder and value, and any mark."""
    found, *pair = msgspec.json.decode(plain)
    if found > FORMAT:
        raise NewerSeal(newer("A masked value in the vault", found))
    return list(pair)


def _note_unsaved(scope: Scope, memory: RunMemory) -> dict[str, str]:
    with memory.lock:
        learnt = memory.known.learnt[memory.noted :]
        memory.noted += len(learnt)
        unsaved = dict.fromkeys(learnt, scope.user_id or "") | memory.unsaved
        for place in (memory.own, *memory.threads.values()):
            unsaved = {value: user_id for value, user_id in unsaved.items() if value not in place.kept}
        memory.unsaved = unsaved
    return unsaved


def _new_rows(
    scope: Scope,
    memory: RunMemory,
    owner: str,
    values: Iterable[tuple[str, ...]],
    said_by: Mapping[str, str] = {},
) -> list[Row]:
    keys, places, at, rows = scope.keys, memory.places(scope), time.time(), []
    for pair in values:
        name, user_id = pair[0] + "".join(pair[2:]), said_by.get(pair[1], scope.user_id or "")
        for place in places:
            if (owner, name) not in place.saved:
                row = keys.tenant, place.name, owner, keys.digest(place.name, name)
                rows.append((*row, user_id, at, _encode((FORMAT, *pair))))
    return rows
