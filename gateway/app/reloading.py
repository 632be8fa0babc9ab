"""Putting edits to the config and the policies in force. A broken edit leaves the last good one."""

import asyncio
import contextlib
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from sluiceway.gateway.app.config import Config, load_config
from sluiceway.gateway.app.parts import Parts
from sluiceway.policy.audit import chain
from sluiceway.policy.registry import LoadedPolicy, Policies
from sluiceway.policy.tenants import Tenants
from sluiceway.store.database import Tx
from sluiceway.store.errors import SluicewayError
from sluiceway.store.records.audit import Audit
from sluiceway.store.records.base import now
from sluiceway.store.sealing import GATEWAY, TenantKeys

MOST_NAMED = 100
NEEDS_RESTART = ("data", "database", "temporal", "policies", "tiktoken")

Stamp = tuple[int, int] | None


class LastGood(NamedTuple):
    """What is in force, from which a new worker goes on as if it had been running all along."""

    config: Config
    stamp: Stamp
    policies: list[LoadedPolicy]


def stamp_of(path: Path | None) -> Stamp:
    with contextlib.suppress(OSError):
        if path:
            return path.stat().st_mtime_ns, path.stat().st_size
    return None


class ConfigReloader:
    def __init__(self, gateway: Parts) -> None:
        self._gateway = gateway
        self.applied = self._last_seen = stamp_of(gateway.config_path)

    async def reload(self) -> None:
        """An edit counts once it has been seen twice, so that a half-written file is not read."""
        gateway, last_seen = self._gateway, self._last_seen
        stamp = self._last_seen = stamp_of(gateway.config_path)
        if stamp == self.applied or stamp != last_seen or gateway.config_path is None:
            return
        try:
            config = load_config(gateway.config_path)
            for key in NEEDS_RESTART:
                if getattr(config, key) != getattr(gateway.config, key):
                    raise SluicewayError(f"A change to `{key}` needs a restart.")
            gateway.configure(config)
        except SluicewayError as error:
            raise SluicewayError(f"{error} The last good config stays in force.") from error
        self.applied = stamp
        gateway.on_edit()


class PolicyReloader:
    def __init__(self, gateway: Parts, tenants: Tenants) -> None:
        self._gateway = gateway
        self._tenants = tenants
        self._folder = tenants.folder
        self._audited: Policies | None = None

    async def reload(self) -> None:
        if await asyncio.to_thread(self._folder.reload):
            await self._tenants.follow_folder()
            self._gateway.on_edit()
        await self._tenants.catch_up()
        await self.audit()
        if not self._folder.folder.exists():
            raise SluicewayError(f"There is no {self._folder.folder}, so no file's tenant is served.")
        if problems := " ".join(self._tenants.problems()[:MOST_NAMED]):
            closed = ", ".join(f"`{each}`" for each in sorted(self._tenants.policies.closed)[:MOST_NAMED])
            raise SluicewayError(
                f"{problems} Closed until that is mended: {closed}."
                if closed
                else f"{problems} The last good policy stays in force. Its `people` and changed keys do not."
            )

    async def audit(self) -> None:
        """Note what differs from the files that last ran, which may have been edited while stopped."""
        files, stored, store = self._folder.policies, self._tenants.stored, self._gateway.store
        if files is not self._audited:
            versions = {name: each.version for name, each in files.by_tenant.items() if name not in stored}
            if stored and self._folder.bases.version:  # one entry stands for all of the API's tenants
                versions[GATEWAY] = self._folder.bases.version
            keys = await store.keyring.of(GATEWAY)
            await store.db.write(lambda tx: _note_changes(tx, keys, versions, files.closed))
            self._audited = files


def _note_changes(tx: Tx, keys: TenantKeys, versions: dict[str, str], closed: Collection[str]) -> None:
    tx.lock("policy_versions")
    before: dict[str, str] = dict(tx.all("SELECT tenant, version FROM policy_versions"))
    tenants = (versions.keys() | before).difference(closed)
    changed = sorted(each for each in tenants if versions.get(each) != before.get(each))
    tx.many("DELETE FROM policy_versions WHERE tenant = ?", [(each,) for each in changed])
    tx.many(
        "INSERT INTO policy_versions VALUES (?, ?)",
        [(each, versions[each]) for each in changed if each in versions],
    )
    entries = [
        Audit(
            tenant=tenant,
            action="policy_changed" if tenant in versions else "policy_removed",
            subject=f"was {before[tenant]}" if tenant in before else "new",
            policy_version=versions.get(tenant),
            happened_at=now(),
        )
        for tenant in changed
    ]
    if entries:
        chain(tx, keys, *entries)
