"""Talk to the agents of team.py, with no server: python main.py 'Where is A1002?' 'Get me a person.'"""

import asyncio
import sys
import uuid
from pathlib import Path

import sluiceway


async def main(messages: list[str]) -> None:
    thread = uuid.uuid4().hex
    async with sluiceway.embed(Path(__file__).with_name("sluiceway.yaml")) as app:
        for message in messages:
            run = await app.run("support", message, thread=thread)
            while run.status == "waiting":
                pause = run.approvals[0]
                reply = await asyncio.to_thread(input, f"{pause.prompt} {pause.details} [y/N] ")
                run = await (app.approve(run) if reply.lower() == "y" else app.reject(run))
            print(run.error.message if run.error else run.output)
            print(f"{run.status}, by way of {' > '.join(run.route) or 'no member'}, for ${run.cost_usd:.6f}")


asyncio.run(main(sys.argv[1:] or ["This is unacceptable!! Where is order A1002?"]))
