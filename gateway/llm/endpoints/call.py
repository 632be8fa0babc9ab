"""A request to an endpoint in the table, as the pipeline sees it."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from decimal import Decimal
from urllib.parse import parse_qsl, quote, urlencode

import msgspec
from multidict import MultiMapping

from sluiceway.conversation.values import Object, objects, string
from sluiceway.gateway.http.errors import openai_error
from sluiceway.gateway.http.sse import json_event
from sluiceway.gateway.http.wire import tag_text
from sluiceway.gateway.llm.access import Admitted
from sluiceway.gateway.llm.balancing import STORAGE, Affinity
from sluiceway.gateway.llm.call import UNREADABLE_TOKENS, Models
from sluiceway.gateway.llm.chat import Chat
from sluiceway.gateway.llm.contents import Contents
from sluiceway.gateway.llm.destinations import Destination
from sluiceway.gateway.llm.endpoints.contexts import NotSpoken
from sluiceway.gateway.llm.endpoints.decoder import EndpointDecoder
from sluiceway.gateway.llm.endpoints.meters import Asked, Work
from sluiceway.gateway.llm.endpoints.table import Endpoint
from sluiceway.gateway.llm.endpoints.uploads import encode_form, is_form
from sluiceway.gateway.llm.errors import missing_endpoint
from sluiceway.gateway.llm.messages import Messages, anthropic_error
from sluiceway.gateway.llm.request import upstream_headers
from sluiceway.gateway.llm.stored_ids import Reference, presented_ids
from sluiceway.gateway.llm.target import ProviderTarget
from sluiceway.gateway.llm.tools import responses_tools
from sluiceway.gateway.pipeline.contract import ParsedRequest, Target
from sluiceway.gateway.pipeline.slots import Slot
from sluiceway.gateway.upstreams.client import Outgoing
from sluiceway.metering.books import OpenCall
from sluiceway.metering.budgets import Hold, Quote, Terms, dollars, picodollars
from sluiceway.metering.prices import PICODOLLAR, ZERO, Tariff, listed_tariff
from sluiceway.metering.quotes import unpriced
from sluiceway.metering.usage import openai_usage, reported_cost
from sluiceway.policy.decisions import Kind
from sluiceway.policy.identity import Caller
from sluiceway.redaction.messages import RawMessage, raw_message
from sluiceway.store.errors import Refusal
from sluiceway.store.records.calls import Call
from sluiceway.store.sealing import TenantKeys

PASSED_QUERY = frozenset({"after", "after_id", "limit", "order", "include", "include[]", "purpose", "beta"})
SETTINGS = frozenset(
    """voice size quality style background output_format response_format stream_format moderation language
    user safety_identifier purpose endpoint completion_window input_file_id previous_request_id
    encrypted_edit_state""".split()  # noqa: SIM905
)
"""Masking passes over these, since a voice is often named like a person."""
CAPTURED = ("prompt", "input", "query")


def cannot_mask(why: str, rule: str = "pii.upstream") -> Refusal:
    return Refusal(403, "pii_blocked", f"{why}, so this tenant's policy refuses it (rule {rule}).", rule=rule)


def headers_for(
    to: Destination, tenant: str, given: MultiMapping[str], is_anthropics: bool
) -> dict[str, str]:
    joined = upstream_headers(Messages if is_anthropics else Chat, given, to, tenant)
    return {name: ",".join(joined.getall(name)) for name in joined}


class EndpointCall(ParsedRequest):
    kind = "llm"
    returned_headers = ("content-disposition",)

    def __init__(
        self,
        models: Models,
        row: Endpoint,
        asked: Asked,
        headers: MultiMapping[str],
        query: str,
        ids: Mapping[str, str],
        cleanup: ExitStack,
    ) -> None:
        self.cleanup = cleanup
        self.models, self.row, self.asked, self.headers, self.ids = models, row, asked, headers, ids
        self.query = [(name, value) for name, value in parse_qsl(query) if name in PASSED_QUERY]
        self.endpoint, self.starts_work = row.name, row.meter is not None
        self.streams = bool(asked.fields.stream) or asked.fields.stream_format == "sse"
        self.is_new = row.issues == "id" and not self._is_about_one
        """It stores something, and no id of the caller's says where."""
        self.stores = bool(row.of and row.body)
        # A failed try may have left a copy. That of a file is idle, but that of a batch would be billed.
        self.is_repeatable = not self.stores or (self.is_new and row.of != "batch")
        self.is_anthropics = row.is_anthropics or (row.of == "file" and "anthropic-version" in headers)
        self.is_form = row.body == "form" and is_form(headers)
        chosen = tag_text(headers.get("x-sluiceway-model", "")) or dict(parse_qsl(query)).get("model")
        self.model = (asked.fields.model or row.default_model if row.meter else chosen) or ""
        self.only_to: list[Destination] = []
        """Set where something else has decided where it goes."""
        self.notes: Object = {}
        """Kept with the id that the reply issues."""
        self.admitted = Admitted([])

    def permissions(self) -> Iterable[tuple[Kind, str]]:
        yield from (("tools", tool.name) for tool in responses_tools({"input": self.asked.fields.items}))
        if drawer := string(self.asked.body, "svg", "model") or string(self.asked.body, "svg[model]"):
            yield "models", drawer

    def reaches(self, to: Destination) -> bool:
        if self.is_anthropics:
            return to.speaks("messages")
        return to.speaks("responses") or (to.speaks("chat") and self.row.of in (None, "file", "batch"))

    def homes(self, caller: Caller) -> list[Destination]:
        """Where the caller can store things, the likeliest first: the upstreams of the models it may use."""
        usable = self.models.access.usable_upstreams(caller)
        home = ("anthropic",) if self.is_anthropics else ("openai", "azure")
        return sorted(
            filter(self.reaches, usable),
            key=lambda to: (not to.belongs_to(caller.tenant), to.provider.name not in home),
        )

    async def authorize(self, caller: Caller) -> tuple[Caller, Sequence[Target]]:
        await self._check_reply_rule(caller)
        references, access = list(self._references()), self.models.access
        if self.only_to:
            self.admitted = Admitted(self.only_to)
        elif self.row.meter or (self.model and not self._is_about_one):
            self.admitted = await access.admit(caller, self.model, references, Affinity(caller.run_id))
            if not self.row.meter:  # what is stored for one model is of no use at its fallback's upstream
                own = [to for to in self.admitted.destinations if to.alias == self.model]
                self.admitted.destinations = access.balancer.paused_last(caller.tenant, own)
            else:
                self.barred = [each for each in self.admitted.barred if not each[1]]
        elif self._is_about_one:
            self.admitted = await access.admit_stored(caller, references, self.reaches)
        else:
            self.admitted = await access.admit_new(caller, references, self.homes(caller))
        caller = self.admitted.acting(caller)
        usual = [to for to, is_larger in self.admitted.candidates() if self.reaches(to) and not is_larger]
        if not usual:
            named = "" if self._is_about_one else self.model
            raise NotSpoken(
                self.row.path, named and await self.models.core.authority.label(caller.tenant, named)
            )
        has_choice = self.row.meter or self.is_new
        return caller, [await self._target(caller, to) for to in usual[: None if has_choice else 1]]

    def new_target(self, caller: Caller, to: Destination, alias: str) -> "EndpointTarget":
        return (_PricedTarget if self.row.meter else EndpointTarget)(self, caller, to, alias)

    def messages(self, keys: TenantKeys) -> Sequence[RawMessage]:
        body = self.asked.body
        said = [{"role": "user", "content": body[name]} for name in CAPTURED if body.get(name)]
        return [raw_message(keys, each) for each in (*said, *objects(body.get("items")))]

    def masking_thread(self, caller: Caller) -> str | None:
        is_talk = self.row.of in ("conversation", "response")
        return f"responses {self.admitted.chain or caller.run_id}" if is_talk else None

    async def slots(self, caller: Caller) -> list[Slot]:
        if self.asked.files:
            raise cannot_mask("An uploaded file cannot be checked for personal data")
        return self.text_slots(caller)

    def text_slots(self, caller: Caller) -> list[Slot]:
        self._mode = self.models.core.authority.policy(caller.tenant).pii.upstream
        self._data = {name: value for name, value in self.asked.body.items() if name not in SETTINGS}
        contents = Contents({"input": self._data.pop("items", None)}, self._data)
        if contents.token_ids:
            raise Refusal(403, "pii_blocked", UNREADABLE_TOKENS, rule="pii.upstream")
        return contents.slots

    def apply_masking(self) -> None:
        if self._mode != "mask" and self.row.meter and self.row.meter.output != "output":
            raise cannot_mask("The text holds personal data, which cannot be put back into sound or an image")
        body = self.asked.body
        kept = {name: body[name] for name in body if name in SETTINGS or name == "items"}
        body.clear()
        body.update(kept | self._data)

    def error_event(self, refusal: Refusal) -> bytes:
        if not self.streams:  # only a dropped connection tells that a download is incomplete
            raise refusal
        return json_event(openai_error(refusal))

    @property
    def _is_about_one(self) -> bool:
        return "id" in self.ids or bool(self.asked.fields.input_file_id)

    def _references(self) -> Iterator[Reference]:
        body, fields = self.asked.body, self.asked.fields
        if self.row.of and "id" in self.ids:
            yield Reference(self.row.of, self.ids["id"])
        if fields.input_file_id:
            yield Reference("file", fields.input_file_id)
        yield from presented_ids("responses", {"input": fields.items})
        for name, value in body.items():
            leaf = name.rstrip("[]").rpartition("[")[2]  # a form's `images[][file_id]` is a `file_id`
            if leaf not in ("items", "metadata", "model", "models"):
                yield from presented_ids("media", {leaf: value})
        yield from presented_ids("media", {"model": fields.model})

    async def _target(self, caller: Caller, to: Destination) -> "EndpointTarget":
        alias = await self.models.core.authority.label(caller.tenant, to.alias)
        target = self.new_target(caller, to, alias)
        if self.row.meter and target.model:
            target.health = self.models.access.balancer.health(caller.tenant, to, target.model)
        elif self.is_new:
            target.health = self.models.access.balancer.health(caller.tenant, to, STORAGE)
        return target

    async def _check_reply_rule(self, caller: Caller) -> None:
        authority, row = self.models.core.authority, self.row
        if authority.policy(caller.tenant).pii.reply == "allow":
            return
        is_in_pieces = self.streams or self.asked.fields.response_format not in (None, "json", "text")
        if row.downloads or (row.name.startswith("audio.tr") and is_in_pieces):
            refusal = cannot_mask("A download, or a transcript in pieces, cannot be masked", "pii.reply")
            await authority.refuse(caller, refusal, observable=False)


class EndpointTarget(ProviderTarget):
    """For a request that costs nothing."""

    request: EndpointCall

    def __init__(self, request: EndpointCall, caller: Caller, to: Destination, alias: str) -> None:
        super().__init__(caller, to, alias)
        self.request = request
        if request.stores:
            self.retries = 0

    def body(self) -> Object:
        body, unowned = self.request.asked.body, self.request.admitted.unowned.get(self.upstream, ())
        if not body.get("items"):
            return body
        items = [
            {name: value for name, value in each.items() if name != "id" or string(each, "id") not in unowned}
            for each in body["items"]
        ]
        return body | {"items": items}

    async def encode(self, call: Call, hold: Hold | None) -> Outgoing:
        request, row = self.request, self.request.row
        path = row.path.format_map({name: quote(each, safe="") for name, each in request.ids.items()})
        url = self.to.url(path, urlencode(request.query))
        headers = headers_for(self.to, self.caller.tenant, request.headers, request.is_anthropics)
        if request.is_form:
            own, form = encode_form(self.body(), request.asked.files)
            return Outgoing(row.method, url, headers | own, form)
        return Outgoing(row.method, url, headers, msgspec.json.encode(self.body()) if row.body else None)

    def decoder(self) -> EndpointDecoder:
        self.reply = EndpointDecoder(self.request.row, self.request.asked.fields)
        return self.reply

    async def authorize_reply(self, call: Call) -> None:
        request = self.request
        listed_as = request.row.of if request.row.of in ("file", "batch") else None
        await request.models.access.authorize_reply(
            self.caller, request.admitted, self.to, call, self.reply, request.notes, listed_as
        )

    def reword(self, status: int, headers: dict[str, str], error: bytes) -> tuple[int, bytes]:
        advice = "Check its `base_url` and its `api`, or name a model at another upstream."
        missing = missing_endpoint(status, error, self.upstream, self.request.row.path, advice)
        if missing is None or self.request.ids:  # it may be the id that was not found
            return status, error
        return self.encode_error(missing, headers)

    def error_body(self, refusal: Refusal) -> Object:
        return anthropic_error(refusal) if self.request.is_anthropics else openai_error(refusal)


class _PricedTarget(EndpointTarget):
    def __init__(self, request: EndpointCall, caller: Caller, to: Destination, alias: str) -> None:
        super().__init__(request, caller, to, alias)
        assert request.row.meter
        self.model, self._meter = to.settings.model or alias, request.row.meter

    def body(self) -> Object:
        return super().body() | {"model": self.to.model}

    def estimate(self, entry: OpenCall) -> None:
        self._bounds = self._meter.bounds(self.request.asked, self.to.settings)
        self._apply(entry.call, self._bounds.likely)
        entry.call.usage_source = "estimated"

    async def quote(self, smallest_budget: Decimal) -> Quote:
        if self._meter.cost(self._tariff, self._bounds.likely) is None:
            raise unpriced(f"`{self.alias}` at this endpoint")
        if (most := self._meter.cost(self._tariff, self._bounds.most)) is None:
            message = "Nothing in this request limits its cost, so it cannot be used under a budget."
            raise Refusal(403, "cost_unbounded", message, rule="budget")
        return Quote([Terms(picodollars(most), ZERO)])

    def outlives_caller(self) -> bool:
        return True

    def charge(self, entry: OpenCall, *, may_be_billed: bool, was_cut: bool) -> bool:
        call, (likely, most), (units, usage) = entry.call, self._bounds, self.reply.reported
        if not may_be_billed or (self.reply.error and not self.reply.has_content):
            self._apply(call, Work(0, None))
            call.cost_usd, call.usage_source = ZERO, "none"
            return True
        if units is None and likely.units == most.units:  # the request itself says how many
            units = likely.units
        is_by_unit = self._meter.is_by_unit(self._tariff)
        is_known = (units if is_by_unit else usage) is not None and not (was_cut and not is_by_unit)
        self._apply(call, Work(units, usage) if is_known else likely)
        if not is_by_unit and (written := openai_usage(report := self.reply.body.get("svg_usage"))):
            author = listed_tariff(self.to.provider, string(report, "model") or "", None)
            more = author.cost(written) if author else None
            call.cost_usd = None if more is None or call.cost_usd is None else call.cost_usd + more
        if (stated := reported_cost(self.reply.body.get("usage"), self.to.provider)) is not None:
            call.cost_usd, is_known = stated.quantize(PICODOLLAR), True
        call.usage_source = "reported" if is_known else "estimated"
        if entry.hold.amount and not is_known:
            entry.likely_cost, call.cost_usd = call.cost_usd, dollars(entry.hold.amount)
        return True

    @property
    def _tariff(self) -> Tariff | None:
        return self.request.models.metering.pricing.tariff(self.to, None)

    def _apply(self, call: Call, work: Work) -> None:
        call.input_tokens, call.output_tokens = (
            (work.usage.input, work.usage.output) if work.usage else (0, 0)
        )
        call.cost_usd, call.cache_savings_usd = self._meter.cost(self._tariff, work), ZERO
