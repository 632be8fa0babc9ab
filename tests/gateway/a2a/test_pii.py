"""The tenant's PII mode, on the way to an agent and back."""

import base64
import json

import pytest
from a2a.types import GetTaskRequest, Part

from sluiceway.redaction.placeholders import PLACEHOLDER
from tests.support.a2a_agents import answer_of, asking, collect, task_of
from tests.support.upstream import Say, json_reply

EMAIL, PHONE = "ann@example.com", "13812345678"
TEXT = f"请联系{EMAIL}谢谢"


async def in_pieces(turn):
    await turn.answer(turn.text, piece=4)


@pytest.fixture
def reversible(site):
    site.policy("acme", pii={"upstream": "reversible"})


@pytest.mark.parametrize(
    ("path", "parts_key", "parts"),
    [
        (
            "/message:send",
            "parts",
            [{"data": {"phone": PHONE}}, {"url": f"https://x.test/?to={EMAIL}", "filename": f"{EMAIL} .pdf"}],
        ),
        (
            "/v1/message:send",
            "content",
            [{"data": {"data": {"phone": PHONE}}}, {"file": {"name": EMAIL, "fileWithBytes": PHONE + "0"}}],
        ),
    ],
)
async def test_no_part_and_no_metadata_carries_a_value_to_the_agent(site, upstream, path, parts_key, parts):
    upstream.answer = lambda _: json_reply({"message": {"parts": [{"text": "Hi"}]}})
    site.configure(agents={"help": {"url": upstream.origin}})
    site.policy("acme", pii={"upstream": "mask"})
    await site.start()
    noted = {"metadata": {"a": EMAIL, "threadId": EMAIL}}
    message = {"messageId": "1", parts_key: [{"text": TEXT} | noted, *parts]}
    body = {
        "message": message | {"metadata": {EMAIL: [PHONE]}, "novel": EMAIL},
        "metadata": {"userId": EMAIL},
        "configuration": {"novel": EMAIL} | noted,
    }
    assert (await site.request("POST", f"/a2a/help{path}", body)).status == 200
    sent = json.dumps(upstream.requests[-1].body, ensure_ascii=False)
    assert EMAIL not in sent and PHONE not in sent.replace(f'"fileWithBytes": "{PHONE}0"', "")
    assert "请联系[EMAIL_" in sent and ("fileWithBytes" not in sent or f'"{PHONE}0"' in sent)


async def test_a_text_file_is_masked_and_any_other_passes(town, site, dialect):
    agent = await town.agent("help")
    site.policy("acme", pii={"upstream": "mask"})
    await site.start()
    request = asking("See these")
    request.message.parts.extend(
        Part(raw=TEXT.encode(), media_type=kind) for kind in ("text/csv", "image/png")
    )
    await collect((await town.client("help", dialect)).send_message(request))
    _, text, image = agent.turns[0].context.message.parts
    assert text.raw.decode().startswith("请联系[EMAIL_") and image.raw == TEXT.encode()


async def test_a_text_file_that_is_not_utf8_is_refused(town, site, reversible):
    agent = await town.agent("help")
    await site.start()
    part = {"raw": base64.b64encode(TEXT.encode("gbk")).decode(), "mediaType": "text/csv"}
    reply = await town.send(
        "help", params={"message": {"messageId": "1", "role": "ROLE_USER", "parts": [part]}}
    )
    assert reply.status == 403 and b"UTF-8" in reply.raw and agent.paths == []


async def test_block_refuses_before_the_agent(town, site):
    agent = await town.agent("help")
    site.policy("acme", pii={"upstream": "block"})
    await site.start()
    reply = await town.send("help", params={"metadata": {"to": EMAIL}})
    assert reply.status == 403 and EMAIL.encode() not in reply.raw and agent.paths == []


async def test_a_placeholder_split_across_appended_chunks_is_restored_live_and_later(
    town, site, dialect, reversible
):
    agent = await town.agent("help", in_pieces)
    await site.start()
    events = await collect((await town.client("help", dialect, streaming=True)).send_message(asking(TEXT)))
    assert "".join(part.text for each in events for part in each.artifact_update.artifact.parts) == TEXT
    assert EMAIL not in agent.turns[0].text
    in_another_run = await town.client("help", dialect, run="later")
    assert answer_of(await in_another_run.get_task(GetTaskRequest(id=events[0].task.id))) == TEXT


async def test_half_a_placeholder_is_flushed_before_the_last_event(town, site, dialect, reversible):
    async def breaks_off(turn):
        await turn.add_artifact([Part(text=turn.text[:9])], artifact_id="a")
        await turn.complete()

    await town.agent("help", breaks_off)
    await site.start()
    events = await collect((await town.client("help", dialect, streaming=True)).send_message(asking(TEXT)))
    updates = [each.artifact_update for each in events[1:-1]]
    assert [(each.artifact.parts[0].text, each.append) for each in updates] == [
        ("请联系", False),
        ("[EMAIL", True),
    ]
    assert {(each.task_id, each.artifact.artifact_id) for each in updates} == {(events[0].task.id, "a")}


@pytest.mark.parametrize("context", [None, "t1"])
async def test_a_later_turn_and_a_list_restore_only_for_the_key_that_supplied(
    town, site, reversible, context
):
    async def repeats_the_first(turn):
        await turn.answer(agent.turns[0].text, piece=4)

    agent = await town.agent("help", repeats_the_first)
    site.policy("globex", pii={"upstream": "reversible"})
    await site.start()
    first = task_of(await town.send("help", TEXT, fields={"contextId": context} if context else {}))
    again = {"fields": {"contextId": first["contextId"]}}
    assert answer_of(task_of(await town.send("help", **again))) == TEXT
    listed = (await town.rpc("help", "ListTasks", {"includeArtifacts": True})).json["result"]["tasks"]
    assert [answer_of(each) for each in listed] == [TEXT, TEXT]
    for key in ("acme-ops", "globex-key"):
        assert answer_of(task_of(await town.send("help", key=key, **again))) == agent.turns[0].text


async def test_nothing_raw_reaches_the_model_or_the_disk(town, site, upstream, reversible):
    async def asks_a_model(turn):
        reply = await site.chat(turn.text, key=turn.token)
        await turn.answer(reply.json["choices"][0]["message"]["content"] + f" 电话{PHONE}", piece=4)

    upstream.answer = lambda received: Say(received.body["messages"][0]["content"])
    await town.agent("help", asks_a_model)
    await site.start()
    events = (await town.send("help", TEXT, method="SendStreamingMessage")).events
    parts = [each["result"]["artifactUpdate"]["artifact"]["parts"][0] for each in events[1:-1]]
    assert "".join(part["text"] for part in parts) == f"{TEXT} 电话{PHONE}"
    assert EMAIL.encode() not in upstream.requests[0].raw
    captured = str(await site.sql("FROM messages"))
    assert "电话[PHONE_" in captured and "请联系[EMAIL_" in captured
    await site.stop()
    stored = b"".join(each.read_bytes() for each in site.data.rglob("*") if each.is_file())
    assert EMAIL.encode() not in stored and PHONE.encode() not in stored


async def test_an_agents_answer_is_masked_as_it_streams_and_when_it_is_fetched(town, site, dialect):
    await town.agent("help", in_pieces)
    site.policy("acme", pii={"reply": "mask"})
    await site.start()
    client = await town.client("help", dialect, streaming=True)
    events = await collect(client.send_message(asking(TEXT)))
    streamed = "".join(part.text for each in events for part in each.artifact_update.artifact.parts)
    stored = answer_of(await client.get_task(GetTaskRequest(id=events[0].task.id)))
    assert stored == streamed and PLACEHOLDER.sub("_", stored) == "请联系_谢谢"
