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
from agents.tracing import Trace, get_current_trace

from sluiceway.integrations.tagging import Tagged, gateway_url, hops_header, tag_from, tag_headers
from sluiceway.store.records.base import new_id

__all__ = ["tagged"]


@dataclasses.dataclass
class _Run:
    id: str
    hops: list[str] = dataclasses.field(default_factory=list)
    paths: dict[str, tuple[str, ...]] = dataclasses.field(default_factory=dict)
    """Each agent's latest path: the agents that called it as a tool, then itself."""


@dataclasses.dataclass(frozen=True)
class _Call:
    trace: Trace | None
    run: _Run
    path: tuple[str, ...]
    tagged: Tagged


# The SDK opens a trace for each run, even with tracing off.
_runs: WeakKeyDictionary[Trace, _Run] = WeakKeyDictionary()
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
        filtered = own_filter(data) if own_filter else data.model_data
        return await filtered if inspect.isawaitable(filtered) else filtered

    return dataclasses.replace(
        config,
        call_model_input_filter=before_call,
        tracing_disabled=config.tracing_disabled or not upload_traces,
    )


def _note_call(data: CallModelData[Any], gateway: str, user: str | None, run_id: str | None) -> None:
    trace, name = get_current_trace(), data.agent.name
    fresh, before = _Run(run_id or new_id("run")), _current_call()
    run = before.run if before else fresh  # an agent that is called as a tool may have a trace of its own
    run = _runs.setdefault(trace, run) if trace else run
    if run is fresh:
        run.paths[name] = ()
    elif _has_just_arrived(name, data.model_data.input) or name not in run.paths:
        run.hops.append(name)
        run.paths[name] = _path_of(name, data.model_data.input, before)
    path = run.paths[name]
    headers = tag_headers(run=run.id, agent=name[:256], route="/".join(path)[:256], user=user)
    _call.set(_Call(trace, run, path, Tagged(gateway, headers | hops_header(run.hops, begins=run is fresh))))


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
    """The variable may outlive a run in the task that awaited it. It counts while its trace is open."""
    call = _call.get()
    is_open = call and (call.trace is get_current_trace() or getattr(call.trace, "_prev_context_token", None))
    return call if is_open else None


def _current_tags() -> Tagged | None:
    call = _current_call()
    return call.tagged if call else None
