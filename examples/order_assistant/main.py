"""Run the order assistant with no server: python main.py "Please refund order A1001"."""

import asyncio
import sys
from pathlib import Path

import sluiceway


async def main(message: str) -> None:
    async with sluiceway.embed(Path(__file__).with_name("sluiceway.yaml")) as app:
        run = await app.run("orders", message)
        while run.status == "waiting":
            pause = run.approvals[0]
            if pause.kind == "question":
                run = await app.answer(run, await asyncio.to_thread(input, f"{pause.prompt} "))
            else:
                reply = await asyncio.to_thread(input, f"{pause.prompt} {pause.details} [y/N] ")
                run = await (app.approve(run) if reply.lower() == "y" else app.reject(run))
        print(run.error.message if run.error else run.output)
        print(f"{run.status}, by way of {' > '.join(run.route)}, for ${run.cost_usd:.6f}")


asyncio.run(main(" ".join(sys.argv[1:]) or "Please refund order A1001"))
