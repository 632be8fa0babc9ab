"""A canned upstream and a load generator, both on loopback and bounded by a count."""

import asyncio
import itertools
import json
import sys
import time
from collections.abc import Iterator, Sequence

import aiohttp
import uvloop
from aiohttp import web

MODEL = "gpt-4o-mini"
LONGEST_SECONDS = 1800

_numbers = itertools.count()


def requests(count: int) -> Iterator[bytes]:
    """Chat requests of about 1 KB, each with its own text: half Chinese, and one in five with PII."""
    for number in itertools.islice(_numbers, count):
        if number % 2:
            text = f"我的订单{number}上周就付款了，到现在还没有发货，请帮我查一下物流进度。" * 9
        else:
            text = f"I paid for order {number} last week and it has not shipped. Could you check on it? " * 11
        if number % 5 == 0:
            text += f" c{number}@example.com"
        yield json.dumps(
            {"model": MODEL, "messages": [{"role": "user", "content": text}]}, ensure_ascii=False
        ).encode()


async def send(url: str, keys: Sequence[str], count: int, connections: int) -> list[float]:
    """Send `count` requests with the keys in turn, and return each one's seconds."""
    work, seconds = iter(list(zip(requests(count), itertools.cycle(keys), strict=False))), []

    async def one_connection(session: aiohttp.ClientSession) -> None:
        for body, key in work:
            headers = {"authorization": f"Bearer {key}", "content-type": "application/json"}
            began = time.perf_counter()
            async with session.post(f"{url}/v1/chat/completions", data=body, headers=headers) as reply:
                answer = await reply.read()
            if reply.status != 200:
                raise RuntimeError(f"{url} answered {reply.status}: {answer[:300]!r}")
            seconds.append(time.perf_counter() - began)

    async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(60)) as session:
        await asyncio.gather(*(one_connection(session) for _ in range(connections)))
    return seconds


async def _serve(port: int) -> None:
    async def answer(request: web.Request) -> web.Response:
        await request.read()
        message = {"role": "assistant", "content": f"Order {next(_numbers)} has left the warehouse."}
        return web.json_response(
            {
                "id": "chatcmpl-1",
                "object": "chat.completion",
                "created": 1,
                "model": MODEL,
                "choices": [{"index": 0, "message": message, "finish_reason": "stop"}],
                "usage": {"prompt_tokens": 230, "completion_tokens": 9, "total_tokens": 239},
            }
        )

    app = web.Application()
    app.router.add_post("/v1/chat/completions", answer)
    runner = web.AppRunner(app, access_log=None)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", port).start()
    await asyncio.sleep(LONGEST_SECONDS)


if __name__ == "__main__":
    uvloop.run(_serve(int(sys.argv[1])))
