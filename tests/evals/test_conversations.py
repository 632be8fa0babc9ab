"""A turn is played, matched, labelled and compared with the turns before it."""

import sys

import pytest

from sluiceway.evals.labels.files import read_labels
from sluiceway.evals.labels.stored import labelled_inputs
from sluiceway.evals.scoring.routes import score_routes
from sluiceway.evals.selection import Selection
from tests.evals.desk import by_last_keyword, command, conversation, supervisor, write_rows
from tests.support.upstream import Say

ONE = conversation("1", ("billing?", "billing"), ("是的", "billing"), ("shipping too", "shipping"))
TWO = conversation("2", ("refunds?", "refunds"), ("是的", "refunds"))
INTERLEAVED = [ONE[0], TWO[0], ONE[1], TWO[1], ONE[2]]


@pytest.fixture(autouse=True)
def support(site, upstream):
    (site.folder / "policies" / "globex.yaml").unlink()
    site.configure(graphs={"support": supervisor(final=True)})
    upstream.answer = by_last_keyword


async def say(site, thread, text):
    reply = await site.request("POST", "/v1/runs", {"graph": "support", "input": text, "thread": thread})
    return reply.json["id"]


def turns(report):
    return {each["key"]["turn"]: (each["exact"]["right"], each["exact"]["of"]) for each in report["turns"]}


async def test_a_batch_plays_each_conversation_on_a_thread_of_its_own(site):
    file = write_rows(site, [*INTERLEAVED, {"input": "是的", "expected": ["shipping"]}])

    report = (await command(site, "eval", "run", file, "--json")).json

    assert turns(report) == {"first turn": (2, 3), "follow-up": (2, 2), "change of topic": (1, 1)}
    assert (report["labels"]["unmatched"], report["labels"]["repeated"]) == (0, 0)
    assert await site.sql("SELECT count(DISTINCT thread) AS n, bool_and(is_eval) AS ours FROM runs") == [
        {"n": 2, "ours": True}
    ]


async def test_conversations_that_begin_alike_are_both_scored(site):
    greeting = ("billing?", "billing")
    rows = [*conversation("1", greeting, ("yes", "billing")), *conversation("2", greeting, ("ok", "billing"))]

    report = (await command(site, "eval", "run", write_rows(site, rows), "--json")).json

    assert (report["scored"], report["accuracy"], report["labels"]["repeated"]) == (4, 1, 0)


async def test_with_no_member_to_answer_the_files_replies_stand_in(site, upstream):
    file = write_rows(site, [TWO[0] | {"reply": "要退款吗？"}, TWO[1]])

    done = await command(site, "eval", "run", file, "--router-only", "--min-accuracy", "1")

    said = [each["content"] for each in upstream.requests[-1].body["messages"] if each["role"] != "system"]
    assert (done.code, said) == (0, ["refunds?", "要退款吗？", "是的"])


async def test_a_resume_plays_a_broken_conversation_again_from_its_start(site, upstream):
    def silent_on_shipping(received):
        return Say("") if "shipping too" in str(received.body) else by_last_keyword(received)

    file, upstream.answer = write_rows(site, INTERLEAVED), silent_on_shipping
    broken = await command(site, "eval", "run", file, "--batch", "b", "--min-accuracy", "0.5")
    upstream.answer = by_last_keyword
    mended = await command(site, "eval", "run", file, "--batch", "b", "--resume", "--json")

    assert (broken.code, "Something failed in 1 run" in broken.err) == (1, True)
    assert (mended.json["batch"]["earlier"], mended.json["batch"]["ran"]) == (2, 3)
    assert (mended.json["runs"], mended.json["accuracy"]) == (5, 1)


@pytest.mark.parametrize("path", ["threads", "history kept by the client", "an unchanged app"])
async def test_a_label_finds_the_recorded_turn_with_the_same_earlier_inputs(site, path):
    await site.start()
    for rows in ONE, TWO:
        messages = []
        for row in rows:
            messages.append({"role": "user", "content": row["input"]})
            body = {"model": "graph/support", "messages": messages}
            if path == "threads":
                await say(site, row["thread"], row["input"])
            elif path == "an unchanged app":
                tags = {
                    "x-sluiceway-run": f"{row['thread']}-{len(messages)}",
                    "x-sluiceway-route": row["expected"][0],
                }
                await site.request("POST", "/v1/chat/completions", body | {"model": "fast"}, headers=tags)
            else:
                assert (await site.request("POST", "/v1/chat/completions", body)).status == 200
            messages.append({"role": "assistant", "content": "Shall I?"})
    padded = [row | {"input": f" {row['input']}\xa0"} for row in INTERLEAVED]
    unseen = conversation("3", ("shipping?", "shipping"), ("是的", "shipping"))

    report = await score_routes(
        site.gateway.store, read_labels(site.folder / write_rows(site, padded + unseen))
    )

    assert (report.scored, report.accuracy, report.labels.unmatched_lines) == (5, 1, [6, 7])
    assert [each.exact.of for each in report.turns] == [2, 2, 1]


@pytest.mark.parametrize("mark", ["", "\n[photo]"])
@pytest.mark.parametrize("thread", [{}, {"x-sluiceway-thread": "t"}])
async def test_labels_find_a_turn_with_a_photo_and_those_after_it(site, upstream, thread, mark):
    upstream.answer = Say("Shall I?")
    await site.start()
    photo, messages = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}, []
    for content in [{"type": "text", "text": "shipping?"}, photo], [photo], "refunds?":
        messages.append({"role": "user", "content": content})
        body = {"model": "graph/support", "messages": messages[-1:] if thread else messages}
        assert (await site.request("POST", "/v1/chat/completions", body, headers=thread)).status == 200
        messages.append({"role": "assistant", "content": "Shall I?"})
    rows = conversation(
        "1", (f"shipping?{mark}", "shipping"), ("[photo]", "shipping"), ("refunds?", "refunds")
    )

    report = await score_routes(site.gateway.store, read_labels(site.folder / write_rows(site, rows)))

    assert (report.scored, report.labels.unmatched) == (3, 0)


async def test_labellers_and_a_router_get_the_earlier_turns_of_that_conversation_masked(site):
    await site.start()
    await say(site, "1", "billing, for ann@example.com")
    await say(site, "2", "refunds?")
    last = await say(site, "1", "是的")
    await site.sql("FROM snapshots")

    shown = await command(site, "eval", "label", "--limit", 1, stdin="y\n")
    rows = await labelled_inputs(site.gateway.store, Selection(is_eval=False))

    assert ("billing, for" in shown.out, "ann@" in shown.out, "refunds?" in shown.out) == (True, False, False)
    assert [(row.reply, row.labelled, row.thread) for row in rows] == [
        ("Shall I?", False, last),
        (None, True, last),
    ]
    assert "ann@" not in rows[0].input


async def test_a_model_that_labels_is_sent_the_conversation(site, upstream):
    await site.start()
    for thread, text in ("1", "billing?"), ("2", "refunds?"), ("1", "是的"):
        await say(site, thread, text)
    await site.sql("FROM snapshots")
    upstream.answer = Say(tools=[("label", {"route": ["billing"]})])

    await command(site, "eval", "propose", "--model", "fast", "--limit", 1)

    assert [each["content"] for each in upstream.requests[-1].body["messages"][1:]] == [
        "billing?",
        "Shall I?",
        "是的",
    ]


ASKING = """
from sluiceway import Context, Graph, Text, node

@node(writes="output")
async def ask(input: str, ctx: Context) -> str:
    return f"Billed {await ctx.ask('Which order?')}."

billing = Graph(Text, ask)
"""


@pytest.mark.parametrize(("answer", "right"), [("billing", 2), ("refunds", 1)])
async def test_the_row_after_a_question_answers_it(site, upstream, monkeypatch, answer, right):
    monkeypatch.setattr(sys, "path", list(sys.path))
    (site.folder / f"asks_{answer}.py").write_text(ASKING)
    graph = supervisor(final=True)
    graph["supervisor"]["members"]["billing"] = {"python": f"asks_{answer}:billing", "final": True}
    site.configure(graphs={"support": graph})
    rows = conversation("1", ("billing?", "billing"), ("A1234", answer), ("shipping too", "shipping"))
    file = write_rows(site, rows)

    report = (await command(site, "eval", "run", file, "--batch", "b", "--json")).json
    again = (await command(site, "eval", "run", file, "--batch", "b", "--resume", "--json")).json

    assert "Billed A1234." in str(upstream.requests[-2].body)
    assert (report["scored"], report["exact"]["right"]) == (2, right)
    assert (report["batch"]["paused"], report["labels"]["unmatched"], again["batch"]["ran"]) == (0, 0, 0)


async def test_a_thread_column_that_leaves_runs_unscored_is_named(site):
    await site.start()
    rows = conversation("a note", ("shipping?", "shipping"), ("refunds?", "refunds"))
    for number, row in enumerate(rows):
        await say(site, f"t{number}", row["input"])

    done = await command(site, "eval", "routes", "--labels", write_rows(site, rows))

    assert "Of those, read as turns of a conversation: 1. Rows that share a `thread`" in done.out
