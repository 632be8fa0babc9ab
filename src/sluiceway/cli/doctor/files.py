"""Checks of the config, the policies, the prices and the tokenizer's file."""

import contextlib
import hashlib
import os
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import urlsplit

from sluiceway.cli.doctor.report import Logged, Report
from sluiceway.cli.policy import NAMED, needs_of_graphs, weak_tokens
from sluiceway.gateway.app.config import (
    FORMAT,
    Config,
    bad_references,
    config_document,
    unread_variable,
    with_full_paths,
)
from sluiceway.gateway.app.replicas import check_settings
from sluiceway.gateway.llm.destinations import Destination, Directory
from sluiceway.gateway.llm.pricing import Pricing
from sluiceway.gateway.llm.settings import fallbacks_in
from sluiceway.graph.definition.parts import Callee
from sluiceway.graph.lifecycle.catalog import Catalog
from sluiceway.metering.prices import listed_tariff
from sluiceway.metering.providers import provider_at
from sluiceway.metering.quotes import unpriced
from sluiceway.policy.decisions import matches
from sluiceway.policy.lint import doubts, undefined_names
from sluiceway.policy.model import Policy
from sluiceway.policy.registry import extended
from sluiceway.policy.tenants import Tenants
from sluiceway.policy.yaml_files import Document, KeyPath, expand
from sluiceway.store.errors import SluicewayError

BARE_NAMES = "openai", "azure", "anthropic"
"""Providers whose own name is never part of a model's, as it is in LiteLLM's config."""
# tiktoken has no way to look into its cache without downloading, and deleting what is damaged.
TOKENIZER_URL = "https://openaipublic.blob.core.windows.net/encodings/o200k_base.tiktoken"
TOKENIZER_SHA256 = "446a9538cb6c348e3516120d7c08b09f57c36495e2acfffe59a5bf8b0cfb1a2d"

_ENDPOINT = re.compile(r"/(chat/completions|responses|messages|embeddings)$")


def check_config(report: Report, path: Path) -> tuple[Config, Document, set[KeyPath]]:
    """Returns what can be read of it, its file, and the keys and entries that cannot be used."""
    document, broken = config_document(path), set[KeyPath]()
    document.require_format(FORMAT)

    def fault(at: KeyPath, problem: str) -> None:
        report.add("fault", "config", document.mistake(at, problem))
        broken.update((at[:1], at[:2]))

    def note_variables(at: KeyPath) -> bool:
        if problem := unread_variable(document, at):
            fault(at, problem)
        try:
            expand(getattr(document.find(*at), "value", ""), needed=True)
        except ValueError as error:
            fault(at, f"{error} Export it where the gateway runs.")
        return False

    sound = document.part(document.root)
    for at, mistake in sound.prune(Config, note_variables).items():
        report.add("fault", "config", mistake)
        broken.add(at)
    config = with_full_paths(sound.convert(Config, lambda _: False), path)
    for error in bad_references(document, config):
        report.add("fault", "config", error)
    for name, upstream in config.upstreams.items():
        at, url_path = ("upstreams", name, "base_url"), urlsplit(upstream.base_url).path.rstrip("/")
        if endpoint := _ENDPOINT.search(url_path):
            fault(at, f"leave out {endpoint[0]}, which the gateway adds.")
        elif not url_path and provider_at(upstream.base_url) in ("openai", "anthropic", "ollama"):
            fault(at, "add /v1, under which this provider serves its API.")
        has_key = upstream.api_key or upstream.tenant_keys or upstream.headers
        if not has_key and provider_at(upstream.base_url) not in (None, "ollama"):
            fault(at[:2], "this provider needs a key. Set `api_key`.")
    with report.checking("config"):
        check_settings(config)

    def timeout(callee: Callee) -> float | None:
        section, name = callee
        if section == "models":
            return max((to.timeout for to in _resolved(config, [name])), default=None)
        if section == "agents" and (agent := config.agents.get(name)):
            return min(agent.timeout, agent.task_timeout)
        return config.mcp[name].timeout if section == "mcp" and name in config.mcp else None

    logged = Logged.from_here()
    for name, graph in config.graphs.items():
        with report.checking("config"):
            Catalog(timeout).configure({name: graph}, path.absolute().parent)
    for warning in logged:
        report.add("warning", "config", warning)
    for warning in weak_tokens(config):
        report.add("warning", "config", f"{warning} Make one with `openssl rand -hex 24`.")
    report.passed("config", f"{path} is valid.")
    return config, document, broken


def check_policies(report: Report, config: Config, config_file: Document, tenants: Tenants) -> None:
    for problem in tenants.problems():
        report.add("fault", "policies", problem)
    read = [(tenants.document(name), each.policy) for name, each in tenants.policies.by_tenant.items()]
    for path in tenants.folder.problems:  # which has only each file's first mistake
        with contextlib.suppress(SluicewayError):
            extended(document := Document(path), tenants.bases)
            for mistake in document.prune(Policy).values():
                report.add("fault", "policies", mistake)
            read.append((document, document.convert(Policy)))
    defined, needs = {kind: config_file.names(kind) for kind in NAMED}, needs_of_graphs(config)
    for document, policy in read:
        for at, problem in undefined_names(policy, defined):
            may_be_meant = at[-2] == "graphs"  # a program can add graphs of its own
            report.add("warning" if may_be_meant else "fault", "policies", document.mistake(at, problem))
        for at, doubt in doubts(policy, {}, needs, fallbacks_in(config.models)):
            report.add("warning", "policies", document.mistake(at, doubt))
    for server in config.mcp if read else ():
        if not any(matches(policy.allow.mcp or (), server) for _, policy in read):
            unused = f"No tenant may use the MCP server `{server}`. Add it to `allow.mcp` in a policy."
            report.add("warning", "policies", unused)
    if read:
        report.passed("policies", f"{len(read)} {'is' if len(read) == 1 else 'are'} valid.")
    elif not report.count("fault", "policies"):
        report.add("warning", "policies", "No tenant was found. Make one with `sluiceway key new NAME`.")


def destinations(config: Config, tenants: Tenants) -> list[Destination]:
    """Of each model that the config or a policy names. What a pattern will be asked for is not known."""
    names = [
        *config.models,
        *(name for each in config.models.values() for name in (*each.fallbacks, *each.context_fallbacks)),
        *(name for each in tenants.policies.by_tenant.values() for name in each.policy.allow.models or ()),
    ]
    return [to for to in _resolved(config, names) if "*" not in to.model and "${" not in to.model]


def _resolved(config: Config, names: list[str]) -> Iterator[Destination]:
    directory = Directory(config.upstreams, config.models)
    for name in dict.fromkeys(names):
        if (model := config.model(name)) and model.weights.keys() <= config.upstreams.keys():
            yield from directory.resolve(name)


def check_prices(report: Report, models: list[Destination]) -> None:
    pricing = Pricing()
    for to in models:
        name = f"`{to.model}` at `{to.upstream_name}`"
        if pricing.is_unknown(to):
            advice = "Its price is not known until it has answered. Set `base_model` in the config."
            report.add("warning", "prices", f"{name} is a deployment. {advice}")
        elif pricing.tariff(to, None) is None:
            key, priced_as = ("base_model", base) if (base := to.settings.base_model) else ("model", to.model)
            prefix, _, bare = priced_as.partition("/")
            if bare and listed_tariff(to.provider, bare, None):
                advice = f"Leave `{prefix}/` out of `{key}`, or set `price` if the name needs it."
                report.add(
                    "fault", "prices", f"No price is known for {name}, but one is for `{bare}`. {advice}"
                )
            else:
                name += f", whose `base_model` is `{base}`" if base else ""
                remedy = "another `base_model`, or `price`," if base else "`price`"
                free = "For a free model, that is {input: 0, output: 0}."
                report.add("fault", "prices", f"{unpriced(name, remedy)} {free}")
        elif (own := to.provider.name) in BARE_NAMES and to.model.startswith(f"{own}/"):
            advice = f"Leave `{own}/` out of `model`, unless a proxy there needs it."
            report.add("warning", "models", f"{name} is sent with its prefix. {advice}")
    if not report.count("warning", "prices"):
        report.passed("prices", "Each model that the config or a policy names has a price.")


def check_tokenizer(report: Report, config: Config) -> None:
    usual = os.environ.get("DATA_GYM_CACHE_DIR", Path(tempfile.gettempdir(), "data-gym-cache"))
    name = hashlib.sha1(TOKENIZER_URL.encode(), usedforsecurity=False).hexdigest()
    file = Path(os.environ.get("TIKTOKEN_CACHE_DIR", usual), name)
    remedy = f"Save {TOKENIZER_URL} as {file}, or set `tiktoken: false`."
    with report.checking("tokenizer", remedy):
        if not config.tiktoken:
            report.passed("tokenizer", "It is turned off, so estimates come from byte counts.")
        elif not file.exists():
            outlook = "The gateway will download its file. Offline, estimates come from byte counts."
            report.add("warning", "tokenizer", f"{outlook} {remedy}")
        elif hashlib.sha256(file.read_bytes()).hexdigest() != TOKENIZER_SHA256:
            raise SluicewayError("Its file is damaged.")
        else:
            report.passed("tokenizer", f"Its file is in {file.parent}.")
