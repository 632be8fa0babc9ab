import asyncio
import copy
import json
import random
import threading
from urllib.parse import quote

import pytest

from sluiceway.redaction import masker
from sluiceway.redaction.detector import Detector
from sluiceway.redaction.known import FEW
from sluiceway.redaction.placeholders import PLACEHOLDER
from sluiceway.redaction.redactor import Redactor
from sluiceway.redaction.settings import OwnPattern
from sluiceway.store.errors import Refusal
from tests.support.stored_text import places_showing


@pytest.fixture
def scans(monkeypatch):
    """Each text that reaches the detector, with the thread that it came on."""
    seen, find = [], Detector.find

    def watched(self, text, **options):
        spans = find(self, text, **options)
        seen.append((text, threading.current_thread()))
        return spans

    monkeypatch.setattr(Detector, "find", watched)
    return seen


async def test_each_value_has_one_placeholder_and_comes_back(redactor, scope):
    values = ["a@example.com", "b@example.com", "a@example.com"]
    out = await redactor.outbound(scope(), values)
    first, second, third = out.values
    assert out.changed and first == third != second and PLACEHOLDER.fullmatch(first)
    assert out.restorer.value(out.values) == values


async def test_clean_values_pass_untouched(redactor, scope):
    values = ["Where is order 1234?", {"qty": 2.50}, '{ "a" : 1e3 }', None]
    out = await redactor.outbound(scope(), values)
    assert (out.values, out.changed, out.restorer) == (values, False, None)


async def test_a_value_is_hidden_in_every_kind_of_place_and_inputs_are_kept(redactor, scope):
    values = [
        "Has Zoë Quill paid?",
        {"rows": [{"Zoë Quill": 13812345678}]},
        json.dumps({"full_name": "Zoë Quill", "price": 1.10, "more": json.dumps(["zoë quill"])}),
    ]
    before = copy.deepcopy(values)
    out = await redactor.outbound(scope(upstream="mask"), values)
    assert values == before and out.restorer is None
    assert "uill" not in str(out.values) and "138" not in str(out.values)
    assert PLACEHOLDER.fullmatch(json.loads(json.loads(out.values[2])["more"])[0])


async def test_block_names_the_types_and_not_the_values(redactor, scope):
    with pytest.raises(Refusal) as refused:
        await redactor.outbound(scope(upstream="block"), ["a@example.com 13812345678"])
    error = refused.value
    assert (error.status, error.code, error.rule) == (403, "pii_blocked", "pii.upstream")
    assert "(EMAIL, PHONE)" in error.message and "example" not in error.message
    assert not (await redactor.outbound(scope(upstream="block"), ["hello"])).changed


async def test_a_failing_detector_refuses_and_quotes_nothing(redactor, scope, monkeypatch, caplog):
    def fail(self, text, **options):
        raise RuntimeError(text)

    monkeypatch.setattr(Detector, "find", fail)
    for attempt in (redactor.outbound(scope(), ["a@example.com"]), redactor.mask(scope(), "a@example.com")):
        with pytest.raises(Refusal) as refused:
            await attempt
        assert (refused.value.status, refused.value.code) == (500, "masking_failed")
        assert refused.value.__suppress_context__
    assert "RuntimeError" in caplog.text and "example" not in caplog.text


async def test_placeholders_differ_by_tenant_and_from_stored_ones_but_not_by_run(redactor, scope):
    async def sent(**where):
        return (await redactor.outbound(scope(**where), ["a@example.com"])).values[0]

    stored = json.loads(await redactor.mask(scope(), "a@example.com"))
    assert await sent() == await sent(run_id="r2", key="ops")
    assert len({await sent(), await sent(tenant="globex"), stored}) == 3
    assert (await redactor.restorer(scope())).text(stored) == stored


async def test_only_the_supplier_gets_a_value_back_even_after_a_restart(store, redactor, scope, database_url):
    mine = {"user_id": "u1", "thread": "t1"}
    (placeholder,) = (await redactor.outbound(scope(**mine), ["a@example.com"])).values

    for process in (redactor, Redactor(store)):

        async def restored(process=process, **changes):
            out = await process.outbound(scope(**{**mine, **changes}), [placeholder])
            assert out.values == [placeholder]
            return out.restorer and out.restorer.text(placeholder)

        assert (
            await restored() == await restored(run_id="r2") == await restored(thread=None) == "a@example.com"
        )
        for stranger in ({"tenant": "globex"}, {"key": "ops"}, {"user_id": "u2"}, {"user_id": None}):
            assert await restored(**stranger) is None
        assert await restored(run_id="r3", thread="t2") is None
        assert await restored(run_id="t1", thread=None) is None
    assert places_showing(store.folder, "a@example.com") == []


async def test_the_id_of_a_lone_call_can_be_reused(store, redactor, scope):
    (placeholder,) = (await redactor.outbound(scope(lasting=False), ["a@example.com"])).values
    assert (await Redactor(store).restorer(scope())).text(placeholder) == "a@example.com"


async def test_an_erased_value_is_gone(store, redactor, scope):
    await redactor.outbound(scope(user_id="u1"), ["my name is blue heron"])
    await store.db.write(lambda tx: tx.run("DELETE FROM vault WHERE tenant = 'acme' AND user_id = 'u1'"))
    redactor.forget()
    out = await redactor.outbound(scope(user_id="u1"), ["blue heron"])
    assert (out.changed, out.restorer) == (False, None)


@pytest.mark.parametrize("mode", ["mask", "reversible"])
async def test_a_known_value_stays_masked_in_its_run_alone(store, redactor, scope, mode):
    later = ["/Quill/ will call from 5550132; see /WILL QUILL/ or /Will/ or /Quillon/."]
    assert not (await redactor.outbound(scope(upstream=mode), later)).changed
    await redactor.outbound(scope(upstream=mode), ["My name is Will Quill. Phone: 555-0132"])
    for process in (redactor, Redactor(store)):
        (masked,) = (await process.outbound(scope(upstream=mode), later)).values
        assert PLACEHOLDER.sub("_", masked) == "/_/ will call from _; see /_/ or /_/ or /Quillon/."
    assert not (await redactor.outbound(scope(upstream=mode, run_id="r2"), later)).changed
    assert not (await redactor.outbound(scope(upstream=mode, tenant="globex"), later)).changed


@pytest.mark.parametrize("others", [0, 2 * FEW])
async def test_declared_values_are_masked_but_given_to_nobody(store, redactor, scope, others):
    await redactor.declare(
        scope(), ["blue heron", "阿明", "A-77", " ", *(f"filler{n}" for n in range(others))]
    )
    restarted = Redactor(store)
    assert await restarted.restorer(scope()) is None
    out = await restarted.outbound(scope(), ["Blue Heron问阿明要了A-77, not A-778"])
    assert PLACEHOLDER.sub("_", out.values[0]) == "_问_要了_, not A-778"


async def test_parallel_branches_share_what_they_learn(redactor, scope):
    names = [f"Zoe Quill{letter}" for letter in "abcdefgh"]
    await asyncio.gather(
        *(redactor.outbound(scope(), [f"My name is {name}." + " " * 20_000]) for name in names)
    )
    assert "Quill" not in str((await redactor.outbound(scope(), names)).values)


async def test_a_resent_history_is_scanned_once_for_each_tenant_and_settings(redactor, scope, scans):
    history = []
    for turn in range(50):
        history.append(f"Turn {turn}: write to user{turn}@example.com")
        await redactor.outbound(scope(), history)
    assert [text for text, _ in scans] == history
    assert redactor.hits == {("acme", "EMAIL"): 50}
    assert not (await redactor.outbound(scope(run_id="r2", entities=("PHONE",)), history[:1])).changed
    await redactor.outbound(scope(tenant="globex"), history[:1])
    assert len(scans) == 52


async def test_a_large_text_is_scanned_off_the_event_loop(redactor, scope, scans):
    await redactor.outbound(scope(), ["word " * 100_000])
    assert [thread is threading.current_thread() for _, thread in scans] == [False]


async def test_inline_media_is_not_damaged(redactor, scope):
    image = "data:image/png;base64," + "iVBOR/13812345678+AKIAIOSFODNN7EXAMPLE/" * 20
    assert not (await redactor.outbound(scope(), [{"url": image}])).changed


async def test_a_tenants_pattern_stays_inside_one_string(redactor, scope):
    greedy = scope(patterns=(OwnPattern(name="NOTE", regex="(?s)^note:.*"),))
    out = await redactor.outbound(greedy, [["note: one", "two", "note: three"]])
    assert [PLACEHOLDER.sub("_", each) for each in out.values[0]] == ["_", "two", "_"]


async def test_half_of_a_surrogate_pair_in_tool_arguments_is_no_failure(redactor, scope):
    out = await redactor.outbound(scope(), [r'{"note": "\ud83d a@example.com"}'])
    assert PLACEHOLDER.sub("_", json.loads(out.values[0])["note"]) == "\ud83d _"


PIECES = [
    "a@example.com",
    "１３８１２３４５６７８",
    'Zoe "Z" \\Quill',
    "[",
    "[EMAIL_",
    "]",
    "你好",
    "\n",
    '"',
    "plain",
]


@pytest.mark.parametrize("seed", range(25))
async def test_the_round_trip_holds_at_every_split(redactor, scope, seed):
    rng = random.Random(seed)
    await redactor.declare(scope(), [PIECES[2]])
    text = " ".join([*rng.choices(PIECES, k=6), rng.choice(PIECES[:3]), rng.choice(PIECES)])
    out = await redactor.outbound(scope(), [text])
    (masked,) = out.values
    assert not any(value in masked for value in PIECES[:3])
    for source, read in ((masked, str), (json.dumps(masked), json.loads)):
        splits = [[source[:at], source[at:]] for at in range(len(source) + 1)]
        for pieces in (*splits, list(source)):
            stream = out.restorer.stream(json_source=read is json.loads)
            assert read("".join(map(stream.feed, pieces)) + stream.flush()) == text
    assert out.restorer.text(masked) == json.loads(out.restorer.json_text(json.dumps(masked))) == text
    assert json.loads(out.restorer.value({"arguments": json.dumps([masked])})["arguments"]) == [text]


@pytest.mark.parametrize(
    ("alter", "expected"),
    [
        (lambda p: p[1:-1], "a+b@example.com"),
        (lambda p: p[:-1], "[a+b@example.com"),
        (lambda p: f"[see {p[1:-1]}]", "[see a+b@example.com]"),
        (lambda p: p.replace("_", r"\_"), "a+b@example.com"),
        (lambda p: rf"\{p[:-1]}\]".replace("_", r"\_"), "a+b@example.com"),
        (lambda p: rf"C:\{p}\mail", r"C:\a+b@example.com\mail"),
        (lambda p: f"?to={quote(p)}&x", "?to=a%2Bb%40example.com&x"),
        (lambda p: f"&#91;{p[1:-1]}&#93;", "a+b@example.com"),
        (lambda p: f"【{p[1:-1]}】{p}", "a+b@example.com" * 2),
    ],
)
async def test_an_altered_placeholder_is_restored_at_every_split(redactor, scope, alter, expected):
    out = await redactor.outbound(scope(), ["a+b@example.com"])
    said = alter(out.values[0])
    assert out.restorer.text(said) == expected
    for source, read in ((said, str), (json.dumps(said, ensure_ascii=False), json.loads)):
        for pieces in (*([source[:at], source[at:]] for at in range(len(source))), list(source)):
            stream = out.restorer.stream(json_source=read is json.loads)
            assert read("".join(map(stream.feed, pieces)) + stream.flush()) == expected
    assert out.values[0][-18:-1] not in await redactor.mask(scope(), said)


async def test_a_stream_holds_back_only_what_may_become_a_placeholder(redactor, scope):
    out = await redactor.outbound(scope(), ["a@example.com"])
    stream = out.restorer.stream()
    assert stream.feed("see [1] and [PHONE_") == "see [1] and [PHONE_"
    assert stream.feed("or [EM") == "or "
    assert stream.feed("U] " + out.values[0]) == "[EMU] a@example.com"
    assert stream.feed(out.values[0][:12]) == ""
    assert (stream.flush(), stream.flush()) == (out.values[0][:12], "")


async def test_a_cached_message_is_masked_by_what_its_own_run_knows(redactor, scope):
    mention = "Open docs/Quill.pdf and docs/Vance.pdf"
    for run, name, readable in (
        ("r1", "Zoe Quill", "Vance"),
        ("r2", "Zoe Quill", "Vance"),
        ("r3", "Ada Vance", "Quill"),
    ):
        out = await redactor.outbound(scope(run_id=run), [f"My name is {name}.", mention])
        assert [each for each in ("Quill", "Vance") if each in out.values[1]] == [readable]


async def test_a_flood_of_short_conversations_pushes_no_history_out(store, scope, scans, monkeypatch):
    monkeypatch.setattr(masker, "SCANS_BYTES", 20_000)
    redactor, history = Redactor(store), [f"Turn {turn}" for turn in range(10)]
    await redactor.outbound(scope(), history)
    for number in range(100):
        await redactor.outbound(scope(), [f"Question {number}"])
    scans.clear()
    await redactor.outbound(scope(), history)
    assert not scans
