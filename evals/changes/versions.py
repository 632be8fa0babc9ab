"""Scoring a version beside the current one in the background, on a tenant's labelled runs.

Both play the runs' masked inputs as batches that stop once a member is chosen, and so call no tool.
"""

import asyncio
import logging
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from decimal import Decimal
from typing import Literal

import msgspec
from msgspec.structs import replace

from sluiceway.evals.changes.batch import Batch, Line, Plan, run_batch
from sluiceway.evals.changes.comparison import Comparison, compare
from sluiceway.evals.changes.subjects import GraphSubject
from sluiceway.evals.labels.files import LabelRow, conversations
from sluiceway.evals.labels.stored import labelled_inputs
from sluiceway.evals.scoring.outcomes import Rules
from sluiceway.evals.selection import SCORING_BATCH, Selection
from sluiceway.graph.runtime import Runtime
from sluiceway.graph.spec import SupervisorSpec
from sluiceway.graph.storage.stored import seal, unseal
from sluiceway.policy.audit import chain
from sluiceway.policy.authority import Authority
from sluiceway.policy.identity import Tags
from sluiceway.redaction.redactor import Redactor
from sluiceway.store.database import Tx
from sluiceway.store.errors import SluicewayError, bad_request
from sluiceway.store.records.audit import Audit
from sluiceway.store.records.base import new_id, now
from sluiceway.store.sealing import GATEWAY, TenantKeys
from sluiceway.store.store import Store

MOST_CONVERSATIONS = 500
CONCURRENCY = 2
"""For each side. It is low because live traffic shares the tenant's rate limit."""
PROGRESS_SECONDS = 1
TABLE = "graph_scores"

log = logging.getLogger(__name__)


class Score(msgspec.Struct, kw_only=True):
    graph: str
    version: str
    tenant: str
    baseline: str
    cap: Decimal
    by: str
    at: datetime
    owner: str
    status: Literal["running", "done", "failed"] = "running"
    total: int = 0
    """Conversations and lone inputs, on both sides together."""
    played: int = 0
    spent: Decimal = Decimal(0)
    problem: str | None = None
    """Why it failed, or stopped early."""
    comparison: Comparison | None = None
    """Without the inputs' text, which an erasure could not reach here."""


class Scorer:
    def __init__(
        self,
        store: Store,
        authority: Authority,
        redactor: Redactor,
        runtime: Runtime,
        is_stopping: Callable[[], bool],
    ) -> None:
        self._store = store
        self._authority = authority
        self._redactor = redactor
        self._runtime = runtime
        self._is_stopping = is_stopping
        self._tasks: set[asyncio.Task[None]] = set()

    async def scores(self, graph: str) -> list[Score]:
        """The latest of each version for each tenant, newest first."""
        keys = await self._store.keyring.of(GATEWAY)
        return await self._store.db.read(lambda tx: self._read(tx, keys, graph))

    async def start(self, graph: str, version: str, tenant: str, cap: Decimal, by: str) -> None:
        """If this version is being scored already, nothing more is begun."""
        edits, keys = self._runtime.edits, await self._store.keyring.of(GATEWAY)
        edits.runnable(graph, version)
        if not (others := edits.without(graph, version)):
            raise bad_request("No other version has served this graph, so there is none to compare with.")
        if not self._authority.allows(await self._authority.admit(tenant, Tags()), "graphs", graph):
            raise bad_request(f"The policy of `{tenant}` does not allow this graph.")
        baseline, owner = max(others, key=others.__getitem__), self._store.process.id
        score = Score(
            graph=graph,
            version=version,
            tenant=tenant,
            baseline=baseline,
            cap=cap,
            by=by,
            at=now(),
            owner=owner,
        )

        def claim(tx: Tx) -> bool:
            tx.lock(TABLE)
            if any(
                each.version == version and each.status == "running" for each in self._read(tx, keys, graph)
            ):
                return False
            _write(tx, keys, score)
            subject = f"{graph}:{version} (beside {baseline}, as {tenant}, for up to ${cap})"
            entry = Audit(
                tenant=GATEWAY, action="graph_scored", subject=subject, key=by, happened_at=score.at
            )
            chain(tx, keys, entry)
            return True

        if await self._store.db.write(claim):
            self._tasks.add(task := asyncio.create_task(self._watch(keys, score)))
            task.add_done_callback(self._tasks.discard)

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    def _read(self, tx: Tx, keys: TenantKeys, graph: str) -> list[Score]:
        rows = tx.all(f"SELECT version, tenant, sealed FROM {TABLE} WHERE graph = ?", graph)
        scores = [unseal(keys, sealed, Score, TABLE, graph, *row) for *row, sealed in rows]
        running = [each for each in scores if each.status == "running"]
        dead = self._store.process.find_dead(tx, [each.owner for each in running])
        for each in running:
            if each.owner in dead:
                each.status, each.problem = "failed", "The gateway stopped before the scoring had finished."
        return sorted(scores, key=lambda each: each.at, reverse=True)

    async def _watch(self, keys: TenantKeys, score: Score) -> None:
        """Store the progress, which any replica may be asked to show, until the result is stored too."""
        work = asyncio.create_task(self._score(score))
        try:
            while not self._is_stopping():
                ended, _ = await asyncio.wait([work], timeout=PROGRESS_SECONDS)
                try:
                    await self._store.db.write(lambda tx: _write(tx, keys, score))
                except SluicewayError:
                    await asyncio.sleep(PROGRESS_SECONDS)
                    continue
                if ended:
                    return
        finally:
            work.cancel()
            await asyncio.wait([work])

    async def _score(self, score: Score) -> None:
        try:
            await self._compare(score)
        except Exception as error:
            is_known = isinstance(error, SluicewayError)
            log.warning("Version %s of %s was not scored.", score.version, score.graph, exc_info=not is_known)
            score.status, score.problem = "failed", str(error) if is_known else "The gateway's log says why."
        else:
            score.status = "done"

    async def _compare(self, score: Score) -> None:
        edits, graph = self._runtime.edits, score.graph
        selection = Selection(tenant=score.tenant, graph=graph)
        await self._redactor.flush()
        found = await labelled_inputs(self._store, selection)
        latest = (await asyncio.to_thread(conversations, found))[::-1][:MOST_CONVERSATIONS]
        if not latest:
            raise SluicewayError(
                f"`{score.tenant}` has no labelled run of this graph whose input was captured."
            )
        rows = [row for each in latest for row in each]
        users = await self._end_users(score.tenant, rows)
        lines = [[Line(r.input, r.reply, r.line, users.get(each[-1].run)) for r in each] for each in latest]
        batches = await self._play(score, lines)
        await self._redactor.flush()  # the result is shown with the inputs that flipped
        score.problem = next((each.stopped for each in batches if each.stopped), None)
        renamed = edits.other_names(graph, score.version)
        comparison = await compare(
            self._store,
            batches[0].name,
            batches[1].name,
            [_by_input(row, renamed) for row in rows],
            replace(selection, since=score.at, is_eval=True),
            rules=Rules(depth=_depth(edits.supervisor(graph, score.version))),
            renamed=renamed,
        )
        if not comparison.scored:
            failure = next((each.last_failure for each in batches if each.last_failure), None)
            if score.problem and "--max-cost" in score.problem:
                failure = f"The cost cap of ${score.cap:f} is too low to play one input on both versions."
            raise SluicewayError(failure or score.problem or "No input was played on both versions.")
        score.comparison = replace(comparison, flips=[replace(each, input=None) for each in comparison.flips])

    async def _play(self, score: Score, lines: Sequence[Sequence[Line]]) -> list[Batch]:
        """Side by side and in one order, with half of the cap each, so that an early stop leaves pairs."""
        progress: dict[str, tuple[int, int, Decimal]] = {}

        async def side(version: str) -> Batch:
            def note(played: int, total: int, spent: Decimal) -> None:
                progress[version] = played, total, spent
                done, due, costs = zip(*progress.values(), strict=True)
                score.played, score.total, score.spent = sum(done), sum(due), sum(costs, Decimal(0))

            plan = Plan(
                name=new_id(SCORING_BATCH),
                tenant=score.tenant,
                graph=score.graph,
                version=version,
                router_only=True,
                concurrency=CONCURRENCY,
                max_cost=score.cap / 2,
            )
            subject = GraphSubject(self._runtime, score.graph, version, router_only=True)
            return (await run_batch(self._store, self._authority, subject, plan, lines, note))[0]

        try:
            async with asyncio.TaskGroup() as group:
                sides = [group.create_task(side(each)) for each in (score.baseline, score.version)]
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None
        return [each.result() for each in sides]

    async def _end_users(self, tenant: str, rows: Sequence[LabelRow]) -> dict[str | None, str]:
        found = await self._store.warehouse.rows(
            """SELECT DISTINCT run_id, user_id FROM run_updates
            WHERE tenant = ? AND user_id IS NOT NULL AND run_id IN (SELECT unnest(?::VARCHAR[]))""",
            tenant,
            [row.run for row in rows],
        )
        return {each["run_id"]: each["user_id"] for each in found}


def _write(tx: Tx, keys: TenantKeys, score: Score) -> None:
    row = score.graph, score.version, score.tenant
    tx.run(
        f"INSERT INTO {TABLE} VALUES (?, ?, ?, ?)"
        " ON CONFLICT (graph, version, tenant) DO UPDATE SET sealed = excluded.sealed",
        *row,
        seal(keys, score, TABLE, *row),
    )


def _by_input(row: LabelRow, renamed: Mapping[str, str]) -> LabelRow:
    """A turn that is only there as context names a run that does not exist, and so labels none."""
    expected = tuple(renamed.get(name, name) for name in row.expected)
    return replace(row, expected=expected, run=None if row.labelled else f"context {row.line}")


def _depth(spec: SupervisorSpec | None) -> int:
    """How many hops a run can have taken when it stops at its first member."""
    below = (_depth(each.supervisor) for each in (spec.members.values() if spec else ()) if each.supervisor)
    return 1 + max(below, default=0)
