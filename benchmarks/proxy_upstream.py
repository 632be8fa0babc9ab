"""A canned chat upstream on loopback, which stops by itself."""

import asyncio
import itertools
import json
import re
import sys

import uvloop
from aiohttp import web

from benchmarks.traffic import MODEL

LONGEST_SECONDS = 1800
LARGEST_BODY = 64 << 20

_HEAD = {"id": "chatcmpl-1", "created": 1, "model": MODEL}
_PACE = re.compile(rb"chunks=(\d+) pause=(\d+)")
_numbers = itertools.count()


async def answer(request: web.Request) -> web.StreamResponse:
    pace = _PACE.search((await request.read())[-2000:])
    ending = f"Order {next(_numbers)} has left the warehouse."
    if pace is None:
        choice = {"index": 0, "message": {"role": "assistant", "content": ending}, "finish_reason": "stop"}
        return web.json_response(_HEAD | {"object": "chat.completion", "choices": [choice], **_usage(9)})
    chunks, pause = int(pace[1]), int(pace[2]) / 1000
    response = web.StreamResponse(headers={"content-type": "text/event-stream"})
    await response.prepare(request)
    words = itertools.cycle([_chunk(word) for word in ("We ", "looked ", "into ", "it. ")])
    for word in itertools.islice(words, chunks - 1):
        await response.write(word)
        await asyncio.sleep(pause)
    await response.write(_chunk(ending, "stop") + _event(choices=[], **_usage(chunks)) + b"data: [DONE]\n\n")
    return response


def _usage(output: int) -> dict[str, object]:
    return {"usage": {"prompt_tokens": 230, "completion_tokens": output, "total_tokens": 230 + output}}


def _chunk(text: str, finish_reason: str | None = None) -> bytes:
    return _event(choices=[{"index": 0, "delta": {"content": text}, "finish_reason": finish_reason}])


def _event(**fields: object) -> bytes:
    return b"data: %b\n\n" % json.dumps(_HEAD | {"object": "chat.completion.chunk"} | fields).encode()


async def serve(port: int) -> None:
    app = web.Application(client_max_size=LARGEST_BODY)
    app.router.add_post("/v1/chat/completions", answer)
    runner = web.AppRunner(app, access_log=None)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", port, backlog=4096).start()
    await asyncio.sleep(LONGEST_SECONDS)


if __name__ == "__main__":
    uvloop.run(serve(int(sys.argv[1])))
