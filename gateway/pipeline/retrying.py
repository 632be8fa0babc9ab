"""The stage that retries, and then falls back, for as long as the caller has been sent nothing."""

import asyncio
import contextlib
from collections import deque
from collections.abc import Iterable, Iterator

from sluiceway.gateway.http.errors import Unanswered
from sluiceway.gateway.pipeline.contract import Target
from sluiceway.gateway.pipeline.holds import Holds
from sluiceway.gateway.pipeline.sinks import Discard
from sluiceway.gateway.pipeline.state import Attempt, CallState, Failure, NextAttemptStage
from sluiceway.gateway.upstreams.health import ACCOUNT_FAULTS
from sluiceway.gateway.upstreams.retries import is_retryable, is_too_long, is_unpaid, retry_wait
from sluiceway.store.errors import Refusal
from sluiceway.store.records.calls import Call

MOST_CORRECTIONS = 3
"""How often a request is sent again because the upstream refused a limit that the gateway added."""


class _Candidates:
    """Targets in their order, except that those which are cooling down come last."""

    def __init__(self, targets: Iterable[Target]) -> None:
        self._waiting = deque(targets)
        self._passed_over: deque[Target] = deque()
        self.is_last_resort = False

    def __iter__(self) -> Iterator[Target]:
        while self._waiting:
            target = self._waiting.popleft()
            if target.health is None or target.health.admits():
                yield target
            else:
                self._passed_over.append(target)
        self.is_last_resort = True
        while self._passed_over:
            yield self._passed_over.popleft()

    def retries_at(self, target: Target) -> int:
        """Waiting is no use while another upstream of the model is well, nor for one that is cooling."""
        if _is_cooling(target):
            return 0 if self._waiting or self._passed_over else target.retries
        has_spare = any(each.alias == target.alias and not _is_cooling(each) for each in self._waiting)
        return 0 if has_spare else target.retries

    def keep_only(self, *aliases: str) -> None:
        self._waiting = deque(each for each in self._waiting if each.alias in aliases)
        self._passed_over = deque(each for each in self._passed_over if each.alias in aliases)


class Retrying:
    def __init__(self, holds: Holds) -> None:
        self._holds = holds

    async def try_each_target(self, state: CallState, proceed: NextAttemptStage) -> None:
        try:
            failure = await self._try_by_size(state, proceed)
        except Refusal:
            if state.audit_denial and not (state.attempts and state.attempts[-1].was_sent):
                await state.audit_denial()
            raise
        if failure:
            if state.audit_denial:
                await state.audit_denial()
            await _report(failure, state)

    async def _try_by_size(self, state: CallState, proceed: NextAttemptStage) -> Failure | None:
        failure = await self._try_all(state, [each for each in state.targets if not each.is_larger], proceed)
        if (
            failure
            and _overflowed(failure)
            and (larger := [each for each in state.targets if each.is_larger])
        ):
            failure = await self._try_all(state, larger, proceed, failure)
        return failure

    async def _try_all(
        self,
        state: CallState,
        targets: list[Target],
        proceed: NextAttemptStage,
        failure: Failure | None = None,
    ) -> Failure | None:
        """Returns the failure that the caller should hear of, unless one of the targets served the call."""
        candidates, first, refusal = _Candidates(targets), targets[0].alias, None
        denied: list[tuple[Target, Failure]] = []
        for target in candidates:
            is_afterthought = candidates.is_last_resort and failure is not None
            try:
                retries = 0 if is_afterthought else candidates.retries_at(target)
                latest = await self._try_repeatedly(state, target, retries, proceed)
            except Refusal as error:  # no budget or no price for this one
                if state.attempts[-1].was_sent:
                    raise
                state.attempts.pop()
                state.request.note_skipped(target, error)
                refusal = refusal or error
                if failure is None and target.alias == first:
                    if error.code == "budget_busy":  # it has waited once
                        raise
                    candidates.keep_only(target.alias)
                continue
            if latest and _meant(latest) in ACCOUNT_FAULTS:
                denied.append((target, latest))
            else:
                _note_health(target, state.attempts[-1].call, latest)
            if latest is None:
                for other, denial in denied:  # the same request passed here, so it was not at fault
                    if other.alias == target.alias:
                        _note_health(other, denial.attempt.call, denial)
                return None
            is_own = target.alias == first and not target.is_larger
            if _overflowed(latest) and not is_own:  # it says nothing of the model that was asked for
                failure = failure or latest
                continue
            if not _may_repeat(state, latest):
                if is_own and _meant(latest) not in ACCOUNT_FAULTS:
                    return latest
                candidates.keep_only(first, target.alias if _meant(latest) in ACCOUNT_FAULTS else first)
            if not (is_afterthought and failure and _may_repeat(state, failure)):
                failure = latest
        if failure is None:
            assert refusal
            raise refusal
        return failure

    async def _try_repeatedly(
        self, state: CallState, target: Target, most_retries: int, proceed: NextAttemptStage
    ) -> Failure | None:
        failure, retries, corrections = None, 0, 0
        while True:
            try:
                failure = await self._try(state, target, proceed)
            except Refusal:
                if failure is None or state.attempts[-1].was_sent:
                    raise
                state.attempts.pop()  # no budget for another try, so the last error stands
                return failure
            if failure is None:
                return None
            if corrections < MOST_CORRECTIONS and _is_corrected(failure):
                corrections += 1
                continue
            wait = retry_wait(failure.headers, retries) if _may_repeat(state, failure) else None
            if wait is None or (failure.refusal and failure.status == 504) or retries == most_retries:
                return failure
            retries += 1
            await asyncio.sleep(wait)

    async def _try(self, state: CallState, target: Target, proceed: NextAttemptStage) -> Failure | None:
        is_fallback = target.alias != state.targets[0].alias
        if (probe := target.probe()) and self._holds.is_capped(state.caller):
            # The gateway's own call, which learns the model's price. The ledger numbers it 0.
            own = CallState(state.caller, probe.request, Discard(), state.began)
            state.attempts.append(Attempt(own, probe, 0, is_fallback))
            if failure := await proceed(state.attempts[-1]):
                return failure
        number = 1 + sum(each.call.attempt > 0 for each in state.attempts) if state.attempts else 1
        state.attempts.append(Attempt(state, target, number, is_fallback))
        return await proceed(state.attempts[-1])


def _is_cooling(target: Target) -> bool:
    return target.health is not None and target.health.is_cooling


def _may_repeat(state: CallState, failure: Failure) -> bool:
    return state.request.is_repeatable and is_retryable(failure.status, failure.headers)


def _meant(failure: Failure) -> int:
    """The status that it stands for. The caller still gets the upstream's own."""
    return 402 if is_unpaid(failure.status, failure.attempt.error_body) else failure.status


def _overflowed(failure: Failure) -> bool:
    return is_too_long(failure.status, failure.attempt.error_body)


def _note_health(target: Target, call: Call, failure: Failure | None) -> None:
    """Once for each call, so that one request's retries cool nothing. A refused request shows it well."""
    if (health := target.health) is None:
        return
    status, headers = (_meant(failure), failure.headers) if failure else (call.status, {})
    if failure is None:
        has_failed = (call.error or "").startswith("upstream_")  # in the middle of its stream
    else:
        has_failed = (status in (408, 429, *ACCOUNT_FAULTS) or status >= 500) and not _overflowed(failure)
    if has_failed:
        health.note_failure(status, headers, call.error == "upstream_unreachable")
    else:
        health.note_success()


def _is_corrected(failure: Failure) -> bool:
    attempt = failure.attempt
    return attempt.target.learn_from(failure.status, attempt.error_body, attempt.hold)


def _restored_error(attempt: Attempt, state: CallState) -> bytes:
    if state.restorer:
        with contextlib.suppress(UnicodeDecodeError):
            return state.restorer.json_text(attempt.error_body.decode()).encode()
    return attempt.error_body


def _how_it_failed(attempt: Attempt, state: CallState) -> str:
    target, status = attempt.target, attempt.call.status
    # On the upstream's own words, clients would cut their history.
    if is_too_long(status, attempt.error_body):
        words = "It has too small a context."
    else:
        words = target.error_message(status, _restored_error(attempt, state)) or f"{attempt.call.error}."
    return f"`{target.alias}` at `{target.upstream}` also failed with {status}: {words}"


async def _report(failure: Failure, state: CallState) -> None:
    """An upstream's error keeps its status and its body, and says which others failed or were skipped."""
    barred = [
        f"`{name}` was skipped: The policy does not allow this model."
        for name, is_larger in state.request.barred
        if (_overflowed(failure) if is_larger else _may_repeat(state, failure))
    ]
    others = {each.target.alias: each for each in state.attempts if each.call.error}
    others.pop(failure.attempt.target.alias, None)
    failed = (_how_it_failed(each, state) for each in others.values())
    note = " ".join(dict.fromkeys((*failed, *state.request.skipped, *barred)))
    if failure.refusal:
        failure.refusal.message = f"{failure.refusal.message} {note}".strip()
        raise Unanswered(failure.refusal, failure.attempt.call.call_id)
    body, headers = _restored_error(failure.attempt, state), failure.headers
    status, body = failure.attempt.target.reword(failure.status, headers, body)
    if note:
        body = failure.attempt.target.add_note(status, headers, body, note)
    await state.sink.start(status, headers | {"content-length": str(len(body))})
    await state.sink.send(body)
