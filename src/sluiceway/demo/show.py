"""The demo, from start to end."""

import asyncio
import logging
import shlex
import socket
import sys
from pathlib import Path

from sluiceway.cli.serve import stop_signal, tune_process
from sluiceway.demo import keyboard
from sluiceway.demo.folder import Folder
from sluiceway.demo.screen import Screen
from sluiceway.demo.settings import Model
from sluiceway.demo.stage import Stage, open_stage
from sluiceway.demo.story import TENANT, Story

TRY = '{"model": "graph/support", "messages": [{"role": "user", "content": "Where is order A1002?"}]}'
SCRIPTED = "Only the model's answers are scripted, by a stand-in with a made-up price."


async def show(
    folder: Folder, listener: socket.socket, model: Model | None, *, once: bool, keeps: bool
) -> bool:
    """Returns whether the story was told to its end before it was stopped."""
    stop, screen = asyncio.create_task(stop_signal().wait()), Screen()
    logging.getLogger("a2a").setLevel(logging.CRITICAL)  # an agent's failure is in the run's own record
    screen.heading("Sluiceway demo: a shop's support agents, behind a real gateway")
    about = f"The model is {model.name} at {model.url}, and its calls are real." if model else SCRIPTED
    screen.say(f"{about} All else really happens.", "yellow")
    async with open_stage(folder, listener, model) as stage:
        tune_process()
        story = asyncio.create_task(Story(stage, screen, asks=not once and keyboard.is_attended()).tell())
        await asyncio.wait([story, stop], return_when=asyncio.FIRST_COMPLETED)
        if story.cancel():
            await asyncio.wait([story])
            return False
        _invite(stage, screen, story.result(), serves=not once, keeps=keeps)
        if not once:
            await stop
    return True


def _invite(stage: Stage, screen: Screen, run: str, *, serves: bool, keeps: bool) -> None:
    screen.heading("What to try next")
    if stage.folder.kept:
        screen.say(f"Kept as you changed it: {', '.join(stage.folder.kept)}", "yellow")
    if serves:
        screen.say("Open the first run in the console. Then visit Approvals, where two wait, and Waste.")
        screen.paste(stage.console_link(f"run?tenant={TENANT}&id={run}"))
        if stage.stand_in:
            screen.say('Fix the misroute: under Graphs, add "cracked" to `after_sales`, and score the edit.')
        screen.say("Ask the agents, as any OpenAI client would:")
        key = stage.keys["acme"]
        screen.paste(f"curl {stage.url}/v1/chat/completions -H 'Authorization: Bearer {key}' -d '{TRY}'")
    if serves or keeps:
        screen.say("Query the records:")
        program = Path(sys.executable).with_name("sluiceway")  # `make demo` puts it on nobody's PATH
        screen.paste(
            shlex.join([str(program), "costs", "--by", "agent", "--config", str(stage.folder.config)])
        )
    ending = "Serving until Ctrl-C." if serves else "Without --once it keeps serving, with a console."
    screen.say(ending + ("" if keeps else " Pass --dir to keep the records."), "bold")
