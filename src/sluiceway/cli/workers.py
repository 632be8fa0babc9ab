"""`serve --workers`: a parent that deals connections to its workers in turn, and replaces those that die.

uvicorn's supervisor runs only its own server, and its workers outlive it. They also race for one socket,
which leaves most connections with one of them.
"""

import asyncio
import contextlib
import functools
import logging
import multiprocessing
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable, Coroutine, Iterator, Sequence
from multiprocessing.connection import Connection, wait
from typing import Any, NamedTuple

import click
import uvloop

from sluiceway.gateway.app.reloading import LastGood
from sluiceway.gateway.http.server import Adopt
from sluiceway.gateway.upstreams.peers import FIRST, PEER, Peers
from sluiceway.store.errors import SluicewayError

log = logging.getLogger(__name__)

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)
CALLER = b"c"
MOST_UNTAKEN = 32
"""Connections in a worker's inbox. The rest wait in the kernel, for whichever worker has room first."""
STUCK_SECONDS = 60

# Forked workers share the memory of the imports. The parent has no thread, so it is safe, except on macOS.
_processes: Any = multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn")


class Inbox(NamedTuple):
    reading: socket.socket
    writing: socket.socket


class Worker:
    """It reports what is `in force`, `ready` or `failed`, each connection `taken`, `draining` and `idle`."""

    def __init__(
        self, number: int, inboxes: Sequence[Inbox], parent: Connection, last_good: LastGood | None
    ) -> None:
        self.last_good = last_good
        self._number, self._inboxes = number, inboxes
        self._inbox = inboxes[number].reading
        self._parent = parent
        self._is_idle = False
        self._tasks: set[asyncio.Task[object]] = set()

    @functools.cached_property
    def peers(self) -> Peers:
        """Made in the worker, since on macOS the rest gets there by pickle."""
        return Peers(self._number, [each.writing for each in self._inboxes])

    def report(self, event: str, detail: str | LastGood = "") -> None:
        with contextlib.suppress(ConnectionError):  # the parent has gone, and this process is about to
            self._parent.send((event, detail))

    def stop_signal(self) -> asyncio.Event:
        """A second signal means nothing here: a terminal signals every worker, and so does the parent."""
        stop = asyncio.Event()
        for number in STOP_SIGNALS:
            asyncio.get_running_loop().add_signal_handler(number, stop.set)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
        return stop

    def take_connections(self, adopt: Adopt) -> None:
        asyncio.get_running_loop().add_reader(self._inbox.fileno(), self._take, adopt)

    def leave_connections(self) -> None:
        """Whatever comes from now on is for this worker's replacement."""
        asyncio.get_running_loop().remove_reader(self._inbox.fileno())

    def is_needed(self) -> bool:
        """For a worker with nothing in flight. Another's calls may yet need it, so the parent decides.

        After that, it finishes what the others have already sent to it.
        """
        if not self._is_idle:
            self._is_idle = True
            self.report("idle")
        if not self._parent.poll():
            return True
        self.leave_connections()  # or a busy gateway would never let it go
        return len(self._tasks) > self.peers.listeners

    def _take(self, adopt: Adopt) -> None:
        with contextlib.suppress(BlockingIOError):
            for _ in range(MOST_UNTAKEN):
                kind, descriptors, *_ = socket.recv_fds(self._inbox, 1, 1)
                if kind == CALLER:
                    self.report("taken")
                for each in descriptors:  # none if this process may open no more
                    os.set_inheritable(each, False)
                    serve = self.peers.answer if kind == PEER else adopt
                    self._tasks.add(task := asyncio.create_task(serve(socket.socket(fileno=each))))
                    task.add_done_callback(self._tasks.discard)


Serve = Callable[[Worker], Coroutine[None, None, None]]


def _work(serve: Serve, worker: Worker, listener: socket.socket) -> None:
    def end_with_parent() -> None:
        parent = multiprocessing.parent_process()
        assert parent
        parent.join()
        os._exit(1)

    listener.close()
    threading.Thread(target=end_with_parent, daemon=True).start()
    try:
        uvloop.run(serve(worker))
    except SluicewayError as error:
        worker.report("failed", str(error))
        sys.exit(2)
    except Exception:  # multiprocessing would print it unmasked
        log.critical("A worker failed.", exc_info=True)
        sys.exit(1)


class _Child:
    """What the parent knows of a worker."""

    def __init__(
        self,
        number: int,
        inboxes: Sequence[Inbox],
        serve: Serve,
        listener: socket.socket,
        last_good: LastGood | None,
    ) -> None:
        self.number = number
        self.state = "starting"
        self.text = ""
        self.untaken = 0
        self.awaited_since = self.dealt_at = 0.0
        self.pipe, theirs = _processes.Pipe()
        self.process = _processes.Process(
            target=_work, args=(serve, Worker(number, inboxes, theirs, last_good), listener)
        )
        signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)  # until it has handlers of its own
        try:
            self.process.start()
        finally:
            signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
            theirs.close()

    def read_reports(self) -> LastGood | None:
        last_good = None
        with contextlib.suppress(EOFError, ConnectionError):
            while self.pipe.poll():
                event, detail = self.pipe.recv()
                if event == "taken":
                    self.untaken, self.awaited_since = max(self.untaken - 1, 0), time.monotonic()
                elif event == "in force":
                    last_good = detail
                else:
                    self.state, self.text = event, detail
        return last_good

    def release(self) -> None:
        self.state = "released"
        with contextlib.suppress(ConnectionError):
            self.pipe.send("exit")

    def ending(self) -> str:
        code = self.process.exitcode
        return f"exited with status {code}" if code >= 0 else f"was ended by signal {-code}"


class Supervisor:
    def __init__(self, listener: socket.socket, count: int, serve: Serve) -> None:
        self._listener, self._serve = listener, serve
        self._inboxes = [Inbox(*socket.socketpair()) for _ in range(count)]
        self._children: dict[int, _Child] = {}
        self._has_started = self._was_signalled = self._is_stopping = False
        self._failure: str | None = None
        self._last_good: LastGood | None = None
        for each in (listener, *(end for inbox in self._inboxes for end in inbox)):
            each.setblocking(False)

    def run(self) -> None:
        """Returns once every worker has drained. Raises the cause if one could not start."""
        for number in STOP_SIGNALS:
            signal.signal(number, self._on_signal)
        try:
            self._start(FIRST)  # alone, since it may have a secret to make or a database to upgrade
            while self._children:
                self._step()
        finally:
            for child in self._children.values():
                child.process.kill()
            for inbox in self._inboxes:
                inbox.reading.close()
                inbox.writing.close()
        if self._failure:
            raise SluicewayError(self._failure)

    def _on_signal(self, number: int, _: object) -> None:
        if self._was_signalled:
            os._exit(128 + number)
        self._was_signalled = True

    def _start(self, number: int) -> None:
        self._children[number] = _Child(number, self._inboxes, self._serve, self._listener, self._last_good)

    def _step(self) -> None:
        watched = [each for child in self._children.values() for each in (child.pipe, child.process.sentinel)]
        has_room = any(self._takers())
        ready = wait([*watched, self._listener] if has_room else watched, timeout=0.1)
        if (self._was_signalled or self._failure) and not self._is_stopping:
            self._is_stopping = True
            for child in self._children.values():
                child.process.terminate()
        for child in list(self._children.values()):
            self._look_after(child, ready)
        if not (self._has_started or self._is_stopping or self._failure):
            self._go_on_starting()
        states = {child.state for child in self._children.values()}
        if not self._is_stopping or states <= {"idle", "released"}:
            for child in self._children.values():
                if child.state == "idle":
                    child.release()
        if self._listener in ready:
            self._deal()

    def _go_on_starting(self) -> None:
        if all(child.state == "ready" for child in self._children.values()):
            missing = [number for number in range(len(self._inboxes)) if number not in self._children]
            for number in missing:
                self._start(number)
            if not missing:
                self._has_started = True
                click.echo(self._children[FIRST].text, err=True)

    def _look_after(self, child: _Child, ready: list[Any]) -> None:
        has_ended = child.process.exitcode is not None
        if has_ended or child.pipe in ready:
            self._last_good = child.read_reports() or self._last_good
        if not has_ended:
            if child.untaken and time.monotonic() - child.awaited_since > STUCK_SECONDS:
                log.error("Worker %d has taken no connection for %d s.", child.number, STUCK_SECONDS)
                child.untaken = 0
                child.process.kill()
            return
        del self._children[child.number]
        child.pipe.close()
        if child.state in ("starting", "failed"):
            cause = child.text or f"A worker {child.ending()} before it could serve."
            self._failure = self._failure or cause
        elif not (self._is_stopping or self._failure):
            log.warning("Worker %d %s, and is being replaced.", child.number, child.ending())
            self._start(child.number)

    def _takers(self) -> Iterator[_Child]:
        """While all drain, agents in mid-task still call back. One that drains alone is passed over."""
        states = ("ready", "draining", "idle") if self._is_stopping else ("ready",)
        for child in self._children.values():
            if self._has_started and child.state in states and child.untaken < MOST_UNTAKEN:
                yield child

    def _deal(self) -> None:
        """In turn, except that a worker which is behind waits for those that are not."""
        while child := min(self._takers(), key=lambda each: (each.untaken, each.dealt_at), default=None):
            try:
                connection, _ = self._listener.accept()
                with connection:
                    socket.send_fds(self._inboxes[child.number].writing, [CALLER], [connection.fileno()])
            except OSError:  # nobody is waiting, or the caller has left
                return
            child.dealt_at = time.monotonic()
            if not child.untaken:
                child.awaited_since = child.dealt_at
            child.untaken += 1
