"""What HTTP clients really send, written byte by byte."""

import asyncio
import contextlib
import json
import re

import pytest

from tests.support.site import HELLO

BODY = json.dumps({"model": "fast", "messages": HELLO}).encode()
SIZED, CHUNKED = f"content-length: {len(BODY)}", "transfer-encoding: chunked"
CHUNKS = b"%x\r\n%b\r\n0\r\n" % (len(BODY), BODY)
H2C = ("connection: Upgrade, HTTP2-Settings", "upgrade: h2c", "http2-settings: AAEAAEAAAAIAAAAB")
CLOSE = "connection: close"


def head(*headers):
    lines = ["POST /v1/chat/completions HTTP/1.1", "host: x", "authorization: Bearer acme-key", *headers]
    return "\r\n".join([*lines, "", ""]).encode()


def connect(site):
    return asyncio.open_connection("127.0.0.1", int(site.url.rpartition(":")[2]))


async def statuses(site, *pieces):
    reader, writer = await connect(site)
    with contextlib.closing(writer):
        for piece in pieces:
            writer.write(piece)
            await asyncio.sleep(0.01)
        return [
            int(each) for each in re.findall(rb"HTTP/1.1 (\d+)", await asyncio.wait_for(reader.read(), 20))
        ]


@pytest.mark.parametrize("pieces", [(head(SIZED, *H2C), BODY), (head(CHUNKED, *H2C), CHUNKS + b"\r\n")])
async def test_an_offer_of_http_2_is_ignored_and_its_body_is_read(site, caplog, pieces):
    """Java's own client makes one with every call to an http:// address."""
    await site.start()
    last = head(SIZED, *H2C, CLOSE) + BODY

    assert await statuses(site, *pieces, b"".join(pieces), last) == [200, 200, 200]
    assert not [each for each in caplog.records if each.name.startswith("uvicorn")]


async def test_a_websocket_or_a_tunnel_is_refused(site):
    await site.start()
    websocket = b"GET /v1/responses HTTP/1.1\r\nconnection: upgrade, close\r\nupgrade: websocket\r\n\r\n"

    assert await statuses(site, websocket) == [405]
    assert await statuses(site, b"CONNECT / HTTP/1.1\r\n\r\n") == [400]


async def test_a_trailer_is_no_header(site):
    await site.start()

    assert await statuses(site, head(CHUNKED, CLOSE) + CHUNKS + b"x-sluiceway-agent: late\r\n\r\n") == [200]
    assert await site.calls("agent") == [{"agent": None}]


async def test_trailers_have_the_limit_of_headers(site):
    await site.start()
    _, writer = await connect(site)
    writer.write(head(CHUNKED) + CHUNKS)

    with contextlib.closing(writer), pytest.raises(ConnectionError):
        for _ in range(500):
            writer.write(b"x-pad: %b\r\n" % (b"x" * 100_000))
            await writer.drain()
            await asyncio.sleep(0)


async def test_uvicorn_takes_no_setting_from_the_environment(site, monkeypatch):
    monkeypatch.setenv("WEB_CONCURRENCY", "")
    await site.start()

    assert (await site.chat()).status == 200
