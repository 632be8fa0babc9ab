import asyncio
import gc
import json
import socket
import sys
import tracemalloc
import urllib.error
import urllib.request
import weakref
from collections import UserDict

import pytest

from sluiceway.gateway.http import memory, wire
from sluiceway.gateway.http.memory import BodyMemory, Reservation
from sluiceway.gateway.pipeline.state import CallState
from sluiceway.redaction.leaves import replaced
from sluiceway.store.errors import Refusal
from tests.support.faults import BUDGET, FaultSite
from tests.support.site import HELLO, eventually
from tests.support.upstream import DONE, Raw, Say, chunk, json_reply

MB = 2**20
PHOTO = [{"type": "image_url", "image_url": {"url": "data:image/png;base64," + "A" * 5 * MB}}]
LARGE = json.dumps({"model": "fast", "messages": [{"role": "user", "content": PHOTO}]}).encode()


@pytest.fixture
async def small(site, monkeypatch):
    """A tenant's large requests have 36 MB, and nobody waits for long."""
    monkeypatch.setattr(memory, "WAIT_SECONDS", 0.05)
    site.configure(max_body=10 * MB, max_in_flight=69 * MB)
    for tenant in "acme", "globex":
        site.policy(tenant, pii={"capture": "none"})
    return await site.start()


async def filled(site, tenant="acme", size=35 * MB):
    await (taken := Reservation(site.gateway.server.memory, tenant)).resize(size)
    return taken


def large_copies():
    """How many blocks of over a megabyte the gateway has made since tracing began, and still has."""
    places = [each.traceback[0].filename for each in tracemalloc.take_snapshot().traces if each.size > MB]
    return sum("/gateway/" in each and "/tests/" not in each for each in places)


async def begin(site, path, sent, length, key="acme-key"):
    reader, writer = await asyncio.open_connection("127.0.0.1", int(site.url.rpartition(":")[2]))
    head = (
        f"POST {path} HTTP/1.1\r\nhost: x\r\nauthorization: Bearer {key}\r\ncontent-length: {length}\r\n\r\n"
    )
    writer.write(head.encode() + sent)
    return reader, writer


async def test_large_requests_leave_room_for_small_ones_and_for_other_tenants(small):
    answer = asyncio.Event()

    async def slowly(received):
        await answer.wait()
        return Say("Seen.")

    small.upstream.script(*[slowly] * 7)
    held = [asyncio.create_task(small.chat(PHOTO)) for _ in range(7)]
    await eventually(lambda: small.upstream.open_requests == 7)

    refused = await small.chat(PHOTO)
    assert (refused.status, refused.headers["retry-after"]) == (429, "2")
    assert "max_in_flight" in refused.json["error"]["message"]
    assert (await small.chat()).status == (await small.chat(PHOTO, key="globex-key")).status == 200
    answer.set()
    assert {each.status for each in await asyncio.gather(*held)} == {200}
    assert small.upstream.requests[0].body["messages"][0]["content"] == PHOTO
    await eventually(lambda: small.gateway.server.memory.total == 0)


async def test_a_request_waits_for_memory(small, monkeypatch):
    monkeypatch.setattr(memory, "WAIT_SECONDS", 30)
    taken, call = await filled(small), asyncio.create_task(small.chat(PHOTO))
    await eventually(lambda: small.gateway.server.memory.is_wanted)
    taken.release()
    assert (await call).status == 200


@pytest.mark.parametrize("sdk", ["openai", "anthropic"])
async def test_the_sdks_hear_the_refusal_and_retry_it(small, sdk):
    taken, heard = await filled(small), []
    client = getattr(small, sdk)().with_options(max_retries=1)

    async def note(response):
        heard.append(response.status_code)
        response.headers["retry-after-ms"] = "1"
        taken.release()

    client._client.event_hooks["response"].append(note)
    create = (client.chat.completions if sdk == "openai" else client.messages).create
    await create(model="fast", max_tokens=9, messages=[{"role": "user", "content": "Hi" + " " * 5 * MB}])
    assert heard == [429, 200]


@pytest.mark.parametrize("is_chunked", [False, True])
@pytest.mark.parametrize(
    "address",
    [
        "POST /v1/chat/completions",
        "POST /v1/images/generations",
        "POST /a2a/any",
        "POST /mcp/any",
        "PUT /v1/state/a/b",
        "POST /v1/langgraph/put",
        "POST /v1/runs",
        "POST /v1/feedback",
    ],
)
async def test_a_client_that_sends_all_and_then_closes_hears_the_refusal(small, address, is_chunked):
    await filled(small)
    method, path = address.split()
    data = iter([LARGE]) if is_chunked else LARGE
    request = urllib.request.Request(small.url + path, data, small.headers(), method=method)
    with pytest.raises(urllib.error.HTTPError) as refused:
        await asyncio.to_thread(urllib.request.urlopen, request)
    with refused.value as reply:
        assert b"max_in_flight" in reply.read()
    assert small.gateway.server.memory.total == 35 * MB


@pytest.mark.slow
async def test_a_stalled_sender_gives_way_to_one_that_waits(small, monkeypatch):
    monkeypatch.setattr(memory, "WAIT_SECONDS", 30)
    monkeypatch.setattr(wire, "GRACE_SECONDS", 0)
    await filled(small, size=25 * MB)
    reader, writer = await begin(small, "/v1/chat/completions", b" " * 263_000, 10 * MB)
    await eventually(lambda: small.gateway.server.memory.total == 35 * MB)
    waiting = asyncio.create_task(small.chat(PHOTO))
    await eventually(lambda: small.gateway.server.memory.is_wanted)
    assert b" 408 " in await reader.readline()
    assert (await waiting).status == 200
    writer.close()


async def test_those_without_a_key_get_little_and_only_for_what_they_have_sent(small):
    held = small.gateway.server.memory.held
    _, form = await begin(small, "/console/sign-in", b"x" * 1000, 200_000, key="")
    await eventually(lambda: held[None] == 1000)
    assert (await small.request("POST", "/a2a/any/push/made-up", LARGE, key=None)).status == 404
    await filled(small, None, 5 * MB + 400_000)
    assert (await small.request("POST", "/console/sign-in", b"x" * 200_000, key=None)).status == 429
    assert (await small.chat(PHOTO)).status == 200
    form.close()


async def test_large_replies_take_turns_and_none_is_lost(small):
    small.upstream.answer = lambda received: Say("x" * 6 * MB)
    await filled(small)
    replies = await asyncio.gather(*(small.chat() for _ in range(4)))
    assert [len(each.json["choices"][0]["message"]["content"]) for each in replies] == [6 * MB] * 4
    await eventually(lambda: small.gateway.server.memory.total == 35 * MB)


async def test_a_reply_counts_until_its_caller_has_read_it(small):
    small.upstream.answer = lambda received: Say("x" * 10 * MB)
    body = json.dumps({"model": "fast", "messages": [{"role": "user", "content": "Hi"}]}).encode()
    reader, writer = await begin(small, "/v1/chat/completions", body, len(body))
    assert b" 200 " in await reader.readline()
    assert small.gateway.server.memory.held["acme"] > 30 * MB
    writer.close()
    await eventually(lambda: small.gateway.server.memory.total == 0)


async def test_a_call_that_is_read_on_for_its_bill_counts_after_its_caller_has_left(site):
    answer = asyncio.Event()

    async def slowly(received):
        await answer.wait()
        return Say("Seen.")

    site.policy("acme", budget={"day": 5})
    site.upstream.script(slowly)
    await site.start()
    body = json.dumps({"model": "fast", "messages": [{"role": "user", "content": "Hi"}]}).encode()
    _, writer = await begin(site, "/v1/chat/completions", body, len(body))
    await eventually(lambda: site.upstream.open_requests)
    writer.close()
    await eventually(lambda: not site.gateway.limiter.traffic["acme"].in_flight)
    assert site.gateway.server.memory.total == len(body)
    answer.set()
    await eventually(lambda: site.gateway.server.memory.total == 0)


async def test_an_open_stream_keeps_one_copy_of_its_request(small):
    ending = asyncio.Event()

    def stream(received):
        received.raw = b""
        return Raw([chunk({"content": "a"}), ending.wait(), chunk(finish="stop"), DONE])

    small.upstream.answer = stream
    body = LARGE.replace(b'"fast"', b'"fast", "stream": true')
    tracemalloc.start()
    try:
        reader, writer = await begin(small, "/v1/chat/completions", body, len(body))
        await reader.readuntil(b"data:")
        assert large_copies() == 1
    finally:
        tracemalloc.stop()
        ending.set()
    writer.close()


@pytest.mark.parametrize("ending", ["answered", "failed", "denied", "broken"])
async def test_a_finished_call_leaves_no_body_behind(small, ending):
    """Without the help of Python's collector, which goes by the number of objects and not by their size."""
    answers = {
        "failed": json_reply({"error": {"message": "No."}}, 400),
        "broken": Raw([b"{"], content_type="application/json", cut=True),
    }
    small.upstream.answer = lambda received: answers.get(ending, Say("Seen."))
    body = LARGE.replace(b'"image_url", "image_url"', b'"file", "file": {"file_id": "file-1"}, "image_url"')
    gc.collect()
    gc.disable()
    tracemalloc.start()
    try:
        for _ in range(4 if ending == "broken" else 1):  # the client's errors have cycles of their own
            reply = await small.request("POST", "/v1/chat/completions", body if ending == "denied" else LARGE)
            assert (reply.status == 200) == (ending == "answered")
        await eventually(lambda: not large_copies())
    finally:
        tracemalloc.stop()
        gc.enable()


def test_masking_leaves_nothing_for_the_collector():
    texts = UserDict({2: "X"})
    kept = weakref.ref(texts)
    gc.disable()
    try:
        assert replaced({"arguments": '{"to": "Ann"}'}, texts) == {"arguments": '{"to": "X"}'}
        del texts
        assert kept() is None
    finally:
        gc.enable()


async def test_no_cache_of_prices_keeps_a_long_service_tier(small):
    await small.chat(body={"service_tier": "x"})  # loading what it needs is slow while tracing
    tracemalloc.start()
    try:
        await small.chat(body={"service_tier": "x" * (MB + 1)})
        small.gateway.forget()
        await eventually(lambda: not large_copies(), 5)
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("ending", ["cut", "left", "unanswered", "unreachable"])
async def test_a_stream_that_ends_badly_is_freed_without_the_collector(site, upstream, ending):
    answers = {
        "cut": Raw([chunk({"content": "Half"})], cut=True),
        "left": Raw([chunk({"content": "Half"}), asyncio.Future()]),
    }
    upstream.answer = lambda _: answers.get(ending, Say("Late.", delay=1))
    site.policy("acme", budget=BUDGET, pii={"capture": "none"})

    def calls():
        return sum(type(each) is CallState for each in gc.get_objects())

    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        changes = {
            "unanswered": {"timeout": 0.1},
            "unreachable": {"base_url": f"http://127.0.0.1:{deaf.getsockname()[1]}"},
        }
        site.configure(upstreams={"main": site.config["upstreams"]["main"] | changes.get(ending, {})})
        await site.start()
        gc.collect()
        gc.disable()
        try:
            before, body = calls(), {"model": "fast", "messages": HELLO, "stream": True}
            async with site.http.post(f"{site.url}/v1/chat/completions", json=body, headers=site.headers()):
                pass
            await eventually(lambda: site.calls("error"))
            await eventually(lambda: calls() <= before, 5)
        finally:
            gc.enable()


def test_by_default_one_tenant_has_room_for_2000_agent_turns():
    shared = BodyMemory()
    assert all(shared.resize(Reservation(shared, "acme"), 110_000) for _ in range(2000))
    assert shared.resize(Reservation(shared, "globex"), 32 * MB)


def test_greedy_tenants_never_take_it_all():
    shared = BodyMemory()
    for tenant in range(20):
        for size in 30 * MB, MB, 10**5:
            while shared.resize(Reservation(shared, str(tenant)), size):
                pass
    assert shared.limit * 0.9 < shared.total < shared.limit
    assert shared.resize(Reservation(shared, "newcomer"), MB)


@pytest.mark.parametrize(("last", "copies"), [("a", 6), ("中", 10), ("😀", 18)])
@pytest.mark.parametrize("is_escaped", [True, False])
def test_masking_is_charged_by_the_widest_character(last, copies, is_escaped):
    body = json.dumps("Hello " + last, ensure_ascii=is_escaped).encode()
    assert memory.masking_bytes(body) == copies * len(body)


async def test_a_body_that_needs_all_the_memory_to_be_masked_goes_on_alone():
    shared = BodyMemory()
    first, second = Reservation(shared, "acme"), Reservation(shared, "globex")
    assert shared.resize(first, 60 * MB) and shared.resize(second, 60 * MB)
    waiting = asyncio.create_task(shared.make_room_to_mask(first, 500 * MB))
    await asyncio.sleep(0)
    with pytest.raises(Refusal, match="max_in_flight"):
        await shared.make_room_to_mask(second, 500 * MB)
    assert not waiting.done()
    second.release()
    await waiting
    assert shared.resize(Reservation(shared, "globex"), 100_000)
    assert not shared.resize(later := Reservation(shared, "globex"), 2 * MB)
    first.release()
    assert shared.resize(later, 2 * MB)


async def test_a_masked_body_counts_twice_and_until_its_capture_is_masked(site):
    site.policy("acme", pii={"upstream": "reversible"})
    await site.start()
    shared = site.gateway.server.memory
    async with site.gateway.redactor._queue._locks["acme"]:
        assert (await site.request("POST", "/v1/chat/completions", LARGE)).status == 200
        await site.request("GET", "/healthz")
        assert shared.total == 2 * len(LARGE) + memory.MESSAGE_BYTES
    await eventually(lambda: shared.total == 0)


async def test_more_messages_than_fit_in_memory_are_refused(site):
    await site.start()
    refused = await site.chat(body={"messages": [{"role": "user", "content": ""}] * 100_001})
    assert refused.status == 413 and "100000 items" in refused.json["error"]["message"]


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="It reads /proc.")
async def test_large_texts_that_are_masked_and_captured_stay_within_the_advised_memory(tmp_path, upstream):
    site, text = FaultSite(tmp_path / "spawned", upstream), "The report shows steady growth. " * 625_000
    try:
        site.policy("acme", pii={"upstream": "reversible"})
        await site.spawn()
        replies = await asyncio.gather(*(site.chat(f"{n} ann@example.com 😀 {text}") for n in range(4)))
        assert {200} <= {each.status for each in replies} <= {200, 429}
        await eventually(lambda: not site.rows("SELECT 1 FROM unmasked"), seconds=120)
        assert site.peak_megabytes() < 768
    finally:
        await site.close()
