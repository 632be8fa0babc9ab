"""What is marked as waste, at what price, and who sees it."""

import asyncio
import re
from datetime import timedelta
from decimal import Decimal

import pytest
from playwright.async_api import expect

from sluiceway.store.records.base import now
from tests.support import frameworks
from tests.support.browser import follow
from tests.support.mcp_servers import connect, crm, over_http
from tests.support.site import ADMIN_TOKEN, EVERYTHING, eventually
from tests.support.talk import Talk, tool
from tests.support.upstream import Raw, Say, chunk, json_reply
from tests.support.wasting import CACHING, CALL, conversation, tool_loop

SKIP = "UPDATE records SET seq = ? WHERE seq = (SELECT max(seq) FROM records)"
STUCK = [("search", {"q": "订单"}, "Nothing found.")] * 5
POLL, DONE = [("job", {"id": 1}, "queued")] * 5, ("job", {"id": 1}, "done")
TEAM = """
from sluiceway import Agent, Supervisor

team = Supervisor("fast", {name: Agent("caching", name, hand_back=True) for name in ("billing", "shipping")})
"""


@pytest.fixture(autouse=True)
def models(site):
    (site.folder / "wasting_team.py").write_text(TEAM)
    site.configure(models={"caching": CACHING}, graphs={"team": {"python": "wasting_team:team"}})


async def wasted(site):
    """The marked calls and their dollars, by agent and kind."""
    too_dear = """FROM (SELECT call_id, sum(cost_usd) AS usd, sum(charge) AS paid FROM waste GROUP BY 1)
        JOIN calls USING (call_id) WHERE usd > cost_usd OR paid > charge OR usd < 0"""
    assert await site.sql(too_dear) == []
    rows = await site.sql(
        "SELECT agent, kind, count(*) AS calls, sum(cost_usd) AS usd FROM waste GROUP BY ALL"
    )
    return {(row["agent"], row["kind"]): (row["calls"], row["usd"]) for row in rows}


async def test_a_loop_is_marked_from_its_third_round_and_progress_never(site):
    await site.start()
    test, look = ("test", {}, "1 failed"), ("status", {}, "dirty")
    loops = {
        "stuck": STUCK,
        "ping-pong": [test, look] * 4,
        "polls": [*POLL, *[("job", {"id": 1}, "running")] * 5, DONE],
        "sleeps": [*[POLL[0], ("sleep", {}, "ok")] * 5, DONE],
        "polls, then sticks": [*POLL, DONE, *STUCK],
        "tries another way": [*STUCK, ("search", {"q": "order"}, "Found.")],
        "attaches": [("attach", {"file": name}, "true") for name in "abcde"],
        "edits": [step for n in range(4) for step in (("edit", {"n": n}, "ok"), test, look)],
    }
    for name, steps in loops.items():
        await tool_loop(site, steps, agent=name, run=name)
    await tool_loop(site, STUCK, "An app that sends no tags.")
    for item in "abc":
        await tool_loop(site, [look, test], f"Check {item}.", agent="each", run="each")
    assert await wasted(site) == {
        ("stuck", "loop"): (2, 2 * CALL),
        ("ping-pong", "loop"): (3, 3 * CALL),
        ("polls, then sticks", "loop"): (2, 2 * CALL),
        ("tries another way", "loop"): (2, 2 * CALL),
        (None, "loop"): (2, 2 * CALL),
    }


async def test_a_request_that_was_answered_is_a_repeat_only_in_its_run_or_for_its_user(site, upstream):
    await site.start()
    for _ in range(3):
        await site.chat(agent="twice", run="one")
        await site.chat(agent="other tenant", key="globex-key", run=f"one{_}")
        await site.chat(agent="strangers")
        await site.chat(agent="users", user=f"user {_}")
        await site.chat(agent="impatient", user="王芳")
        await site.chat(agent="seeds", run="seeds", body={"seed": _})

    async def together(received):
        await eventually(lambda: len(upstream.requests) == 21)
        return Say("Yes.")

    upstream.answer = together
    await asyncio.gather(*(site.chat(agent="votes", run="votes") for _ in range(3)))
    assert await wasted(site) == {("twice", "repeat"): (2, 2 * CALL), ("impatient", "repeat"): (2, 2 * CALL)}


async def test_a_failed_attempt_is_a_retry_once_its_request_is_sent_again(site, upstream):
    site.config["upstreams"]["main"]["retries"] = 1
    site.configure()
    await site.start()
    upstream.script(json_reply({"error": {"message": "Busy"}}, 429, **{"retry-after": "0"}))
    await site.chat("A", agent="gateway")
    for name in "client", "gave up":
        upstream.script(Raw([chunk({"content": "Half an ans"})], cut=True))
        await site.chat(name, agent=name, body={"stream": True})
    await site.chat("client", agent="client", body={"stream": True})
    [broken] = await site.sql("SELECT cost_usd FROM calls WHERE agent = 'client' AND status >= 400")
    assert broken["cost_usd"] > 0
    assert await wasted(site) == {("gateway", "retry"): (1, 0), ("client", "retry"): (1, broken["cost_usd"])}


async def test_a_lost_cache_hit_costs_what_the_hit_would_have_saved(site):
    await site.start()
    usages = {
        "rewrites": [(2000, 0, 2000), (3000, 0, 3000)],
        "evicted": [(2000, 0, 0), (3000, 2000, 0), (4000, 0, 0)],
        "hits": [(2000, 0, 2000), (3000, 2000, 1000), (4000, 2944, 1056)],
        "no cache": [(2000, 0, 0), (3000, 0, 0), (4000, 0, 0)],
        "compacts": [(9000, 0, 9000), (2000, 0, 2000)],
    }
    for name, each in usages.items():
        await conversation(site, each, agent=name)
    await conversation(site, [(20_000, 0, 0)] * 2, "Another conversation.", agent="hits")
    assert await wasted(site) == {
        ("rewrites", "cache_miss"): (1, 2000 * Decimal("1.15e-6")),
        ("evicted", "cache_miss"): (1, 2000 * Decimal("0.9e-6")),
    }


async def test_a_member_that_hands_back_is_marked_once_and_one_that_reports_is_not(site, upstream):
    await site.start()
    ask, give_up = Say(tools=[("billing", {"task": "Where?"})]), Say(tools=[("hand_back", {"reason": "No."})])
    upstream.script(ask, give_up, ask, give_up, Say(tools=[("shipping", {"task": "Where?"})]))
    run = await site.request("POST", "/v1/runs", {"graph": "team", "input": "Where is it?"})
    assert run.json["route"] == ["billing", "billing", "shipping"]
    assert await wasted(site) == {("billing", "hand_back"): (1, CALL), ("billing", "repeat"): (1, CALL)}


async def test_a_hand_back_takes_only_what_a_lost_cache_hit_left(site, upstream):
    await site.start()
    upstream.script(
        Say(tools=[("billing", {"task": "Where?"})]),
        Say(tools=[("look", {})], tokens=(2000, 0), cache=(2000, 0)),
        Say(tools=[("hand_back", {"reason": "No."})], tokens=(3000, 0)),
    )
    await site.request("POST", "/v1/runs", {"graph": "team", "input": "Where is it?"})
    assert await wasted(site) == {
        ("billing", "cache_miss"): (1, Decimal("0.0018")),
        ("billing", "hand_back"): (2, Decimal("0.0032") - Decimal("0.0018")),
    }


async def test_streams_that_continue_a_stored_response_with_masked_text(site, upstream):
    site.policy("acme", pii={"upstream": "reversible"})
    await site.start()
    client, tools = site.openai(), [{"type": "function", "name": "dial", "parameters": {"type": "object"}}]
    for name, numbers in ("stuck", [0] * 5), ("goes on", range(5)):
        asked = {"input": f"Call 13812345678, {name}."}
        for number in numbers:
            upstream.script(Say(tools=[("dial", {"line": number})]))
            events = await client.responses.create(model="fast", tools=tools, stream=True, user=name, **asked)
            reply = [each async for each in events][-1].response
            result = {"type": "function_call_output", "call_id": reply.output[-1].call_id, "output": "Busy."}
            asked = {"input": [result], "previous_response_id": reply.id}
    assert await wasted(site) == {(None, "loop"): (2, 2 * CALL)}


async def test_hand_backs_of_an_unchanged_app(site, upstream):
    await site.start()
    front = frameworks.agents_app(site.openai())
    for member in front.handoffs:
        member.handoffs = [front]

    def to(name, words=""):
        return Say(words, tools=[(f"transfer_to_{name}", {})])

    upstream.script(to("shipping"), to("front", "It is on its way."), to("billing"), Say("Paid."))
    await frameworks.run_agents(front, "Where is it, and is it paid?")
    upstream.script(to("billing"), to("front"), to("shipping"), Say("On its way."))
    await frameworks.run_agents(front, "Where is it?")
    assert await wasted(site) == {("billing", "hand_back"): (1, CALL)}


@pytest.mark.filterwarnings("ignore:create_react_agent")
async def test_a_langgraph_supervisor_that_hears_back_wastes_nothing(site, upstream):
    await site.start()
    upstream.answer = frameworks.scripted_model()
    graph = frameworks.supervisor_app(frameworks.chat_model(site)).compile()
    await frameworks.run_graph(graph, "shipping,billing")
    assert len(await site.calls()) == 6 and await wasted(site) == {}


async def test_tools_over_mcp(site):
    async with over_http(crm()) as url:
        site.configure(mcp={"crm": {"url": url}})
        site.policy("acme", allow=EVERYTHING | {"mcp": ["crm"]}, tools={"find_invoice": {"price": 0.01}})
        await site.start()
        uses = {
            "pays twice": [("find_invoice", {"customer": name}) for name in "aba"],
            "stuck": [("refund", {"invoice": -1})] * 4,
            "polls": [each for n in range(4) for each in (("refund", {"invoice": n}), ("status", {}))],
        }
        for name, calls in uses.items():
            async with connect(site, tags={"agent": name, "run": name}) as client:
                await client.list_tools()
                for call in calls:
                    await client.call_tool(*call)
    assert await wasted(site) == {("pays twice", "repeat"): (1, Decimal("0.01")), ("stuck", "loop"): (2, 0)}


async def test_a_paid_tool_that_is_polled_over_mcp_wastes_nothing(site):
    server, states = crm(), ["queued"] * 4 + ["done"]
    server.tool(name="job")(lambda: states.pop(0))
    async with over_http(server) as url:
        site.configure(mcp={"crm": {"url": url}})
        site.policy("acme", allow=EVERYTHING | {"mcp": ["crm"]}, tools={"job": {"price": 0.01}})
        await site.start()
        async with connect(site, tags={"run": "polls"}) as client:
            for _ in range(4):
                await client.call_tool("job")
            assert {kind for _, kind in await wasted(site)} == {"repeat", "loop"}
            await client.call_tool("job")
    assert await wasted(site) == {}


@pytest.fixture
def counted(site):
    async def counted():
        await site.sql("SELECT 1")
        await site.request("GET", "/metrics", key=ADMIN_TOKEN)
        await site.gateway.telemetry._waste.close()  # on busy cores, a scrape may not have waited
        text = (await site.request("GET", "/metrics", key=ADMIN_TOKEN)).raw.decode()
        return {labels: Decimal(usd) for labels, usd in re.findall(r"waste_usd_total\{(.*)\} (\S+)", text)}

    return counted


@pytest.mark.parametrize("then", ["its answer changes", "an hour passes", "many records follow"])
async def test_rounds_that_have_not_ended_are_shown_at_once_and_counted_when_final(
    site, counted, clock, then
):
    await site.start()
    talk = Talk(site, "Wait for it.", tools=[tool("job")])
    for _ in range(5):
        await talk.ask(("job", {}), result="queued")
    assert (await wasted(site), await counted()) == ({(None, "loop"): (2, 2 * CALL)}, {})
    if then == "an hour passes":
        clock(f"{now() + timedelta(minutes=71):%Y-%m-%d %H:%M}")
        await site.chat()
    elif then == "many records follow":
        await site.chat()
        await site.gateway.redactor.flush()
        await site.gateway.store.db.write(lambda tx: tx.run(SKIP, 40_000))
    talk.messages[-1]["content"] = "done"
    await talk.ask()

    is_poll = then == "its answer changes"
    assert await wasted(site) == ({} if is_poll else {(None, "loop"): (2, 2 * CALL)})
    assert await counted() == await counted() == ({} if is_poll else {'kind="loop",tenant="acme"': 2 * CALL})


async def test_an_agent_that_is_still_stuck_is_counted_from_its_20th_repeat(site, counted):
    await site.start()
    talk = Talk(site, "Wait for it.", tools=[tool("job")])
    for _ in range(21):
        await talk.ask(("job", {}), result="queued")
    assert await counted() == {}

    await talk.ask(("job", {}), result="done")
    assert await counted() == {'kind="loop",tenant="acme"': 19 * CALL}

    await talk.ask()
    assert await wasted(site) == {(None, "loop"): (19, 19 * CALL)}
    assert await counted() == {'kind="loop",tenant="acme"': 19 * CALL}


async def test_prometheus_counts_each_dollar_once_through_a_restart(site, counted):
    await site.start()
    await tool_loop(site, STUCK, run="a")
    assert await counted() == await counted() == {'kind="loop",tenant="acme"': 2 * CALL}
    await site.chat(key="globex-key", run="b")
    await counted()
    await site.chat(key="globex-key", run="b")
    await site.stop()
    await site.start()
    assert await counted() == {'kind="repeat",tenant="globex"': CALL}


async def test_marks_are_the_same_once_their_part_is_summarised(site):
    await site.start()
    await tool_loop(site, STUCK, agent="stuck", run="a")
    await site.gateway.redactor.flush()
    for seq in 2**18 - 99, 2**18:  # to near the end of the first part, and then past it
        await site.gateway.store.db.write(lambda tx: tx.run(SKIP, seq))  # noqa: B023
        await site.chat(agent="twice", run="b")
        await site.gateway.redactor.flush()
    assert await wasted(site) == {("stuck", "loop"): (2, 2 * CALL), ("twice", "repeat"): (1, CALL)}
    assert await site.sql("SELECT kind FROM waste_marks") == [{"kind": "loop"}] * 2


@pytest.mark.parametrize("kind", ["retry", "hand_back", "loop"])
async def test_waste_that_only_the_next_part_shows_is_marked_once(site, upstream, kind):
    await site.start()
    if kind == "retry":
        upstream.script(Raw([chunk({"content": "Half an ans"})], cut=True))
        for _ in range(2):
            await site.chat(body={"stream": True})
    elif kind == "loop":
        await tool_loop(site, STUCK[:4])
    else:
        upstream.script(
            Say(tools=[("billing", {"task": "?"})]), Say(tools=[("hand_back", {"reason": "No."})])
        )
        await site.request("POST", "/v1/runs", {"graph": "team", "input": "Where is it?"})
    [mark] = await site.sql("SELECT seq, kind, cost_usd FROM waste_marks_of(0, 999)")

    def parts(end):
        return f"(FROM waste_marks_of(0, {end}) UNION ALL FROM waste_marks_of({end}, 999))"

    for end in mark["seq"], mark["seq"] + 1:
        assert await site.sql(f"SELECT seq, kind, cost_usd FROM {parts(end)}") == [mark | {"kind": kind}]


async def test_the_page_ranks_waste_and_shows_a_billed_tenant_only_its_own_charges(desk):
    desk.console_policy("acme", billing={"currency": "CNY", "rate": 7, "markup": 0.5})
    await eventually(lambda: desk.gateway.authority.policy("acme").billing)
    await tool_loop(desk, STUCK, agent="<b>查询", run="worst")
    for tenant in "acme", "globex":
        for _ in range(2):
            await desk.chat(key=f"{tenant}-key", run=f"{tenant}-twice")

    everyone = await desk.admin.get("/console/waste")
    assert re.search(r"acme .* \$0\.00042 globex 50\.0% \$0\.00014", everyone.text)
    assert everyone.links("/console/run?")[0] == "/console/run?tenant=acme&id=worst#waste"
    repeats = await desk.admin.get("/console/waste?tenant=acme&kind=repeat")
    assert repeats.links("/console/run?") == ["/console/run?tenant=acme&id=acme-twice#waste"]
    assert (await desk.admin.get("/console/waste?kind=nope")).status == 400

    acme, globex = await desk.signed_in("acme-viewer"), await desk.signed_in("globex-viewer")
    own = await acme.get("/console/waste")
    assert "Wasted 0.00441 CNY" in own.text and "<b>查询" in own.text
    assert "$" not in own.text and "globex" not in own.text
    other = await globex.get("/console/waste")
    assert "globex-twice" in other.text and not re.search("acme|worst|查询", other.text)
    assert (await globex.get("/console/waste?tenant=acme")).status == 404
    run = await acme.get("/console/run?id=worst")
    assert "2 calls 0.00294 CNY" in run.text and "$" not in run.text


@pytest.mark.slow
async def test_a_browser_goes_from_the_ranking_to_the_calls_at_fault(desk, browse):
    await tool_loop(desk, STUCK, agent="订单助手", run="stuck")
    page = await browse(credential="acme-viewer")
    for name in "Waste", "订单助手", re.compile("stuck$"):
        await follow(page, name)
    await expect(page.locator("#waste")).to_contain_text("Loop")
    await expect(page.locator(".waterfall").get_by_text("Loop", exact=True)).to_have_count(2)
    other = await browse("/console/waste", credential="globex-viewer")
    await expect(other.get_by_text("No waste in this period")).to_be_visible()
