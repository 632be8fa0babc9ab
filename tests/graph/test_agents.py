"""Tool-using agents: their loop is journaled, governed, and forgiving of a model's mistakes."""

import json
from dataclasses import dataclass

from sluiceway import Agent, Context, Graph, Member, Skill, Supervisor, Text, node, tool
from tests.support.site import EVERYTHING
from tests.support.upstream import Say


def find_invoice(number: int, currency: str = "USD") -> str:
    """Look an invoice up."""
    if number == 0:
        raise LookupError("No such invoice.")
    return f"{number}: 5 {currency}"


def use(name, /, **arguments):
    return Say(tools=[(name, arguments)])


def offered(request):
    return [each["function"]["name"] for each in request.body.get("tools", ())]


def results(request):
    return [each["content"] for each in request.body["messages"] if each["role"] == "tool"]


async def test_a_function_is_offered_by_its_signature_and_mistakes_go_back_to_the_model(run, upstream):
    calls = [("find_invoice", {"number": n}) for n in (7, "seven", 0)]
    upstream.script(Say(tools=[*calls, ("invented", {})]))
    assert (await run(Agent("fast", tools=[find_invoice]))).output == "Hello."
    assert upstream.requests[0].body["tools"][0]["function"] == {
        "name": "find_invoice",
        "description": "Look an invoice up.",
        "parameters": {
            "type": "object",
            "properties": {"number": {"type": "integer"}, "currency": {"type": "string", "default": "USD"}},
            "required": ["number"],
            "additionalProperties": False,
        },
    }
    found, mistyped, failed, invented = results(upstream.requests[1])
    assert (found, failed) == ("7: 5 USD", "Error: No such invoice.")
    assert "Expected `int`" in mistyped and "no such tool" in invented


async def test_a_pause_inside_a_members_loop_repeats_no_call(serve, upstream):
    done = []

    def look_up() -> int:
        done.append("look_up")
        return 5

    @tool(side_effect=True, approval=True)
    def pay(amount: int) -> str:
        done.append(f"pay {amount}")
        return "paid"

    def team(instruction):
        return Supervisor(
            "fast", {"money": Member(Agent("fast", instruction, tools=[look_up, pay]), returns="transcript")}
        )

    upstream.script(
        use("money", task="Refund"), use("look_up"), use("pay", amount=5), Say("Refunded."), Say("Done.")
    )
    waiting = await (await serve(team("Old words."))).run("g", "hi")
    assert [(each.path, each.node, each.details) for each in waiting.approvals] == [
        (["money"], "pay", {"amount": 5})
    ]
    view = await (await serve(team("New words."))).approve(waiting)
    assert (view.output, done, len(upstream.requests)) == ("Done.", ["look_up", "pay 5"], 5)
    transcript = json.loads(results(upstream.requests[-1])[0])
    assert transcript["result"] == "Refunded."
    assert [(each["name"], each["result"]) for each in transcript["actions"]] == [
        ("look_up", 5),
        ("pay", "paid"),
    ]


async def test_a_tool_that_policy_denies_is_not_offered_and_not_run(run, site, upstream):
    site.policy(
        "acme", agents={"billing": {"allow": {"tools": ["find_invoice"]}}, "direct": {"allow": {"tools": []}}}
    )
    ran = []
    wipe = tool(lambda: ran.append(1), name="wipe")
    upstream.script(use("wipe"))
    view = await run(Graph(Text, Agent("fast", name="billing", tools=[find_invoice, wipe])))
    assert (offered(upstream.requests[0]), view.reason) == (["find_invoice"], "permission_denied")

    @node(writes="output")
    async def direct(ctx: Context):
        return await ctx.call(wipe)

    assert ((await run(Graph(Text, direct))).reason, ran) == ("permission_denied", [])
    assert len(await site.sql("SELECT * FROM audit WHERE action = 'denied' AND subject = 'tools:wipe'")) == 2


async def test_members_and_hand_backs_need_no_grant_as_tools(run, site, upstream):
    site.policy("acme", allow=EVERYTHING | {"tools": []})
    upstream.script(use("billing", task="Look"), use("hand_back", reason="Not mine"), Say("Sorry."))

    view = await run(Supervisor("fast", {"billing": Agent("fast", hand_back=True)}))

    assert (view.status, view.output, view.route) == ("done", "Sorry.", ["billing"])


async def test_a_skill_costs_only_its_name_until_it_is_loaded(run, site, upstream):
    skill = Skill("invoices", "Reading invoices", "THE LONG GUIDE", tools=[find_invoice])
    upstream.script(use("load_skill", name="invoices"), use("find_invoice", number=1))
    await run(Agent("fast", skills=[skill]))
    before, after, last = upstream.requests
    assert b"invoices: Reading invoices" in before.raw and b"LONG GUIDE" not in before.raw
    assert (offered(before), offered(after)) == (["load_skill"], ["find_invoice", "load_skill"])
    assert results(last) == ["THE LONG GUIDE", "1: 5 USD"]
    steps = await site.sql("SELECT kind, node FROM steps ORDER BY started_at")
    assert steps == [{"kind": "skill", "node": "invoices"}, {"kind": "tool", "node": "find_invoice"}]


async def test_a_typed_answer_is_asked_for_again_until_it_fits(run, upstream):
    @dataclass
    class Verdict:
        stars: int

    upstream.script(Say("Five!"), Say('```json\n{"stars": 5}\n```'))
    assert (await run(Agent("fast", output=Verdict))).output == {"stars": 5}
    assert "does not fit" in upstream.requests[1].body["messages"][-1]["content"]


async def test_an_agent_that_never_answers_stops(run, upstream):
    upstream.answer = lambda _: use("find_invoice", number=1)
    view = await run(Agent("fast", tools=[find_invoice], max_turns=3))
    assert (view.reason, len(upstream.requests)) == ("turn_limit", 3)


async def test_tools_get_real_values_while_the_model_gets_placeholders(run, site, upstream):
    site.policy("acme", pii={"upstream": "reversible"})
    mailed = []
    mail = tool(lambda to: mailed.append(to), name="mail")
    upstream.script(lambda got: use("mail", to=got.body["messages"][-1]["content"].split()[-1]))
    await run(Agent("fast", tools=[mail]), "write to d@example.com")
    assert mailed == ["d@example.com"]
    assert not any(b"d@example.com" in each.raw for each in upstream.requests)


async def test_a_node_uses_state_namespaces_under_its_own_grants(serve, site):
    site.policy("acme", agents={"reader": {"state": {"write": []}}})

    async def visit(ctx: Context):
        count = await ctx.get("visits", "count", default=0) + 1
        await ctx.put("visits", "count", count)
        return str(count)

    app = await serve(
        **{name: Graph(Text, node(visit, name=name, writes="output")) for name in ("writer", "reader")}
    )
    assert [(await app.run("writer", "hi")).output for _ in range(2)] == ["1", "2"]
    assert (await app.for_tenant("globex").run("writer", "hi")).output == "1"
    assert (await app.run("reader", "hi")).reason == "permission_denied"


async def test_a_side_effect_with_an_odd_result_is_never_reported_to_the_model_as_failed(run, upstream):
    def mislabelled() -> int:
        return "paid"

    upstream.script(use("mislabelled"), use("opaque"))
    tools = [tool(mislabelled, side_effect=True), tool(lambda: object(), name="opaque", side_effect=True)]
    view = await run(Agent("fast", tools=tools))
    assert (results(upstream.requests[-1]), view.reason) == (["paid"], "graph_error")
    assert "`opaque` ran, but" in view.error.message


async def test_a_packet_of_the_actions_so_far_is_the_same_after_a_pause(serve, upstream):
    tickets = []

    @node(writes="output")
    async def hand_over(ctx: Context):
        await ctx.call(
            tool(tickets.append, name="open_ticket", side_effect=True), [a["name"] for a in ctx.actions]
        )
        return await ctx.run(Agent("fast", name="closer"), await ctx.ask("Anything else?"))

    upstream.script(use("find_invoice", number=1))
    app = await serve(Graph(Text, Agent("fast", name="billing", tools=[find_invoice]), hand_over))
    assert (await app.answer(await app.run("g", "hi"), "no")).output == "Hello."
    assert (tickets, upstream.requests[-1].body["messages"]) == (
        [["find_invoice"]],
        [{"role": "user", "content": "no"}],
    )
