"""`demo`."""

import contextlib
import socket
import tempfile
from pathlib import Path
from urllib.parse import urlsplit

import click

from sluiceway.cli.options import DEFAULT_PORT
from sluiceway.store.errors import SluicewayError


@click.command()
@click.option("--once", is_flag=True, help="Exit after the story, and ask nothing.")
@click.option(
    "--dir",
    "directory",
    type=click.Path(path_type=Path),
    metavar="DIR",
    help="Keep the config and data here.",
)
@click.option("--upstream", metavar="URL", help="A real OpenAI-compatible server. Its key is OPENAI_API_KEY.")
@click.option("--model", metavar="NAME", help="The model to ask that server for.")
@click.option(
    "--port",
    type=click.IntRange(0, 65535),
    metavar="N",
    help="The port to serve on.  [default: 8400, or a free one]",
)
@click.option("--config", hidden=True, expose_value=False)  # every command takes it; the demo writes its own
def demo(
    once: bool, directory: Path | None, upstream: str | None, model: str | None, port: int | None
) -> None:
    """See the whole product at work, with no account, download or network."""
    if bool(upstream) != bool(model):
        raise SluicewayError("--upstream and --model go together, as in --upstream URL --model NAME.")
    if upstream:
        _check_url(upstream)
    with contextlib.ExitStack() as stack:
        listener = stack.enter_context(_listen(port, once))

        import uvloop

        from sluiceway.demo.folder import claim

        place = directory or Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="sluiceway-demo-")))
        folder = stack.enter_context(claim(place.expanduser()))

        from sluiceway.demo.settings import Model
        from sluiceway.demo.show import show

        real = Model(upstream, model) if upstream and model else None
        if not uvloop.run(show(folder, listener, real, once=once, keeps=directory is not None)):
            raise click.Abort


def _check_url(url: str) -> None:
    with contextlib.suppress(ValueError):
        parts = urlsplit(url)
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0 and not parts.username:
            return
    raise SluicewayError(
        "--upstream must be a URL with no credential in it, as in https://api.openai.com/v1."
    )


def _listen(port: int | None, once: bool) -> socket.socket:
    from sluiceway.gateway.http.server import listen

    if port is None and not once:
        with contextlib.suppress(SluicewayError):
            return listen("127.0.0.1", DEFAULT_PORT)
    return listen("127.0.0.1", port or 0)
