"""Side effects, which never run twice unless a person says so.

An intent is journaled before the work. A person is asked when an intent has no result, and also when a new
side effect may be an earlier one in another form: retried after a timeout, renamed, or moved to another node.
A model that repeats a finished one is given its result.
"""

import asyncio
import contextlib
import re
from collections.abc import Callable
from typing import Any

from sluiceway.graph import code_digest
from sluiceway.graph.codec import JSON, Codec, decode, encode
from sluiceway.graph.errors import GraphError, Incompatible, Routed
from sluiceway.graph.execution.durable import Work, once, pause_key, wait_for
from sluiceway.graph.execution.frame import Frame
from sluiceway.graph.identity import is_within
from sluiceway.graph.storage.journal import JournalEntry, has_unknown_outcome
from sluiceway.store.records.base import Json

UNKNOWN_OUTCOME = (
    "`{}` was begun, and may or may not have happened. If it did, answer with its result."
    " If it did not, approve to run it again, or reject to give it up."
)
POSSIBLE_REPEAT = (
    "`{}` may repeat `{}`, which this run began earlier. If it would, answer with its result."
    " If it would not, approve to run it, or reject to give it up."
)
_CATCH_UP_SECONDS = 0, 0, 0.01, 0.05, 0.25
_VISITS_AND_ARGUMENTS = re.compile(r"(@\w+)?#\d+(/~\d+)?")


async def effect(
    frame: Frame,
    work: Work,
    codec: Codec = JSON,
    *,
    name: str,
    arguments: Json,
    function: object = None,
    details: Callable[[], Json] | None = None,
    rejoin: Work | None = None,
    fingerprints: tuple[str, ...] = (),
    by_model: bool = False,
) -> Any:
    """The journaled result of a side effect, or else do it.

    `details` gives what a person is shown, if that is more than `arguments`. `rejoin` looks for the result of
    what an earlier pass began, and gives None where it finds none.
    """
    run, journal = frame.run, frame.run.journal
    if run.start.route_only:
        raise Routed
    if frame.racing:
        raise GraphError(f'`{name}` is a side effect, and a branch with `join="any"` may be cancelled.')
    was_asked = pause_key(f"{frame.key}!0") in journal.entries
    for call in frame.node_calls:
        call.reach(frame.key, name if was_asked else None)
    body, doubt = "", None
    if frame.key not in journal.entries:
        body = code_digest.of_function(function)
        doubt = await _doubt(frame, name, body, arguments)
        doubt = doubt or _doubt_of_repeat(frame, name, arguments, fingerprints, by_model)

    async def attempt() -> Any:
        if rejoin:
            run.open_effects.add(frame.key)
            if (found := await rejoin()) is not None:
                return found
            run.open_effects.discard(frame.key)
        number = 0
        while True:
            key, prompt = f"{frame.key}!{number}", UNKNOWN_OUTCOME.format(name)
            if number == 0 and (doubt or was_asked):
                prompt = doubt or prompt
            elif not journal.find(key):
                run.open_effects.add(frame.key)
                await journal.commit(
                    JournalEntry(
                        key, "intent", name=name, code=run.code, body=body, fingerprints=fingerprints
                    )
                )
                await journal.sync()  # if a power cut took the intent, the work would be done again
                with contextlib.suppress(TimeoutError):
                    return await work()
            shown = details() if details else arguments
            answer = wait_for(frame.replace(key=key), "unknown_outcome", name, prompt, shown)
            while answer.verdict == "answered":
                try:
                    return codec.read(encode(answer.value))
                except ValueError as error:
                    key, problem = f"{key}?", f"{prompt} The last answer did not fit: {error}."
                    answer = wait_for(frame.replace(key=key), "unknown_outcome", name, problem, shown)
            number += 1

    try:
        result = await once(frame, attempt, codec, name=name, arguments=arguments)
    except Exception:
        run.open_effects.discard(frame.key)
        raise
    run.open_effects.discard(frame.key)
    return result


def was_side_effect(frame: Frame, name: str, function: object) -> bool:
    """Whether earlier code began this as a side effect. It then stays one for the rest of the run."""
    run = frame.run
    if not run.journal.spans_a_deploy(run.code) or frame.racing:
        return False
    return any(run.journal.intents_of_other_code(run.code, name, code_digest.of_function(function)))


def repeated_call(
    frame: Frame, name: str, function: object, arguments: Json, fingerprints: tuple[str, ...]
) -> JournalEntry | None:
    """The finished side effect that a model's call here repeats. Every pass finds the same one."""
    run, key = frame.run, f"{frame.key}=repeat"
    journal = run.journal
    if recorded := journal.entries.get(key):
        return journal.entries[decode(recorded.value)]
    if journal.has_begun(frame.key) or journal.answers_at(f"{frame.key}!0"):
        return None
    for intent in journal.intents_like(name, arguments, fingerprints):
        is_namesake = intent.code == run.code and intent.body != code_digest.of_function(function)
        if (call := journal.entries.get(intent.place)) and not call.failure and not is_namesake:
            journal.note(JournalEntry(key, "branch", JSON.dump(call.key)))
            return call
    return None


def _doubt_of_repeat(
    frame: Frame, name: str, arguments: Json, fingerprints: tuple[str, ...], by_model: bool
) -> str | None:
    """Code repeats a call on purpose, unless a model has started that code again after it failed."""
    journal = frame.run.journal
    if like := next(journal.intents_like(name, arguments, fingerprints), None):
        call = journal.entries.get(like.place)
        if has_unknown_outcome(call) if call else by_model:
            return UNKNOWN_OUTCOME.format(name)
    for failed in () if by_model else frame.after_failed:
        for intent in journal.calls_in(f"{failed}/"):
            call = journal.entries.get(intent.place) if intent.kind == "intent" else None
            if call and call.name == name and not call.failure and is_within(call.arguments, arguments):
                return POSSIBLE_REPEAT.format(name, name)
    return None


async def _doubt(frame: Frame, name: str, body: str, arguments: Json) -> str | None:
    """What to ask a person before a side effect that has no result, or None if it is plainly new."""
    run = frame.run
    if f"{frame.key}!0" in run.journal.entries or run.journal.is_in_doubt(name, arguments):
        return UNKNOWN_OUTCOME.format(name)
    if skipped := await _skipped(frame, name):
        if any(each.name == name for each in skipped):
            return UNKNOWN_OUTCOME.format(name)
        if skipped[0].code not in ("", run.code):
            raise Incompatible(f"the run has begun `{skipped[0].name}`, where this code calls `{name}`")
        return POSSIBLE_REPEAT.format(name, skipped[0].name)
    for earlier in run.journal.intents_of_other_code(run.code, name, body):
        call = run.journal.entries.get(earlier.place)
        if call and _position(call.key) != _position(frame.key) and _overlap(call.arguments, arguments):
            return POSSIBLE_REPEAT.format(name, earlier.name)
    return None


async def _skipped(frame: Frame, name: str) -> list[JournalEntry]:
    """The side effects that the node began in an earlier pass, and has not come back to in this one."""
    for seconds in _CATCH_UP_SECONDS:
        if not (skipped := [each for call in frame.node_calls for each in call.skipped_before(name)]):
            break
        await asyncio.sleep(seconds)  # another task of the node may be on its way to them
    else:
        skipped = [each for call in frame.node_calls for each in call.skipped_before(name)]
    return skipped


def _position(key: str) -> str:
    """Where in the graph a call is made. All rounds of a loop have the same position."""
    return _VISITS_AND_ARGUMENTS.sub("", key)


def _overlap(old: Json, new: Json) -> bool:
    """Whether these could be the same arguments, after a parameter was renamed, added or removed."""
    first, second = (list(each.values()) if isinstance(each, dict) else [each] for each in (old, new))
    return all(each in second for each in first) or all(each in first for each in second)
