"""Images, speech, transcripts, moderation and ranking: what goes upstream, and what is charged."""

import base64
import io
import os
import wave
from decimal import Decimal

import openai
import pytest

from tests.support.storing import form_of
from tests.support.upstream import Raw, json_reply, sse

PICTURE = base64.b64encode(os.urandom(3000)).decode()
USAGE = {
    "input_tokens": 300,
    "input_tokens_details": {"image_tokens": 200, "text_tokens": 100},
    "output_tokens": 1000,
    "total_tokens": 1300,
}
AUDIO = Raw([b"ID3", b"data: \xff\xfe"], content_type="audio/mpeg")


def recording(seconds):
    with wave.open(content := io.BytesIO(), "wb") as sound:
        sound.setparams((1, 1, 8000, 0, "NONE", ""))
        sound.writeframes(bytes(8000 * seconds))
    return "call.wav", content.getvalue()


def drawn(number=1, **fields):
    return json_reply({"created": 1, "data": [{"b64_json": PICTURE}] * number, **fields})


@pytest.fixture
def site(site):
    site.configure(
        models={
            "sketch": {"upstream": "main", "model": "flux", "price": {"per_image": 0.04}},
            "rank": {"upstream": "main", "price": {"per_search": 0.002}},
        }
    )
    site.policy("acme", budget={"day": 20})
    return site


async def costs(site):
    await site.assert_books_balance()
    assert await site.sql("FROM audit WHERE action = 'hold_exceeded'") == []
    return [each["cost_usd"] for each in await site.calls("cost_usd")]


def dollars(*amounts):
    return list(map(Decimal, amounts))


async def test_images_are_charged_by_the_token_or_by_the_piece(site, upstream):
    images = (await site.start()).openai().images
    done = {"type": "image_generation.completed", "b64_json": PICTURE, "usage": USAGE}
    stream = Raw([sse({"type": "image_generation.partial_image", "b64_json": PICTURE}), sse(done)])
    upstream.script(drawn(usage=USAGE), drawn(usage=USAGE), stream, drawn(2), json_reply({"error": {}}, 400))
    await images.generate(model="gpt-image-1", prompt="A cat", user="ann")
    pictures = [("a.png", b"\x89PNG\r\n--1", "image/png"), ("b.webp", b"RIFF", "image/webp")]
    await images.edit(model="gpt-image-1.5", prompt="加一顶帽子", image=pictures, n=1)
    events = await images.generate(model="gpt-image-1", prompt="A cat", stream=True, partial_images=1)
    assert len([each async for each in events]) == 2
    await images.generate(model="sketch", prompt="A cat", n=3)
    with pytest.raises(openai.BadRequestError):
        await images.generate(model="sketch", prompt="Something refused")
    assert upstream.requests[0].body["user"] != "ann" and upstream.requests[3].body["model"] == "flux"
    sent = form_of(upstream.requests[1])
    assert [value for name, value in sent if name == "image[]"] == [(n, t, data) for n, data, t in pictures]
    assert dict(sent)["prompt"] == "加一顶帽子"
    assert await costs(site) == dollars("0.0425", "0.0341", "0.0425", "0.08", "0")


@pytest.mark.parametrize(
    ("path", "body", "code"),
    [
        ("images/generations", {"model": "sketch", "n": 600}, "budget_exceeded"),
        ("images/generations", {"model": "gpt-image-1", "quality": "max"}, "cost_unbounded"),
        ("images/generations", {"model": "unknown"}, "price_unknown"),
        ("images/generations", {"model": "sketch", "n": "9"}, "invalid_request"),
        ("images/generations", {"model": "sketch", "N": 9}, "invalid_request"),
        ("images/generations", {"prompt": "A cat"}, "invalid_request"),
        ("audio/transcriptions", {"model": "whisper-1", "file_url": "https://a.example/b"}, "cost_unbounded"),
        ("embeddings", {"model": "sketch", "input": "Hi"}, "price_unknown"),
    ],
)
async def test_what_a_budget_cannot_cover_is_not_sent(site, upstream, path, body, code):
    reply = await (await site.start()).request("POST", f"/v1/{path}", body)
    assert (reply.json["error"]["code"], upstream.requests) == (code, [])


async def test_speech_is_relayed_as_it_comes_and_charged(site, upstream):
    speech = (await site.start()).openai().audio.speech
    done = {"type": "speech.audio.done", "usage": {"input_tokens": 10, "output_tokens": 100}}
    upstream.script(AUDIO, Raw([sse({"type": "speech.audio.delta", "audio": "AAAA"}), sse(done)]))
    spoken = await speech.create(model="tts-1", voice="alloy", input="你好" * 50)
    assert (spoken.content, spoken.response.headers["content-type"]) == (b"ID3data: \xff\xfe", "audio/mpeg")
    await speech.create(model="gpt-4o-mini-tts", voice="alloy", input="Hello there.", stream_format="sse")
    assert await costs(site) == dollars("0.0015", "0.001206")


async def test_a_transcript_is_charged_in_every_format(site, upstream):
    create, file = (await site.start()).openai().audio.transcriptions.create, recording(30)
    timed = json_reply({"text": "你好", "usage": {"type": "duration", "seconds": 30}})
    tokens = {"input_tokens": 500, "input_token_details": {"audio_tokens": 400}, "output_tokens": 10}
    events = [
        {"type": "transcript.text.delta", "delta": "Hi"},
        {"type": "transcript.text.done", "usage": tokens},
    ]
    cues = b"1\n00:00:00,000 --> 00:00:29,500\nHi\n"
    upstream.script(timed, timed, Raw([cues], content_type="text/plain"), Raw(map(sse, events)))
    both = ["word", "segment"]
    await create(model="whisper-1", file=file, response_format="verbose_json", timestamp_granularities=both)
    assert await create(model="whisper-1", file=file, response_format="text") == "你好\n"
    assert await create(model="whisper-1", file=file, response_format="srt") == cues.decode()
    assert len([each async for each in await create(model="gpt-4o-transcribe", file=file, stream=True)]) == 2
    sent = form_of(upstream.requests[0])
    assert [value for name, value in sent if name == "timestamp_granularities[]"] == both
    assert await costs(site) == dollars("0.003", "0.003", "0.003", "0.00275")


async def test_an_upload_is_sent_whole_again_to_the_next_upstream(site, upstream):
    site.configure(
        upstreams={"spare": site.config["upstreams"]["main"]},
        models={"whisper-1": {"upstream": {"main": 1, "spare": 0}}},
    )
    client, file = (await site.start()).openai("globex-key"), recording(60)
    upstream.script(json_reply({}, 503), json_reply({"text": "Hi"}))
    await client.audio.transcriptions.create(model="whisper-1", file=file)
    assert [dict(form_of(each))["file"][2] for each in upstream.requests] == [file[1]] * 2
    assert (await site.calls("cost_usd, usage_source"))[1] == {
        "cost_usd": Decimal("0.006"),
        "usage_source": "estimated",
    }


async def test_moderation_is_free_and_ranking_is_charged(site, upstream):
    await site.start()
    ranked = {"results": [{"index": 0, "relevance_score": 1}]}
    upstream.script(
        json_reply({"id": "modr-1", "model": "omni-moderation-latest", "results": []}),
        json_reply(ranked | {"meta": {"billed_units": {"search_units": 1}}}),
        json_reply(ranked | {"usage": {"total_tokens": 30}}),
    )
    await site.openai().moderations.create(input="Hello")
    for path, model in (("/v2/rerank", "rank"), ("/rerank", "fast")):
        body = {"model": model, "query": "cats", "documents": ["a cat", {"text": "a dog"}]}
        assert (await site.request("POST", path, body)).json["results"] == ranked["results"]
    assert await costs(site) == dollars("0", "0.002", "0.00003")


async def test_text_is_masked_and_what_cannot_be_is_refused(site, upstream):
    site.policy("acme", pii={"upstream": "mask"})
    site.policy("globex", pii={"upstream": "reversible", "reply": "mask"})
    await site.start()
    masking, restoring, text = site.openai(), site.openai("globex-key"), "Write to ann@example.com"
    upstream.script(
        AUDIO, drawn(), lambda got: json_reply({"results": [{"document": got.body["documents"][0]}]})
    )
    await masking.audio.speech.create(model="tts-1", voice="Jennifer", input=text)
    assert (await restoring.images.generate(model="sketch", prompt="A cat")).data[0].b64_json == PICTURE
    body = {"model": "rank", "query": text, "documents": [{"text": text}]}
    assert text in (await site.request("POST", "/v1/rerank", body, key="globex-key")).raw.decode()
    with pytest.raises(openai.PermissionDeniedError, match="cannot be put back"):
        await restoring.audio.speech.create(model="tts-1", voice="alloy", input=text)
    with pytest.raises(openai.PermissionDeniedError, match="cannot be checked"):
        await masking.audio.transcriptions.create(model="whisper-1", file=recording(1))
    with pytest.raises(openai.PermissionDeniedError, match=r"pii\.reply"):
        await restoring.audio.transcriptions.create(
            model="whisper-1", file=recording(1), response_format="srt"
        )
    assert len(upstream.requests) == 3 and not any(b"ann@" in each.raw for each in upstream.requests)
    assert upstream.requests[0].body["voice"] == "Jennifer"


async def test_the_model_that_writes_an_svg_is_charged_too(site, upstream):
    site.policy("acme")
    await site.start()
    for author in (None, "gpt-4o", "unlisted"):
        written = author and {"model": author, "input_tokens": 1000, "output_tokens": 1000}
        upstream.script(drawn(usage=USAGE, svg_usage=written))
        await site.openai().images.generate(model="gpt-image-1", prompt="A boat", output_format="svg")

    alone, with_author, unpriced = await costs(site)
    assert (with_author - alone, unpriced) == (Decimal("0.0125"), None)
