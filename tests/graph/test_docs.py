"""The examples of the pages on graphs."""

import asyncio
import os
import re
import sys
import types
from pathlib import Path
from typing import Annotated

import pytest
import yaml

import sluiceway
from sluiceway import Agent, Graph, Text, node
from sluiceway.gateway.app.config import load_config
from tests.support.upstream import Say

DOCS = Path(__file__).parents[2] / "docs"


@pytest.fixture(autouse=True)
def own_import_path(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (DOCS / page).read_text(), re.DOTALL)


def defined_by(source, **given):
    """The names that an example defines, given the public API and whatever it takes for granted."""
    names = {name: getattr(sluiceway, name) for name in sluiceway.__all__} | given
    exec(source, names)
    return names


async def test_the_first_graph_runs_alone_and_is_served(site, upstream, monkeypatch, capsys):
    upstream.answer = lambda _: Say("80")
    source = blocks("build/graphs.md", "python")[0]
    monkeypatch.chdir(site.folder)
    await asyncio.to_thread(exec, source, {"__name__": "__main__"})
    assert capsys.readouterr().out == "Refunded $80.00.\n"

    (site.folder / "refund_flow.py").write_text(source)
    site.configure(**yaml.safe_load(blocks("build/graphs.md", "yaml")[0]))
    await site.start()
    run = (await site.request("POST", "/v1/runs", {"graph": "refund", "input": "80 back"})).json
    path = f"/v1/runs/{run['id']}/approvals/{run['approvals'][0]['id']}"
    approved = await site.request("POST", path, {"approve": True}, key="acme-ops")
    assert approved.json["output"] == "Refunded $80.00."


def test_the_example_nodes_fit_the_example_state():
    _, state, nodes = blocks("build/graphs.md", "python")
    made = []

    def noting(*work, **options):
        if not work:
            return lambda function: noting(function, **options)
        return made.append(node(*work, **options))

    crm = types.SimpleNamespace(customer_of=lambda number: "Ada")
    other = Graph(Text, Agent("fast", name="inner"))
    names = defined_by(state + nodes, Annotated=Annotated, node=noting, crm=crm, other_graph=other)

    assert len(made) == 4 and Graph(names["Shop"], *made)


async def test_the_python_supervisor_refunds_after_an_approval(serve, upstream):
    app = await serve(defined_by(blocks("build/supervisors.md", "python")[0])["support"])
    refund = ("refund", {"order": "A1", "amount": 5})
    upstream.script(Say(tools=[("refunds", {"task": "A1"})]), Say(tools=[refund]), Say("Done."))

    view = await app.approve(await app.run("g", "Refund A1", user="ann"))

    assert view.output == "Done."
    assert upstream.requests[2].body["messages"][-1]["content"] == "Refunded $5.00 to ann."


async def test_the_router_follows_one_chain(run, upstream):
    chains = {f"{name}_chain": node(name.upper, name=name, writes="output") for name in ("order", "refund")}
    router = defined_by("router = " + blocks("build/supervisors.md", "python")[1], **chains)["router"]
    upstream.script(Say(tools=[("refund", {"confidence": 0.9})]))

    assert (await run(Graph(Text, router))).output == "REFUND"


async def test_the_yaml_supervisor_answers_an_sdk_and_curl(site, upstream, capsys):
    site.configure(agents={"billing": {"url": upstream.origin}})
    site.configure(**yaml.safe_load(blocks("build/supervisors.md", "yaml")[0]))
    await site.start()
    upstream.script(Say(tools=[("shipping", {"task": "A1002"})]), Say("Found."), Say("On its way."))
    upstream.script(Say(tools=[("refunds", {"task": "A1001"})]))
    client, command = (
        blocks("build/serving-graphs.md", language)[0].replace("http://127.0.0.1:8400", site.url)
        for language in ("python", "sh")
    )

    await asyncio.to_thread(exec, client, {"KEY": "acme-key"})
    pipe, environment = asyncio.subprocess.PIPE, os.environ | {"KEY": "acme-key"}
    curl = await asyncio.create_subprocess_shell(command, stdout=pipe, stderr=pipe, env=environment)

    assert capsys.readouterr().out == "On its way. ['shipping']\n"
    assert b'"status":"waiting"' in (await curl.communicate())[0]


@pytest.mark.parametrize("example", blocks("build/durable-runs.md", "yaml"), ids=["pauses", "versions"])
def test_the_config_of_pauses_and_versions_loads(tmp_path, monkeypatch, example):
    monkeypatch.setenv("WEBHOOK_SECRET", "whsec_" + "A" * 43 + "=")
    (tmp_path / "sluiceway.yaml").write_text(example)

    assert list(load_config(tmp_path / "sluiceway.yaml").graphs) == ["orders"]
