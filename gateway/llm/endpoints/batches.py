"""Uploading a batch's file, starting a batch, and asking about one."""

import contextlib
import re
from collections.abc import Sequence
from decimal import Decimal

import msgspec

from sluiceway.conversation.values import Object, field, string
from sluiceway.gateway.llm.destinations import Destination
from sluiceway.gateway.llm.endpoints.batch_lines import Lines, Moved, Plan, require_readable_results
from sluiceway.gateway.llm.endpoints.batch_results import (
    claim_results,
    has_ended,
    settle_batch,
    settle_batches,
)
from sluiceway.gateway.llm.endpoints.call import EndpointCall, EndpointTarget
from sluiceway.gateway.llm.endpoints.decoder import EndpointDecoder
from sluiceway.gateway.llm.endpoints.uploads import Spool
from sluiceway.gateway.pipeline.contract import Target
from sluiceway.gateway.pipeline.slots import Slot
from sluiceway.gateway.upstreams.client import Outgoing
from sluiceway.metering.books import OpenBatch, OpenCall
from sluiceway.metering.budgets import FREE, Hold, Quote, Terms, dollars
from sluiceway.metering.prices import BATCH, ZERO
from sluiceway.metering.usage import Usage
from sluiceway.policy.identity import Caller
from sluiceway.store.errors import Refusal, bad_request
from sluiceway.store.records.base import Json
from sluiceway.store.records.calls import Call

DAY = 86_400


class BatchFile(EndpointCall):
    """The file that goes upstream is the gateway's own writing of the caller's."""

    written_for: Destination | None = None

    async def authorize(self, caller: Caller) -> tuple[Caller, Sequence[Target]]:
        if len(self.asked.files) != 1:
            raise bad_request("A batch's upload must have one file.")
        self._given = self.asked.files[0].content
        self.only_to = await self.write_for(caller, [])
        return await super().authorize(caller)

    async def write_for(self, caller: Caller, homes: list[Destination]) -> list[Destination]:
        """A model's name, limits and price differ by upstream. Returns those that could take the file."""
        files, lines = self.asked.files, Lines(self.models, caller, self.headers, homes)
        if files[0].content is not self._given:
            files[0].content.close()
        written = self.cleanup.enter_context(contextlib.closing(Spool()))
        files[0], self.written_for = files[0]._replace(content=written), None
        try:
            await lines.rewrite_file(self._given, written, self.models.core.server.max_body)
        except Moved as moved:
            return await self.write_for(caller, moved.homes)
        self.written_for, self.notes = lines.homes[0], {"plan": msgspec.to_builtins(lines.plan)}
        return lines.homes

    def new_target(self, caller: Caller, to: Destination, alias: str) -> EndpointTarget:
        return _NewBatchFile(self, caller, to, alias)

    async def slots(self, caller: Caller) -> list[Slot]:
        self.asked.files[0] = self.asked.files[0]._replace(filename="batch.jsonl")
        return self.text_slots(caller)


class FileDeletion(EndpointCall):
    def new_target(self, caller: Caller, to: Destination, alias: str) -> EndpointTarget:
        return _DeletedFile(self, caller, to, alias)


class BatchCall(EndpointCall):
    address = ""
    """The gateway's own, as this caller reaches it."""
    requests = b""
    """The body of an Anthropic batch, which has its requests inside."""
    plan: Plan | None = None

    async def authorize(self, caller: Caller) -> tuple[Caller, Sequence[Target]]:
        if not self.row.body:
            return await super().authorize(caller)
        self.starts_work, self.notes = True, {"user": caller.user_id}
        if self.is_anthropics:
            await self._write_for(caller, [])
            return await super().authorize(caller)
        if not self.asked.fields.input_file_id:
            raise bad_request("`input_file_id` is required.")
        await require_readable_results(self.models, caller)
        authorized = await super().authorize(caller)
        if (plan := field(self.admitted.detail, "plan")) is None:
            raise bad_request("The input file must be uploaded through this gateway, with `purpose` batch.")
        self.plan, self.admitted.background_call = msgspec.convert(plan, Plan), None
        for kind, name in sorted(self.plan.needs):  # the policy may have changed, or this is another agent
            await self.models.core.authority.require(caller, kind, name)
        return authorized

    async def _write_for(self, caller: Caller, homes: list[Destination]) -> None:
        lines = Lines(self.models, caller, self.headers, homes)
        try:
            self.asked.body.update(await lines.rewrite_list(self.requests))
        except Moved as moved:
            await self._write_for(caller, moved.homes)
        else:
            self.only_to, self.plan = lines.homes[:1], lines.plan

    async def slots(self, caller: Caller) -> list[Slot]:
        return [] if self.is_anthropics else self.text_slots(caller)  # its requests are masked already

    def new_target(self, caller: Caller, to: Destination, alias: str) -> EndpointTarget:
        return (_NewBatch if self.row.body else _StoredBatch)(self, caller, to, alias)

    def point_here(self, batch: Object) -> bool:
        """Anthropic's SDK sends the caller's key to whatever address a batch gives for its results."""
        if batch.get("results_url"):
            batch["results_url"] = f"{self.address}/v1/messages/batches/{string(batch, 'id')}/results"
        return bool(batch.get("results_url"))

    async def claim_results(self, caller: Caller, to: Destination, batch: Object, detail: Json) -> None:
        """They belong to the batch's end user, whoever asks first."""
        if detail is not None:
            owner = msgspec.structs.replace(caller, user_id=string(detail, "user"))
            await claim_results(self.models, owner, to, batch)


class _NewBatchFile(EndpointTarget):
    request: BatchFile

    async def encode(self, call: Call, hold: Hold | None) -> Outgoing:
        if self.request.written_for is not self.to:
            await self.request.write_for(self.caller, [self.to])
        return await super().encode(call, hold)


class _DeletedFile(EndpointTarget):
    async def encode(self, call: Call, hold: Hold | None) -> Outgoing:
        if field(self.request.admitted.detail, "is_results"):  # only they say what their batch cost
            await settle_batches(self.request.models, self.caller.tenant)
        return await super().encode(call, hold)


class _BatchTarget(EndpointTarget):
    request: BatchCall

    def decoder(self) -> EndpointDecoder:
        super().decoder().rewriter = self.request.point_here
        return self.reply


class _StoredBatch(_BatchTarget):
    async def encode(self, call: Call, hold: Hold | None) -> Outgoing:
        if self.request.row.method == "DELETE":  # its results go with it
            await self._settle()
        return await super().encode(call, hold)

    async def settled(self) -> None:
        request = self.request
        await request.claim_results(self.caller, self.to, self.reply.body, request.admitted.detail)
        if has_ended(self.reply.body) or request.row.downloads:
            await self._settle()

    async def _settle(self) -> None:
        models, pending = self.request.models, self.request.admitted.background_call
        if pending and (entry := await models.core.ledger.find_open(self.caller.tenant, pending)):
            await settle_batch(models, entry)


class _NewBatch(_BatchTarget):
    def __init__(self, request: BatchCall, caller: Caller, to: Destination, alias: str) -> None:
        super().__init__(request, caller, to, alias)
        self.model = to.settings.model or alias

    @property
    def _plan(self) -> Plan:
        assert self.request.plan
        return self.request.plan

    def estimate(self, entry: OpenCall) -> None:
        call, tariff = entry.call, self.request.models.metering.pricing.tariff(self.to, BATCH)
        call.input_tokens, call.usage_source = self._plan.input_tokens, "estimated"
        call.cost_usd = tariff.cost(Usage(input=call.input_tokens)) if tariff else None
        window = re.fullmatch(r"(\d{1,3})([hd])", self.request.asked.fields.completion_window or "")
        entry.wait_seconds = DAY + (int(window[1]) * (DAY if window[2] == "d" else 3600) if window else DAY)

    async def quote(self, smallest_budget: Decimal) -> Quote:
        if self._plan.most is not None:
            return Quote([Terms(self._plan.most, ZERO)])
        if not self.request.models.core.pipeline.is_capped(self.caller):
            return FREE
        message = (
            "No budget applied when this file was uploaded, so its requests have no limits. Upload it again."
        )
        raise Refusal(403, "cost_unbounded", message, rule="budget")

    async def authorize_reply(self, call: Call) -> None:
        await super().authorize_reply(call)
        await self.request.claim_results(self.caller, self.to, self.reply.body, self.request.notes)

    def outlives_caller(self) -> bool:
        return True

    def charge(self, entry: OpenCall, *, may_be_billed: bool, was_cut: bool) -> bool:
        call = entry.call
        if may_be_billed and (batch := string(self.reply.body, "id")):
            entry.batch, call.status = OpenBatch(batch, self._plan.alias, self._plan.path), 500
            return False
        if not may_be_billed or self.reply.error:
            call.input_tokens, call.cost_usd, call.usage_source = 0, ZERO, "none"
        elif entry.hold.amount:  # it may be running, under an id that never arrived
            call.cost_usd = dollars(entry.hold.amount)
        return True
