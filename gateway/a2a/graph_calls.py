"""Calls from a graph to a remote agent: the proxy, with the reply gathered instead of sent on a socket."""

import asyncio
import contextlib
import uuid
from collections.abc import Sequence

import msgspec
from multidict import CIMultiDict

from sluiceway.conversation.values import Object, objects, string
from sluiceway.gateway.a2a.dialects import Dialect, Operation
from sluiceway.gateway.a2a.parts import parts_of, photo_part, text_of
from sluiceway.gateway.a2a.progress import AT_REST, Progress, unwrapped
from sluiceway.gateway.a2a.proxy import AgentProxy
from sluiceway.gateway.a2a.request import Request
from sluiceway.gateway.http.errors import Unanswered
from sluiceway.gateway.pipeline.sinks import Gatherer
from sluiceway.gateway.upstreams.client import UpstreamFailure
from sluiceway.graph.calls import AgentReply, CallFailed, OnText, TaskKeeper
from sluiceway.graph.errors import Halt
from sluiceway.metering.books import LONGEST_CALL_SECONDS
from sluiceway.policy.identity import Caller
from sluiceway.store.errors import Refusal, SluicewayError

FIRST_POLL_SECONDS = 0.1
LONGEST_POLL_SECONDS = 5
CANCEL_SECONDS = 2


class PipelineAgents:
    def __init__(self, proxy: AgentProxy) -> None:
        self.proxy = proxy

    async def send(
        self,
        caller: Caller,
        agent: str,
        text: str,
        *,
        task_id: str | None = None,
        context_id: str | None = None,
        photos: Sequence[str] = (),
        on_text: OnText | None = None,
        keeper: TaskKeeper,
    ) -> AgentReply:
        dialect, streams = await self._dialect(agent)
        message = dialect.message(str(uuid.uuid4()), "user", [text], taskId=task_id, contextId=context_id)
        (message.get("parts") or message["content"]).extend(photo_part(url, dialect) for url in photos)
        params = {"message": message} | ({"configuration": {"blocking": True}} if dialect.legacy else {})
        request = Request(Operation.STREAM if streams else Operation.SEND, dialect, params, 1)
        return await self._run_task(caller, agent, request, on_text, keeper)

    async def follow(
        self, caller: Caller, agent: str, task_id: str, on_text: OnText | None, keeper: TaskKeeper
    ) -> AgentReply:
        dialect, _ = await self._dialect(agent)
        request = Request.about(Operation.GET, dialect, task_id)
        return await self._run_task(caller, agent, request, on_text, keeper)

    async def takes_photos(self, agent: str) -> bool:
        try:
            card = (await self.proxy.listing(agent)).card or {}
        except UpstreamFailure:
            return True
        stated = [
            card.get("defaultInputModes"),
            *(each.get("inputModes") for each in objects(card.get("skills"))),
        ]
        modes = [str(mode) for each in stated if isinstance(each, list) for mode in each]
        return not modes or any(mode.startswith(("image", "*", "file")) for mode in modes)

    def is_idempotent(self, agent: str) -> bool:
        settings = self.proxy.agents.get(agent)
        return bool(settings and settings.idempotent)

    def timeout(self, agent: str) -> float | None:
        settings = self.proxy.agents.get(agent)
        return min(settings.timeout, settings.task_timeout) if settings else None

    async def _dialect(self, agent: str) -> tuple[Dialect, bool]:
        """The best that the agent's card offers, and whether it streams."""
        try:
            listing = await self.proxy.listing(agent)
        except UpstreamFailure:  # the call itself will say so, and be recorded
            return Dialect(), False
        return listing.best_dialect(), listing.offers("streaming")

    async def _run_task(
        self, caller: Caller, agent: str, request: Request, on_text: OnText | None, keeper: TaskKeeper
    ) -> AgentReply:
        if caller.agents[-1:] == (agent,):
            # A member named as its agent: the agent's rules bind what it does, not who may call it.
            caller = msgspec.structs.replace(caller, agents=caller.agents[:-1])
        task = RemoteTask(self.proxy, caller, agent, request.dialect, on_text, keeper)
        seconds = self.proxy.agents[agent].task_timeout
        try:
            async with asyncio.timeout(seconds):
                return await task.run(request)
        except TimeoutError:
            await task.cancel()
            raise CallFailed(
                504, "upstream_timeout", f"`{agent}` did not finish within {seconds:g} s."
            ) from None
        except CallFailed:
            await task.cancel()
            raise
        except (asyncio.CancelledError, Halt):
            if not keeper.will_be_followed():
                keeper.forget()
                await task.cancel()
            raise


class RemoteTask:
    """One message to an agent, followed until its task comes to rest."""

    def __init__(
        self,
        proxy: AgentProxy,
        caller: Caller,
        agent: str,
        dialect: Dialect,
        on_text: OnText | None,
        keeper: TaskKeeper,
    ) -> None:
        self._proxy = proxy
        self._caller = caller
        self._agent = agent
        self._dialect = dialect
        self._on_text = on_text
        self._keeper = keeper
        self._progress = Progress()
        self._call_id = ""
        self._streamed = ""
        self._is_cancelling = False
        self._error: str | None = None

    async def run(self, request: Request) -> AgentReply:
        progress, wait = self._progress, FIRST_POLL_SECONDS
        clock = asyncio.get_running_loop().time
        longest = clock() + LONGEST_CALL_SECONDS
        try:
            await self._call(request)
        except CallFailed as failure:  # a task goes on without its stream
            was_cut_off = failure.code == "upstream_timeout" and clock() >= longest
            if not (progress.task_id and (was_cut_off or failure.code == "upstream_broken")):
                raise
        while progress.state not in AT_REST:
            if not progress.task_id:
                raise CallFailed(502, "upstream_broken", f"`{self._agent}` gave no answer and no task.")
            await asyncio.sleep(wait)
            wait = min(wait * 2, LONGEST_POLL_SECONDS)
            try:
                await self._call(Request.about(Operation.GET, self._dialect, progress.task_id))
            except Refusal as refusal:
                if refusal.retry_after is None:  # a rate limit only delays a poll
                    raise
        return await self._reply()

    async def cancel(self) -> None:
        """Stop work that nobody waits for any more, if the agent listens."""
        if self._progress.task_id and self._progress.state not in AT_REST:
            self._is_cancelling = True
            with contextlib.suppress(SluicewayError, TimeoutError):
                async with asyncio.timeout(CANCEL_SECONDS):
                    await self._call(Request.about(Operation.CANCEL, self._dialect, self._progress.task_id))

    async def _take(self, value: Object) -> None:
        if value.get("error"):
            self._error = string(value, "error", "message") or "It gave no reason."
        kind, fields = unwrapped(self._dialect.result_in(value))
        if kind:
            self._progress.take(kind, fields)
        if self._progress.task_id and self._progress.state not in AT_REST and not self._is_cancelling:
            await self._keeper.keep(self._progress.task_id)
        if kind == "artifactUpdate" and (fields.get("append") or not self._streamed):
            await self._pass_on(text_of(parts_of(fields.get("artifact")), between=""))

    async def _call(self, request: Request) -> None:
        self._error, headers = None, CIMultiDict({"a2a-version": self._dialect.version})
        caller, prepared = await self._proxy.prepare(self._caller, self._agent, request, headers)
        try:
            call = await self._proxy.call(caller, prepared, Gatherer(self._take))
        except Unanswered as error:
            raise CallFailed(error.status, error.code, error.message) from error
        self._call_id = self._call_id or call.call_id
        if self._error:
            status = call.status if call.status >= 500 or call.status == 429 else 502
            raise CallFailed(status, call.error or "upstream_error", f"`{self._agent}` failed: {self._error}")

    async def _reply(self) -> AgentReply:
        progress = self._progress
        needs_input = progress.state == "input-required"
        if progress.state != "completed" and not needs_input:
            code = f"task_{progress.state}".replace("-", "_")
            raise CallFailed(
                502, code, f"The task of `{self._agent}` is {progress.state}. {progress.remark}".strip()
            )
        text = progress.remark or progress.product if needs_input else progress.product or progress.remark
        if not needs_input and text.startswith(self._streamed):
            await self._pass_on(text.removeprefix(self._streamed))
        return AgentReply(
            call_id=self._call_id,
            text=text,
            needs_input=needs_input,
            task_id=progress.task_id,
            context_id=progress.context_id,
        )

    async def _pass_on(self, text: str) -> None:
        if text and self._on_text:
            self._streamed += text
            await self._on_text(text)
