"""Settling a batch: its hold stays until the provider has finished, and its results then give its cost."""

import contextlib
import logging
from collections.abc import AsyncIterator
from urllib.parse import quote

import msgspec
from multidict import CIMultiDict

from sluiceway.conversation.values import Object, field, string
from sluiceway.gateway.llm.call import Models
from sluiceway.gateway.llm.chat_decoder import ChatDecoder
from sluiceway.gateway.llm.decoding import ModelDecoder
from sluiceway.gateway.llm.destinations import Destination
from sluiceway.gateway.llm.endpoints.batch_lines import split_lines
from sluiceway.gateway.llm.endpoints.call import headers_for
from sluiceway.gateway.llm.messages import MessagesDecoder
from sluiceway.gateway.llm.responses import ResponsesDecoder
from sluiceway.gateway.upstreams.client import LARGEST_REPLY, Outgoing, Reply, UpstreamFailure, reply_object
from sluiceway.metering.books import OpenCall
from sluiceway.metering.budgets import dollars
from sluiceway.metering.prices import BATCH, ZERO
from sluiceway.metering.quotes import CostFactors
from sluiceway.policy.identity import Caller
from sluiceway.store.errors import Refusal
from sluiceway.store.records.calls import Call

log = logging.getLogger(__name__)

ENDS = ("completed", "failed", "expired", "cancelled", "ended")


def has_ended(batch: Object) -> bool:
    return (string(batch, "status") or string(batch, "processing_status")) in ENDS


async def claim_results(models: Models, owner: Caller, to: Destination, batch: Object) -> None:
    if files := [each for name in ("output_file_id", "error_file_id") if (each := string(batch, name))]:
        detail = {"upstream": to.upstream_name, "alias": to.alias, "is_results": True}
        await models.access.claim(owner, to, files, detail, "file")


async def settle_batches(models: Models, tenant: str | None = None) -> None:
    """For those that nobody asks about."""
    for entry in await models.core.ledger.open_batches():
        if tenant in (None, entry.call.tenant):
            await settle_batch(models, entry)


async def settle_batch(models: Models, entry: OpenCall) -> None:
    """Does nothing while it runs, or while its upstream cannot say. Each process may try; one succeeds."""
    call, batch = entry.call, entry.batch
    if batch is None or (to := models.directory.at(call.upstream or "", batch.alias)) is None:
        return
    is_anthropics = batch.path == "/messages"
    address = f"{'/messages' * is_anthropics}/batches/{quote(batch.id, safe='')}"

    @contextlib.asynccontextmanager
    async def get(path: str) -> AsyncIterator[Reply]:
        request = Outgoing(
            "GET", to.url(path), headers_for(to, call.tenant, CIMultiDict(), is_anthropics), None
        )
        async with models.core.upstreams.send(request, to.upstream_name, to.timeout) as reply:
            if reply.status >= 400:
                raise UpstreamFailure(reply.status, "upstream_error", f"It answered {reply.status}.")
            yield reply

    try:
        async with get(address) as reply:
            state = reply_object(await reply.whole()) or {}
        if not has_ended(state):
            return
        await claim_results(
            models, Caller(tenant=call.tenant, key=None, run_id="", user_id=call.user_id), to, state
        )
        total = _emptied(call, "batch_failed" if state.get("status") == "failed" else None)
        output = string(state, "output_file_id")
        if is_anthropics or output:
            async with get(
                f"/files/{quote(output, safe='')}/content" if output else f"{address}/results"
            ) as reply:
                async for line in split_lines(reply.chunks(), LARGEST_REPLY):
                    _add(models, to, batch.path, reply_object(line) or {}, total)
        elif field(state, "request_counts", "completed"):  # Azure can write them to the caller's own storage
            total = call
    except Refusal as error:
        if error.status != 404:
            log.warning("The batch of %s cannot be settled yet. %s", call.call_id, error.message)
            return
        total = call  # its results are gone, so it is charged as it was held
    if total.usage_source == "estimated" and entry.hold.amount:
        entry.likely_cost, total.cost_usd = total.cost_usd, dollars(entry.hold.amount)
    await models.core.ledger.settle(msgspec.structs.replace(entry, call=total))


def _emptied(call: Call, error: str | None) -> Call:
    return msgspec.structs.replace(
        call,
        status=200,
        error=error,
        usage_source="reported",
        input_tokens=0,
        cost_usd=ZERO,
        cache_savings_usd=ZERO,
    )


def _add(models: Models, to: Destination, path: str, result: Object, total: Call) -> None:
    """Each request has its own price, since a long prompt can have a higher one. A failed one is free."""
    body = field(result, "result", "message") or field(result, "response", "body")
    if not isinstance(body, dict) or body.get("error"):
        return
    decoder = _decoder(path)
    decoder.read_body(body)
    decoder.tier = BATCH
    if (usage := decoder.usage) is None:
        total.usage_source = "estimated"
        return
    factors = CostFactors(tier=BATCH, generates=path != "/embeddings")
    cost, savings, _ = models.metering.pricing.cost(to, factors, decoder, usage)
    total.cost_usd = None if cost is None or total.cost_usd is None else total.cost_usd + cost
    total.cache_savings_usd = (total.cache_savings_usd or ZERO) + (savings or ZERO)
    total.input_tokens += usage.input
    total.cached_tokens += usage.cached
    total.cache_write_tokens += usage.cache_write
    total.output_tokens += usage.output
    total.reasoning_tokens += usage.reasoning


def _decoder(path: str) -> ModelDecoder:
    if path == "/messages":
        return MessagesDecoder({}, issues_id=False, issues_signed=False)
    return ResponsesDecoder() if path == "/responses" else ChatDecoder()
