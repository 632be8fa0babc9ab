"""The A2A routes: remote agents and graphs at /a2a/NAME."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Sequence
from urllib.parse import parse_qsl, quote

import msgspec

from sluiceway.conversation.values import Object
from sluiceway.gateway.a2a import cards, errors
from sluiceway.gateway.a2a.dialects import JSONRPC, REST, Dialect, Operation
from sluiceway.gateway.a2a.hops import route_to
from sluiceway.gateway.a2a.proxy import AgentProxy
from sluiceway.gateway.a2a.push import PushRelay
from sluiceway.gateway.a2a.request import Request, from_rest, from_rpc, parse_envelope
from sluiceway.gateway.a2a.subscriptions import PUSH
from sluiceway.gateway.a2a.task_lists import list_tasks
from sluiceway.gateway.http.routing import route
from sluiceway.gateway.http.wire import Http
from sluiceway.gateway.pipeline.adapters import Registration
from sluiceway.policy.identity import Caller
from sluiceway.policy.yaml_files import suggestion
from sluiceway.store.errors import Refusal

KEY = "key"
VERSIONS = (["0", "2"], ["0", "3"], ["1", "0"])


class HostedAgents(ABC):
    """The graphs, which answer at the same addresses as remote agents."""

    @abstractmethod
    def names(self) -> Sequence[str]: ...

    @abstractmethod
    def card(self, name: str, address: str) -> Object: ...

    @abstractmethod
    async def serve(self, http: Http, caller: Caller, name: str, request: Request) -> None: ...


@route("/a2a", "GET")
async def registry(http: Http, proxy: AgentProxy, hosted: HostedAgents) -> None:
    """Lists the agents and graphs that the caller may use."""
    listed = [
        {"name": name, "kind": kind, "url": (url := _address(http, name)), "card": url + cards.WELL_KNOWN[0]}
        for name, kind in _callable_by(proxy, hosted, await http.identify()).items()
    ]
    await http.reply({"agents": listed})


@route("/a2a/{rest:path}", "GET", "POST", "DELETE")
async def agent(http: Http, proxy: AgentProxy, hosted: HostedAgents, push: PushRelay) -> None:
    """Serves an agent or a graph at `/a2a/NAME`: its card, JSON-RPC and REST."""
    name, *path = http.segments()[1:] or [""]
    query = dict(parse_qsl(http.query))
    key = None
    if path[:1] == [KEY] and len(path) > 1:  # for clients that can set no headers
        key, path = path[1], path[2:]
    if version := query.pop("A2A-Version", None):
        http.headers.setdefault("a2a-version", version)
    binding = JSONRPC if not path and http.method == "POST" else REST
    http.error_body = lambda refusal: errors.worded(refusal, Dialect(binding, legacy=path[:1] == ["v1"]))
    if path[:1] == [PUSH] and len(path) == 2 and http.method == "POST":
        await push.deliver(name, path[1], http)
        return await http.reply({})
    caller, address = await http.identify(key, may_finish_work=True), _address(http, name, key)
    if http.method == "GET" and (not path or "/" + "/".join(path) in cards.WELL_KNOWN):
        card = await _card(proxy, hosted, caller, name, address)
        return await _send_card(
            http, cards.published(card, address, for_old_clients=path[-1:] == ["agent.json"])
        )
    request = (
        await _rpc(http) if binding == JSONRPC else from_rest(http.method, path, query, await http.body())
    )
    if request.operation not in (Operation.GET, Operation.CANCEL):
        http.refuse_if_draining()
    _check_version(http)
    with http.until_disconnect():
        if await _is_hosted(proxy, hosted, caller, name):
            return await hosted.serve(http, caller, name, request)
        if request.is_send:
            caller = msgspec.structs.replace(caller, route=route_to(caller, name))
        caller, prepared = await proxy.prepare(caller, name, request, http.headers, address)
        if request.operation is Operation.LIST:
            return await list_tasks(proxy, caller, prepared, http)
        await proxy.call(caller, prepared, http)
    return None


async def _rpc(http: Http) -> Request:
    envelope = parse_envelope(await http.body())
    http.error_body = lambda refusal: errors.worded(refusal, Dialect(), envelope.get("id"))
    return from_rpc(envelope)


def _check_version(http: Http) -> None:
    if (http.headers.get("a2a-version") or "0.3").strip().split(".")[:2] not in VERSIONS:
        raise Refusal(400, "version_not_supported", "The gateway speaks A2A 1.0 and 0.3.")


async def _is_hosted(proxy: AgentProxy, hosted: HostedAgents, caller: Caller, name: str) -> bool:
    """Where an agent and a graph share a name, the agent has it."""
    if name in proxy.agents:
        return False
    if name not in hosted.names():
        hint = suggestion(name, list(_callable_by(proxy, hosted, caller)))
        raise Refusal(404, "agent_not_found", f"There is no agent or graph of this name. {hint}".strip())
    await proxy.core.authority.require(caller, "graphs", name)
    return True


def _callable_by(proxy: AgentProxy, hosted: HostedAgents, caller: Caller) -> dict[str, str]:
    allows = proxy.core.authority.allows
    graphs = [name for name in hosted.names() if name not in proxy.agents and allows(caller, "graphs", name)]
    return {name: "agent" for name in proxy.agents if allows(caller, "agents", name)} | dict.fromkeys(
        graphs, "graph"
    )


async def _card(proxy: AgentProxy, hosted: HostedAgents, caller: Caller, name: str, address: str) -> Object:
    if await _is_hosted(proxy, hosted, caller, name):
        return hosted.card(name, address)
    await proxy.core.authority.require(caller, "agents", name)
    if (card := (await proxy.listing(name)).card) is None:
        raise Refusal(502, "upstream_broken", f"`{name}` has no card. Check its `url`, or set `card`.")
    return dict(proxy.scrubber(name).value(card))


async def _send_card(http: Http, card: Object) -> None:
    data = msgspec.json.encode(card)
    headers = {"etag": f'"{hashlib.sha256(data).hexdigest()[:32]}"', "cache-control": "private, max-age=60"}
    if http.headers.get("if-none-match") == headers["etag"]:
        await http.start(304, headers)
    else:
        await http.reply(data, headers=headers)


def _address(http: Http, name: str, key: str | None = None) -> str:
    """A card that was asked for with a key in the URL leads to addresses that hold the key too."""
    path = ("a2a", name, KEY, key) if key else ("a2a", name)
    return "/".join((http.public_address(), *(quote(each, safe="") for each in path)))


AGENTS = Registration(AgentProxy, [registry, agent])
