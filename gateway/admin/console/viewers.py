"""Who is looking. Rights are looked up on every request, so a session grants nothing itself."""

import base64
import hmac
import secrets
import time
from typing import TypeVar

import msgspec

from sluiceway.gateway.admin.access import ADMIN
from sluiceway.gateway.admin.parts import AdminParts
from sluiceway.gateway.sso.provider import Attempt, Provider
from sluiceway.policy.identity import Caller, Tags, key_digest
from sluiceway.policy.people import Person
from sluiceway.store.database import Tx
from sluiceway.store.errors import not_found
from sluiceway.store.records.base import now
from sluiceway.store.sealing import GATEWAY, BrokenSeal

CLOCK_SKEW_SECONDS = 3600
SESSION_SECONDS = 12 * 3600
PERSON_SESSION_SECONDS = 3600
"""Shorter, because the provider is asked about a person only at sign-in."""


class Session(msgspec.Struct, frozen=True):
    digest: str
    """Of the admin token or the key that signed in, or of the person's provider."""
    csrf: str
    expires_at: float
    person: Person | None = None


Kept = TypeVar("Kept", Session, Attempt)
_ROWS = {Session: "console session", Attempt: "console sign-in"}


class Viewer(msgspec.Struct, frozen=True):
    name: str
    tenant: str | None
    """None for the admin, who sees every tenant."""
    approver: bool
    csrf: str | None = None
    """None without a session. Such a viewer can only read."""
    tenants: tuple[str, ...] = ()
    """All that a person may switch between."""

    def within(self, tenant: str | None) -> str | None:
        """The tenant to read, given the one asked for. Another's is answered like an invented one."""
        if self.tenant is not None and tenant not in (None, self.tenant):
            raise not_found("tenant")
        return self.tenant or tenant

    async def as_caller(self, gateway: AdminParts, tenant: str) -> Caller:
        if self.within(tenant) not in gateway.authority.policies.by_tenant:
            raise not_found("tenant")
        return await gateway.authority.admit(tenant, Tags(), key=self.name, approver=self.approver)


async def holder_of(gateway: AdminParts, digest: str, csrf: str | None = None) -> Viewer | None:
    token = gateway.server.admin_token
    if token and hmac.compare_digest(digest, key_digest(token)):
        return Viewer(ADMIN, None, approver=True, csrf=csrf)
    await gateway.authority.refresh(None)
    policy, key = gateway.authority.policies.by_digest.get(digest, (None, None))
    if policy and key and key.console and not key.has_expired(now()):
        return Viewer(key.name, policy.tenant, key.approver, csrf)
    return None


async def person_as_viewer(
    gateway: AdminParts, person: Person, asked: str | None, csrf: str | None = None
) -> Viewer | None:
    """A person who has several tenants sees one at a time: the one `asked` for, or else the first."""
    if gateway.sign_on.is_admin(person):
        return Viewer(person.name, None, approver=True, csrf=csrf)
    rights = await gateway.sign_on.rights(person)
    if not (tenants := sorted(name for name, each in rights.items() if each.console)):
        return None
    tenant = asked if asked and asked in tenants else tenants[0]
    return Viewer(person.name, tenant, rights[tenant].approver, csrf, tuple(tenants))


def digest_of(provider: Provider) -> str:
    """A person's session ends when the config names another provider."""
    settings = provider.settings
    return key_digest(repr((settings.issuer, settings.client_id, settings.groups_claim)))


def new_session(digest: str, person: Person | None = None) -> Session:
    seconds = PERSON_SESSION_SECONDS if person else SESSION_SECONDS
    return Session(digest, secrets.token_urlsafe(24), time.time() + seconds, person)


async def session_holder(gateway: AdminParts, cookie: str, asked: str | None) -> Viewer | None:
    if (session := await opened(gateway, cookie, Session)) is None:
        return None
    ended = "SELECT 1 FROM ended_sessions WHERE id = ?"
    if await gateway.store.db.read(lambda tx: tx.one(ended, key_digest(session.csrf))):
        return None
    if session.person is None:
        return await holder_of(gateway, session.digest, session.csrf)
    provider = gateway.sign_on.provider
    if provider is None or session.digest != digest_of(provider):
        return None
    await provider.published()  # refuses while the provider is down
    return await person_as_viewer(gateway, session.person, asked, session.csrf)


async def end_session(gateway: AdminParts, session: Session) -> None:
    """For every process, and for every copy of its cookie."""

    def end(tx: Tx) -> None:
        tx.run("DELETE FROM ended_sessions WHERE expires_at < ?", time.time() - CLOCK_SKEW_SECONDS)
        sql = "INSERT INTO ended_sessions VALUES (?, ?) ON CONFLICT DO NOTHING"
        tx.run(sql, key_digest(session.csrf), session.expires_at)

    await gateway.store.db.write(end)


async def sealed(gateway: AdminParts, value: Session | Attempt) -> str:
    """The value of its cookie."""
    keys = await gateway.store.keyring.of(GATEWAY)
    data = keys.seal(msgspec.msgpack.encode(value), _ROWS[type(value)])
    return base64.urlsafe_b64encode(data).decode().rstrip("=")


async def opened(gateway: AdminParts, cookie: str, kind: type[Kept]) -> Kept | None:
    keys = await gateway.store.keyring.of(GATEWAY)
    try:
        data = keys.unseal(base64.urlsafe_b64decode(cookie + "=="), _ROWS[kind])
        value = msgspec.msgpack.decode(data, type=kind)
    except (ValueError, BrokenSeal):
        return None
    return value if value.expires_at > time.time() else None
