"""Asking whoever is at the terminal for a decision, without ever depending on an answer."""

import asyncio
import os
import select
import sys
import termios
import time
from collections.abc import Awaitable, Callable
from typing import Literal

PATIENCE_SECONDS = 20

Answer = Literal["yes", "no", "console", "nobody"]


def is_attended() -> bool:
    """A job in the background would be stopped if it read the terminal."""
    try:
        return sys.stdout.isatty() and os.tcgetpgrp(0) == os.getpgrp()
    except OSError:
        return False


def forget_typing() -> None:
    """What was typed before a question is no answer to it."""
    termios.tcflush(0, termios.TCIFLUSH)


async def ask(is_decided: Callable[[], Awaitable[bool]]) -> Answer:
    """Any line but a yes or a no stops the clock, so that there is time to go to the console."""
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not await is_decided():
        if select.select([0], [], [], 0)[0]:
            line = os.read(0, 1024).lower()
            if not line:
                return "nobody"
            if line.strip() in (b"y", b"yes", b"n", b"no"):
                return "yes" if b"y" in line else "no"
            deadline = float("inf")
        if time.monotonic() > deadline:
            return "nobody"
        await asyncio.sleep(0.2)
    return "console"
