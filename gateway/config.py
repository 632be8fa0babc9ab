"""`sluiceway.yaml`: upstreams, models, agents, graphs and where things are kept."""

from pathlib import Path
from typing import Annotated
from urllib.parse import urlsplit

import msgspec
from msgspec import Meta

from sluiceway.gateway.a2a.settings import AgentSettings
from sluiceway.graph.spec import GraphSpec, references
from sluiceway.metering.prices import Price, provider_ids
from sluiceway.policy.decisions import matches
from sluiceway.policy.model import Section
from sluiceway.policy.yaml_files import Document, KeyPath, suggestion
from sluiceway.store.errors import SluicewayError

GRAPH_PREFIX = "graph/"


class UpstreamSettings(Section, frozen=True, kw_only=True):
    """A server that speaks OpenAI's or Anthropic's API."""

    base_url: str
    api_key: str | None = None
    api_key_header: (
        Annotated[str, Meta(description="Where the key goes, if not the usual header.")] | None
    ) = None
    api_version: Annotated[str, Meta(description="Selects Azure's URL and header form.")] | None = None
    headers: Annotated[dict[str, str], Meta(description="Sent with every call.")] = {}
    provider: Annotated[str, Meta(description="Whose prices apply, as genai-prices names them.")] | None = (
        None
    )
    timeout: Annotated[float, Meta(description="Seconds to wait for a reply, or for more of one.")] = 600
    retries: int = 2
    stream_usage: Annotated[bool, Meta(description="False for a server that rejects stream_options.")] = True
    tenant: Annotated[str, Meta(description="Only this tenant may use the upstream.")] | None = None
    tenant_keys: Annotated[dict[str, str], Meta(description="API keys that are one tenant's own.")] = {}

    def __post_init__(self) -> None:
        parts = urlsplit(self.base_url)
        if "${" not in self.base_url and (parts.scheme not in ("http", "https") or not parts.hostname):
            raise ValueError(
                "`base_url` must start with http:// or https://, as in https://api.openai.com/v1."
            )
        if "${" not in self.base_url and parts.port == 0:  # reading it refuses what is no port at all
            raise ValueError("`base_url` cannot use port 0.")
        if parts.username:
            raise ValueError("`base_url` cannot hold a credential. Use `api_key` or `headers`.")
        secrets = [self.api_key or "", *self.tenant_keys.values(), *self.headers.values()]
        if not all(secret.isascii() and secret.isprintable() for secret in secrets):
            raise ValueError("a key or a header holds a line break, or a character that is not ASCII.")
        if self.timeout <= 0:
            raise ValueError("`timeout` must be above 0 seconds.")

    def __repr__(self) -> str:
        return f"UpstreamSettings({self.base_url!r})"


class ModelSettings(Section, frozen=True, kw_only=True):
    """A name that callers may ask for. In the name, `*` stands for any text."""

    upstream: str
    model: Annotated[str, Meta(description="The upstream's name for it. Default: the caller's.")] | None = (
        None
    )
    price: Price | None = None
    max_output: Annotated[int, Meta(description="Tokens held when the caller sets no limit.")] = 16_384
    image_tokens: Annotated[int, Meta(description="Tokens held for each image.")] = 4000
    timeout: Annotated[float, Meta(description="Overrides the upstream's.")] | None = None
    fallbacks: tuple[str, ...] = ()


class Config(Section, frozen=True, kw_only=True):
    """Paths are relative to this file. `${NAME}` and `${NAME:-default}` read the environment."""

    data: Annotated[str, Meta(description="The folder that everything is stored in.")] = ".sluiceway"
    database: Annotated[str, Meta(description="A PostgreSQL URL. Default: SQLite, in `data`.")] | None = None
    temporal: Annotated[str, Meta(description="A Temporal server that hands runs to replicas.")] | None = None
    policies: Annotated[str, Meta(description="A folder with one file for each tenant.")] = "policies"
    admin_token: Annotated[str, Meta(description="Opens /metrics and /console.")] | None = None
    public_url: Annotated[str, Meta(description="The gateway's address as others see it.")] | None = None
    max_body: Annotated[int, Meta(description="The largest request body, in bytes.")] = 32 * 2**20
    names: Annotated[tuple[str, ...], Meta(description="spaCy models that find names in text.")] = ()
    tiktoken: Annotated[bool, Meta(description="False estimates tokens with no download.")] = True
    cost_series: Annotated[int, Meta(description="Prometheus cost series for each tenant.")] = 500
    upstreams: dict[str, UpstreamSettings] = {}
    models: dict[str, ModelSettings] = {}
    agents: dict[str, AgentSettings] = {}
    graphs: dict[str, GraphSpec] = {}

    def __repr__(self) -> str:
        return f"Config(data={self.data!r})"

    def model(self, name: str) -> ModelSettings | None:
        """The entry of that name, or else the most specific pattern that matches it."""
        if name in self.models:
            return self.models[name]
        patterns = [pattern for pattern in self.models if matches((pattern,), name)]
        return self.models[max(patterns, key=len)] if patterns else None


def load_config(path: Path, *, calls_out: bool = True) -> Config:
    """Read and check the file. A command that calls nobody needs no variables but those of the storage."""
    if not path.exists():
        raise SluicewayError(f"There is no {path}. Run `sluiceway init`, or name a file with --config.")
    document = Document(path)
    config = document.convert(Config, lambda key: calls_out or key[0] in ("data", "database", "policies"))
    check_references(document, config)
    folder = path.absolute().parent
    return msgspec.structs.replace(
        config,
        data=str(folder / Path(config.data).expanduser()),
        policies=str(folder / Path(config.policies).expanduser()),
        names=tuple(str(folder / name) if (folder / name).is_dir() else name for name in config.names),
    )


def check_references(document: Document, config: Config) -> None:
    def undefined(at: KeyPath, name: str, section: str, known: list[str]) -> SluicewayError:
        return document.mistake(at, f"`{name}` is not in {section}. {suggestion(name, known)}")

    for name, upstream in config.upstreams.items():
        if upstream.provider and upstream.provider not in provider_ids():
            raise undefined(
                ("upstreams", name, "provider"), upstream.provider, "genai-prices", provider_ids()
            )
    for name, model in config.models.items():
        if name.startswith(GRAPH_PREFIX):
            raise document.mistake(
                ("models", name), f"names that start with {GRAPH_PREFIX} are kept for graphs."
            )
        if model.upstream not in config.upstreams:
            raise undefined(("models", name, "upstream"), model.upstream, "`upstreams`", [*config.upstreams])
        for number, fallback in enumerate(model.fallbacks):
            if config.model(fallback) is None:
                raise undefined(("models", name, "fallbacks", number), fallback, "`models`", [*config.models])
    for name, graph in config.graphs.items():
        for at, section, used in references(graph):
            if not (config.model(used) if section == "models" else used in config.agents):
                raise undefined(("graphs", name, *at), used, f"`{section}`", [*getattr(config, section)])
