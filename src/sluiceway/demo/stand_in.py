"""The stand-in model's server, which speaks chat completions."""

import re
import secrets
import time
from collections.abc import Iterator

from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from sluiceway.conversation.values import Object
from sluiceway.demo.stand_in_rules import Call, answer, read
from sluiceway.gateway.http.errors import openai_error
from sluiceway.gateway.http.json import parse_object
from sluiceway.gateway.http.sse import encode_event, json_event
from sluiceway.graph.codec import as_text
from sluiceway.metering.tokens import rough_count
from sluiceway.store.errors import Refusal, bad_request
from sluiceway.store.records.base import new_id

NAME = "stand-in"
ONLY_CHAT = "The demo's stand-in model answers only chat completions. Use --upstream for a real model."


class StandIn:
    """It keeps its own count, as a provider does, for the demo to check the ledger against."""

    def __init__(self) -> None:
        self.tokens = 0
        self.first_heard = ""
        self.app = Starlette(
            routes=[
                Route("/v1/chat/completions", self._complete, methods=["POST"]),
                Route("/{rest:path}", JSONResponse(openai_error(bad_request(ONLY_CHAT)), 400)),
            ]
        )

    async def _complete(self, request: Request) -> Response:
        try:
            body = parse_object(await request.body())
        except Refusal as refusal:
            return JSONResponse(openai_error(refusal), refusal.status)
        reading = read(body)
        message = _message(answer(reading))
        sent, written = _tokens(body.get("messages"), body.get("tools")), _tokens(message)
        self.tokens += sent + written
        self.first_heard = self.first_heard or reading.said
        usage = {"prompt_tokens": sent, "completion_tokens": written, "total_tokens": sent + written}
        head = {"id": new_id("chatcmpl"), "created": int(time.time()), "model": NAME}
        finish = "tool_calls" if "tool_calls" in message else "stop"
        if body.get("stream"):
            return Response(b"".join(_events(head, message, finish, usage)), media_type="text/event-stream")
        choice = {"index": 0, "message": message, "finish_reason": finish}
        return JSONResponse(head | {"object": "chat.completion", "choices": [choice], "usage": usage})


def _tokens(*values: object) -> int:
    return sum(rough_count(as_text(each)) for each in values if each)


def _message(said: str | Call) -> Object:
    if isinstance(said, str):
        return {"role": "assistant", "content": said}
    function = {"name": said.name, "arguments": as_text(said.arguments)}
    call = {"id": f"call_{secrets.randbelow(10**9):09}", "type": "function", "function": function}
    return {"role": "assistant", "content": None, "tool_calls": [call]}


def _events(head: Object, message: Object, finish: str, usage: Object) -> Iterator[bytes]:
    def chunk(delta: Object, reason: str | None = None, **fields: object) -> bytes:
        choices = [{"index": 0, "delta": delta, "finish_reason": reason}]
        return json_event(head | {"object": "chat.completion.chunk", "choices": choices} | fields)

    yield chunk({"role": "assistant"})
    for piece in re.findall(r".{1,8}", message["content"] or "", re.DOTALL):
        yield chunk({"content": piece})
    for index, call in enumerate(message.get("tool_calls", ())):
        yield chunk({"tool_calls": [call | {"index": index}]})
    yield chunk({}, finish)
    yield chunk({}, choices=[], usage=usage)
    yield encode_event(b"[DONE]")
