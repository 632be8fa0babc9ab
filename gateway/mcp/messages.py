"""MCP's JSON-RPC messages, the headers that mirror them, and its errors."""

import base64
from collections.abc import Iterator
from dataclasses import dataclass, field

import msgspec
from multidict import CIMultiDict, MultiMapping

from sluiceway.conversation.values import Object, string
from sluiceway.gateway.http.json import parse
from sluiceway.store.errors import Refusal, bad_request
from sluiceway.store.records.base import Json

CALL = "tools/call"
LIST = "tools/list"
DISCOVER = "server/discover"
INITIALIZE = "initialize"
INITIALIZED = "notifications/initialized"
CANCELLED = "notifications/cancelled"
LISTEN = "subscriptions/listen"
TASK_METHODS = ("tasks/get", "tasks/result", "tasks/update", "tasks/cancel")

SESSION_HEADER = "mcp-session-id"
VERSION_HEADER = "mcp-protocol-version"
VERSION_KEY = "io.modelcontextprotocol/protocolVersion"
CAPABILITIES_KEY = "io.modelcontextprotocol/clientCapabilities"
ERROR_KEY = "dev.sluiceway/error"
FIRST_STATELESS = "2026-07-28"
"""From this revision on there are no sessions. Revisions are dates, so they compare as text."""
LAST_WITH_SESSIONS = "2025-11-25"
GATEWAY_INFO = {"name": "sluiceway", "version": "1"}

METHOD_NOT_FOUND = -32601
_CODES = {
    "invalid_request": -32600,
    "invalid_params": -32602,
    "header_mismatch": -32020,
    "method_not_found": METHOD_NOT_FOUND,
}
_REFUSED = -32000
_NAMED_BY = {CALL: "name", "prompts/get": "name", "resources/read": "uri"} | dict.fromkeys(
    TASK_METHODS, "taskId"
)
_ENVELOPE = ("jsonrpc", "id", "method", "params", "result", "error")


@dataclass(slots=True)
class Message:
    """What a client sends: a request, a notification or an answer. GET and DELETE have no body."""

    verb: str = "POST"
    body: Object = field(default_factory=dict)

    @property
    def method(self) -> str:
        return str(self.body.get("method", ""))

    @property
    def id(self) -> Json:
        return self.body.get("id")

    @property
    def params(self) -> Object:
        return self.body.get("params") or {}

    @property
    def meta(self) -> Object:
        return self.params.get("_meta") or {}

    @property
    def is_request(self) -> bool:
        return "method" in self.body and "id" in self.body

    @property
    def finishes_work(self) -> bool:
        """The SDK lists the tools after a call, to check its result, and drops the result if that fails."""
        if not self.is_request:
            return self.verb != "GET"
        is_answer = "inputResponses" in self.params or "requestState" in self.params
        return is_answer or self.method in (LIST, "ping", *TASK_METHODS)

    @property
    def name(self) -> str | None:
        """The tool, prompt, resource or task that it is about."""
        return string(self.params, _NAMED_BY[self.method]) if self.method in _NAMED_BY else None

    def encoded(self) -> bytes | None:
        """Never the caller's own bytes, in which a repeated key could mean something else to the server."""
        return msgspec.json.encode(self.body) if self.body else None


def request(id_: Json, method: str, params: Object) -> Message:
    return Message(body={"jsonrpc": "2.0", "id": id_, "method": method, "params": params})


def notification(method: str, **params: Json) -> Message:
    return Message(body={"jsonrpc": "2.0", "method": method, "params": params})


def read_message(raw: bytes) -> Message:
    body = parse(raw)
    if not isinstance(body, dict):
        raise bad_request("The body must be one JSON-RPC message. Batches are not supported.")
    return Message(body={key: body[key] for key in _ENVELOPE if key in body})


def check(message: Message, headers: MultiMapping[str]) -> None:
    """Rights are checked on the body, so nothing may let a server read it another way."""
    body, params = message.body, message.params
    is_answer = "id" in body and ("result" in body or "error" in body)
    if body.get("jsonrpc") != "2.0" or not (string(body, "method") if "method" in body else is_answer):
        raise bad_request("The body is not a JSON-RPC 2.0 message.")
    is_notification = message.method.startswith("notifications/")
    if "method" in body and ("id" in body if is_notification else type(message.id) not in (str, int)):
        raise bad_request("A request needs a string or an integer as its `id`, and a notification has none.")
    if not (isinstance(params, dict) and isinstance(message.meta, dict)):
        raise invalid_params("`params` and its `_meta` must be objects.")
    if len({key.casefold() for key in params}) < len(params):  # Go's decoder ignores letter case
        raise invalid_params("`params` has keys that differ only in letter case.")
    if VERSION_KEY in message.meta and message.method == "tasks/result":
        raise Refusal(404, "method_not_found", "This revision has no tasks/result. Poll with tasks/get.")
    if message.method in _NAMED_BY and not message.name:
        raise invalid_params(f"{message.method} needs `{_NAMED_BY[message.method]}`.")
    if message.method == CALL and not isinstance(params.get("arguments") or {}, dict):
        raise invalid_params("`arguments` must be an object.")
    for header, value in ("mcp-method", message.method), ("mcp-name", message.name):
        if value and any(each.strip() not in _spellings(value) for each in headers.getall(header, ())):
            raise Refusal(400, "header_mismatch", f"The header {header} does not match the body.")


def check_stateless(message: Message, headers: MultiMapping[str]) -> None:
    """What an HTTP server asks of a request in the stateless revisions."""
    if not {VERSION_KEY, CAPABILITIES_KEY} <= message.meta.keys():
        raise invalid_params(f"This revision needs {VERSION_KEY} and {CAPABILITIES_KEY} in `_meta`.")
    is_named = "mcp-method" in headers and ("mcp-name" in headers or not message.name)
    if not is_named or headers.get(VERSION_HEADER) != message.meta[VERSION_KEY]:
        raise Refusal(400, "header_mismatch", "The headers must repeat the body's version, method and name.")
    if message.method == INITIALIZE:
        raise Refusal(404, "method_not_found", "This revision has no initialize.")


def version_of(message: Message, headers: MultiMapping[str]) -> str:
    """The specification takes a request that names none to be of the first streamable revision."""
    return string(message.meta, VERSION_KEY) or headers.get(VERSION_HEADER) or "2025-03-26"


def passed_headers(headers: MultiMapping[str]) -> CIMultiDict[str]:
    names = VERSION_HEADER, "mcp-method", "mcp-name", "mcp-param-"
    return CIMultiDict([(name, value) for name, value in headers.items() if name.lower().startswith(names)])


def mirror(headers: CIMultiDict[str], before: Json, after: Json) -> None:
    """Headers repeat some of the body's values, so they follow when those are masked or restored."""
    changed = {each: header_value(new) for old, new in _changes(before, after) for each in _spellings(old)}
    for name, value in list(headers.items()):
        if value.strip() in changed:
            headers[name] = changed[value.strip()]


def header_value(text: str) -> str:
    is_plain = text.isascii() and text.isprintable() and text == text.strip() and text[:2] != "=?"
    return text if is_plain else _spellings(text)[1]


def _spellings(text: str) -> tuple[str, str]:
    return text, f"=?base64?{base64.b64encode(text.encode()).decode()}?="


def _changes(before: Json, after: Json) -> Iterator[tuple[str, str]]:
    if isinstance(before, dict) and isinstance(after, dict):
        for key in before.keys() & after.keys():
            yield from _changes(before[key], after[key])
    elif before != after and isinstance(before, (str, int)):
        yield str(before), str(after)


def cancelled() -> Refusal:
    return Refusal(499, "cancelled", "The client cancelled the request.")


def invalid_params(message: str) -> Refusal:
    return Refusal(400, "invalid_params", message)


def answer(id_: Json, result: Json) -> Object:
    return {"jsonrpc": "2.0", "id": id_, "result": result}


def error(id_: Json, code: int, message: str, **more: Json) -> Object:
    return {"jsonrpc": "2.0", "id": id_, "error": {"code": code, "message": message, **more}}


def protocol_error(refusal: Refusal, message: Message) -> Object:
    id_ = message.id if message.is_request and type(message.id) in (str, int) else None
    return error(id_, _CODES.get(refusal.code, _REFUSED), refusal.message, data={"code": refusal.code})


def is_for_model(refusal: Refusal, message: Message) -> bool:
    """A model is shown a tool's error, and may never see the protocol's. The rest are for the client."""
    return message.method == CALL and refusal.status not in (400, 401, 404, 503)


def worded(refusal: Refusal, message: Message) -> Object:
    if not is_for_model(refusal, message):
        return protocol_error(refusal, message)
    result = {
        "content": [{"type": "text", "text": refusal.message}],
        "isError": True,
        "_meta": {ERROR_KEY: refusal.code},
    }
    return answer(message.id, result | {"resultType": "complete"} if VERSION_KEY in message.meta else result)
