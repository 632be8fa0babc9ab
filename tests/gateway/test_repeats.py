"""An event that is passed on without being decoded is read as if it had been."""

import json
import random

import pytest

from sluiceway.gateway.http.sse import EventParser
from sluiceway.gateway.llm.chat_decoder import ChatDecoder
from sluiceway.gateway.llm.messages import MessagesDecoder
from sluiceway.gateway.pipeline.repeats import Repeats
from tests.support.upstream import DONE, Raw, chunk

TEXTS = ["We", " ship", "退款", '"', "\\", "\n\n", "", '","x":"', "😀", "{", "}", None, 7]


def choice(delta, reason=None):
    return {"id": "c", "choices": [{"index": 0, "delta": delta, "finish_reason": reason}]}


def block(index, **delta):
    return {"type": "content_block_delta", "index": index, "delta": delta}


CHAT = [
    lambda text: choice({"content": text}),
    lambda text: choice({"content": text}, "stop"),
    lambda text: choice({"content": None, "reasoning_content": text}),
    lambda text: choice({"content": text, "annotations": [{"type": "url_citation"}]}),
    lambda text: choice({"content": text}) | {"usage": {"prompt_tokens": len(str(text))}},
    lambda text: {"content": text} | choice({"content": "same"}),
    lambda text: choice({"tool_calls": [{"index": 0, "function": {"arguments": text}}]}),
    lambda text: choice({"tool_calls": [{"index": 0, "id": "a", "function": {"name": text}}]}),
]
MESSAGES = [
    lambda text: block(0, type="text_delta", text=text),
    lambda text: block(1, type="thinking_delta", thinking=text),
    lambda text: block(1, type="signature_delta", signature=text),
    lambda text: block(2, type="input_json_delta", partial_json=text),
    lambda text: {"type": "ping", "text": text},
]


def read(decoder, stream, *, repeating):
    """Returns the reply, and how many events were not decoded."""
    repeats, skipped = Repeats(), 0
    for event in EventParser().feed(stream):
        if repeating and repeats.take(event.raw):
            skipped += 1
        else:
            decoder.plain = None
            decoder.read_event(json.loads(event.data))
            repeats.expect(event.raw, decoder.plain)
    return (decoder.messages(), decoder.usage, decoder.finish_reason), skipped


@pytest.mark.parametrize(
    ("shapes", "new_decoder"),
    [(CHAT, ChatDecoder), (MESSAGES, lambda: MessagesDecoder({}, issues_id=False, issues_signed=False))],
)
def test_the_reply_is_the_same_either_way(shapes, new_decoder):
    rng, skipped = random.Random(0), 0
    for _ in range(300):
        style = {"ensure_ascii": rng.random() < 0.5, "separators": rng.choice([(",", ":"), (", ", ": ")])}
        events = [shape(text) for shape in rng.choices(shapes, k=4) for text in rng.choices(TEXTS, k=5)]
        if rng.random() < 0.5:
            events = [each | {"obfuscation": "x" * rng.randrange(4)} for each in events]
        stream = "".join(f"data: {json.dumps(each, **style)}\n\n" for each in events).encode()

        reply, count = read(new_decoder(), stream, repeating=True)

        assert reply == read(new_decoder(), stream, repeating=False)[0]
        skipped += count
    assert skipped > 300


def test_openais_padding_does_not_make_an_event_another():
    events = [choice({"content": "a"}) | {"obfuscation": "Zq9"[:size]} for size in (3, 0, 1, 2)]
    stream = "".join(f"data: {json.dumps(each, separators=(',', ':'))}\n\n" for each in events).encode()

    (messages, *_), skipped = read(ChatDecoder(), stream, repeating=True)

    assert (messages[0]["content"], skipped) == ("aaaa", 3)


def test_repeats_are_taken_up_again_after_an_event_that_differs():
    events = [choice({"content": "a"}) | {"created": second} for second in (1, 1, 2, 2, 2)]
    stream = "".join(f"data: {json.dumps(each)}\n\n" for each in events).encode()

    (messages, *_), skipped = read(ChatDecoder(), stream, repeating=True)

    assert (messages[0]["content"], skipped) == ("aaaaa", 3)


def test_a_key_that_is_written_with_an_escape_is_not_taken_for_another():
    event = b'data: {"content":"%b","choices":[{"delta":{"c\\u006fntent":"a"}}]}\n\n'

    (messages, *_), _ = read(ChatDecoder(), event % b"a" + event % b"b", repeating=True)

    assert messages[0]["content"] == "aa"


async def test_a_text_that_is_not_utf_8_is_relayed_and_the_rest_is_kept(site, upstream):
    await site.start()
    sent = [chunk({"content": each}) for each in ("One", " two", "@@", " four")]
    sent[2] = sent[2].replace(b"@@", b"\xff")
    upstream.script(Raw([*sent, chunk(finish="stop"), DONE]))

    reply = await site.chat(body={"stream": True})

    assert reply.raw.startswith(b"".join(sent))
    assert "One two\ufffd four" in str(await site.sql("FROM messages"))
