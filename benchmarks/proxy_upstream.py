"""A canned upstream on loopback, which stops by itself."""

import asyncio
import itertools
import json
import re
import sys

import uvloop
from aiohttp import web

from benchmarks.agent_script import Reply
from benchmarks.traffic import MODEL
from sluiceway.gateway.http.sse import typed_event

LONGEST_SECONDS = 1800
LARGEST_BODY = 64 << 20

_HEAD = {"id": "chatcmpl-1", "created": 1, "model": MODEL}
_PACE = re.compile(rb"chunks=(\d+) pause=(\d+)")
_WORDS = ("We ", "looked ", "into ", "it. ")
_numbers = itertools.count()


async def answer(request: web.Request) -> web.StreamResponse:
    if reply := Reply.to(body := await request.read()):
        return await answer_agent(request, reply)
    pace, ending = _PACE.search(body), _ending()
    if pace is None:
        choice = {"index": 0, "message": {"role": "assistant", "content": ending}, "finish_reason": "stop"}
        return web.json_response(_HEAD | {"object": "chat.completion", "choices": [choice], **_usage(9)})
    chunks, pause = int(pace[1]), int(pace[2]) / 1000
    response = web.StreamResponse(headers={"content-type": "text/event-stream"})
    await response.prepare(request)
    words = itertools.cycle([_chunk(word) for word in _WORDS])
    for word in itertools.islice(words, chunks - 1):
        await response.write(word)
        await asyncio.sleep(pause)
    await response.write(_chunk(ending, "stop") + _event(choices=[], **_usage(chunks)) + b"data: [DONE]\n\n")
    return response


async def answer_agent(request: web.Request, reply: Reply) -> web.StreamResponse:
    choices = [{"delta": each, "finish_reason": None} for each in reply.deltas()]
    choices.append({"delta": {}, "finish_reason": "tool_calls"})
    events = [_event(choices=[{"index": 0, **each}]) for each in choices]
    response = web.StreamResponse(headers={"content-type": "text/event-stream"})
    await response.prepare(request)
    for event in (*events, _event(choices=[], **_usage(50)) + b"data: [DONE]\n\n"):
        await asyncio.sleep(0.01)
        await response.write(event)
    return response


async def answer_otherwise(request: web.Request) -> web.StreamResponse:
    """The same answer in Messages or in Responses."""
    pace = _PACE.search(await request.read())
    count, pause = (int(pace[1]), int(pace[2]) / 1000) if pace else (1, 0)
    words = [*itertools.islice(itertools.cycle(_WORDS), count - 1), _ending()]
    whole, opening, deltas, closing = (_message if request.path.endswith("messages") else _response)(words)
    if pace is None:
        return web.json_response(whole)
    response = web.StreamResponse(headers={"content-type": "text/event-stream"})
    await response.prepare(request)
    for data in (opening, *deltas, closing):
        await response.write(data)
        await asyncio.sleep(pause)
    return response


async def answer_as_tool(request: web.Request) -> web.Response:
    await request.read()
    answer = {"jsonrpc": "2.0", "id": 1, "result": {"content": [{"type": "text", "text": _ending()}]}}
    return web.json_response(answer, headers={"mcp-session-id": "1"})


def _message(words: list[str]) -> tuple[object, bytes, list[bytes], bytes]:
    usage = {"input_tokens": 230, "output_tokens": len(words)}
    begun = {"id": "msg_1", "type": "message", "role": "assistant", "model": MODEL, "usage": usage}
    ending = {"stop_reason": "end_turn"}
    return (
        begun | ending | {"content": [{"type": "text", "text": "".join(words)}]},
        typed_event("message_start", message=begun | {"content": []})
        + typed_event("content_block_start", index=0, content_block={"type": "text", "text": ""}),
        [typed_event("content_block_delta", index=0, delta={"type": "text_delta", "text": w}) for w in words],
        typed_event("content_block_stop", index=0)
        + typed_event("message_delta", delta=ending, usage=usage)
        + typed_event("message_stop"),
    )


def _response(words: list[str]) -> tuple[object, bytes, list[bytes], bytes]:
    number, part = next(_numbers), {"type": "output_text", "text": "".join(words)}
    item = {"type": "message", "id": f"msg_{number}", "role": "assistant", "content": [part]}
    begun = {"id": f"resp_{number}", "model": MODEL, "status": "in_progress"}
    usage = {"input_tokens": 230, "output_tokens": len(words)}
    whole = begun | {"status": "completed", "output": [item], "usage": usage}
    place = {"item_id": item["id"], "output_index": 0, "content_index": 0}
    return (
        whole,
        typed_event("response.created", response=begun)
        + typed_event("response.output_item.added", output_index=0, item=item | {"content": []}),
        [typed_event("response.output_text.delta", **place, delta=word) for word in words],
        typed_event("response.output_item.done", output_index=0, item=item)
        + typed_event("response.completed", response=whole),
    )


def _ending() -> str:
    return f"Order {next(_numbers)} has left the warehouse."


def _usage(output: int) -> dict[str, object]:
    return {"usage": {"prompt_tokens": 230, "completion_tokens": output, "total_tokens": 230 + output}}


def _chunk(text: str, finish_reason: str | None = None) -> bytes:
    return _event(choices=[{"index": 0, "delta": {"content": text}, "finish_reason": finish_reason}])


def _event(**fields: object) -> bytes:
    return b"data: %b\n\n" % json.dumps(_HEAD | {"object": "chat.completion.chunk"} | fields).encode()


async def serve(port: int) -> None:
    app = web.Application(client_max_size=LARGEST_BODY)
    app.router.add_post("/v1/chat/completions", answer)
    app.router.add_post("/v1/{api:messages|responses}", answer_otherwise)
    app.router.add_post("/mcp", answer_as_tool)
    runner = web.AppRunner(app, access_log=None)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", port, backlog=4096).start()
    await asyncio.sleep(LONGEST_SECONDS)


if __name__ == "__main__":
    uvloop.run(serve(int(sys.argv[1])))
