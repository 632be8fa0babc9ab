"""Running a recorded run again on other graph code, with every call answered from its journal."""

import re
from collections.abc import Callable

import msgspec

from sluiceway.graph.definition.decider import guesses
from sluiceway.graph.errors import GraphError, Incompatible, NotRecorded, Routed, code_of
from sluiceway.graph.execution.frame import Execution, Services
from sluiceway.graph.lifecycle.catalog import Version
from sluiceway.graph.lifecycle.loaded import recorded
from sluiceway.graph.lifecycle.passes import perform
from sluiceway.graph.lifecycle.threads import ThreadPast
from sluiceway.graph.storage.journal import Journal, JournalEntry
from sluiceway.graph.storage.runs import RunRow
from sluiceway.store.records.base import Json

_ARGUMENTS = re.compile(r"@\w+#\d+")


class Replay(msgspec.Struct, frozen=True, kw_only=True):
    id: str
    graph: str
    recorded_version: str
    version: str
    recorded_route: list[str]
    route: list[str]
    departs_at: int | None
    """The index of the first hop that differs, or None where the routes are the same."""
    status: str
    """`done`, `failed`, or `incomplete` where it needed a call or an answer that was not recorded."""
    reason: str | None = None
    """The kind of error, or the place of the missing call."""
    same_output: bool = False
    stale_calls: list[str] = []
    """Places whose request has changed, so that the recorded reply may not be what a model would say."""


class ReplayJournal(Journal):
    """Gives recorded calls and answers. Checkpoints and decisions are worked out afresh."""

    def __init__(self, entries: list[JournalEntry]) -> None:
        super().__init__()
        self.stale: list[str] = []
        self._recorded = Journal(entries)
        self._unused: dict[str, dict[str, JournalEntry]] = {}
        """By their keys without the fingerprints of arguments, and then by their whole keys."""
        for each in entries:
            if each.kind in ("call", "answer", "winner", "step"):
                self._unused.setdefault(_ARGUMENTS.sub("", each.key), {})[each.key] = each

    def find(self, key: str, request: Callable[[], str] = str) -> JournalEntry | None:
        place = _ARGUMENTS.sub("", key)
        if not (alike := self._unused.get(place)):
            return None
        entry = alike.pop(key if key in alike else next(iter(alike)))
        if entry.kind != "step":
            self.entries[key] = entry
            if entry.key != key or entry.request != request():
                self.stale.append(place)
        return entry

    def checkpoint(self, key: str) -> None:
        return None

    def is_new(self, key: str) -> bool:
        return False

    def allow_new(self, key: str) -> None:
        raise NotRecorded(key)

    def has_begun_effect(self, prefix: str) -> bool:
        return self._recorded.has_begun_effect(prefix)


async def replay(services: Services, row: RunRow, version: Version) -> Replay:
    db, keys = services.store.db, await services.store.keyring.of(row.tenant, row.user_id)
    start = row.open_start(keys)
    entries, _, _ = await db.read(lambda tx: recorded(tx, keys, row, start, version))
    journal, scope = ReplayJournal(entries), await services.authority.scope(start.caller)
    past = ThreadPast(db, keys, row, start, Journal(entries))
    run = Execution(services, row, start, scope, journal, past, version.code)
    status, reason = "done", None
    output: Json = None
    try:
        output = await perform(run, version)
    except Routed:
        pass
    except NotRecorded as missing:
        status, reason = "incomplete", _ARGUMENTS.sub("", str(missing))
        if guesses(entries, sure=True) & guesses(journal.entries.values(), sure=False):
            reason = f"the router is now unsure, so a model or the user would choose at {reason}"
    except Incompatible:
        status, reason = "failed", GraphError.code
    except Exception as error:
        status, reason = "failed", code_of(error)
    old, new = ([hop.name for hop in each.route()] for each in (Journal(entries), journal))
    agreed = next(
        (n for n, (a, b) in enumerate(zip(old, new, strict=False)) if a != b), min(len(old), len(new))
    )
    return Replay(
        id=row.id,
        graph=row.graph,
        recorded_version=row.version,
        version=version.label,
        recorded_route=old,
        route=new,
        departs_at=None if old == new else agreed,
        status=status,
        reason=reason,
        same_output=status == row.status == "done" and output == row.open_outcome(keys).output,
        stale_calls=journal.stale,
    )
