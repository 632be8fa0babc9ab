"""Drives one run of the order assistant to its end, in processes that are killed with SIGKILL on the way.

Usage: crashing_orders.py FOLDER WHEN MESSAGE. WHEN is `after` (each journal commit) or `during` (each of the
shop's functions, once its work is done). Each process is forked from this one, which saves its imports.
"""

import asyncio
import functools
import json
import os
import signal
import sys
from pathlib import Path

import sluiceway.gateway.app.gateway  # noqa: F401
from sluiceway import embed
from sluiceway.graph.storage.stored_journal import StoredJournal

folder, when, message = Path(sys.argv[1]), sys.argv[2], sys.argv[3]
log = folder / "events.jsonl"
sys.path.insert(0, str(folder))


def events():
    return [json.loads(line) for line in log.read_text().splitlines()]


def note(*event):
    with log.open("a") as file:
        file.write(json.dumps(event) + "\n")


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def watched(function):
    @functools.wraps(function)
    def call(*args, **kwargs):
        first_time = ["called", function.__name__] not in events()
        note("called", function.__name__)
        if when == "during" and first_time:
            die()
        return function(*args, **kwargs)

    return call


async def commit(journal, entry, *records, commit=StoredJournal.commit):
    await commit(journal, entry, *records)
    note("committed", entry.kind, entry.key)
    # A kill after the intent leaves the payment unmade, so its second try must be let through.
    if when == "after" and not entry.key.endswith("!1"):
        die()


async def carry_on():
    async with embed(folder / "sluiceway.yaml") as app:
        run = await app.run("orders", message, idempotency_key="the one run")
        while run.status == "waiting":
            note("paused", run.reason)
            paid = ["called", "pay_back"] in events()
            run = await (app.answer(run, "R-A1001") if paid else app.approve(run))
        note("ended", run.status, run.route, run.output)


import shop  # noqa: E402

for name in "live_stock", "counted_stock", "find_order", "track_parcel", "pay_back":
    setattr(shop, name, watched(getattr(shop, name)))
StoredJournal.commit = commit
log.touch()
for _ in range(40):
    if not os.fork():
        asyncio.run(carry_on())
        os._exit(0)
    if (code := os.waitstatus_to_exitcode(os.wait()[1])) != -signal.SIGKILL:
        sys.exit(code)
    note("killed")
sys.exit("The run made no progress.")
