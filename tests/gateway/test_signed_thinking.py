"""Anthropic accepts a thinking block back only as it signed it."""

import hashlib
import json

import anthropic
import pytest

from tests.support.upstream import Raw, Say, json_reply, sse

EMAIL = "ann@example.com"


def signature(text):
    return hashlib.sha256(text.encode()).hexdigest()


def think(received):
    """Quotes the request, and makes up an address that masking would change."""
    messages = received.body["messages"]
    if len(messages) > 1:
        block = messages[1]["content"][0]
        is_valid = block["signature"] == signature(block["thinking"])
        return Say("Done.") if is_valid else json_reply({"error": {"message": "Invalid signature"}}, 400)
    said = messages[0]["content"]
    text = f"They said: {said}. Support is at help@acme.example."
    head = {"id": "msg_1", "type": "message", "role": "assistant", "model": "m"}
    head |= {"usage": {"input_tokens": 9, "output_tokens": 9}}
    block = {"type": "thinking", "thinking": text, "signature": signature(text)}
    answer = {"type": "text", "text": said}
    if not received.body.get("stream"):
        return json_reply(head | {"content": [block, answer]})
    deltas = [{"type": "thinking_delta", "thinking": text[at : at + 40]} for at in range(0, len(text), 40)]
    deltas.append({"type": "signature_delta", "signature": block["signature"]})
    events = [
        ("message_start", {"message": head | {"content": []}}),
        ("content_block_start", {"index": 0, "content_block": block | {"thinking": "", "signature": ""}}),
        *(("content_block_delta", {"index": 0, "delta": delta}) for delta in deltas),
        ("content_block_stop", {"index": 0}),
        ("content_block_start", {"index": 1, "content_block": answer}),
        ("content_block_stop", {"index": 1}),
        ("message_stop", {}),
    ]
    return Raw([sse({"type": kind, **fields}, kind) for kind, fields in events])


async def send(site, *turns, stream=False, key="acme-key"):
    messages = [{"role": ("user", "assistant")[n % 2], "content": each} for n, each in enumerate(turns)]
    request, client = {"model": "fast", "max_tokens": 100, "messages": messages}, site.anthropic(key)
    if not stream:
        return (await client.messages.create(**request)).content
    async with client.messages.stream(**request) as events:
        return (await events.get_final_message()).content


@pytest.mark.parametrize("mode", ["allow", "mask", "reversible", "block"])
async def test_thinking_returns_with_a_valid_signature(site, upstream, mode):
    site.policy("acme", pii={"upstream": mode})
    await site.start()
    upstream.answer = think

    for stream in (False, True):
        said = f"Hello {stream}" if mode == "block" else f"I am {EMAIL} {stream}"
        thought, answer = await send(site, said, stream=stream)
        [done] = await send(site, said, [thought, answer], "Go on.", stream=stream)

        assert done.text == "Done."
        assert (answer.text == said) == (mode != "mask")
    assert any(EMAIL.encode() in each.raw for each in upstream.requests) == (mode == "allow")
    stored = json.dumps(await site.sql("SELECT body FROM messages"))
    assert "They said" in stored and "@" not in stored


async def test_a_signature_carries_no_other_text_past_the_masking(site, upstream):
    for tenant in ("acme", "globex"):
        site.policy(tenant, pii={"upstream": "reversible"})
    await site.start()
    upstream.answer = think
    thought = (await send(site, "Hello"))[0].to_dict()
    upstream.requests.clear()

    for key, block in (("acme-key", thought | {"thinking": EMAIL}), ("globex-key", thought)):
        with pytest.raises(anthropic.BadRequestError, match="Invalid signature"):
            await send(site, "Hello", [block], "Go on.", key=key)
    await send(site, "Hello", [thought | {"note": EMAIL}], "Go on.")

    assert [b"@" in each.raw for each in upstream.requests] == [False, False, True]
    assert EMAIL.encode() not in upstream.requests[2].raw
