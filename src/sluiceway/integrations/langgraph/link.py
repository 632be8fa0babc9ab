"""The connection that the checkpointer and the store share."""

import asyncio
import os
import time
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, TypeVar

import httpx
import msgspec

from sluiceway.integrations.tagging import gateway_url
from sluiceway.store.errors import Refusal, SluicewayError, StoreUnavailable

T = TypeVar("T")

USER = "sluiceway_user"
"""The key in a config's `configurable` that names the end user."""
THREADS = 16
RETRIES = 5
TIMEOUT_SECONDS = 60


class Post(NamedTuple):
    name: str
    body: object
    headers: dict[str, str]


class Link:
    """Async calls run on threads, so that one object serves any number of event loops."""

    def __init__(self, url: str | None, api_key: str | None) -> None:
        self.url = gateway_url(url)
        key = api_key or os.environ.get("SLUICEWAY_KEY") or os.environ.get("OPENAI_API_KEY")
        headers = {"authorization": f"Bearer {key}"} if key else {}
        self._client = httpx.Client(base_url=f"{self.url}/v1", headers=headers, timeout=TIMEOUT_SECONDS)
        self._threads = ThreadPoolExecutor(THREADS, "sluiceway-langgraph")
        self._is_gateway = False

    def send(self, post: Post, answer: type[T]) -> T:
        if not self._is_gateway:  # OPENAI_BASE_URL may be a provider's, which must never get a checkpoint
            self._is_gateway = b'"tenant"' in self._request("GET", "/whoami", accept_missing=True)
            if not self._is_gateway:
                raise SluicewayError(f"{self.url} is not a Sluiceway gateway. Set SLUICEWAY_URL to one.")
        body = msgspec.msgpack.encode(post.body)
        reply = self._request("POST", f"/langgraph/{post.name}", content=body, headers=post.headers)
        return msgspec.msgpack.decode(reply, type=answer)

    async def asend(self, post: Post, answer: type[T]) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._threads, self.send, post, answer)

    def close(self) -> None:
        self._threads.shutdown(wait=False)
        self._client.close()

    def _request(self, method: str, path: str, accept_missing: bool = False, **options: Any) -> bytes:
        try:
            response = self._client.request(method, path, **options)
            for _ in range(RETRIES):
                wait = response.headers.get("retry-after", "")
                if response.status_code == 429 and wait.isdigit():
                    time.sleep(min(int(wait), TIMEOUT_SECONDS))
                    response = self._client.request(method, path, **options)
        except httpx.TransportError as error:
            raise StoreUnavailable(f"Cannot reach the gateway at {self.url}: {error}") from error
        if response.is_success or (accept_missing and response.status_code == 404):
            return response.content
        try:
            stated = response.json()["error"]
            refusal = Refusal(response.status_code, stated["code"], stated["message"])
        except (ValueError, KeyError, TypeError):
            refusal = Refusal(
                response.status_code, "http_error", f"{self.url} answered {response.status_code}."
            )
        raise refusal


def user_in(config: Mapping[str, Any] | None) -> str | None:
    user = ((config or {}).get("configurable") or {}).get(USER)
    return None if user is None else str(user)
