import asyncio
import json
import threading

import pytest

from sluiceway.policy.end_users import find_or_add_user
from sluiceway.policy.erasure import erase
from sluiceway.redaction import capture
from sluiceway.redaction.masker import Masker
from sluiceway.redaction.messages import raw_message
from sluiceway.redaction.placeholders import PLACEHOLDER
from sluiceway.redaction.redactor import Redactor
from sluiceway.store.errors import StoreUnavailable
from sluiceway.store.store import open_store
from tests.support.environment import files_holding
from tests.support.site import eventually


async def capture_call(redactor, scope, call_id, *parts):
    messages = ([raw_message(scope.keys, each) for each in part] for part in parts)
    await redactor._db.write(redactor.capture(scope, call_id, *messages))


def said(text):
    return {"role": "user", "content": text}


def texts(messages):
    return [PLACEHOLDER.sub("_", json.loads(each["body"])["content"]) for each in messages]


@pytest.fixture
def stored(store, redactor):
    async def read(kind):
        await redactor.flush()
        return await store.warehouse.rows(f"FROM {kind} ORDER BY seq")

    return read


@pytest.fixture
def scanned(monkeypatch):
    """Each message that is masked for storage."""
    seen, for_storage = [], Masker.for_storage

    def noting(self, scope, known, sources):
        kept = for_storage(self, scope, known, sources)
        seen.extend(json.loads(each)["content"] for each in sources)
        return kept

    monkeypatch.setattr(Masker, "for_storage", noting)
    return seen


async def unmasked_bytes(store):
    return [size for (size,) in await store.db.read(lambda tx: tx.all("SELECT length(sealed) FROM unmasked"))]


async def test_a_call_is_stored_masked_with_each_message_once(store, redactor, scope, stored, database_url):
    question, answer = said("My name is Zoe Quill, zoe@example.com"), said("Thanks, Zoe Quill")
    await capture_call(redactor, scope(), "c1", [question], [answer])
    await redactor.flush()
    await capture_call(redactor, scope(), "c2", [question, answer], [answer])
    first, second = messages = await stored("messages")
    assert texts(messages) == ["My name is _, _", "Thanks, _"]
    assert [(each["call_id"], each["request"], each["reply"]) for each in await stored("captures")] == [
        ("c1", [first["digest"]], [second["digest"]]),
        ("c2", [first["digest"], second["digest"]], [second["digest"]]),
    ]
    assert (redactor.queued_bytes, await unmasked_bytes(store)) == (0, [])
    assert files_holding(store.folder, "Quill") == files_holding(store.folder, "Thanks") == []


async def test_a_resent_message_is_neither_sealed_nor_scanned_again(
    store, redactor, scope, scanned, monkeypatch
):
    monkeypatch.setattr(capture, "BATCH_SECONDS", 60)
    long = said("word " * 2000)
    await capture_call(redactor, scope(), "c1", [long], [])
    await capture_call(redactor, scope(), "while it waits", [long, said("two")], [])
    first, second = await unmasked_bytes(store)
    await redactor.flush()
    redactor.forget()
    await capture_call(redactor, scope(), "known only to the database", [long, said("three")], [])
    [third] = await unmasked_bytes(store)
    await redactor.flush()

    assert first > 10_000 > 1000 > max(second, third)
    assert scanned == [long["content"], "two", "three"]


async def test_a_cue_in_a_resent_message_masks_a_new_one_in_another_run_and_process(redactor, scope, stored):
    cue = said("The password is hunter2-blue, " + "and so on " * 300)
    await capture_call(redactor, scope(lasting=False), "c1", [cue], [])
    await redactor.flush()
    redactor.forget()
    await capture_call(redactor, scope(run_id="r2", lasting=False), "c2", [cue, said("hunter2-blue?")], [])

    assert texts(await stored("messages"))[1:] == ["_?"]


async def test_a_long_conversation_lists_all_its_messages_in_short_records(
    redactor, scope, stored, monkeypatch
):
    monkeypatch.setattr(capture, "MEMORY_BYTES", 20_000)  # so that most are read back
    history = [said(f"turn {number}") for number in range(300)]
    requests = [[said(f"It is {end} o'clock."), *history[end // 10 : end]] for end in range(200, 300, 10)]
    for number, request in enumerate(requests):
        await capture_call(redactor, scope(), f"c{number}", request, [])

    bodies = {each["digest"]: json.loads(each["body"]) for each in await stored("messages")}
    assert [[bodies[each] for each in row["request"]] for row in await stored("captures")] == requests
    assert sum(len(row["request"]) for row in await stored("sealed_captures")) < sum(map(len, requests)) / 4


async def test_what_a_dead_process_left_unmasked_is_masked_by_another(store, scope, database_url):
    async with open_store(store.folder, database_url) as dying:
        await capture_call(Redactor(dying), scope(), "c1", [said("I am at zoe@example.com")], [said("Hello")])
    assert files_holding(store.folder, "zoe@") == []

    heir = Redactor(store)
    await heir.start()
    await eventually(lambda: store.warehouse.rows("FROM captures"))
    await heir.close()
    assert texts(await store.warehouse.rows("FROM messages ORDER BY seq")) == ["I am at _", "Hello"]


async def test_an_outage_delays_content_and_loses_none(store, redactor, scope, stored, monkeypatch):
    async def away(_):
        raise StoreUnavailable("away")

    await capture_call(redactor, scope(), "before", [said("one")], [])
    with monkeypatch.context() as outage:
        outage.setattr(store.db, "write", away)
        redactor.snapshot(scope(), "during", 1)
        await redactor.flush()
    await capture_call(redactor, scope(), "after", [said("one"), said("two")], [])

    assert [each["call_id"] for each in await stored("captures")] == ["before", "after"]
    assert (texts(await stored("messages")), len(await stored("snapshots"))) == (["one", "two"], 1)


async def test_one_tenants_hard_text_delays_no_other(store, redactor, scope, monkeypatch):
    may_end, for_storage = threading.Event(), Masker.for_storage

    def slow_for_acme(self, scope, *more):
        assert scope.keys.tenant != "acme" or may_end.wait(30)
        return for_storage(self, scope, *more)

    monkeypatch.setattr(Masker, "for_storage", slow_for_acme)
    await capture_call(redactor, scope(), "hard", [said("word " * 10_000)], [])
    await capture_call(redactor, scope(tenant="globex"), "easy", [said("hello")], [])

    first = await eventually(lambda: store.warehouse.rows("SELECT call_id FROM captures"))
    may_end.set()
    assert first == [{"call_id": "easy"}]


async def test_content_is_stored_without_being_asked_and_at_close(store, scope, stored):
    own = Redactor(store)
    await own.start()
    own.snapshot(scope(), "s1", 1)
    while not await stored("snapshots"):
        await asyncio.sleep(0.01)
    own.snapshot(scope(), "s2", 2)
    await own.close()
    assert [each["body"] for each in await stored("snapshots")] == ["1", "2"]


async def test_a_cancelled_flush_loses_nothing(redactor, scope, stored):
    redactor.snapshot(scope(), "s1", "word " * 100_000)
    flushing = asyncio.create_task(redactor.flush())
    for _ in range(3):
        await asyncio.sleep(0)
    flushing.cancel()
    assert len(await stored("snapshots")) == 1


async def test_each_end_user_has_a_copy_and_an_erased_one_has_none(
    store, redactor, scope, stored, database_url
):
    *users, erased = [await find_or_add_user(store, "acme", name) for name in ("ann", "bo", "cy")]
    await erase(store, "acme", "cy")
    for user_id in (*users, erased):
        await capture_call(redactor, scope(user_id=user_id, run_id=user_id), "c", [said("a@example.com")], [])
    assert [each["user_id"] for each in await stored("messages")] == users
    assert set(await store.db.read(lambda tx: tx.all("SELECT user_id FROM vault"))) == set(zip(users))


async def test_a_purged_message_is_stored_again(store, redactor, scope, stored):
    await capture_call(redactor, scope(), "c1", [said("hello")], [])
    await redactor.flush()
    await store.db.write(lambda tx: tx.run("DELETE FROM records"))
    redactor.forget()
    await capture_call(redactor, scope(), "c2", [said("hello")], [])
    assert len(await stored("messages")) == 1


async def test_capture_none_writes_nothing(redactor, scope, stored):
    assert redactor.capture(scope(capture="none"), "c1", [raw_message(scope().keys, "hello")], []) is None
    redactor.snapshot(scope(capture="none"), "s1", "hello")
    assert await stored("snapshots") == []


async def test_a_run_remembers_across_a_restart_what_only_a_snapshot_showed(store, redactor, scope):
    redactor.snapshot(scope(upstream="allow"), "input", {"full_name": "Zoe Quill"})
    await redactor.declare(scope(upstream="allow"), ["blue heron"])
    await redactor.flush()
    masked = await Redactor(store).mask(scope(upstream="allow"), ["Zoe Quill", "a blue heron"])
    assert PLACEHOLDER.sub("_", masked) == '["_","a _"]'


async def test_one_value_has_one_stored_placeholder_however_it_is_typed(redactor, scope):
    spellings = ["13812345678", "138-1234-5678", "１３８１２３４５６７８", 13812345678]
    assert len(set(json.loads(await redactor.mask(scope(), spellings)))) == 1


async def test_a_placeholder_that_the_model_repeats_is_stored_under_the_other_key(redactor, scope):
    (sent,) = (await redactor.outbound(scope(upstream="mask"), ["a@example.com"])).values
    assert await redactor.mask(scope(), sent) == await redactor.mask(scope(), "a@example.com")
    assert sent not in await redactor.mask(scope(run_id="r2"), f"to {sent}")


async def test_what_cannot_be_read_is_left_out(redactor, scope):
    message = {
        "image_url": {"url": "data:image/png;base64,iVBORw0KGgo="},
        "input_audio": {"data": "UklGRiQa" * 100},
        "input": [[9906, 1917]],
        "encrypted_content": "gAAAAB",
        "block": {"type": "thinking", "signature": "EqQB", "thinking": "Hm."},
        "logprobs": {"content": [{"token": "@example"}]},
        "sizes": [1, 2],
    }
    assert json.loads(await redactor.mask(scope(), message)) == {
        "image_url": {"url": "[34 encoded characters left out]"},
        "input_audio": {"data": "[800 encoded characters left out]"},
        "input": ["[2 numbers left out]"],
        "encrypted_content": "[6 encoded characters left out]",
        "block": {"type": "thinking", "signature": "[4 encoded characters left out]", "thinking": "Hm."},
        "logprobs": "[tokens left out]",
        "sizes": [1, 2],
    }


async def test_a_message_that_cannot_be_masked_waits_alone_for_the_next_process(
    store, scope, database_url, monkeypatch, caplog
):
    for_storage, hard = Masker.for_storage, said("My name is Zoe Quill")

    def fail_on_names(self, scope, known, sources):
        if any(b"My name" in each for each in sources):
            raise RuntimeError(sources)
        return for_storage(self, scope, known, sources)

    async with open_store(store.folder, database_url) as other:
        faulty = Redactor(other)
        await faulty.start()
        with monkeypatch.context() as fault:
            fault.setattr(Masker, "for_storage", fail_on_names)
            await capture_call(faulty, scope(), "c1", [hard], [said("one")])
            await capture_call(faulty, scope(), "c2", [hard, said("two")], [])
            await faulty.close()
    assert texts(await store.warehouse.rows("FROM messages ORDER BY seq")) == ["one", "two"]
    assert faulty.shed == {"acme": 1} and "Quill" not in caplog.text

    mended = Redactor(store)
    await mended.start()
    late = await eventually(lambda: store.warehouse.rows("FROM messages ORDER BY seq OFFSET 2"))
    await mended.close()
    assert (texts(late), len(await store.warehouse.rows("FROM captures"))) == (["My name is _"], 2)


@pytest.mark.parametrize("upstream", ["allow", "reversible"])
async def test_a_doubtful_name_is_masked_where_the_conversation_repeats_it(redactor, scope, stored, upstream):
    first, later = (scope(run_id=run, thread="t", upstream=upstream) for run in ("r1", "r2"))
    await capture_call(redactor, first, "c1", [said("please tell oscar it is late")], [said("inbox/oscar")])
    await capture_call(redactor, later, "c2", [said("ls outbox/oscar")], [])
    await capture_call(redactor, scope(run_id="r3"), "c3", [said("./oscar.py")], [])

    assert texts(await stored("messages")) == [
        "please tell _ it is late",
        "inbox/_",
        "ls outbox/_",
        "./oscar.py",
    ]
    assert not (await redactor.outbound(later, ["./oscar.py"])).changed


async def test_a_doubtful_name_that_can_be_restored_is_stored_masked_after_a_restart(store, redactor, scope):
    await redactor.outbound(scope(thread="t"), ["please tell oscar it is late"])

    assert "oscar" not in await Redactor(store).mask(scope(run_id="r2", thread="t"), "inbox/oscar")
