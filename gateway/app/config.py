"""`sluiceway.yaml`: upstreams, models, agents, MCP servers, graphs and where things are kept."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import msgspec

from sluiceway.gateway.a2a.settings import AgentSettings
from sluiceway.gateway.http.memory import DEFAULT_LIMIT
from sluiceway.gateway.llm.settings import GRAPH_PREFIX, ModelSettings, model_named
from sluiceway.gateway.mcp.settings import McpSettings
from sluiceway.gateway.sso.settings import OidcSettings
from sluiceway.gateway.upstreams.settings import UpstreamSettings, about, check_url
from sluiceway.graph.spec import GraphSpec, WebhookSpec, references
from sluiceway.metering.providers import provider_names
from sluiceway.policy.model import Section
from sluiceway.policy.yaml_files import Document, KeyPath, suggestion
from sluiceway.store.errors import SluicewayError

FORMAT = 1
_OTHER_SPELLING = re.compile(r"(?:Bearer )?(?:os\.environ/(\w+)|\$([A-Z]+_[A-Z0-9_]+))")


class Config(Section, frozen=True, kw_only=True):
    """Paths are relative to this file. `${NAME}` and `${NAME:-default}` read the environment."""

    format: Annotated[int, about("The version of this file's format. A later one is refused.")] = FORMAT
    data: Annotated[str, about("The folder that everything is stored in. A change needs a restart.")] = (
        ".sluiceway"
    )
    database: Annotated[
        str | None,
        about(
            "A PostgreSQL URL, which replicas share. Needs the `postgres` extra."
            " Default: SQLite, in `data`. A change needs a restart."
        ),
    ] = None
    temporal: Annotated[
        str | None,
        about(
            "The `host:port` of a Temporal server, which hands runs to replicas."
            " Needs `database` and the `temporal` extra. A change needs a restart."
        ),
    ] = None
    policies: Annotated[
        str, about("The folder with one policy file for each tenant. A change needs a restart.")
    ] = "policies"
    admin_token: Annotated[
        str | None,
        about(
            "The token for `/admin`, `/console` and `/metrics`. Without it, only `oidc.admins` are admins."
        ),
    ] = None
    metrics_token: Annotated[
        str | None, about("A token for `/metrics` alone, so that Prometheus need not hold the admin's.")
    ] = None
    oidc: OidcSettings | None = None
    public_url: Annotated[
        str | None,
        about("The gateway's address in agent cards, batches and sign-ins. Default: the request's host."),
    ] = None
    max_body: Annotated[int, about("The largest request body, in bytes.")] = 32 * 2**20
    max_upload: Annotated[int, about("The largest multipart upload, in bytes.")] = 512 * 2**20
    max_in_flight: Annotated[
        int,
        about("The bytes of bodies that a process holds at once, or six times `max_body` if more."),
    ] = DEFAULT_LIMIT
    tiktoken: Annotated[
        bool,
        about("Set to false to estimate tokens from bytes, with no download. A change needs a restart."),
    ] = True
    cost_series: Annotated[int, about("The most Prometheus cost series that one tenant can have.")] = 500
    upstreams: dict[str, UpstreamSettings] = {}
    models: dict[str, ModelSettings] = {}
    agents: dict[str, AgentSettings] = {}
    mcp: dict[str, McpSettings] = {}
    graphs: dict[str, GraphSpec] = {}
    approval_webhook: Annotated[
        WebhookSpec | None, about("Told of held tool calls, and of pauses in graphs that have no `webhook`.")
    ] = None

    def __post_init__(self) -> None:
        if self.public_url:
            check_url("public_url", self.public_url, "https://gateway.example.com")
        for name in ("max_body", "max_upload", "max_in_flight"):
            if getattr(self, name) < 1:
                raise ValueError(f"`{name}` must be at least 1 byte. It cannot be turned off.")

    def __repr__(self) -> str:
        return f"Config(data={self.data!r})"

    def model(self, name: str) -> ModelSettings | None:
        return model_named(self.models, name)


def load_config(path: Path, *, calls_out: bool = True) -> Config:
    """Read and check the file. A command that calls nobody needs no variables but those of the storage."""
    document = config_document(path)
    config = read_config(document, calls_out=calls_out)
    check_references(document, config)
    return with_full_paths(config, path)


def config_document(path: Path) -> Document:
    if not path.exists():
        raise SluicewayError(f"There is no {path}. Run `sluiceway init`, or name a file with --config.")
    document = Document(path)
    if document.find("model_list"):
        advice = "docs/start/from-litellm.md says what each of its keys becomes."
        raise document.mistake((), f"this is a config for LiteLLM. {advice}")
    return document


def with_full_paths(config: Config, path: Path) -> Config:
    folder = path.absolute().parent
    return msgspec.structs.replace(
        config,
        data=str(folder / Path(config.data).expanduser()),
        policies=str(folder / Path(config.policies).expanduser()),
        mcp={
            name: msgspec.structs.replace(server, cwd=str(folder / Path(server.cwd).expanduser()))
            for name, server in config.mcp.items()
        },
    )


def read_config(document: Document, *, calls_out: bool = True) -> Config:
    document.require_format(FORMAT)
    is_suspect = bool(_OTHER_SPELLING.search(document.text))  # finding each value is slow in a long file

    def is_needed(at: KeyPath) -> bool:
        if is_suspect and (problem := unread_variable(document, at)):
            raise ValueError(problem)
        return calls_out or at[0] in ("data", "database", "policies")

    return document.convert(Config, is_needed)


def unread_variable(document: Document, at: KeyPath) -> str | None:
    """Taken as it stands, another program's spelling of a variable is a secret that anybody can guess."""
    meant = _OTHER_SPELLING.fullmatch(getattr(document.find(*at), "value", ""))
    if not meant or at[0] == "graphs" or "command" in at:
        return None
    return f'this does not read the variable. To read it, write "${{{meant[1] or meant[2]}}}".'


def check_references(document: Document, config: Config) -> None:
    for mistake in bad_references(document, config):
        raise mistake


def bad_references(document: Document, config: Config) -> Iterator[SluicewayError]:
    def undefined(at: KeyPath, name: str, section: str, known: list[str]) -> Iterator[SluicewayError]:
        if name not in document.names(section.strip("`")):  # or else its entry has a mistake of its own
            yield document.mistake(at, f"`{name}` is not in {section}. {suggestion(name, known)}")

    for name, upstream in config.upstreams.items():
        if upstream.provider and upstream.provider not in provider_names():
            yield from undefined(
                ("upstreams", name, "provider"), upstream.provider, "the list of providers", provider_names()
            )
    for name, model in config.models.items():
        if name.startswith(GRAPH_PREFIX):
            yield document.mistake(
                ("models", name), f"names that start with {GRAPH_PREFIX} are kept for graphs."
            )
        for used in model.weights:
            if used not in config.upstreams:
                yield from undefined(("models", name, "upstream"), used, "`upstreams`", [*config.upstreams])
        for key in ("fallbacks", "context_fallbacks"):
            for number, fallback in enumerate(getattr(model, key)):
                if config.model(fallback) is None:
                    yield from undefined(
                        ("models", name, key, number), fallback, "`models`", [*config.models]
                    )
    for name, graph in config.graphs.items():
        for at, section, used in references(graph):
            if not (config.model(used) if section == "models" else used in getattr(config, section)):
                yield from undefined(("graphs", name, *at), used, f"`{section}`", [*getattr(config, section)])
