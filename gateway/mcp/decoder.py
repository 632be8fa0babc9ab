"""Following a server's reply on its way to the client."""

from collections.abc import Callable, Sequence

import msgspec

from sluiceway.conversation.replies import Delta
from sluiceway.conversation.values import Object, field, objects, string
from sluiceway.gateway.mcp.messages import CALL
from sluiceway.gateway.mcp.transport import Exchange
from sluiceway.gateway.pipeline.contract import Decoder
from sluiceway.gateway.upstreams.client import UpstreamFailure
from sluiceway.store.records.base import Json


class McpDecoder(Decoder):
    def __init__(self, exchange: Exchange, tool: str | None, seal_state: Callable[[str], str]) -> None:
        self.result: Object = {}
        self.task_id: str | None = None
        """Set where the answer is a task, whose result has to be polled for."""
        self._exchange, self._tool, self._seal_state = exchange, tool, seal_state
        self._failure: Json = None

    @property
    def asks_for_input(self) -> bool:
        return self.result.get("resultType") == "input_required"

    def read_body(self, body: Object) -> None:
        if self._exchange.message.is_request:
            if "result" not in body and "error" not in body:
                raise self._malformed()
            self._read_answer(body)

    def read_event(self, event: Object) -> Sequence[Delta] | None:
        message = self._exchange.message
        if "result" not in event and "error" not in event:
            return ()
        if self.has_ended or not message.is_request or event.get("id") not in (message.id, None):
            return None  # an answer to another request has passed none of that request's checks
        self._read_answer(event)
        self.has_ended = True
        return ()

    def read_other(self, data: bytes, is_whole_body: bool) -> None:
        if self._exchange.message.is_request if is_whole_body else data.strip()[:1] == b"[":
            raise self._malformed()

    def is_whole(self) -> bool:
        return self.has_ended or self._exchange.is_listening or self._exchange.can_resume

    def messages(self) -> list[Json]:
        if self._failure:
            return [{"role": "error", "content": self._failure}]
        if not self.result or self.task_id or self._outcome().get("status") == "working":
            return []
        said = {"role": "tool", "content": text_of(self._outcome())}
        return [said | {"name": self._tool} if self._tool else said]

    def rewrite(self, value: Object) -> bool:
        if not self.result or value.get("result") is not self.result:
            return False
        changes = {}
        if self.result.get("cacheScope") == "public":  # what a caller sees depends on its key
            changes["cacheScope"] = "private"
        if isinstance(state := self.result.get("requestState"), str):
            changes["requestState"] = self._seal_state(state)
        if changes:
            value["result"] = self.result | changes
        return bool(changes)

    def _read_answer(self, message: Object) -> None:
        if message.get("error") is not None:
            self.error, self._failure = "rpc_error", message["error"]
            return
        if not isinstance(result := message.get("result"), dict):
            raise self._malformed()
        self.result = result
        if self._exchange.message.method == CALL:
            self.task_id = string(result, "task", "taskId") or string(result, "taskId")
            self.needs_authorizing = self.task_id is not None
        if self._outcome().get("isError") is True:
            self.error = "tool_error"

    def _outcome(self) -> Object:
        """A 2026 task holds its tool's result."""
        inner = self.result.get("result")
        return inner if "taskId" in self.result and isinstance(inner, dict) else self.result

    def _malformed(self) -> UpstreamFailure:
        message = f"`{self._exchange.server}` did not answer in MCP. Check its URL."
        return UpstreamFailure(502, "upstream_broken", message)


def text_of(result: Object) -> str:
    """A result as a model or a person would read it. Images and other bytes are only named."""
    prompt = [each.get("content") for each in objects(result.get("messages"))]
    blocks = [*objects(result.get("content")), *objects(result.get("contents")), *objects(prompt)]
    if blocks:
        return "\n".join(map(_block_text, blocks))
    rest = result.get("structuredContent", result.get("inputRequests", result.get("status")))
    return rest if isinstance(rest, str) else "" if rest is None else msgspec.json.encode(rest).decode()


def _block_text(block: Object) -> str:
    for text in block.get("text"), field(block, "resource", "text"):
        if isinstance(text, str):
            return text
    return f"[{string(block, 'uri') or string(block, 'resource', 'uri') or block.get('type')}]"
