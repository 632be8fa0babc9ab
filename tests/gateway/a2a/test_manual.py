"""The examples of docs/connect/a2a.md."""

import re
import socket
from pathlib import Path

import yaml
from a2a.server.request_handlers import DefaultRequestHandler
from a2a.server.routes import create_agent_card_routes, create_jsonrpc_routes
from a2a.server.tasks import InMemoryTaskStore
from a2a.types import AgentCard, AgentInterface
from starlette.applications import Starlette

from tests.support.a2a_agents import V1, serving
from tests.support.site import EVERYTHING

MANUAL = (Path(__file__).parents[3] / "docs" / "connect/a2a.md").read_text()


def examples(language):
    return re.findall(rf"```{language}\n(.*?)```", MANUAL, re.DOTALL)


async def test_the_agent_answers_the_request_under_the_config_and_policy(site, upstream, monkeypatch):
    (source,), agent = examples("python"), {}
    exec(source, agent)
    listener = socket.create_server(("127.0.0.1", 0))
    port = str(listener.getsockname()[1])
    config, hooks, keys = (yaml.safe_load(each.replace("9001", port)) for each in examples("yaml"))
    site.configure(**config)
    (own_key,) = keys["keys"]
    site.policy("acme", allow=EVERYTHING | hooks["allow"], keys=[own_key | {"sha256": "0" * 64}])
    await site.start()
    monkeypatch.setenv("SLUICEWAY_URL", f"{site.url}/v1")
    request = re.search(r"--json '(.*?)'", MANUAL, re.DOTALL)[1].encode()

    rpc = AgentInterface(url=f"http://127.0.0.1:{port}/", protocol_binding="JSONRPC", protocol_version="1.0")
    card = AgentCard(name="Billing", description="Invoices", version="1", supported_interfaces=[rpc])
    handler = DefaultRequestHandler(agent["Billing"](), InMemoryTaskStore(), card)
    app = Starlette(routes=[*create_agent_card_routes(card), *create_jsonrpc_routes(handler, "/")])

    async with serving(app, listener):
        reply = await site.request("POST", "/a2a/billing", request, headers=V1, run="first")

    assert reply.json["result"]["message"]["parts"] == [{"text": "Hello."}]
    rows = [tuple(each.values()) for each in await site.calls("run_id, kind, agent")]
    assert rows == [("first", "a2a", None), ("first", "llm", "billing")]
