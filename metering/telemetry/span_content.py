"""Content for spans. It comes only from masked records, so a span shows no more than DuckDB does."""

import json
from collections.abc import Iterator, Sequence

from sluiceway.metering.telemetry.spans import INPUT_MESSAGES, OUTPUT_MESSAGES, SNAPSHOT, Attributes, Traced
from sluiceway.redaction.recent import Recent
from sluiceway.store.database import Database, Tx
from sluiceway.store.records.base import Json, Record
from sluiceway.store.records.calls import Call
from sluiceway.store.records.content import Capture, Snapshot
from sluiceway.store.records.runs import Step

REMEMBERED_BYTES = 16 << 20
LONGEST_CONTENT = 128 << 10
"""Tracing backends limit a span's size, so a long conversation loses its oldest messages."""


class SpanContent:
    def __init__(self, db: Database) -> None:
        self._db = db
        self._seen = Recent[tuple[str, str, str], Capture | Snapshot](REMEMBERED_BYTES)

    def observe(self, record: Record) -> None:
        if isinstance(record, Capture):
            key, size = record.call_id, 100 * (len(record.request) + len(record.reply))
        elif isinstance(record, Snapshot) and len(record.body.encode()) <= LONGEST_CONTENT:
            key, size = record.step_id, len(record.body)
        else:
            return
        self._seen.put((record.tenant, record.run_id, key), record, 500 + size)

    async def of(self, record: Traced) -> Attributes:
        seen = self._seen.get((record.tenant, record.run_id, _content_key(record)))
        if seen is None:
            return {}
        if isinstance(seen, Snapshot):
            return {SNAPSHOT: seen.body}
        request, reply = await self._db.read(
            lambda tx: (_latest(tx, seen, seen.request), _latest(tx, seen, seen.reply))
        )
        return {INPUT_MESSAGES: _as_text(request), OUTPUT_MESSAGES: _as_text(reply)}


def _content_key(record: Traced) -> str:
    if isinstance(record, Call):
        return record.call_id
    return record.step_id if isinstance(record, Step) else "output"


def _latest(tx: Tx, capture: Capture, digests: Sequence[str]) -> list[Json]:
    sql = "SELECT body FROM records WHERE tenant = ? AND user_id = ? AND once = ?"
    messages, room = [], LONGEST_CONTENT
    for digest in reversed(digests):
        if row := tx.one(sql, capture.tenant, capture.user_id or "", digest):
            if (room := room - len(row[0])) < 0:
                break
            messages.append(json.loads(json.loads(row[0])["body"]))
    return messages[::-1]


def _as_text(messages: list[Json]) -> str:
    return json.dumps([conventional(each) for each in messages], ensure_ascii=False)


def conventional(message: Json) -> Json:
    """A message of any protocol as the conventions' role and parts."""
    if not isinstance(message, dict):
        return {"role": "user", "parts": list(_parts(message))}
    if message.get("role") == "tool":
        parts = [_response(message.get("tool_call_id"), message.get("content"))]
    elif "role" in message:
        parts = [*_parts(message.get("content") or message.get("parts")), *_parts(message.get("tool_calls"))]
    else:  # an item of the Responses API
        parts = list(_parts(message))
    is_result = bool(parts) and all(part["type"] == "tool_call_response" for part in parts)
    return {"role": "tool" if is_result else message.get("role", "assistant"), "parts": parts}


def _parts(content: Json) -> Iterator[dict[str, Json]]:
    match content:
        case list():
            for each in content:
                yield from _parts(each)
        case str(text) | {"text": str(text)}:
            yield {"type": "text", "content": text}
        case {"thinking": str(text)}:
            yield {"type": "reasoning", "content": text}
        case {"function": {"name": name, "arguments": arguments}} | {"name": name, "input": arguments}:
            yield {"type": "tool_call", "id": content.get("id"), "name": name, "arguments": arguments}
        case {"call_id": call, "name": name, "arguments": arguments}:
            yield {"type": "tool_call", "id": call, "name": name, "arguments": arguments}
        case {"call_id": call, "output": result} | {"tool_use_id": call, "content": result}:
            yield _response(call, result)
        case dict():
            yield {"type": "other", **content}


def _response(call: Json, result: Json) -> dict[str, Json]:
    return {"type": "tool_call_response", "id": call, "response": result}
