"""Trying what the config names, with requests that ask for no work."""

import asyncio
import contextlib
import itertools
import re
import tempfile
from collections.abc import Awaitable, Callable
from functools import partial

import msgspec
from multidict import CIMultiDict

from sluiceway.cli.doctor.report import Logged, Report
from sluiceway.conversation.values import objects, string
from sluiceway.gateway.a2a.card_cache import CardCache
from sluiceway.gateway.a2a.dialects import JSONRPC
from sluiceway.gateway.a2a.settings import AgentSettings
from sluiceway.gateway.admin.console.signin import CALLBACK
from sluiceway.gateway.app.config import Config
from sluiceway.gateway.app.gateway import Gateway, open_configured
from sluiceway.gateway.llm.destinations import Destination, Directory
from sluiceway.gateway.llm.endpoints.call import headers_for
from sluiceway.gateway.llm.errors import missing_endpoint, upstream_refusal
from sluiceway.gateway.mcp.graph_calls import PipelineTools
from sluiceway.gateway.mcp.proxy import McpProxy
from sluiceway.gateway.sso.provider import Attempt, Provider
from sluiceway.gateway.upstreams.client import Outgoing, Upstreams, reply_object
from sluiceway.gateway.upstreams.scrubbing import Scrubber
from sluiceway.graph.calls import ToolDefinition
from sluiceway.policy.identity import Tags
from sluiceway.policy.model import Allow, Policy
from sluiceway.policy.registry import LoadedPolicy, Policies
from sluiceway.policy.yaml_files import KeyPath, suggestion
from sluiceway.store.errors import Refusal, SluicewayError

NOTICE = (
    "No model is given a prompt, no agent a task and no tool a call, so this costs nothing unless a server"
    " charges for every request. Each MCP `command` is run."
)
AT_ONCE = 16
PATHS = {"chat": "/chat/completions", "responses": "/responses", "messages": "/messages"}
WHOLE_LISTS = (None, "openai", "ollama", "vllm")
"""Other providers also serve names that they do not list."""
REMEDIES = {
    "host name": "Check its spelling, and this machine's DNS or HTTPS_PROXY.",
    "certificate": "If a private authority signed it, point SSL_CERT_FILE at that authority's certificate.",
    "handshake": "If the server has no TLS, write http:// in its address.",
    "connection refused": "Start the server, or correct the host and port.",
    "timed out|not answer within": "Check that it is running and can be reached, or raise --timeout.",
    "broke off": "Check the port, and whether the address needs https://.",
    "cannot run|exited with": "Check its `command`, `cwd` and `env`.",
    "answered with 404|missing required": "Check `oidc.issuer`.",
}


class Doubt(SluicewayError):
    """It answers, but something could not be confirmed."""


async def try_all(
    report: Report,
    config: Config,
    broken: set[KeyPath],
    models: list[Destination],
    tenants: list[str],
    seconds: float,
) -> dict[str, list[ToolDefinition]]:
    """Returns the tools of each MCP server that answered."""
    tools: dict[str, list[ToolDefinition]] = {}
    turns, anyone = asyncio.Semaphore(AT_ONCE), next(iter(tenants), "default")

    async def attempt(
        at: KeyPath, whose: str, scrubber: Scrubber, probe: Callable[[], Awaitable[str]]
    ) -> None:
        subject, logged = ".".join(map(str, at)) + (f" for {whose}" if whose else ""), Logged.from_here()
        if at in broken:
            return report.add("warning", subject, "It is tried once its entry in the config is right.")
        try:
            async with turns, asyncio.timeout(seconds):
                return report.add("ok", subject, await probe())
        except (SluicewayError, TimeoutError) as error:
            cause = (
                " ".join(dict.fromkeys(logged)) or str(error) or f"It did not answer within {seconds:g} s."
            )
            cause = scrubber.error(cause.encode()).decode(errors="replace")
            remedy = next((text for signs, text in REMEDIES.items() if re.search(signs, cause)), "")
            cause += "." * (cause[-1] not in ".?")
            report.add("warning" if isinstance(error, Doubt) else "fault", subject, f"{cause} {remedy}")

    # MCP's client runs on the pipeline, which gets a store of its own so that the real one stays as it is.
    everyone = {anyone, *(name for each in config.mcp.values() for name in each.tenant_headers)}
    policies = Policies(LoadedPolicy(Policy(tenant=name, allow=Allow(mcp=("*",))), "") for name in everyone)
    with tempfile.TemporaryDirectory() as scratch:
        settings = Config(data=scratch, tiktoken=False, mcp=config.mcp)
        async with open_configured(settings, None, policies, resume_runs=False) as gateway:
            client, tries = gateway.upstreams, []
            for name, to in Directory(config.upstreams, {}).upstreams.items():
                served, own = [each for each in models if each.upstream_name == name], to.upstream.tenant_keys
                for tenant in [""] * bool(to.upstream.api_key or not own) + [*own]:
                    probe = partial(_upstream, client, to, tenant, served)
                    tries.append(attempt(("upstreams", name), tenant, to.scrubber(tenant), probe))
            for name, agent in config.agents.items():
                scrubber = Scrubber([agent.api_key], agent.headers, ())
                tries.append(attempt(("agents", name), "", scrubber, partial(_agent, client, name, agent)))
            for name, server in config.mcp.items():
                # A program that fails often quotes its arguments.
                words = [part for each in server.command for part in each.split("=", 1)]
                scrubber = Scrubber((), dict(itertools.pairwise(words)), (w for w in words if "://" in w))
                for tenant in [""] * bool(server.headers or not server.tenant_headers) + [
                    *server.tenant_headers
                ]:
                    probe = partial(_mcp_server, gateway, name, tenant or anyone, tools)
                    tries.append(attempt(("mcp", name), tenant, scrubber, probe))
            if config.oidc:
                probe = partial(_identity_provider, Provider(config.oidc, client), config.public_url)
                tries.append(attempt(("oidc",), "", Scrubber([config.oidc.client_secret], {}, ()), probe))
            await asyncio.gather(*tries)
    return tools


async def _fetch(client: Upstreams, name: str, request: Outgoing) -> tuple[int, bytes]:
    async with client.send(request, name, float("inf")) as reply:
        return reply.status, await reply.whole()


async def _upstream(client: Upstreams, to: Destination, tenant: str, models: list[Destination]) -> str:
    """An empty request tries the key and the address. A list of models may be open to all, or not exist."""
    name, apis = to.upstream_name, sorted(to.apis) or ("chat", "messages", "responses")

    async def ask(at: Destination, api: str, path: str, body: bytes | None) -> tuple[int, bytes]:
        headers = headers_for(at, tenant, CIMultiDict(), api == "messages")
        url = at.url(path, "limit=1000" if api == "messages" and not body else "")
        return await _fetch(client, name, Outgoing("POST" if body else "GET", url, headers, body))

    by_deployment = [each for each in models if "/deployments/" in each.url(PATHS["chat"])]
    advice, missing = "Check its `base_url`, which usually ends in /v1, and its `api`.", []
    for api in apis:
        status, body = await ask(next(iter(by_deployment), to), api, PATHS[api], b"{}")
        if not (refusal := missing_endpoint(status, body, name, PATHS[api], advice)):
            break
        missing.append(refusal)
    else:
        raise missing[0]
    words = upstream_refusal(status, to.scrubber(tenant).error(body)).message
    said = f"{status}: {words[:200]}"
    if status in (401, 403):
        key = f"tenant_keys.{tenant}" if tenant else "api_key"
        raise SluicewayError(f"It refused the key ({said}). Set `{key}` to a key for this address.")
    if status == 402:
        raise SluicewayError(f"The account has no credit ({said}). Add some at the provider.")
    if status < 429 and body.lstrip().startswith(b"<"):
        raise SluicewayError(f"It answered with a page, and not as an API ({said}). {advice}")
    if absent := [
        each.model for each in by_deployment if (await ask(each, api, PATHS[api], b"{}"))[0] == 404
    ]:
        raise SluicewayError(
            f"It has no deployment `{'` or `'.join(absent)}`. Set `model` to the name of one."
        )
    listed = objects((reply_object((await ask(to, api, "/models", None))[1]) or {}).get("data"))
    if status >= 500 and not listed:
        raise SluicewayError(f"It is failing ({said}). See its log or its provider's status.")
    if status not in (400, 422, 429) and not listed:
        raise Doubt(f"It neither refused an empty request as invalid ({said}) nor listed models. {advice}")
    if status == 429:
        raise Doubt(f"It is limiting this key ({said}). Check the account's quota.")
    if missing and not to.apis:
        raise Doubt(f"It does not serve chat completions. Set `api: [{api}]`, so that those are translated.")
    # Azure lists what could be deployed, and llama.cpp serves its one model under any name.
    if not listed or to.provider.has_deployments or string(listed[0], "owned_by") == "llamacpp":
        return "It takes the key. It has no list to check the models' names against."
    ids = [string(each, "id") or "" for each in listed]
    known = {*ids, *(re.sub(r"^models/|(:latest|-\d{8})$", "", each) for each in ids)}
    if absent := sorted({each.model for each in models} - known):
        problem = " ".join(f"It does not list the model `{each}`. {suggestion(each, ids)}" for each in absent)
        raise (SluicewayError if to.provider.name in WHOLE_LISTS else Doubt)(problem)
    return "It takes the key, and lists each model that is named for it."


async def _agent(client: Upstreams, name: str, settings: AgentSettings) -> str:
    """A card is usually open to all, so this also asks about a task that does not exist."""
    listing = await CardCache(client).find(name, settings)
    dialect, url, _ = listing.interface(listing.best_dialect())
    method, headers = "tasks/get" if dialect.legacy else "GetTask", settings.own_headers()
    question = msgspec.json.encode({"jsonrpc": "2.0", "id": 1, "method": method, "params": {"id": "none"}})
    request = Outgoing("POST", url, {"content-type": "application/json"} | headers, question)
    if dialect.binding != JSONRPC:
        request = Outgoing("GET", f"{url.rstrip('/')}{'/v1' * dialect.legacy}/tasks/none", headers, None)
    status, body = await _fetch(client, name, request)
    if status in (401, 403):
        raise SluicewayError(f"It refused the key ({status}). Check its `api_key` and `headers`.")
    if dialect.binding == JSONRPC and "jsonrpc" not in (reply_object(body) or {}):
        raise SluicewayError(f"It did not answer in A2A ({status}). Check its `url`.")
    if listing.card is None:
        raise Doubt("It answers, but no card was found for clients to read. Set `card` to its path.")
    return "It has a card, and takes the key."


async def _mcp_server(
    gateway: Gateway, name: str, tenant: str, tools: dict[str, list[ToolDefinition]]
) -> str:
    client = PipelineTools(gateway.server.parts[McpProxy])
    listed = await client.list(await gateway.authority.admit(tenant, Tags(), key=None), name)
    await client.close()
    tools.setdefault(name, []).extend(listed)
    return f"It lists {len(listed)} tool{'s' * (len(listed) != 1)}."


async def _identity_provider(provider: Provider, public_url: str | None) -> str:
    await provider.published()
    # A made-up code is refused in other words once the client itself has been accepted.
    logged, back = Logged.from_here(), f"{public_url or 'http://localhost'}{CALLBACK}"
    with contextlib.suppress(Refusal):
        await provider.redeem(Attempt("", "", "0" * 43, back, "", 0), "none")
    if re.search("(invalid|unauthorized)_client", " ".join(logged)):
        raise SluicewayError("It refused the client. Check `oidc.client_id` and `oidc.client_secret`.")
    return "It publishes its keys, and does not refuse the client."
