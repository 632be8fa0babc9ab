"""The routes of graph runs."""

import functools
from collections.abc import Awaitable, Callable
from decimal import Decimal
from typing import TypeVar
from urllib.parse import parse_qsl

import msgspec

from sluiceway.conversation.values import Object
from sluiceway.gateway.hosting.conversations import Repeat
from sluiceway.gateway.hosting.turns import THREAD_HEADER, pin_in, thread_named
from sluiceway.gateway.http.errors import openai_error
from sluiceway.gateway.http.json import parse_object
from sluiceway.gateway.http.routing import route
from sluiceway.gateway.http.sse import json_event
from sluiceway.gateway.http.streams import EventStream
from sluiceway.gateway.http.wire import Http
from sluiceway.gateway.pipeline.limiting import Limiter
from sluiceway.graph.runtime import Runtime
from sluiceway.graph.views import Event, RunView, Started, ThreadView, TurnView
from sluiceway.metering.charges import added_charges
from sluiceway.policy.identity import Caller
from sluiceway.store.errors import Refusal, bad_request
from sluiceway.store.records.base import Json

LISTED = 100
PATHS = "A run has the paths /v1/runs/ID, /v1/runs/ID/approvals/APPROVAL and /v1/runs/ID/cancel."


class Delivery(msgspec.Struct, kw_only=True, forbid_unknown_fields=True):
    stream: bool | None = False
    wait: bool = True

    def __post_init__(self) -> None:
        if self.stream and not self.wait:
            raise ValueError("`stream` needs `wait`")


class NewRun(Delivery, kw_only=True):
    graph: str
    input: Json
    thread: str | None = None
    version: str | None = None
    photos: list[str] = []


class Decision(Delivery, kw_only=True):
    approve: bool | None = None
    answer: Json = None
    photos: list[str] = []


Body = TypeVar("Body", bound=msgspec.Struct)


@route("/v1/runs", "GET", "POST")
async def all_runs(http: Http, runtime: Runtime, limiter: Limiter) -> None:
    """Starts a graph's run, or lists the runs that wait for a person.

    - `POST` with `{graph, input, thread?, photos?, version?}` starts a run, and answers when it ends or
      pauses. `version` must be a live one.
    - `GET` with `?status=waiting` returns the 100 runs that have waited longest, as `{data: [run, …]}`.
      It needs an approver's key.
    """
    await (_list_waiting(http, runtime) if http.method == "GET" else _start(http, runtime, limiter))


async def _list_waiting(http: Http, runtime: Runtime) -> None:
    caller = await http.identify()
    if dict(parse_qsl(http.query)) != {"status": "waiting"}:
        raise bad_request("Only /v1/runs?status=waiting is listed here. `sluiceway runs` has the rest.")
    await http.reply({"data": [shown(http, each) for each in await runtime.waiting(caller, LISTED)]})


async def _start(http: Http, runtime: Runtime, limiter: Limiter) -> None:
    caller = await http.identify()
    await limiter.check_before_run(caller)
    asked, repeat = await body_of(http, NewRun), repeat_of(http)
    work = functools.partial(
        runtime.run,
        caller,
        asked.graph,
        asked.input,
        thread=asked.thread
        or await thread_named(runtime, caller, asked.graph, http.headers.get(THREAD_HEADER)),
        idempotency_key=repeat.idempotency_key,
        photos=asked.photos,
        pin=asked.version or pin_in(http.headers),
        retry=repeat.is_retry,
        wait=asked.wait,
    )
    await _deliver(http, work, bool(asked.stream))


# One route for all, because a caller's own run id may hold a slash.
@route("/v1/runs/{rest:path}", "GET", "POST")
async def about_run(http: Http, runtime: Runtime) -> None:
    """Reads, resumes or cancels a run.

    - `GET /v1/runs/ID` returns the run. `?wait=true` waits until it ends or pauses, and `?stream=true`
      streams its events.
    - `POST /v1/runs/ID/approvals/APPROVAL` with `{approve: true}` or `{approve: false}` decides an
      approval, and needs an approver's key. `answer` adds a note, or corrects a tool's arguments.
      The model reads a rejection's note, so it may reach the customer.
    - The same request with only `{answer}` answers a question, with any key that may see the run.
    - `POST /v1/runs/ID/cancel` stops the run and its calls.
    """
    caller = await http.identify(may_finish_work=True)
    match http.method, http.segments()[2:]:
        case "GET", [run]:
            query = dict(parse_qsl(http.query))
            stream, wait = (query.get(name) in ("true", "1") for name in ("stream", "wait"))
            if stream or wait:
                await _deliver(http, functools.partial(runtime.follow, caller, run), stream)
            else:
                await _reply(http, await runtime.get(caller, run))
        case "POST", [run, "approvals", approval]:
            await decide_on_run(http, runtime, caller, run, approval)
        case "POST", [run, "cancel"]:
            await _reply(http, await runtime.cancel(caller, run))
        case _, [_] | [_, "approvals", _] | [_, "cancel"]:
            allowed = http.reply_headers["allow"] = "GET" if http.method == "POST" else "POST"
            raise Refusal(405, "method_not_allowed", f"This path takes {allowed}.")
        case _:
            raise Refusal(404, "unknown_path", PATHS)


async def decide_on_run(http: Http, runtime: Runtime, caller: Caller, run: str, approval: str) -> None:
    given = await body_of(http, Decision)
    work = functools.partial(
        runtime.decide,
        caller,
        run,
        approval,
        approve=given.approve,
        answer=given.answer,
        photos=given.photos,
        wait=given.wait,
    )
    await _deliver(http, work, bool(given.stream))


def repeat_of(http: Http) -> Repeat:
    """The OpenAI and Anthropic SDKs retry by themselves, with a count and no idempotency key."""
    count = http.headers.get("x-stainless-retry-count", "0")
    return Repeat(http.headers.get("idempotency-key") or None, count.isdigit() and count != "0")


def name_run(http: Http, run: RunView | Started) -> None:
    http.reply_headers |= {"x-sluiceway-run": run.run_id, "x-sluiceway-call": run.id}


def shown(http: Http, view: RunView | ThreadView | TurnView) -> Object:
    """A tenant that is billed gets its charge in place of the cost."""
    assert http.caller
    fields: Object = msgspec.to_builtins(view)
    del fields["cost_usd"], fields["charges"]
    if not (billing := http.server.authority.policy(http.caller.tenant).billing):
        return fields | {"cost_usd": float(view.cost_usd)}
    charges = added_charges([(view.charges, view.cost_usd)]) or {billing.currency: Decimal(0)}
    amounts = {currency: float(amount) for currency, amount in charges.items()}
    if len(amounts) > 1:
        return fields | {"charge": None, "currency": None, "charges": amounts}
    [(currency, amount)] = amounts.items()
    return fields | {"charge": amount, "currency": currency}


async def body_of(http: Http, kind: type[Body]) -> Body:
    try:
        return msgspec.convert(parse_object(await http.body()), kind)
    except msgspec.ValidationError as error:
        fields = ", ".join(sorted(kind.__struct_fields__))
        raise bad_request(f"The body does not fit: {str(error)[:200]}. Its fields are {fields}.") from None


async def _deliver(http: Http, work: Callable[..., Awaitable[RunView]], stream: bool) -> None:
    """A caller who hangs up stops waiting. The run goes on."""
    with http.until_disconnect():
        await (_stream(http, work) if stream else _reply(http, await work()))


async def _reply(http: Http, view: RunView) -> None:
    name_run(http, view)
    await http.reply(shown(http, view))


async def _stream(http: Http, work: Callable[..., Awaitable[RunView]]) -> None:
    stream = EventStream(http, b"", lambda refusal: _event({"type": "error"} | openai_error(refusal)))

    async def listen(event: Event) -> None:
        if isinstance(event, Started):
            name_run(http, event)
        await stream.send(_event(msgspec.to_builtins(event)))

    async with stream.running():
        await stream.send(_event({"type": "run"} | shown(http, await work(listen=listen))))


def _event(data: Object) -> bytes:
    return json_event(data, data["type"])


ROUTES = [all_runs, about_run]
