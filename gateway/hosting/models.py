"""A graph served as the model `graph/NAME`."""

import msgspec

from sluiceway.conversation.prompts import Declined
from sluiceway.conversation.replies import FinishReason
from sluiceway.gateway.hosting.conversations import Conversation
from sluiceway.gateway.hosting.replies import StreamedText, fault_of, refusal_of, reply_text
from sluiceway.gateway.hosting.runs import name_run, repeat_of, shown
from sluiceway.gateway.hosting.turns import read_turn
from sluiceway.gateway.http.streams import EventStream
from sluiceway.gateway.http.wire import Http
from sluiceway.gateway.llm.encoders import Ending, encoder_for
from sluiceway.gateway.llm.request import ModelRequest
from sluiceway.gateway.llm.routes import HostedModels
from sluiceway.gateway.llm.settings import GRAPH_PREFIX
from sluiceway.graph.runtime import Runtime
from sluiceway.graph.views import Event, Listener, Started, Token
from sluiceway.metering.usage import Usage
from sluiceway.policy.authority import Authority
from sluiceway.policy.identity import Caller
from sluiceway.policy.ownership import Ownership
from sluiceway.store.locks import Lock

ENDINGS: dict[str | None, FinishReason] = {
    "reply_cut_off": "length",
    "reply_filtered": "content_filter",
    "reply_refused": "content_filter",
}


class GraphModels(HostedModels):
    def __init__(self, runtime: Runtime, authority: Authority, ownership: Ownership, lock: Lock) -> None:
        self._runtime, self._authority, self._ownership, self._lock = runtime, authority, ownership, lock

    def names(self, caller: Caller) -> list[str]:
        allowed = (name for name in self._runtime.names() if self._authority.allows(caller, "graphs", name))
        return [GRAPH_PREFIX + name for name in allowed]

    async def serve(self, http: Http, caller: Caller, request: ModelRequest) -> None:
        encoder, streamed = encoder_for(request), StreamedText()
        turn = read_turn(request.model.removeprefix(GRAPH_PREFIX), request)
        await self._authority.require(caller, "graphs", turn.graph)
        conversation = Conversation(self._runtime, self._ownership, self._lock, caller, turn, repeat_of(http))

        async def converse(listen: Listener | None) -> tuple[bytes, Ending]:
            """The events of what the client has yet to get, and how the reply ends."""
            view = await conversation.take_turn(listen)
            name_run(http, view)
            if refusal := refusal_of(view):
                # The run may have refunded before it failed, so no client should try it again unasked.
                http.reply_headers["x-should-retry"] = "true" if refusal.retry_after else "false"
                raise refusal
            said, fault = reply_text(view, turn.text), fault_of(view)
            refused = said if fault == "reply_refused" and encoder.has_refusals else None
            rest = "" if refused else streamed.finish(said)
            await conversation.remember(view, streamed.text or said, encoder.continuable_id())
            read, written = conversation.tokens_before
            used = Usage(input=view.input_tokens - read, output=view.output_tokens - written)
            events = encoder.begin(Declined()) + encoder.add(refused) if refused else encoder.text(rest)
            reason = ENDINGS.get(None if refused else fault, "stop")
            return events + encoder.end(), Ending(reason, used, {"sluiceway": shown(http, view)})

        if not request.streams:
            _, ending = await converse(None)
            await http.reply(encoder.whole(ending))
            return

        stream = EventStream(http, encoder.opening(), request.error_event)

        async def listen(event: Event) -> None:
            if isinstance(event, Started):
                name_run(http, event)
            elif piece := streamed.add(event):
                await stream.send(encoder.text(piece))
            elif isinstance(event, Token) and event.text:
                await stream.send(encoder.aside(msgspec.to_builtins(event)))

        async with stream.running():
            rest, ending = await converse(listen)
            await stream.send(rest + encoder.closing(ending))
