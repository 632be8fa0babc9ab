"""The routes of the endpoints in the table."""

import asyncio
import contextlib
import itertools
from collections import Counter
from collections.abc import Iterator

from litestar.handlers import BaseRouteHandler

from sluiceway.conversation.values import string
from sluiceway.gateway.http.json import parse_object
from sluiceway.gateway.http.routing import route
from sluiceway.gateway.http.wire import Http
from sluiceway.gateway.llm.call import Models
from sluiceway.gateway.llm.end_user import digest_identifiers, named_user
from sluiceway.gateway.llm.endpoints import contexts
from sluiceway.gateway.llm.endpoints.batches import BatchCall, BatchFile, FileDeletion
from sluiceway.gateway.llm.endpoints.call import EndpointCall
from sluiceway.gateway.llm.endpoints.listing import list_own
from sluiceway.gateway.llm.endpoints.meters import TRANSCRIPT, Asked, Fields
from sluiceway.gateway.llm.endpoints.table import ENDPOINTS, Endpoint
from sluiceway.gateway.llm.endpoints.uploads import is_form, read_form
from sluiceway.gateway.llm.messages import anthropic_error
from sluiceway.gateway.llm.request import checked_fields
from sluiceway.gateway.llm.stored_ids import is_fit_for_path
from sluiceway.gateway.pipeline.limiting import Limiter
from sluiceway.gateway.pipeline.sinks import Buffer
from sluiceway.gateway.upstreams.client import reply_object
from sluiceway.policy.audit import write_audit
from sluiceway.policy.identity import Caller
from sluiceway.store.errors import Refusal, bad_request, not_found

UPLOADS_AT_ONCE = 16
"""For each tenant, since each may take `max_upload` of the disk."""

_uploads = Counter[str]()


def _route(path: str, rows: list[Endpoint]) -> BaseRouteHandler:
    by_method: dict[str, Endpoint] = {row.method: row for row in rows}

    async def handle(http: Http, models: Models, limiter: Limiter) -> None:
        row = by_method[http.method]
        if row.is_anthropics or "anthropic-version" in http.headers:
            http.error_body = anthropic_error
        caller = await http.identify()
        await limiter.check(caller)
        with contextlib.ExitStack() as cleanup:
            await _serve(http, models, caller, row, cleanup)

    handle.__doc__ = " ".join(f"{row.method}: {row.doc}" if rows[1:] else row.doc for row in rows)
    return route("/v1" + path.replace("}", ":str}"), *(row.method for row in rows))(handle)


async def _serve(
    http: Http, models: Models, caller: Caller, row: Endpoint, cleanup: contextlib.ExitStack
) -> None:
    ids = http.scope.get("path_params") or {}
    if not all(map(is_fit_for_path, ids.values())):
        raise not_found(row.of or "id")
    requests = await http.body() if row.is_anthropics and row.body else b""
    asked = await _read(http, caller, row._replace(body=None) if row.is_anthropics else row, cleanup)
    caller = await models.core.authority.with_body_user(caller, named_user(row.name, asked.body))
    digest_identifiers(row.name, asked.body, await models.core.store.keyring.of(caller.tenant))
    is_batch_file = row.of == "file" and asked.fields.purpose == "batch"
    if is_batch_file:  # it is read a line at a time
        await http.reserve(min(sum(each.content.size for each in asked.files), http.server.max_body))

    def new_call() -> EndpointCall:
        other = FileDeletion if row.name == "files.delete" else EndpointCall
        kind = BatchCall if row.of == "batch" else BatchFile if is_batch_file else other
        call = kind(models, row, asked, http.headers, http.query, ids, cleanup)
        if isinstance(call, BatchCall):
            call.address, call.requests = http.public_address(), requests
        return call

    # A batch that has been asked for may start, and then has to be settled whether its caller stays or not.
    with contextlib.nullcontext() if row.of == "batch" and row.body else http.until_disconnect():
        if row.is_listing:
            await list_own(http, caller, new_call)
        elif row.meter is TRANSCRIPT and asked.fields.response_format == "text" and not asked.fields.stream:
            asked.body["response_format"] = "json"  # which says how long the recording was
            await models.core.pipeline.call(caller, new_call(), reply := Buffer())
            if reply.status < 400:
                reply.data = f"{string(reply_object(reply.data), 'text') or ''}\n".encode()
                reply.headers["content-type"] = "text/plain; charset=utf-8"
            await reply.pass_to(http)
        elif row.of == "file" and row.body:
            await _store_file(http, models, caller, new_call())
        else:
            await models.core.pipeline.call(caller, new_call(), http)


async def _store_file(http: Http, models: Models, caller: Caller, call: EndpointCall) -> None:
    """A file has no price, so it counts against a limit of its own, and its size is audited."""
    authority, size = models.core.authority, sum(each.content.size for each in call.asked.files)
    await authority.count(caller, "upload_bytes_per_day", size)
    try:
        made = (await models.core.pipeline.call(caller, call, http)).call
    except Refusal:
        await authority.count(caller, "upload_bytes_per_day", -size)
        raise
    if made.status >= 400:
        await authority.count(caller, "upload_bytes_per_day", -size)
    else:  # the caller has its reply, and may hang up
        entry = authority.entry(caller, "file_uploaded", str(size))
        await asyncio.shield(write_audit(models.core.store, entry))


async def _read(http: Http, caller: Caller, row: Endpoint, cleanup: contextlib.ExitStack) -> Asked:
    has_form = row.body == "form" and is_form(http.headers)
    if has_form:
        cleanup.enter_context(_uploading(caller.tenant))
        body, files = await read_form(http, cleanup)
    else:
        body, files = parse_object(await http.body() or b"{}") if row.body else {}, []
    if row.of == "file" and row.body and not files:
        raise bad_request("The body must be multipart/form-data, with a `file`.")
    # Some servers ignore the case of names, and a file's field must not stand in for a setting.
    for name in (*(name for name in body if name != name.casefold()), *(each.field for each in files)):
        if name.casefold() in Fields.__struct_fields__:
            raise bad_request(f"`{name}` must be spelled `{name.casefold()}`, and cannot be a file.")
    fields = checked_fields(body, Fields, strict=not has_form)
    if row.meter and not ((fields.model or row.default_model) and (fields.model or "").isprintable()):
        raise bad_request("`model` is required, as a name of printable characters.")
    return Asked(body, fields, files)


@contextlib.contextmanager
def _uploading(tenant: str) -> Iterator[None]:
    if _uploads[tenant] >= UPLOADS_AT_ONCE:
        message = f"This tenant has {UPLOADS_AT_ONCE} uploads under way. Try again shortly."
        raise Refusal(429, "rate_limit_exceeded", message, retry_after=1)
    _uploads[tenant] += 1
    try:
        yield
    finally:
        _uploads[tenant] -= 1


_by_path = itertools.groupby(sorted(ENDPOINTS, key=lambda row: row.path), lambda row: row.path)
ROUTES = [*contexts.ROUTES, *(_route(path, list(rows)) for path, rows in _by_path)]
