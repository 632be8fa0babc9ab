"""A Temporal server and a PostgreSQL that a test starts for itself, on loopback."""

import contextlib
import os
import shutil
import socket
import subprocess
import tempfile
import time
from pathlib import Path

from tests.support.environment import free_port, missing, program


@contextlib.contextmanager
def temporal_server(port):
    command = [program("temporal"), "server", "start-dev", "--headless", "--ip", "127.0.0.1"]
    command += ["--port", str(port), "--disable-config-file", "--disable-config-env"]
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
        self._port = free_port()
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


def _is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
