"""An agent's tool loop, scripted so that every gateway gets the same bytes.

Each request has 10 KB of instructions, 30 tools in 20 KB, and the history so far. Each reply is 50 chunks,
and ends in a tool call. It follows from the id of the last call, so the upstream keeps no state.
"""

import ast
import functools
import itertools
import json
import random
import re
import sysconfig
from pathlib import Path
from typing import NamedTuple

from benchmarks.traffic import CHINESE, MODEL

MARK = "This is a scripted tool loop."
RESULT_BYTES = 5300
"""On average. With its call, a result adds 5.8 KB, so 30 turns take a history from 30 to 200 KB."""
MODULES = "_pydecimal configparser difflib doctest imaplib ipaddress pickletools smtplib statistics turtle"

_LAST_CALL = re.compile(rb'.*"tool_call_id": ?"(\w+)"', re.DOTALL)


class Reply(NamedTuple):
    text: str
    call_id: str
    tool: str
    arguments: str

    @classmethod
    def after(cls, call_id: str) -> "Reply":
        rng = random.Random(call_id)
        arguments = json.dumps({"query": _prose(rng, 50), "limit": 10})
        return cls(
            _prose(rng, 145), f"call_{rng.randbytes(12).hex()}", f"tool_{rng.randrange(30)}", arguments
        )

    @classmethod
    def to(cls, body: bytes) -> "Reply | None":
        last = _LAST_CALL.match(body) if MARK.encode() in body else None
        return cls.after(last[1].decode()) if last else None

    def message(self) -> dict[str, object]:
        call = {"id": self.call_id, "type": "function", "function": self._function(self.arguments)}
        return {"role": "assistant", "content": f"{self.text}warehouse", "tool_calls": [call]}

    def deltas(self) -> list[dict[str, object]]:
        opening = {"index": 0, "id": self.call_id, "type": "function", "function": self._function("")}
        pieces = [{"index": 0, "function": {"arguments": each}} for each in _cut(self.arguments, 16)]
        return [
            {"role": "assistant", "content": ""},
            *({"content": each} for each in (*_cut(self.text, 29), "warehouse")),
            *({"tool_calls": [each]} for each in (opening, *pieces)),
        ]

    def _function(self, arguments: str) -> dict[str, str]:
        return {"name": self.tool, "arguments": arguments}


class Conversation:
    def __init__(self, seed: str, kilobytes: int) -> None:
        self._rng, self._call_id = random.Random(seed), seed
        self._messages = [_encode({"role": "user", "content": f"Case {seed}. {_prose(self._rng, 400)}"})]
        while sum(map(len, self._messages)) < kilobytes * 1000:
            self._step(2000)

    def next_request(self) -> bytes:
        instructions, tools = _opening()
        messages = b",".join([instructions, *self._messages])
        self._step(RESULT_BYTES + self._rng.randint(-2500, 2500))
        settings = b'"max_tokens":1000,"stream":true,"stream_options":{"include_usage":true}'
        return b'{"model":"%b","messages":[%b],"tools":%b,%b}' % (MODEL.encode(), messages, tools, settings)

    def _step(self, size: int) -> None:
        reply = Reply.after(self._call_id)
        result = {"role": "tool", "tool_call_id": reply.call_id, "content": _result(self._rng, size)}
        self._call_id = reply.call_id
        self._messages += _encode(reply.message()), _encode(result)


def _result(rng: random.Random, size: int) -> str:
    """Prose, source code or rows of JSON. One in five has an email address and a phone number."""
    contact = f"Ask c{rng.randrange(10**6)}@example.com, on +1 415 555 {rng.randrange(100, 200):04}."
    contact *= rng.random() < 0.2
    match rng.choice(["prose", "code", "rows"]):
        case "prose":
            return f"{_prose(rng, size)}\n{contact}"
        case "code":
            return f"{_piece(rng, _sources()[1], size)}\n{contact}"
    rows = [
        {
            "parcel": f"P{rng.randrange(10**6)}",
            "sent": f"2026-{rng.randint(1, 12):02}-{rng.randint(1, 28):02}",
            "kilograms": rng.randrange(4000) / 100,
            "state": rng.choice(["sorted", "on its way", CHINESE[2]]),
            "remark": _prose(rng, 60),
        }
        for _ in range(size // 200 + 1)
    ]
    return json.dumps({"rows": rows, "remark": contact}, ensure_ascii=False)


@functools.cache
def _opening() -> tuple[bytes, bytes]:
    rng, kinds = random.Random(0), {"query": "string", "path": "string", "limit": "integer", "all": "boolean"}
    tools = []
    for number in range(30):
        fields = {name: {"type": kind, "description": _prose(rng, 45)} for name, kind in kinds.items()}
        schema = {"type": "object", "properties": fields, "required": ["query"]}
        function = {"name": f"tool_{number}", "description": _prose(rng, 180), "parameters": schema}
        tools.append({"type": "function", "function": function})
    return _encode({"role": "system", "content": f"{MARK} {_prose(rng, 10_000)}"}), _encode(tools)


@functools.cache
def _sources() -> tuple[str, str]:
    """The documentation strings of some of Python's own modules, and their code."""
    code = [(Path(sysconfig.get_path("stdlib")) / f"{name}.py").read_text() for name in MODULES.split()]
    nodes = (node for each in code for node in ast.walk(ast.parse(each)))
    texts = (
        ast.get_docstring(each) or "" for each in nodes if isinstance(each, ast.FunctionDef | ast.ClassDef)
    )
    return " ".join(" ".join(texts).split()), "".join(code)


def _prose(rng: random.Random, size: int) -> str:
    return _piece(rng, _sources()[0], size)


def _piece(rng: random.Random, text: str, size: int) -> str:
    start = rng.randrange(len(text) - size)
    return text[start : start + size]


def _cut(text: str, pieces: int) -> list[str]:
    edges = (len(text) * number // pieces for number in range(pieces + 1))
    return [text[start:end] for start, end in itertools.pairwise(edges)]


def _encode(value: object) -> bytes:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":")).encode()
