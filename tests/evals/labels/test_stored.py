import json

import pytest

from sluiceway.evals.labels.stored import labelled_inputs
from sluiceway.evals.scoring.routes import score_routes
from sluiceway.evals.selection import Selection
from sluiceway.policy.erasure import erase
from sluiceway.policy.identity import Tags
from tests.evals.desk import ask, by_keyword, command, supervisor, write_rows
from tests.support.site import key_entry
from tests.support.stored_text import places_showing
from tests.support.upstream import Say, json_reply


@pytest.fixture(autouse=True)
async def support(site, upstream):
    site.configure(graphs={"support": supervisor()})
    upstream.answer = by_keyword
    await site.start()


async def feedback(site, body, **options):
    return await site.request("POST", "/v1/feedback", body, **options)


async def stored(site):
    rows = await site.sql("SELECT run_id, expected, source FROM labels")
    return {(row["run_id"], row["source"]): row["expected"] for row in rows}


async def test_feedback_labels_graph_runs_and_tagged_ones_and_the_latest_counts(site):
    run = await ask(site, "billing for d@example.com")
    await site.chat(run="for-e@example.com", route="shipping")

    await feedback(site, {"run": run, "expected": ["billing"]})
    second = await feedback(site, {"run": run, "expected": ["refunds"]})
    by_header = await feedback(site, {"expected": ["shipping"]}, run="for-e@example.com")
    by_body = await feedback(site, {"run": "for-e@example.com", "expected": ["shipping"]})

    assert (second.json, by_header.status, by_body.json) == (
        {"run": run, "expected": ["refunds"]},
        200,
        by_header.json,
    )
    await site.gateway.redactor.flush()
    report = await score_routes(site.gateway.store)
    assert (report.scored, report.accuracy) == (2, 0.5)
    [row] = await labelled_inputs(site.gateway.store, Selection(graph="support"))
    assert (row.expected, row.input.startswith("billing for"), "d@example.com" in row.input) == (
        ("refunds",),
        True,
        False,
    )
    assert await labelled_inputs(site.gateway.store, Selection(tenant="globex")) == []


async def test_somebody_elses_run_is_as_an_invented_one(site):
    run = await ask(site, "billing", user="u1")
    await site.chat(run="tagged")
    authority = site.gateway.authority
    token = await authority.token_for(
        (await authority.admit("acme", Tags(run="own"))).as_agent("billing"), 60
    )

    invented = await feedback(site, {"run": "invented", "expected": []})
    others = [
        await feedback(site, {"run": run, "expected": []}, key="globex-key"),
        await feedback(site, {"run": "tagged", "expected": []}, key="globex-key"),
        await feedback(site, {"run": run, "expected": []}, user="u2"),
        await feedback(site, {"run": "tagged", "expected": []}, key=token),
    ]

    assert invented.status == 404
    assert [(each.status, each.raw) for each in others] == [(404, invented.raw)] * 4
    assert (await feedback(site, {"run": run, "expected": []}, key=None)).status == 401
    assert await stored(site) == {}


async def test_an_agents_key_labels_only_the_runs_that_it_made(site):
    await site.stop()
    site.policy("acme", keys=[key_entry("bot-key", agent="billing")])
    await site.start()
    runs = [await ask(site, "billing", key="bot-key"), "own", await ask(site, "billing"), "joined"]
    for run, key in ("own", "bot-key"), ("joined", "acme-key"), ("joined", "bot-key"):
        await site.chat(run=run, key=key)

    replies = [await feedback(site, {"run": run, "expected": []}, key="bot-key") for run in runs]

    assert [each.status for each in replies] == [200, 200, 404, 404]


async def test_bad_feedback_is_refused_with_its_cause(site):
    run = await ask(site, "billing")
    for body, cause in [
        (b"{", "not valid JSON"),
        (b'{"run": "\xff", "expected": []}', "not valid JSON"),
        ({"run": run, "expected": "billing"}, "Expected `array"),
        ({"run": run, "expectd": []}, "unknown field `expectd`"),
        ({"expected": []}, "Name the run"),
        ({"run": run, "expected": ["x" * 1000]}, "printable characters"),
        ({"run": run, "expected": ["a\0"]}, "printable characters"),
        ({"run": run, "expected": ["a"] * 101}, "more than 100 names"),
    ]:
        reply = await feedback(site, body)
        assert (reply.status, cause in reply.json["error"]["message"]) == (400, True), reply.raw


async def test_a_label_is_masked_and_goes_with_its_end_user(site):
    run = await ask(site, "billing", user="u1")

    await feedback(site, {"run": run, "expected": ["write to d@example.com"]})

    assert len(await stored(site)) == 1
    assert not places_showing(site.data, "d@example.com")
    await erase(site.gateway.store, "acme", "u1")
    assert await stored(site) == {}


async def test_a_model_proposes_and_a_person_sees_the_doubtful_run_first(site, upstream):
    doubtful = await ask(site, "I want my money back, d@example.com")
    odd, plain = await ask(site, "shipping odd"), await ask(site, "shipping now")
    await site.gateway.redactor.flush()

    def label(received):
        text = received.body["messages"][-1]["content"]
        name = "refunds" if "money" in text else "invented" if "odd" in text else "shipping"
        return Say(tools=[("label", {"route": [name]})])

    upstream.answer, upstream.requests = label, []
    proposed = (await command(site, "eval", "propose", "--model", "fast", "--json")).json

    assert [proposed[name] for name in ("labelled", "disagree", "unusable", "left")] == [2, 1, 1, 1]
    sent = json.dumps([each.body for each in upstream.requests])
    assert "refunds: All about refunds" in sent
    assert "d@example.com" not in sent
    store = site.gateway.store
    people, model = await score_routes(store), await score_routes(store, "model")
    assert (people.runs, people.scored, model.scored, model.accuracy) == (3, 0, 2, 0.5)
    assert [len(await labelled_inputs(store, model_labels=wanted)) for wanted in (False, True)] == [0, 2]

    done = await command(site, "eval", "label", stdin="refnds\nn\n2 > Billing\ny\nq\n")

    assert (done.code, done.err) == (0, "")
    assert done.out.index("a model proposes another route") < done.out.index("shipping now")
    assert "Saved 2 labels." in done.out
    assert await stored(site) == {
        (doubtful, "model"): ["refunds"],
        (doubtful, "terminal"): ["refunds", "billing"],
        (plain, "model"): ["shipping"],
        (plain, "terminal"): ["shipping"],
    }
    assert odd in done.out


async def test_a_model_that_gives_no_label_is_a_failure_with_its_cause(site, upstream):
    await ask(site, "billing please")
    await site.gateway.redactor.flush()
    upstream.answer = lambda _: Say("Billing, I think.")

    done = await command(site, "eval", "propose", "--model", "fast")

    assert (done.code, "The model did not call `label`" in done.err) == (1, True)


async def test_a_model_that_refuses_a_forced_call_is_left_to_choose(site, upstream):
    await ask(site, "billing please")
    await site.gateway.redactor.flush()
    refusal = json_reply({"error": {"message": "Thinking mode does not support this tool_choice"}}, 400)
    label = Say(tools=[("label", {"route": ["billing"]})])
    upstream.answer = lambda received: refusal if "tool_choice" in received.body else label

    assert (await command(site, "eval", "propose", "--model", "fast", "--json")).json["labelled"] == 1


async def test_importing_a_file_stores_its_labels(site):
    run = await ask(site, "billing please")
    rows = [{"input": "billing please", "expected": ["refunds"]}, {"run": "invented", "expected": []}]

    done = await command(site, "eval", "import", write_rows(site, rows))

    assert done.out == "Labelled 1 run from 2 rows.\nLabels that match no run: 1 (line 2).\n"
    assert await stored(site) == {(run, "file"): ["refunds"]}
