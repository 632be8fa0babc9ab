"""Graphs and apps as they are drawn, and the figures on their edges."""

import asyncio
import itertools
import random
import re
from decimal import Decimal
from functools import partial

import pytest
from playwright.async_api import expect

from sluiceway.gateway.admin.console.layers import Link, as_list, lay_out
from tests.support import frameworks
from tests.support.browser import follow
from tests.support.site import ADMIN_TOKEN, eventually
from tests.support.upstream import Say, json_reply

SHAPES = """
import operator
from typing import Annotated

from sluiceway import END, Agent, Context, Graph, Member, Router, State, Supervisor, Text
from sluiceway import branch, fan_out, flow, node, parallel


@node(writes="output")
async def 起草(input: str, output: str, context: Context) -> str:
    await context.chat("fast", input + output)
    return output + "x"


def 审核(input: str):
    if input == "boom":
        raise ValueError


def is_enough(input: str, output: str) -> bool:
    return len(output) >= len(input)


def apologise(): ...
def left(): ...
def right(): ...


class Draft(Text):
    output: str = ""


review = Graph(
    Draft,
    flow(
        {
            起草: 审核,
            审核: branch(is_enough, {True: END, False: 起草}, on_error={ValueError: apologise}),
            apologise: END,
        },
        limits={起草: 5},
    ),
)
fork = Graph(Draft, 起草, parallel(left, right))
teams = Supervisor("fast", {team: Supervisor("fast", {"clerk": Agent("fast")}) for team in ("east", "west")})


class Batch(State):
    input: list[str]
    item: str = ""
    drafted: Annotated[str, operator.add] = ""


each = node(review, name="review", reads="item", writes="drafted")
mapped = Graph(Batch, fan_out(each, over="input", item="item"))
member = Graph(Draft, node(lambda: "Done.", name="left", writes="output"))
named = Supervisor("fast", {"left": member}, name="intent")
direct = Supervisor("fast", {"shipping": Member(Agent("fast"), final=True), "refunds": Agent("fast")})
routed = Graph(Draft, Router({"right": right, "agent": Agent("fast")}, rule=lambda input: input), left)
"""


@pytest.fixture(autouse=True)
def shapes(site):
    (site.folder / "drawn_shapes.py").write_text(SHAPES)
    names = "review", "fork", "teams", "named", "routed", "mapped", "direct"
    site.configure(graphs={name: {"python": f"drawn_shapes:{name}"} for name in names})


def taken(page):
    """The tooltip of each edge that is drawn as taken, by its ends."""
    first = page.html.partition('class="diagram')[2].partition("</svg>")[0]
    titles = re.findall(r'<path class="edge taken[^>]*><title>(.*?)</title>', first, re.DOTALL)
    return {ends: " | ".join(rest) for ends, *rest in map(str.splitlines, titles)}


def dollars(edges):
    return sum(Decimal(each) for each in re.findall(r"\$([\d.]+)", " ".join(edges.values())))


async def test_a_supervisors_edges_add_up_to_the_costs_page(desk, upstream):
    for text in "Where is it?", "And this one?":
        await desk.run(text)
    upstream.script(Say(tools=[("shipping", {"task": "Look."})]), json_reply({"error": {}}, 500))
    await desk.run("Is it lost?", route="a tag of the caller's")
    await desk.run("Mine?", "globex")
    edges = taken(await desk.admin.get("/console/graph?name=support&tenant=acme"))
    assert edges == {
        "start → supervisor": "6 calls, 0 failed, $0.000840",
        "supervisor → shipping": "3 times, 1 failed | 3 calls, 1 failed, $0.000280",
        "supervisor → end": "",
    }
    costs = await desk.admin.get("/console?tenant=acme")
    assert re.search(r"supervisor \$0.00084\b.* shipping \$0.00028\b", costs.text)
    assert dollars(taken(await desk.admin.get("/console/graph?name=support"))) == Decimal("0.00154")


async def test_a_run_ends_at_a_final_member_or_at_its_supervisor_but_not_at_both(desk):
    async def last(address):
        return {each for each in taken(await desk.admin.get(address)) if each.endswith("end")}

    for text, agent in ("Where is it?", "shipping"), ("A refund", "supervisor"):
        run = await desk.run(text, graph="direct")
        assert await last(f"/console/run?tenant=acme&id={run['run_id']}") == {f"{agent} → end"}
    assert len(await last("/console/graph?name=direct")) == 2


async def test_a_cycle_and_an_error_edge_each_get_their_own_share(desk):
    await desk.run("abc", graph="review")
    assert taken(await desk.admin.get("/console/graph?name=review")) == {
        "start → 起草": "1 time, 0 failed | 1 call, 0 failed, $0.000140",
        "起草 → 审核": "3 times, 0 failed",
        "审核 → is_enough": "",
        "is_enough → 起草": "2 times, 0 failed | 2 calls, 0 failed, $0.000280",
        "is_enough → end": "",
    }
    await desk.run("boom", "globex", "review")
    edges = taken(await desk.admin.get("/console/graph?name=review&tenant=globex"))
    assert edges["起草 → 审核"] == "1 time, 1 failed"
    assert edges.keys() == {"start → 起草", "起草 → 审核", "审核 → apologise", "apologise → end"}


async def test_parallel_steps_stay_apart_and_so_do_members_of_one_name(desk, upstream):
    await desk.run("a", graph="fork")
    ways = ["start → 起草", "起草 → parallel", "all → end"]
    ways += [way for name in ("left", "right") for way in (f"parallel → {name}", f"{name} → all")]
    assert taken(await desk.admin.get("/console/graph?name=fork")).keys() == set(ways)
    upstream.script(Say(tools=[("west", {"task": "Go."})]), Say(tools=[("clerk", {"task": "Go on."})]))
    await desk.run("a", graph="teams")
    edges = taken(await desk.admin.get("/console/graph?name=teams"))
    assert edges.keys() == {"start → supervisor", "supervisor → west", "west → clerk", "supervisor → end"}
    assert dollars(edges) == 5 * Decimal("0.00014")


async def test_a_router_and_a_member_whose_step_has_its_name(desk, upstream):
    upstream.script(Say(tools=[("left", {"task": "Go."})]))
    await desk.run("a", graph="named")
    page = await desk.admin.get("/console/graph?name=named")
    assert taken(page)["intent → left"] == "1 time, 0 failed"
    assert re.search(r"intent 2 0 \$0.00028 left 1 0 0", page.text)
    for text in "right", "right", "agent":
        await desk.run(text, graph="routed")
    assert taken(await desk.admin.get("/console/graph?name=routed")) == {
        "start → router": "",
        "router → right": "2 times, 0 failed",
        "router → agent": "1 time, 0 failed | 1 call, 0 failed, $0.000140",
        "right → left": "",
        "agent → left": "",
        "left → end": "",
    }


async def test_the_routes_of_an_unchanged_app(desk, upstream):
    upstream.answer = frameworks.scripted_model()
    app = frameworks.agents_app(desk.openai())
    for text in "billing 1", "billing 2", "shipping":
        await frameworks.run_agents(app, text)
    [address] = (await desk.admin.get("/console/graphs")).links("/console/app?")
    edges = taken(await desk.admin.get(address))
    assert {way: figures.split(",")[0] for way, figures in edges.items()} == {
        "start → supervisor": "3 times",
        "supervisor → billing": "2 times",
        "supervisor → shipping": "1 time",
        "shipping → translator": "1 time",
    }
    spent = sum(each["cost_usd"] for each in await desk.calls("cost_usd"))
    assert dollars(edges) == pytest.approx(spent, rel=Decimal("0.005"))


async def test_tagged_agents_that_work_side_by_side_both_follow_the_one_before(desk, upstream):
    async def together(received):
        await eventually(lambda: len(upstream.requests) >= 3)
        return Say("Done.")

    await desk.chat(agent="generate", run="r")
    upstream.answer = together
    await asyncio.gather(*(desk.chat(name, agent=name, run="r") for name in ("classify", "title")))
    edges = taken(await desk.admin.get("/console/app"))
    assert edges.keys() == {"start → generate", "generate → classify", "generate → title"}


async def test_a_fan_out_of_subgraphs_that_end_by_a_condition(desk):
    await desk.run(["a", "abc"], graph="mapped")
    edges = taken(await desk.admin.get("/console/graph?name=mapped"))
    assert edges["each of input → 起草"].startswith("2 times") and dollars(edges) == 4 * Decimal("0.00014")
    assert edges["is_enough → 起草"].startswith("2 times") and "is_enough → all" in edges


async def test_a_tenant_sees_only_its_graphs_its_traffic_and_its_charges(desk):
    await desk.run("Where is it?")
    await desk.run("abc", graph="review")
    await desk.chat(agent="secret-agent")
    await desk.run("Mine?", "globex")
    allow = {"models": ["fast"], "graphs": ["support"]}
    desk.console_policy("globex", allow=allow, billing={"currency": "CNY", "rate": 7, "markup": 0.5})
    await eventually(lambda: desk.gateway.authority.policy("globex").billing)
    await desk.run("And now?", "globex")
    await desk.chat(key="globex-key", agent="<i>own")
    globex = await desk.signed_in("globex-viewer")
    listed = await globex.get("/console/graphs")
    assert listed.links("/console/graph?") == ["/console/graph?name=support"] and "acme" not in listed.text
    drawn, app = await globex.get("/console/graph?name=support"), await globex.get("/console/app")
    assert taken(drawn)["supervisor → shipping"] == "2 times, 0 failed | 2 calls, 0 failed, 0.00147 CNY"
    assert "Other calls were charged in USD" in drawn.text
    assert "start → <i>own" in app.text and "secret-agent" not in app.text
    assert "$" not in listed.text + drawn.text + app.text
    assert not taken(await globex.get("/console/app?key=acme-key"))
    for asked in "name=review", "name=nothing", "name=support&tenant=acme", "name=support&version=x":
        assert (await globex.get(f"/console/graph?{asked}")).status == 404


@pytest.mark.parametrize(
    "place", [partial(lay_out, downward=False), partial(lay_out, downward=True), as_list]
)
def test_no_box_or_label_overlaps_another(place):
    for seed in range(30):
        pick = random.Random(seed)
        sizes = [(pick.randint(40, 200), pick.randint(26, 64)) for _ in range(pick.randint(1, 14))]
        ends = [(pick.randrange(len(sizes)), pick.randrange(len(sizes))) for _ in range(pick.randint(0, 24))]
        links = [Link(*pair, pick.choice([(0, 0), (40, 18), (120, 50)])) for pair in ends]
        layout = place(sizes, links)
        placed = zip(layout.boxes + layout.labels, sizes + [each.label for each in links], strict=True)
        frames = [(x - w / 2, y - h / 2, x + w / 2, y + h / 2) for (x, y), (w, h) in placed]
        assert all(
            min(each) >= 0 and each[2] <= layout.size[0] and each[3] <= layout.size[1] for each in frames
        )
        for one, other in itertools.combinations(frames, 2):
            assert one[2] <= other[0] or other[2] <= one[0] or one[3] <= other[1] or other[3] <= one[1], seed


@pytest.mark.slow
@pytest.mark.parametrize("width", [1440, 390])
async def test_a_large_team_can_be_read_in_a_browser(site, upstream, browse, width):
    names = ["企业客户增值税专用发票开具与红冲处理专员", "<img src=x onerror=alert(1)>", "W" * 64]
    names += [f"member_{number}" for number in range(27)]
    members = {name: {"model": "fast", "final": at % 2 == 0} for at, name in enumerate(names)}
    site.configure(graphs={"客服": {"supervisor": {"model": "fast", "members": members}}})
    await site.start()
    upstream.script(Say(tools=[("member_3", {"task": "Go."})]))
    await site.request("POST", "/v1/runs", {"graph": "客服", "input": "你好"})
    page = await browse("/console/graphs", credential=ADMIN_TOKEN, viewport={"width": width, "height": 800})
    await follow(page, "客服")
    drawn = page.locator(".diagram svg:visible")
    await expect(drawn.locator(".node")).to_have_count(33)
    await expect(drawn.get_by_text("1× · $0.000140")).to_be_visible()
    fits = """nodes => nodes.every(node => {
        const frame = node.querySelector("rect").getBoundingClientRect()
        const texts = [...node.querySelectorAll("text")]
        return frame.left >= 0 && frame.right <= innerWidth && texts.every(text => {
            const words = text.getBoundingClientRect()
            return words.width <= frame.width && words.height >= 10
        })
    })"""
    assert await drawn.locator("g").evaluate_all(fits)
    await expect(page.locator("main img")).to_have_count(0)

    await follow(page, "member_3")
    await page.locator("[data-row]").first.click()
    path = page.locator("#path svg:visible")
    await expect(path.locator(".name")).to_have_text(["start", "supervisor", "member_3", "end"])
    await expect(path.get_by_text("#2 · $0.000140")).to_be_visible()
