"""The tenants in force: those of the policy files, and those that the admin API keeps in the database."""

import asyncio
import hashlib

import msgspec

from sluiceway.policy.json_documents import JsonDocument
from sluiceway.policy.model import FORMAT, Key, Policy
from sluiceway.policy.registry import Bases, LoadedPolicy, Policies, PolicyFolder, extended
from sluiceway.policy.yaml_files import Document, suggestion
from sluiceway.store.database import Database
from sluiceway.store.errors import Refusal, SluicewayError, newer
from sluiceway.store.lease import Lease
from sluiceway.store.sealing import GATEWAY, BrokenSeal, Keyring, NewerSeal, TenantKeys

AT_ONCE = 50
"""Policies that are checked before calls get a turn."""
TABLE = "api_tenants"


class Stored(msgspec.Struct, frozen=True, kw_only=True):
    format: int = FORMAT
    policy: str
    """The JSON as it was sent. Of a removed tenant's, only the ages at which its data expires are kept."""
    keys: tuple[Key, ...] = ()
    removed: bool = False

    @property
    def etag(self) -> str:
        """It leaves the keys out, since a change to them conflicts with no other."""
        return f'"{hashlib.sha256(self.policy.encode()).hexdigest()[:16]}"'


UNREADABLE = Stored(policy="")


def seal(keys: TenantKeys, tenant: str, revision: int, stored: Stored) -> bytes:
    return keys.seal(msgspec.json.encode(stored), TABLE, tenant, revision)


def unseal(keys: TenantKeys, tenant: str, revision: int, sealed: bytes) -> Stored:
    """A row that was altered reads as one with no policy and no keys, which the API can replace."""
    try:
        plain = msgspec.json.decode(keys.unseal(sealed, TABLE, tenant, revision))
    except NewerSeal:
        raise
    except BrokenSeal:
        return UNREADABLE
    if plain["format"] > FORMAT:
        raise SluicewayError(newer(f"The policy of `{tenant}`", plain["format"]))
    return msgspec.convert(plain, Stored)


def document_of(tenant: str, policy: str, **fields: object) -> Document:
    return JsonDocument(f"the API's `{tenant}`", policy, tenant=tenant, **fields)


def load(tenant: str, stored: Stored, bases: Bases) -> LoadedPolicy:
    if not stored.policy:
        raise SluicewayError(f"The stored policy of `{tenant}` cannot be read. Send it again.")
    document = document_of(tenant, stored.policy)
    document.require_format(FORMAT)
    version = extended(document, bases)
    return _with_keys(LoadedPolicy(document.convert(Policy), version), stored.keys)


def _with_keys(loaded: LoadedPolicy, keys: tuple[Key, ...]) -> LoadedPolicy:
    if keys == loaded.policy.keys:
        return loaded
    version = hashlib.sha256(loaded.version.encode() + msgspec.json.encode(keys)).hexdigest()[:12]
    return LoadedPolicy(msgspec.structs.replace(loaded.policy, keys=keys), version)


class Tenants:
    """Keeps one `Policies` up to date in place, so that a change costs the same among any number."""

    def __init__(
        self, folder: PolicyFolder, db: Database | None = None, keyring: Keyring | None = None
    ) -> None:
        self.folder, self.db, self.keyring = folder, db, keyring
        self.policies = Policies()
        self.stored: dict[str, Stored] = {}
        self.removed: dict[str, Policy] = {}
        """Their data goes on expiring by these."""
        self.bases = folder.bases
        self._files = Policies()
        self._clashes: dict[str, str] = {}
        self._mistakes: dict[str, str] = {}
        self._revision = 0
        self.catch_up = Lease(self._read).catch_up
        self._take_files()

    def problems(self) -> list[str]:
        found = *self.folder.problems.values(), *self._clashes.values(), *self._mistakes.values()
        return list(dict.fromkeys(found))

    async def require_known(self, db: Database, tenant: str) -> None:
        """For a report that came out empty. A tenant whose policy has gone is known by its data key."""
        sql = "SELECT 1 FROM tenant_keys WHERE tenant = ?"
        has_key = await db.read(lambda tx: tx.one(sql, tenant))
        if not (has_key or self.policies.has(tenant)):
            hint = suggestion(tenant, self.policies.tenants())
            raise Refusal(404, "not_found", f"There is no tenant `{tenant}`. {hint}".strip())

    def document(self, tenant: str) -> Document:
        """A policy in force together with what it inherits, for finding the place of a rule."""
        path = self.policies.of(tenant).path
        document = Document(path) if path else document_of(tenant, self.stored[tenant].policy)
        extended(document, self.bases)
        return document

    async def follow_folder(self) -> None:
        """Call it when the folder has been read again."""
        self._take_files()
        before, self.bases = self.bases, self.folder.bases
        if before.version != self.bases.version:
            for number, tenant in enumerate(list(self.stored), 1):
                self._take(tenant, self.stored[tenant])
                if number % AT_ONCE == 0:
                    await asyncio.sleep(0)

    async def _read(self) -> None:
        after = self._revision
        sql = f"SELECT tenant, revision, sealed FROM {TABLE} WHERE revision > ? ORDER BY revision"
        if self.db and self.keyring and (rows := await self.db.read(lambda tx: tx.all(sql, after))):
            keys = await self.keyring.of(GATEWAY)
            for number, (tenant, revision, sealed) in enumerate(rows, 1):
                try:
                    self._take(tenant, unseal(keys, tenant, revision, sealed))
                except SluicewayError as error:  # a newer release's row harms only its own tenant
                    self._take(tenant, UNREADABLE, str(error))
                self._revision = revision
                if number % AT_ONCE == 0:
                    await asyncio.sleep(0)
            if self._files.by_tenant and (self._clashes or self._meets_a_file(rows)):
                self._take_files()

    def _meets_a_file(self, rows: list[tuple[str, ...]]) -> bool:
        """After a start, a file may turn out to have the name or a key of one of the API's tenants."""
        return any(
            tenant in self._files.by_tenant
            or any(key.sha256 in self._files.by_digest for key in self.stored[tenant].keys)
            for tenant, *_ in rows
        )

    def _take(self, tenant: str, stored: Stored, problem: str | None = None) -> None:
        """Where a shared file is broken, the last good rules stay in force, with the keys of today."""
        policies, before = self.policies, self.stored.get(tenant)
        last_good = policies.by_tenant.get(tenant)
        self._drop(tenant)
        policies.closed_keys.difference_update(key.sha256 for key in (before.keys if before else ()))
        self._mistakes.pop(tenant, None)
        self.stored[tenant] = stored
        if stored.removed:
            self.removed[tenant] = document_of(tenant, stored.policy).convert(Policy)
            return
        if problem is None:
            try:
                policies.add(load(tenant, stored, self.bases))
                return
            except SluicewayError as error:
                problem = str(error)
        self._mistakes[tenant] = problem
        if last_good and before and before.policy == stored.policy:
            policies.add(_with_keys(last_good, stored.keys))
        else:
            policies.closed[tenant] = problem
            policies.closed_keys.update(key.sha256 for key in stored.keys)

    def _take_files(self) -> None:
        policies, files = self.policies, self.folder.policies
        for tenant in set(self._files.tenants()) - self.stored.keys():
            self._drop(tenant)
        policies.closed_keys -= self._files.closed_keys
        policies.closed_keys |= files.closed_keys
        policies.closed |= {name: why for name, why in files.closed.items() if name not in self.stored}
        self._files, self._clashes = files, {}
        for tenant, loaded in files.by_tenant.items():
            if clash := self._clash(loaded.policy):
                self._clashes[tenant] = f"{loaded.path}: {clash} This file is not in force."
            else:
                policies.add(loaded)

    def _clash(self, policy: Policy) -> str | None:
        if stored := self.stored.get(policy.tenant):
            return not_for_a_file(policy.tenant, stored)
        for key in policy.keys:
            if shared := self.policies.by_digest.get(key.sha256.lower()):
                return (
                    f"`{key.name}` is also a key of the API's `{shared[0].tenant}`. Tenants cannot share one."
                )
        return None

    def _drop(self, tenant: str) -> None:
        self.policies.closed.pop(tenant, None)
        if loaded := self.policies.by_tenant.get(tenant):
            self.policies.remove(loaded)


def not_for_a_file(tenant: str, stored: Stored) -> str:
    if stored.removed:
        return f"The tenant `{tenant}` was removed, and its name cannot be used again."
    return f"The tenant `{tenant}` belongs to the admin API, and cannot also have a file."
