"""Admitting a request as a new run, or joining it to the run that it repeats."""

import functools
import os
import time
from dataclasses import dataclass

import msgspec

from sluiceway.graph.codec import as_text, fingerprint
from sluiceway.graph.execution.frame import Message
from sluiceway.graph.execution.history import without_photo_marks
from sluiceway.graph.language import Language, language_of
from sluiceway.graph.lifecycle.catalog import Listing, Version
from sluiceway.graph.storage import runs, transcripts
from sluiceway.graph.storage.runs import Photos, RunRow, Start
from sluiceway.policy.identity import Caller
from sluiceway.policy.thread_names import keep_name
from sluiceway.store.database import Tx
from sluiceway.store.errors import Refusal, bad_request, not_found
from sluiceway.store.records.base import Json, new_id
from sluiceway.store.records.runs import turn_digest
from sluiceway.store.sealing import TenantKeys

RETRY_WINDOW_SECONDS = 3600
LONGEST_QUEUE = 100


@dataclass(frozen=True, kw_only=True)
class RunRequest:
    caller: Caller
    keys: TenantKeys
    owner: str
    graph: str
    listing: Listing
    input: Json
    thread: str | None
    history: list[Message] | None
    idempotency_key: str | None
    retry: bool
    version: Version | None
    pin: str | None
    route_only: bool
    photos: Photos
    restores: bool = False
    """The tenant's PII mode is `reversible`."""

    def admit(self, tx: Tx) -> RunRow:
        caller, keys = self.caller, self.keys
        thread = thread_digest(keys, self.graph, self.thread) if self.thread else None
        who = caller.key, caller.agents, caller.user_id
        named_run = caller.run_id if caller.run_proven else None
        asked = self.graph, self.input, self.thread, self.history, self.route_only
        pinned = [self.pin] if self.pin else []
        request = keys.digest("request", fingerprint((who, named_run, asked, *self.photos.own, *pinned)))
        once = self.idempotency_key and keys.digest("idempotency", fingerprint((who, self.idempotency_key)))
        for name in sorted({caller.run_id, once or request, thread or request}):
            runs.lock(tx, caller.tenant, name)
        if earlier := self._repeated(tx, request, once):
            return earlier
        sibling = runs.first(tx, caller.tenant, "run_id = ? ORDER BY started_at", caller.run_id)
        if sibling and not caller.may_see(sibling.user_id):
            raise not_found("run")
        last = runs.last_of_thread(tx, caller.tenant, thread) if thread else None
        ahead = runs.unfinished_before(tx, msgspec.structs.replace(last, turn=last.turn + 1)) if last else []
        if len(ahead) > LONGEST_QUEUE:
            raise Refusal(429, "thread_busy", f"{LONGEST_QUEUE} runs are waiting their turn on this thread.")
        if caller.run_proven and any(each.run_id == caller.run_id for each in ahead):
            raise Refusal(409, "thread_busy", "A run cannot wait for its own turn on a thread to end.")
        version = self.version or self.listing.choose(last.version if last else None, self.pin)
        if problem := version.worker._check_input(self.input):
            raise bad_request(f"The input does not fit the graph `{self.graph}`: {problem}.")
        before = last.open_start(keys.for_user(tx, last.user_id)) if last else None
        starter = before.caller if before else starter_of(tx, keys, thread) if thread else None
        start = Start(
            caller=self._acting(starter, thread),
            language=self._language(before),
            photos=len(self.photos.own),
            input=self.input,
            history=self.history,
            source=version.source,
            shape=version.shape,
            parts=version.parts,
            span_id=os.urandom(8).hex(),
            route_only=self.route_only,
            code=version.code,
            context_digest=self._context_after(tx, last, before) if last and before else self._context(),
        )
        run = new_id("run") if runs.find(tx, caller.tenant, caller.run_id) else caller.run_id
        if thread and self.thread:
            keep_name(tx, keys, start.caller.user_id, thread, self.thread)
        keys, moment = keys.for_user(tx, start.caller.user_id), time.time()
        row = RunRow(
            tenant=caller.tenant,
            id=run,
            run_id=caller.run_id,
            user_id=start.caller.user_id or "",
            graph=self.graph,
            version=version.label,
            status="running",
            reason=None,
            owner=self.owner,
            epoch=0,
            thread=thread,
            turn=transcripts.last_turn(tx, caller.tenant, thread) + 1 if thread else 0,
            idempotency=once or None,
            request=request,
            input_digest=keys.digest("input", as_text(self.input)),
            route="[]",
            started_at=moment,
            updated_at=moment,
            start=runs.seal(keys, run, start),
            outcome=None,
            overtakes=int(version.worker._reads_conversation),
        )
        if ahead and runs.blocker(tx, row):
            row = msgspec.structs.replace(row, status="queued")
        runs.insert(tx, keys, row)
        if any(self.photos):
            runs.keep_photos(tx, keys, row, self.photos)
        return row

    def _repeated(self, tx: Tx, request: str, once: str | None) -> RunRow | None:
        if once:
            earlier = runs.first(tx, self.caller.tenant, "idempotency = ?", once)
            if earlier and earlier.request != request:
                raise Refusal(409, "idempotency_conflict", "This idempotency key came with another request.")
            return earlier
        if not self.retry:
            return None
        where = "request = ? AND started_at > ? ORDER BY started_at DESC"
        return runs.first(tx, self.caller.tenant, where, request, time.time() - RETRY_WINDOW_SECONDS)

    def _context_after(self, tx: Tx, last: RunRow, start: Start) -> str:
        """Answers to questions count as inputs, as they do in a client's history and in a label file."""
        answers = transcripts.answers_to_questions(tx, self.keys.for_user(tx, last.user_id), last)
        first = turn_digest(start.context_digest, last.input_digest)
        return functools.reduce(turn_digest, self.keys.digests("input", answers), first)

    def _context(self) -> str | None:
        """The digest of the earlier inputs, where the client keeps the conversation."""
        said = [as_text(each.get("content")) for each in self.history or () if each.get("role") == "user"]
        inputs = list(map(without_photo_marks, said))
        return functools.reduce(turn_digest, self.keys.digests("input", inputs), None)

    def _language(self, before: Start | None) -> Language:
        earlier = (each.get("content") for each in reversed(self.history or ()) if each.get("role") == "user")
        said = self.input.values() if isinstance(self.input, dict) else [self.input]
        told = map(language_of, map(as_text, (" ".join(map(as_text, said)), *earlier)))
        return next(filter(None, told), before.language if before else "en")

    def _acting(self, starter: Caller | None, thread: str | None) -> Caller:
        caller = joining(self.caller, starter, self.restores)
        return msgspec.structs.replace(
            caller,
            run_proven=True,
            approver=False,
            thread=self.thread or caller.thread,
            thread_digest=thread or caller.thread_digest,
            trace_id=caller.trace_id or os.urandom(16).hex(),
        )


def joining(caller: Caller, starter: Caller | None, restores: bool) -> Caller:
    """All of a thread belongs to the end user who began it, so erasing that user removes it all."""
    if starter is None:
        return caller
    if not (caller.may_follow(starter, restores) and caller.may_join(starter.user_id)):
        raise not_found("thread")
    return msgspec.structs.replace(caller, user=starter.user, user_id=starter.user_id)


def starter_of(tx: Tx, keys: TenantKeys, thread: str) -> Caller | None:
    """The caller by which it is decided who may join a thread. None where there is no such thread."""
    if last := runs.last_of_thread(tx, keys.tenant, thread):
        return last.open_start(keys.for_user(tx, last.user_id)).caller
    first = next(iter(transcripts.added(tx, keys.tenant, thread)), None)
    return first.open(keys.for_user(tx, first.user_id)).caller if first else None


def thread_digest(keys: TenantKeys, graph: str, thread: str) -> str:
    return keys.digest("thread", msgspec.json.encode((graph, thread)))
