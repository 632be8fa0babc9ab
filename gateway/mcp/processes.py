"""A stdio server's process: starting it, exchanging lines with it, and ending it."""

import asyncio
import contextlib
import logging
import os
import signal
from collections import deque
from collections.abc import AsyncIterator

import msgspec

from sluiceway.conversation.values import Object
from sluiceway.gateway.http.sse import LARGEST_EVENT
from sluiceway.gateway.mcp.settings import McpSettings
from sluiceway.gateway.upstreams.client import UpstreamFailure, reply_object

log = logging.getLogger(__name__)

INHERITED = ("HOME", "LOGNAME", "PATH", "SHELL", "TERM", "USER", "LANG")
"""The rest of the gateway's environment holds its secret and its providers' keys."""
EXIT_SECONDS = 2


class Process:
    def __init__(self, name: str, settings: McpSettings, tenant: str) -> None:
        self._name, self._settings, self._tenant = name, settings, tenant
        self._complaints: deque[bytes] = deque(maxlen=2)
        self._has_ended = False

    async def __aenter__(self) -> "Process":
        settings = self._settings
        inherited = {name: os.environ[name] for name in INHERITED if name in os.environ}
        try:
            self._child = await asyncio.create_subprocess_exec(
                *settings.command,
                cwd=settings.cwd,
                env=inherited | settings.env | {"SLUICEWAY_TENANT": self._tenant},
                stdin=asyncio.subprocess.PIPE,
                stdout=asyncio.subprocess.PIPE,
                stderr=asyncio.subprocess.PIPE,
                limit=LARGEST_EVENT,
                start_new_session=True,  # so that whatever it starts, as `npx` does, ends with it
            )
        except OSError as error:
            log.error(
                "The MCP server `%s` cannot run %s: %s", self._name, settings.command[0], error.strerror
            )
            message = f"`{self._name}` could not be started. The gateway's log has the cause."
            raise UpstreamFailure(502, "upstream_unreachable", message) from error
        self._draining = asyncio.create_task(self._drain())
        return self

    async def __aexit__(self, *_: object) -> None:
        assert self._child.stdin
        was_unasked = self._has_ended
        self._child.stdin.close()
        for ending in signal.SIGTERM, signal.SIGKILL:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._child.wait(), EXIT_SECONDS)
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._child.pid, ending)
        await asyncio.wait([self._draining], timeout=EXIT_SECONDS)
        self._draining.cancel()
        if was_unasked or (self._child.returncode or 0) > 0:
            said = self._settings.scrubber(self._tenant).error(b"".join(self._complaints))[-1000:]
            text = said.decode(errors="replace").strip()
            log.error(
                "The MCP server `%s` exited with status %s: %s", self._name, self._child.returncode, text
            )

    def write(self, message: Object) -> None:
        assert self._child.stdin
        if self._child.stdin.transport.get_write_buffer_size() > LARGEST_EVENT:  # it has stopped reading
            self._child.stdin.transport.abort()
        if not self._child.stdin.is_closing():
            self._child.stdin.write(msgspec.json.encode(message) + b"\n")

    async def messages(self) -> AsyncIterator[Object]:
        """Servers print banners and debugging among them."""
        assert self._child.stdout
        try:
            async for line in self._child.stdout:
                if (message := reply_object(line)) and "jsonrpc" in message:
                    yield message
            self._has_ended = True
        except ValueError:
            reason = f"`{self._name}` wrote a message of more than {LARGEST_EVENT} bytes."
            raise UpstreamFailure(502, "upstream_broken", reason) from None

    async def _drain(self) -> None:
        """A server stalls once its stderr is full."""
        assert self._child.stderr
        while chunk := await self._child.stderr.read(2**16):
            self._complaints.append(chunk)
