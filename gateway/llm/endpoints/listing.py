"""Listing files or batches. Tenants share an account, so its pages are read until enough are the caller's."""

from collections.abc import Callable
from urllib.parse import parse_qs

from sluiceway.conversation.values import Object, objects, string
from sluiceway.gateway.http.wire import Http
from sluiceway.gateway.llm.endpoints.batches import BatchCall
from sluiceway.gateway.llm.endpoints.call import EndpointCall
from sluiceway.gateway.llm.endpoints.contexts import NOT_SERVED
from sluiceway.gateway.pipeline.sinks import Buffer
from sluiceway.gateway.upstreams.client import UpstreamFailure, reply_object
from sluiceway.policy.identity import Caller
from sluiceway.store.errors import bad_request, not_found

MOST_PAGES = 200
PAGE_SIZES = {"file": 1000, "batch": 100}
PAGE = "page_"


async def list_own(http: Http, caller: Caller, new_call: Callable[[], EndpointCall]) -> None:
    """One upstream's after another's, each in the upstream's own order."""
    first = new_call()
    access, query, size = first.models.access, dict(first.query), PAGE_SIZES[first.row.of or ""]
    cursor_name = "after_id" if first.is_anthropics else "after"
    cursor, limit = query.pop(cursor_name, None), query.pop("limit", str(size))
    if "before_id=" in http.query or not (limit.isdecimal() and len(limit) < 6 and int(limit)):
        raise bad_request(f"A list takes a `limit` of 1 or more, and pages forward with `{cursor_name}`.")
    homes = await access.holders(caller, first.row.of or "", first.homes(caller))
    own, pages, given = list[Object](), 0, parse_qs(http.query)
    # Anthropic pages files by token. Ours names the next file, which a caller has had no chance to delete.
    awaited, wanted = given.get("page", [""])[0].removeprefix(PAGE), given.get("ids[]") or given.get("ids")
    position = {cursor_name: cursor} if cursor else {}
    while cursor and homes and not await access.open_ids(caller, homes[0], [cursor]):
        homes.pop(0)
    if cursor and not homes:
        raise not_found(first.row.of or "")
    while homes and len(own) <= int(limit):
        if pages == MOST_PAGES:
            raise UpstreamFailure(
                502, "upstream_broken", f"The upstream's list is over {MOST_PAGES} pages long."
            )
        call, reply = new_call(), Buffer()
        call.only_to, call.skips_rate_limits, pages = homes[:1], pages > 0, pages + 1
        call.query = [*query.items(), ("limit", str(size)), *position.items()]
        await call.models.core.pipeline.call(caller, call, reply)
        if reply.status >= 400 and reply.status not in NOT_SERVED:
            return await reply.pass_to(http)
        page = reply_object(reply.data) or {}
        listed = {name: each for each in objects(page.get("data")) if (name := string(each, "id"))}
        for name, detail in (await access.open_ids(caller, homes[0], list(listed))).items():
            if awaited not in ("", name) or (wanted and name not in wanted):
                continue
            awaited = ""
            own.append(listed[name])
            if isinstance(call, BatchCall):
                call.point_here(listed[name])
                await call.claim_results(caller, homes[0], listed[name], detail)
        position = {cursor_name: next(reversed(listed))} if listed and page.get("has_more") else {}
        if not position and (token := string(page, "next_page")):
            position = {"page": token}
        if not position:
            homes.pop(0)
    if awaited:
        raise not_found("page")
    shown, later = own[: int(limit)], own[int(limit) :]
    ends = {"first_id": shown[0]["id"] if shown else None, "last_id": shown[-1]["id"] if shown else None}
    if first.is_anthropics:
        ends["next_page"] = PAGE + later[0]["id"] if later else None
    return await http.reply({"object": "list", "data": shown, "has_more": bool(later), **ends})
