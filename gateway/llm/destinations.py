"""Where a call goes: a model's name resolved to an upstream, with its address and its credential."""

import functools
import re
from collections.abc import Mapping
from dataclasses import dataclass
from urllib.parse import parse_qsl, quote, urlencode, urlsplit

import msgspec

from sluiceway.gateway.llm.settings import ModelSettings, model_named
from sluiceway.gateway.upstreams.scrubbing import Scrubber
from sluiceway.gateway.upstreams.settings import UpstreamSettings
from sluiceway.metering.providers import ApiName, Provider, provider_at, provider_named

REMEMBERED_NAMES = 1000
WITHOUT_DEPLOYMENT = ("/responses", "/conversations", "/files", "/batches", "/models")
FIRST_WITH_RESPONSES = "2025-03-01"

_AZURE_PATH = re.compile(r"/openai(/v1|/deployments/[^/]+)?$")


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
        return provider_named(name or ("azure" if self._azure_version else None))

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
        if self._azure_version:
            base, own_query = self._at_azure(base, dict(parse_qsl(own_query)), path)
        query = "&".join(filter(None, (own_query, query)))
        return f"{base}{path}?{query}" if query else base + path

    def credential_header(self, tenant: str, usual: str) -> dict[str, str]:
        header = (self.upstream.api_key_header or ("api-key" if self._azure_version else usual)).lower()
        key = self.api_key(tenant)
        return {header: f"Bearer {key}" if header == "authorization" else key} if key else {}

    @functools.cached_property
    def _azure_version(self) -> str:
        own_query = dict(parse_qsl(urlsplit(self.upstream.base_url).query))
        return self.upstream.api_version or own_query.get("api-version", "")

    def _at_azure(self, base: str, query: dict[str, str], path: str) -> tuple[str, str]:
        """Its v1 API refuses a dated version, and has the Responses that the older versions lack."""
        version, found = self._azure_version, _AZURE_PATH.search(base)
        query["api-version"] = version
        is_proxy = base.endswith("/v1") or "/deployments/" in base
        if not found and (is_proxy or not self.upstream.api_version):
            return base, urlencode(query)
        root, given = (base[: found.start()], found[1]) if found else (base, None)
        is_too_old = version < FIRST_WITH_RESPONSES and path.startswith(("/responses", "/conversations"))
        if not version[0].isdigit():  # `preview` or `v1`
            given = "/v1"
        elif given == "/v1" or is_too_old:
            given = "/v1"
            del query["api-version"]
        elif path.startswith(WITHOUT_DEPLOYMENT):
            given = ""
        elif not given:
            given = f"/deployments/{quote(self.model, safe='')}"
        return f"{root}/openai{given}", urlencode(query)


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
