"""Push notifications. The agent is given an address at the gateway, and never the caller's own.

That address holds all that a delivery needs, sealed, so that any replica can take it.
"""

import base64
from urllib.parse import quote, unquote

import msgspec
from yarl import URL

from sluiceway.conversation.values import Object, field, string
from sluiceway.gateway.a2a.conversations import AgentConversation
from sluiceway.gateway.a2a.errors import invalid_params, no_push
from sluiceway.gateway.a2a.request import Request
from sluiceway.gateway.pipeline.adapters import Core
from sluiceway.policy.identity import Caller
from sluiceway.store.errors import Refusal, newer
from sluiceway.store.records.base import Json
from sluiceway.store.sealing import GATEWAY, BrokenSeal, TenantKeys

PUSH = "push"
FORMAT = 1
SUBSCRIPTION_SECONDS = 30 * 24 * 3600

_CALLERS_OWN = ("url", "token", "authentication")


class Subscription(msgspec.Struct, array_like=True):
    """Agents keep it across upgrades. A later format keeps its number first."""

    format: int
    config: Object
    """The address and the credentials that the caller gave."""
    subscriber: str
    """A run token, so that deliveries end with the caller's key or end user."""
    conversation: AgentConversation


async def divert(
    core: Core, caller: Caller, agent: str, request: Request, conversation: AgentConversation
) -> None:
    """Check each address in the request against the policy, and put the gateway's in its place."""
    for config in request.push_configs():
        await core.authority.require(caller, "webhooks", checked_address(config["url"]))
        credentials(config)
        # Never the request's Host, by which a caller could point the agent anywhere.
        if not (address := core.server.public_url or core.server.local_url):
            raise no_push(agent)
        subscriber = msgspec.structs.replace(caller, parent_id=None, tracestate=None)
        subscription = Subscription(
            FORMAT,
            {key: config.pop(key) for key in _CALLERS_OWN if key in config},
            await core.authority.token_for(subscriber, SUBSCRIPTION_SECONDS),
            conversation,
        )
        keys = await core.store.keyring.of(GATEWAY)
        sealed = base64.urlsafe_b64encode(keys.seal(msgspec.json.encode(subscription), PUSH, agent))
        config["url"] = (
            f"{address.rstrip('/')}/a2a/{quote(agent, safe='')}/{PUSH}/{sealed.decode().rstrip('=')}"
        )


def show_configs(keys: TenantKeys, agent: str, result: Json) -> bool:
    """Put the caller's own addresses and credentials back into an agent's account of its configs."""
    if isinstance(result, list):
        return any([show_configs(keys, agent, each) for each in result])  # noqa: C419 - each must change
    if not isinstance(result, dict):
        return False
    if subscription := opened(keys, agent, (string(result, "url") or "").rpartition("/")[2]):
        result.update(subscription.config)
        return True
    return show_configs(keys, agent, list(result.values()))


def opened(keys: TenantKeys, agent: str, sealed: str) -> Subscription | None:
    try:
        plain = keys.unseal(base64.urlsafe_b64decode(sealed + "=="), PUSH, agent)
    except (BrokenSeal, ValueError):
        return None
    fields = msgspec.json.decode(plain)
    if fields[0] > FORMAT:
        raise Refusal(503, "newer_format", newer("This subscription", fields[0]))
    return msgspec.convert(fields, Subscription)


def checked_address(url: str) -> str:
    """An address that means to every server what it seems to mean to the policy's patterns."""
    try:
        parts = URL(url)
    except ValueError:
        raise invalid_params("The push address is not a URL.") from None
    if parts.scheme not in ("http", "https") or not parts.host or not url.isprintable():
        raise invalid_params("The push address must start with http:// or https://.")
    if (
        "@" in url.split("/")[2]
        or "\\" in url
        or " " in url
        or ".." in unquote(url).partition("?")[0].split("/")
    ):
        raise invalid_params("The push address cannot hold a user name, a space, a backslash or `..`.")
    return url


def credentials(config: Object) -> dict[str, str]:
    headers = {"x-a2a-notification-token": token} if (token := string(config, "token")) else {}
    if secret := string(config, "authentication", "credentials"):
        schemes = field(config, "authentication", "schemes")
        first = schemes[0] if isinstance(schemes, list) and schemes else "Bearer"
        headers["authorization"] = f"{string(config, 'authentication', 'scheme') or first} {secret}"
    if not all(value.isascii() and value.isprintable() for value in headers.values()):
        raise invalid_params(
            "A push token or credential holds a line break, or a character that is not ASCII."
        )
    return headers
