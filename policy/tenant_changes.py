"""Changes to the API's tenants. Each commits with its audit entry, and holds everywhere once it returns."""

import contextlib
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from sluiceway.policy.audit import chain
from sluiceway.policy.keys import TENANT_NAME, is_meant, new_key
from sluiceway.policy.model import LONGEST_NAME, Key, Policy
from sluiceway.policy.tenants import (
    TABLE,
    Stored,
    Tenants,
    document_of,
    load,
    not_for_a_file,
    seal,
    unseal,
)
from sluiceway.policy.yaml_files import suggestion
from sluiceway.store.database import Tx
from sluiceway.store.errors import Refusal, SluicewayError, bad_request
from sluiceway.store.lease import outlast_leases
from sluiceway.store.records.audit import Audit
from sluiceway.store.records.base import now
from sluiceway.store.sealing import GATEWAY

MOST_KEYS = 1000

Condition = Callable[[Stored | None], None]
"""Sees the tenant as it stands, inside the transaction, and raises to call the change off."""


class Change(NamedTuple):
    before: Stored | None
    after: Stored


@dataclass(frozen=True)
class TenantEditor:
    tenants: Tenants
    tenant: str
    by: str
    """Whom the audit log names."""

    async def put(self, policy: str, condition: Condition) -> Change:
        if not (TENANT_NAME.fullmatch(self.tenant) and len(self.tenant) <= LONGEST_NAME):
            raise bad_request(
                f"A tenant's name has up to {LONGEST_NAME} letters, digits, `-`, `_` and `.`,"
                " and starts with a letter or a digit."
            )
        with _as_invalid():
            load(self.tenant, Stored(policy=policy), self.tenants.bases)

        def edit(tx: Tx, before: Stored | None) -> Stored:
            if before and before.removed:
                raise Refusal(409, "name_taken", not_for_a_file(self.tenant, before))
            if before is None and self._has_had_a_file(tx):
                problem = f"`{self.tenant}` is or was a file's tenant, whose data a new one must not inherit."
                raise Refusal(409, "name_taken", f"{problem} Choose another name.")
            condition(before)
            return Stored(policy=policy, keys=before.keys if before else ())

        return await self._change("policy_changed", edit)

    async def remove(self, condition: Condition) -> None:
        def edit(_: Tx, before: Stored | None) -> Stored:
            condition(before := self._existing(before))
            ages = {}
            with contextlib.suppress(SluicewayError):
                policy = (last_good or load(self.tenant, before, self.tenants.bases)).policy
                ages = {"capture_days": policy.capture_days, "retention_days": policy.retention_days}
            return Stored(policy=msgspec.json.encode(ages).decode(), removed=True)

        await self.tenants.catch_up()
        last_good = self.tenants.policies.by_tenant.get(self.tenant)
        await self._change("policy_removed", edit)

    async def add_key(self, fields: dict[str, object]) -> tuple[str, Key]:
        """Returns the new key, which is stored nowhere, and its entry."""
        if "sha256" in fields:
            raise bad_request("Leave `sha256` out. The gateway makes the key.")
        secret, entry = new_key(fields)
        with _as_invalid():
            [key] = document_of(self.tenant, "{}", keys=[entry]).convert(Policy).keys
        if not (key.name.isprintable() and len(key.name) <= LONGEST_NAME):
            raise bad_request(f"A key's `name` must be 1 to {LONGEST_NAME} printable characters.")

        def edit(_: Tx, before: Stored | None) -> Stored:
            before = self._existing(before)
            if len(before.keys) >= MOST_KEYS:
                raise Refusal(409, "too_many_keys", f"A tenant can have {MOST_KEYS} keys. Revoke one first.")
            namesakes = [msgspec.to_builtins(each) for each in before.keys if each.name == key.name]
            with _as_invalid():
                document_of(self.tenant, "{}", keys=[*namesakes, entry]).convert(Policy)
            return replace(before, keys=(*before.keys, key))

        await self._change("key_added", edit)
        return secret, key

    async def revoke_keys(self, which: str) -> list[Key]:
        """Remove every key of that name, or the one whose digest starts so."""

        def edit(_: Tx, before: Stored | None) -> Stored:
            keys = (before := self._existing(before)).keys
            left = tuple(key for key in keys if not is_meant(key, which))
            if left == keys:
                hint = suggestion(which, {key.name for key in keys})
                raise Refusal(404, "not_found", f"`{self.tenant}` has no key `{which}`. {hint}")
            return replace(before, keys=left)

        return _keys_changed(await self._change("key_revoked", edit))

    async def _change(self, action: str, edit: Callable[[Tx, Stored | None], Stored]) -> Change:
        tenants, tenant = self.tenants, self.tenant
        assert tenants.db and tenants.keyring
        await tenants.catch_up()
        if tenant not in tenants.stored and tenants.policies.has(tenant):
            problem = f"The tenant `{tenant}` belongs to its policy file, so the API cannot change it."
            raise Refusal(409, "owned_by_file", f"{problem} Edit the file, or use `sluiceway key`.")
        keys = await tenants.keyring.of(GATEWAY)

        def write(tx: Tx) -> Change:
            tx.lock(TABLE)  # also so that revisions commit in their order
            row = tx.one(f"SELECT revision, sealed FROM {TABLE} WHERE tenant = ?", tenant)
            before = unseal(keys, tenant, *row) if row else None
            change = Change(before, edit(tx, before))
            if change.after != before:
                [(last,)] = tx.all(f"SELECT max(revision) FROM {TABLE}")
                # By the clock, so that a database that lost its last commits repeats no number.
                revision = max((last or 0) + 1, time.time_ns() // 1000)
                tx.run(
                    f"INSERT INTO {TABLE} VALUES (?, ?, ?) ON CONFLICT (tenant)"
                    " DO UPDATE SET revision = excluded.revision, sealed = excluded.sealed",
                    *(tenant, revision, seal(keys, tenant, revision, change.after)),
                )
                chain(tx, keys, *self._entries(action, change))
            return change

        change = await tenants.db.write(write)
        await outlast_leases()
        return change

    def _entries(self, action: str, change: Change) -> list[Audit]:
        if action.startswith("key"):
            subjects = [key.name for key in _keys_changed(change)]
        else:
            subjects = [f"was {self._version(change.before)}" if change.before else "new"]
        entry = Audit(
            tenant=self.tenant,
            action=action,
            policy_version=self._version(change.after),
            key=self.by,
            happened_at=now(),
        )
        return [replace(entry, subject=subject) for subject in subjects]

    def _version(self, stored: Stored) -> str | None:
        with contextlib.suppress(SluicewayError):  # a broken shared file must not stop a revocation
            return None if stored.removed else load(self.tenant, stored, self.tenants.bases).version
        return None

    def _existing(self, stored: Stored | None) -> Stored:
        if stored is None or stored.removed:
            raise no_tenant(self.tenant, stored)
        return stored

    def _has_had_a_file(self, tx: Tx) -> bool:
        """Any replica that has ever served a file has audited it."""
        sql = "SELECT 1 FROM records WHERE kind <> 'ledger' AND tenant = ? LIMIT 1"
        return tx.one(sql, self.tenant) is not None


def no_tenant(tenant: str, stored: Stored | None) -> Refusal:
    problem = not_for_a_file(tenant, stored) if stored else f"There is no tenant `{tenant}`."
    return Refusal(404, "not_found", problem)


def _keys_changed(change: Change) -> list[Key]:
    before = change.before.keys if change.before else ()
    both = set(before) & set(change.after.keys)
    return [key for key in (*before, *change.after.keys) if key not in both]


@contextlib.contextmanager
def _as_invalid() -> Iterator[None]:
    try:
        yield
    except SluicewayError as error:
        raise Refusal(400, "invalid_policy", str(error)) from None
