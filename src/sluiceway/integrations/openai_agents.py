"""Tagging each call of the OpenAI Agents SDK with its run and agent. Needs the `openai-agents` extra.

await Runner.run(agent, text, run_config=tagged(user="u-17"))
"""

import dataclasses
import inspect
import json
from contextvars import ContextVar
from typing import Any
from weakref import WeakKeyDictionary

from agents import RunConfig
from agents.run_config import CallModelData, ModelInputData
from agents.tracing import Span, Trace, get_current_span, get_current_trace

from sluiceway.integrations.tagging import (
    LONGEST_NAME,
    Tagged,
    gateway_url,
    hops_header,
    tag_from,
    tag_headers,
)
from sluiceway.store.errors import SluicewayError
from sluiceway.store.records.base import new_id

__all__ = ["tagged"]


@dataclasses.dataclass
class _Run:
    id: str
    user: str | None
    resumes: bool = False
    """It goes on after an approval. The gateway knows its real id and earlier hops by its tool calls' ids."""
    hops: list[str] = dataclasses.field(default_factory=list)
    paths: dict[str, tuple[str, ...]] = dataclasses.field(default_factory=dict)
    """Each agent's latest path: the agents that called it as a tool, then itself."""


@dataclasses.dataclass(frozen=True)
class _Call:
    invocation: Span[Any] | Trace | None
    run: _Run
    path: tuple[str, ...]
    tagged: Tagged


_runs: WeakKeyDictionary[Span[Any] | Trace, dict[tuple[str | None, str | None], _Run]] = WeakKeyDictionary()
"""For each outermost `Runner.run`, its runs by the id and the end user that they were given."""
_call: ContextVar[_Call | None] = ContextVar("sluiceway_agents_call", default=None)


def tagged(
    config: RunConfig | None = None,
    *,
    url: str | None = None,
    user: str | None = None,
    run: str | None = None,
    upload_traces: bool = False,
) -> RunConfig:
    """A copy of `config` that tags calls. It may serve many runs. Each gets an id, unless `run` is set.

    It also turns off the SDK's own traces, which go to OpenAI unmasked, unless `upload_traces` is set.
    """
    config, gateway = config or RunConfig(), gateway_url(url)
    own_filter = config.call_model_input_filter
    tag_from(_current_tags)

    async def before_call(data: CallModelData[Any]) -> ModelInputData:
        _note_call(data, gateway, user, run)
        if user and _current_call() is None:  # the call would escape that user's budget and erasure
            raise SluicewayError("tagged() cannot name the end user with this version of openai-agents.")
        filtered = own_filter(data) if own_filter else data.model_data
        return await filtered if inspect.isawaitable(filtered) else filtered

    return dataclasses.replace(
        config,
        call_model_input_filter=before_call,
        tracing_disabled=config.tracing_disabled or not upload_traces,
    )


def _note_call(data: CallModelData[Any], gateway: str, user: str | None, run_id: str | None) -> None:
    spans, name, before = _open_spans(), data.agent.name, _current_call()
    # Each `Runner.run` opens a task span, even with tracing off. A trace may be shared by many.
    tasks: list[Span[Any] | Trace | None] = [each for each in spans if each.span_data.type == "task"]
    invocations = tasks or [get_current_trace()]
    if before and run_id in (None, before.run.id) and user in (None, before.run.user):
        run = before.run
    else:
        known = _runs.setdefault(invocations[-1], {}) if invocations[-1] else {}
        resumes = bool(_last_results(data.model_data.input))
        run = known.setdefault((run_id, user), _Run(run_id or new_id("run"), user, resumes))
    path: tuple[str, ...] = ()
    if any(each.span_data.type == "guardrail" for each in spans):
        hops = (
            hops_header([], resumes=True) if run.resumes else hops_header(None)
        )  # it is part of the run's cost, and no part of its route
    else:
        begins, has_arrived = not run.paths, _has_just_arrived(name, data.model_data.input)
        if (begins and not run.resumes) or (run.resumes and not has_arrived):
            run.paths.setdefault(name, ())
        elif has_arrived or name not in run.paths:
            run.hops.append(name)
            run.paths[name] = _path_of(name, data.model_data.input, before)
        path = run.paths[name]
        hops = hops_header(run.hops, resumes=True) if run.resumes else hops_header(run.hops or [name], begins)
    headers = tag_headers(
        run=run.id, agent=name[:LONGEST_NAME], route="/".join(path)[:LONGEST_NAME], user=run.user
    )
    _call.set(_Call(invocations[0], run, path, Tagged(gateway, headers | hops)))


def _open_spans() -> list[Span[Any]]:
    """The innermost first. A span that is not traced has no parent's id, but it knows which it replaced.

    That is private to the SDK, which has no public way to ask. A test fails if it changes.
    """
    spans, span = [], get_current_span()
    while isinstance(span, Span):
        spans.append(span)
        span = getattr(getattr(span, "_prev_span_token", None), "old_value", None)
    return spans


def _has_just_arrived(name: str, items: list[Any]) -> bool:
    """An agent that carries on gets its tools' results. One that arrives gets a message or a handoff."""
    results = _last_results(items)
    return not results or any(each in _announcements(name) for each in results)


def _path_of(name: str, items: list[Any], before: _Call | None) -> tuple[str, ...]:
    above = before.path if before else ()
    return (*(above[:-1] if _last_results(items) else above), name)


def _last_results(items: list[Any]) -> list[object]:
    results = []
    for item in reversed(items):
        if not (isinstance(item, dict) and str(item.get("type")).endswith(("_output", "_response"))):
            break
        results.append(item.get("output"))
    return results


def _announcements(name: str) -> list[str]:
    return [json.dumps({"assistant": name}, ensure_ascii=escaped) for escaped in (True, False)]


def _current_call() -> _Call | None:
    """The variable may outlive a run in the task that awaited it. It counts while its invocation is open."""
    call = _call.get()
    tokens = ("_prev_span_token", "_prev_context_token")
    return call if call and any(getattr(call.invocation, each, None) for each in tokens) else None


def _current_tags() -> Tagged | None:
    call = _current_call()
    return call.tagged if call else None
