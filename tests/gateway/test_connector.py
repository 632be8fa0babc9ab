"""The connector replaces a private part of aiohttp, so this fails if that changes."""

import asyncio
import socket

import aiohttp

from sluiceway.gateway.upstreams import connector


async def test_a_stream_goes_on_after_a_pause_for_too_many_chunks():
    """That pause reaches the parser one read late, when the connection has already been resumed."""
    go_on, end = asyncio.Event(), asyncio.Event()

    async def serve(reader, writer):
        await reader.readuntil(b"\r\n\r\n")
        writer.write(b"HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\n" + b"1\r\na\r\n" * 5)
        await go_on.wait()
        writer.write(b"1\r\nb\r\n1\r\nc\r\n0\r\n\r\n")
        await end.wait()
        writer.close()

    async with (
        await asyncio.start_server(serve, "127.0.0.1") as server,
        aiohttp.ClientSession(connector=connector.new_connector(), read_bufsize=64) as session,
        session.get(f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}") as reply,
    ):
        protocol = reply.connection.protocol
        assert type(protocol) is connector._Handler and not protocol.transport.is_reading()
        assert await reply.content.readany() == b"aaaaa"
        go_on.set()
        try:
            assert await asyncio.wait_for(reply.read(), 10) == b"bc"
        finally:
            end.set()


async def test_a_silent_connection_is_probed_before_a_nat_forgets_it():
    async def serve(reader, writer):
        writer.write(b"HTTP/1.1 200 OK\r\ncontent-length: 1\r\n\r\n")
        await reader.read()
        writer.close()

    async with (
        await asyncio.start_server(serve, "127.0.0.1") as server,
        aiohttp.ClientSession(connector=connector.new_connector()) as session,
        session.get(f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}") as reply,
    ):
        used = reply.connection.transport.get_extra_info("socket")
        assert used.getsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE)
        assert used.getsockopt(socket.IPPROTO_TCP, connector.TCP_KEEPIDLE) < 120
