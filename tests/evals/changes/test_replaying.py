import json
import shutil
from pathlib import Path

from sluiceway.graph.learned.model import Model
from tests.evals.desk import ask, by_keyword, command, supervisor

FLOW = """
from pathlib import Path

from sluiceway import Agent, Context, Graph, Router, State, node, tool


class Ticket(State):
    input: str
    output: str


def pay(text: str) -> str:
    with Path(__file__).with_name("payments").open("a") as file:
        file.write("paid\\n")
    return "paid"


@node(writes="output")
async def refund(input: str, ctx: Context) -> str:
    return await ctx.call(tool(pay, side_effect=True), input)


def rule(input: str) -> str:
    return "refund" if any(word in input for word in WORDS) else "chat"


chat = node(Agent("fast", "Be brief."), name="chat", writes="output")
graph = Graph(Ticket, Router({"refund": refund, "chat": chat}, rule=rule))
"""


async def test_changed_code_shows_where_routes_depart_with_no_call_and_no_side_effect(site, upstream):
    code = site.folder / "ticket_flow.py"
    code.write_text(FLOW + "WORDS = ['refund']\n")
    site.configure(graphs={"tickets": {"python": "ticket_flow:graph"}})
    await site.start()
    runs = [await ask(site, text, "tickets") for text in ("a refund", "money back to d@example.com", "hello")]
    await site.stop()
    calls = len(upstream.requests)
    same = await command(site, "eval", "replay", "--fail-on-change", "--json")

    code.write_text(FLOW + "WORDS = ['refund', 'money back']\n")
    changed = await command(site, "eval", "replay", "--fail-on-change", "--json")

    assert same.json["findings"] == {"same": 3, "departed": 0, "failed": 0, "incomplete": 0}
    assert (same.err, changed.code) == ("", 1)
    [run] = json.loads(changed.out)["runs"]
    assert (run["run_id"], run["hop"], run["recorded_route"], run["route"]) == (
        runs[1],
        1,
        ["chat"],
        ["refund"],
    )
    assert run["input"].startswith("money back to")
    assert "d@example.com" not in changed.out
    assert (len(upstream.requests), (site.folder / "payments").read_text()) == (calls, "paid\n")
    assert await site.sql("SELECT count(*) AS runs FROM runs") == [{"runs": 3}]


async def test_a_changed_prompt_is_named_as_beyond_what_a_replay_can_prove(site, upstream):
    new = supervisor(instruction="careless") | {"weight": 0}
    site.configure(graphs={"support": {"versions": {"v1": supervisor(), "v2": new}}})
    upstream.answer = by_keyword
    await site.start()
    await ask(site, "refunds please")

    done = await command(site, "eval", "replay", "--against", "v2")

    assert "Replayed 1 run: 1 kept their route, 0 departed." in done.out, done.err
    assert "Runs whose requests have changed: 1" in done.out


async def test_a_router_that_has_become_unsure_is_named_as_the_cause(site, upstream, monkeypatch):
    shutil.copytree(Path(__file__).parents[2] / "graph/learned/format-1", site.folder / "old")
    settings = site.folder / "old/router.json"
    settings.write_text(settings.read_text().replace('"threshold": 0.997', '"threshold": 0.9'))
    team = supervisor()["supervisor"] | {"router": "old"}
    site.configure(graphs={"support": {"supervisor": team}})
    await site.start()
    with monkeypatch.context() as first_release:
        first_release.setattr(Model, "has_new_negation", lambda *_: False)
        await ask(site, "不要退款")

    done = await command(site, "eval", "replay", "--fail-on-change")

    assert (done.code, "incomplete: the router is now unsure" in done.out) == (1, True), done.out + done.err
