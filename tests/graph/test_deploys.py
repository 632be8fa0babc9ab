"""Whatever a deploy changes, a paused run repeats no side effect, and is finished or left as it was."""

import asyncio

import pytest

from sluiceway import Refusal
from sluiceway.graph.lifecycle import takeover
from tests.support.deploys import DONE, Deploys
from tests.support.site import eventually
from tests.support.upstream import Say

CHECKOUT = """
class Order(State):
    input: str
    total: int
    output: str

@tool(side_effect=True)
def charge(order: str) -> str:
    DONE.append("charge")
    return "ok"

@node(writes="total")
async def price(input: str, ctx: Context):
    return 80

@node(writes="output")
async def checkout(input: str, total, ctx: Context):
    await ctx.call(charge, input)
    await ctx.approve("Ship it?")
    return "shipped"

graph = Graph(Order, price, checkout)
"""
CALL = "    await ctx.call(charge, input)\n"
EDITS_THAT_DO_NOT_FIT = {
    "a renamed tool": CHECKOUT.replace("charge(", "debit(").replace("(charge,", "(debit,"),
    "a new side effect before it": CHECKOUT.replace(
        CALL, f"    await ctx.call(tool(DONE.append, side_effect=True), 'hold')\n{CALL}"
    ),
    "a retyped field": CHECKOUT.replace("total: int", "total: str").replace("80", "'80'"),
    "a retyped input": CHECKOUT.replace("input: str", "input: int"),
    "code that cannot read the old state": CHECKOUT.replace(CALL, f"    total.amount\n{CALL}"),
    "another node": CHECKOUT.replace("price, checkout", "price, node(lambda: None), checkout"),
}


@pytest.fixture
async def app(serve, site):
    site.policy("acme", pii={"capture": "none"})
    return await serve()


@pytest.fixture
def deploys(app, site):
    return Deploys(site)


UNSURE = """
from sluiceway import Route, Router, Text, parallel

@node
async def review(ctx: Context):
    await ctx.approve("Go on?")

@node(writes="output")
def sell(input: str):
    return input

graph = Graph(Text, parallel(review, Router({"sales": Route(sell, "Prices")}, rule=lambda input: None)))
"""


@pytest.mark.parametrize("order", [("question", "approval"), ("approval", "question")])
async def test_a_routers_question_keeps_its_answer_when_its_wording_changes(app, deploys, order):
    deploys.deploy(UNSURE)
    run = await app.run("g", "hm")
    pauses = {each.kind: each.id for each in run.approvals}
    deploys.deploy(UNSURE.replace("Prices", "What things cost"))

    for kind in order:
        if kind == "question":
            run = await app.answer(run, "sales", approval=pauses[kind])
        else:
            run = await app.approve(run, approval=pauses[kind])

    assert (run.status, run.output) == ("done", "hm\nsales")


@pytest.mark.parametrize("edit", EDITS_THAT_DO_NOT_FIT)
async def test_an_approval_stays_open_until_a_version_that_fits_is_back(app, deploys, edit):
    deploys.deploy(CHECKOUT)
    paused = await app.run("g", "A1")
    deploys.deploy(EDITS_THAT_DO_NOT_FIT[edit])

    with pytest.raises(Refusal) as refusal:
        await app.approve(paused)
    assert (refusal.value.status, refusal.value.code, await app.get(paused)) == (409, "version_gone", paused)

    deploys.put_back()
    assert ((await app.approve(paused)).output, DONE) == ("shipped", ["charge"])


@pytest.mark.parametrize(
    "edited",
    [
        CHECKOUT,
        CHECKOUT.replace("@tool(side_effect=True)", "@tool"),
        CHECKOUT.replace("@tool(side_effect=True)", ""),
        CHECKOUT.replace(CALL, f"    await ctx.call(len, input)\n{CALL}"),
        CHECKOUT.replace(CALL, "").replace('    return "shipped"', f'{CALL}    return "shipped"'),
    ],
)
async def test_an_edit_that_fits_finishes_on_the_new_code(app, deploys, edited):
    deploys.deploy(CHECKOUT)
    paused = await app.run("g", "A1")
    deploys.deploy(edited.replace("shipped", "sent"))

    assert ((await app.approve(paused)).output, DONE) == ("sent", ["charge"])


@pytest.mark.parametrize("name", ["charge", "debit"])
async def test_a_side_effect_that_moved_to_a_later_node_waits_for_a_person(app, deploys, name):
    deploys.deploy(CHECKOUT.replace(CALL, "").replace("    return 80", f"{CALL}    return 80"))
    paused = await app.run("g", "A1")
    later = CHECKOUT.replace(CALL, "").replace('    return "shipped"', f'{CALL}    return "shipped"')
    deploys.deploy(later.replace("charge(", f"{name}(").replace("(charge,", f"({name},"))

    asked = await app.approve(paused)

    assert asked.approvals[0].prompt.startswith(f"`{name}` may repeat `charge`")
    assert ((await app.answer(asked, "ok")).output, DONE) == ("shipped", ["charge"])


async def test_a_loop_goes_on_with_the_same_side_effect_after_a_deploy(app, deploys):
    source = CHECKOUT.replace("price, checkout", "price, checkout, checkout")
    deploys.deploy(source)
    paused = await app.run("g", "A1")
    deploys.deploy(source.replace("shipped", "sent"))

    assert ((await app.approve(await app.approve(paused))).output, DONE) == ("sent", ["charge"] * 2)


async def test_side_effects_made_side_by_side_are_not_taken_for_skipped_ones(app, deploys):
    deploys.deploy("""
pay = tool(DONE.append, name="pay", side_effect=True)

@node(writes="output")
async def both(ctx: Context):
    async def after_approval():
        await ctx.approve("Pay the rest?")
        await ctx.call(pay, "rest")
    await asyncio.gather(after_approval(), ctx.call(pay, "deposit"))
    return "paid"

graph = Graph(Text, both)
""")

    assert ((await app.approve(await app.run("g", "A1"))).output, DONE) == ("paid", ["deposit", "rest"])


async def test_an_agents_finished_call_is_not_handed_back_as_a_mistake(app, deploys, upstream):
    source = """
@tool(side_effect=True)
def pay(amount: int): DONE.append(amount)

@tool(approval=True)
def close(): ...

graph = Agent("fast", tools=[pay, close])
"""
    upstream.script(Say(tools=[("pay", {"amount": 5}), ("close", {})]))
    deploys.deploy(source)
    paused = await app.run("g", "Pay")
    deploys.deploy(source.replace("amount: int", "amount: int, currency: str"))

    assert ((await app.approve(paused)).status, DONE) == ("done", [5])
    assert upstream.requests[-1].body["messages"][-2]["content"] == "null"


REFUNDS = """
from pydantic import BaseModel, Field

class Refund(BaseModel):
    amount: int = Field(0, alias="yuan", le=500)

@tool(side_effect=True, approval=True)
def refund(req: Refund): DONE.append(req.amount)

@node(writes="output")
async def both(ctx: Context):
    for yuan in 88, 12:
        await ctx.call(refund, Refund(yuan=yuan))
    return "paid"
"""
CALLERS = {"agent": 'graph = Agent("fast", tools=[refund])', "node": "graph = Graph(Text, both)"}


@pytest.fixture
def two_refunds(upstream):
    upstream.script(*(Say(tools=[("refund", {"req": {"yuan": yuan}})]) for yuan in (88, 12)))


@pytest.mark.parametrize("caller", CALLERS)
@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("le=500)", "le=500)\n    note: str = ''"),
        ("le=500)", "le=500)\n    tags: list[str] = Field(default_factory=list)"),
        ("le=500)", "le=500)\n    id: str = Field(default_factory=lambda: __import__('uuid').uuid4().hex)"),
        ("req: Refund)", "req: Refund, urgent: bool = False)"),
    ],
)
async def test_a_new_optional_field_asks_for_no_approval_again(app, deploys, two_refunds, caller, old, new):
    deploys.deploy(REFUNDS + CALLERS[caller])
    on_second = await app.approve(await app.run("g", "Pay"))
    deploys.deploy(REFUNDS.replace(old, new) + CALLERS[caller])

    assert ((await app.approve(on_second)).status, DONE) == ("done", [88, 12])


async def test_a_changed_default_asks_again_only_for_what_has_not_run(app, deploys, two_refunds):
    source = REFUNDS.replace("le=500)", "le=500)\n    currency: str = 'CNY'") + CALLERS["agent"]
    deploys.deploy(source)
    on_second = await app.approve(await app.run("g", "Pay"))
    deploys.deploy(source.replace("CNY", "USD"))

    asked = await app.approve(on_second)

    assert [each.details for each in asked.approvals] == [{"req": {"yuan": 12, "currency": "USD"}}]
    assert ((await app.approve(asked)).status, DONE) == ("done", [88, 12])


@pytest.mark.parametrize(
    ("caller", "old", "new", "cause"),
    [
        ("agent", "le=500", "le=50", "`refund` .* no longer fit it .*50"),
        ("agent", 'alias="yuan"', 'alias="sum"', "`refund` .*there is no `req.yuan`"),
        ("agent", "req: Refund)", "req: Refund, why: str)", "`refund` .* no longer fit it .*why"),
        ("node", "le=500", "le=50", "`both` fails with ValidationError"),
    ],
)
async def test_an_approval_stays_open_if_its_arguments_no_longer_fit(
    app, deploys, two_refunds, caller, old, new, cause
):
    deploys.deploy(REFUNDS + CALLERS[caller])
    paused = await app.run("g", "Pay")
    deploys.deploy(REFUNDS.replace(old, new) + CALLERS[caller])

    with pytest.raises(Refusal, match=cause) as refusal:
        await app.approve(paused)
    assert (refusal.value.code, await app.get(paused)) == ("version_gone", paused)

    deploys.put_back()
    await app.approve(paused)
    assert DONE == [88]


async def test_a_nodes_call_stays_open_if_a_limit_on_its_tool_is_tightened(app, deploys):
    source = CHECKOUT.replace("side_effect=True", "approval=True").replace(
        "order: str", "order: Annotated[str, __import__('pydantic').Field(max_length=9)]"
    )
    deploys.deploy(source)
    paused = await app.run("g", "A123")
    deploys.deploy(source.replace("max_length=9", "max_length=2"))

    with pytest.raises(Refusal, match="`charge` was called with arguments that no longer fit"):
        await app.approve(paused)


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("price", "quote", "the node `price` is gone, the node `quote` is new"),
        ("price, checkout", "checkout, price", "the node `checkout` now comes before the node `price`"),
        ('writes="total"', 'writes="total", approval=True', "the node `price` has other"),
    ],
)
async def test_a_refusal_says_what_the_deploy_changed(app, deploys, old, new, cause):
    deploys.deploy(CHECKOUT)
    paused = await app.run("g", "A1")
    deploys.deploy(CHECKOUT.replace(old, new))

    with pytest.raises(Refusal, match=cause):
        await app.approve(paused)


async def test_a_fan_out_keeps_its_items_when_they_would_come_in_another_order(app, deploys):
    source = """
class S(State):
    input: list[str]
    orders: Annotated[list[str], lambda old, new: old + new] = []
    order: str

pay = node(DONE.append, name="pay", reads="order", side_effect=True, approval=True)
graph = Graph(S, node(lambda input: input, writes="orders"), fan_out(pay, over="orders", item="order"))
"""
    deploys.deploy(source)
    paused = await app.run("g", ["A", "B"])
    paused = await app.approve(paused, approval=paused.approvals[0].id)
    deploys.deploy(source.replace("old + new", "old + new[::-1]"))

    assert ((await app.approve(paused)).status, DONE) == ("done", ["A", "B"])


async def test_a_version_that_is_put_back_catches_its_own_recorded_errors(app, deploys):
    source = """
class OutOfStock(Exception): ...

def reserve(): raise OutOfStock

apologise = node(lambda: "sorry", name="apologise", writes="output", approval=True)
graph = Graph(Text, flow({reserve: then(END, on_error={OutOfStock: apologise}), apologise: END}))
"""
    deploys.deploy(source)
    paused = await app.run("g", "A1")
    deploys.deploy(source.replace("apologise", "explain"))
    deploys.put_back()

    assert (await app.approve(paused)).output == "sorry"


@pytest.mark.parametrize("edit", ["a renamed tool", "a retyped field", "another node"])
async def test_a_run_that_resumes_by_itself_waits_for_its_version(each_database, app, deploys, site, edit):
    def hurried(source):
        return (
            source.replace('await ctx.approve("Ship it?")', "await wait(ctx)")
            + """
async def wait(ctx):
    try:
        await ctx.approve("Ship it?", seconds=0.01)
    except Expired:
        pass
"""
        )

    async def has_reason(reason):
        await site.gateway.runtime.housekeep()
        return (await app.get(paused)).reason == reason

    deploys.deploy(hurried(CHECKOUT))
    paused = await app.run("g", "A1")
    deploys.deploy(hurried(EDITS_THAT_DO_NOT_FIT[edit]))
    await eventually(lambda: has_reason("version_gone"))
    assert (await app.wait(paused)).status == "waiting"

    deploys.put_back()
    await eventually(lambda: has_reason(None))
    assert ((await app.wait(paused)).output, DONE) == ("shipped", ["charge"])


async def test_a_process_without_a_runs_version_leaves_it_to_the_others_at_first(serve, site, monkeypatch):
    source = """
@node(writes="output")
async def work():
    DONE.append(1)
    await asyncio.sleep(60 if DONE == [1] else 0)
    return "done"

graph = Graph(Text, work)
"""
    app, deploys = await serve(), Deploys(site)
    deploys.deploy(source)
    running = asyncio.create_task(app.run("g", "A1", run_id="r"))
    await eventually(lambda: DONE)
    deploys.deploy(source.replace("Text, work", "Text, work, node(lambda: None)"))
    await site.gateway.runtime.close(0)
    await running
    before = await site.table("SELECT * FROM graph_runs")

    app = await serve()
    await site.gateway.runtime.housekeep()
    assert await site.table("SELECT * FROM graph_runs") == before

    monkeypatch.setattr(takeover, "VERSION_SEARCH_SECONDS", 0)
    await site.gateway.runtime.housekeep()
    assert (await app.wait("r")).reason == "version_gone"

    deploys.put_back()
    assert (await app.wait("r")).output == "done"


async def test_a_rollback_keeps_the_kept_fields_that_it_does_not_know(app, deploys):
    source = """
class S(State):
    input: str
    seen: Kept[Annotated[list[str], append]] = []
    output: list[str]

graph = Graph(S, node(lambda input: [input], writes="seen"), node(lambda seen: seen, writes="output"))
"""
    for code, input in (source, "a"), (source.replace("seen", "heard"), "b"), (source, "c"):
        deploys.deploy(code)
        view = await app.run("g", input, thread="t")

    assert view.output == ["a", "c"]


KEEPING = """
class S(State):
    input: str
    seen: Kept[Annotated[list[str], lambda old, new: old + [each or None for each in new]]] = []

graph = Graph(S, node(lambda input: [input], writes="seen"))
"""


async def test_a_reducers_wrong_value_fails_its_own_turn_and_not_the_thread(app, deploys):
    deploys.deploy(KEEPING)

    turns = [await app.run("g", input, thread="t") for input in ("a", "", "c")]

    assert [each.status for each in turns] == ["done", "failed", "done"]


async def test_a_retyped_kept_field_says_how_to_go_on_and_loses_nothing(app, deploys):
    deploys.deploy(KEEPING)
    await app.run("g", "a", thread="t")
    deploys.deploy(KEEPING.replace("list[str]", "list[int]"))
    assert (
        "`seen` does not fit this code's type for it. Widen"
        in (await app.run("g", "b", thread="t")).error.message
    )

    deploys.deploy(KEEPING.replace("list[str]", "list[int | str]"))
    assert (await app.run("g", "c", thread="t")).status == "done"
