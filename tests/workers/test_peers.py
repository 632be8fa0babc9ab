import asyncio
import contextlib
import socket

import pytest

from sluiceway.gateway.upstreams.peers import Peers


@pytest.fixture
async def pair():
    inboxes, loop = [socket.socketpair() for _ in range(2)], asyncio.get_running_loop()
    made, tasks = [Peers(number, [each[1] for each in inboxes]) for number in range(2)], []

    def take(peers, inbox):
        [descriptor] = socket.recv_fds(inbox, 1, 1)[1]
        tasks.append(loop.create_task(peers.answer(socket.socket(fileno=descriptor))))

    for peers, (inbox, _) in zip(made, inboxes, strict=True):
        loop.add_reader(inbox, take, peers, inbox)
    yield made
    await asyncio.gather(*tasks)
    for reading, writing in inboxes:
        loop.remove_reader(reading)
        reading.close()
        writing.close()


async def test_a_lock_excludes_every_worker_and_outlives_no_cancelled_holder(pair):
    count = 0

    async def add_one(peers):
        nonlocal count
        async with peers.lock("count"):
            before = count
            await asyncio.sleep(0.001)
            count = before + 1

    await asyncio.gather(*map(add_one, pair * 10))
    assert count == 20

    for peers in pair:
        with contextlib.suppress(TimeoutError):
            async with peers.lock("count"), asyncio.timeout(0):
                await asyncio.Event().wait()
    await asyncio.wait_for(asyncio.gather(*map(add_one, pair)), 10)


async def test_leaving_a_stream_cancels_its_handler(pair):
    ended = asyncio.Event()

    async def endless():
        try:
            yield "x" * 2**21
            await asyncio.Event().wait()
        finally:
            ended.set()

    pair[1].handlers["endless"] = endless
    async with contextlib.aclosing(pair[0].stream(1, "endless")) as stream:
        assert len(await anext(stream)) == 2**21
    await asyncio.wait_for(ended.wait(), 10)
