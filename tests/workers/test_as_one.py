"""What one process keeps in its memory, and several workers have to agree on."""

import asyncio
import contextlib
import json

import psutil
import pytest
from mcp import types

from sluiceway.gateway.sso.failures import MOST_FAILURES
from sluiceway.metering.shared_limits import TRUSTED_SECONDS
from sluiceway.store.broadcasts import PAUSE_SECONDS
from tests.support.a2a_agents import Town, task_of
from tests.support.admin import admin, new_key, sign_up
from tests.support.collector import Collector
from tests.support.mcp_servers import COMMAND, connect
from tests.support.prometheus import scrape
from tests.support.replicas import GRAPHS, Model, begin, furnish
from tests.support.site import EVERYTHING, HELLO, Site, eventually, is_running
from tests.support.upstream import Say, Upstream, json_reply

QUIET = {"capture": "none"}


async def statuses(site, count, **options):
    return [(await site.chat(**options)).status for _ in range(count)]


async def test_limits_budgets_sign_ins_and_the_admin_api(either_site):
    site = either_site
    site.policy("acme", pii=QUIET, limits={"requests_per_minute": 7})
    site.policy("globex", pii=QUIET, limits={"tokens_per_minute": 300})
    site.policy("tight", pii=QUIET, budget={"month": 0.0015})
    site.policy("busy", pii=QUIET, limits={"new_users_per_minute": 1, "state_requests_per_minute": 1})
    await site.spawn()

    assert [(await site.chat(key="busy-key", user=name)).status for name in "abc"] == [200, 429, 429]
    puts = await asyncio.gather(*(site.request("PUT", "/v1/state/a/b", 1, key="busy-key") for _ in range(4)))
    assert sorted(each.status for each in puts) == [200, 429, 429, 429]

    burst = await asyncio.gather(*(site.chat() for _ in range(20)))
    assert sorted(each.status for each in burst) == [200] * 7 + [429] * 13

    def tokens_are_counted():  # which happens just after a reply has ended
        [(counts,)] = site.rows("SELECT counts FROM traffic WHERE tenant = 'globex'")
        return b",360]" in counts

    assert await statuses(site, 3, key="globex-key") == [200] * 3  # 120 tokens each
    await eventually(tokens_are_counted)
    assert await statuses(site, 2, key="globex-key") == [429] * 2
    burst = await asyncio.gather(*(site.chat(key="tight-key", body={"max_tokens": 50}) for _ in range(20)))
    assert 5 <= sum(each.status == 200 for each in burst) <= 10  # $0.00014 each

    link = f"{site.url}/console/login?token=guess"
    guesses = await asyncio.gather(*(site.http.get(link, allow_redirects=False) for _ in range(30)))
    assert sum(each.status != 429 for each in guesses) == MOST_FAILURES
    for each in guesses:
        each.close()

    await sign_up(site, "initech", pii=QUIET)
    key = await new_key(site, "initech", name="second")
    assert await statuses(site, 2, key=key) == [200] * 2
    assert (await admin(site, "DELETE", "/tenants/initech/keys/second")).status < 300
    assert await statuses(site, 2, key=key) == [401] * 2


async def test_every_scrape_has_the_totals_and_each_span_is_exported_once(site):
    site.policy("acme", pii={"upstream": "mask"})
    async with Collector() as collector:
        await site.spawn(OTEL_EXPORTER_OTLP_ENDPOINT=collector.url)
        for number in range(5):
            await site.chat(f"Write to ann{number}@example.com")
        assert await statuses(site, 2, key="unknown") == [401] * 2

        async def totals():
            found = await scrape(site)
            names = "calls_total", "call_duration_seconds_count", "refusals_total", "pii_hits_total"
            return [*map(found.total, names), round(found.total("cost_usd_total") / 0.00014)]

        assert [await totals() for _ in range(3)] == [[5, 5, 2, 5, 5]] * 3
        await site.stop()
        assert len(collector.spans) == len({each.id for each in collector.spans}) == 5


async def test_no_counter_falls_when_another_worker_than_the_first_dies(site):
    await site.spawn()
    await statuses(site, 4)
    assert (await scrape(site)).total("calls_total") == 4
    site.serving_processes()[1].kill()
    await eventually(lambda: "replaced" in site.log_path.read_text())
    assert (await scrape(site)).total("calls_total") == 4


def balance(site, weights):
    at = {name: {"base_url": f"{site.upstream.origin}/{name}/v1", "api_key": name} for name in weights}
    site.configure(upstreams=at, models={"fast": {"upstream": weights, "price": {"input": 1, "output": 2}}})


def visited(upstream):
    return [each.path.split("/")[1] for each in upstream.requests]


def broadcasts(site):
    return site.rows("SELECT count(*) FROM broadcasts")[0][0]


async def test_a_conversation_stays_at_the_upstream_that_it_moved_to(site, upstream):
    balance(site, {"east": 1, "west": 1})
    await site.spawn()
    upstream.script(json_reply({}, 500))
    history = list(HELLO)
    for turn in range(8):
        sent = broadcasts(site)
        await site.chat(body={"messages": history})
        history += [{"role": "assistant", "content": "Hello."}, {"role": "user", "content": f"And {turn}?"}]
        await eventually(lambda sent=sent: broadcasts(site) > sent)
        await asyncio.sleep(2 * PAUSE_SECONDS)
    failed, *served = visited(upstream)
    assert served == [{"east": "west", "west": "east"}[failed]] * 8


async def test_an_upstream_cools_down_for_all_workers(site, upstream):
    balance(site, {"east": 1, "west": 0})
    await site.spawn()
    upstream.script(json_reply({}, 429, **{"retry-after": "60"}))
    for number in range(4):
        await site.chat(f"Question {number}")
    assert visited(upstream) == ["east", *["west"] * 4]
    assert (await scrape(site)).by("upstream", "upstream_healthy") == {"east": 0, "west": 1}


@pytest.mark.parametrize("database_url", ["postgres"], indirect=True)
async def test_a_replica_hears_of_a_cooldown_even_if_it_starts_later(either_site, upstream, tmp_path):
    balance(either_site, {"east": 1, "west": 0})
    early, late = Site(tmp_path / "early", upstream), Site(tmp_path / "late", upstream)
    early.config_path = late.config_path = either_site.config_path

    async def knows(replica):
        return (await scrape(replica)).by("upstream", "upstream_healthy").get("east") == 0

    async with contextlib.AsyncExitStack() as stack:
        for each in (early, late):
            stack.push_async_callback(each.close)
        await either_site.start()
        await early.start()
        upstream.script(json_reply({}, 429, **{"retry-after": "60"}))
        await either_site.chat()
        await eventually(lambda: knows(early))
        await late.start()
        for each in (early, late):
            await each.chat("Another question")
    assert visited(upstream) == ["east", "west", "west", "west"]


async def test_a_placeholder_split_between_push_notifications_is_restored(site, upstream):
    upstream.answer = lambda _: json_reply({})
    hook = f"{upstream.origin}/hooks/1"
    site.policy("acme", allow=EVERYTHING | {"webhooks": [hook]}, pii={"upstream": "reversible"})
    async with contextlib.AsyncExitStack() as stack:
        town = Town(site, stack)
        agent = await town.agent("help")
        await site.spawn()
        push = {"configuration": {"task_push_notification_config": {"url": hook}}}
        task = task_of(await town.send("help", "Write to ann@example.com today", params=push))
        await eventually(lambda: upstream.requests and "statusUpdate" in upstream.requests[-1].body)
        upstream.requests.clear()
        turn = agent.turns[0]
        path = turn.context.configuration.task_push_notification_config.url.removeprefix(site.url)
        assert "ann@" not in turn.text
        for at in range(0, len(turn.text), 7):
            artifact = {"artifactId": "a", "parts": [{"text": turn.text[at : at + 7]}]}
            update = {"taskId": task["id"], "artifact": artifact, "append": at > 0}
            assert (await site.request("POST", path, {"artifactUpdate": update}, key=None)).status == 200
        for _ in range(2):
            assert (await site.request("POST", path, {"anything": 1}, key=None)).status == 400
    parts = [each.body["artifactUpdate"]["artifact"]["parts"][0]["text"] for each in upstream.requests]
    assert "".join(parts) == "Write to ann@example.com today"


@pytest.mark.parametrize("mode", ["legacy", pytest.param("auto", marks=pytest.mark.slow)])
async def test_a_stdio_server_is_one_process_for_all_workers(site, mode):
    site.policy("acme", pii=QUIET, allow=EVERYTHING | {"mcp": ["*"]})
    site.configure(mcp={"crm": {"command": COMMAND}})
    await site.spawn()
    async with connect(site, headers={"connection": "close"}, mode=mode) as client:
        progress = []

        async def note(done, *_):
            progress.append(done)

        for invoice in (1, 2):
            await client.call_tool("refund", {"invoice": invoice})
        for _ in range(2):
            await client.call_tool("count", {"to": 2}, progress_callback=note)
        seen = [json.loads((await client.call_tool("status")).content[0].text) for _ in range(2)]
    assert seen[0] == seen[1] and seen[0]["seen"] == [["refund", 1], ["refund", 2]]
    assert progress == [1, 2, 1, 2]


@pytest.mark.slow
@pytest.mark.parametrize("skipped_turns", [0, 1])  # so that the call comes through each worker
async def test_a_worker_that_drains_finishes_a_call_to_its_stdio_server(site, skipped_turns):
    site.policy("acme", pii=QUIET, allow=EVERYTHING | {"mcp": ["*"]})
    site.configure(mcp={"crm": {"command": COMMAND}})
    await site.spawn()

    async def answer_late(*_):
        home.terminate()
        await asyncio.sleep(1)
        return types.ElicitResult(action="accept", content={"reason": "moving"})

    options = {"headers": {"connection": "close"}, "mode": "legacy", "elicitation_callback": answer_late}
    async with connect(site, **options) as client:
        home = psutil.Process(json.loads((await client.call_tool("status")).content[0].text)["pid"]).parent()
        for _ in range(skipped_turns):
            await site.readiness()
        assert (await client.call_tool("close_account")).content[0].text == "Closed: moving"
        await eventually(lambda: not is_running(home), seconds=15)  # the client's GET stream is no work


@pytest.mark.parametrize("stream", [False, True])
async def test_a_call_stops_counting_before_its_caller_has_the_whole_reply(site, stream):
    site.policy("acme", pii=QUIET, limits={"concurrency": 1})
    await site.spawn()
    url, body = f"{site.url}/v1/chat/completions", {"model": "fast", "messages": HELLO, "stream": stream}
    for _ in range(60):
        async with site.http.post(url, json=body, headers=site.headers()) as reply:
            assert reply.status == 200
            await (reply.content.readuntil(b"[DONE]") if stream else reply.read())
            [(counts,)] = site.rows("SELECT counts FROM traffic")
            assert json.loads(counts)[1] == {}


async def test_a_held_call_goes_on_when_another_worker_takes_the_approval(site, upstream):
    site.policy("acme", pii=QUIET, tools={"refund": {"approval": True}}, approval_wait=60)
    await site.spawn()
    upstream.script(Say(tools=[("refund", {"invoice": 7})]))
    waiting = asyncio.create_task(site.chat())
    [(approval,)] = await eventually(lambda: site.rows("SELECT id FROM held_calls"))
    await site.request("POST", f"/v1/approvals/{approval}", {"approve": True}, key="acme-ops")
    assert (await waiting).json["choices"][0]["message"]["tool_calls"][0]["function"]["name"] == "refund"


async def test_an_edited_policy_holds_on_every_worker_and_its_alert_is_sent_once(site):
    async with Upstream() as hook:
        hook.answer = json_reply({})
        await site.spawn()
        site.policy("new", pii=QUIET, budget={"month": 1, "alert": {"at": [0.0002], "webhook": hook.url}})

        async def is_known_to_both():
            return [(await site.request("GET", "/v1/models", key="new-key")).status for _ in "ab"] == [
                200
            ] * 2

        await eventually(is_known_to_both)
        await asyncio.gather(*(site.chat(key="new-key", body={"max_tokens": 50}) for _ in range(6)))
        await eventually(lambda: site.rows("SELECT 1 FROM alerts WHERE due_at IS NULL"))
        await site.stop()
    assert len(hook.requests) == 1
    changes = (
        "SELECT count(*) FROM records WHERE tenant = 'new' AND CAST(body AS TEXT) LIKE '%policy_changed%'"
    )
    assert site.rows(changes) == [(1,)]


async def test_each_worker_stops_a_cancelled_run_and_starts_none_past_the_rate_limit(site, upstream):
    Model(upstream).hold("r1 one")
    furnish(site).configure(graphs=GRAPHS)
    site.policy("acme", pii=QUIET, limits={"requests_per_minute": 1})
    await site.spawn()
    running = begin(site, "steps", "r1")
    await eventually(lambda: upstream.open_requests)

    await site.request("POST", "/v1/runs/r1/cancel")
    await eventually(lambda: not upstream.open_requests)
    assert (await running).json["status"] == "cancelled"

    assert [(await begin(site, "steps", name)).status for name in ("r2", "r3")] == [429] * 2
    await asyncio.sleep(TRUSTED_SECONDS)
    assert await statuses(site, 2, body={"model": "graph/steps"}) == [429] * 2
    assert site.rows("SELECT count(*) FROM graph_runs") == [(1,)]
