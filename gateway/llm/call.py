"""The model APIs' adapter: a parsed request, as the pipeline sees it."""

import asyncio
import functools
from collections.abc import Collection, Iterable, Mapping, Sequence
from itertools import groupby
from typing import Protocol, TypeVar

import msgspec
from cachetools import LRUCache
from multidict import MultiMapping

from sluiceway.conversation.values import Object, string
from sluiceway.gateway.attribution.threads import thread_in
from sluiceway.gateway.llm import thinking
from sluiceway.gateway.llm.access import Access, Admitted
from sluiceway.gateway.llm.balancing import affinity_of
from sluiceway.gateway.llm.defaults import defaults_for, with_defaults
from sluiceway.gateway.llm.destinations import Destination, Directory
from sluiceway.gateway.llm.estimate import TokenEstimate
from sluiceway.gateway.llm.output_limits import Corrections
from sluiceway.gateway.llm.pricing import Pricing
from sluiceway.gateway.llm.quoting import Quoter
from sluiceway.gateway.llm.request import ModelRequest
from sluiceway.gateway.llm.settings import ModelSettings
from sluiceway.gateway.llm.signatures import signed_blocks
from sluiceway.gateway.llm.slice_parts import settings_part, slice_parts
from sluiceway.gateway.llm.slices import SliceCache, as_body
from sluiceway.gateway.llm.target import BaseModelCall, Metering, ModelTarget, able_targets
from sluiceway.gateway.llm.tools import is_run_by_provider
from sluiceway.gateway.llm.translation.requests import Translator
from sluiceway.gateway.pipeline.adapters import Adapter, Core
from sluiceway.gateway.pipeline.contract import OfferedName, Sink
from sluiceway.gateway.pipeline.slots import Slot
from sluiceway.gateway.pipeline.state import Attempt
from sluiceway.gateway.upstreams.settings import UpstreamSettings
from sluiceway.metering.tokens import TokenCounter
from sluiceway.policy.decisions import Kind
from sluiceway.policy.identity import Caller
from sluiceway.redaction.history import Turns
from sluiceway.redaction.messages import RawMessage, raw_message
from sluiceway.redaction.parts import Part
from sluiceway.redaction.threads import HUGE_BYTES
from sluiceway.store.errors import Refusal
from sluiceway.store.sealing import TenantKeys

UNREADABLE_TOKENS = (
    "Token ids cannot be checked for personal data."
    " Send text (in LangChain, set check_embedding_ctx_length=False)."
)

BOOKKEEPING = ("metadata", "prompt_cache_key", "user", "safety_identifier", "client_metadata")
"""Fields that change no answer, and that a client may fill afresh when it sends a request again."""

Api = TypeVar("Api", bound=ModelRequest)


class Settings(Protocol):
    @property
    def upstreams(self) -> Mapping[str, UpstreamSettings]: ...
    @property
    def models(self) -> Mapping[str, ModelSettings]: ...


class Models(Adapter):
    def __init__(self, core: Core) -> None:
        super().__init__(core)
        self.directory = Directory({}, {})
        self.access = Access(lambda: self.directory, core.authority, core.ownership)
        self.slices, self._huge_turn = SliceCache(), asyncio.Lock()
        self.counter, pricing = TokenCounter(), Pricing()
        corrections = LRUCache[tuple[str, str, str], Corrections](10_000)
        self.metering = Metering(
            core.ledger, self.counter, pricing, Quoter(pricing, self.counter), corrections, Translator()
        )

    def configure(self, config: Settings) -> None:
        self.directory = Directory(config.upstreams, config.models)

    def forget(self) -> None:
        self.slices.forget()
        self.metering.translator.forget()

    async def parse(self, api: type[Api], caller: Caller, raw: bytes, headers: MultiMapping[str]) -> Api:
        keys = await self.core.store.keyring.of(caller.tenant)
        if len(raw) <= HUGE_BYTES:
            return api(raw, headers, keys, self.slices)
        async with self._huge_turn:  # so that streams go on between its steps, and one is decoded at a time
            return await asyncio.to_thread(api, raw, headers, keys, self.slices)

    async def call(self, caller: Caller, request: ModelRequest, sink: Sink) -> Attempt:
        attempt = await self.core.pipeline.call(caller, call := ModelCall(self, request), sink)
        call.note_served(attempt)
        return attempt


class ModelCall(BaseModelCall):
    kind = "llm"
    takes_defaults = True

    def __init__(self, models: Models, request: ModelRequest) -> None:
        self._models = models
        self._parts: list[Part] = []
        self._given: list[Part] = []
        self._with_defaults: list[tuple[ModelCall, Object]] = []
        self.parsed = request
        self.factors = request.cost_factors()
        self.admitted = Admitted([])
        self.is_masked = False
        self.endpoint, self.headers, self.streams = request.endpoint, request.headers, request.streams
        self.conversation, self.wants_json = request.conversation(), request.wants_json
        self.thread = thread_in(request.body)
        self.starts_work = self.factors is not None

    @functools.cached_property
    def estimate(self) -> TokenEstimate:
        assert self.factors
        return TokenEstimate(self.parsed, self.factors, self.admitted.stored_tokens, self._models.counter)

    def permissions(self) -> Iterable[tuple[Kind, str]]:
        return self.parsed.permissions()

    def offered_tools(self) -> Sequence[OfferedName]:
        return [
            OfferedName(string(each.definition, "name") or each.name, each.name, is_run_by_provider(each))
            for each in self.parsed.tools
        ]

    def identity(self) -> bytes | None:
        parsed = self.parsed
        if not (self.conversation or parsed.endpoint in ("responses.retrieve", "responses.cancel")):
            return None
        settings = {name: value for name, value in parsed.body.items() if name not in BOOKKEEPING}
        stated = msgspec.json.encode((self.endpoint, self.streams, settings), order="sorted")
        return b"".join([stated, *(each.digest for each in parsed.slices[:-1])])

    async def authorize(self, caller: Caller) -> tuple[Caller, Sequence[ModelTarget]]:
        references = [each for part in self.parsed.slices for each in part.outline.references]
        is_balanced = self._models.directory.is_balanced
        self._affinity = affinity_of(caller, self.parsed if is_balanced else None)
        self.admitted = await self._models.access.admit(caller, self.parsed.model, references, self._affinity)
        caller, self.barred = self.admitted.acting(caller), self.admitted.barred
        candidates = [each for each in self.admitted.candidates() if self.reaches(each[0])]
        usual = [await self._target(caller, to, False) for to, is_larger in candidates if not is_larger]
        larger = [await self._target(caller, to, True) for to, is_larger in candidates if is_larger]
        return caller, able_targets(self, usual) + larger if usual else []

    def reaches(self, to: Destination) -> bool:
        return True

    def note_served(self, attempt: Attempt) -> None:
        """So that the conversation's next call goes where its prompt is now cached."""
        call = attempt.call
        if self._models.directory.is_balanced and call.status < 300 and self.factors:
            self._models.access.balancer.note_served(
                call.tenant, call.alias or "", attempt.target.upstream, self._affinity
            )

    async def _target(self, caller: Caller, to: Destination, is_larger: bool) -> ModelTarget:
        models, request = self._models, self
        if to.settings.defaults and self.takes_defaults:
            defaults = defaults_for(self.parsed, to)
            request = ModelCall(models, with_defaults(self.parsed, defaults))
            request.admitted = self.admitted
            self._with_defaults.append((request, defaults))
        alias = await models.core.authority.label(caller.tenant, to.alias)
        target = ModelTarget(request, caller, to, alias, models.access, models.metering)
        target.health = (
            models.access.balancer.health(caller.tenant, to, target.model) if target.model else None
        )
        target.is_larger = is_larger
        return target

    def as_probe(self) -> "ModelCall":
        return ModelCall(self._models, self.parsed.as_probe())

    def estimated_tokens(self) -> int:
        return self.estimate.likely() if self.factors else 0

    def messages(self, keys: TenantKeys) -> Sequence[RawMessage]:
        return self.parsed.messages

    def masking_thread(self, caller: Caller) -> str | None:
        return f"responses {self.admitted.chain or caller.run_id}" if self.parsed.keeps_history else None

    async def slots(self, caller: Caller) -> list[Slot]:
        """One for each slice, which holds it as a `Part`. From here on the call counts as masked."""
        self.is_masked, parsed = True, self.parsed
        for variant, _ in self._with_defaults:
            variant.is_masked = True
        if any(each.outline.token_ids for each in parsed.slices):
            raise Refusal(403, "pii_blocked", UNREADABLE_TOKENS, rule="pii.upstream")
        # Blocks that the provider signed for this caller must go back to it unchanged.
        issued: Collection[str] = ()
        if signed := [id_ for each in parsed.slices for id_ in each.outline.signed_ids]:
            issued = await self._models.access.issued_to(caller, self.admitted, signed)
        self._parts = slice_parts(parsed.layout, parsed.slices[:-1], issued)
        self._parts.append(settings_part(parsed.layout, parsed.body))
        self._given = self._parts.copy()
        return [Slot(self._parts, at) for at in range(len(self._parts))]

    def turns(self) -> Turns | None:
        if self.conversation is None:
            return None
        replies, at = [], 0
        for is_reply, group in groupby(
            [each.outline.role == "assistant" for each in self.parsed.slices[:-1]]
        ):
            start, at = at, at + len(list(group))
            if is_reply:
                replies.append(range(start, at))
        return Turns(replies, at)

    def expect_masked_reply(self, keys: TenantKeys) -> None:
        parsed, changed = self.parsed, {}
        parsed.withholding_keys = keys
        for at, each in enumerate(parsed.slices[:-1]):
            if thinking.MARK.encode() in each.raw:
                for block in signed_blocks(as_body(parsed.layout, each.field, value := each.decoded())):
                    thinking.put_back(keys, block)
                changed[at] = raw_message(parsed.keys, value)
        self._replace(changed)

    def apply_masking(self) -> None:
        pairs = enumerate(zip(self._parts, self._given, strict=True))
        self._replace({at: part for at, (part, given) in pairs if part is not given})
        self._parts = self._given = []

    def _replace(self, slices: Mapping[int, RawMessage]) -> None:
        self.parsed.replace(slices)
        vars(self).pop("estimate", None)  # a placeholder is longer than most values
        self._renew_defaults()

    def _renew_defaults(self) -> None:
        """In place, since the targets hold these copies already."""
        for each, defaults in self._with_defaults:
            vars(each.parsed).update(vars(with_defaults(self.parsed, defaults)))

    def error_event(self, refusal: Refusal) -> bytes:
        return self.parsed.error_event(refusal)
