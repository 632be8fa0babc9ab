"""Reading a model's reply, and writing the messages that answer it."""

from typing import NamedTuple

import msgspec

from sluiceway.graph.calls import ModelReply
from sluiceway.graph.codec import as_text
from sluiceway.graph.execution.frame import Message
from sluiceway.store.records.base import Json


class FunctionCall(NamedTuple):
    id: str
    name: str
    arguments: str

    def argument(self, name: str) -> Json:
        """None where the model left it out, or wrote no valid JSON."""
        try:
            arguments = msgspec.json.decode(self.arguments)
        except msgspec.DecodeError:
            return None
        return arguments.get(name) if isinstance(arguments, dict) else None

    def answered(self, result: object) -> Message:
        return {"role": "tool", "tool_call_id": self.id, "content": as_text(result)}


def function_calls(reply: ModelReply) -> list[FunctionCall]:
    calls = [(call.get("id"), call.get("function") or {}) for call in reply.message.get("tool_calls") or ()]
    return [
        FunctionCall(id_ or "", function.get("name") or "", as_text(function.get("arguments") or "{}"))
        for id_, function in calls
    ]


def text_of(reply: ModelReply) -> str:
    content = reply.message.get("content") or reply.message.get("refusal") or ""
    return content if isinstance(content, str) else "".join(part.get("text", "") for part in content)


def opening(instruction: str, earlier: list[Message], task: Json) -> list[Message]:
    system = [{"role": "system", "content": instruction}] if instruction else []
    return [*system, *earlier, {"role": "user", "content": as_text(task)}]
