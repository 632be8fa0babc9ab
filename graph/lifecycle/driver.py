"""The tasks that advance this process's runs, and the callers who follow them."""

import asyncio
import contextlib
import inspect
import logging
from collections import deque
from collections.abc import Callable, Iterator

from sluiceway.graph.errors import Halt
from sluiceway.graph.execution.frame import Services
from sluiceway.graph.lifecycle.catalog import Catalog
from sluiceway.graph.lifecycle.crashes import Suspects
from sluiceway.graph.lifecycle.passes import Passes
from sluiceway.graph.scheduling import NOBODY, Notify
from sluiceway.graph.storage import runs
from sluiceway.graph.storage.runs import RunRow
from sluiceway.graph.storage.stored import NewerFormat
from sluiceway.graph.views import Event, Listener, Started
from sluiceway.store.database import Tx
from sluiceway.store.errors import Refusal, StoreUnavailable, not_found
from sluiceway.store.sealing import BrokenSeal

POLL_SECONDS = 0.2

RunKey = tuple[str, str]
log = logging.getLogger(__name__)


class Follower:
    """Events wait here for the caller's own task, so a slow or failing listener never touches the run."""

    def __init__(self, listen: Listener | None) -> None:
        self.listen = listen
        self.events = deque[Event]()
        self.news = asyncio.Event()

    async def deliver(self) -> None:
        while self.events and self.listen:
            try:
                if inspect.isawaitable(result := self.listen(self.events.popleft())):
                    await result
            except Exception as error:
                log.warning("A run's listener failed with %s, and hears no more", type(error).__name__)
                self.listen = None


class Followers:
    def __init__(self, everyone: dict[RunKey, list[Follower]], key: RunKey) -> None:
        self._everyone = everyone
        self._key = key

    def is_listening(self) -> bool:
        return any(each.listen for each in self._everyone.get(self._key, ()))

    def tell(self, event: Event | None) -> None:
        for each in self._everyone.get(self._key, ()):
            if event and each.listen:
                each.events.append(event)
            each.news.set()


class Driver:
    def __init__(
        self, services: Services, catalog: Catalog, passes: Passes, on_pause: Callable[[], None]
    ) -> None:
        self.closing = False
        self.notify: Notify | None = None
        """Set where an outside scheduler watches over the runs."""
        self._services = services
        self._catalog = catalog
        self._passes = passes
        self._suspects = Suspects()
        self._on_pause = on_pause
        self._db = services.store.db
        self._me = services.store.process.id
        self._tasks: dict[RunKey, asyncio.Task[Exception | None]] = {}
        self._followers: dict[RunKey, list[Follower]] = {}
        self._broken: set[RunKey] = set()

    def launch(self, row: RunRow, *, quietly: bool = False) -> "asyncio.Task[Exception | None] | None":
        """Advance a run in a task of its own, unless one here already does."""
        key = row.tenant, row.id
        if key not in self._tasks and not self.closing:
            self._tasks[key] = asyncio.create_task(self._drive(row), name=f"run {row.id}")
            self._tasks[key].add_done_callback(lambda _: self._ended(key))
            if self.notify and not quietly:
                self.notify(*key)
        return self._tasks.get(key)

    def hand_out(self, row: RunRow) -> None:
        """Give a run that no live process has to the scheduler, or failing that advance it here."""
        if not (self.notify and self.notify(row.tenant, row.id)):
            self.launch(row)

    def set_going(self, row: RunRow) -> None:
        """Make sure that a running run is being advanced, unless another process owns it."""
        if row.status == "running" and row.owner == self._me:
            self.launch(row)
        elif row.status == "running" and row.owner == NOBODY:
            self.hand_out(row)

    @property
    def is_busy(self) -> bool:
        return bool(self._tasks)

    def has(self, key: RunKey) -> bool:
        return key in self._tasks

    def is_broken(self, key: RunKey) -> bool:
        return key in self._broken

    async def can_advance(self, row: RunRow) -> bool:
        """Whether this process has a version for the run. In a rolling deploy, only some replicas do."""
        if self.closing or self.is_broken((row.tenant, row.id)):
            return False
        if row.tenant in self._services.authority.policies.closed:
            return False
        try:
            start = row.open_start(await self._services.store.keyring.of(row.tenant, row.user_id))
        except (Refusal, BrokenSeal):  # one run that cannot be read must not stop the sweep
            return False
        return bool(self._catalog.versions_for(row, start))

    async def stop(self, key: RunKey) -> None:
        if task := self._tasks.get(key):
            task.cancel()
            await asyncio.wait([task], timeout=1)
        Followers(self._followers, key).tell(None)

    async def stop_cancelled(self) -> None:
        """Stop the runs that were cancelled at another worker or replica, and so their calls under way."""
        sql = "SELECT tenant, id FROM graph_runs WHERE status = 'running'"
        if own := set(self._tasks):
            for key in own.difference(await self._db.read(lambda tx: tx.all(sql))):
                row = await self._db.read(lambda tx: runs.find(tx, *key))  # noqa: B023 - awaited at once
                if row and row.status == "cancelled":
                    await self.stop(key)

    async def follow(self, row: RunRow, listen: Listener | None) -> RunRow:
        """Wait until a run ends or pauses, wherever it runs."""
        key, follower = (row.tenant, row.id), Follower(listen)
        follower.events.append(Started(id=row.id, run_id=row.run_id))
        with self._following(key, follower):
            while True:
                mine = row.status == "running" and row.owner == self._me
                mine = mine or (row.awaits_version and await self.can_advance(row))
                if task := self.launch(row) if mine else self._tasks.get(key):
                    while not task.done():
                        await self._listen(follower, None)
                    self._forget(key)
                    if not task.cancelled() and (error := task.result()):
                        raise error
                elif self.closing or await self._has_stopped(row):
                    await follower.deliver()
                    return row
                else:
                    await self._listen(follower, POLL_SECONDS)
                if (now := await self._db.read(lambda tx: runs.find(tx, *key))) is None:
                    raise not_found("run")
                row = now

    async def resume_next(self, ended: RunRow) -> None:
        if ended.thread:
            for row in await self._db.read(lambda tx: runs.running_on_thread(tx, ended)):
                self.set_going(row)

    async def close(self, grace: float) -> None:
        """Runs that have not ended or paused within `grace` seconds are left for another process."""
        self.closing = True
        if self._tasks:
            _, unfinished = await asyncio.wait(self._tasks.values(), timeout=grace)
            self._services.leaving.set()
            for task in unfinished:
                task.cancel()
            if unfinished:
                await asyncio.wait(unfinished, timeout=1)
            with contextlib.suppress(StoreUnavailable):
                await self._db.write(self._release_all)

    def _release_all(self, tx: Tx) -> None:
        """Give up this process's runs, so that the next process does not count the stop as a crash."""
        sql = "SELECT tenant, id FROM graph_runs WHERE status = 'running' AND owner = ? ORDER BY tenant, id"
        for key in tx.all(sql, self._me):
            if (row := runs.find(tx, *key)) and row.owner == self._me:
                runs.claim(tx, row, NOBODY)

    async def _drive(self, seen: RunRow) -> Exception | None:
        key = seen.tenant, seen.id
        try:
            was_abandoned = seen.status == "running" and seen.owner not in (self._me, NOBODY)
            crashes = seen.crashes + was_abandoned
            async with self._suspects.turn(crashes) as on_progress:
                row = await self._claim(seen, crashes)
                while row and row.status == "running":
                    row = await self._pass(row, on_progress)
            if row and row.status == "waiting":
                self._on_pause()
            if row:
                await self.resume_next(row)
        except Halt as halt:
            return halt.__cause__ if isinstance(halt.__cause__, StoreUnavailable) else None
        except StoreUnavailable as error:
            return error  # this process still owns it, so its next sweep tries again
        except Exception as error:
            log.exception("Run %s cannot be advanced", seen.id)
            self._broken.add(key)
            return error
        return None

    async def _claim(self, seen: RunRow, crashes: int) -> RunRow | None:
        if not seen.awaits_version:
            return await self._db.write(lambda tx: runs.claim(tx, seen, self._me, crashes=crashes))
        keys = await self._services.store.keyring.of(seen.tenant, seen.user_id)

        def wake(tx: Tx) -> RunRow | None:
            is_same = runs.holds(tx, seen)
            return runs.move(tx, keys, seen, "running", owner=self._me, reason=None) if is_same else None

        return await self._db.write(wake)

    async def _pass(self, row: RunRow, on_progress: Callable[[], None]) -> RunRow | None:
        followers = Followers(self._followers, (row.tenant, row.id))
        try:
            return await self._passes.make(row, followers, on_progress)
        except NewerFormat:  # in a rolling deploy, a newer replica can take it
            await self._db.write(lambda tx: runs.claim(tx, row, NOBODY))
            raise

    def _ended(self, key: RunKey) -> None:
        self._forget(key)
        Followers(self._followers, key).tell(None)

    def _forget(self, key: RunKey) -> None:
        if (task := self._tasks.get(key)) and task.done():
            del self._tasks[key]

    async def _has_stopped(self, row: RunRow) -> bool:
        if row.status != "queued":
            return row.status != "running"
        head = await self._db.read(lambda tx: runs.blocker(tx, row))
        return head is not None and head.status == "waiting"

    async def _listen(self, follower: Follower, seconds: float | None) -> None:
        await follower.deliver()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await follower.news.wait()
        follower.news.clear()

    @contextlib.contextmanager
    def _following(self, key: RunKey, follower: Follower) -> Iterator[None]:
        self._followers.setdefault(key, []).append(follower)
        try:
            yield
        finally:
            self._followers[key].remove(follower)
            if not self._followers[key]:
                del self._followers[key]
