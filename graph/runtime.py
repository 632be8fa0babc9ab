"""What the gateway calls: starting, following, deciding on and cancelling runs."""

import asyncio
import contextlib
import re
from collections.abc import Collection, Mapping, Sequence
from datetime import datetime
from pathlib import Path

from sluiceway.graph.calls import Agents, Models, Tools
from sluiceway.graph.codec import plain
from sluiceway.graph.definition.parts import Worker
from sluiceway.graph.editing.versions import Versions
from sluiceway.graph.execution.frame import Message, Services
from sluiceway.graph.lifecycle.admission import RunRequest, thread_digest
from sluiceway.graph.lifecycle.approval_service import ApprovalService, Decision, needs_approver
from sluiceway.graph.lifecycle.catalog import Catalog
from sluiceway.graph.lifecycle.driver import Driver
from sluiceway.graph.lifecycle.loaded import RunLoader
from sluiceway.graph.lifecycle.passes import Passes
from sluiceway.graph.lifecycle.replay import Replay, replay
from sluiceway.graph.lifecycle.takeover import Takeover
from sluiceway.graph.lifecycle.thread_service import ThreadService, said_since
from sluiceway.graph.lifecycle.webhooks import HttpClient, Webhooks
from sluiceway.graph.scheduling import NOBODY, Notify, ScheduleState
from sluiceway.graph.spec import GraphSpec, WebhookSpec
from sluiceway.graph.storage import approvals, runs, transcripts
from sluiceway.graph.storage.runs import Photos, RunRow
from sluiceway.graph.views import Approval, InboxItem, Listener, Role, RunView, Said, ThreadView
from sluiceway.policy.authority import Authority
from sluiceway.policy.identity import Caller
from sluiceway.policy.model import LONGEST_NAME
from sluiceway.policy.thread_names import delete_names
from sluiceway.redaction.redactor import Redactor
from sluiceway.store.database import Tx
from sluiceway.store.errors import Refusal, bad_request, not_found
from sluiceway.store.records.base import Json
from sluiceway.store.store import Store

DELETED_AT_ONCE = 200
MOST_PHOTOS = 20
_PHOTO = re.compile(r"https?://\S|data:image/[\w.+-]+;base64,\S", re.IGNORECASE)


class Runtime:
    def __init__(
        self,
        store: Store,
        authority: Authority,
        redactor: Redactor,
        models: Models,
        agents: Agents,
        tools: Tools,
        http: HttpClient,
    ) -> None:
        self._store = store
        self._authority = authority
        self._services = Services(store, authority, redactor, models, agents, tools)
        timeouts = {"models": models.timeout, "agents": agents.timeout, "mcp": tools.timeout}
        self._catalog = Catalog(lambda callee: timeouts[callee[0]](callee[1]))
        self.edits = Versions(store, self._catalog)
        self._webhooks = Webhooks(self._services, self._catalog, http)
        self._loader = RunLoader(self._services)
        passes = Passes(self._services, self._catalog, self._loader)
        self._driver = Driver(self._services, self._catalog, passes, self._webhooks.nudge)
        self._approvals = ApprovalService(self._services, self._catalog)
        self._threads = ThreadService(self._services)
        self._takeover = Takeover(store, authority, self._catalog, self._driver, self._approvals)

    def configure(
        self,
        specs: dict[str, GraphSpec],
        folder: Path,
        webhook: WebhookSpec | None = None,
        offered: Mapping[str, Collection[str]] | None = None,
    ) -> None:
        """Load the config's graphs. If one is bad, this raises and nothing changes.

        `offered` has the names in the config's `models`, `agents` and `mcp`, which an edit may choose among.
        """
        self._catalog.configure(specs, folder)
        self._catalog.webhook = webhook
        self.edits.follow_file(offered or {})

    def add(self, name: str, graph: Worker) -> None:
        """Offer a graph of this program's own, beside the config's."""
        self._catalog.add(name, graph)

    def schedule_with(self, notify: Notify) -> None:
        """Have an outside scheduler hand runs out and watch over them, by `offer` and `advance_own`."""
        self._driver.notify = notify

    @property
    def is_busy(self) -> bool:
        """Whether this process is advancing any run."""
        return self._driver.is_busy

    def names(self) -> list[str]:
        return list(self._catalog.listings)

    def versions(self, graph: str) -> list[str]:
        """Those in the file, and the console's live ones."""
        return list(self._catalog.listing(graph).versions)

    def members(self, graph: str) -> set[str]:
        """Every name that a route of any of its versions can hold."""
        versions = self._catalog.listing(graph).versions.values()
        parts = (part for version in versions for part in version.worker._walk())
        return {name for part in parts if part._decider for name in part._decider.choices}

    def description(self, graph: str) -> str:
        listing = self._catalog.listing(graph)
        return listing.spec.description or listing.named(None).worker.description

    async def run(
        self,
        caller: Caller,
        graph: str,
        input: Json,
        *,
        thread: str | None = None,
        idempotency_key: str | None = None,
        listen: Listener | None = None,
        history: list[Message] | None = None,
        photos: Sequence[str] = (),
        earlier_photos: Sequence[str] = (),
        retry: bool = False,
        version: str | None = None,
        pin: str | None = None,
        route_only: bool = False,
        wait: bool = True,
    ) -> RunView:
        """Start a run, and answer when it ends or pauses (or at once, without `wait`).

        `history` is a conversation that the client keeps itself, in place of the thread's, and
        `earlier_photos` are its recent ones. `retry` says that the client is sending a request again with no
        idempotency key, so it joins the latest run that the same key and end user asked for in the same
        words. `route_only` stops at the first member. The operator's `version` may be any, and a caller's
        `pin` only a live one.
        """
        await self._authority.require(caller, "graphs", graph)
        await self.edits.catch_up(graph)
        listing = self._catalog.listing(graph)
        if self._driver.closing:
            raise Refusal(503, "shutting_down", "The gateway is shutting down.", retry_after=1)
        request = RunRequest(
            caller=caller,
            keys=await self._store.keyring.of(caller.tenant),
            owner=self._owner(wait),
            graph=graph,
            listing=listing,
            input=_storable(input, "input"),
            thread=thread and _name(thread, "thread"),
            history=_storable(history, "history"),
            idempotency_key=idempotency_key and _name(idempotency_key, "idempotency key"),
            photos=Photos(
                _photos(photos), [url for url in earlier_photos if _PHOTO.match(url)][-MOST_PHOTOS:]
            ),
            retry=retry,
            version=self.edits.runnable(graph, version) if version else None,
            pin=pin and _name(pin, "version"),
            route_only=route_only,
            restores=self._restores(caller),
        )
        return await self._advance_and_view(await self._store.db.write(request.admit), listen, wait)

    async def get(self, caller: Caller, run_id: str) -> RunView:
        return await self._view(await self._find(caller, run_id))

    async def follow(self, caller: Caller, run_id: str, listen: Listener | None = None) -> RunView:
        """Answer when a run that is under way ends or pauses. Events come only from this process."""
        return await self._advance_and_view(await self._find(caller, run_id), listen, True)

    async def decide(
        self,
        caller: Caller,
        run_id: str,
        approval_id: str,
        *,
        approve: bool | None = None,
        answer: Json = None,
        arguments: dict[str, Json] | None = None,
        photos: Sequence[str] = (),
        listen: Listener | None = None,
        wait: bool = True,
    ) -> RunView:
        """Settle a pause. An approval's `arguments`, or an `answer` that is an object, correct a tool's."""
        row = await self._find(caller, run_id)
        if row.status not in runs.FINISHED:
            await self._authority.require(caller, "graphs", row.graph)
        if not approval_id.isprintable():
            raise not_found("approval")
        decision = Decision(
            approve, _storable(answer, "answer"), _storable(arguments, "correction"), _photos(photos)
        )
        row = await self._approvals.decide(caller, row, approval_id, decision, self._owner(wait))
        return await self._advance_and_view(row, listen, wait)

    async def cancel(self, caller: Caller, run_id: str) -> RunView:
        row = await self._approvals.cancel(caller, await self._find(caller, run_id))
        if row.status == "cancelled":
            await self._driver.stop((row.tenant, row.id))
            await self._driver.resume_next(row)
            if self._driver.notify:
                self._driver.notify(row.tenant, row.id)
        return await self._view(row)

    async def waiting_on_thread(self, caller: Caller, graph: str, thread: str) -> RunView | None:
        digest = thread_digest(
            await self._store.keyring.of(caller.tenant), graph, _storable(thread, "thread")
        )
        row = await self._store.db.read(lambda tx: runs.waiting_on_thread(tx, caller.tenant, digest))
        if row and caller.may_join(row.user_id) and await self._may_see(caller, row):
            return await self._view(row)
        return None

    async def has_thread(self, caller: Caller, graph: str, name: str) -> bool:
        with contextlib.suppress(Refusal):
            return bool(await self._threads.find(caller, name, [graph]))
        return False

    async def thread(self, caller: Caller, name: str, graph: str | None = None) -> ThreadView:
        name = _name(name, "thread")
        graph = await self._threads.find(caller, name, [graph] if graph else self.names())
        return await self._threads.read(caller, graph, name)

    async def add_message(
        self, caller: Caller, thread: str, role: Role, content: str, graph: str | None = None
    ) -> Said:
        """Add to a thread with no run. Given a `graph`, it may begin the thread."""
        thread = _name(thread, "thread")
        if role not in ("user", "assistant") or not content.strip():
            raise bad_request("A message needs the role `user` or `assistant`, and some text.")
        graph = graph or await self._threads.find(caller, thread, self.names())
        await self._authority.require(caller, "graphs", graph)
        self._catalog.listing(graph)
        return await self._threads.add(caller, graph, thread, role, _storable(content, "content"))

    async def tell_approver(self, caller: Caller, run_id: str, text: str) -> None:
        """Pass on what the user has said since, if this run is theirs, is on no thread and still waits."""
        row = await self._store.db.read(lambda tx: runs.find(tx, caller.tenant, run_id))
        if row and row.status == "waiting" and not row.thread and await self._may_see(caller, row):
            with contextlib.suppress(Refusal):  # it holds all that it can, which must not end the chat
                await self._threads.add_to_run(caller, row, text)

    async def waiting(self, caller: Caller, limit: int) -> list[RunView]:
        """For an approver: the paused runs that it may see, among the `limit` that have waited longest."""
        if not caller.approver:
            await self._authority.refuse(caller, needs_approver(), observable=False)
        rows = await self._store.db.read(lambda tx: runs.longest_waiting(tx, caller, limit))
        return [await self._view(row) for row in rows if await self._may_see(caller, row)]

    async def inbox(self, tenant: str | None, limit: int = 100) -> list[InboxItem]:
        """Pending approvals and questions, oldest first, masked. None stands for every tenant."""
        return await self._approvals.inbox(tenant, limit)

    async def inbox_item(self, tenant: str, approval: str) -> InboxItem | None:
        """One of them, masked, even if it has been decided."""
        return await self._approvals.item(tenant, approval)

    async def count_waiting(self) -> dict[str, int]:
        """Pending approvals and questions, by tenant."""
        return await self._approvals.count_waiting()

    async def replay(self, tenant: str, run_id: str, version: str | None = None) -> Replay:
        """Replay a run on a version, by default the one with most weight. Nothing is called or stored."""
        row = await self._row(tenant, run_id)
        await self.edits.catch_up(row.graph)
        return await replay(self._services, row, self.edits.runnable(row.graph, version))

    async def advance(self, tenant: str, run_id: str) -> RunView:
        """Take a run from whoever owns it, and advance it here until it ends or pauses."""
        row = await self._row(tenant, run_id)
        if row.status == "running":
            self._driver.launch(row)
        return await self._advance_and_view(row, None, True)

    async def offer(self, tenant: str, run_id: str, lost: str | None) -> ScheduleState:
        """Expire its due pauses. Take the run if it has no owner, or only the silent process `lost`."""
        return await self._takeover.offer(tenant, run_id, lost)

    async def advance_own(self, tenant: str, run_id: str) -> ScheduleState:
        """Like `advance`, but only for as long as the run is this process's."""
        return await self._takeover.advance_own(tenant, run_id)

    async def resume_abandoned(self, silence: float) -> list[tuple[str, RunView]]:
        """Advance the runs of processes that stay silent for that long, and return them by tenant."""
        rows = await self._takeover.abandoned(silence)
        views = await asyncio.gather(*(self.advance(row.tenant, row.id) for row in rows))
        return [(row.tenant, view) for row, view in zip(rows, views, strict=True)]

    async def housekeep(self) -> None:
        """Expire approvals, send notices, and take over the runs that dead processes left unfinished."""
        if self.names():
            self._webhooks.nudge()
            await self._takeover.sweep()
            await self.edits.catch_up()
            await self.edits.end_old_splits()

    async def expire(self, tenant: str, before: datetime) -> int:
        """Delete the runs that ended before then, whole. Returns how many."""

        def delete(tx: Tx) -> int:
            return runs.delete_finished(tx, tenant, before.timestamp(), DELETED_AT_ONCE)

        total = 0
        await self._store.db.write(lambda tx: transcripts.delete_added(tx, tenant, before.timestamp()))
        await self._store.db.write(lambda tx: delete_names(tx, tenant, before.timestamp()))
        while count := await self._store.db.write(delete):
            total += count
        return total

    def forget(self) -> None:
        """Drop what is cached of paused runs, after an erasure."""
        self._loader.forget()

    async def close(self, grace: float) -> None:
        await self._driver.close(grace)
        await self._webhooks.close()

    async def _advance_and_view(self, row: RunRow, listen: Listener | None, wait: bool) -> RunView:
        if wait:
            return await self._view(await self._driver.follow(row, listen))
        self._driver.set_going(row)
        return await self._view(row)

    def _owner(self, wait: bool) -> str:
        """A run that its caller waits for stays here, where its events can reach the caller."""
        return NOBODY if self._driver.notify and not wait else self._store.process.id

    async def _row(self, tenant: str, run_id: str) -> RunRow:
        row = (
            await self._store.db.read(lambda tx: runs.find(tx, tenant, run_id))
            if run_id.isprintable()
            else None
        )
        if row is None:
            raise not_found("run")
        return row

    async def _find(self, caller: Caller, run_id: str) -> RunRow:
        row = await self._row(caller.tenant, run_id)
        if not await self._may_see(caller, row):
            raise not_found("run")
        return row

    async def _may_see(self, caller: Caller, row: RunRow) -> bool:
        barred = caller.agents and not self._authority.allows(caller, "graphs", row.graph)
        start = row.open_start(await self._store.keyring.of(row.tenant, row.user_id))
        return not barred and caller.may_follow(start.caller, self._restores(caller))

    def _restores(self, caller: Caller) -> bool:
        return self._authority.policy(caller.tenant).pii.upstream == "reversible"

    async def _view(self, row: RunRow) -> RunView:
        keys = await self._store.keyring.of(row.tenant, row.user_id)
        start = row.open_start(keys)
        status, reason, pending, said = row.shown_status, row.reason, list[Approval](), list[Said]()
        if row.status == "waiting":
            cache = self._loader.views_of(row, start)
            pending, said = await self._store.db.read(
                lambda tx: (approvals.pending_views(tx, keys, row, cache), said_since(tx, keys, row))
            )
        elif row.status == "queued":
            head = await self._store.db.read(lambda tx: runs.blocker(tx, row))
            status, reason = "waiting" if head and head.status == "waiting" else "running", "thread_busy"
        outcome = row.open_outcome(keys)
        return RunView(
            id=row.id,
            status=status,
            output=outcome.output,
            route=[hop.name for hop in row.hops()],
            approvals=pending,
            reason=reason,
            error=outcome.error,
            run_id=row.run_id,
            graph=row.graph,
            version=row.version,
            thread=start.caller.thread if row.thread else None,
            input_tokens=outcome.totals[0],
            output_tokens=outcome.totals[1],
            cost_usd=outcome.totals[2],
            charges=outcome.charges,
            language=start.language,
            said_since=said,
        )


def _name(name: str, what: str) -> str:
    if len(name) > LONGEST_NAME:
        raise bad_request(f"The {what} is longer than {LONGEST_NAME} characters.")
    return str(_storable(name, what))


def _photos(urls: Sequence[str]) -> list[str]:
    if len(urls) > MOST_PHOTOS or not all(map(_PHOTO.match, urls)):
        raise bad_request(f"A message takes up to {MOST_PHOTOS} photos, as http(s) or `data:image/` URLs.")
    return list(_storable(urls, "photo"))


def _storable(value: object, what: str) -> Json:
    try:
        return plain(value)
    except (TypeError, ValueError, RecursionError):
        raise bad_request(f"The {what} is not valid JSON text or data.") from None
