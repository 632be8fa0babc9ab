"""Recognising people in requests."""

import contextlib
import re
from collections.abc import AsyncIterator
from urllib.parse import parse_qsl

from sluiceway.gateway.http.wire import Http, Scope, credential_in
from sluiceway.gateway.sso.failures import Failures
from sluiceway.gateway.sso.provider import Provider
from sluiceway.gateway.sso.settings import OidcSettings
from sluiceway.gateway.upstreams.client import Upstreams
from sluiceway.policy.authority import Authority
from sluiceway.policy.identity import Caller, Tags, current_caller, key_digest
from sluiceway.policy.people import Person, Rights, rights_of
from sluiceway.store.errors import Refusal, bad_request
from sluiceway.store.store import Store

_JWT = re.compile(r"ey[\w-]+\.[\w-]+\.[\w-]*", re.ASCII)


class SignOn:
    def __init__(self, store: Store, authority: Authority, upstreams: Upstreams) -> None:
        self.provider: Provider | None = None
        self.guesses = Failures(store)
        self._authority = authority
        self._upstreams = upstreams

    def configure(self, settings: OidcSettings | None) -> None:
        if settings != (self.provider.settings if self.provider else None):
            self.provider = Provider(settings, self._upstreams) if settings else None

    @contextlib.asynccontextmanager
    async def limited(self, scope: Scope) -> AsyncIterator[None]:
        """A signature cannot be guessed, so a good one always passes, and nobody can lock others out."""
        try:
            yield
        except Refusal as refusal:
            if refusal.status == 401:
                await self.guesses.count(scope)
            raise

    async def bearer(self, scope: Scope, credential: str | None) -> Person | None:
        """Whose token this is. None if it is some other kind of credential."""
        if not (self.provider and credential and _JWT.fullmatch(credential)):
            return None
        async with self.limited(scope):
            return await self.provider.holder_of(credential)

    def is_admin(self, person: Person) -> bool:
        return bool(self.provider and any(map(person.is_among, self.provider.settings.admins)))

    async def rights(self, person: Person) -> dict[str, Rights]:
        await self._authority.refresh(None)
        return rights_of(person, self._authority.policies)

    async def key_or_approver(self, http: Http) -> Caller:
        """The caller of an approvals route: a key's holder, or a person who approves for a tenant."""
        credential = credential_in(http.headers) or ""
        is_key = key_digest(credential) in self._authority.policies.by_digest
        if is_key or (person := await self.bearer(http.scope, credential)) is None:
            return await http.identify(may_finish_work=True)
        rights, asked = await self.rights(person), dict(parse_qsl(http.query)).get("tenant")
        tenants = [name for name, each in rights.items() if each.approver and asked in (None, name)]
        if not tenants:
            message = (
                f"No entry in a policy's `people` makes {person.name} an approver here,"
                f" or that policy's file has a mistake.{person.hint}"
            )
            refusal = Refusal(403, "permission_denied", message, rule="people.approver")
            # Only a tenant that knows the person audits it, so that outsiders cannot fill its log.
            for known in (name for name in rights if asked in (None, name)):
                caller = await self._authority.admit(known, Tags(), key=person.name)
                await self._authority.refuse(caller, refusal, "approvals", observable=False)
            raise refusal
        if len(tenants) > 1:
            raise bad_request(f"{person.name} approves for several tenants. Name one with `?tenant=NAME`.")
        http.caller = await self._authority.admit(tenants[0], Tags(), key=person.name, approver=True)
        current_caller.set(http.caller)
        return http.caller
