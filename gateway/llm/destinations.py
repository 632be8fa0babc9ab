"""Where a call goes: a model's name resolved to an upstream, with its address and its credential."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from urllib.parse import parse_qs, quote, urlencode, urlsplit

import msgspec

from sluiceway.gateway.llm.settings import ModelSettings, model_named
from sluiceway.gateway.upstreams.scrubbing import Scrubber
from sluiceway.gateway.upstreams.settings import UpstreamSettings
from sluiceway.metering.providers import ApiName, Provider, provider_at, provider_named

REMEMBERED_NAMES = 1000
WITHOUT_DEPLOYMENT = ("/responses", "/conversations", "/files", "/batches", "/models")


@dataclass(frozen=True, eq=False)
class Destination:
    alias: str
    """The name that the caller asked for, or that of a fallback."""
    upstream_name: str
    upstream: UpstreamSettings
    settings: ModelSettings
    weight: float = 1

    @functools.cached_property
    def model(self) -> str:
        return self.settings.model or self.alias

    @property
    def timeout(self) -> float:
        return self.settings.timeout or self.upstream.timeout

    @functools.cached_property
    def provider(self) -> Provider:
        name = self.upstream.provider or provider_at(self.upstream.base_url)
        return provider_named(name or ("azure" if self._is_azure else None))

    @functools.cached_property
    def apis(self) -> tuple[ApiName, ...]:
        """Empty for an unknown server. Many providers serve Messages apart, under `/anthropic`."""
        is_apart = self.provider.apis and "anthropic" in urlsplit(self.upstream.base_url).path.split("/")
        return self.upstream.api or (("messages",) if is_apart else self.provider.apis)

    def speaks(self, api: str) -> bool:
        return not self.apis or api in self.apis

    @functools.cached_property
    def id_space(self) -> str:
        """An id means something only at the host that issued it."""
        return "provider " + urlsplit(self.upstream.base_url).netloc.lower()

    def api_key(self, tenant: str) -> str:
        return self.upstream.tenant_keys.get(tenant) or self.upstream.api_key or ""

    def scrubber(self, tenant: str) -> Scrubber:
        at = self.upstream
        return Scrubber(
            (self.api_key(tenant), at.api_key), at.headers, (at.base_url,), at.tenant_keys.values()
        )

    def serves(self, tenant: str) -> bool:
        return self.upstream.tenant in (None, tenant)

    def belongs_to(self, tenant: str) -> bool:
        """Whether nobody else's responses or files can be reached with this tenant's credential."""
        if self.upstream.tenant == tenant:
            return True
        own, keys = self.upstream.tenant_keys.get(tenant), self.upstream.tenant_keys.values()
        return bool(own) and own != self.upstream.api_key and sum(key == own for key in keys) == 1

    def url(self, path: str, query: str = "") -> str:
        base, _, own_query = self.upstream.base_url.partition("?")
        base = base.rstrip("/")
        if self.upstream.api_version:
            own_query = urlencode({"api-version": self.upstream.api_version})
            if not base.endswith("/v1") and "/deployments/" not in base:
                is_shared = path.startswith(WITHOUT_DEPLOYMENT)
                deployment = "" if is_shared else f"/deployments/{quote(self.model, safe='')}"
                base = f"{base.removesuffix('/openai')}/openai{deployment}"
        query = "&".join(filter(None, (own_query, query)))
        return f"{base}{path}?{query}" if query else base + path

    def credential_header(self, tenant: str, usual: str) -> dict[str, str]:
        header = (self.upstream.api_key_header or ("api-key" if self._is_azure else usual)).lower()
        key = self.api_key(tenant)
        return {header: f"Bearer {key}" if header == "authorization" else key} if key else {}

    @functools.cached_property
    def _is_azure(self) -> bool:
        url = self.upstream.base_url
        return bool(self.upstream.api_version) or (
            "?" in url and "api-version" in parse_qs(urlsplit(url).query)
        )


class Directory:
    """The destinations of one version of the config."""

    def __init__(
        self, upstreams: Mapping[str, UpstreamSettings], models: Mapping[str, ModelSettings]
    ) -> None:
        self.models = models
        self.is_balanced = any(len(each.weights) > 1 for each in models.values())
        self.upstreams = {
            name: Destination(name, name, each, ModelSettings(upstream=name))
            for name, each in upstreams.items()
        }
        """For calls that name no model."""
        self.resolve = functools.lru_cache(maxsize=REMEMBERED_NAMES)(self._resolve)

    def at(self, upstream: str, alias: str) -> Destination | None:
        """That upstream, with the model's settings if the config still has it there."""
        return next(
            (to for to in self.resolve(alias) if to.upstream_name == upstream), self.upstreams.get(upstream)
        )

    def _resolve(self, name: str) -> tuple[Destination, ...]:
        """One for each of the model's upstreams, and none for a name that is not known."""
        if (settings := model_named(self.models, name)) is None:
            return ()
        return tuple(
            Destination(
                name,
                at,
                self.upstreams[at].upstream,
                msgspec.structs.replace(settings, model=settings.model_at.get(at, settings.model)),
                weight,
            )
            for at, weight in settings.weights.items()
        )
