"""Evaluating an unchanged application: a command that runs once for each input, and calls the gateway."""

import asyncio
import contextlib
import os
import signal
import tempfile
from collections.abc import Callable
from pathlib import Path
from urllib.parse import quote

import msgspec

from sluiceway.evals.changes.subjects import COMMAND_ENDED, Answer, Ask
from sluiceway.graph.codec import as_text
from sluiceway.policy.authority import Authority
from sluiceway.policy.identity import Caller
from sluiceway.redaction.redactor import Redactor
from sluiceway.store.database import Tx
from sluiceway.store.errors import Refusal
from sluiceway.store.records.base import append, now
from sluiceway.store.records.runs import RunUpdate
from sluiceway.store.store import Store

LONGEST_OUTPUT = 1 << 20
ERROR_SHOWN = 300
HOPELESS = {"budget_exceeded", "price_unknown"}
NOT_STARTED = (126, 127)
"""A shell's exit codes for a program that it cannot find or run."""


class CommandSubject:
    def __init__(
        self, store: Store, authority: Authority, redactor: Redactor, url: str, command: str, timeout: float
    ) -> None:
        self._store = store
        self._authority = authority
        self._redactor = redactor
        self._url = url
        self._command = command
        self._timeout = timeout
        self._refusals: dict[str, str] = {}

    def refused(self, caller: Caller | None, refusal: Refusal) -> None:
        """Hears the gateway's refusals, since an application may catch one and answer all the same."""
        if caller and refusal.code in HOPELESS:
            self._refusals[caller.run_id] = refusal.message

    async def ask(self, ask: Ask) -> Answer:
        caller, text = ask.caller, as_text(ask.input)
        scope = await self._authority.scope(msgspec.structs.replace(caller, thread=ask.thread))
        first = RunUpdate(
            tenant=caller.tenant,
            run_id=caller.run_id,
            status="running",
            route=[],
            input_digest=scope.keys.digest("input", text),
            thread=ask.thread and scope.keys.digest("thread", ask.thread),
            context_digest=ask.context_digest,
            started_at=now(),
            updated_at=now(),
            trace_id=caller.trace_id,
        )
        since = await self._store.db.newest_record()
        await self._store.db.write(lambda tx: append(tx, [first]))
        self._redactor.snapshot(scope, "input", text)
        answer = Answer(failure="The command was interrupted.")
        try:
            answer = await self._run(ask, text)
            if refusal := self._refusals.pop(caller.run_id, None):
                answer = Answer(failure=refusal, is_hopeless=True)
        finally:
            await self._store.db.write(_concluding(first, since, failed=bool(answer.failure)))
        if answer.output:
            self._redactor.snapshot(scope, "output", answer.output)
        return answer

    async def _run(self, ask: Ask, text: str) -> Answer:
        """Its streams are files, so that a child that it leaves behind cannot keep a pipe open."""
        holder = msgspec.structs.replace(ask.caller, is_application=True)
        token = await self._authority.token_for(holder, self._timeout)
        with (
            tempfile.NamedTemporaryFile(suffix=".json") as history,
            tempfile.TemporaryFile() as given,
            tempfile.TemporaryFile() as output,
            tempfile.TemporaryFile() as errors,
        ):
            for file, content in (history, msgspec.json.encode(ask.history)), (given, text.encode()):
                file.write(content)
                file.seek(0)
            process = await asyncio.create_subprocess_shell(
                self._command,
                stdin=given,
                stdout=output,
                stderr=errors,
                env=os.environ
                | environment(self._url, token, ask.thread or ask.caller.run_id, Path(history.name)),
                start_new_session=True,
            )
            try:
                code = await asyncio.wait_for(process.wait(), self._timeout)
            except TimeoutError:
                return Answer(
                    failure=f"The command ran for over {self._timeout:g} s (--timeout).", is_outage=True
                )
            finally:
                with contextlib.suppress(ProcessLookupError, PermissionError):
                    os.killpg(process.pid, signal.SIGKILL)
                await process.wait()
            if code:
                errors.seek(max(errors.seek(0, os.SEEK_END) - ERROR_SHOWN, 0))
                said = errors.read().decode(errors="replace").strip().rpartition("\n")[2]
                failure = f"The command exited with {code}" + (f": {said}" if said else ".")
                return Answer(failure=failure, is_outage=True, is_hopeless=code in NOT_STARTED)
            output.seek(0)
            return Answer(output.read(LONGEST_OUTPUT).decode(errors="replace").strip())


def environment(url: str, token: str, thread: str, history: Path) -> dict[str, str]:
    return {
        **dict.fromkeys(("SLUICEWAY_URL", "ANTHROPIC_BASE_URL"), url),
        **dict.fromkeys(("OPENAI_BASE_URL", "OPENAI_API_BASE"), f"{url}/v1"),
        **dict.fromkeys(
            ("SLUICEWAY_KEY", "OPENAI_API_KEY", "ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN"), token
        ),
        "SLUICEWAY_THREAD": quote(thread),  # so that the app can send it in a header
        "SLUICEWAY_HISTORY": str(history),
        "OPENAI_AGENTS_DISABLE_TRACING": "1",  # that SDK would send the token and the text to OpenAI
    }


def _concluding(first: RunUpdate, since: int, *, failed: bool) -> Callable[[Tx], None]:
    """The gateway has recorded the route as it saw it. Only the batch knows the real input, and the end."""

    def write(tx: Tx) -> None:
        sql = "SELECT body FROM records WHERE seq > ? AND tenant = ? AND kind = ? ORDER BY seq DESC"
        updates = (
            msgspec.json.decode(body, type=RunUpdate)
            for (body,) in tx.all(sql, since, first.tenant, first.table)
        )
        seen = next(each for each in updates if each.run_id == first.run_id)
        last = msgspec.structs.replace(
            first,
            user_id=seen.user_id,
            route=seen.route,
            branches=seen.branches,
            route_unknown=seen.route_unknown,
            status="failed" if failed or seen.status == "failed" else "done",
            reason="command_failed" if failed else COMMAND_ENDED,
            updated_at=now(),
        )
        append(tx, [last])

    return write
