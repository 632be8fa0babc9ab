"""A process that imports the product once, and then forks a child to run each Python command it is sent.

It starts no thread and opens nothing, so a child differs from a new interpreter only in what is imported.
`tests.support.processes` is its client.
"""

import atexit
import contextlib
import gc
import importlib
import json
import os
import pkgutil
import runpy
import socket
import sys
from pathlib import Path

PRELOADED = (
    "sluiceway._public",
    "duckdb",
    "psycopg_pool",
    "sluiceway.redaction.recognizers",
    "genai_prices.data",
)


def preload():
    from sluiceway.cli.main import COMMANDS
    from sluiceway.metering.tokens import TokenCounter

    for place in COMMANDS.values():
        pkgutil.resolve_name(f"sluiceway.cli.{place}")
    for name in PRELOADED:
        importlib.import_module(name)
    if "TIKTOKEN_CACHE_DIR" in os.environ:
        TokenCounter().load_in_background().join()
    gc.freeze()  # or each child would copy all this memory in its first collection


def serve(requests):
    """Returns only in a child, with the request that it is to run."""
    while descriptors := socket.recv_fds(requests, 1, 4)[1]:
        if os.fork() == 0:
            requests.close()
            return supervise(*descriptors)
        for each in descriptors:
            os.close(each)
        with contextlib.suppress(ChildProcessError):
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass
    with contextlib.suppress(ChildProcessError):
        os.wait()
    os._exit(0)


def supervise(channel, *streams):
    """Fork again, because only a parent can learn how a process ended."""
    with socket.socket(fileno=channel) as client, client.makefile("rb") as lines:
        request = json.loads(lines.readline())
        pid = os.fork()
        for number, stream in enumerate(streams):
            if pid == 0:
                os.dup2(stream, number)
            os.close(stream)
        if pid == 0:
            return request
        with contextlib.suppress(BrokenPipeError):
            client.sendall(b"%d\n" % pid)
            client.sendall(b"%d\n" % os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
    os._exit(0)


def run(arguments, cwd, env):
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(env)
    match arguments:
        case "-m", module, *rest:
            sys.argv, sys.path[:0] = ["-m", *rest], [cwd]
            runpy.run_module(module, run_name="__main__", alter_sys=True)
        case "-c", code, *rest:
            sys.argv, sys.path[:0] = ["-c", *rest], [""]
            exec(code, {"__name__": "__main__"})
        case script, *_:
            sys.argv, sys.path[:0] = arguments, [str(Path(script).resolve().parent)]
            runpy.run_path(script, run_name="__main__")


def main():
    status = None

    @atexit.register  # first, so that it runs after all the others
    def skip_unloading_modules():
        if isinstance(status, int):
            sys.stdout.flush()
            sys.stderr.flush()
            os._exit(status)

    preload()
    try:
        run(**serve(socket.socket(fileno=int(sys.argv[1]))))
        status = 0
    except SystemExit as stop:
        status = stop.code or 0
        raise


if __name__ == "__main__":
    main()
