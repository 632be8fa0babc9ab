"""Declaring an operation once, for both its route and the OpenAPI description."""

import contextlib
import re
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar
from urllib.parse import parse_qsl

import msgspec
from litestar.handlers import BaseRouteHandler
from litestar.types import Method

from sluiceway.gateway.admin.access import NotAnAdmin, admin_name
from sluiceway.gateway.admin.parts import AdminParts
from sluiceway.gateway.http.errors import unknown_path
from sluiceway.gateway.http.json import parse_object
from sluiceway.gateway.http.memory import ADMINS
from sluiceway.gateway.http.routing import route
from sluiceway.gateway.http.wire import Http
from sluiceway.policy.tenant_changes import TenantEditor
from sluiceway.policy.tenants import Tenants
from sluiceway.policy.yaml_files import suggestion
from sluiceway.store.errors import Refusal, StoreUnavailable, bad_request
from sluiceway.store.records.audit import Audit
from sluiceway.store.records.base import now
from sluiceway.store.sealing import GATEWAY
from sluiceway.store.store import Store

LARGEST_BODY = 256 * 1024

T = TypeVar("T")


class Query(msgspec.Struct, kw_only=True):
    """An operation's parameters. An unknown one is refused, since a mistyped filter would widen a report."""


@dataclass(frozen=True)
class AdminRequest:
    http: Http
    admin: str
    store: Store
    tenants: Tenants
    path: Mapping[str, str]
    query: Any

    @property
    def tenant(self) -> str:
        return self.path["tenant"]

    @property
    def editor(self) -> TenantEditor:
        return TenantEditor(self.tenants, self.tenant, self.admin)

    async def body(self) -> tuple[str, dict[str, Any]]:
        """As text, and as an object."""
        raw = await self.http.body(most=LARGEST_BODY)
        fields = parse_object(raw)
        return raw.decode().strip(), fields


Handler = Callable[[AdminRequest], Awaitable[None]]


class Operation(NamedTuple):
    method: Method
    path: str
    handler: Handler
    reply: Any
    """The type of its JSON, or `str` for CSV."""
    statuses: tuple[int, ...] = (200,)
    query: type[Query] = Query
    body: type[msgspec.Struct] | None = None
    without: tuple[str, ...] = ()
    """Fields of `body` that a request leaves out."""
    headers: Mapping[str, str] = {}

    def route(self) -> BaseRouteHandler:
        async def serve(http: Http, parts: AdminParts) -> None:
            http.reply_headers["cache-control"] = "no-store"
            admin = None
            try:
                admin, http.tenant = await admin_name(http), ADMINS
                if (tenants := http.server.parts.get(Tenants)) is None:  # a sidecar
                    raise unknown_path()
                path, query = self._names(http), self._query(http)
                await tenants.catch_up()
                await self.handler(AdminRequest(http, admin, parts.store, tenants, path, query))
            except Refusal as refusal:
                if admin is None or self.method != "GET":
                    await self._audit(parts, admin, refusal)
                raise

        serve.__doc__ = self.handler.__doc__
        # The router decodes a %2F before it splits, so a last name has to be a whole path to it.
        typed = re.sub(r"\{(key|user)}", r"{\1:path}", self.path).replace("{tenant}", "{tenant:str}")
        return route(typed, self.method)(serve)

    async def _audit(self, parts: AdminParts, admin: str | None, refusal: Refusal) -> None:
        """The path is given as declared, since a real one holds whatever its sender wrote."""
        entry = Audit(
            tenant=GATEWAY,
            action="denied",
            subject=f"{self.method} {self.path}: {refusal.code}",
            rule="admin",
            key=refusal.name if isinstance(refusal, NotAnAdmin) else admin,
            happened_at=now(),
        )
        with contextlib.suppress(StoreUnavailable):  # the refusal stands, and the metrics count it
            await parts.authority.denials.write(entry)

    def _names(self, http: Http) -> dict[str, str]:
        wanted, given = self.path.strip("/").split("/"), http.segments()
        # A client turns `users/..` into the tenant's own path with a slash, which must not remove it.
        if len(wanted) != len(given) or http.raw_path.endswith("/"):
            raise unknown_path()
        return {name[1:-1]: value for name, value in zip(wanted, given, strict=True) if name[0] == "{"}

    def _query(self, http: Http) -> Query:
        given: dict[str, str] = {}
        for name, value in parse_qsl(http.query, keep_blank_values=True):
            if name not in (known := self.query.__struct_fields__):
                raise bad_request(f"There is no parameter `{name}`. {suggestion(name, known)}")
            if name in given:
                raise bad_request(f"The parameter `{name}` is given twice.")
            given[name] = value
        try:
            return msgspec.convert(given, self.query, strict=False)
        except msgspec.ValidationError as error:
            raise bad_request(f"{error}.".replace("`$.", "`")) from None
