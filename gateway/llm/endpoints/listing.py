"""Listing files or batches. Tenants share an account, so its pages are read until enough are the caller's."""

from collections.abc import Callable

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


async def list_own(http: Http, caller: Caller, new_call: Callable[[], EndpointCall]) -> None:
    """One upstream's after another's, each in the upstream's own order."""
    first = new_call()
    access, query, size = first.models.access, dict(first.query), PAGE_SIZES[first.row.of or ""]
    cursor_name = "after_id" if first.is_anthropics else "after"
    cursor, limit = query.pop(cursor_name, None), query.pop("limit", str(size))
    if "before_id=" in http.query or not (limit.isdecimal() and len(limit) < 6 and int(limit)):
        raise bad_request(f"A list takes a `limit` of 1 or more, and pages forward with `{cursor_name}`.")
    homes = await access.holders(caller, first.row.of or "", first.homes(caller))
    own, pages = list[Object](), 0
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
        call.query = [*query.items(), ("limit", str(size)), *([(cursor_name, cursor)] if cursor else [])]
        await call.models.core.pipeline.call(caller, call, reply)
        if reply.status >= 400 and reply.status not in NOT_SERVED:
            return await reply.pass_to(http)
        page = reply_object(reply.data) or {}
        listed = {name: each for each in objects(page.get("data")) if (name := string(each, "id"))}
        for name, detail in (await access.open_ids(caller, homes[0], list(listed))).items():
            own.append(listed[name])
            if isinstance(call, BatchCall):
                call.point_here(listed[name])
                await call.claim_results(caller, homes[0], listed[name], detail)
        cursor = next(reversed(listed), None) if page.get("has_more") else None
        if cursor is None:
            homes.pop(0)
    shown = own[: int(limit)]
    ends = {"first_id": shown[0]["id"] if shown else None, "last_id": shown[-1]["id"] if shown else None}
    return await http.reply({"object": "list", "data": shown, "has_more": len(own) > len(shown), **ends})
