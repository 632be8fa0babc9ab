"""Which of a model's upstreams a call tries first, and how each of them has fared."""

import functools
import hashlib
import math
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

from cachetools import LRUCache, TTLCache

from sluiceway.gateway.attribution.threads import HEADERS, thread_in
from sluiceway.gateway.llm.destinations import Destination
from sluiceway.gateway.llm.request import ModelRequest
from sluiceway.gateway.upstreams.health import Health
from sluiceway.policy.identity import Caller, key_digest
from sluiceway.store.broadcasts import Broadcasts

CACHE_SECONDS = 3600
"""About the longest that providers keep a prompt by default."""
STORAGE = ""
"""Stands for the model in the health of an upstream's uploads, which says nothing of its models'."""

HealthKey = tuple[str, str, str, str]


class Affinity(NamedTuple):
    """What ties a call to earlier ones, whose prompts an upstream has cached."""

    session: str
    """Its conversation, or else its run."""
    continued: Hashable = None
    """The request to which it adds a reply and what followed."""
    own: Hashable = None
    """What the request that continues this one will have there."""


def affinity_of(caller: Caller, request: ModelRequest | None) -> Affinity:
    if request is None or not request.is_conversation or not (messages := request.messages):
        return Affinity(caller.run_id)
    named = next(filter(None, map(request.headers.get, HEADERS)), None) or thread_in(request.body)
    roles = [each.outline.role for each in messages]
    end = len(roles)
    while end and roles[end - 1] != "assistant":
        end -= 1
    while end and roles[end - 1] == "assistant":
        end -= 1
    return Affinity(
        caller.thread or named or caller.run_id,
        (end, messages[end - 1].digest) if end else None,
        (len(messages), messages[-1].digest),
    )


class Balancer:
    def __init__(self) -> None:
        self._served: TTLCache[int, str] = TTLCache(100_000, CACHE_SECONDS)
        self._health = LRUCache[HealthKey, tuple[str, Health]](10_000)
        self._broadcasts: Broadcasts | None = None

    def share_through(self, broadcasts: Broadcasts) -> None:
        """Tell the other workers and replicas what is learnt here, and learn from them."""
        self._broadcasts = broadcasts
        broadcasts.listeners |= {"served": self._hear_served, "health": self._hear_health}

    async def catch_up(self) -> None:
        if self._broadcasts:
            await self._broadcasts.receive_if_cheap()

    def order(self, tenant: str, group: Sequence[Destination], affinity: Affinity) -> list[Destination]:
        """One model's upstreams. Rendezvous hashing gives a session the same order in every process."""
        marks = (self._served.get(_mark(tenant, group[0].alias, each)) for each in affinity[:2])
        last = next(filter(None, marks), None)

        def rank(to: Destination) -> tuple[bool, bool, float]:
            seed = f"{tenant}\0{affinity.session}\0{to.upstream_name}".encode(errors="replace")
            draw = (int.from_bytes(hashlib.blake2b(seed, digest_size=6).digest()) + 0.5) / 2**48
            return not to.weight, to.upstream_name != last, -math.log(draw) / (to.weight or 1)

        return sorted(group, key=rank)

    def note_served(self, tenant: str, alias: str, upstream: str, affinity: Affinity) -> None:
        for each in filter(None, (affinity.session, affinity.own)):
            self._served[mark := _mark(tenant, alias, each)] = upstream
            self._tell("served", mark, upstream)

    def health(self, tenant: str, to: Destination, model: str) -> Health:
        """`model` is its name as it may be shown. An edit of the address or the key starts afresh."""
        return self._health_at(
            _health_key(tenant, to, model), tenant if tenant in to.upstream.tenant_keys else ""
        )

    def paused_last(self, tenant: str, group: Sequence[Destination]) -> list[Destination]:
        """For something to be stored: an upstream comes last while its storage or a model here cools down."""
        paused = {
            to.upstream_name
            for to in group
            for model in (STORAGE, to.model)
            if (known := self._health.get(_health_key(tenant, to, model))) and known[1].is_paused
        }
        return sorted(group, key=lambda to: to.upstream_name in paused)

    def states(self, upstreams: dict[str, Destination]) -> Iterator[tuple[tuple[str, str, str], Health]]:
        """By upstream, model and the tenant whose own key it is, for the config as it now stands."""
        for key, (tenant, health) in list(self._health.items()):
            name, model, *_ = key
            if (to := upstreams.get(name)) and _health_key(tenant, to, model) == key:
                yield (name, model, tenant), health

    def _health_at(self, key: HealthKey, key_of: str) -> Health:
        if (known := self._health.get(key)) is None:
            known = self._health[key] = key_of, Health(functools.partial(self._tell, "health", key, key_of))
        return known[1]

    def _tell(self, topic: str, *fields: object) -> None:
        if self._broadcasts:
            self._broadcasts.send(topic, *fields)

    def _hear_served(self, age: float, mark: int, upstream: str) -> None:
        self._served[mark] = upstream

    def _hear_health(self, age: float, key: HealthKey, key_of: str, event: str, asked: float) -> None:
        name, model, url, credential = key
        self._health_at((name, model, url, credential), key_of).apply(event, asked, age)


def _mark(*about: Hashable) -> int:
    """Short, although a caller chooses a thread's name, and the same in every process."""
    return int.from_bytes(hashlib.blake2b(ascii(about).encode(), digest_size=7).digest())


_digest = functools.lru_cache(10_000)(key_digest)


def _health_key(tenant: str, to: Destination, model: str) -> HealthKey:
    return to.upstream_name, model, to.upstream.base_url, _digest(to.api_key(tenant))
