"""Whether a chat message starts a run, answers a run's question, or repeats an earlier request.

A model API has no field for any of that, so the gateway keeps notes: which question it asked at the end of
which conversation, and what it took each message for. They are sealed rows of the ownership table.
"""

import contextlib
import dataclasses
import time
from typing import NamedTuple

import msgspec

from sluiceway.conversation.values import Object
from sluiceway.gateway.hosting.turns import Turn, thread_named
from sluiceway.graph.codec import fingerprint
from sluiceway.graph.execution.history import with_photo_marks
from sluiceway.graph.language import waiting_runs_in
from sluiceway.graph.lifecycle.admission import RETRY_WINDOW_SECONDS
from sluiceway.graph.runtime import Runtime
from sluiceway.graph.storage.stored import FORMAT, check_format
from sluiceway.graph.views import Approval, Listener, RunView
from sluiceway.policy.identity import Caller
from sluiceway.policy.ownership import Ownership
from sluiceway.store.errors import Refusal, not_found
from sluiceway.store.locks import Lock
from sluiceway.store.records.base import Json

NOTES = "graph conversations"
RESPONSES = "graph responses"
REMEMBERED_MESSAGES = 100
IDENTICAL_CONVERSATIONS = 100
WAITING_RUNS = 5


class Repeat(NamedTuple):
    """How a client says that it may have sent this request before."""

    idempotency_key: str | None
    is_retry: bool


class Question(msgspec.Struct, frozen=True):
    run: str
    id: str
    tokens: tuple[int, int]
    """What the run had used by then, which an earlier reply has reported."""


class Receipt(msgspec.Struct, frozen=True):
    request: str
    at: float
    answers: Question | None


def open_question(view: RunView) -> Approval | None:
    return next((each for each in view.approvals if each.kind == "question"), None)


class Conversation:
    def __init__(
        self, runtime: Runtime, ownership: Ownership, lock: Lock, caller: Caller, turn: Turn, repeat: Repeat
    ) -> None:
        self.tokens_before = (0, 0)
        self._runtime = runtime
        self._ownership = ownership
        self._lock = lock
        self._caller = caller
        self._turn = turn
        self._repeat = repeat

    async def take_turn(self, listen: Listener | None) -> RunView:
        thread = await thread_named(self._runtime, self._caller, self._turn.graph, self._turn.thread)
        self._turn = dataclasses.replace(self._turn, thread=thread)
        await self._recall_previous_response()
        is_first_turn = not (self._turn.thread or self._turn.history)  # which keeps no receipt
        async with contextlib.nullcontext() if is_first_turn else self._lock(self._receipt_name()):
            receipt = await self._receipt() or await self._keep_receipt(await self._open_question())
        if receipt.answers:
            try:
                return await self._answer(receipt.answers, listen)
            except Refusal as refusal:
                if refusal.code not in ("already_decided", "approval_expired"):
                    raise
        return await self._start(listen)

    async def remember(self, view: RunView, reply: str, response_id: str | None) -> None:
        """Call it before the reply ends, so that the client's next message finds what it needs."""
        turn = self._turn
        said = [
            *turn.history,
            _message("user", with_photo_marks(turn.text, len(turn.photos))),
            _message("assistant", reply),
        ]
        if response_id:
            note = {"history": [] if turn.thread else said[-REMEMBERED_MESSAGES:], "thread": turn.thread}
            await self._write(response_id, note | {"photos": [] if turn.thread else turn.photos}, RESPONSES)
        if (question := _question(view)) and not turn.thread:
            name = self._transcript_name(said)
            async with self._lock(name):
                others = [each for each in await self._asked(name) if each != question]
                await self._write(name, [*others, question][-IDENTICAL_CONVERSATIONS:])

    async def _start(self, listen: Listener | None) -> RunView:
        turn, self.tokens_before = self._turn, (0, 0)
        if not (turn.thread or self._repeat.is_retry):
            # With no thread, only the notices in its history tie this message to a run that waits.
            replies = (each["content"] for each in turn.history if each["role"] == "assistant")
            for run in [run for reply in replies for run in waiting_runs_in(reply)][-WAITING_RUNS:]:
                await self._runtime.tell_approver(self._caller, run, turn.text)
        return await self._runtime.run(
            self._caller,
            turn.graph,
            turn.text,
            thread=turn.thread,
            history=turn.history or None,
            photos=turn.photos,
            earlier_photos=turn.earlier_photos,
            pin=turn.pin,
            idempotency_key=self._repeat.idempotency_key,
            retry=self._repeat.is_retry,
            listen=listen,
        )

    async def _answer(self, question: Question, listen: Listener | None) -> RunView:
        self.tokens_before = question.tokens
        return await self._runtime.decide(
            self._caller,
            question.run,
            question.id,
            answer=self._turn.text,
            photos=self._turn.photos,
            listen=listen,
        )

    async def _recall_previous_response(self) -> None:
        turn = self._turn
        if turn.previous_response:
            if (note := await self._read(turn.previous_response, RESPONSES)) is None:
                raise not_found("response")
            history, thread = note["history"] + turn.history, turn.thread or note["thread"]
            photos = [*note.get("photos", ()), *turn.earlier_photos]
            self._turn = dataclasses.replace(turn, history=history, thread=thread, earlier_photos=photos)

    async def _open_question(self) -> Question | None:
        turn = self._turn
        if turn.thread:
            view = await self._runtime.waiting_on_thread(self._caller, turn.graph, turn.thread)
            return _question(view) if view else None
        if not turn.history:
            return None
        question = await self._take_question(self._transcript_name(turn.history))
        if question is None and self._caller.user_in_body:  # the conversation may have begun without a name
            nobody = msgspec.structs.replace(self._caller, user=None, user_id=None, user_in_body=False)
            return await Conversation(
                self._runtime, self._ownership, self._lock, nobody, turn, self._repeat
            )._open_question()
        return question

    async def _take_question(self, name: str) -> Question | None:
        """Runs whose conversations are the same word for word are alike, so each answer takes one of them."""
        async with self._lock(name):
            asked = await self._asked(name)
            while asked:
                question = asked.pop()
                await self._write(name, asked)
                if await self._is_open(question):
                    return question
        return None

    async def _is_open(self, question: Question) -> bool:
        try:
            view = await self._runtime.get(self._caller, question.run)
        except Refusal:
            return False  # the run has been deleted
        return any(each.id == question.id for each in view.approvals)

    async def _asked(self, name: str) -> list[Question]:
        return msgspec.convert(await self._read(name) or [], list[Question])

    async def _receipt(self) -> Receipt | None:
        key, is_retry = self._repeat
        if not (key or is_retry) or (note := await self._read(self._receipt_name())) is None:
            return None
        receipt = msgspec.convert(note, Receipt)
        if receipt.request != self._request():
            raise Refusal(409, "idempotency_conflict", "This idempotency key came with another request.")
        return receipt if key or receipt.at > time.time() - RETRY_WINDOW_SECONDS else None

    async def _keep_receipt(self, answers: Question | None) -> Receipt:
        """Without one, a retry could pass for the answer to the question that its first attempt led to."""
        receipt = Receipt(self._request(), time.time(), answers)
        if self._turn.thread or self._turn.history:
            await self._write(self._receipt_name(), receipt)
        return receipt

    def _request(self) -> str:
        turn = self._turn
        return fingerprint(
            (turn.graph, turn.text, turn.history, turn.thread, turn.previous_response, *turn.photos)
        )

    def _receipt_name(self) -> str:
        key = self._repeat.idempotency_key
        return self._name("key", key) if key else self._name("request", self._request())

    def _transcript_name(self, messages: list[Object]) -> str:
        said = [(each["role"], each["content"].split()) for each in messages[-REMEMBERED_MESSAGES:]]
        return self._name("transcript", self._turn.graph, said)

    def _name(self, *about: Json) -> str:
        caller = self._caller
        return fingerprint((caller.tenant, caller.key, caller.agents, caller.user_id, about))

    async def _read(self, name: str, space: str = NOTES) -> Json:
        found, note = (await self._ownership.look_up(self._caller, space, [name])).own.get(name) or (0, None)
        check_format(found)
        return note

    async def _write(self, name: str, note: object, space: str = NOTES) -> None:
        await self._ownership.claim(self._caller, space, [name], [FORMAT, note])


def _question(view: RunView) -> Question | None:
    asked = open_question(view)
    return Question(view.id, asked.id, (view.input_tokens, view.output_tokens)) if asked else None


def _message(role: str, content: str) -> Object:
    return {"role": role, "content": content}
