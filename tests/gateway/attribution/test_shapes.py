"""The kinds of evidence that frameworks give, in requests written by hand."""

import asyncio
import json

import pytest

from tests.support.commands import command
from tests.support.talk import Talk, age, calling, routes, tool
from tests.support.upstream import Say

TASK = "Check what was paid for the order of March"
LOOP = "Write an action, and wait for its Observation:"


async def agents(site):
    return [each["agent"] for each in await site.calls()]


def user(text, **fields):
    return {"role": "user", "content": text, **fields}


@pytest.mark.parametrize(
    ("arguments", "sent"),
    [
        ({"matter": TASK}, TASK),
        ({"matter": TASK, "tone": "dry"}, f"Your manager asks:\n---\n{TASK}\n---\nBe brief."),
        ({"about": {"items": ["查一下三月那笔订单付了多少"]}}, "任务：查一下三月那笔订单付了多少。"),
        ({"matter": f"{TASK}\nand April"}, f"Task:\n    {TASK}\n    and April"),
        ({"matter": f"{TASK}. " * 400}, f"Task: {f'{TASK}. ' * 400}"),
    ],
    ids=["any name", "template", "nested Chinese", "indented", "long"],
)
async def test_a_task_is_found_under_any_name_and_in_any_template(site, arguments, sent):
    await site.start()
    lead = Talk(site, "Go", tools=[tool("billing", *arguments), tool("final_result", "answer")])
    runs = [await lead.ask(("billing", arguments)), await Talk(site, sent, "Bill.", []).ask()]
    runs.append(await lead.ask(("final_result", {"answer": "It was paid in full on the third."})))
    assert len(set(runs)) == 1 and await routes(site) == [["billing"]]
    assert (await agents(site))[1:] == ["billing", "supervisor"]


@pytest.mark.parametrize("text", ["Paris", "https://example.com/orders/2027/march.html"])
async def test_a_word_that_a_tool_was_given_does_not_claim_a_stranger(site, text):
    await site.start()
    run = await Talk(site, "Go", tools=[tool("book", "what")]).ask(("book", {"what": text}))
    assert run not in [await Talk(site, each, "Chat.", []).ask() for each in (text, f"Tell me of {text}")]


async def test_an_agent_that_gets_no_text_from_its_tool_is_learnt_from_the_result(site):
    await site.start()
    jokes = ["Why did the parcel cross the road?", "It was sent there."]
    for _ in range(2):
        lead = Talk(site, "Go", tools=[tool("joke_factory", "count")])
        await lead.ask(("joke_factory", {"count": 2}), result=json.dumps(jokes))
        await Talk(site, "Make 2 jokes.", "Joke.", [tool("final_result")]).ask(
            ("final_result", {"list": jokes})
        )
        await lead.ask()
    assert await site.sql("SELECT route, calls FROM runs ORDER BY started_at") == [
        {"route": ["joke_factory"], "calls": 2},
        {"route": None, "calls": 1},
        {"route": ["joke_factory"], "calls": 3},
    ]


@pytest.mark.parametrize("as_tool", [True, False])
@pytest.mark.parametrize("sent", ["Where is my invoice?", "The customer wrote: Where is my invoice?", TASK])
async def test_code_hands_over_after_a_structured_output(site, as_tool, sent):
    await site.start()
    output = {"department": "billing", "urgency": "high", "summary": TASK}
    triage = Talk(site, "Where is my invoice?", tools=[tool("final_result", *output)] * as_tool)
    run = await triage.ask(
        answer=Say(tools=[("final_result", output)]) if as_tool else Say(json.dumps(output))
    )
    assert await Talk(site, sent, "Bill.", []).ask() == run
    assert await routes(site) == [["billing"]]


async def test_an_output_that_is_asked_for_again_stays_in_its_run(site):
    await site.start()
    talk = Talk(site, "Go", tools=[tool("final_result", "total")])
    assert await talk.ask(("final_result", {"total": "x"})) == await talk.ask(("final_result", {"total": 1}))
    native = Talk(site, "Go on", tools=[])
    run = await native.ask(answer=Say('{"total": "x"}'))
    native.messages.append(user("1 validation error:\nNot a number."))
    assert await native.ask() == run
    assert await routes(site) == [[], []]


async def test_a_step_that_checks_an_answer_is_a_cost_and_no_hop(site):
    await site.start()
    talk = Talk(site, "Go")
    run = await talk.hand_over()
    await talk.ask(answer=Say(TASK))
    assert await Talk(site, f"Is this polite? {TASK}", "Check.", []).ask() == run
    assert await routes(site) == [["billing"]]


async def test_a_suggestion_that_the_user_sends_back_is_a_new_request(site):
    await site.start()
    talk = Talk(site, "Go", "It is 10:00.", [])
    run = await talk.ask(answer=Say(json.dumps({"suggestions": [TASK]})))
    talk.system = "It is 10:01."
    talk.messages.append(user(TASK))
    assert await talk.ask() != run


@pytest.mark.parametrize(
    "written",
    [
        f'Thought: Ask.\nAction: billing\nAction Input: {{"matter": "{TASK}"}}',
        f"Action: billing\nAction Input: {TASK}",
        f'Action:\n{{"name": "billing", "arguments": {{"task": "{TASK}"}}}}',
        f'<code>\nprint(billing(task="{TASK}"))\n',
        f'```py\nwhat = f"""{TASK}{{"!"}}"""\nfound = billing(what)\n```',
    ],
    ids=["ReAct", "ReAct with plain input", "JSON", "code cut at its stop", "code with a variable"],
)
async def test_a_call_that_is_written_in_text(site, written):
    await site.start()
    lead = Talk(site, "Go", f"Lead. {LOOP}", [])
    runs = [await lead.ask(answer=Say(written)), await Talk(site, f"Task: {TASK}!", "Bill.", []).ask()]
    lead.messages.append(user("Observation:\nPaid"))
    runs.append(await lead.ask(answer=Say("This is no action.")))
    lead.messages.append(user("Error:\nWrite an action."))
    runs.append(await lead.ask(answer=Say("Answer: Paid.")))
    lead.messages.append(user("Thanks. And April?"))
    assert len(set(runs)) == 1 and await lead.ask() not in runs
    assert await routes(site) == [["billing"], []]


async def test_a_loop_that_adds_each_step_to_its_one_message(site):
    await site.start()
    step, runs = " Look.\nAction: search\nAction Input: rain", {}
    for steps in range(3):
        for question in ("Is it wet?", "Is it dry?"):
            prompt = (
                f"{LOOP}\nQuestion: {question}\nThought:"
                + f"{step}\nObservation: {question}\nThought:" * steps
            )
            site.upstream.script(Say(step if steps < 2 else "Final Answer: Yes."))
            runs.setdefault(question, set()).add((await site.chat(prompt)).headers["x-sluiceway-run"])
    assert [len(each) for each in runs.values()] == [1, 1] and await routes(site) == [[], []]


async def test_a_member_with_a_session_of_its_own_joins_and_a_call_for_a_title_does_not(site):
    await site.start()
    lead = Talk(site, "Where is my invoice?", tools=[tool("billing", "task")], headers={"x-session-id": "a"})
    run = await lead.ask(("billing", {"task": TASK}))
    assert await Talk(site, "Where is my invoice?", "Write a title.", []).ask() != run
    assert await Talk(site, TASK, "Bill.", [], headers={"x-session-id": "b"}).ask() == run


async def test_code_in_an_ordinary_chat_is_no_call(site):
    await site.start()
    talk = Talk(site, "Write it", "Help with code.", [])
    run = await talk.ask(answer=Say(f'```python\nbilling("{TASK}")\n```'))
    talk.messages.append(user("Error:\nbilling is not defined"))
    assert run not in (await talk.ask(), await Talk(site, TASK, "Bill.", []).ask())


async def test_an_argument_names_the_agent(site):
    await site.start()
    talk = Talk(site, "Go", tools=[tool("handoff", "to_agent", "reason")])
    run = await talk.ask(("handoff", {"to_agent": "账单", "reason": "Money."}))
    talk.system, talk.tools = "Bill.", [tool("delegate", "task", "coworker"), *talk.tools]
    assert await talk.ask(("delegate", {"task": TASK, "coworker": "Senior Auditor"})) == run
    assert await Talk(site, f"Current task: {TASK}", "Audit.", talk.tools).ask() == run
    assert await routes(site) == [["账单", "Senior Auditor"]]


@pytest.mark.parametrize(("name", "route"), [("delegate_to_member", ["billing"]), ("add_note", [])])
async def test_a_member_may_be_given_the_users_own_words(site, name, route):
    await site.start()
    lead = Talk(site, "Go", tools=[tool(name, "member_id", "text")])
    run = await lead.ask((name, {"member_id": "billing", "text": TASK}))
    assert (await Talk(site, "Go", "Bill.", []).ask() == run) == bool(route)
    assert (await routes(site))[0] == route


async def test_a_handoff_that_does_not_happen_is_taken_out_of_the_route(site):
    await site.start()
    talk = Talk(site, "Go")
    await talk.ask(("transfer_to_billing", {}), result="Billing is closed.")
    await talk.ask()
    assert await routes(site) == [[]]


async def test_a_team_that_relays_its_members_words_as_user_messages(site):
    await site.start()
    front, billing = Talk(site, "Go"), Talk(site, "Go", "Bill.", [tool("transfer_to_front")])
    front.messages[0]["name"] = billing.messages[0]["name"] = "user"
    billing.messages.append(user("Over to billing.", name="front"))
    runs = [await front.ask(("transfer_to_billing", {})), await billing.ask(("transfer_to_front", {}))]
    front.messages.append(user("Over to front.", name="billing"))
    assert {*runs, await front.ask()} == {runs[0]}
    assert await routes(site) == [["billing", "front"]]


async def test_a_speaker_whose_name_has_not_been_seen_makes_the_route_unknown(site):
    await site.start()
    writer, critic = Talk(site, "A poem", "Write.", []), Talk(site, "A poem", "Judge.", [])
    writer.messages[0]["name"] = critic.messages[0]["name"] = "user"
    run = await writer.ask(answer=Say("Roses are red."))
    critic.messages.append(user("Roses are red.", name="writer"))
    assert await critic.ask(answer=Say("Too short.")) == run and await routes(site) == [None]
    writer.messages.append(user("Too short.", name="critic"))
    assert await writer.ask() == run and await routes(site) == [["critic"]]


async def test_an_image_from_a_tool_goes_on_with_the_run_and_a_persons_words_do_not(site):
    await site.start()
    talk = Talk(site, "Go", tools=[tool("screenshot")])
    run = await talk.ask(("screenshot", {}))
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
    talk.messages.append(user([{"type": "text", "text": "This is file 1:"}, image]))
    assert await talk.ask(("screenshot", {})) == run
    talk.messages.append(user("Stop, and do something else."))
    assert await talk.ask() != run


@pytest.mark.parametrize(
    ("given", "sent_back"),
    [
        ("look_up:0", None),
        ("call_Zx81QmPa7LwT4kRb", None),
        ("", None),
        (None, "made_up_by_the_client"),
        ("7", "x"),
    ],
    ids=["counted", "always the same", "empty", "missing", "rewritten"],
)
async def test_the_same_question_three_times_with_bad_ids_is_three_runs(site, given, sent_back):
    await site.start()
    for _ in range(3):
        talk = Talk(site, "Same", tools=[tool("look_up")])
        for _ in range(2):
            await talk.ask(answer=calling(given))
            if sent_back:
                talk.messages[-2]["tool_calls"][0]["id"] = talk.messages[-1]["tool_call_id"] = sent_back
        await talk.ask()
    assert await site.sql("SELECT route, calls FROM runs") == [{"route": [], "calls": 3}] * 3


async def test_twins_that_cannot_be_told_apart_are_unknown_and_spoil_no_later_run(site):
    await site.start()
    one, two, later = (Talk(site, "Same", tools=[tool("look_up")]) for _ in range(3))
    runs = {await each.ask(answer=calling("call_0")) for each in (one, two)}
    assert {await each.ask() for each in (one, two)} == runs
    assert await later.ask(answer=calling("call_0")) == await later.ask()
    assert await routes(site) == [None, None, []]


@pytest.mark.parametrize("call_id", ["call_0", None])
@pytest.mark.parametrize("at_once", [False, True])
async def test_equal_loops_each_go_on_with_one_run_up_to_its_cap(either_site, call_id, at_once):
    either_site.policy("acme", limits={"run_calls": 3})
    site = await either_site.start()
    talks, rounds = [Talk(site, "Same", tools=[tool("look_up")]) for _ in range(3)], []
    for _ in range(5):  # the last is a refused request, sent again
        asks = [each.ask(answer=calling(call_id)) for each in talks]
        rounds.append(set(await asyncio.gather(*asks) if at_once else [await each for each in asks]))
    assert rounds[:3] == [rounds[0]] * 3
    assert rounds[3] | rounds[4] <= rounds[0] if at_once else rounds[3] == rounds[4] == rounds[0]
    assert [each.reply.status for each in talks] == [429] * 3
    assert await site.sql("SELECT calls FROM runs") == [{"calls": 3}] * 3


@pytest.mark.parametrize("at_once", [False, True])
async def test_equal_tasks_each_count_toward_the_cap_of_one_run(either_site, at_once):
    either_site.policy("acme", limits={"run_calls": 3})
    site = await either_site.start()
    leads = [Talk(site, "Same", tools=[tool("billing", "task")]) for _ in range(3)]
    for each in leads:
        await each.ask(("billing", {"task": TASK}))
    members, statuses = [Talk(site, TASK, "Bill.", [tool("look_up")]) for _ in leads], []
    for _ in range(3):
        asks = [each.ask(("look_up", {})) for each in members]
        await asyncio.gather(*asks) if at_once else [await each for each in asks]
        statuses.append([each.reply.status for each in members])
    assert statuses == [[200] * 3, [200] * 3, [429] * 3]


async def test_equal_loops_are_told_apart_by_their_earlier_turns(site):
    await site.start()
    talks = [Talk(site, "Yes", tools=[tool("look_up")]) for _ in range(2)]
    for talk, text in zip(talks, ("Mail Ann", "Mail Bob"), strict=True):
        talk.messages[:0] = [{"role": "user", "content": text}, {"role": "assistant", "content": "Sure?"}]
    runs = [await each.ask(answer=calling("call_0")) for each in talks]
    assert [await each.ask() for each in talks] == runs
    assert await routes(site) == [[], []]


async def test_a_call_that_was_abandoned_stops_casting_doubt(site):
    await site.start()
    talks = [Talk(site, "Same", tools=[tool("look_up")]) for _ in range(3)]
    await talks[0].ask(answer=calling("call_0"))
    assert await talks[1].ask(answer=calling("call_0")) == await talks[1].ask()
    await age(site, 301)
    assert await talks[2].ask(answer=calling("call_0")) == await talks[2].ask()
    assert await routes(site) == [None, None, []]


@pytest.mark.parametrize("header", ["x-session-id", "traceparent"])
async def test_twins_are_told_apart_by_their_own_session_or_trace(site, header):
    await site.start()
    headers = [{header: f"00-{digit * 32}-{digit * 16}-01"} for digit in "12"]
    leads = [Talk(site, "Same", tools=[tool("billing", "task")], headers=each) for each in headers]
    runs = [await each.ask(("billing", {"task": TASK})) for each in leads]
    assert [await Talk(site, TASK, "Bill.", [], headers=each).ask() for each in headers[::-1]] == runs[::-1]


async def test_one_agent_called_twice_at_once_is_two_hops_of_one_run(site):
    await site.start()
    lead, tasks = Talk(site, "Go", tools=[tool("billing", "task")]), [TASK, f"{TASK} and April"]
    run = await lead.ask(*[("billing", {"task": each}) for each in tasks])
    assert {await Talk(site, each, "Bill.", []).ask() for each in tasks[::-1]} == {run}
    assert await site.sql("SELECT route, branches FROM runs") == [
        {"route": ["billing", "billing"], "branches": ["/0:0", "/0:1"]}
    ]


async def test_claude_codes_session_is_a_run_for_each_request_with_its_background_agent(site):
    await site.start()
    offered, talks = [tool("Agent", "prompt", "subagent_type")], []
    for session in "ab":
        headers = {"x-claude-code-session-id": session}
        main = Talk(site, "Go", tools=offered, headers=headers)
        run = await main.ask(("Agent", {"prompt": TASK, "subagent_type": "Explore"}), result="Launched.")
        await main.ask()
        talks.append(
            (run, main, Talk(site, TASK, tools=offered, headers=headers | {"x-claude-code-agent-id": "1"}))
        )
    for run, main, helper in talks:
        assert await helper.ask() == run
        main.messages.append(user("<system-reminder>The agent has finished.</system-reminder>"))
        assert await main.ask() == run
    main.messages.append(user("<system-reminder>A file changed.</system-reminder>\nAnd the next?"))
    assert await main.ask() != run
    assert await routes(site) == [["Explore"], ["Explore"], []]


async def test_codexs_turn_is_one_run_even_after_its_history_is_replaced(site):
    await site.start()

    def talk(text, turn, **more):
        headers = {"session-id": "s", "x-codex-turn-metadata": json.dumps({"root_turn_id": turn}), **more}
        return Talk(site, text, tools=[tool("shell")], headers=headers)

    run = await talk("Go", "1").ask(("spawn_agent", {"message": TASK, "agent_type": "explorer"}))
    assert await talk(TASK, "1", **{"x-openai-subagent": "collab_spawn"}).ask() == run
    assert await talk("A summary of the work so far.", "1").ask() == run
    assert await talk("Go", "2").ask() != run
    assert await routes(site) == [["explorer"], []]


async def test_evals_count_unknown_routes_and_do_not_score_them(site):
    await site.start()
    await Talk(site, "Known").hand_over()
    await Talk(site, "Chosen", tools=[]).ask(answer=Say('{"route": "billing"}'))
    remote = Talk(site, "Remote", tools=[tool("billing_agent", "task")])
    await remote.ask(("billing_agent", {"task": TASK}))
    run = await remote.ask()
    assert await routes(site) == [["billing"], None, None]
    labels = site.folder / "labels.jsonl"
    rows = ({"input": each, "expected": ["billing"]} for each in ("Known", "Chosen", "Remote"))
    labels.write_text("\n".join(map(json.dumps, rows)))
    await site.stop()

    report = (await command(site, "eval", "routes", "--labels", labels, "--json")).json
    assert [report[each] for each in ("runs", "scored", "unknown", "accuracy")] == [3, 1, 2, 1]
    assert "route is unknown" in (await command(site, "eval", "routes", "--labels", labels)).out
    assert "(unknown)" in (await command(site, "runs", "show", run)).out


async def test_an_agent_that_a_tool_calls_may_also_be_asked_directly(site):
    await site.start()
    for text in ("One", "Two"):
        run = await Talk(site, text, tools=[tool("billing", "task")]).ask(
            ("billing", {"task": f"{text}: {TASK}"})
        )
        assert await Talk(site, "Where is my invoice?", "Bill.", []).ask() != run
        assert await Talk(site, f"{text}: {TASK}", "Bill.", []).ask() == run


async def test_a_first_agent_never_seen_before_does_not_take_anothers_handoff(site):
    await site.start()
    run = await Talk(site, "Where is my invoice?").ask(("transfer_to_billing", {}))
    assert await Talk(site, "Where is my invoice?", "Another app.", [tool("billing", "matter")]).ask() != run


async def test_a_task_in_doubt_is_not_settled_by_another_runs_request(site):
    await site.start()
    leads = [Talk(site, "Same", tools=[tool("billing", "task")]) for _ in range(4)]

    async def member():
        return await Talk(site, TASK, "Bill.", []).ask()

    runs = [await each.ask(("billing", {"task": TASK})) for each in leads[:2]]
    await member()
    await leads[0].ask()
    runs.append(await leads[2].ask(("billing", {"task": TASK})))
    await member()
    runs.append(await leads[3].ask(("billing", {"task": TASK})))
    assert await member() not in runs  # it is the second's, which is slow
