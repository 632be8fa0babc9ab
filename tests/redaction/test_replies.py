import json
import random

import pytest

from benchmarks.pii_scores import support_chat
from sluiceway.redaction.detector import Detector
from sluiceway.redaction.placeholders import PLACEHOLDER
from sluiceway.redaction.settings import OwnPattern
from sluiceway.store.errors import Refusal
from tests.redaction.test_detection import CASES, HARMLESS, plain

TEXTS = [
    *(plain(marked) for _, marked in CASES),
    *HARMLESS,
    *(row["text"] for row in support_chat("seen")),
    "the note is in name,phone\nann lee,4155550132\nbo,4155550133\n\n",
    "| Name | Note | Mobile |\n|--|--|--|\n| Cher | it is in the post now | 5550132 |\nok\n",
    'password: "the cat is on the mat now"',
    "the heron of the blue lake is here",
    "case 12 of the year is closed",
    '{"note": "it is in the post now", "first_name": "ann"}',
]


@pytest.fixture
async def masker(redactor, scope):
    async def make(*asked, **settings):
        mine = scope(reply="mask", **settings)
        return await redactor.reply_filter(mine, await redactor.outbound(mine, list(asked)))

    return make


def streamed(masker, pieces, json_source=False):
    stream = masker.stream(json_source)
    return "".join(map(stream.feed, pieces)) + stream.flush()


@pytest.mark.parametrize("seed", range(3))
async def test_a_stream_is_masked_as_the_whole_text_is_however_it_is_cut(redactor, scope, masker, seed):
    rng = random.Random(seed)
    patterns = [(), (), (OwnPattern(name="CASE", regex=r"case \d+ of the year"),)][seed]
    await redactor.declare(scope(), ["heron of the blue lake"][:seed])
    replies = await masker(patterns=patterns)
    for text in TEXTS:
        text = rng.choice([" ", "\n", ". "]).join([text, *rng.choices(TEXTS, k=rng.randrange(2))])
        cuts = sorted(rng.choices(range(len(text)), k=len(text) // 4))
        pieces = [text[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True)]
        assert streamed(replies, pieces) == replies.text(text)


async def test_a_nul_does_not_end_a_streamed_table(masker):
    text = "surname,note\nng,a\0b\n" + "okafor,it is on the way to you\n" * 40
    assert "okafor" not in streamed(await masker(), text.splitlines(keepends=True))


async def test_a_stream_lets_text_go_at_each_pause(masker):
    stream = (await masker()).stream()
    assert stream.feed("Your parcel is on the way, so write to c@exa") == "Your parcel is on the "
    sent = stream.feed("mple.com if it does not come")
    assert PLACEHOLDER.sub("_", sent) == "way, so write to _ if it "
    assert stream.flush() == "does not come"
    assert stream.feed("您的包裹已经发出，预计明天下午送达") == "您的包裹已经发出，"
    assert (await masker()).stream().feed("word " * 100).startswith("word " * 40)


async def test_the_callers_own_values_return_and_no_others(redactor, scope, masker):
    (sent,) = (await redactor.outbound(scope(), ["a@example.com"])).values
    said = f"Write to {sent} or {sent[1:-1]} or a@example.com, and not to c@example.com"
    replies = await masker("a@example.com")
    assert replies.text(said) == streamed(replies, said)
    assert PLACEHOLDER.sub("_", replies.text(said)) == (
        "Write to a@example.com or a@example.com or a@example.com, and not to _"
    )
    assert "example" not in (await masker("a@example.com", upstream="allow")).text(said)


@pytest.mark.parametrize("upstream", ["reversible", "mask", "block"])
async def test_what_went_upstream_readable_comes_back_readable(masker, upstream):
    replies = await masker(["ref\n4155550177", {"path": "/home/oscar"}, "an annual fee"], upstream=upstream)
    said = "Call me on 4155550177 or call me on 4155550178. Please tell Oscar, and please tell Ann it is late"
    assert replies.text(said) == streamed(replies, said)
    assert PLACEHOLDER.sub("_", replies.text(said)) == (
        "Call me on 4155550177 or call me on _. Please tell Oscar, and please tell _ it is late"
    )


async def test_an_echo_comes_back_as_it_was_sent(redactor, scope):
    for number, text in enumerate(text for text in TEXTS if not text.startswith("{")):
        mine = scope(reply="mask", run_id=f"r{number}")
        sent = await redactor.outbound(mine, [text])
        assert (await redactor.reply_filter(mine, sent)).text(f"Noted: {sent.values[0]}") == f"Noted: {text}"


async def test_tool_arguments_are_read_by_their_keys_and_stay_json(masker):
    given = json.dumps({"note": "it is in the post now", "phone": 4155550132, "qty": 2})
    masked = json.loads(streamed(await masker(), given, json_source=True))
    assert PLACEHOLDER.fullmatch(masked.pop("phone")) and masked == {
        "note": "it is in the post now",
        "qty": 2,
    }


async def test_a_failing_detector_lets_nothing_through(masker, monkeypatch):
    replies = await masker()
    stream = replies.stream()
    monkeypatch.setattr(Detector, "find", lambda *_, **__: 1 / 0)
    for attempt in (replies.text, replies.value, stream.feed):
        with pytest.raises(Refusal, match="the reply was withheld"):
            attempt("Write to c@example.com if it does not come")
    assert stream.flush() == ""
