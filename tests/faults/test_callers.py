import asyncio
import contextlib
import gzip
import itertools
import json
import time

from tests.support.faults import outcomes
from tests.support.site import HELLO, eventually
from tests.support.upstream import DONE, Raw, Say, chunk

MEMORY_CAP_MB = 500  # decoding the wide body would take 700


def head(length, key="acme-key"):
    lines = ["POST /v1/chat/completions HTTP/1.1", "host: x", f"authorization: Bearer {key}"]
    return "\r\n".join([*lines, f"content-length: {length}", "", ""]).encode()


def request(text, stream=False):
    body = json.dumps({"model": "fast", "messages": [{"role": "user", "content": text}], "stream": stream})
    return head(len(body)) + body.encode()


async def dribble(site, start, byte):
    """Send a byte every 0.1 s until the gateway hangs up. Returns what it answered."""
    reader, writer = await site.connect()
    writer.write(start)
    answer = b""
    with contextlib.closing(writer), contextlib.suppress(ConnectionError):
        while not reader.at_eof():
            with contextlib.suppress(TimeoutError):
                answer += await asyncio.wait_for(reader.read(2**16), 0.1)
            writer.write(byte)
    return answer


async def test_slow_callers_are_dropped_and_patient_ones_are_not(site, upstream):
    site.limits |= {
        "gateway.http.connections.HEADER_SECONDS": 1,
        "gateway.http.connections.UNREAD_SECONDS": 1.5,
        "gateway.http.server.KEEP_ALIVE_SECONDS": 2,
        "gateway.http.wire.BODY_SECONDS": 1,
    }
    event = chunk({"content": "x" * 10_000})
    upstream.answer = lambda got: {
        "endless": Raw(itertools.repeat(event)),
        "long": Raw([*[event] * 300, chunk({}, "stop"), DONE]),
        "think": Say("Hello.", delay=2.5),
    }.get(got.body["messages"][0]["content"], Say("Hello."))
    await site.spawn()

    async def never_read():
        _, writer = await site.connect()
        writer.transport.pause_reading()
        writer.write(request("endless", stream=True))
        with contextlib.closing(writer):
            await eventually(
                lambda: site.rows("SELECT 1 FROM records WHERE CAST(body AS TEXT) LIKE '%caller_left%'")
            )

    async def read_slowly():
        reader, writer = await site.connect()
        writer.write(request("long", stream=True))
        tail, began = b"", time.monotonic()
        with contextlib.closing(writer):
            while b"[DONE]" not in tail:
                data = await reader.read(2**16)
                assert data
                tail = tail[-10:] + data
                await asyncio.sleep(0.1 if time.monotonic() - began < 3 else 0)

    async with asyncio.timeout(40):
        silent, headers, second_headers, body, refused_body, idle, thought, *_ = await asyncio.gather(
            dribble(site, b"", b""),
            dribble(site, b"POST /v1/chat/completions HTTP/1.1\r\nx-slow: ", b"x"),
            dribble(site, request("Hello?") + b"GET /healthz HTTP/1.1\r\nx-slow: ", b"x"),
            dribble(site, head(10_000), b" "),
            dribble(site, head(10_000, key="unknown"), b" "),
            dribble(site, b"GET /healthz HTTP/1.1\r\nhost: x\r\n\r\n", b""),
            site.ask("think"),
            never_read(),
            read_slowly(),
        )

    assert silent == headers == b""
    assert [each[9:12] for each in (second_headers, body, refused_body)] == [b"200", b"408", b"401"]
    assert (idle[9:12], thought.status) == (b"200", 200)
    assert outcomes(await site.reconcile()) == {(200, None): 3, (499, "caller_left"): 1}


async def test_deep_wide_and_compressed_requests_are_refused_within_a_memory_cap(site):
    await site.spawn()
    start = json.dumps({"model": "fast", "messages": HELLO})[:-1].encode() + b', "metadata": '
    nested = [start + b"[" * depth + b"]" * depth + b"}" for depth in (101, 900, 400_000)]
    nested.append(start + b'{"a":' * 400_000)
    wide = start + b"[" + b"{}," * 10_000_000 + b"0]}"
    packed = gzip.compress(start + b'"' + b"x" * 2**25 + b'"}', 1)

    for path in ("/v1/chat/completions", "/v1/messages", "/v1/runs", "/v1/feedback"):
        for body in nested:
            assert (await site.request("POST", path, body)).status == 400
        assert (await site.request("POST", path, packed, headers={"content-encoding": "gzip"})).status == 415
        assert (await site.request("POST", path, packed)).status == 400
        assert (await site.request("POST", path, wide)).status == 413

    assert (await site.ask()).status == 200
    assert site.peak_megabytes() < MEMORY_CAP_MB
    assert outcomes(await site.reconcile()) == {(200, None): 1}
