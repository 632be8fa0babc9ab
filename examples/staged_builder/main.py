"""Build a report with no server, showing each stage: python main.py "Revenue by region"."""

import asyncio
import sys
from pathlib import Path

import sluiceway


def show(event: sluiceway.Event) -> None:
    if isinstance(event, sluiceway.StepEnded):
        print(f"[{event.stage}] {event.node}: {event.status}")


async def main(request: str) -> None:
    async with sluiceway.embed(Path(__file__).with_name("sluiceway.yaml")) as app:
        run = await app.run("builder", request, listen=show)
        while run.status == "waiting":
            answer = await asyncio.to_thread(input, f"{run.approvals[0].prompt} ")
            run = await app.answer(run, answer, listen=show)
        print(run.error.message if run.error else "\n".join(run.output.values()))


asyncio.run(main(" ".join(sys.argv[1:]) or "Revenue by region"))
