"""`doctor`, as a process, on set-ups with several faults at once."""

import asyncio
import contextlib
import json
import os
import re
import shutil
import socket
import sys
from pathlib import Path

import pytest
from aiohttp import web

from sluiceway.cli.doctor import storage
from sluiceway.cli.doctor.report import Report
from sluiceway.gateway.app.config import Config
from sluiceway.policy.registry import PolicyFolder
from tests.gateway.admin.test_sso import provider  # noqa: F401 - a fixture
from tests.support import mcp_servers
from tests.support.a2a_agents import Agent
from tests.support.environment import connect_sqlite, shared_path
from tests.support.site import ADMIN_TOKEN, UPSTREAM_KEY, key_entry
from tests.support.upstream import Raw, Say, json_reply

WRONG_KEY = "sk-wrong-9f8e7d6c5b4a39281706"


async def examine(site, *options, **environment):
    """Each level's findings, as one text for each subject."""
    done = await site.cli("doctor", "--json", *options, **environment)
    assert done.out, done.err
    found = {"ok": {}, "warning": {}, "fault": {}}
    for each in json.loads(done.out):
        texts = found[each["level"]]
        texts[each["subject"]] = texts.get(each["subject"], "") + each["message"] + "\n"
    assert done.code == bool(found["fault"])
    assert not any(each in done.out + done.err for each in (UPSTREAM_KEY, WRONG_KEY[3:], ADMIN_TOKEN))
    return found


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.fixture
def closed_port():
    with socket.socket() as own:
        own.bind(("127.0.0.1", 0))
        yield own.getsockname()[1]


async def test_it_changes_nothing_before_during_or_after_a_gateways_life(either_site):
    site = either_site
    before = contents(site.folder)
    assert "is new" in (await examine(site))["ok"]["database"]
    assert contents(site.folder) == before

    await site.start()
    policy = {"allow": {"models": ["fast"], "mcp": ["crm"]}}
    assert (await site.request("PUT", "/admin/v1/tenants/initech", policy, key=ADMIN_TOKEN)).status == 201
    found = await examine(site)
    assert list(found["fault"]) == ["policies"]
    assert "the API's `initech`: allow.mcp[0]: `crm` is not in the config" in found["fault"]["policies"]
    assert site.upstream.requests == []
    assert (await site.chat()).status == 200
    await site.stop()

    before = contents(site.folder)
    assert "opens this database" in (await examine(site))["ok"]["secret"]
    assert contents(site.folder) == before


async def test_one_run_names_every_mistake_in_the_files(site):
    site.config_path.write_text(f"""\
tiktokn: false
upstreams:
  a: {{base_url: "{site.upstream.url}", api_key: "${{UNSET_ONE}}", headers: {{x: "${{UNSET_TWO}}"}}}}
  b: {{base_url: "{site.upstream.url}", api_key:{WRONG_KEY}}}
  c: {{base_url: "{site.upstream.url}/chat/completions", api_key: os.environ/OTHER_KEY}}
  d: {{base_url: "http://127.0.0.1:11434"}}
  keyless: {{base_url: "https://api.openai.com/v1", api_key: "${{UNSET_THREE:-}}"}}
models:
  on-b: {{upstream: b}}
  lost: {{upstream: e, fallbacks: [on-c]}}
  private: {{upstream: a}}
  gpt-4o: {{upstream: a}}
  prefixed: {{upstream: a, model: anthropic/claude-sonnet-4-5}}
  deployed: {{upstream: a, base_model: azure/gpt-4o}}
  repeated: {{upstream: a, model: gpt-4o-mini, base_model: azure/gpt-4o-mini}}
  per-token: {{upstream: a, price: {{input: 1.5e-7, output: 6e-7}}}}
  per-cached-token: {{upstream: a, price: {{input: 3, tiers: [{{above: 9, input: 6, cached_input: 6e-7}}]}}}}
  addressed: {{upstream: a, api_base: x}}
  warm: {{upstream: a, temperature: 1}}
  limited: {{upstream: a, defaults: {{rpm: 100}}}}
  mistyped: {{upstream: a, base_model: gtp-4o}}
graphs:
  gone: {{python: "no_such_module:graph"}}
""")
    site.policy("acme", allow={"models": ["on-b", "gpt4o", "claude-*"], "agents": ["x"], "graphs": ["y"]})
    site.policy("globex", budgit={}, limits={"concurrency": "many"}, allow={"mcp": ["crm"]})
    found = await examine(site)
    expected = {
        "config": [
            "sluiceway.yaml:1: unknown key `tiktokn`. Did you mean `tiktoken`?",
            "UNSET_ONE is not set. Export it",
            "UNSET_TWO is not set",
            "unknown key `api_key:…`. Put an ASCII `:` and a space",
            "leave out /chat/completions",
            'write "${OTHER_KEY}"',
            "upstreams.d.base_url: add /v1",
            "upstreams.keyless: this provider needs a key",
            "`e` is not in `upstreams`",
            "`on-c` is not in `models`",
            "graphs.gone",
            "`input` is the price of a million. For 0.00000015 each, write 0.15.",
            "`cached_input` is the price of a million. For 0.0000006 each, write 0.6.",
            "unknown key `api_base`. Use the upstream's `base_url`.",
            "unknown key `temperature`. Put request fields under `defaults`.",
            "`defaults` would send `rpm` in each request. Give the model weights",
        ],
        "policies": ["Did you mean `gpt-4o`?", "`claude-*`", "`x`", "`budgit`", "`many`", "`crm`"],
        "prices": [
            "No price is known for `private` at `a`",
            "Leave `anthropic/` out of `model`",
            "Leave `azure/` out of `base_model`",
            "but one is for `gpt-4o-mini`",
            "is `gtp-4o`, so it cannot be used under a budget. Set another `base_model`",
        ],
    }
    assert {name: text.count("\n") for name, text in found["fault"].items()} == {
        name: len(texts) for name, texts in expected.items()
    }
    assert [text for name in expected for text in expected[name] if text not in found["fault"][name]] == []
    assert "`y` is not in the config" in found["warning"]["policies"]


async def test_the_secret_and_the_format_of_the_database(site):
    await site.start()
    await site.chat()
    await site.stop()
    secret = site.data / "secret"
    secret.chmod(0o644)
    with contextlib.closing(connect_sqlite(site.data / "sluiceway.sqlite")) as db:
        db.execute("DELETE FROM migrations WHERE name = '0026_waste.sql'")
        found = await examine(site, SLUICEWAY_SECRET=WRONG_KEY)
        assert "chmod 600" in found["fault"]["secret"]
        assert "SLUICEWAY_SECRET is not the secret" in found["fault"]["secret"]
        assert "will upgrade it, from 0026_waste.sql" in found["warning"]["database"]
        secret.unlink()
        assert "is missing. Restore" in (await examine(site))["fault"]["secret"]
        assert not secret.exists()
        db.execute("INSERT INTO migrations VALUES ('9999_later.sql')")
        assert "newer Sluiceway" in (await examine(site))["fault"]["database"]
    (site.data / "sluiceway.sqlite").write_bytes(b"no database" * 1000)
    assert "restore it from a backup" in (await examine(site))["fault"]["database"]


async def test_a_folder_of_the_first_release_is_read_and_not_upgraded(site, tmp_path):
    site.folder = shutil.copytree(Path(__file__).parents[1] / "promises/release_1", tmp_path / "old")
    (site.folder / "data/secret").chmod(0o600)
    site.policy("shop", keys=[key_entry("bot", agent="a"), key_entry("desk", agent="b", for_users=True)])
    before = contents(site.folder)
    found = await examine(site)
    assert "will upgrade it" in found["warning"]["database"]
    assert re.findall(r"`(\S+)` of `shop` cannot act for end users", found["warning"]["policies"]) == ["bot"]
    assert "opens this database" in found["ok"]["secret"]
    assert contents(site.folder) == before


async def test_it_names_a_router_that_the_first_release_fitted_once(site):
    shutil.copytree(Path(__file__).parents[1] / "graph/learned/format-1", site.folder / "old")
    graph = {"supervisor": {"model": "fast", "router": "old", "members": {"refunds": {"model": "fast"}}}}
    site.configure(graphs={"one": graph, "two": graph})
    assert (await examine(site))["warning"]["config"].count("old was fitted by an earlier release") == 1


async def test_a_database_out_of_reach_a_file_for_a_folder_and_a_damaged_tokenizer(site, closed_port):
    cache = site.folder / "cache"
    cache.mkdir()
    url = f"postgresql://me:{WRONG_KEY}@127.0.0.1:{closed_port}/db"
    site.configure(database=url, data="sluiceway.yaml/data", tiktoken=True)
    found = await examine(site, TIKTOKEN_CACHE_DIR=str(cache))
    assert "Check that the server is running" in found["fault"]["database"]
    assert "sluiceway.yaml is not a folder" in found["fault"]["data folder"]
    assert "will download" in found["warning"]["tokenizer"]
    assert list(cache.iterdir()) == []

    site.configure(database=f"postgresql://127.0.0.1:{WRONG_KEY}/rest@127.0.0.1:{closed_port}/db")
    assert "%2F" in (await examine(site))["fault"]["database"]

    for file in shared_path("tiktoken").iterdir():
        (cache / file.name).write_text("<html>")
    assert "damaged" in (await examine(site, TIKTOKEN_CACHE_DIR=str(cache)))["fault"]["tokenizer"]
    assert "tokenizer" in (await examine(site))["ok"]


async def test_a_full_disk_and_a_folder_that_cannot_be_written(tmp_path, monkeypatch):
    usage = shutil.disk_usage(tmp_path)._replace(free=3 * 2**20)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    monkeypatch.setattr(os, "access", lambda path, mode: False)  # root may write anywhere
    await storage.check(report := Report(True), Config(data=str(tmp_path)), PolicyFolder(tmp_path))
    unwritable, full = (each.message for each in report.findings if each.level == "fault")
    assert f"Cannot write to {tmp_path}" in unwritable
    assert "has 3 MB left" in full


async def a_provider(received):
    """It lists its models to anybody, and checks the key before the body."""
    path, headers = received.path, received.headers
    key = headers.get("x-api-key") or headers.get("api-key") or headers.get("authorization", "")[7:]
    if path.startswith("/slow"):
        await asyncio.Event().wait()
    if path.startswith("/site"):
        return Raw([b"<!doctype html><title>Welcome</title>"], 200, "text/html")
    if path == "/v1/models":
        return json_reply({"data": [{"id": "small-1"}, {"id": "llama3:latest"}]})
    if path.startswith("/openai/deployments/gone/"):
        return json_reply({"error": {"code": "DeploymentNotFound", "message": "No such deployment."}}, 404)
    served = "/v1/chat/completions", "/anthropic/messages", "/openai/deployments/live/chat/completions"
    if path not in (*served, "/locked"):
        return json_reply({"detail": "Not Found"}, 404)
    if key != UPSTREAM_KEY:
        return json_reply({"error": {"message": f"Incorrect API key provided: {key}"}}, 401)
    return json_reply({"error": {"message": "`messages` is required."}}, 400)


def assert_faults(found, expected):
    assert found["fault"].keys() == expected.keys()
    assert {name: text for name, text in found["fault"].items() if expected[name] not in text} == {}


async def test_connecting_tells_the_faults_of_upstreams_apart_and_sends_no_prompt(site, closed_port):
    site.upstream.answer, origin = a_provider, site.upstream.origin
    urls = {"bare": origin, "page": f"{origin}/site", "slow": f"{origin}/slow", "typo": f"{origin}/v1"}
    urls |= {"claude": f"{origin}/anthropic", "tls": origin.replace("http", "https"), "azure": origin}
    urls |= {"down": f"http://127.0.0.1:{closed_port}/v1"}
    upstreams = {name: {"base_url": url, "api_key": UPSTREAM_KEY} for name, url in urls.items()}
    upstreams["main"] = site.config["upstreams"]["main"] | {"tenant_keys": {"acme": WRONG_KEY}}
    upstreams["stated"] = upstreams["claude"] | {"api": ["messages"]}
    upstreams["azure"]["api_version"] = "2024-10-21"
    places = {"llama3": "main", "smal-1": "typo", "live": "azure", "gone": "azure"}
    models = {name: {"upstream": at, "price": {"input": 1, "output": 1}} for name, at in places.items()}
    site.configure(upstreams=upstreams, models=models)
    found = await examine(site, "--connect", "--timeout", "2")
    expected = {
        "main for acme": "(401: Incorrect API key provided: [redacted]). Set `tenant_keys.acme`",
        "bare": "serve /chat/completions. Check its `base_url`, which usually ends in /v1",
        "page": "a page, and not as an API",
        "slow": "did not answer within 2 s",
        "typo": "does not list the model `smal-1`. Did you mean `small-1`?",
        "tls": "the TLS handshake failed. If the server has no TLS",
        "azure": "no deployment `gone`.",
        "down": "connection refused. Start the server",
    }
    assert_faults(found, {f"upstreams.{name}": text for name, text in expected.items()})
    assert {"upstreams.main", "upstreams.stated"} <= found["ok"].keys()
    assert "Set `api: [messages]`" in found["warning"]["upstreams.claude"]
    assert {each.raw for each in site.upstream.requests} == {b"", b"{}"}


async def test_connecting_to_agents_mcp_servers_and_the_identity_provider(site, provider):  # noqa: F811
    site.upstream.answer, origin, called = a_provider, site.upstream.origin, []
    failing = [sys.executable, "-c", "import sys; sys.exit(f'bad {sys.argv}')", "--api-key", WRONG_KEY]
    async with Agent().serving() as agent, mcp_servers.over_http(mcp_servers.crm(called)) as url:
        agents = {"good": agent.url, "lost": f"{origin}/nowhere", "locked": f"{origin}/locked"}
        servers = {"good": url, "lost": f"{origin}/nowhere", "locked": f"{origin}/locked"}
        site.configure(
            agents={name: {"url": url, "api_key": WRONG_KEY} for name, url in agents.items()},
            mcp={name: {"url": url} for name, url in servers.items()}
            | {"absent": {"command": ["./no-such-program"]}, "failing": {"command": failing}},
        )
        provider._redeem = lambda *_: web.json_response({"error": "invalid_client"}, status=401)
        found = await examine(site, "--connect")
    expected = {
        "agents.lost": "Check its `url`",
        "agents.locked": "refused the key",
        "mcp.lost": "Check its URL",
        "mcp.locked": "Check its credential",
        "mcp.absent": "cannot run ./no-such-program",
        "mcp.failing": "exited with status 1: bad",
        "oidc": "Check `oidc.client_id`",
    }
    assert_faults(found, expected)
    assert "agents.good" in found["ok"]
    assert found["ok"]["mcp.good"] == "It lists 6 tools.\n"
    assert called == []
    assert not site.data.exists()


async def test_it_says_first_what_connecting_can_cost(site, provider):  # noqa: F811
    site.upstream.answer = a_provider
    done = await site.cli("doctor", "--connect")
    first, *rest, last = done.out.splitlines()
    assert "costs nothing unless a server charges" in first
    assert all(line.startswith("ok ") for line in rest)
    assert any("oidc" in line for line in rest)
    assert (done.code, last, done.err) == (0, "0 faults, 0 warnings.", "")


async def test_connecting_finds_guards_that_match_no_tool(site):
    site.upstream.answer = a_provider
    tools = {
        "refunds": {"approval": True},
        "crm.count": {"approval": True},
        "find_*": {"untrusted": True, "targets": ["Customer", "custmer"]},
        "mcp__crm__refund": {"targets": ["invoice"]},
        "a_local_tool": {"targets": ["to"]},
    }
    async with mcp_servers.over_http(mcp_servers.crm()) as url:
        site.configure(mcp={"crm": {"url": url}, "spare": {"url": url}})
        site.policy("acme", allow={"mcp": ["crm"]}, tools=tools)
        site.policy("globex", allow={}, tools={"refunds": {"approval": True}})
        warnings = (await examine(site, "--connect"))["warning"]["policies"].splitlines()
    expected = [
        "No tenant may use the MCP server `spare`",
        "lists `refunds`. Did you mean `refund`?",
        "lists `crm.count`. Did you mean `count`?",
        "`find_*` has no argument `custmer`. Did you mean `customer`?",
    ]
    assert [sum(each in line for line in warnings) for each in expected] == [1] * len(warnings)


@pytest.mark.parametrize("capture", ["masked", "none"])
async def test_it_finds_guards_that_match_no_tool_that_was_called(either_site, capture):
    site = either_site
    misspelt = {"send_mial": "send_mail", "退款单": "退款", "delte_*": "delete_user", "wipeDisk": "wipe_disk"}
    right = "read_mail", "read_mails_of", "never_called"
    guarded = {"tools": {name: {"approval": True} for name in (*misspelt, "counts", "pay_bil")}}
    guarded["tools"] |= {name: {"untrusted": True} for name in right}
    async with mcp_servers.over_http(mcp_servers.crm()) as url:
        site.configure(mcp={"crm": {"url": url}})
        for tenant in "acme", "globex":
            site.policy(tenant, allow={"models": ["*"], "mcp": ["*"]}, pii={"capture": capture}, **guarded)
        await site.start()
        names = "send_mail", "退款", "delete_user", "mcp__disks__wipe_disk", "read_mail"
        site.upstream.script(*[Say(tools=[(each, {})]) for each in (*names, "pay_bill")])
        for _ in names:
            await site.chat(user="ann")
        await site.chat(agent="payer", headers={"traceparent": f"00-{'1' * 32}-{'1' * 16}-01"})
        async with mcp_servers.connect(site) as client:
            await client.call_tool("count", {"to": 1})
    await site.gateway.redactor.flush()
    await site.stop()
    before = contents(site.folder)

    warnings = (await examine(site))["warning"]["policies"]

    expected = misspelt | {"counts": "count"} | ({"pay_bil": "pay_bill"} if capture == "masked" else {})
    found = re.findall(r"acme.yaml.*no recent call has used `(.*)`. Did you mean `(.*)`", warnings)
    assert dict(found) == expected and "globex" not in warnings
    assert contents(site.folder) == before


async def test_a_server_of_only_responses_is_told_its_api(site):
    async def answer(received):
        if received.path != "/v1/responses":
            return json_reply({"detail": "Not Found"}, 404)
        return json_reply({"error": {"message": "`input` is required."}}, 400)

    site.upstream.answer = answer
    site.configure(upstreams={"own": {"base_url": site.upstream.url}}, models={"*": {"upstream": "own"}})
    assert "Set `api: [responses]`" in (await examine(site, "--connect"))["warning"]["upstreams.own"]


async def test_a_new_gateway_for_the_api_with_a_name_from_litellm(site):
    shutil.rmtree(site.config_path.parent / "policies")
    pasted = {"model": "openai/gpt-4o", "base_model": "gpt-4o"}
    site.configure(
        upstreams={
            each: site.config["upstreams"]["main"] | {"provider": each} for each in ("openai", "groq")
        },
        models={
            each: pasted | {"upstream": each, "price": {"input": 1, "output": 1}}
            for each in ("openai", "groq")
        },
    )

    found = await examine(site)

    assert not found["fault"]
    assert found["warning"]["models"].count("Leave `openai/` out of `model`") == 1
