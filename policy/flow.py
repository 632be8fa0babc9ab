"""Flow rules: what a run has read, what its user said, and so which of its tool calls are held.

A mark says that an untrusted tool's result has reached something. A caller is marked if its run or its
thread is, and passes the mark on to whatever it writes.
"""

import functools
import itertools
import time
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import msgspec

from sluiceway.conversation.messages import UNREADABLE
from sluiceway.policy.authority import Authority
from sluiceway.policy.identity import Caller
from sluiceway.policy.model import ToolRules
from sluiceway.policy.targets import Said, unnamed
from sluiceway.policy.tool_calls import Reason, ToolCall, has_flow_rules, rules_for
from sluiceway.store.database import Tx, marks
from sluiceway.store.deleting import delete_rows
from sluiceway.store.sealing import KeysByUser, TenantKeys
from sluiceway.store.store import Store

HOUR = 3600
CHECKED_SECONDS = 600
RUN_SECONDS = 90 * 86_400
SAID_SECONDS = 30 * 86_400
MOST_SAID = 1_000_000
"""Characters. Past it the earliest messages name nothing, which can only hold more."""
LARGEST_ARGUMENTS = 2**20
MOST_REASONS = 10
LONGEST_QUOTE = 300
SUMMARY = "summary of earlier messages"
"""In place of a tool's name. Nothing shows which results went into a summary."""

_MARK = (
    "INSERT INTO untrusted_marks VALUES (?, ?, ?, ?, ?)"
    " ON CONFLICT (tenant, subject) DO UPDATE SET expires_at = excluded.expires_at"
)
_ROOT = "INSERT INTO root_requests VALUES (?, ?, ?, ?, ?) ON CONFLICT (tenant, subject) DO"


class Subject(NamedTuple):
    """Something that can bear a mark."""

    name: tuple[str | None, ...]
    seconds: float | None = None
    """How long it keeps the mark."""
    is_shared: bool = False
    """It outlives the erasure of the end user who marked it."""

    def digest(self, keys: TenantKeys) -> str:
        return keys.digest("flow", msgspec.json.encode(self.name))


def subjects_of(caller: Caller, is_placed: bool = True) -> list[Subject]:
    """Calls that are in no known run count as one run for each key and end user."""
    found = [_run(caller)]
    if caller.outer_run:
        found.append(Subject(("run", caller.outer_run), RUN_SECONDS))
    if not is_placed:
        found.append(Subject(("no run", caller.key, caller.user_id), HOUR))
    if caller.thread_digest:
        found.append(Subject(("thread", caller.thread_digest)))
    return found


def task_subject(caller: Caller, text: str) -> Subject:
    """An agent that is sent this text was called by a marked run, even if it is placed in another."""
    return Subject(("task", caller.key, caller.user_id, text), HOUR)


def exchange_subject(caller: Caller, asked: str, answer: str) -> Subject:
    """A later turn that resends it continues a marked run, even if it drops the tools' results."""
    return Subject(("exchange", caller.key, caller.user_id, asked.strip(), answer.strip()), RUN_SECONDS)


def history_subject(name: str) -> Subject:
    """A conversation that the provider keeps."""
    return Subject(("history", name), RUN_SECONDS)


def checked_subjects(caller: Caller, call: ToolCall, rules: ToolRules) -> list[Subject]:
    """A mark on one says only that the call passed in a reply, and need not be held for want of a run.

    It holds for the same `targets`. An entry with a server's prefix may not cover the name in the reply.
    """
    checked = "checked" if rules.targets is None else f"checked {sorted(set(rules.targets))}"
    return [Subject((checked, caller.key, each.decode()), CHECKED_SECONDS) for each in call.canonical()]


def is_in_a_run(caller: Caller) -> bool:
    return caller.names_run_itself or caller.run_proven or caller.inferred or caller.parent_id is not None


def read_marks(tx: Tx, keys: TenantKeys, subjects: Sequence[Subject]) -> dict[Subject, str]:
    """The untrusted tool that has reached each, the earliest in the list first."""
    digests = {each.digest(keys): each for each in subjects}
    sql = (
        f"SELECT subject, tool FROM untrusted_marks WHERE tenant = ? AND subject IN ({marks(list(digests))})"
        " AND (expires_at IS NULL OR expires_at > ?)"
    )
    found: dict[str, str] = dict(tx.all(sql, keys.tenant, *digests, time.time()))
    return {each: found[digest] for digest, each in digests.items() if digest in found}


def write_marks(tx: Tx, keys: TenantKeys, caller: Caller, subjects: Iterable[Subject], tool: str) -> None:
    rows = {
        each.digest(keys): (
            "" if each.is_shared else caller.user_id or "",
            tool,
            each.seconds and time.time() + each.seconds,
        )
        for each in subjects
    }
    tx.many(_MARK, [(keys.tenant, digest, *rows[digest]) for digest in sorted(rows)])


def carry_mark(
    tx: Tx, keys: TenantKeys, caller: Caller, sources: Sequence[Subject], to: Sequence[Subject]
) -> None:
    if tool := _source(tx, keys, sources):
        write_marks(tx, keys, caller, to, tool)


def clear_mark(tx: Tx, keys: TenantKeys, subject: Subject) -> None:
    tx.run("DELETE FROM untrusted_marks WHERE tenant = ? AND subject = ?", keys.tenant, subject.digest(keys))


class Flow:
    def __init__(self, store: Store, authority: Authority) -> None:
        self._store = store
        self._authority = authority

    def rules(self, caller: Caller, *names: str, server: str = "") -> ToolRules:
        policy, prefixes = self._authority.policy(caller.tenant), self._authority.tool_prefixes
        return rules_for(policy, *names, server=server, prefixes=prefixes)

    async def enter(
        self,
        caller: Caller,
        subjects: Sequence[Subject],
        said: Iterable[str],
        *,
        history: Subject | None = None,
        task: Subject | None = None,
        sources: Sequence[Subject] = (),
        has_summary: Callable[[], bool] = bool,
    ) -> str | None:
        """Note a request, and return the untrusted tool that has reached it. A run's first is its root.

        `said` and `has_summary` are read only for a root. `history` is a conversation that the upstream
        keeps, whose earlier turns name targets too. If `task` is marked, a model wrote this request.
        `sources` only lend a mark.
        """
        keys = await self._store.keyring.of(caller.tenant)
        looked_at = [*subjects, *sources, *filter(None, [task])]
        find = "SELECT 1 FROM root_requests WHERE tenant = ? AND subject = ?"
        marked, has_root = await self._store.db.read(
            lambda tx: (read_marks(tx, keys, looked_at), tx.one(find, keys.tenant, _run(caller).digest(keys)))
        )
        tool = next(iter(marked.values()), None) or (SUMMARY if not has_root and has_summary() else None)
        unmarked = [each for each in subjects if each not in marked] if tool else []
        texts = [] if has_root or task in marked else list(said)

        def write(tx: Tx) -> None:
            write_marks(tx, keys, caller, unmarked, tool or "")
            if not has_root:
                all_said = [*(_said(tx, keys, history) if history else ()), *texts]
                if _keep_said(tx, keys, caller, _run(caller), all_said, replaces=False) and history:
                    _keep_said(tx, keys, caller, history, all_said, replaces=True)

        if unmarked or not has_root:
            await self._store.db.write(write)
        return tool

    async def add_said(self, caller: Caller, text: str) -> None:
        """The user's answer to a question that the run has asked."""
        keys, run = await self._store.keyring.of(caller.tenant), _run(caller)
        await self._store.db.write(
            lambda tx: _keep_said(tx, keys, caller, run, [*_said(tx, keys, run), text], replaces=True)
        )

    async def mark(self, caller: Caller, subjects: Sequence[Subject], tool: str) -> None:
        if not subjects:
            return
        keys = await self._store.keyring.of(caller.tenant)
        label = await self._authority.label(caller.tenant, tool)
        await self._store.db.write(lambda tx: write_marks(tx, keys, caller, subjects, label))

    async def pass_on(self, caller: Caller, sources: Sequence[Subject], to: Sequence[Subject]) -> None:
        if tool := await self.source(caller, sources):
            await self.mark(caller, to, tool)

    async def source(self, caller: Caller, subjects: Sequence[Subject]) -> str | None:
        """The untrusted tool that has reached any of these."""
        keys = await self._store.keyring.of(caller.tenant)
        return await self._store.db.read(lambda tx: _source(tx, keys, subjects)) if subjects else None

    async def reasons(
        self, caller: Caller, subjects: Sequence[Subject], call: ToolCall, *, was_seen: bool = False
    ) -> list[Reason]:
        """Why a person has to approve this call. With none, it may go ahead.

        What rules only observe is audited, unless the call `was_seen` in a model's reply.
        """
        policy = self._authority.policy(caller.tenant)
        rules = self.rules(caller, call.tool, call.kind, server=call.server)
        asked = [Reason("approval", "The policy asks for approval of each call.")] * (rules.approval is True)
        if rules.approval == "observe" and not was_seen:
            await self._audit(caller, call)
        if rules.targets is None or not has_flow_rules(policy):
            return asked
        keys = await self._store.keyring.of(caller.tenant)

        def read(tx: Tx) -> tuple[str | None, list[str]]:
            source = _source(tx, keys, subjects)
            return source, _said(tx, keys, _run(caller)) if source else []

        source, said = await self._store.db.read(read)
        found = _problems(call, rules.targets, Said(said)) if source else []
        if found and policy.flow == "observe":
            if not was_seen:
                await self._audit(caller, call, found)
            return asked
        after = f"The run has read the untrusted `{source}`, and"
        return asked + [Reason("flow", f"{after} {each.explanation}.") for each in found]

    async def drop_expired(self) -> None:
        await delete_rows(self._store.db, "untrusted_marks", "expires_at < ?", time.time())
        await delete_rows(self._store.db, "root_requests", "at < ?", time.time() - SAID_SECONDS)

    async def _audit(self, caller: Caller, call: ToolCall, problems: Sequence["_Problem"] = ()) -> None:
        """With no problems, it is the tool's `approval` that would hold the call."""
        label = functools.partial(self._authority.label, caller.tenant)
        kinds = [
            f"{kind} in {await label(argument)}" if argument else kind
            for kind, argument in dict.fromkeys((each.kind, each.argument) for each in problems)
        ]
        subject = f"tools:{await label(call.tool)}" + f" ({', '.join(kinds)})" * bool(kinds)
        rule = "flow" if kinds else "approval"
        await self._authority.denials.write(self._authority.entry(caller, "would_hold", subject, rule))


class _Problem(NamedTuple):
    kind: str
    explanation: str
    argument: str = ""


def _problems(call: ToolCall, targets: Sequence[str], said: Said) -> list[_Problem]:
    if UNREADABLE in call.arguments:
        return [
            _Problem("unreadable arguments", "the arguments are no JSON object, so its targets are unknown")
        ]
    if len(msgspec.json.encode(call.arguments)) > LARGEST_ARGUMENTS:
        return [_Problem("arguments too large", "the arguments are too large to be checked for links")]
    problems = []
    for path, value, is_target in dict.fromkeys(
        itertools.islice(unnamed(call.arguments, targets, said), MOST_REASONS)
    ):
        what = "target" if is_target else "link"
        explanation = f"the user did not name the {what} {value[:LONGEST_QUOTE]} in `{path[:LONGEST_QUOTE]}`"
        # Deeper names may be values, as in a mapping from recipients to their roles.
        outermost = next((each for each in call.arguments if f"{path}.".startswith(f"{each}.")), "")
        problems.append(_Problem(f"unnamed {what}", explanation, outermost * outermost.isidentifier()))
    return problems


def _source(tx: Tx, keys: TenantKeys, subjects: Sequence[Subject]) -> str | None:
    return next(iter(read_marks(tx, keys, subjects).values()), None) if subjects else None


def _run(caller: Caller) -> Subject:
    return Subject(("run", caller.run_id), RUN_SECONDS)


def _said(tx: Tx, keys: TenantKeys, of: Subject) -> list[str]:
    digest = of.digest(keys)
    sql = "SELECT user_id, sealed FROM root_requests WHERE tenant = ? AND subject = ?"
    if (row := tx.one(sql, keys.tenant, digest)) and (own := KeysByUser(tx, keys)[row[0]]):
        return msgspec.msgpack.decode(own.unseal(row[1], "root_requests", digest), type=list[str])
    return []


def _keep_said(
    tx: Tx, keys: TenantKeys, caller: Caller, of: Subject, texts: list[str], *, replaces: bool
) -> bool:
    latest, digest = list(dict.fromkeys(reversed(texts))), of.digest(keys)
    sizes = itertools.accumulate(map(len, latest))
    kept = [text for text, size in zip(latest, sizes, strict=True) if size <= MOST_SAID]
    sealed = keys.for_user(tx, caller.user_id).seal(
        msgspec.msgpack.encode(kept[::-1]), "root_requests", digest
    )
    change = "UPDATE SET user_id = excluded.user_id, at = excluded.at, sealed = excluded.sealed"
    sql = f"{_ROOT} {change if replaces else 'NOTHING'}"
    return bool(tx.run(sql, keys.tenant, digest, caller.user_id or "", time.time(), sealed))
