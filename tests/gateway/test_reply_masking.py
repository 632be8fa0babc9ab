"""`pii.reply: mask`, and earlier turns that go upstream unchanged, through the official clients."""

import json
import threading

import anthropic
import pytest

from sluiceway.redaction.detector import Detector
from sluiceway.redaction.placeholders import PLACEHOLDER
from tests.gateway.test_masking import ANN, BO, PROTOCOLS, ask, placeholders
from tests.support.upstream import DONE, Raw, Say, chunk, json_reply, sse

THOUGHT = {"type": "thinking", "thinking": f"I could name {BO} here.", "signature": "c2ln"}


async def start(site, **pii):
    for tenant in ("acme", "globex"):
        site.policy(tenant, pii={"reply": "mask", **pii})
    await site.start()


@pytest.mark.parametrize("protocol", PROTOCOLS)
async def test_what_the_model_writes_is_masked_and_the_callers_own_returns(site, upstream, protocol):
    await start(site, upstream="reversible")
    replies = []
    for stream, piece in [(False, 5), (True, 1), (True, 7), (True, 200)]:

        def answer(received, piece=piece):
            own = placeholders(received)[0]
            said = f"Write to {own}, or to Sarah Connor at {BO} if it is late."
            return Say(said, [("send", {"to": own, "phone": 4155550132, "cc": BO})], piece=piece)

        upstream.script(answer)
        replies.append(await ask(site, protocol, f"I am at {ANN}", stream))

    assert replies == replies[:1] * 4
    assert PLACEHOLDER.sub("_", str(replies[0])) == str(
        (f"Write to {ANN}, or to _ at _ if it is late.", {"to": ANN, "phone": "_", "cc": "_"})
    )


@pytest.mark.parametrize("stream", [False, True])
async def test_a_long_reply_is_scanned_off_the_event_loop(site, upstream, monkeypatch, stream):
    await start(site, capture="none")
    on_loop, find, said = [], Detector.find, f"Write to {BO}. " + "It is late. " * 3000

    def watched(self, text, **options):
        on_loop.append(len(text) * (threading.current_thread() is threading.main_thread()))
        return find(self, text, **options)

    monkeypatch.setattr(Detector, "find", watched)
    upstream.script(Say(said, [("send", {})], piece=len(said)))
    reply = await ask(site, "chat", "Hello", stream)

    assert PLACEHOLDER.sub("_", reply[0]) == said.replace(BO, "_")
    assert max(on_loop) < 1000


async def test_log_probabilities_go_and_ids_and_the_models_name_stay(site, upstream):
    await start(site)
    logprobs = {"content": [{"token": "bo", "logprob": 0}]}
    choice = {"index": 0, "message": {"role": "assistant", "content": BO}, "logprobs": logprobs}
    upstream.script(json_reply({"id": "13812345678", "model": "Oscar", "choices": [choice]}))

    reply = (await site.chat()).json

    assert (reply["id"], reply["model"], reply["choices"][0]["logprobs"]) == ("13812345678", "Oscar", None)
    assert PLACEHOLDER.fullmatch(reply["choices"][0]["message"]["content"])


@pytest.mark.parametrize("stream", [False, True])
async def test_a_reply_that_cannot_be_masked_is_withheld_and_still_charged(
    site, upstream, monkeypatch, stream
):
    await start(site)
    find = Detector.find
    monkeypatch.setattr(Detector, "find", lambda self, text, **_: 1 / 0 if BO in text else find(self, text))
    upstream.script(Say(f"It is in the post, so write to {BO} if it is late."))

    reply = await site.chat(body={"stream": stream})

    assert b"masking_failed" in reply.raw and b"example" not in reply.raw
    assert [row["cost_usd"] > 0 for row in await site.sql("SELECT cost_usd FROM calls")] == [True]


async def test_reasoning_is_masked_too(site, upstream):
    await start(site)
    pieces = [chunk({"reasoning_content": each}) for each in ("Ask bo@exam", "ple.com")]
    upstream.script(Raw([*pieces, chunk({"content": "Done"}, "stop"), DONE]))

    assert b"exam" not in (await site.chat(body={"stream": True})).raw


def thinking_reply(stream):
    message = {
        "id": "m",
        "type": "message",
        "role": "assistant",
        "usage": {"input_tokens": 1, "output_tokens": 1},
    }
    if not stream:
        return json_reply(message | {"content": [THOUGHT]})
    deltas = [{"type": f"{key}_delta", key: THOUGHT[key]} for key in ("thinking", "signature")]
    events = [
        {"type": "message_start", "message": message | {"content": []}},
        {
            "type": "content_block_start",
            "index": 0,
            "content_block": THOUGHT | {"thinking": "", "signature": ""},
        },
        *({"type": "content_block_delta", "index": 0, "delta": delta} for delta in deltas),
        {"type": "content_block_stop", "index": 0},
        {"type": "message_stop"},
    ]
    return Raw([sse(event, event["type"]) for event in events])


@pytest.mark.parametrize("mode", ["allow", "reversible"])
@pytest.mark.parametrize("stream", [False, True])
async def test_signed_thinking_is_withheld_and_returns_to_the_provider_whole(site, upstream, mode, stream):
    await start(site, upstream=mode)
    upstream.script(thinking_reply(stream))
    history, request = [{"role": "user", "content": "Hi"}], {"model": "fast", "max_tokens": 99}
    if stream:
        async with site.anthropic().messages.stream(messages=history, **request) as events:
            reply = await events.get_final_message()
    else:
        reply = await site.anthropic().messages.create(messages=history, **request)
    history += [{"role": "assistant", "content": reply.content}, {"role": "user", "content": "Go on"}]

    await site.anthropic().messages.create(messages=history, **request)

    assert reply.content[0].thinking == ""
    assert upstream.requests[1].body["messages"][1]["content"] == [THOUGHT]
    with pytest.raises(anthropic.BadRequestError, match="another tenant's"):
        await site.anthropic("globex-key").messages.create(messages=history, **request)


@pytest.mark.parametrize(
    ("path", "key"), [("chat/completions", "messages"), ("responses", "input"), ("messages", "messages")]
)
async def test_an_earlier_turn_goes_out_unchanged_after_a_restart(site, upstream, path, key):
    site.policy("acme", pii={"upstream": "mask"})
    texts = ["Where is the parcel for blue heron?", "Looking.", '{"customer_name": "blue heron"}']
    history = [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(texts)]
    for length in (1, 3):
        await site.start()
        body = {key: history[:length], "model": "fast", "metadata": {"turn": f"n{length}"}}
        assert (await site.request("POST", f"/v1/{path}", body | {"max_tokens": 9})).status == 200
        await site.stop()

    first, second = (each.body[key] for each in upstream.requests)
    assert second[:1] == first == history[:1] and "heron" not in second[2]["content"]


async def test_agents_with_peoples_names_stay_as_they_are(site, upstream):
    await start(site, upstream="mask")
    schema = {"type": "object", "properties": {"to": {"enum": ["Alice", "oscar"]}}}
    tools = [{"type": "function", "function": {"name": "alice", "parameters": schema}}]
    upstream.script(Say(tools=[("alice", {"agent": "oscar"})]))

    reply = await site.chat(body={"tools": tools})

    assert upstream.requests[0].body["tools"] == tools
    called = reply.json["choices"][0]["message"]["tool_calls"][0]["function"]
    assert (called["name"], json.loads(called["arguments"])) == ("alice", {"agent": "oscar"})
