"""The demo, from start to end."""

import asyncio
import contextlib
import socket

from rich.progress import BarColumn, MofNCompleteColumn, Progress, SpinnerColumn, TextColumn

from sluiceway.cli.serve import stop_signal
from sluiceway.demo import messages
from sluiceway.demo.findings import find
from sluiceway.demo.folder import Folder
from sluiceway.demo.screen import Screen
from sluiceway.demo.settings import Model
from sluiceway.demo.stage import open_stage
from sluiceway.demo.traffic import Clients
from sluiceway.store.records.base import now


async def show(
    folder: Folder, listener: socket.socket, model: Model | None, *, once: bool, keeps: bool
) -> bool:
    """Returns whether it got as far as the report before it was stopped."""
    stop, reported = stop_signal(), asyncio.Event()
    playing = asyncio.create_task(_play(folder, listener, model, reported, once=once, keeps=keeps))
    stopping = asyncio.create_task(stop.wait())
    await asyncio.wait([playing, stopping], return_when=asyncio.FIRST_COMPLETED)
    stopping.cancel()
    playing.cancel()
    with contextlib.suppress(asyncio.CancelledError):
        await playing
    return reported.is_set()


async def _play(
    folder: Folder,
    listener: socket.socket,
    model: Model | None,
    reported: asyncio.Event,
    *,
    once: bool,
    keeps: bool,
) -> None:
    screen = Screen()
    screen.welcome(model)
    columns = SpinnerColumn(), TextColumn("{task.description}"), BarColumn(), MofNCompleteColumn()
    progress = Progress(
        *columns, console=screen.console, transient=True, disable=not screen.console.is_terminal
    )
    async with contextlib.AsyncExitStack() as stack:
        with progress:
            task = progress.add_task("Fitting the router", total=2 * len(messages.customers()))
            stage = await stack.enter_async_context(open_stage(folder, listener, model))
            clients = Clients(stage)
            if model:
                await clients.check_model()
            began = now()
            progress.update(task, description="Answering customers")
            await clients.serve_customers(lambda: progress.advance(task))
            stage.roll_out("router")
            progress.update(task, description="Again, with the router first")
            await clients.serve_customers(lambda: progress.advance(task))
            await clients.leave_a_refund_waiting()
            await clients.ask_for_a_forbidden_model()
            progress.update(task, description="Querying the records")
            found = await find(stage.gateway, began)
        screen.report(found)
        screen.invite(stage, found, serves=not once, keeps=keeps)
        reported.set()
        if not once:
            await asyncio.Event().wait()
