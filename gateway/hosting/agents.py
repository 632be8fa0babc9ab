"""Serving a graph as an A2A agent. A task is a run, and a context is a thread."""

import contextlib
import functools
import uuid
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime

import msgspec

from sluiceway.conversation.values import Object, field
from sluiceway.gateway.a2a import errors
from sluiceway.gateway.a2a.dialects import PUSH_OPERATIONS, Operation, plain_state
from sluiceway.gateway.a2a.hops import check_hop
from sluiceway.gateway.a2a.parts import data_of, is_text, parts_of, photo_in, text_of
from sluiceway.gateway.a2a.progress import TERMINAL
from sluiceway.gateway.a2a.request import Request
from sluiceway.gateway.a2a.routes import HostedAgents
from sluiceway.gateway.a2a.task_lists import Page
from sluiceway.gateway.hosting import tasks as graph_tasks
from sluiceway.gateway.hosting.conversations import open_question
from sluiceway.gateway.hosting.runs import name_run
from sluiceway.gateway.hosting.task_stream import TaskStream, Work
from sluiceway.gateway.hosting.turns import pin_in
from sluiceway.gateway.http.wire import Http
from sluiceway.gateway.pipeline.limiting import Limiter
from sluiceway.graph.codec import fingerprint
from sluiceway.graph.execution.history import PHOTO
from sluiceway.graph.lifecycle.admission import thread_digest
from sluiceway.graph.runtime import Runtime
from sluiceway.graph.storage import runs
from sluiceway.graph.views import RunView
from sluiceway.policy.authority import Authority
from sluiceway.policy.identity import Caller
from sluiceway.store.errors import Refusal
from sluiceway.store.records.base import Json
from sluiceway.store.store import Store

RUNS_LISTED = 1000


@dataclass(frozen=True)
class GraphAgents(HostedAgents):
    runtime: Runtime
    store: Store
    authority: Authority
    limiter: Limiter

    def names(self) -> Sequence[str]:
        return self.runtime.names()

    def card(self, name: str, address: str) -> Object:
        return graph_tasks.graph_card(
            name, self.runtime.description(name), self.runtime.edits.runnable(name, None).label, address
        )

    async def serve(self, http: Http, caller: Caller, name: str, request: Request) -> None:
        await _Served(self, http, caller, name, request).serve()


class _Served:
    """One request to one graph."""

    def __init__(self, host: GraphAgents, http: Http, caller: Caller, graph: str, request: Request) -> None:
        self._host = host
        self._http = http
        self._runtime = host.runtime
        self._caller = caller
        self._graph = graph
        self._request = request
        self._dialect = request.dialect

    async def serve(self) -> None:
        request, operation = self._request, self._request.operation
        if operation in PUSH_OPERATIONS or request.push_configs():
            raise errors.no_push(self._graph)
        if operation is Operation.CARD:
            raise Refusal(400, "unsupported_operation", "A graph has no extended card.")
        if operation is Operation.LIST:
            return await self._reply(await self._list())
        if request.is_send:
            return await self._send()
        view = await self._find(request.task_id or "")
        if operation is Operation.SUBSCRIBE:
            _require_open(view, "unsupported_operation")
            follow = functools.partial(self._runtime.follow, self._caller, view.id)
            status = graph_tasks.status_of(view, self._dialect, "")
            return await TaskStream(self._http, request, view.thread, status).relay(follow)
        if operation is Operation.CANCEL:
            _require_open(view, "task_not_cancelable")
            view = await self._runtime.cancel(self._caller, view.id)
        return await self._reply(graph_tasks.task_of(view, self._dialect))

    async def _send(self) -> None:
        request, caller = self._request, self._caller
        await check_hop(self._host.authority, caller, self._graph)
        given, photos = _input_of(parts_of(request.message))
        thread = request.message.get("contextId") or next(
            (str(at[key]) for at, key in request.threads()), None
        )
        waiting = None
        if request.task_id:
            waiting = await self._find(request.task_id)
            _require_open(waiting, "unsupported_operation")
            if thread and thread != (waiting.thread or waiting.id):
                raise errors.invalid_params("The task is not of this context.")
            is_customer = isinstance(given, str) and not caller.approver
            if is_customer and waiting.thread and waiting.approvals and not open_question(waiting):
                thread = waiting.thread  # their words decide no approval, and are a new turn
                waiting = None
        elif thread and (view := await self._runtime.waiting_on_thread(caller, self._graph, thread)):
            waiting = view if open_question(view) else None  # some clients never send a task's id
        work: Work
        if waiting:
            work, thread = self._decision(waiting, given, photos), waiting.thread
        else:
            await self._host.limiter.check_before_run(caller)
            once = await self._repeat_key(thread, [given, *photos] if photos else given)
            thread = thread or str(uuid.UUID(once) if once else uuid.uuid4())
            inside = msgspec.structs.replace(caller, hops=(*caller.hops, self._graph))
            run = functools.partial(
                self._runtime.run, inside, self._graph, given, pin=pin_in(self._http.headers)
            )
            work = functools.partial(run, thread=thread, idempotency_key=once, photos=photos)
        if request.operation is Operation.STREAM:
            return await TaskStream(self._http, request, thread).relay(work)
        settings = request.params.get("configuration")
        view = await work(
            wait=not field(settings, "returnImmediately") and field(settings, "blocking") is not False
        )
        name_run(self._http, view)
        task = graph_tasks.task_of(view, self._dialect, text_of(parts_of(request.message)))
        return await self._reply(self._dialect.event("task", task))

    async def _repeat_key(self, thread: str | None, given: Json) -> str | None:
        """The same for a message that is sent again. Some clients give every message one id."""
        named = self._http.headers.get("idempotency-key") or self._request.message.get("messageId")
        caller, keys = self._caller, await self._host.store.keyring.of(self._caller.tenant)
        who = caller.key, caller.agents, caller.user_id, caller.run_id if caller.run_proven else None
        return (
            keys.digest("message", fingerprint((who, self._graph, named, thread, given))) if named else None
        )

    def _decision(self, view: RunView, given: Json, photos: list[str]) -> Work:
        decide = functools.partial(self._runtime.decide, self._caller, view.id)
        if not view.approvals:
            raise Refusal(400, "unsupported_operation", "This task is not waiting for input.")
        if isinstance(approve := field(given, "approve"), bool):
            pending = [each.id for each in view.approvals]
            if "approval" not in given and len(pending) > 1:
                raise errors.invalid_params(f"Say in `approval` which is meant: {', '.join(pending)}.")
            approval = str(given.get("approval", pending[0]))
            return functools.partial(decide, approval, approve=approve, answer=given.get("answer"))
        if question := open_question(view):
            return functools.partial(decide, question.id, answer=given, photos=photos)
        raise errors.invalid_params(
            'This task waits for an approver to send the data {"approve": true} or false.'
        )

    async def _list(self) -> Object:
        store, tenant, params = self._host.store, self._caller.tenant, self._request.params
        keys, where, found = await store.keyring.of(tenant), "graph = ?", dict[str, tuple[float, RunView]]()
        page = Page(self._request, keys, self._graph)
        values: list[object] = [self._graph]
        if page.start:
            moment, run_id = page.start.split(" ", 1)
            where += " AND (updated_at, id) < (?, ?)"
            values += float(moment), run_id
        if context := params.get("contextId"):
            where += " AND thread = ?"
            values.append(thread_digest(keys, self._graph, context))
        if after := params.get("statusTimestampAfter"):
            where += " AND updated_at >= ?"
            values.append(_moment(after))
        where += f" ORDER BY updated_at DESC, id DESC LIMIT {RUNS_LISTED}"
        for row in (rows := await store.db.scan(lambda tx: runs.select(tx, tenant, where, *values))):
            with contextlib.suppress(Refusal):  # another end user's, or a newer release's
                view = await self._find(row.id)
                wanted = plain_state(params.get("status") or "unspecified")
                if wanted in ("unspecified", graph_tasks.state_of(view)):
                    found[view.id] = row.updated_at, view
        unread = f"{rows[-1].updated_at!r} {rows[-1].id}" if len(rows) == RUNS_LISTED else None
        picked = page.pick({task_id: at for task_id, (at, _) in found.items()}, unread)
        tasks = [graph_tasks.task_of(found[each][1], self._dialect) for each in picked]
        for task in tasks if params.get("includeArtifacts") not in (True, "true") else ():
            task.pop("artifacts", None)
        return page.result(tasks)

    async def _find(self, task_id: str) -> RunView:
        try:
            if (view := await self._runtime.get(self._caller, task_id)).graph == self._graph:
                return view
        except Refusal as refusal:
            if refusal.status != 404:
                raise
        raise errors.task_not_found()

    async def _reply(self, result: Object) -> None:
        await self._http.reply(self._request.answer(result))


def _input_of(parts: list[Object]) -> tuple[Json, list[str]]:
    """The input and its photos. A lone data part is the input as it is, and anything else is text."""
    if not parts:
        raise errors.invalid_params("The message has no parts.")
    photos = list(filter(None, map(photo_in, parts)))
    parts = [part for part in parts if not photo_in(part)] or [{"text": PHOTO}]
    if not all(is_text(part) or "data" in part for part in parts):
        raise Refusal(
            400, "content_type_not_supported", "A graph takes text, data and images, and no other files."
        )
    return data_of(parts[0]) if len(parts) == 1 and not is_text(parts[0]) else text_of(parts), photos


def _moment(given: Json) -> float:
    with contextlib.suppress(TypeError, ValueError):
        if (moment := datetime.fromisoformat(given)).tzinfo:
            return moment.timestamp()
    raise errors.invalid_params("`statusTimestampAfter` must be a time such as 2027-01-31T09:30:00Z.")


def _require_open(view: RunView, code: str) -> None:
    if (state := graph_tasks.state_of(view)) in TERMINAL:
        raise Refusal(400, code, f"This task is {state}.")
