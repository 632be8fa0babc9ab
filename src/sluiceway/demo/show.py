"""The demo, from start to end."""

import asyncio
import contextlib
import logging
import socket

from rich.progress import BarColumn, MofNCompleteColumn, Progress, SpinnerColumn, TaskID, TextColumn

from sluiceway.cli.serve import stop_signal, tune_process
from sluiceway.demo import messages
from sluiceway.demo.findings import Findings, find
from sluiceway.demo.folder import Folder
from sluiceway.demo.screen import Screen
from sluiceway.demo.settings import Model
from sluiceway.demo.stage import Stage, open_stage
from sluiceway.demo.traffic import Clients
from sluiceway.store.records.base import now

ROUNDS = {"model": "Answering customers", "router": "Again, with the router first"}


async def show(
    folder: Folder, listener: socket.socket, model: Model | None, *, once: bool, keeps: bool
) -> bool:
    """Returns whether it got as far as the report before it was stopped."""
    stop, screen = stop_signal(), Screen()
    logging.getLogger("a2a").setLevel(logging.CRITICAL)  # an agent's failure is in the run's own record
    screen.welcome(model)
    columns = SpinnerColumn(), TextColumn("{task.description}"), BarColumn(), MofNCompleteColumn()
    progress = Progress(
        *columns, console=screen.console, transient=True, disable=not screen.console.is_terminal
    )
    async with contextlib.AsyncExitStack() as stack:
        with progress:
            task = progress.add_task("Fitting the router", total=len(ROUNDS) * len(messages.customers()))
            stage = await stack.enter_async_context(open_stage(folder, listener, model))
            tune_process()
            found = await _record(stage, stop, progress, task)
        if found:
            screen.report(found)
            screen.invite(stage, found, serves=not once, keeps=keeps)
            if not once:
                await stop.wait()
    return found is not None


async def _record(stage: Stage, stop: asyncio.Event, progress: Progress, task: TaskID) -> Findings | None:
    clients = Clients(stage)
    if not stage.model.is_stand_in:
        await clients.check_model()
    began = now()
    for version, doing in ROUNDS.items():
        stage.roll_out(version)
        progress.update(task, description=doing)
        await clients.serve_customers(stop, lambda: progress.advance(task))
        if stop.is_set():
            return None
    await clients.leave_scores()
    await clients.leave_a_refund_waiting()
    await clients.ask_for_a_forbidden_model()
    progress.update(task, description="Querying the records")
    return await find(stage.gateway, began)
