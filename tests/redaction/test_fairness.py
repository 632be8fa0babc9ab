"""What a call costs follows what is new in it, and one tenant's text keeps no other waiting."""

import asyncio
import json
import threading

import pytest
from msgspec.structs import replace

from sluiceway.redaction import capture, masker, threads, vault
from sluiceway.redaction.detector import Detector
from sluiceway.redaction.history import Turns
from sluiceway.redaction.messages import raw_message
from sluiceway.redaction.placeholders import PLACEHOLDER
from sluiceway.redaction.redactor import Redactor
from tests.support.site import eventually

LONG = "the parcel is late " * 1000


@pytest.fixture
def counted(monkeypatch):
    """Notes what a function returns, each time that it is called."""

    def count(holder, name):
        results, original = [], getattr(holder, name)
        monkeypatch.setattr(holder, name, lambda *a, **k: results.append(original(*a, **k)) or results[-1])
        return results

    return count


@pytest.fixture
def scanned(monkeypatch):
    seen, find = [], Detector.find
    monkeypatch.setattr(Detector, "find", lambda self, text, **k: seen.append(text) or find(self, text, **k))
    return seen


async def test_a_tenants_large_texts_hold_up_neither_others_nor_its_own_small_ones(
    redactor, scope, monkeypatch
):
    begun, may_end, find = [], threading.Event(), Detector.find

    def stuck_on_large(self, text, **options):
        if not text.startswith("large"):
            return find(self, text, **options)
        begun.append(text)
        assert may_end.wait(30)
        return []

    monkeypatch.setattr(Detector, "find", stuck_on_large)
    texts = [f"large {n} {LONG * 20}" for n in range(threads.THREADS + 1)]
    first, *rest = [asyncio.create_task(redactor.outbound(scope(), [text])) for text in texts]
    try:
        await eventually(lambda: begun)
        first.cancel()  # its thread goes on, so it keeps the tenant's turn
        for tenant, text in (("globex", LONG), ("globex", LONG * 20), ("acme", LONG)):
            await asyncio.wait_for(redactor.outbound(scope(tenant=tenant), [text]), 20)
        assert len(begun) == 1
    finally:
        may_end.set()
    await asyncio.gather(*rest)


async def test_a_short_text_that_proves_slow_leaves_the_event_loop(redactor, scope, monkeypatch, counted):
    await redactor.outbound(scope(), ["4111 1111 1111 1111"])
    monkeypatch.setattr(threads, "INLINE_SECONDS", -1)
    waits = counted(masker, "may_wait")
    out = await redactor.outbound(scope(), ["4111 1111 1111 1111, again"])
    assert (waits, PLACEHOLDER.sub("_", out.values[0])) == ([False, True], "_, again")


@pytest.mark.parametrize("mode", ["mask", "reversible"])
@pytest.mark.parametrize("later", [{}, {"run_id": "r2"}])
async def test_many_values_cost_the_next_call_nothing(redactor, scope, counted, database_url, mode, later):
    mine, addresses = {"upstream": mode, "thread": "t"}, [f"user{n}@example.com" for n in range(300)]
    sent = (await redactor.outbound(scope(**mine), addresses)).values
    reads, learnt = counted(vault.Memories, "read"), counted(vault.Known, "learn")

    out = await redactor.outbound(scope(**mine | later), ["hi"])

    assert ([vault.size_of(news) for news in reads], learnt) == ([0], [])
    assert mode == "mask" or out.restorer.text(sent[7]) == addresses[7]


async def test_many_values_are_recalled_off_the_event_loop(store, redactor, scope, counted, database_url):
    values = [f"zq{n}vx" for n in range(300)]
    await redactor.declare(scope(), values)
    scans, restarted = counted(vault.Memories, "scan"), Redactor(store)
    assert all(map(PLACEHOLDER.fullmatch, (await restarted.outbound(scope(), values)).values)) and scans

    await (heir := Redactor(store)).start()
    heir.snapshot(scope(), "s1", values)
    await heir.close()
    [row] = await store.warehouse.rows("FROM snapshots")
    assert len(PLACEHOLDER.findall(row["body"])) == len(values)


async def test_what_another_replica_adds_or_retention_takes_is_noticed(store, redactor, scope, database_url):
    other = Redactor(store)
    await redactor.outbound(scope(), ["a@example.com"])
    await redactor.restorer(scope())
    (theirs,) = (await other.outbound(scope(), ["b@example.com"])).values
    assert (await redactor.restorer(scope())).text(theirs) == "b@example.com"

    await store.db.write(lambda tx: tx.run("DELETE FROM vault"))
    (newer,) = (await other.outbound(scope(), ["c@example.com"])).values
    assert (await redactor.restorer(scope())).value([theirs, newer]) == [theirs, "c@example.com"]


@pytest.mark.parametrize(("seconds", "most"), [(60, vault.MOST_ROWS), (0, vault.FIRST_ROWS)])
async def test_many_values_are_written_a_few_at_a_time_and_fewer_while_writes_are_slow(
    store, redactor, scope, monkeypatch, seconds, most
):
    sizes, write_rows = [], vault.write_rows

    def noting(tx, keys, rows, turns=()):
        sizes.append(len(rows))
        write_rows(tx, keys, rows, turns)

    monkeypatch.setattr(vault, "write_rows", noting)
    monkeypatch.setattr(vault, "WRITE_SECONDS", seconds)
    redactor.snapshot(scope(upstream="allow"), "s1", [f"user{n}@example.com" for n in range(500)])
    await redactor.flush()
    assert (sum(sizes), max(sizes)) == (500, most if store.db.has_one_writer else vault.ROWS_AT_ONCE)


async def test_calls_get_a_turn_between_many_tenants_batches(store, redactor, scope, monkeypatch):
    turns, masked_in = [0], []
    monkeypatch.setattr(capture, "BUSY_SECONDS", 0)
    monkeypatch.setattr(
        masker.Masker, "for_storage", lambda *_: masked_in.append(turns[0]) or [masker.Kept("1")]
    )
    tenants = [await store.keyring.of(f"t{number}") for number in range(30)]
    for keys in tenants:
        redactor.snapshot(replace(scope(), keys=keys), "s1", 1)
    while len(masked_in) < len(tenants):
        await asyncio.sleep(0)
        turns[0] += 1
    assert max(map(masked_in.count, masked_in)) <= capture.TENANTS_AT_ONCE


async def test_a_turn_reads_only_the_last_turns_row(redactor, scope, counted):
    messages, reads = [], counted(vault, "read_places")
    for turn in range(20):
        messages.append(f"Question {turn}")
        replies = [range(at, at + 1) for at in range(1, len(messages), 2)]
        await redactor.outbound(scope(), messages, Turns(replies, len(messages)))
        messages.append(f"Answer {turn}")
    assert max(map(len, reads)) == 1


@pytest.mark.parametrize(
    "text", [f"{LONG} a@example.com", json.dumps([{"note": LONG, "to": "a@example.com"}])]
)
async def test_text_that_went_upstream_is_not_scanned_again_for_capture(
    store, redactor, scope, scanned, text
):
    await redactor.outbound(scope(), [text])
    scanned.clear()
    message = raw_message(scope().keys, {"role": "tool", "content": text})
    await store.db.write(redactor.capture(scope(), "c1", [message], []))
    await redactor.flush()

    [row] = await store.warehouse.rows("FROM messages")
    assert sum(map(len, scanned)) < 100 and "[EMAIL_s" in row["body"] and "example" not in row["body"]


async def test_long_messages_push_no_scans_out(store, scope, scanned, monkeypatch):
    monkeypatch.setattr(masker, "SCANS_BYTES", 50_000)
    monkeypatch.setattr(masker, "SENT_BYTES", 0)
    redactor, history = Redactor(store), [f"user{n}@example.com {LONG}" for n in range(20)]
    first = await redactor.outbound(scope(), history)
    scanned.clear()
    assert ((await redactor.outbound(scope(), history)).values, scanned) == (first.values, [])
