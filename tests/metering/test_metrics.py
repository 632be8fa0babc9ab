import asyncio
import re
import subprocess
from datetime import UTC, datetime
from pathlib import Path

import pytest

from sluiceway.metering.telemetry.metrics import Metrics
from sluiceway.metering.telemetry.series import OTHER
from sluiceway.store.errors import StoreUnavailable
from tests.support.environment import program
from tests.support.prometheus import Samples, scrape
from tests.support.site import ADMIN_TOKEN, Site, eventually
from tests.support.upstream import DONE, Raw, Say, chunk, json_reply

CALL = 0.00014
SUPPORT = {
    "supervisor": {
        "model": "fast",
        "members": {
            "shipping": {"description": "Parcels", "model": "fast"},
            "refunds": {"description": "Money", "model": "fast", "approval": True},
        },
    }
}


@pytest.mark.parametrize("key", [None, "acme-key", "acme-ops", ADMIN_TOKEN[:-1], "管理员"])
async def test_only_the_admin_token_opens_it(site, key):
    await site.start()
    reply = await site.request("GET", "/metrics", key=key)
    assert reply.status == 401
    assert b"sluiceway_" not in reply.raw


@pytest.mark.parametrize("token", [None, ""])
async def test_it_is_closed_without_an_admin_token(site, token):
    site.configure(admin_token=token)
    await site.start()
    for header in ("", "Bearer ", "Bearer None"):
        reply = await site.request("GET", "/metrics", key=None, headers={"authorization": header})
        assert reply.status == 401


async def test_every_metric_is_declared_at_start_up_and_documented(site):
    await site.start()
    declared = set(re.findall(r"# TYPE (\w+)", (await scrape(site)).text))
    assert declared == {family.name for family in Metrics().families}
    documented = re.findall(
        r"^\| `(\w+)`", (Path(__file__).parents[2] / "docs/reference/metrics.md").read_text(), re.M
    )
    assert declared == set(documented)


async def test_a_scrape_right_after_a_call_shows_its_cost_and_tokens(site, upstream):
    price = {"input": 1, "cached_input": 0.25, "output": 2}
    site.configure(models={"fast": {"upstream": "main", "model": "small-1", "price": price}})
    usage = {
        "prompt_tokens": 2000,
        "prompt_tokens_details": {"cached_tokens": 1500},
        "completion_tokens": 100,
        "completion_tokens_details": {"reasoning_tokens": 70},
    }
    upstream.script(json_reply({"choices": [], "usage": usage}))
    await site.start()
    await site.chat(agent="triage", route="refunds")

    for _ in range(2):
        seen = await scrape(site)
        (cost,) = seen.matching("cost_usd_total")
        assert cost.labels == {"tenant": "acme", "agent": "triage", "route": "refunds", "model": "small-1"}
        assert (cost.value, cost.timestamp) == (0.001075, None)
    tokens = seen.by("type", "tokens_total", **cost.labels)
    assert tokens == {"fresh": 500, "cached": 1500, "output": 30, "reasoning": 70}
    assert seen.total("cache_savings_usd_total", **cost.labels) == 0.001125
    assert seen.by("tenant", "spend_usd", period="month") == {"acme": 0.001075, "globex": 0}


async def test_invented_names_make_a_bounded_number_of_series_and_the_ledger_keeps_the_detail(site):
    site.configure(models={"*": {"upstream": "main", "price": {"input": 1, "output": 2}}})
    await site.start()

    async def invent(numbers):
        for batch in range(numbers.start, numbers.stop, 50):
            names = [f"n{number}" for number in range(batch, batch + 50)]
            await asyncio.gather(*(site.chat(body={"model": n}, agent=n, route=n) for n in names))
        return await scrape(site)

    halfway, seen = await invent(range(1000)), await invent(range(1000, 2000))
    assert len(seen.all) == len(halfway.all)
    assert len(seen.matching("cost_usd_total")) == 500
    assert seen.total("cost_usd_total", agent=OTHER, route=OTHER, model=OTHER) == pytest.approx(1501 * CALL)
    assert seen.total("cost_usd_total") == pytest.approx(2000 * CALL)
    assert seen.total("tokens_total") == 2000 * 120
    assert seen.total("calls_total") == seen.total("call_duration_seconds_count") == 2000
    assert await site.sql("SELECT count(DISTINCT (model, agent, route)) AS n FROM calls") == [{"n": 2000}]

    await site.chat(key="globex-key", agent="own")
    assert (await scrape(site)).by("agent", "cost_usd_total", tenant="globex") == {"own": CALL}


async def test_the_bound_is_configurable(site):
    site.configure(cost_series=3)
    await site.start()
    for agent in "abcda":
        await site.chat(agent=agent)
    assert (await scrape(site)).by("agent", "cost_usd_total") == {"a": 2 * CALL, "b": CALL, OTHER: 2 * CALL}


async def test_labels_stay_text_and_hold_no_personal_data(site):
    await site.start()
    odd = '退款"} 9\\n\\'
    await site.chat(agent=odd, route="for kim@example.com")
    await site.chat(body={"model": "x\n# TYPE y"})
    await site.chat("MARKER", key="MARKER")
    seen = await scrape(site)
    assert seen.total("cost_usd_total", agent=odd) == CALL
    assert "kim@" not in seen.text
    assert "MARKER" not in seen.text
    linted = subprocess.run(
        [program("promtool"), "check", "metrics"], input=seen.text.encode(), capture_output=True
    )
    assert linted.returncode == 0, linted.stderr


async def test_errors_retries_fallbacks_and_latency(site, upstream):
    site.config["upstreams"]["main"]["retries"] = 1
    site.configure(models={"shaky": {"upstream": "main", "fallbacks": ["fast"]}})
    await site.start()
    busy = {"retry-after-ms": "1"}
    late = Raw(
        [asyncio.sleep(0.06), chunk({"content": "Hi."}), asyncio.sleep(0.2), chunk(finish="stop"), DONE]
    )
    upstream.script(json_reply({}, 503, **busy), json_reply({}, 429, **busy), late)
    assert (await site.chat(body={"model": "shaky", "stream": True})).status == 200
    upstream.script(json_reply({}, 400))
    await site.chat()
    await site.chat(body={"model": "never-priced"})

    seen = await scrape(site)
    assert seen.by("outcome", "calls_total") == {"error": 1, "rate_limited": 1, "ok": 2, "rejected": 1}
    assert seen.by("model", "retries_total") == {"shaky": 1}
    assert seen.by("model", "fallbacks_total") == {"small-1": 1}
    assert seen.by("model", "unpriced_calls_total") == {"never-priced": 1}
    assert seen.by("model", "call_duration_seconds_count") == {"small-1": 1, "never-priced": 1}
    first_token = seen.by("le", "time_to_first_token_seconds_bucket")
    assert (first_token["0.05"], first_token["+Inf"]) == (0, 1)
    assert seen.total("overhead_seconds_count") == 5


async def test_governance(site):
    site.policy("acme", allow={"models": ["fast"]}, budget={"month": 500}, limits={"requests_per_minute": 2})
    site.policy("globex", allow={"models": []}, mode="observe")
    await site.start()
    await site.chat("Write to kim@example.com")
    await site.chat(key="globex-key")
    replies = [await site.chat(body={"model": "big"}), await site.chat(key="stolen")]
    replies += [await site.chat() for _ in range(5)]
    assert [each.status for each in replies] == [403, 401, *[429] * 5]
    await site.gateway.redactor.flush()

    seen = await scrape(site)
    assert seen.by("status", "refusals_total") == {"401": 1, "403": 1, "429": 5}
    assert seen.by("action", "denials_total", rule="allow.models") == {"denied": 1, "would_deny": 1}
    assert seen.by("type", "pii_hits_total", tenant="acme") == {"EMAIL": 1}
    assert seen.by("tenant", "budget_usd", period="month") == {"acme": 500}


async def test_runs_steps_decisions_and_approvals(site, upstream):
    site.configure(graphs={"support": SUPPORT})
    await site.start()
    upstream.script(Say(tools=[("refunds", {"task": "Refund it"})]))
    run = (await site.request("POST", "/v1/runs", {"graph": "support", "input": "Refund"})).json
    assert (await scrape(site)).by("tenant", "approvals_waiting") == {"acme": 1, "globex": 0}

    upstream.script(json_reply({}, 500))
    path = f"/v1/runs/{run['id']}/approvals/{run['approvals'][0]['id']}"
    assert (await site.request("POST", path, {"approve": True}, key="acme-ops")).json["status"] == "done"
    upstream.answer = lambda got: (
        Say(tools=[("shipping", {"task": "Go"})]) if "shipping" in got.raw.decode() else Say("Gone.")
    )
    await site.request("POST", "/v1/runs", {"graph": "support", "input": "Loop"})

    seen = await scrape(site)
    assert seen.total("approvals_waiting") == 0
    assert seen.by("verdict", "approvals_total") == {"approved": 1}
    assert seen.by("reason", "runs_total", graph="support") == {"": 1, "hop_limit": 1}
    assert seen.by("status", "steps_total", node="refunds") == {"waiting": 1, "failed": 1}
    assert seen.by("choice", "routing_decisions_total", decided_by="model") == {"refunds": 1, "shipping": 25}
    assert seen.total("step_duration_seconds_count", node="shipping") == 25
    assert seen.total("run_hops_sum") == 26


async def test_a_broken_policy_edit_shows_until_it_is_mended(site):
    await site.start()

    async def failing():
        return {chore for chore, value in (await scrape(site)).by("chore", "chore_failing").items() if value}

    async def mended():
        return not await failing()

    (site.folder / "policies" / "acme.yaml").write_text("tenant: [")
    assert await eventually(failing) == {"policies"}
    site.policy("acme")
    await eventually(mended)


async def test_recorder_lag_and_shed_captures(site, monkeypatch):
    monkeypatch.setattr("sluiceway.redaction.masker.Masker.for_storage", None)
    monkeypatch.setattr("sluiceway.gateway.app.jobs.LOAD_SECONDS", 3600)
    await site.start()
    await site.chat()
    await site.gateway.redactor.flush()
    seen = await scrape(site)
    assert seen.by("tenant", "captures_shed_total") == {"acme": 1}
    assert seen.total("recorder_backlog_records") >= 1
    assert seen.total("recorder_lag_seconds") > 0
    await site.gateway.store.warehouse.load()
    assert (await scrape(site)).total("recorder_lag_seconds") == 0


async def test_a_scrape_is_served_while_the_database_is_away(site, monkeypatch):
    await site.start()
    await site.chat()

    async def away(work):
        raise StoreUnavailable("away")

    with monkeypatch.context() as patch:
        patch.setattr(site.gateway.store.db, "scan", away)
        seen = await scrape(site)
    assert (seen.total("chore_failing", chore="metrics"), seen.total("calls_total")) == (1, 1)
    assert (await scrape(site)).total("cost_usd_total") == CALL


async def test_replicas_count_each_call_once_between_them(
    database_url, site, upstream, tmp_path, monkeypatch
):
    monkeypatch.setenv("SLUICEWAY_SECRET", "a secret that both replicas share, long enough")
    monkeypatch.setattr("sluiceway.metering.telemetry.ledger_tail.PAGE_ROWS", 3)
    other = Site(tmp_path / "other", upstream)
    try:
        for each in (site, other):
            each.configure(**{"database": database_url} if database_url else {"data": str(site.data)})
            await each.start()
        await asyncio.gather(*(each.chat() for each in (site, other) for _ in range(20)))
        await asyncio.gather(*map(scrape, (site, other, site, other)))
        costs = [(await scrape(each)).total("cost_usd_total") for each in (site, other)]
        assert sum(costs) == pytest.approx(40 * CALL)
    finally:
        await other.close()


async def test_costs_are_counted_in_the_background_where_nobody_scrapes(site, monkeypatch):
    monkeypatch.setattr("sluiceway.gateway.app.telemetry.UNSCRAPED_SECONDS", 0.02)
    await site.start()
    await site.chat()
    await eventually(lambda: site.gateway.telemetry.metrics.cost.series)
    assert (await scrape(site)).total("cost_usd_total") == CALL


async def test_a_large_scrape_gives_way_to_other_work(site):
    await site.start()
    for number in range(5000):
        site.gateway.telemetry.metrics.cost.add((f"tenant{number}", "", "", ""), 1)
    pieces = [piece async for piece in site.gateway.telemetry.scrape()]
    assert max(piece.count(b"\n") for piece in pieces) < 250
    assert Samples(b"".join(pieces).decode()).total("cost_usd_total") == 5000


async def test_the_forecast_follows_each_tenants_own_month(site, monkeypatch):
    site.policy("acme", billing={"timezone": "Asia/Shanghai"})
    await site.start()
    moment = datetime(2027, 3, 31, 22, tzinfo=UTC)  # six in the morning of April 1 in Shanghai

    async def spent(periods):
        return dict.fromkeys(periods, 10)

    monkeypatch.setattr("sluiceway.gateway.app.telemetry.now", lambda: moment)
    monkeypatch.setattr(site.gateway.ledger, "spent", spent)
    expected = {"acme": 10 * 720 / 6, "globex": 10 * 744 / 742}
    assert (await scrape(site)).by("tenant", "month_forecast_usd") == pytest.approx(expected)
