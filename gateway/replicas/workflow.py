"""The Temporal workflow of one run. It knows who has the run and when to look again, and nothing else.

Temporal replays this code for workflows that are open, so a change to its steps needs `workflow.patched`.
"""

import contextlib
from dataclasses import dataclass
from datetime import timedelta

from temporalio import workflow
from temporalio.common import RetryPolicy
from temporalio.exceptions import ActivityError

from sluiceway.graph.scheduling import Standing

LOST_AFTER = timedelta(seconds=10)
BRIEF = timedelta(seconds=3)
LONGEST_ADVANCE = timedelta(days=365)
LONGEST_WAIT_SECONDS = 86_400  # an erased run sends no signal
LONGEST_BACKOFF_SECONDS = 60


@dataclass(frozen=True)
class Ticket:
    tenant: str
    run: str


@workflow.defn(name="sluiceway-run", sandboxed=False)
class RunWorkflow:
    def __init__(self) -> None:
        self._has_news = False

    @workflow.signal
    def look(self) -> None:
        self._has_news = True

    @workflow.run
    async def run(self, ticket: Ticket) -> None:
        lost, failures = None, 0
        while not workflow.info().is_continue_as_new_suggested():
            self._has_news = False
            standing = await _offer(ticket, lost)
            try:
                while standing.holder:
                    standing = await _advance(ticket, standing.holder)
            except ActivityError:
                failures = failures + 1 if lost == standing.holder else 0
                lost = standing.holder
                if failures:  # its holder lives, but does not get on with it
                    await workflow.sleep(min(failures, LONGEST_BACKOFF_SECONDS))
                continue
            lost = None
            if standing.is_over and not self._has_news:
                return
            seconds = min(standing.expires_in or LONGEST_WAIT_SECONDS, LONGEST_WAIT_SECONDS)
            with contextlib.suppress(TimeoutError):
                await workflow.wait_condition(lambda: self._has_news, timeout=seconds)
        workflow.continue_as_new(ticket)


async def _offer(ticket: Ticket, lost: str | None) -> Standing:
    """To whichever replica is free."""
    standing: Standing = await workflow.execute_activity(
        "offer",
        args=[ticket, lost],
        result_type=Standing,
        start_to_close_timeout=BRIEF,
        retry_policy=RetryPolicy(initial_interval=timedelta(seconds=0.2), maximum_interval=LOST_AFTER),
    )
    return standing


async def _advance(ticket: Ticket, holder: str) -> Standing:
    """On the holder's own queue. It fails if the holder does not pick it up, or stops heartbeating."""
    standing: Standing = await workflow.execute_activity(
        "advance",
        ticket,
        result_type=Standing,
        task_queue=queue_of(holder),
        schedule_to_start_timeout=LOST_AFTER,
        heartbeat_timeout=LOST_AFTER,
        start_to_close_timeout=LONGEST_ADVANCE,
        retry_policy=RetryPolicy(maximum_attempts=1),
    )
    return standing


def queue_of(installation_or_process: str) -> str:
    return f"sluiceway-{installation_or_process}"
