"""Every panel's query, on a real Prometheus that scrapes the demo."""

import asyncio
import json
import math
import re
import subprocess

import pytest
import yaml

from benchmarks.ports import reserved_port
from grafana.__main__ import FOLDER
from tests.support.environment import program
from tests.support.mcp_servers import connect, crm, over_http
from tests.support.processes import python
from tests.support.prometheus import running_prometheus
from tests.support.site import eventually
from tests.support.upstream import DONE, Raw, Say, chunk, json_reply

ZERO_WHEN_HEALTHY = {
    "A2A timeouts",
    "Capture queue",
    "Captures not masked",
    "Failing chores",
    "In flight",
    "Spans lost",
}
PANELS = [
    panel
    for path in sorted(FOLDER.iterdir())
    for panel in json.loads(path.read_text())["panels"]
    if panel["type"] != "row"
]


async def until(demo, check):
    await eventually(lambda: check() or demo.process.returncode is not None, 120)
    assert demo.process.returncode is None, demo.log_path.read_text()


@pytest.fixture
async def demo(site, tmp_path):
    """The `site`'s means of asking, turned on the demo's folder and gateway, which is still starting."""
    site.folder, port = tmp_path / "demo", reserved_port()
    site.config_path, site.url = site.folder / "sluiceway.yaml", f"http://127.0.0.1:{port}"
    with site.log_path.open("wb") as log:
        site.process = await python(
            *("-m", "sluiceway", "demo", "--dir", str(site.folder), "--port", str(port)),
            stdout=log,
            stderr=log,
        )
    try:
        await until(site, (site.folder / "policies").exists)
        yield site
    finally:
        if site.process.returncode is None:
            site.process.terminate()
            await site.process.wait()


async def send_what_the_demo_lacks(demo):
    """A cached prompt, a retry, a fallback, a stream, a model with no price, a loop and a failed node."""
    upstream = demo.upstream
    demo.config = yaml.safe_load(demo.config_path.read_text())
    priced = {"upstream": "other", "price": {"input": 1, "cached_input": 0.1, "output": 2}}
    members = {"again": {"description": "Anything", "model": "priced"}}
    demo.configure(
        upstreams={"other": {"base_url": upstream.url, "retries": 1}},
        models={"priced": priced, "unpriced": {"upstream": "other", "fallbacks": ["priced"]}},
        graphs={"loop": {"supervisor": {"model": "priced", "members": members, "max_hops": 1}}},
    )
    demo.policy("initech")

    async def reloaded():
        return b'"priced"' in (await demo.request("GET", "/v1/models", key="initech-key")).raw

    await eventually(reloaded)
    usage = {"prompt_tokens": 2000, "prompt_tokens_details": {"cached_tokens": 1500}, "completion_tokens": 9}
    busy, again = json_reply({}, 503, **{"retry-after-ms": "1"}), Say(tools=[("again", {"task": "Go"})])
    streamed = Raw([chunk({"content": "Hi."}), asyncio.sleep(0.2), chunk(finish="stop"), DONE])
    upstream.script(busy, busy, json_reply({"choices": [], "usage": usage}), streamed)
    for stream in (False, True):
        assert (
            await demo.chat(key="initech-key", body={"model": "unpriced", "stream": stream})
        ).status == 200
    upstream.script(again, json_reply({}, 400), again)
    run = await demo.request("POST", "/v1/runs", {"graph": "loop", "input": "Go"}, key="initech-key")
    assert run.json["status"] == "failed"


async def use_tools_and_lose_an_upstream(demo):
    """A tool that works, one that fails, one that is held and approved, and an upstream that is down."""
    async with over_http(crm()) as url:
        demo.configure(mcp={"ledger": {"url": url}})
        rules = {"refund": {"approval": True}}
        demo.policy("initech", allow={"models": ["*"], "mcp": ["ledger"]}, tools=rules, approval_wait=60)

        async def is_offered():
            ping = {"jsonrpc": "2.0", "id": 1, "method": "ping"}
            return (await demo.request("POST", "/mcp/ledger", ping, key="initech-key")).status not in (
                403,
                404,
            )

        async def waiting():
            return (await demo.request("GET", "/v1/approvals", key="initech-ops")).json["data"]

        await eventually(is_offered)
        async with connect(demo, "ledger", "initech-key") as client:
            await client.call_tool("status")
            refund = asyncio.create_task(client.call_tool("refund", {"invoice": -1}))
            (held,) = await eventually(waiting)
            await demo.request("POST", f"/v1/approvals/{held['id']}", {"approve": True}, key="initech-ops")
            assert (await refund).is_error
    demo.upstream.script(*[json_reply({}, 503, **{"retry-after-ms": "1"})] * 2)
    assert (await demo.chat(key="initech-key", body={"model": "priced"})).status == 503


async def values(prometheus, target, at, tenant=".*"):
    """What Grafana would be given for a query, as pairs of labels and numbers."""
    query = target["expr"]
    for variable, value in {"$__range": "1h", "$__rate_interval": "5m", "$tenant": tenant}.items():
        query = query.replace(variable, value)
    if target["instant"]:
        found = await prometheus.ask("query", query=query, time=at)
    else:
        found = await prometheus.ask("query_range", query=query, start=at - 120, end=at, step=0.5)
    points = [(each["metric"], each.get("values") or [each["value"]]) for each in found["result"]]
    return [(labels, float(v)) for labels, series in points for _, v in series if math.isfinite(float(v))]


@pytest.mark.slow  # the whole demo, and then several scrapes
async def test_every_panel_has_data_and_cost_per_tenant_equals_the_ledger(demo, tmp_path):
    token = json.loads((demo.folder / "keys.json").read_text())["admin"]
    async with running_prometheus(tmp_path / "prometheus", demo.url, token, "500ms") as prometheus:
        await until(demo, lambda: "/console" in demo.log_path.read_text())
        await send_what_the_demo_lacks(demo)
        await use_tools_and_lose_an_upstream(demo)
        rows = await demo.sql("SELECT tenant, sum(cost_usd) AS cost FROM calls GROUP BY tenant")
        ledger = {row["tenant"]: row["cost"] for row in rows}
        assert ledger.keys() == {"acme", "globex", "initech"}
        await prometheus.next_scrape()
        at = await prometheus.next_scrape()  # at the time of a scrape, increase() extrapolates nothing

        empty = []
        for panel in PANELS:
            for target in panel["targets"]:
                found = await values(prometheus, target, at)
                if not any(value or panel["title"] in ZERO_WHEN_HEALTHY for _, value in found):
                    empty.append(panel["title"])
                named = {part.split("}}")[0] for part in target["legendFormat"].split("{{")[1:]}
                assert all(named <= labels.keys() for labels, _ in found), panel["title"]
        assert empty == []

        queries = {panel["title"]: panel["targets"][0] for panel in PANELS}
        by_tenant = await values(prometheus, queries["Spend by tenant"], at)
        assert {labels["tenant"]: value for labels, value in by_tenant} == pytest.approx(ledger, rel=1e-9)
        for title in ("Spend", "This month"):
            for tenant, cost in ledger.items():
                assert await values(prometheus, queries[title], at, tenant) == [({}, pytest.approx(cost))]
        assert await prometheus.ask("label/tenant/values", **{"match[]": "sluiceway_spend_usd"}) == sorted(
            ledger
        )

        async def shown(title, *names):
            found = await values(prometheus, queries[title], at, "initech")
            return {tuple(labels[name] for name in names): value for labels, value in found}

        assert await shown("Held tool calls", "tool", "rule") == {("refund", "approval"): 1}
        assert await shown("Verdicts", "verdict") == {("approved",): 1}
        assert await shown("Tool failures", "tool") == {("refund",): 1, ("status",): 0}
        assert (await shown("Cooling down", "upstream", "model"))["other", "priced"] == 1
        (wasted,) = await demo.sql("SELECT sum(cost_usd) AS cost FROM waste")
        by_kind = await values(prometheus, queries["Waste"], at)
        assert sum(value for _, value in by_kind) == pytest.approx(wasted["cost"])

        manual = (FOLDER.parents[1] / "docs" / "operate/metrics.md").read_text()
        for query in re.search(r"```promql\n(.*?)```", manual, re.DOTALL)[1].splitlines():
            assert await prometheus.by("tenant", query, at) == pytest.approx(ledger)

        async def firing():
            rules = [rule for group in (await prometheus.ask("rules"))["groups"] for rule in group["rules"]]
            assert {rule["health"] for rule in rules} == {"ok"}
            states = {rule["name"]: rule["state"] for rule in rules}
            is_current = states["SluicewayUpstreamUnhealthy"] == "pending"
            return is_current and {name for name, state in states.items() if state == "firing"}

        # Rules are evaluated on a schedule of their own, after the scrape.
        assert await eventually(firing) == {"SluicewayCallsWithoutPrice"}

    text = (await demo.request("GET", "/metrics", key=token)).raw
    linted = subprocess.run([program("promtool"), "check", "metrics"], input=text, capture_output=True)
    assert linted.returncode == 0, linted.stderr
