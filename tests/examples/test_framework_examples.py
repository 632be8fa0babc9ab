"""The LangGraph and Agents SDK examples, run as their docstrings say, and the examples of related pages."""

import ast
import asyncio
import re
import runpy
import shlex
import sys
from pathlib import Path

import pytest
import yaml
from agents import Runner

from tests.support.commands import command
from tests.support.frameworks import agents_app, chat_model, scripted_model, supervisor_app
from tests.support.stored_text import places_showing
from tests.support.upstream import Say, json_reply

ROOT = Path(__file__).parents[2]


def examples(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)


@pytest.fixture
def run_example(site, monkeypatch, capsys):
    """Runs it as a script, in this process, which saves importing its framework again."""

    async def run(path, argument):
        monkeypatch.setenv("OPENAI_BASE_URL", f"{site.url}/v1")
        monkeypatch.setenv("OPENAI_API_KEY", "acme-key")
        monkeypatch.setattr(sys, "argv", [path, argument])
        await asyncio.to_thread(runpy.run_path, str(ROOT / "examples" / path), run_name="__main__")
        return capsys.readouterr().out.strip()

    return run


async def test_the_agents_sdk_example(site, run_example):
    await site.start()
    site.upstream.script(
        Say(tools=[("transfer_to_billing", {})]), Say(tools=[("find_invoice", {"number": 7})]), Say("It is.")
    )
    assert await run_example("openai_agents_triage/triage.py", "Is invoice 7 paid?") == "It is."
    assert [each["agent"] for each in await site.calls()] == ["triage", "billing", "billing"]
    assert await site.sql("SELECT route, calls FROM runs") == [{"route": ["billing"], "calls": 3}]


async def test_the_langgraph_example(site, run_example):
    await site.start()
    reply, path = "We will write to ann@example.com.", "langgraph_support/support.py"
    site.upstream.script(Say(reply))
    assert await run_example(path, "Refund order 7, and tell ann@example.com") == f"Send this? {reply}"
    assert await run_example(path, "yes") == f"Sent: {reply}"
    assert await site.sql("SELECT status, route, calls FROM runs") == [
        {"status": "done", "route": ["draft", "send"], "calls": 1}
    ]
    assert places_showing(site.folder, "ann@example.com") == []


async def test_the_config_and_policy_on_the_litellm_page(site, monkeypatch):
    page = (ROOT / "docs/start/from-litellm.md").read_text()
    ours, policy = map(yaml.safe_load, examples("start/from-litellm.md", "yaml"))
    for name in re.findall(r"\$\{(\w+)\}", page):
        monkeypatch.setenv(name, f"value-of-{name}")
    for upstream in ours["upstreams"].values():
        url = site.upstream.url if upstream["base_url"].endswith("/v1") else site.upstream.origin
        upstream |= {"base_url": url, "retries": 0}
    site.config = {"tiktoken": False}
    site.configure(**ours)
    site.policy(policy.pop("tenant"), **policy)
    await site.start()

    site.upstream.script(*[json_reply({"error": {}}, 503)] * 2)
    assert (await site.chat(body={"model": "smart"})).status == 200
    *balanced, fallback = site.upstream.requests
    azure = min(balanced, key=lambda each: each.path)
    assert "/deployments/gpt4o-prod/" in azure.path and fallback.body["model"] == "gpt-4o-mini"
    assert (await site.chat(body={"model": "qwen"})).status == 200
    assert (await site.calls())[-1]["cost_usd"] * 10**6 == 100 * 0.25 + 20 * 0.75
    assert (await site.request("POST", "/v1/responses", {"model": "qwen", "input": "Hi"})).status == 200
    assert site.upstream.requests[-1].path == "/v1/chat/completions"
    assert (await site.chat(body={"model": "gpt-4.1"})).status == 200
    site.upstream.script(Say("Hello.", cache=(80, 0)))
    assert (await site.chat(body={"model": "smart"})).status == 200
    assert (await site.calls())[-1]["cost_usd"] * 10**6 == 20 * 2.5 + 80 * 1.25 + 20 * 10


@pytest.mark.filterwarnings("ignore:create_react_agent")
async def test_the_hooks_on_the_frameworks_page(site, monkeypatch):
    await site.start()
    site.upstream.answer = scripted_model()
    monkeypatch.setenv("OPENAI_BASE_URL", f"{site.url}/v1")
    monkeypatch.setenv("OPENAI_API_KEY", "acme-key")
    hook, langgraph = examples("connect/frameworks.md", "python")
    names = {"Runner": Runner, "triage": agents_app(site.openai()), "text": "billing"}
    names["builder"] = supervisor_app(chat_model(site))

    await eval(compile(hook, "connect/frameworks.md", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT), names)
    await asyncio.to_thread(exec, langgraph, names)

    assert await site.sql("SELECT route, inferred FROM runs ORDER BY started_at") == [
        {"route": ["billing"], "inferred": False},
        {"route": ["supervisor"], "inferred": False},
    ]
    assert len(await site.sql("SELECT DISTINCT user_id FROM calls WHERE user_id IS NOT NULL")) == 2


async def test_the_price_and_the_commands_on_the_costs_page(site):
    site.configure(upstreams={"qwen": {"base_url": site.upstream.url}})
    site.configure(**yaml.safe_load(examples("govern/costs.md", "yaml")[-1]))
    await site.start()
    await site.chat(body={"model": "qwen3-coder-flash"}, run="RUN_ID")
    await site.stop()

    lines = (line.partition(" > ")[0] for line in examples("govern/costs.md", "sh")[0].splitlines())
    results = [await command(site, *shlex.split(line)[1:]) for line in lines]

    assert [each.code for each in results] == [0] * 5
    assert ["0.00006" in each.out for each in results] == [True, False, True, True, True]  # not last month's
