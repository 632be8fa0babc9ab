"""`serve`."""

import asyncio
import ctypes
import functools
import gc
import os
import platform
import resource
import signal
import socket
import sys
from pathlib import Path

import click
import uvloop

from sluiceway.cli.keys import show_key
from sluiceway.cli.options import DEFAULT_CONFIG, DEFAULT_PORT, config_option
from sluiceway.cli.output import printable
from sluiceway.cli.setup import FIRST_TENANT, upstream_in_environment, write_config
from sluiceway.cli.workers import STOP_SIGNALS, Supervisor, Worker
from sluiceway.gateway.app.gateway import Gateway, open_gateway
from sluiceway.gateway.app.routes import serving
from sluiceway.gateway.app.telemetry import configure_logging
from sluiceway.gateway.http.server import listen
from sluiceway.policy.keys import add_key

OPEN_FILES = 65_536
M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3


@click.command()
@config_option
@click.option("--host", default="127.0.0.1", metavar="ADDRESS", show_default=True, help="Where to listen.")
@click.option(
    "--port",
    default=DEFAULT_PORT,
    type=click.IntRange(0, 65535),
    metavar="N",
    show_default=True,
    help="0 takes any that is free.",
)
@click.option(
    "--workers",
    default=1,
    type=click.IntRange(1, 256),
    metavar="N",
    show_default=True,
    help="Processes that serve calls. Each uses about one core.",
)
def serve(config: Path, host: str, port: int, workers: int) -> None:
    """Run the gateway. With no config file but OPENAI_API_KEY set, it writes one and makes a tenant."""
    with listen(host, port) as listener:
        if config == DEFAULT_CONFIG and not config.exists() and os.environ.get("OPENAI_API_KEY"):
            policies = write_config(config, upstream_in_environment(port))
            show_key(FIRST_TENANT, *add_key(policies, FIRST_TENANT))
        configure_logging()
        if workers == 1:
            uvloop.run(_serve(config, listener))
        else:
            work = functools.partial(_serve_as_worker, config, listener.getsockname())
            gc.freeze()  # or each worker's first collection would copy the memory that they share
            Supervisor(listener, workers, work).run()


async def _serve(config: Path, listener: socket.socket) -> None:
    stop = stop_signal()
    async with open_gateway(config) as gateway, serving(gateway, listener):
        click.echo(_prepare(gateway), err=True)
        await stop.wait()


async def _serve_as_worker(config: Path, address: tuple[str, int], worker: Worker) -> None:
    stop = worker.stop_signal()
    configure_logging()
    async with open_gateway(config, peers=worker.peers, last_good=worker.last_good) as gateway:
        gateway.on_edit = lambda: worker.report("in force", gateway.last_good())
        gateway.on_edit()
        async with serving(gateway, address, worker.is_needed) as adopt:
            worker.report("ready", _prepare(gateway))
            worker.take_connections(adopt)
            await stop.wait()
            worker.report("draining")
        worker.leave_connections()


def _prepare(gateway: Gateway) -> str:
    """Get ready for calls. Returns what the operator should be told."""
    tune_process()
    policies = [each.policy for each in gateway.authority.policies.by_tenant.values()]
    if any(each.pii.upstream != "allow" or each.pii.reply != "allow" for each in policies):
        gateway.redactor.warm_up()
    tenants, others = len(policies), len(gateway.peers.others)
    how = f" with {others + 1} workers" if others else ""
    lines = [f"Serving {tenants} tenant{'s' * (tenants != 1)}{how}. OPENAI_BASE_URL={gateway.local_url}/v1"]
    for tenant, problem in gateway.authority.policies.closed.items():
        lines.append(printable(f"The tenant `{tenant}` is closed. {problem}"))
    if not gateway.config.admin_token:
        oidc = gateway.config.oidc
        also = "" if oidc and oidc.admins else " and the console has no admin"
        lines.append(f"No `admin_token` is set, so /metrics is closed{also}.")
    return "\n".join(lines)


def stop_signal() -> asyncio.Event:
    """Set by the first SIGTERM or Ctrl-C. A second one ends the process at once."""
    stop = asyncio.Event()

    def on_signal(number: signal.Signals) -> None:
        if stop.is_set():
            os._exit(128 + number)
        stop.set()

    for number in STOP_SIGNALS:
        asyncio.get_running_loop().add_signal_handler(number, on_signal, number)
    return stop


def tune_process() -> None:
    """Each stream takes two sockets, and collecting what start-up built would stall them all."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = OPEN_FILES if hard == resource.RLIM_INFINITY else min(OPEN_FILES, hard)
    if 0 <= soft < wanted:
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
    # After each system call, the loop waits this long for a thread that is masking.
    sys.setswitchinterval(0.0005)
    if platform.libc_ver()[0] == "glibc":
        # By itself it learns to keep freed blocks of up to 32 MB, in a heap for each thread.
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(M_MMAP_THRESHOLD, 2 << 20)
        mallopt(M_TRIM_THRESHOLD, 4 << 20)
    gc.freeze()
    gc.set_threshold(20_000, 20, 50)
