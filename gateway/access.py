"""The authorise step: where a request may go, and whether the ids and tools in it are the caller's to use."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from sluiceway.gateway.config import Config
from sluiceway.gateway.destinations import Destination, bare, resolve
from sluiceway.gateway.protocols.base import PROVIDER_IDS, Exchange, Reader, Reference, field
from sluiceway.policy.authority import Authority
from sluiceway.policy.decisions import decide
from sluiceway.policy.identity import Caller
from sluiceway.policy.ownership import Ownership
from sluiceway.policy.yaml_files import suggestion
from sluiceway.store.errors import Refusal
from sluiceway.store.records.base import Json
from sluiceway.store.records.calls import Call

UNKNOWN_HISTORY_TOKENS = 32_000
"""Held for a conversation, a prompt or a response whose size the gateway has not seen."""


@dataclass(slots=True)
class Admitted:
    destinations: list[Destination]
    """The target, then those of its fallbacks that the caller may use."""
    stored_tokens: int = 0
    """Input that the provider keeps, and will add to the request."""
    background_call: str | None = None
    """The call that made the response asked about, where it may still be open."""
    claims_ids: bool = True
    chain: str | None = None
    """The run that began the chain of responses which this request continues or reads."""


class Access:
    def __init__(self, config: Callable[[], Config], authority: Authority, ownership: Ownership) -> None:
        self._config = config
        self._authority = authority
        self._ownership = ownership

    async def admit(self, caller: Caller, exchange: Exchange) -> Admitted:
        destinations = await self._destinations(caller, exchange)
        for kind, name in dict.fromkeys(exchange.asks()):
            await self._authority.require(caller, kind, name)
        admitted = Admitted(destinations)
        by_space: defaultdict[str, list[Reference]] = defaultdict(list)
        for reference in exchange.references():
            by_space[reference.space].append(reference)
        for space, references in by_space.items():
            await self._check_ids(caller, exchange, space, references, admitted)
        return admitted

    async def vet_reply(
        self, caller: Caller, admitted: Admitted, to: Destination, call: Call, reader: Reader
    ) -> None:
        tools, reader.tools_called = reader.tools_called, []
        issued, reader.issued = reader.issued, []
        if issued and admitted.claims_ids:
            detail: dict[str, Json] = {"upstream": to.upstream_name, "alias": to.alias, "call": call.call_id}
            detail["chain"] = admitted.chain or call.run_id
            if reader.usage:
                detail |= {"input": reader.usage.input, "output": reader.usage.output}
            for space in {each.space for each in issued}:
                ids = [each.id for each in issued if each.space == space]
                await self._ownership.claim(caller, space, ids, detail)
        for name in tools if call.model else ():
            await self._authority.require(caller, "tools", name)

    def usable_models(self, caller: Caller) -> list[str]:
        """The names in the config, and for its patterns those that the policy spells out."""
        config = self._config()
        listed = self._authority.policy(caller.tenant).allow.models or ()
        names = (name for name in dict.fromkeys((*config.models, *listed)) if "*" not in name)
        return [each.alias for each in self.usable(caller, names)]

    async def _destinations(self, caller: Caller, exchange: Exchange) -> list[Destination]:
        if exchange.kind == "a2a":
            await self._authority.require(caller, "agents", exchange.target)
            return [exchange.destination()]
        if not exchange.target:
            return []  # the id that it names decides
        first = resolve(self._config(), exchange.target)
        if first is None or not first.serves(caller.tenant):
            label = await self._authority.label(caller.tenant, exchange.target)
            hint = suggestion(exchange.target, self.usable_models(caller))
            raise Refusal(404, "model_not_found", f"The model `{label}` does not exist. {hint}")
        await self._authority.require(caller, "models", exchange.target)
        return [first, *self.usable(caller, first.settings.fallbacks)]

    def usable(self, caller: Caller, names: Iterable[str]) -> list[Destination]:
        resolved = filter(None, (resolve(self._config(), name) for name in names))
        return [
            to
            for to in resolved
            if to.serves(caller.tenant) and self._authority.allows(caller, "models", to.alias)
        ]

    async def _check_ids(
        self, caller: Caller, exchange: Exchange, space: str, references: list[Reference], admitted: Admitted
    ) -> None:
        claims = await self._ownership.look_up(caller, space, [each.id for each in references])
        if not admitted.destinations:
            admitted.claims_ids = False
            detail = claims.own.get(references[0].id)
            admitted.destinations = self._home(caller, detail)
            admitted.background_call = field(detail, "call")
        policy, new = self._authority.policy(caller.tenant), []
        for reference in references:
            detail = claims.own.get(reference.id)
            if reference.id in claims.own:
                # Where another tenant has the same id, it is only safe at the upstream that issued it here.
                home = field(detail, "upstream") if reference.id in claims.shared else None
                safe = [to for to in admitted.destinations if home in (None, to.upstream_name)]
            elif reference.id in claims.foreign:
                safe = []
            elif reference.may_be_new:
                new.append(reference.id)
                continue
            elif space == PROVIDER_IDS and decide(policy, caller.agents, "ids", reference.id).allowed:
                safe = admitted.destinations
            else:
                safe = [to for to in admitted.destinations if to.belongs_to(caller.tenant)]
            if safe[:1] != admitted.destinations[:1] or not safe:
                await self._refuse_id(caller, exchange, reference)
            admitted.destinations = safe
            if reference.kind == "response":
                admitted.chain = admitted.chain or field(detail, "chain")
            admitted.stored_tokens += _stored_tokens(reference, detail)
        if new and (taken := await self._ownership.claim_new(caller, space, new)):
            await self._refuse_id(caller, exchange, next(each for each in references if each.id in taken))

    async def _refuse_id(self, caller: Caller, exchange: Exchange, reference: Reference) -> None:
        refusal = exchange.refusal_for(reference)
        refusal.rule = "ownership"
        await self._authority.refuse(caller, refusal, reference.kind, observable=False)

    def _home(self, caller: Caller, detail: Json) -> list[Destination]:
        """Where a stored response lives: where it was made, or else at the tenant's own or first upstream."""
        config = self._config()
        everywhere = [
            to for name, each in config.upstreams.items() if (to := bare(name, each)).serves(caller.tenant)
        ]
        if detail is None:
            return sorted(everywhere, key=lambda to: not to.belongs_to(caller.tenant))[:1]
        made_by = resolve(config, detail["alias"])
        return [to for to in (made_by, *everywhere) if to and to.upstream_name == detail["upstream"]][:1]


def _stored_tokens(reference: Reference, detail: Json) -> int:
    if reference.kind == "response" and field(detail, "input") is not None:
        return int(detail["input"] + detail["output"])
    if reference.kind == "item reference":
        return int(field(detail, "output") or UNKNOWN_HISTORY_TOKENS // 8)
    return UNKNOWN_HISTORY_TOKENS if reference.kind in ("response", "conversation", "prompt") else 0
