"""Where a model request may go, and whether the ids in it and the tools in its reply are the caller's."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

import msgspec

from sluiceway.conversation.values import Object, string
from sluiceway.gateway.llm.balancing import Affinity, Balancer
from sluiceway.gateway.llm.decoding import ModelDecoder
from sluiceway.gateway.llm.destinations import Destination, Directory
from sluiceway.gateway.llm.stored_ids import WHOLE_ITEM, Reference
from sluiceway.metering.media import UNKNOWN_TOKENS
from sluiceway.policy.authority import Authority
from sluiceway.policy.decisions import decide
from sluiceway.policy.identity import Caller
from sluiceway.policy.ownership import Claims, Ownership
from sluiceway.policy.yaml_files import suggestion
from sluiceway.store.errors import Refusal
from sluiceway.store.records.base import Json
from sluiceway.store.records.calls import Call

READ_AS_INPUT = frozenset({"response", "conversation", "prompt", "cache", "preset", "agent", "file", "audio"})
"""The kinds of stored thing, besides items, that a provider adds to a request's input."""
ANYONE = "*"


@dataclass(slots=True)
class Admitted:
    """Where a request may go, and what was learnt of the stored ids in it."""

    destinations: list[Destination]
    """The target and its fallbacks, as far as the caller may use them for this request."""
    larger: tuple[str, ...] = ()
    """The models among them that are tried if the prompt is too long."""
    only_larger: frozenset[str] = frozenset()
    """Those of them that are no ordinary fallbacks as well."""
    barred: Sequence[tuple[str, bool]] = ()
    """See `ParsedRequest.barred`."""
    unowned: dict[str, set[str]] = field(default_factory=dict)
    """By upstream, the ids of whole items that are not the caller's there."""
    stored_tokens: int = 0
    """Input that the provider keeps, and will add to the request."""
    background_call: str | None = None
    """The call that made the response asked about, where it may still be open."""
    detail: Json = None
    """What was noted of the stored thing that is asked about."""
    claims_ids: bool = True
    """False for reading a response that the caller was only granted."""
    chain: str | None = None
    """Names the conversation, kept by the provider, that this request continues or reads."""
    body_user: str | None = None
    """The id of the end user whom the body named, in the request that made that conversation."""

    def candidates(self) -> list[tuple[Destination, bool]]:
        """Each with whether it is for a prompt that is too long."""
        usual = [(to, False) for to in self.destinations if to.alias not in self.only_larger]
        return usual + [(to, True) for name in self.larger for to in self.destinations if to.alias == name]

    def acting(self, caller: Caller) -> Caller:
        """Retrieving a response has no body to name its end user in, and a later turn may not repeat it."""
        if self.body_user and caller.speaks_for_all:
            return msgspec.structs.replace(caller, user_id=self.body_user, user_in_body=True)
        return caller


class Access:
    def __init__(
        self, directory: Callable[[], Directory], authority: Authority, ownership: Ownership
    ) -> None:
        self._directory = directory
        self._authority = authority
        self._ownership = ownership
        self.balancer = Balancer()

    async def admit(
        self, caller: Caller, model: str, references: list[Reference], affinity: Affinity
    ) -> Admitted:
        if not model:
            return await self.admit_stored(caller, references, lambda to: True)
        admitted = await self._destinations(caller, model, affinity)
        if references:
            await self._check_ids(caller, references, admitted)
        return admitted

    async def admit_stored(
        self, caller: Caller, references: list[Reference], reaches: Callable[[Destination], bool]
    ) -> Admitted:
        """A request about its first reference goes to the upstream that made that."""
        upstreams = sorted(
            self._upstreams(caller), key=lambda to: (not to.belongs_to(caller.tenant), not reaches(to))
        )
        admitted = Admitted(upstreams)
        admitted.detail = detail = (await self._check_ids(caller, references, admitted)).get(references[0].id)
        maker = next(
            (to for to in admitted.destinations if to.upstream_name == string(detail, "upstream")), None
        )
        maker = maker and self._directory().at(maker.upstream_name, string(detail, "alias") or "")
        admitted.destinations = [maker or admitted.destinations[0]]
        admitted.background_call, admitted.claims_ids = string(detail, "call"), detail is not None
        return admitted

    async def admit_new(
        self, caller: Caller, references: list[Reference], homes: list[Destination]
    ) -> Admitted:
        """For something to be stored, such as a file, by a request that names no model."""
        admitted = Admitted(homes)
        if references and homes:
            await self._check_ids(caller, references, admitted)
        admitted.destinations = admitted.destinations[:1] if references else self._with_spares(caller, homes)
        return admitted

    async def claim(
        self, caller: Caller, to: Destination, ids: list[str], detail: Json, listed_as: str | None
    ) -> None:
        """Only digests of ids are kept, so `holders` needs a note of where files and batches are."""
        if listed_as:
            everyone = msgspec.structs.replace(caller, user_id=None)
            for owner, whose in ((caller, caller.user_id or ""), (everyone, ANYONE)):
                await self._ownership.claim(owner, _holdings(caller, listed_as, whose), [to.upstream_name])
        await self._ownership.claim(caller, to.id_space, ids, detail)

    async def holders(self, caller: Caller, kind: str, homes: list[Destination]) -> list[Destination]:
        """Those that may have a file, or a batch, that is open to the caller."""
        if self._authority.policy(caller.tenant).allow.ids:  # a grant does not say where its id is
            return homes
        names, used = [to.upstream_name for to in homes], set[str]()
        for whose in {ANYONE} if caller.speaks_for_all else {"", caller.user_id or ""}:
            used.update((await self._ownership.look_up(caller, _holdings(caller, kind, whose), names)).own)
        return [to for to in homes if to.upstream_name in used or to.belongs_to(caller.tenant)]

    async def open_ids(self, caller: Caller, to: Destination, ids: list[str]) -> dict[str, Json]:
        """Those of an upstream's ids that the caller may use, each with its detail."""
        claims = await self._ownership.look_up(caller, to.id_space, ids)
        usable = (
            each for each in ids if self._is_open(caller, Reference("id", each), to, {to.id_space: claims})
        )
        details = {each: claims.own.get(each) for each in usable}
        return {each: d for each, d in details.items() if string(d, "upstream") in (None, to.upstream_name)}

    async def authorize_reply(
        self,
        caller: Caller,
        admitted: Admitted,
        to: Destination,
        call: Call,
        decoder: ModelDecoder,
        notes: Object | None = None,
        listed_as: str | None = None,
    ) -> None:
        issued, tools = decoder.take_unauthorized()
        if issued and admitted.claims_ids:
            detail: dict[str, Json] = {
                "upstream": to.upstream_name,
                "alias": to.alias,
                "call": admitted.background_call or call.call_id,
                "chain": admitted.chain or call.run_id,
                **(notes or {}),
            }
            if caller.user_in_body:
                detail["body_user"] = caller.user_id
            if decoder.usage:
                detail |= {"input": decoder.usage.input, "output": decoder.usage.output}
            made_file = any(each.startswith(("file-", "file_")) for each in issued)  # as a model's code can
            await self.claim(caller, to, issued, detail, listed_as or ("file" if made_file else None))
        for name in dict.fromkeys(tools) if call.model and not caller.checks_calls else ():
            await self._authority.require(caller, "tools", name)

    async def issued_to(self, caller: Caller, admitted: Admitted, ids: list[str]) -> set[str]:
        """Those of the ids that one of the request's destinations has given the caller."""
        issued: set[str] = set()
        for space in {to.id_space for to in admitted.destinations}:
            issued.update((await self._ownership.look_up(caller, space, ids)).own)
        return issued

    def usable_models(self, caller: Caller) -> list[str]:
        """The names in the config, and for its patterns those that the policy spells out."""
        listed = self._authority.policy(caller.tenant).allow.models or ()
        names = (name for name in dict.fromkeys((*self._directory().models, *listed)) if "*" not in name)
        return list(dict.fromkeys(each.alias for each in self.usable(caller, names)))

    def usable_upstreams(self, caller: Caller) -> list[Destination]:
        """Those of the models that the caller may use."""
        used = {to.upstream_name for to in self._all_usable(caller)}
        return [to for name, to in self._directory().upstreams.items() if name in used]

    def usable(self, caller: Caller, names: Iterable[str]) -> list[Destination]:
        return [
            to
            for name in names
            for to in self._directory().resolve(name)
            if to.serves(caller.tenant) and self._authority.allows(caller, "models", to.alias)
        ]

    def _all_usable(self, caller: Caller) -> list[Destination]:
        listed = self._authority.policy(caller.tenant).allow.models or ()
        return self.usable(caller, (*self._directory().models, *listed))

    def _with_spares(self, caller: Caller, homes: list[Destination]) -> list[Destination]:
        """The first, and those that share a balanced model with it. Elsewhere a file would be of no use."""
        by_name, usable = {to.upstream_name: to for to in homes}, self._all_usable(caller)
        shared = [
            to
            for name in by_name
            for to in usable
            if to.upstream_name == name
            and homes[0].upstream_name in to.settings.weights
            and len(to.settings.weights) > 1
        ]
        names = dict.fromkeys(to.upstream_name for to in self.balancer.paused_last(caller.tenant, shared))
        return [by_name[name] for name in names] if homes and homes[0].upstream_name in names else homes[:1]

    async def _destinations(self, caller: Caller, model: str, affinity: Affinity) -> Admitted:
        own = [to for to in self._directory().resolve(model) if to.serves(caller.tenant)]
        if not own:
            label = await self._authority.label(caller.tenant, model)
            hint = suggestion(model, self.usable_models(caller))
            raise Refusal(404, "model_not_found", f"The model `{label}` does not exist. {hint}")
        await self._authority.require(caller, "models", model)
        settings = own[0].settings
        others = dict.fromkeys((*settings.fallbacks, *settings.context_fallbacks))
        groups = [own, *(self.usable(caller, [name]) for name in others if name != model)]
        if own[1:] or others:
            await self.balancer.catch_up()
        ordered = (
            self.balancer.order(caller.tenant, each, affinity) if each[1:] else each for each in groups
        )
        only_larger = frozenset(settings.context_fallbacks) - {model, *settings.fallbacks}
        admitted = Admitted([to for each in ordered for to in each], settings.context_fallbacks, only_larger)
        if not all(groups):
            admitted.barred = [
                (name, is_larger)
                for is_larger, names in ((False, settings.fallbacks), (True, settings.context_fallbacks))
                for name in names
                if not self._authority.allows(caller, "models", name)
                and any(to.serves(caller.tenant) for to in self._directory().resolve(name))
            ]
        return admitted

    def _upstreams(self, caller: Caller) -> list[Destination]:
        return [to for to in self._directory().upstreams.values() if to.serves(caller.tenant)]

    async def _check_ids(
        self, caller: Caller, references: list[Reference], admitted: Admitted
    ) -> dict[str, Json]:
        """Keep the destinations at which every id is the caller's, those that issued them first.

        An item that carries its own content needs no id, so it only loses one that is not the caller's.
        """
        ids, spaces = [each.id for each in references], {to.id_space for to in self._upstreams(caller)}
        claims = {space: await self._ownership.look_up(caller, space, ids) for space in spaces}
        safe, refused = [], None
        for to in admitted.destinations:
            closed = [each for each in references if not self._is_open(caller, each, to, claims)]
            admitted.unowned[to.upstream_name] = {each.id for each in closed}
            if needed := [each for each in closed if each.kind != WHOLE_ITEM]:
                refused = refused or (needed[0], to)
            else:
                safe.append(to)
        if all(to.alias in admitted.only_larger for to in safe):
            missing, at = refused or (references[0], None)
            refusal = Refusal(404, "not_found", _why_missing(missing, at, claims), rule="ownership")
            await self._authority.refuse(caller, refusal, missing.kind, observable=False)
        safe = _issuers_first(safe, references, claims, admitted.only_larger)
        admitted.destinations, own = safe, claims[safe[0].id_space].own
        sent = [each for each in references if each.id not in admitted.unowned[safe[0].upstream_name]]
        admitted.stored_tokens = _stored_tokens(sent, own)
        if continued := next(
            (each for each in references if each.kind in ("response", "conversation")), None
        ):
            admitted.chain = string(own.get(continued.id), "chain") or continued.id
            admitted.body_user = string(own.get(continued.id), "body_user")
        return own

    def _is_open(
        self, caller: Caller, reference: Reference, to: Destination, claims: dict[str, Claims]
    ) -> bool:
        here = claims[to.id_space]
        if reference.id in here.own or reference.id in here.foreign:
            return reference.id in here.own
        # An item travels with its history, when a handoff or a fallback changes the provider.
        travels = reference.kind in (WHOLE_ITEM, "approval request")
        if travels and any(reference.id in each.own for each in claims.values()):
            return True
        policy = self._authority.policy(caller.tenant)
        return to.belongs_to(caller.tenant) or decide(policy, caller.agents, "ids", reference.id).allowed


def _holdings(caller: Caller, kind: str, whose: str) -> str:
    """The space whose ids are the names of the upstreams that hold such things."""
    return f"upstreams with a {kind} of {caller.tenant}/{whose}"


def _why_missing(missing: Reference, at: Destination | None, claims: dict[str, Claims]) -> str:
    """Only its owner learns that it exists."""
    home = next(
        filter(None, (string(each.own.get(missing.id), "upstream") for each in claims.values())), None
    )
    if not (at and home):
        return f"No such {missing.kind}."
    again = ", or upload it again with `?model=NAME`" if missing.kind == "file" else ""
    return (
        f"This {missing.kind} is at another upstream, `{home}`, and `{at.upstream_name}` cannot read it."
        f" Use a model at `{home}`{again}."
    )


def _issuers_first(
    safe: list[Destination], references: list[Reference], claims: dict[str, Claims], larger: frozenset[str]
) -> list[Destination]:
    """Two accounts at one host share no ids, and cannot read each other's encrypted reasoning either."""
    kept = [each.id for each in references if each.kind != WHOLE_ITEM]

    def issued(to: Destination, ids: list[str]) -> int:
        return sum(string(claims[to.id_space].own.get(each), "upstream") == to.upstream_name for each in ids)

    groups: dict[str, list[Destination]] = {}
    for to in safe:
        groups.setdefault(to.alias, []).append(to)
    ordered, every = [], [each.id for each in references]
    for group in groups.values():
        issuers = [to for to in group if issued(to, kept)]
        ordered += sorted(issuers or group, key=lambda to: -issued(to, every)) if group[1:] else group
    return sorted(
        ordered, key=lambda to: (to.alias in larger, -sum(each in claims[to.id_space].own for each in kept))
    )


def _stored_tokens(references: list[Reference], details: dict[str, Json]) -> int:
    """The items of one reply together are no larger than its output."""
    sizes: dict[tuple[bool, str], int] = {}
    for each in references:
        detail = details.get(each.id) or {}
        if (each.expands or each.kind == "response") and detail.get("output") is not None:
            sizes[each.expands, detail["call"]] = detail["output"] + (0 if each.expands else detail["input"])
        elif each.expands or each.kind in READ_AS_INPUT:
            return UNKNOWN_TOKENS
    return sum(sizes.values())
