"""`sidecar`. A probe starts a process each time, so the gateway is imported only to serve."""

import contextlib
import ipaddress
import os
import socket
from collections.abc import Iterator
from pathlib import Path

import click

from sluiceway.store.errors import SluicewayError

DEFAULT_ADDRESS = "127.0.0.1:8400"
PROBE_SECONDS = 3

Address = Path | tuple[str, int]


@click.command()
@click.option(
    "--probe",
    type=click.Choice(["healthz", "readyz"]),
    help="Ask the running sidecar, and exit with 1 unless it is well.",
)
def sidecar(probe: str | None) -> None:
    """Run beside one agent, which then needs no key. The environment sets it up.

    \b
    SLUICEWAY_TENANT, SLUICEWAY_AGENT   Who every caller is. Required.
    SLUICEWAY_FOR_USERS                 false: callers act for no end user.
    SLUICEWAY_UPSTREAM_KEY              The provider's key.
    SLUICEWAY_UPSTREAM_URL              The provider's base URL. Default: OpenAI's.
    SLUICEWAY_LISTEN                    127.0.0.1:8400 (default), or unix:PATH.
    SLUICEWAY_POLICY                    A policy's text, without `tenant` and `keys`.
    SLUICEWAY_SETTINGS                  The text of a sluiceway.yaml.
    SLUICEWAY_DATA, SLUICEWAY_DATABASE  The data folder, and a PostgreSQL URL.
    SLUICEWAY_SECRET                    The master secret that goes with that database.
    SLUICEWAY_ADMIN_TOKEN               Opens /metrics and /console.
    """
    address = parse_address(os.environ.get("SLUICEWAY_LISTEN", "").strip() or DEFAULT_ADDRESS)
    if probe:
        _probe(address, probe)
        return
    import uvloop

    from sluiceway.gateway.app.telemetry import configure_logging

    with _listening(address) as listener:
        configure_logging()
        uvloop.run(_serve(listener))


def parse_address(text: str) -> Address:
    if path := text.startswith("unix:") and text.removeprefix("unix:"):
        return Path(path)
    host, _, port = text.rpartition(":")
    host = "127.0.0.1" if host == "localhost" else host.strip("[]")
    if not (port.isdecimal() and 0 < int(port) < 65536):
        raise SluicewayError(f"SLUICEWAY_LISTEN must be like {DEFAULT_ADDRESS} or unix:/run/sluiceway.sock.")
    with contextlib.suppress(ValueError):
        if ipaddress.ip_address(host).is_loopback:
            return host, int(port)
    raise SluicewayError(
        f"SLUICEWAY_LISTEN: `{text}` is not a loopback address, and a sidecar asks its callers for no key."
        " To serve other machines, use `sluiceway serve`."
    )


@contextlib.contextmanager
def _listening(address: Address) -> Iterator[socket.socket]:
    from sluiceway.gateway.http.server import listen, listen_on_path

    if isinstance(address, Path):
        with listen_on_path(address) as listener:
            address.chmod(0o660)  # the application's container may run as another user of the same group
            try:
                yield listener
            finally:
                address.unlink(missing_ok=True)
        return
    try:
        listener = listen(*address)
    except SluicewayError as error:
        raise SluicewayError(str(error).replace("--port", "SLUICEWAY_LISTEN")) from None
    with listener:
        yield listener


async def _serve(listener: socket.socket) -> None:
    from sluiceway.cli.serve import stop_signal, tune_process
    from sluiceway.gateway.app.routes import serving
    from sluiceway.gateway.app.sidecar import open_sidecar

    stop = stop_signal()
    async with open_sidecar() as gateway, serving(gateway, listener):
        tune_process()
        [(policy, key)] = gateway.authority.policies.by_digest.values()
        where = f"OPENAI_BASE_URL={gateway.local_url}/v1" if gateway.local_url else listener.getsockname()
        click.echo(f"Serving the agent {key.agent} of {policy.tenant}. {where}", err=True)
        await stop.wait()


def _probe(address: Address, path: str) -> None:
    if isinstance(address, Path):
        family = socket.AF_UNIX
    else:
        family = socket.AF_INET6 if ":" in address[0] else socket.AF_INET
    try:
        with socket.socket(family) as connection, connection.makefile("rb") as reply:
            connection.settimeout(PROBE_SECONDS)
            connection.connect(os.fspath(address) if isinstance(address, Path) else address)
            connection.sendall(
                f"GET /{path} HTTP/1.1\r\nhost: localhost\r\nconnection: close\r\n\r\n".encode()
            )
            status = reply.read().partition(b"\r\n")[0].decode(errors="replace")
    except OSError as error:
        raise click.ClickException(f"The sidecar does not answer: {error.strerror or error}.") from None
    if status.split()[1:2] != ["200"]:
        raise click.ClickException(f"/{path} answered {status or 'nothing'}.")
