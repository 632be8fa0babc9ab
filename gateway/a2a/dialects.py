"""A2A's operations, and how its versions and bindings spell them."""

from enum import Enum
from typing import NamedTuple

from sluiceway.conversation.values import Object
from sluiceway.store.records.base import Json

JSONRPC, REST = "JSONRPC", "HTTP+JSON"


class Operation(Enum):
    """Its JSON-RPC methods in 1.0 and 0.3, and its REST verb and path."""

    SEND = "SendMessage", "message/send", "POST", "message:send"
    STREAM = "SendStreamingMessage", "message/stream", "POST", "message:stream"
    CANCEL = "CancelTask", "tasks/cancel", "POST", "tasks/{task}:cancel"
    SUBSCRIBE = "SubscribeToTask", "tasks/resubscribe", "POST", "tasks/{task}:subscribe"
    GET = "GetTask", "tasks/get", "GET", "tasks/{task}"
    LIST = "ListTasks", None, "GET", "tasks"
    SET_PUSH = (
        "CreateTaskPushNotificationConfig",
        "tasks/pushNotificationConfig/set",
        "POST",
        "tasks/{task}/pushNotificationConfigs",
    )
    GET_PUSH = (
        "GetTaskPushNotificationConfig",
        "tasks/pushNotificationConfig/get",
        "GET",
        "tasks/{task}/pushNotificationConfigs/{config}",
    )
    LIST_PUSH = (
        "ListTaskPushNotificationConfigs",
        "tasks/pushNotificationConfig/list",
        "GET",
        "tasks/{task}/pushNotificationConfigs",
    )
    DELETE_PUSH = (
        "DeleteTaskPushNotificationConfig",
        "tasks/pushNotificationConfig/delete",
        "DELETE",
        "tasks/{task}/pushNotificationConfigs/{config}",
    )
    CARD = "GetExtendedAgentCard", "agent/getAuthenticatedExtendedCard", "GET", "extendedAgentCard"

    def __init__(self, method: str, legacy_method: str | None, verb: str, path: str) -> None:
        self.method = method
        self.legacy_method = legacy_method
        self.verb = verb
        self.path = path


SENDS = (Operation.SEND, Operation.STREAM)
PUSH_OPERATIONS = (Operation.SET_PUSH, Operation.GET_PUSH, Operation.LIST_PUSH, Operation.DELETE_PUSH)


class Dialect(NamedTuple):
    """0.3 stands for 0.2.5 too. Its REST binding has protobuf's JSON, as all of 1.0 has."""

    binding: str = JSONRPC
    legacy: bool = False

    @property
    def version(self) -> str:
        return "0.3" if self.legacy else "1.0"

    @property
    def has_kinds(self) -> bool:
        """Objects carry a `kind` tag, where the other dialects wrap them in a field."""
        return self.legacy and self.binding == JSONRPC

    def path(self, operation: Operation) -> str:
        if not self.legacy:
            return operation.path
        return "v1/card" if operation is Operation.CARD else f"v1/{operation.path}"

    def result_in(self, body: Object) -> Json:
        return body.get("result") if self.binding == JSONRPC else body

    def task_key(self, operation: Operation) -> str:
        """The JSON-RPC parameter that names the task."""
        by_task_id = PUSH_OPERATIONS[:1] if self.legacy else PUSH_OPERATIONS
        return "taskId" if operation in by_task_id else "id"

    def part(self, value: Json) -> Object:
        """Text, or any other JSON value as data."""
        if isinstance(value, str):
            return self._tagged("text", {"text": value})
        if not self.legacy:
            return {"data": value}
        data = value if isinstance(value, dict) else {"value": value}  # 0.3 takes only objects
        return {"kind": "data", "data": data} if self.has_kinds else {"data": {"data": data}}

    def message(self, message_id: str, role: str, values: list[Json], **ids: str | None) -> Object:
        key = "content" if self.legacy and not self.has_kinds else "parts"
        spelt = role if self.has_kinds else f"ROLE_{role.upper()}"
        fields = {"messageId": message_id, "role": spelt, key: [self.part(each) for each in values]}
        return self._tagged("message", fields | {name: value for name, value in ids.items() if value})

    def state(self, state: str) -> str:
        if self.has_kinds:
            return state
        spelt = "cancelled" if self.legacy and state == "canceled" else state
        return "TASK_STATE_" + spelt.upper().replace("-", "_")

    def task(self, fields: Object) -> Object:
        return self._tagged("task", fields)

    def event(self, kind: str, fields: Object) -> Object:
        """`kind` is task, statusUpdate or artifactUpdate."""
        return self._tagged(kind.replace("Update", "-update"), fields) if self.has_kinds else {kind: fields}

    def _tagged(self, kind: str, fields: Object) -> Object:
        return {"kind": kind} | fields if self.has_kinds else fields


def plain_state(spelt: Json) -> str:
    """A task's state in any dialect, as 0.3's JSON-RPC spells it."""
    state = str(spelt).removeprefix("TASK_STATE_").lower().replace("_", "-")
    return "canceled" if state == "cancelled" else state
