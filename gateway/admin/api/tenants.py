"""Tenants and their keys."""

from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from sluiceway.gateway.a2a.proxy import AgentProxy
from sluiceway.gateway.a2a.routes import HostedAgents
from sluiceway.gateway.admin.api.operations import AdminRequest, Operation, Query
from sluiceway.gateway.admin.api.paging import Page, Paging, page
from sluiceway.gateway.llm.call import Models
from sluiceway.gateway.llm.settings import fallbacks_in
from sluiceway.gateway.mcp.proxy import McpProxy
from sluiceway.policy.erasure import erase
from sluiceway.policy.keys import ShownKey, shown
from sluiceway.policy.lint import doubts
from sluiceway.policy.model import Key, Policy
from sluiceway.policy.tenant_changes import Condition, no_tenant
from sluiceway.policy.tenants import Stored, Tenants
from sluiceway.store.errors import Refusal, bad_request

Json = Annotated[Any, Meta(extra_json_schema={"type": ["object", "null"]})]


class Tenant(msgspec.Struct, kw_only=True):
    tenant: str
    owner: Literal["api", "file"]
    policy: Annotated[Json, Meta(description="As it was sent. Null where a file owns it.")]
    version: Annotated[str | None, Meta(description="The policy in force, as the audit log names it.")]
    problem: Annotated[str | None, Meta(description="Why the tenant is closed, if it is.")]


class ChangedTenant(Tenant, kw_only=True):
    replaced: Annotated[Json, Meta(description="The policy that this one replaced, if any.")]
    warnings: Annotated[list[str], Meta(description="What is valid but probably not meant, such as a typo.")]


class Removal(Query, kw_only=True):
    erase: Annotated[bool, Meta(description="Also erase all of its content and end users.")] = False


class RemovedTenant(msgspec.Struct):
    tenant: str
    erased_rows: int


class NewKey(ShownKey, kw_only=True):
    key: Annotated[str, Meta(description="The key itself, which is stored nowhere.")]


class RevokedKeys(msgspec.Struct):
    data: list[ShownKey]


async def list_tenants(request: AdminRequest) -> None:
    """Lists the tenants of the API and of the files, by name."""
    tenants = request.tenants
    await request.http.reply(
        page(tenants.policies.tenants(), request.query, lambda name: _tenant(tenants, name))
    )


async def get_tenant(request: AdminRequest) -> None:
    """Gives a tenant's policy, and its `ETag`."""
    stored = _stored(request)
    headers = {"etag": stored.etag} if stored else {}
    await request.http.reply(_tenant(request.tenants, request.tenant), headers=headers)


async def put_tenant(request: AdminRequest) -> None:
    """Makes a tenant, or replaces its whole policy and keeps its keys."""
    condition = _condition(request)
    text, fields = await request.body()
    if "tenant" in fields or "keys" in fields:
        raise bad_request("Leave `tenant` and `keys` out. The path names the tenant, and keys have a route.")
    before, after = await request.editor.put(text, condition)
    await request.tenants.catch_up()
    own = msgspec.structs.replace(_tenant(request.tenants, request.tenant), policy=_policy(after))
    reply = ChangedTenant(
        **msgspec.structs.asdict(own), replaced=_policy(before), warnings=_warnings(request)
    )
    await request.http.reply(reply, 200 if before else 201, {"etag": after.etag})


async def remove_tenant(request: AdminRequest) -> None:
    """Removes a tenant and its keys for good. Its name cannot be used again."""
    tenant, erases = request.tenant, request.query.erase
    if not (erases and tenant in request.tenants.removed):
        await request.editor.remove(_condition(request))
    rows = 0
    if erases:
        await request.store.keyring.of(tenant)  # a tenant that never called has no key yet
        rows = await erase(request.store, tenant, by=request.admin)
    await request.http.reply(RemovedTenant(tenant, rows))


async def list_keys(request: AdminRequest) -> None:
    """Lists a tenant's keys by name, without the keys themselves."""
    stored = _stored(request)
    keys = stored.keys if stored else request.http.server.authority.policy(request.tenant).keys
    by_place = {f"{key.name} {key.digest}": key for key in (shown(request.tenant, each) for each in keys)}
    await request.http.reply(page(by_place, request.query, by_place.__getitem__))


async def add_key(request: AdminRequest) -> None:
    """Makes a key, and shows it this once."""
    _, fields = await request.body()
    secret, key = await request.editor.add_key(fields)
    await request.http.reply(NewKey(key=secret, **msgspec.structs.asdict(shown(request.tenant, key))), 201)


async def revoke_key(request: AdminRequest) -> None:
    """Revokes every key of this name, or the one with this digest."""
    revoked = await request.editor.revoke_keys(request.path["key"])
    await request.http.reply(RevokedKeys([shown(request.tenant, key) for key in revoked]))


def _stored(request: AdminRequest) -> Stored | None:
    """None for a file's tenant."""
    stored = request.tenants.stored.get(request.tenant)
    if not request.tenants.policies.has(request.tenant):
        raise no_tenant(request.tenant, stored)
    return stored


def _tenant(tenants: Tenants, name: str) -> Tenant:
    stored, loaded = tenants.stored.get(name), tenants.policies.by_tenant.get(name)
    return Tenant(
        tenant=name,
        owner="api" if stored else "file",
        policy=_policy(stored),
        version=loaded.version if loaded else None,
        problem=tenants.policies.closed.get(name),
    )


def _warnings(request: AdminRequest) -> list[str]:
    parts, loaded = request.http.server.parts, request.tenants.policies.by_tenant.get(request.tenant)
    defined = {
        "models": parts[Models].directory.models,
        "agents": parts[AgentProxy].agents,
        "mcp": parts[McpProxy].servers,
        "graphs": parts[HostedAgents].names(),
    }
    found = doubts(loaded.policy, defined, {}, fallbacks_in(parts[Models].directory.models)) if loaded else ()
    return [f"{'.'.join(map(str, at))}: {doubt.strip()}" for at, doubt in found]


def _policy(stored: Stored | None) -> msgspec.Raw | None:
    return msgspec.Raw(stored.policy) if stored and stored.policy else None


def _condition(request: AdminRequest) -> Condition:
    """With no header, the policy has to be what it was when the request arrived."""
    headers, seen = request.http.headers, request.tenants.stored.get(request.tenant)

    def names(header: str, stored: Stored | None) -> bool:
        # A proxy that compresses a reply marks its ETag as weak.
        tags = {each.strip().removeprefix("W/").strip('"') for each in headers[header].split(",")}
        return stored is not None and bool(tags & {"*", stored.etag.strip('"')})

    def check(stored: Stored | None) -> None:
        if "if-none-match" in headers and names("if-none-match", stored):
            raise Refusal(412, "tenant_exists", f"The tenant `{request.tenant}` exists already.")
        if "if-match" in headers:
            if not names("if-match", stored):
                raise Refusal(412, "version_conflict", "The policy has changed. Read it again.")
        elif (stored and stored.policy) != (seen and seen.policy):
            raise Refusal(
                409, "version_conflict", "Another request has just changed the policy. Read it again."
            )

    return check


IF_MATCH = {"If-Match": "Go ahead only if the policy still has this `ETag`."}
IF_NEW = {"If-None-Match": "With `*`, go ahead only if the tenant does not exist."}
TENANT = "/admin/v1/tenants/{tenant}"
OPERATIONS = [
    Operation("GET", "/admin/v1/tenants", list_tenants, Page[Tenant], query=Paging),
    Operation("GET", TENANT, get_tenant, Tenant),
    Operation(
        *("PUT", TENANT, put_tenant, ChangedTenant, (200, 201)),
        body=Policy,
        without=("tenant", "keys"),
        headers=IF_MATCH | IF_NEW,
    ),
    Operation("DELETE", TENANT, remove_tenant, RemovedTenant, query=Removal, headers=IF_MATCH),
    Operation("GET", f"{TENANT}/keys", list_keys, Page[ShownKey], query=Paging),
    Operation("POST", f"{TENANT}/keys", add_key, NewKey, (201,), body=Key, without=("sha256",)),
    Operation("DELETE", f"{TENANT}/keys/{{key}}", revoke_key, RevokedKeys),
]
