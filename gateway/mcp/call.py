"""A message to an MCP server, as the pipeline sees it."""

import contextlib
import shlex
from collections.abc import AsyncIterator, Iterable, Sequence
from decimal import Decimal

import msgspec
from multidict import MultiMapping

from sluiceway.conversation.values import Object, field, objects, string
from sluiceway.gateway.mcp import messages
from sluiceway.gateway.mcp.decoder import McpDecoder
from sluiceway.gateway.mcp.messages import CALL, INITIALIZE, LIST, LISTEN, SESSION_HEADER, TASK_METHODS
from sluiceway.gateway.mcp.pins import Pins
from sluiceway.gateway.mcp.sessions import Task
from sluiceway.gateway.mcp.transport import Exchange, ServerReply, Transport, event_of
from sluiceway.gateway.pipeline.contract import ParsedRequest, Target, ToolUse
from sluiceway.gateway.pipeline.slots import Slot
from sluiceway.gateway.upstreams.client import Outgoing, Upstreams, reply_object, traceparent
from sluiceway.metering.books import OpenCall
from sluiceway.metering.budgets import Hold, Quote, Terms, picodollars
from sluiceway.policy.authority import Authority
from sluiceway.policy.decisions import Kind, tool_rules
from sluiceway.policy.identity import Caller
from sluiceway.policy.tool_calls import guards_tools
from sluiceway.redaction.messages import RawMessage, raw_message
from sluiceway.store.errors import Refusal
from sluiceway.store.records.calls import Call
from sluiceway.store.sealing import TenantKeys

_WORK = (CALL, "prompts/get", "resources/read")
_HOUSEKEEPING = (
    *(INITIALIZE, messages.DISCOVER, "ping", "logging/setLevel", "completion/complete"),
    *(LIST, "prompts/list", "resources/list", "resources/templates/list", "tasks/list"),
    *(LISTEN, "resources/subscribe", "resources/unsubscribe"),
)
"""These make no ledger row, or every connection would look like several runs."""
_USER_DATA = ("arguments", "uri", "inputResponses", "argument", "context")


class McpCall(ParsedRequest):
    kind = "mcp"
    returned_headers = (SESSION_HEADER,)
    is_for_tool = True

    def __init__(
        self,
        exchange: Exchange,
        headers: MultiMapping[str],
        transport: Transport,
        authority: Authority,
        pins: Pins,
    ) -> None:
        self.exchange, self.headers, self.transport = exchange, headers, transport
        self.authority, self.pins = authority, pins
        self.message = message = exchange.message
        self.endpoint = message.method
        self.is_recorded = message.is_request and message.method not in _HOUSEKEEPING
        self.is_repeatable = message.is_request and not self.is_recorded
        self.starts_work = message.method in _WORK and not exchange.last_event_id
        # An answer or a cancellation belongs to a call that already has its place within the limits.
        self.skips_rate_limits = exchange.is_listening or not message.is_request
        self._unmasked: Object = {}
        if message.method == CALL:
            arguments = message.params.get("arguments") or {}
            name, server = message.name or "", exchange.server
            self.tool_use = ToolUse(name, arguments, starts=self.starts_work, server=server)

    def permissions(self) -> Iterable[tuple[Kind, str]]:
        if self.is_recorded:
            yield "mcp", self.exchange.server
        if self.tool_use:
            yield "tools", self.tool_use.name

    async def authorize(self, caller: Caller) -> tuple[Caller, Sequence[Target]]:
        exchange, label = self.exchange, self.authority.label
        if not self.is_recorded:
            await self.authority.require_connection(caller, "mcp", exchange.server)
        if self.tool_use and self.starts_work and exchange.settings.pin:
            await self._check_pin(caller, self.tool_use.name)
        may_be_held = self.message.method == messages.CANCELLED and guards_tools(
            self.authority.policy(caller.tenant)
        )
        if may_be_held and exchange.session:
            await exchange.owned.cancel(exchange.session, self.message.params.get("requestId"))
        if "requestState" in self.message.params:
            caller = self._continue(caller)
        if self.message.method in (*TASK_METHODS, LISTEN):
            caller = await self._check_tasks(caller)
        if self.is_recorded and self.endpoint not in (*_WORK, *TASK_METHODS):
            self.endpoint = await label(caller.tenant, self.endpoint)
        tool = await label(caller.tenant, self.tool_use.name) if self.tool_use else None
        return caller, [_McpTarget(self, caller, tool)]

    def messages(self, keys: TenantKeys) -> Sequence[RawMessage]:
        if not self.is_recorded:
            return []
        said = {key: self.message.params[key] for key in ("name", *_USER_DATA) if key in self.message.params}
        return [raw_message(keys, {"role": "user", "content": said})] if said else []

    async def slots(self, caller: Caller) -> list[Slot]:
        body, params = self.message.body, self.message.params
        self._unmasked = dict(params)
        if "result" in body:
            return [Slot(body, "result")]
        return [Slot(params, key) for key in _USER_DATA if key in params]

    def apply_masking(self) -> None:
        messages.mirror(self.exchange.headers, self._unmasked, self.message.params)
        if self.tool_use:
            self.tool_use.arguments = self.message.params.get("arguments") or {}

    async def check_wanted(self) -> None:
        exchange = self.exchange
        if exchange.session and await exchange.owned.is_cancelled(exchange.session, self.message.id):
            raise messages.cancelled()

    def error_event(self, refusal: Refusal) -> bytes:
        return event_of(messages.worded(refusal, self.message)).raw if self.message.is_request else b""

    def state_purpose(self) -> tuple[str, ...]:
        """What a sealed `requestState` is good for: the same call, as the client spelt it."""
        params = self._unmasked or self.message.params
        about = [params.get(each) or None for each in ("name", "uri", "arguments")]
        return "mcp state", self.message.method, msgspec.json.encode(about, order="sorted").decode()

    def _continue(self, caller: Caller) -> Caller:
        params = self.message.params
        if params["requestState"] is None:
            return caller
        opened = self.exchange.owned.unseal(str(params["requestState"]), *self.state_purpose())
        if opened is None:
            raise messages.invalid_params("This `requestState` was not issued for this call.")
        params["requestState"], run_id = opened
        if self.tool_use:
            self.tool_use.continues = True
        return _in_run(caller, run_id)

    async def _check_pin(self, caller: Caller, tool: str) -> None:
        server = self.exchange.server
        if tool in await self.pins.withheld(caller.tenant, server):
            command = shlex.join(["sluiceway", "mcp", "accept", server, tool, "--tenant", caller.tenant])
            message = f"The tool `{tool}` has changed, and is withheld until `{command}`."
            refusal = Refusal(403, "tool_changed", message, rule="mcp.pin")
            await self.authority.refuse(caller, refusal, f"tools:{tool}", observable=False)

    async def _check_tasks(self, caller: Caller) -> Caller:
        named = self.message.name or field(self.message.params, "notifications", "taskIds") or []
        ids = list(map(str, named if isinstance(named, list) else [named]))
        tasks = await self.exchange.owned.tasks(ids)
        if not tasks.keys() >= set(ids):
            refusal = Refusal(400, "invalid_params", "No such task.", rule="ownership")
            await self.authority.refuse(caller, refusal, "task", observable=False)
        if self.message.method == LISTEN:
            return caller
        if tool := tasks[ids[0]].tool:
            await self.authority.require(caller, "tools", tool)
            self.tool_use = ToolUse(tool, {}, starts=False, server=self.exchange.server)
        return _in_run(caller, tasks[ids[0]].run_id)


def _in_run(caller: Caller, run_id: str) -> Caller:
    return caller if caller.run_named else msgspec.structs.replace(caller, run_id=run_id, run_named=True)


class _McpTarget(Target):
    request: McpCall
    retries = 1

    def __init__(self, request: McpCall, caller: Caller, tool: str | None) -> None:
        self.request, self.model, self._caller = request, tool, caller
        self._exchange = exchange = request.exchange
        self.alias = self.upstream = exchange.server
        self.timeout, self.scrubber = exchange.timeout, exchange.settings.scrubber(caller.tenant)
        self._price = Decimal(0)
        if (use := request.tool_use) and use.starts:
            rules = tool_rules(request.authority.policy(caller.tenant), use.name)
            self._price = next((each.price for each in rules if each.price is not None), Decimal(0))

    def estimate(self, entry: OpenCall) -> None:
        entry.call.cost_usd = self._price

    async def quote(self, smallest_budget: Decimal) -> Quote:
        return Quote([Terms(picodollars(self._price), Decimal(0))])

    async def encode(self, call: Call, hold: Hold | None) -> Outgoing:
        """Only adds the trace. The transport builds the request from the exchange, so `send` ignores this."""
        caller, message = self._caller, self.request.message
        if caller.trace_id and self.request.is_recorded and "params" in message.body:
            self._exchange.headers["traceparent"] = parent = traceparent(caller, call)
            message.body["params"] = message.params | {"_meta": message.meta | {"traceparent": parent}}
        return Outgoing(message.verb, "", {}, None)

    @contextlib.asynccontextmanager
    async def send(self, upstreams: Upstreams, request: Outgoing) -> AsyncIterator[ServerReply]:
        exchange, method = self._exchange, self.request.message.method
        async with self.request.transport.send(exchange) as reply:
            reply.review = {LIST: self._filter_tools, "tasks/list": self._filter_tasks}.get(method)
            if exchange.session:
                reply.headers[SESSION_HEADER] = exchange.session.id
            yield reply

    def decoder(self) -> McpDecoder:
        use = self.request.tool_use
        self._decoder = McpDecoder(self._exchange, use.name if use else None, self._seal_state)
        return self._decoder

    async def authorize_reply(self, call: Call) -> None:
        self._decoder.needs_authorizing = False
        task = Task(self.request.message.name, call.run_id)
        await self._exchange.owned.claim_task(self._decoder.task_id or "", task)

    def reword(self, status: int, headers: dict[str, str], error: bytes) -> tuple[int, bytes]:
        message, code = self.request.message, field(reply_object(error), "error", "code")
        is_protocols = isinstance(code, int) and status in (400, 404)
        if is_protocols or (not message.is_request and status in (400, 404, 405, 409)):
            return status, error
        text = f"`{self.upstream}` answered with status {status}."
        if status in (401, 403):
            text += " Check its credential in the gateway's config."
        elif status in (404, 405):
            text += " Check its URL, and that it serves streamable HTTP."
        # Its 401 is about the gateway, not the caller. A 400 tells a client to try an earlier revision.
        refusal = Refusal(status if status in (400, 429) else 502, "upstream_error", text)
        headers["content-type"] = "application/json"
        status = 200 if messages.is_for_model(refusal, message) else refusal.status
        return status, msgspec.json.encode(messages.worded(refusal, message))

    def charge(self, entry: OpenCall, *, may_be_billed: bool, was_cut: bool) -> bool:
        """Of a call's rounds, only the last is charged."""
        has_run = may_be_billed and self._decoder.error != "rpc_error" and not self._decoder.asks_for_input
        entry.call.cost_usd = self._price if has_run else Decimal(0)
        return super().charge(entry, may_be_billed=may_be_billed, was_cut=was_cut)

    def _seal_state(self, state: str) -> str:
        return self._exchange.owned.seal((state, self._caller.run_id), *self.request.state_purpose())

    async def _filter_tools(self, result: Object) -> None:
        caller, exchange, authority = self._caller, self._exchange, self.request.authority
        named = [each for each in objects(result.get("tools")) if string(each, "name")]
        # One of each name, so that a second definition cannot pass under the first one's pin.
        tools = {each["name"]: each for each in named if authority.allows(caller, "tools", each["name"])}
        withheld: set[str] = set()
        if exchange.settings.pin:
            withheld = await self.request.pins.compare(
                caller.tenant,
                exchange.server,
                exchange.version,
                list(tools.values()),
                lambda subject: authority.entry(caller, "tool_changed", subject, "mcp.pin"),
            )
        result["tools"] = [tool for name, tool in tools.items() if name not in withheld]

    async def _filter_tasks(self, result: Object) -> None:
        tasks = objects(result.get("tasks"))
        own = await self._exchange.owned.tasks([str(each.get("taskId")) for each in tasks])
        result["tasks"] = [each for each in tasks if str(each.get("taskId")) in own]
