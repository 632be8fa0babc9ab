"""Who decides a route: a rule, a learned router, a model or the user."""

import json

import pytest
from click.testing import CliRunner

from sluiceway import Agent, Context, Graph, HandBack, Route, Router, Text, node
from sluiceway.cli.main import main
from tests.support.upstream import Say

TOPICS = {
    ("orders", "shipping"): ["where is my parcel", "track the delivery", "parcel delivery is late"],
    ("orders", "refunds"): ["refund my money", "I want money back", "refund the payment"],
    ("sales",): ["price of a kettle", "how much does it cost", "any discount on the price"],
}
MODEL = {"model": "fast"}


def echo(name):
    return node(lambda input: f"{name}: {input}", name=f"say_{name}", writes="output")


def choose(route, confidence):
    return Say(tools=[(route, {"confidence": confidence})])


def routed(**settings):
    return Graph(
        Text, Router({"sales": Route(echo("sales"), "Prices"), "repairs": echo("repairs")}, **settings)
    )


async def decisions(site):
    rows = await site.sql("SELECT choice, decided_by FROM steps WHERE kind = 'decision' ORDER BY seq")
    return [tuple(row.values()) for row in rows]


@pytest.fixture(scope="module")
def learned(tmp_path_factory):
    folder = tmp_path_factory.mktemp("learned")
    rows = [
        {"input": f"{opening} {text}", "expected": route}
        for route, texts in TOPICS.items()
        for text in texts
        for opening in ("hi", "please", "hello there", "so", "well", "ok", "hey", "sorry", "now", "again")
    ]
    (folder / "labels.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    fitted = CliRunner().invoke(
        main, ["router", "fit", str(folder / "labels.jsonl"), "--out", str(folder / "r")]
    )
    assert fitted.exit_code == 0, fitted.output
    return str(folder / "r")


async def test_a_sure_model_sends_the_run_down_one_chain(run, site, upstream):
    upstream.script(choose("repairs", 0.9))
    view = await run(routed(model="fast"))
    assert (view.output, view.route, await decisions(site)) == (
        "repairs: hi",
        ["repairs"],
        [("repairs", "model")],
    )


async def test_low_confidence_asks_the_user_and_the_chain_sees_the_answer(serve, site, upstream):
    upstream.script(choose("repairs", 0.3), choose("sales", 0.8))
    app = await serve(routed(model="fast"))
    waiting = await app.run("g", "hm")
    assert (waiting.reason, waiting.route) == ("question", [])
    assert waiting.approvals[0].prompt == "Which of these is it about: Prices; repairs?"
    assert (await app.answer(waiting, "the cost")).output == "sales: hm\nthe cost"
    assert (await decisions(site), len(upstream.requests)) == ([(None, "model"), ("sales", "model")], 2)


async def test_a_newly_fitted_router_loads_with_no_warning(serve, learned, caplog):
    await serve(routed(learned=learned))
    assert "Fit it again" not in caplog.text


async def test_naming_a_route_settles_it(serve, site, upstream):
    app = await serve(routed(model="fast"))
    assert (await app.answer(await app.run("g", "hm"), "Repairs.")).route == ["repairs"]
    assert ((await decisions(site))[-1], len(upstream.requests)) == (("repairs", "user"), 1)


@pytest.mark.parametrize(("otherwise", "outcome"), [("sales", "sales: hi"), (None, "no_route")])
async def test_questions_run_out(run, otherwise, outcome):
    view = await run(routed(model="fast", max_questions=0, otherwise=otherwise))
    assert (view.output or view.reason) == outcome


async def test_a_rule_goes_first_and_a_hand_back_is_routed_again(run, site, upstream):
    def refuse(ctx: Context):
        raise HandBack("Not a sale.")

    upstream.script(choose("repairs", 1), Say("Mended."))
    router = Router({"sales": refuse, "repairs": Agent("fast")}, rule=lambda input: "sales", model="fast")
    view = await run(Graph(Text, router))
    assert (view.output, view.route) == ("Mended.", ["sales", "repairs"])
    assert [each["function"]["name"] for each in upstream.requests[0].body["tools"]] == ["repairs"]
    assert await decisions(site) == [("sales", "rule"), ("repairs", "model")]
    assert await site.calls("agent, route") == [
        {"agent": "router", "route": "g"},
        {"agent": "repairs", "route": "repairs"},
    ]


@pytest.fixture
def fronted(site, serve, learned):
    async def start(**settings):
        orders = {"supervisor": MODEL | {"members": {"shipping": MODEL, "refunds": MODEL}}}
        team = MODEL | {"router": learned, "members": {"orders": orders, "sales": MODEL}} | settings
        site.configure(graphs={"support": {"supervisor": team}})
        return await serve()

    return start


async def test_a_sure_router_goes_through_both_levels_with_no_supervisor_call(fronted, site):
    view = await (await fronted()).run("support", "hi where is my parcel")
    assert (view.output, view.route) == ("Hello.", ["orders", "shipping"])
    assert await site.calls("agent") == [{"agent": "shipping"}]
    assert await decisions(site) == [("orders", "router"), ("shipping", "router")]


async def test_an_unsure_router_leaves_it_to_the_model(fronted, site, upstream):
    upstream.script(Say(tools=[("sales", {"task": "x"})]))
    assert (await (await fronted()).run("support", "zzz")).route == ["sales"]
    assert await decisions(site) == [("sales", "model"), (None, "model")]


async def test_an_unsure_router_can_ask(fronted, site):
    app = await fronted(unsure="ask", question="What about?")
    waiting = await app.run("support", "zzz")
    assert (waiting.approvals[0].prompt, await site.calls()) == ("What about?", [])
    assert (await app.answer(waiting, "please refund my money")).route == ["orders", "refunds"]


async def test_route_only_decides_at_each_level_and_runs_no_member(fronted, caller, site, upstream):
    app = await fronted(router=None)
    upstream.script(Say(tools=[("orders", {"task": "x"})]), Say(tools=[("refunds", {"task": "x"})]))
    view = await app._gateway.runtime.run(await caller(), "support", "hi", route_only=True)
    assert (view.status, view.reason, view.route) == ("done", "route_only", ["orders", "refunds"])
    assert [each["agent"] for each in await site.calls()] == ["supervisor", "orders"]
