"""A Temporal server, a PostgreSQL and a TCP relay that a test starts for itself, on loopback."""

import asyncio
import contextlib
import os
import shutil
import socket
import subprocess
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.ports import reserved_port
from tests.support.environment import missing, program


@contextlib.contextmanager
def temporal_server(port, *options):
    command = [program("temporal"), "server", "start-dev", "--headless", "--ip", "127.0.0.1"]
    command += ["--port", str(port), "--disable-config-file", "--disable-config-env", *options]
    quiet = subprocess.DEVNULL
    environment = os.environ | {"TEMPORAL_VERSION_CHECK_DISABLED": "1"}
    with subprocess.Popen(command, env=environment, stdout=quiet, stderr=quiet) as server:
        try:
            deadline = time.monotonic() + 60
            while not _is_listening(port):
                assert server.poll() is None and time.monotonic() < deadline, "Temporal did not start"
                time.sleep(0.05)
            yield f"127.0.0.1:{port}"
        finally:
            server.kill()


class OwnPostgres:
    """One that may be stopped. PostgreSQL will not run as root, so root runs it as `nobody`."""

    def __enter__(self):
        debian = sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb"))
        initdb = shutil.which("initdb") or (debian[-1] if debian else missing("initdb is not installed"))
        self._programs = Path(initdb).resolve().parent
        self._user = "nobody" if os.geteuid() == 0 else None
        self._folder = tempfile.mkdtemp()  # only their owner can enter pytest's folders
        if self._user:
            shutil.chown(self._folder, self._user)
        self._port = reserved_port()
        self.url = f"postgresql://postgres@127.0.0.1:{self._port}/postgres"
        self._run("initdb", "-U", "postgres", "-A", "trust", "-E", "UTF8", "--no-locale", "--no-sync")
        self.start()
        return self

    def __exit__(self, *_):
        with contextlib.suppress(
            subprocess.CalledProcessError
        ):  # a test that failed may have left it stopped
            self.crash()
        shutil.rmtree(self._folder)

    def start(self):
        options = f"-p {self._port} -k '' -c listen_addresses=127.0.0.1 -c fsync=off"
        self._run("pg_ctl", "-l", f"{self._folder}/log", "-o", options, "-w", "start")

    def crash(self):
        """With no checkpoint, and no goodbye to its clients."""
        self._run("pg_ctl", "-m", "immediate", "-w", "stop")

    def _run(self, name, *arguments):
        command = [self._programs / name, "-D", f"{self._folder}/data", *arguments]
        subprocess.run(command, user=self._user, cwd="/", check=True, capture_output=True)


@contextlib.contextmanager
def relay(port, *, tls=None, cuts_after=lambda connection, data: False):
    """Yields a port that leads to `port`. A client hears no answer to the data that it `cuts_after`."""
    listener, is_over, writers = socket.create_server(("127.0.0.1", 0)), threading.Event(), []

    async def join(client_reader, client):
        server_reader, server = await asyncio.open_connection("127.0.0.1", port)
        writers.extend((client, server))
        is_cut = False

        async def ask():
            nonlocal is_cut
            with contextlib.closing(server):
                while data := await client_reader.read(2**16):
                    is_cut = is_cut or cuts_after(client, data)
                    server.write(data)

        async def answer():
            with contextlib.closing(client):
                while (data := await server_reader.read(2**16)) and not is_cut:
                    client.write(data)

        await asyncio.gather(ask(), answer(), return_exceptions=True)

    async def serve():
        async with await asyncio.start_server(join, sock=listener, ssl=tls):
            await asyncio.to_thread(is_over.wait)
            for each in writers:
                each.transport.abort()

    with ThreadPoolExecutor(1) as thread:  # a client may block the test's own loop while it connects
        serving = thread.submit(asyncio.run, serve())
        try:
            yield listener.getsockname()[1]
        finally:
            is_over.set()
            serving.result()


def _is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
