"""Fetching agents' cards, and finding in them where each dialect is served."""

import asyncio
import re
import time
from dataclasses import dataclass

from sluiceway.conversation.values import Object, field
from sluiceway.gateway.a2a.cards import WELL_KNOWN, Interface, interfaces, origin_of
from sluiceway.gateway.a2a.dialects import Dialect
from sluiceway.gateway.a2a.settings import AgentSettings
from sluiceway.gateway.upstreams.client import Outgoing, UpstreamFailure, Upstreams, reply_object

CARD_SECONDS = 60
NO_CARD_SECONDS = 2
FETCH_SECONDS = 10


@dataclass(frozen=True, slots=True)
class Listing:
    settings: AgentSettings
    card: Object | None = None
    """An agent that has none is called at its `url`."""

    def interface(self, dialect: Dialect) -> Interface:
        """Servers often answer in more versions than they list, so the binding alone will do."""
        listed = [each for each in interfaces(self.card or {}) if each.dialect.binding == dialect.binding]
        best = max(listed, key=lambda each: each.dialect == dialect, default=None)
        return best._replace(url=self._at_home(best.url)) if best else Interface(dialect, self.settings.url)

    def best_dialect(self) -> Dialect:
        listed = (each.dialect for each in interfaces(self.card or {}))
        return min(listed, key=lambda each: each.legacy, default=Dialect())

    def offers(self, capability: str) -> bool:
        return bool(field(self.card, "capabilities", capability))

    def _at_home(self, declared: str) -> str:
        """Use the configured host and the card's path."""
        url, origin = self.settings.url, origin_of(self.settings.url)
        if _lies_under(self.card or {}, url) or declared.startswith(f"{origin}/"):
            return origin + _path(declared)
        return url.rstrip("/") + _path(declared)  # the agent is behind a proxy that it does not know of


class CardCache:
    def __init__(self, upstreams: Upstreams) -> None:
        self._upstreams = upstreams
        self._known: dict[str, tuple[float, Listing]] = {}

    async def find(self, name: str, settings: AgentSettings) -> Listing:
        """Raises `UpstreamFailure` if the agent cannot be reached and its card was never seen."""
        expires, listing = self._known.get(name, (0, Listing(settings)))
        if listing.settings != settings:
            listing = Listing(settings)
        elif time.monotonic() < expires:
            return listing
        try:
            card = await self._fetch(name, settings)
        except UpstreamFailure:
            if listing.card is None:
                raise
            card = None
        listing = Listing(settings, card or listing.card)
        self._known[name] = time.monotonic() + (CARD_SECONDS if card else NO_CARD_SECONDS), listing
        return listing

    async def _fetch(self, name: str, settings: AgentSettings) -> Object | None:
        origin, seconds = origin_of(settings.url), min(settings.timeout, FETCH_SECONDS)
        own = (
            [origin + settings.card]
            if settings.card
            else [settings.url.rstrip("/") + each for each in WELL_KNOWN]
        )
        for url in dict.fromkeys((*own, *(origin + each for each in WELL_KNOWN if not settings.card))):
            request = Outgoing("GET", url, settings.own_headers(), None)
            try:
                async with asyncio.timeout(seconds), self._upstreams.send(request, name, seconds) as response:
                    card = reply_object(await response.whole()) if response.status == 200 else None
            except TimeoutError:
                message = f"`{name}` did not answer within {seconds:g} s."
                raise UpstreamFailure(504, "upstream_timeout", message) from None
            except UpstreamFailure as failure:
                if failure.code != "upstream_redirect":
                    raise
                continue
            # The card at a server's root may be that of another agent on it.
            if card and interfaces(card) and (url in own or _lies_under(card, settings.url)):
                return card
        return None


def _lies_under(card: Object, url: str) -> bool:
    base = _path(url).rstrip("/")
    return any(f"{_path(each.url)}/".startswith(f"{base}/") for each in interfaces(card))


def _path(url: str) -> str:
    return "/" + re.sub(r"^(\w+://[^/]*)?/?|[?#].*", "", url)
