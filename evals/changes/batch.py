"""Playing a labelled set to a graph or an application, as ordinary runs whose ids carry the batch's name."""

from collections.abc import Sequence
from decimal import Decimal
from itertools import accumulate
from typing import TYPE_CHECKING, NamedTuple

import msgspec

from sluiceway.evals.changes.subjects import COMMAND_ENDED, Ask, Subject
from sluiceway.evals.pacing import Pacer, Progress
from sluiceway.evals.scoring.failures import find_failures
from sluiceway.evals.selection import Selection, trial_prefix
from sluiceway.graph.codec import as_text
from sluiceway.policy.authority import Authority
from sluiceway.policy.identity import Tags
from sluiceway.store.errors import SluicewayError
from sluiceway.store.records.base import Json, new_id
from sluiceway.store.records.runs import turn_digest
from sluiceway.store.sealing import TenantKeys
from sluiceway.store.store import Store
from sluiceway.store.warehouse import as_dicts

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection

NAME_DIGITS = 12


class Line(NamedTuple):
    """One turn of a conversation, as the label file has it."""

    input: Json
    reply: str | None = None
    number: int = 0
    """Its line in the file."""
    user_id: str | None = None
    """The end user who said it, so that erasing them takes the run that plays it too."""


class Plan(msgspec.Struct, frozen=True, kw_only=True):
    name: str
    tenant: str
    graph: str | None = None
    """With `version`, None for a command."""
    version: str | None = None
    router_only: bool = False
    repeat: int = 1
    concurrency: int = 8
    max_cost: Decimal | None = None
    resume: bool = False

    @property
    def selection(self) -> Selection:
        return Selection(tenant=self.tenant, batch=self.name)


class Batch(msgspec.Struct, kw_only=True):
    name: str
    inputs: int
    """Turns, times the repeats. An input or a conversation that the file has twice is played once."""
    earlier: int
    """Done before this resume."""
    ran: int = 0
    failed: int = 0
    last_failure: str | None = None
    paused: int = 0
    """Runs that asked for an approval, or a question with no row to answer it. They are cancelled there."""
    left: int = 0
    cost_usd: Decimal = Decimal(0)
    stopped: str | None = None
    calls: int = 0


class _Trial(NamedTuple):
    """One playing of a conversation, or of a lone input."""

    prefix: str
    lines: Sequence[Line]
    digests: tuple[str, ...]
    """The `turn_digest` of each line."""


async def run_batch(
    store: Store,
    authority: Authority,
    subject: Subject,
    plan: Plan,
    conversations: Sequence[Sequence[Line]],
    progress: Progress,
) -> tuple[Batch, dict[str, list[int]]]:
    """Also gives, for each run that was answered a question, the lines that began it and answered it."""
    trials = _trials(await store.keyring.of(plan.tenant), plan, conversations)
    done = await _done_earlier(store, plan)
    due = [each for each in trials if not _is_done(each, done)]
    answered: dict[str, list[int]] = {}
    total, wanted = (sum(len(each.lines) for each in some) for some in (trials, due))
    batch = Batch(name=plan.name, inputs=total, earlier=total - wanted)
    pacer = Pacer(store.db, plan.concurrency, plan.max_cost)

    async def play(trial: _Trial) -> None:
        """On a new thread, so that a conversation that is resumed starts again from its first turn."""
        thread = trial.prefix + new_id("thread") if len(trial.lines) > 1 else None
        history: list[dict[str, Json]] = []
        question, before = None, trial.lines[0]
        for place, (line, context) in enumerate(zip(trial.lines, (None, *trial.digests), strict=False), 1):
            caller = await authority.admit(plan.tenant, Tags())
            caller = msgspec.structs.replace(caller, run_named=True, user_id=line.user_id)
            caller = pacer.paying(caller, trial.prefix + new_id("run"), thread)
            if question:
                answered.setdefault(question.caller.run_id, [before.number]).append(line.number)
            is_last = place == len(trial.lines)
            answer = await subject.ask(
                Ask(caller, line.input, thread, context, list(history), question, is_last)
            )
            question, before = answer.question, line
            batch.ran, batch.paused = batch.ran + 1, batch.paused + answer.paused
            if answer.failure:
                batch.failed, batch.last_failure = batch.failed + 1, answer.failure
            pacer.note(answer.failure if answer.is_outage else None)
            if answer.failure and answer.is_hopeless:
                pacer.stop(answer.failure)
                break
            history.append({"role": "user", "content": as_text(line.input)})
            if reply := answer.output or line.reply:
                history.append({"role": "assistant", "content": reply})

    await pacer.each(due, play, progress)
    batch.left, batch.cost_usd, batch.calls = wanted - batch.ran, pacer.spent, pacer.calls
    batch.stopped = pacer.stopped
    return batch, answered


def _is_done(trial: _Trial, done: dict[tuple[str, str], int]) -> bool:
    place = 0
    while place < len(trial.digests):
        if (answers := done.get((trial.prefix, trial.digests[place]))) is None:
            return False
        place += 1 + answers
    return True


def _trials(keys: TenantKeys, plan: Plan, conversations: Sequence[Sequence[Line]]) -> list[_Trial]:
    """A repeat at a time, so that a batch that stops early has seen as many inputs as it could."""
    distinct = {
        tuple(accumulate(keys.digests("input", [as_text(line.input) for line in lines]), turn_digest)): lines
        for lines in conversations
    }
    return [
        _Trial(trial_prefix(plan.name, digests[-1][:NAME_DIGITS] * (len(lines) > 1), repeat), lines, digests)
        for repeat in range(1, plan.repeat + 1)
        for digests, lines in distinct.items()
    ]


async def _done_earlier(store: Store, plan: Plan) -> dict[tuple[str, str], int]:
    """By the trial's prefix and the turn's digest: how many answers each run took that ended well."""
    runs, parameters = plan.selection.query()

    def work(duck: "DuckDBPyConnection") -> list[dict[str, Json]]:
        duck.execute(f"CREATE TEMP TABLE earlier AS {runs}", parameters)
        find_failures(duck, "earlier")
        return as_dicts(
            duck.execute(
                """SELECT run_id, turn_digest(context_digest, input_digest) AS turn, graph, version, status,
                    reason, cause, coalesce(answers, 0) AS answers
                FROM earlier LEFT JOIN failures USING (tenant, run_id) LEFT JOIN (
                    SELECT tenant, run_id, count(*) AS answers FROM step_attempts
                    WHERE kind = 'approval' AND status = 'answered' GROUP BY ALL
                ) USING (tenant, run_id)"""
            )
        )

    rows = await store.warehouse.query(work)
    if rows and not plan.resume:
        raise SluicewayError(f"There is already a batch `{plan.name}`. Add --resume, or choose another name.")
    if plan.resume and not rows:
        raise SluicewayError(f"The tenant `{plan.tenant}` has no batch `{plan.name}` to resume.")
    for row in rows:
        same_reach = row["status"] != "done" or (row["reason"] == "route_only") == plan.router_only
        if (row["graph"], row["version"]) != (plan.graph, plan.version) or not same_reach:
            reach = "with" if row["reason"] == "route_only" else "without"
            how = f"on version {row['version']} of `{row['graph']}`, {reach} --router-only"
            raise SluicewayError(
                f"The batch `{plan.name}` began {how if row['graph'] else 'with --command'}."
                " Resume it the same way, or start another."
            )
    return {
        (row["run_id"].rpartition(".")[0] + ".", row["turn"]): row["answers"]
        for row in rows
        if not row["cause"] and (row["status"] != "running" if plan.graph else row["reason"] == COMMAND_ENDED)
    }
