"""Listing tasks. An agent lists every tenant's, so the gateway builds the pages and the totals itself."""

import base64
import contextlib
from collections.abc import Mapping
from datetime import datetime

import msgspec

from sluiceway.conversation.values import Object, objects, string
from sluiceway.gateway.a2a.call import AgentCall
from sluiceway.gateway.a2a.conversations import AgentConversation
from sluiceway.gateway.a2a.errors import invalid_params, malformed
from sluiceway.gateway.a2a.parts import mend, parts_of
from sluiceway.gateway.a2a.progress import either
from sluiceway.gateway.a2a.proxy import AgentProxy
from sluiceway.gateway.a2a.request import Request
from sluiceway.gateway.pipeline.contract import Sink
from sluiceway.gateway.pipeline.restoring import restore
from sluiceway.gateway.pipeline.sinks import Gatherer
from sluiceway.policy.identity import Caller
from sluiceway.store.records.base import Json
from sluiceway.store.sealing import BrokenSeal, TenantKeys

USUAL_PAGE = 50
LARGEST_PAGE = 100
PAGES_READ = 100


class _Place(msgspec.Struct, array_like=True):
    """Where a listing goes on. It is sealed, since an agent's own token may name another tenant's task."""

    start: str = ""
    """One request reads only a stretch of a long list. This is the list's own token for it."""
    earlier: int = 0
    """How many of the caller's tasks lie before that stretch."""
    after: tuple[float, str] | None = None


class Page:
    """The newest tasks come first. A token is a place in that order, so it outlives any change to a task."""

    def __init__(self, request: Request, keys: TenantKeys, agent: str) -> None:
        size = str(request.params.pop("pageSize", USUAL_PAGE))
        if not (size.isdecimal() and len(size) < 4 and 0 < int(size) <= LARGEST_PAGE):
            raise invalid_params(f"`pageSize` must be from 1 to {LARGEST_PAGE}.")
        self._size, self._keys, self._agent, self._place = int(size), keys, agent, _Place()
        self._next, self._total = "", 0
        if token := request.params.pop("pageToken", None):
            try:
                opened = keys.unseal(base64.urlsafe_b64decode(token), "task list", agent)
                self._place = msgspec.json.decode(opened, type=_Place)
            except (BrokenSeal, ValueError, TypeError):
                raise invalid_params("`pageToken` is not one from this listing.") from None
        self.start = self._place.start

    def pick(self, updated: Mapping[str, float], unread: str | None) -> list[str]:
        """The ids on this page, out of the caller's tasks and when each last changed.

        `unread` is the `start` of the rest of the list, if these are not all.
        """
        place, places = self._place, sorted(((at, task_id) for task_id, at in updated.items()), reverse=True)
        later = [each for each in places if place.after is None or each < place.after]
        self._total = place.earlier + len(places)
        if len(later) > self._size:
            self._go_on(_Place(place.start, place.earlier, later[self._size - 1]))
        elif unread:
            self._go_on(_Place(unread, self._total))
        return [task_id for _, task_id in later[: self._size]]

    def result(self, tasks: list[Json]) -> Object:
        return {"tasks": tasks, "nextPageToken": self._next, "pageSize": self._size, "totalSize": self._total}

    def _go_on(self, place: _Place) -> None:
        sealed = self._keys.seal(msgspec.json.encode(place), "task list", self._agent)
        self._next = base64.urlsafe_b64encode(sealed).decode()


async def list_tasks(proxy: AgentProxy, caller: Caller, call: AgentCall, sink: Sink) -> None:
    request, name = call.parsed, call.callee.name
    page, bodies = Page(request, await proxy.core.store.keyring.of(caller.tenant), name), list[Object]()
    if page.start:
        request.params["pageToken"] = page.start
    tasks: dict[str, tuple[AgentConversation, Object]] = {}

    async def take(body: Object) -> None:
        bodies.append(body)

    request.params["pageSize"], reply = LARGEST_PAGE, Gatherer(take)
    for _ in range(PAGES_READ):
        if (await proxy.call(caller, call, reply)).error:
            return await _send(sink, reply, bodies[-1])
        body = bodies.pop() if bodies else {}
        if not isinstance(result := request.dialect.result_in(body), dict):
            raise malformed(name)
        listed = {str(each.get("id")): each for each in objects(result.get("tasks"))}
        own = await proxy.conversations.of_tasks(caller, name, list(listed))
        tasks |= {task_id: (conversation, listed[task_id]) for task_id, conversation in own.items()}
        request.params["pageToken"], call.skips_rate_limits = string(either(result, "nextPageToken")), True
        if not request.params["pageToken"]:
            break
    updated = {task_id: _updated(task) for task_id, (_, task) in tasks.items()}
    picked = page.pick(updated, request.params["pageToken"])
    shown = [await _shown(proxy, caller, *tasks[task_id]) for task_id in picked]
    return await _send(sink, reply, request.answer(page.result(shown)))


def _updated(task: Object) -> float:
    with contextlib.suppress(ValueError, OverflowError):
        return datetime.fromisoformat(string(task, "status", "timestamp") or "").timestamp()
    return 0


async def _shown(proxy: AgentProxy, caller: Caller, conversation: AgentConversation, task: Object) -> Json:
    conversation.restore_ids(task)
    for artifact in objects(task.get("artifacts")):
        mend(parts_of(artifact))
    scope = await proxy.core.authority.scope(msgspec.structs.replace(caller, thread=conversation.thread))
    restorer = await proxy.core.redactor.restorer(scope)
    return restore(task, restorer, wants_json=False) if restorer else task


async def _send(sink: Sink, like: Gatherer, body: Json) -> None:
    data = msgspec.json.encode(body)
    await sink.start(like.status, like.headers | {"content-length": str(len(data))})
    await sink.send(data)
