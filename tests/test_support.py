"""The shortcuts in `tests/support` give what the long way would."""

import asyncio
import functools
import os
import socket
import sys
from subprocess import PIPE

import pytest

from benchmarks.ports import reserved_port
from tests.support.processes import python
from tests.support.upstream import json_reply


async def test_the_calls_of_a_site_are_the_rows_of_the_calls_view(either_site, upstream):
    site = await either_site.start()
    upstream.script(json_reply({"error": {"message": "Down."}}, 500))
    await site.chat()
    await site.chat(agent="客服", route="refunds", run="r1", user="ann")
    await site.chat(body={"stream": True}, key="globex-key")
    await site.chat(body={"model": "unpriced"})
    await site.assert_books_balance()

    calls = await site.calls()

    assert len(calls) == 4
    assert calls == await site.sql(
        "SELECT * EXCLUDE (charge, currency, local_started_at) FROM calls ORDER BY started_at"
    )


@pytest.mark.parametrize(
    "code",
    [
        "import os, sys; print(input(), os.getcwd(), os.environ['WORD'], sys.argv, repr(sys.path[0]))",
        "raise SystemExit(3)",
        "raise SystemExit('a message')",
        "import os; os.kill(os.getpid(), 9)",
        "import atexit, threading; atexit.register(print, 2); threading.Timer(0.05, print, [1]).start()",
    ],
)
async def test_a_forked_process_behaves_like_a_new_interpreter(tmp_path, code):
    async def outcome(start):
        environment = os.environ | {"WORD": "你好"}
        process = await start(
            "-c", code, "one", cwd=tmp_path, env=environment, stdin=PIPE, stdout=PIPE, stderr=PIPE
        )
        return await process.communicate(b"typed\n"), process.returncode

    assert await outcome(python) == await outcome(
        functools.partial(asyncio.create_subprocess_exec, sys.executable)
    )


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux lets a server share a bound port")
def test_a_reserved_port_stays_taken_until_and_after_its_server_listens():
    address = "127.0.0.1", reserved_port()

    for _ in range(2):
        with socket.socket() as stranger, pytest.raises(OSError, match="in use"):
            stranger.bind(address)
        with pytest.raises(ConnectionRefusedError):
            socket.create_connection(address)
        with socket.create_server(address):
            assert reserved_port() != address[1]
