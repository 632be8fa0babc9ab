"""Journaled calls, which are not repeated once they have finished, and pauses for people."""

from collections.abc import Awaitable, Callable
from typing import Any

import msgspec

from sluiceway.graph.calls import ModelReply
from sluiceway.graph.codec import JSON, Codec, decode, fingerprint, plain, unpatched
from sluiceway.graph.errors import (
    AlreadyWaiting,
    Expired,
    Failure,
    GraphError,
    Halt,
    Rejected,
    Routed,
)
from sluiceway.graph.execution.frame import Frame
from sluiceway.graph.identity import is_within, without_defaults
from sluiceway.graph.storage.approvals import Answer, Pause, Request
from sluiceway.graph.storage.journal import JournalEntry, place_of_pause
from sluiceway.graph.views import PauseKind
from sluiceway.policy.tool_calls import Reason
from sluiceway.store.errors import StoreUnavailable
from sluiceway.store.records.base import Json

Work = Callable[[], Awaitable[Any]]

LONGEST_PAUSE_SECONDS = 3650 * 86_400
_NOTHING = fingerprint(None)


async def once(
    frame: Frame,
    work: Work,
    codec: Codec = JSON,
    *,
    name: str = "",
    arguments: Json = None,
    request: Callable[[], str] = str,
) -> Any:
    """The journaled result or error of this place, or else do the work and journal it."""
    journal = frame.run.journal
    for call in frame.node_calls:
        call.reach(frame.key)
    if recorded := journal.find(frame.key, request):
        return _typed(recorded.result(), codec)
    journal.allow_new(frame.key)
    entry = JournalEntry(frame.key, "call", name=name, arguments=arguments, request=request())
    try:
        result = await work()
        entry.value = _stored(result, codec, name)
    except StoreUnavailable as error:
        raise Halt from error
    except Exception as error:
        entry.failure = Failure.of(error)
        await journal.commit(entry)
        raise
    if isinstance(result, ModelReply):
        entry.usage = result.input_tokens, result.output_tokens, result.cost_usd
        entry.charges = result.charges
    frame.note_progress()
    await journal.commit(entry)
    return _typed(entry.value, codec)


def wait_for(
    frame: Frame,
    kind: PauseKind,
    node: str,
    prompt: str,
    details: Json = None,
    seconds: float | None = None,
    *,
    check_correction: Callable[[dict[str, Json]], object] | None = None,
    stated: Json = None,
    reasons: list[Reason] | None = None,
    any_wording: bool = False,
) -> Answer:
    """What a person decided about exactly these details. Until one has, the run pauses.

    `stated` is `details` without the defaults that were filled in, where their types do not show that.
    With `any_wording`, what was asked here before stands, though an upgrade or a deploy has reworded it.
    """
    if not isinstance(prompt, str):
        raise GraphError(f"`{node}` must ask in text. Pass anything else as the details.")
    if not (seconds is None or (isinstance(seconds, int | float) and 0 < seconds <= LONGEST_PAUSE_SECONDS)):
        raise GraphError(f"In `{node}`, `seconds` must be a number above 0, and at most ten years.")
    details = _as_shown(frame, details, stated) if kind == "approval" else plain(details)
    key = pause_key(frame.key, None if kind == "unknown_outcome" else (prompt, details))
    if any_wording:
        key = _asked_at(frame) or key
    if recorded := frame.run.journal.find(key):
        return accepted(recorded, node)
    if kind == "approval" and (awaited := frame.run.past.awaited) and fingerprint((node, details)) in awaited:
        raise AlreadyWaiting(f"The same request to `{node}` is already waiting for approval.")
    if check_correction:
        frame.run.correction_checks[key] = check_correction
    frame.run.journal.allow_new(frame.key)
    if frame.run.start.route_only:
        raise Routed
    request = Request(
        key=key,
        kind=kind,
        node=node,
        path=frame.path,
        stage=frame.stage,
        prompt=prompt,
        details=details,
        seconds=seconds,
        trace_id=frame.caller.trace_id,
        span_id=frame.caller.span_id,
        correctable=bool(check_correction),
        reasons=reasons or [],
    )
    raise Pause([request])


def accepted(recorded: JournalEntry, node: str) -> Answer:
    """A person's answer, unless it is a rejection or never came."""
    answer: Answer = decode(recorded.value, Answer)
    if answer.verdict == "expired":
        raise Expired(f"Nobody decided on `{node}` in time.")
    if answer.verdict == "rejected":
        because = f" They said: {answer.value}" if answer.value else ""
        raise Rejected(f"A person rejected `{node}`.{because}")
    return answer


def _asked_at(frame: Frame) -> str | None:
    """The key of the latest pause at this place, whether it is answered or still open."""
    if answers := frame.run.journal.answers_at(frame.key):
        return answers[-1].key
    return next((key for key in frame.run.pending if place_of_pause(key) == frame.key), None)


def _as_shown(frame: Frame, details: object, stated: Json) -> Json:
    """The details that an approver has been shown here, if a deploy has only added defaults to them."""
    whole = plain(details)
    for shown in reversed(frame.run.shown_at(frame.key)):
        if is_within(shown, whole) and is_within(
            without_defaults(details if stated is None else stated), shown
        ):
            return shown
    return whole


def pause_key(place: str, covers: object = None) -> str:
    """An answer counts only for what it `covers`: the prompt and the details that the person saw."""
    return f"{place}?@{_NOTHING if covers is None else fingerprint(covers)}#1"


def _stored(result: object, codec: Codec, name: str) -> msgspec.Raw:
    try:
        return codec.dump(result)
    except (TypeError, ValueError):
        # Not an ordinary error, which a model or an error edge would take for "it did not happen".
        raise GraphError(
            f"`{name or 'A call'}` ran, but its result, a {type(result).__name__}, cannot be stored as JSON."
        ) from None


def _typed(value: msgspec.Raw, codec: Codec) -> Any:
    """A result that does not match its annotation comes back as plain JSON, since the call has run."""
    try:
        return codec.load(value)
    except (TypeError, ValueError):
        return decode(unpatched(value))
