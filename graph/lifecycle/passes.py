"""One pass over a run: load its journal, go as far as it can, and store how it ended or paused."""

import functools
import logging
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import msgspec

from sluiceway.graph.calls import CallFailed, NoAnswer
from sluiceway.graph.codec import encode, plain
from sluiceway.graph.errors import Failure, Incompatible, Routed, code_of
from sluiceway.graph.execution import guarding
from sluiceway.graph.execution.frame import PHOTOS_READ, EventSink, Execution, Services
from sluiceway.graph.lifecycle import crashes, repeats
from sluiceway.graph.lifecycle.catalog import Catalog, Version
from sluiceway.graph.lifecycle.loaded import LoadedRun, RunLoader
from sluiceway.graph.lifecycle.threads import ThreadPast
from sluiceway.graph.storage import approvals, kept, runs, transcripts
from sluiceway.graph.storage.approvals import ApprovalRow, Asked, Pause, Request
from sluiceway.graph.storage.journal import Journal, JournalEntry
from sluiceway.graph.storage.runs import FINISHED, VERSION_GONE, RunResult, RunRow, Start, Status
from sluiceway.graph.views import RunError
from sluiceway.policy.audit import chain
from sluiceway.policy.tool_calls import holding_rule, what_is_held
from sluiceway.store.database import Tx
from sluiceway.store.errors import Refusal, SluicewayError, StoreUnavailable
from sluiceway.store.records.base import Json
from sluiceway.store.sealing import GATEWAY, TenantKeys

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class PassResult:
    status: Status
    result: RunResult
    reason: str | None = None
    requests: Sequence[Request] = ()


class Passes:
    def __init__(self, services: Services, catalog: Catalog, loader: RunLoader) -> None:
        self._services = services
        self._catalog = catalog
        self._loader = loader
        self._db = services.store.db

    async def make(self, row: RunRow, events: EventSink, on_progress: Callable[[], None]) -> RunRow | None:
        """Advance a run that this process has claimed. None where it has been taken away meanwhile."""
        services = self._services
        keys = await services.store.keyring.of(row.tenant, row.user_id)
        start = row.open_start(keys)
        if row.crashes >= crashes.MOST_CRASHES:
            return await self._set_aside(keys, row, start)
        if not (versions := self._catalog.versions_for(row, start)):
            return await self._leave_for_its_version(keys, row)
        version, scope = versions[0], await services.authority.scope(start.caller)
        loaded = await self._loader.load(keys, row, start, version)
        journal, past = loaded.journal, ThreadPast(self._db, keys, row, start, loaded.journal)
        journal.begin_pass(row, keys, scope, on_progress)
        await past.pin(journal)
        run = Execution(
            services,
            row,
            start,
            scope,
            journal,
            past,
            version.code,
            events,
            loaded.pending,
            loaded.resume_points,
        )
        try:
            ended = await _advance(run, version)
        except Incompatible as problem:
            log.warning(
                "Version %s of %s cannot continue run %s: %s.", version.label, row.graph, row.id, problem
            )
            self._catalog.rule_out(row, version)
            write = journal.take_pending()
            return await self._db.write(lambda tx: runs.claim(tx, row, row.owner) if write(tx) else None)
        after = await self._store(keys, row, start, loaded, ended)
        if after and after.status not in FINISHED:
            self._loader.keep(after, loaded)
        return after

    async def _store(
        self, keys: TenantKeys, row: RunRow, start: Start, loaded: LoadedRun, ended: PassResult
    ) -> RunRow | None:
        pending = loaded.pending
        fresh = [each for each in ended.requests if each.key not in pending]
        still_wanted = {each.key: pending[each.key] for each in ended.requests if each.key in pending}
        if row.thread and any(each.kind == "approval" for each in fresh):
            fresh = await self._db.scan(
                functools.partial(repeats.with_warnings, keys=keys, row=row, requests=fresh)
            )
        rows = self._approval_rows(keys, row, fresh)
        ask, write_journal = await self._asking(start, rows, fresh), loaded.journal.take_pending()

        def store(tx: Tx) -> RunRow | None:
            if not write_journal(tx):
                return None
            open_ids, wanted_ids = (
                set(approvals.pending_ids(tx, row)),
                {each.id for each in still_wanted.values()},
            )
            if wanted_ids - open_ids:
                return row  # one was decided during this pass, so another pass follows
            approvals.withdraw(tx, row, open_ids - wanted_ids)
            ask(tx)
            return settle(tx, keys, row, loaded.journal, ended)

        after = await self._db.write(store)
        if after is not row:
            asked = {each.key: Asked(stored.id, each) for each, stored in zip(fresh, rows, strict=True)}
            loaded.pending = still_wanted | asked
            for approval, each in asked.values():
                loaded.journal.snapshot(
                    approval, what_is_held(each.node, each.details, each.reasons, each.prompt)
                )
        return after

    async def _set_aside(self, keys: TenantKeys, row: RunRow, start: Start) -> RunRow | None:
        """Its journal is not loaded, since that may be what exhausts the memory."""
        requests = [crashes.request_to_retry(row, start)]
        ask = await self._asking(start, self._approval_rows(keys, row, requests), requests)

        def set_aside(tx: Tx) -> RunRow | None:
            if not runs.holds(tx, row):
                return None
            ask(tx)
            return runs.move(
                tx, keys, row, "waiting", reason=crashes.CRASH_LOOP, crashes=crashes.MOST_CRASHES - 1
            )

        return await self._db.write(set_aside)

    async def _leave_for_its_version(self, keys: TenantKeys, row: RunRow) -> RunRow | None:
        log.warning("Run %s waits for version %s of %s to be put back.", row.id, row.version, row.graph)
        return await self._db.write(
            lambda tx: (
                runs.move(tx, keys, row, "waiting", reason=VERSION_GONE) if runs.holds(tx, row) else None
            )
        )

    def _approval_rows(self, keys: TenantKeys, row: RunRow, requests: list[Request]) -> list[ApprovalRow]:
        spec = listing.spec if (listing := self._catalog.listings.get(row.graph)) else None
        timeout = spec.approval_timeout if spec else None
        return approvals.rows_for(
            keys, row, requests, timeout, bool(spec and (spec.webhook or self._catalog.webhook))
        )

    async def _asking(
        self, start: Start, rows: list[ApprovalRow], requests: list[Request]
    ) -> Callable[[Tx], None]:
        """The write that opens these approvals and audits them."""
        authority, audit_keys = self._services.authority, await self._services.store.keyring.of(GATEWAY)
        tenant = start.caller.tenant
        rules = [
            holding_rule(await authority.label(tenant, each.node), each.reasons) if each.reasons else None
            for each in requests
        ]

        def ask(tx: Tx) -> None:
            if rows:
                approvals.insert(tx, rows)
                for each, rule in zip(rows, rules, strict=True):
                    chain(tx, audit_keys, authority.entry(start.caller, "approval_requested", each.id, rule))

        return ask


def settle(tx: Tx, keys: TenantKeys, row: RunRow, journal: Journal, ended: PassResult) -> RunRow:
    result = msgspec.structs.replace(ended.result, totals=journal.totals, charges=journal.charges)
    if ended.status == "done" and row.thread:
        result.kept = kept.supersede(tx, keys, row, result.kept)
    if ended.status in FINISHED and row.thread:
        result.transcript = transcripts.closing(tx, keys, row, journal, done=ended.status == "done")
    sealed, route = runs.seal(keys, row.id, result), encode(journal.route()).decode()
    return runs.move(tx, keys, row, ended.status, reason=ended.reason, route=route, outcome=sealed, crashes=0)


async def perform(run: Execution, version: Version) -> Json:
    journal, worker, input = run.journal, version.worker, run.start.input
    if worker._check_input(input):
        raise Incompatible("its input does not fit this code's types")
    if journal.is_new(""):
        await journal.declare(worker._personal_in(input))
        await guarding.begin(run, (each._instruction for each in worker._walk()))
        journal.snapshot("input", input)
        await journal.commit(JournalEntry("", "branch"))
    with run.services.threads.of(run.row.tenant):
        return plain(await worker._perform(run.top(), input))


async def _advance(run: Execution, version: Version) -> PassResult:
    journal, start = run.journal, run.start
    told = len(transcripts.so_far(journal).answers)
    try:
        crashes.require_permission(journal)
        output = await perform(run, version)
        await guarding.end(run, output)
        journal.snapshot("output", output)
        is_unread = (start.photos or journal.photos) and PHOTOS_READ not in journal.entries
        reason = "route_only" if start.route_only else "photo_unread" if is_unread else None
        return PassResult("done", RunResult(output=output, kept=run.kept), reason)
    except Pause as pause:
        news = "\n\n".join(text for text, _ in transcripts.so_far(journal).answers[told:])
        result = RunResult(output=news or None, code=version.code)
        return PassResult("waiting", result, pause.requests[0].kind, pause.requests)
    except Routed:
        return PassResult("done", RunResult(), "route_only")
    except StoreUnavailable:
        raise
    except Exception as error:
        if (partial := plain(run.partial)) is not None:
            journal.snapshot("output", partial)
        result = RunResult(output=partial, error=_describe(error, run.row, start))
        return PassResult("failed", result, code_of(error))


def _describe(error: Exception, row: RunRow, start: Start) -> RunError:
    failure = Failure.of(error)
    message = failure.message
    if not isinstance(error, SluicewayError):
        # Its text may hold a customer's data or a password. The step's snapshot has it, masked.
        frames = "".join(traceback.format_tb(error.__traceback__)[-3:])
        log.error("Run %s of %s failed with %s\n%s", row.id, row.graph, type(error).__name__, frames)
        said = f": {message}" if start.caller.key is None and message else "."
        who = f"The node `{failure.node}`" if failure.node else "The graph"
        message = f"{who} failed with {type(error).__name__}{said}"
    status = (
        error.status
        if isinstance(error, Refusal | NoAnswer)
        else 502
        if isinstance(error, CallFailed)
        else 500
    )
    text = error.text if isinstance(error, NoAnswer) and error._for_user else ""
    return RunError(status=status, code=code_of(error), message=message, node=failure.node, text=text or None)
