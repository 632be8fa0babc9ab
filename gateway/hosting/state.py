"""The state routes. A key's version is its ETag."""

import math
import re
from urllib.parse import parse_qsl, unquote

import msgspec

from sluiceway.gateway.http.routing import route
from sluiceway.gateway.http.wire import Http
from sluiceway.policy.state import ABSENT, LARGEST_PAGE, State
from sluiceway.store.errors import Refusal, bad_request


@route("/v1/state/{address:path}", "GET", "PUT", "DELETE")
async def state(http: Http, state: State) -> None:
    """Reads and writes the tenant's state.

    - `GET /v1/state/NAMESPACE/KEY` returns the value exactly as it was put, with its version as the `ETag`.
    - `PUT /v1/state/NAMESPACE/KEY` returns `{version}`. `?ttl=SECONDS` makes the value expire.
    - `DELETE /v1/state/NAMESPACE/KEY` returns `{deleted: true}`, or 404.
    - `GET /v1/state/NAMESPACE` returns `{keys, next}`, with up to `?limit=1000` keys. Pass `next` as
      `?after=` for more. Keys are sorted within a page, but not across pages.
    """
    caller, query = await http.identify(), dict(parse_qsl(http.query))
    await http.server.authority.count(caller, "state_requests_per_minute")
    namespace, key = _address(http.raw_path)
    if not key:
        if http.method != "GET":
            raise Refusal(405, "method_not_allowed", "Name a key: /v1/state/NAMESPACE/KEY.")
        limit = int(_positive(query, "limit") or LARGEST_PAGE)
        page = await state.keys(caller, namespace, after=query.get("after", ""), limit=limit)
        await http.reply({"keys": page.keys, "next": page.next})
    elif http.method == "GET":
        entry = await state.get(caller, namespace, key)
        await http.reserve(len(entry.value))
        await http.reply(entry.value, headers={"etag": f'"{entry.version}"'})
    elif http.method == "PUT":
        value, ttl = _json(await http.body()), _positive(query, "ttl")
        version = await state.put(caller, namespace, key, value, ttl=ttl, if_version=_expected_version(http))
        await http.reply({"version": version}, headers={"etag": f'"{version}"'})
    else:
        await state.delete(caller, namespace, key, if_version=_expected_version(http))
        await http.reply({"deleted": True})


@route("/v1/whoami", "GET")
async def whoami(http: Http) -> None:
    """Returns the tenant, agent, end user and run that the credential stands for."""
    caller = await http.identify()
    await http.reply(
        {
            "tenant": caller.tenant,
            "agent": caller.agents[-1] if caller.agents else None,
            "user": caller.user,
            "run": caller.run_id if caller.run_named else None,
            "route": list(caller.hops),
            "key": caller.key,
        }
    )


def _address(path: str) -> tuple[str, str]:
    """A key keeps its own slashes. A doubled one anywhere else is taken for one, or refused."""
    found = re.fullmatch(r"/+v1/+state/+([^/]+)/?(.*)", path, re.DOTALL)
    if not found or found[2].startswith("/"):
        raise bad_request("The path must be /v1/state/NAMESPACE/KEY. Write a slash that begins a key as %2F.")
    return unquote(found[1]), unquote(found[2])


def _expected_version(http: Http) -> int | None:
    if http.headers.get("if-none-match") == "*":
        return ABSENT
    if "if-match" not in http.headers:
        return None
    version = http.headers["if-match"].removeprefix("W/").strip('"')
    if not (version.isascii() and version.isdigit() and len(version) < 19):
        raise bad_request("If-Match must be the ETag of an earlier reply.")
    return int(version)


def _positive(query: dict[str, str], name: str) -> float | None:
    try:
        number = float(query[name]) if name in query else None
    except ValueError:
        number = 0
    if number is not None and not 0 < number < math.inf:
        raise bad_request(f"`{name}` must be a number above 0.")
    return number


def _json(body: bytes) -> bytes:
    try:
        msgspec.json.decode(body)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        raise bad_request("The body must be a JSON value.") from None
    return body


ROUTES = [state, whoami]
