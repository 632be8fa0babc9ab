"""The names behind the digests by which records name threads. Erasure and retention delete them."""

import time

from sluiceway.store.database import Tx, marks
from sluiceway.store.sealing import TenantKeys
from sluiceway.store.store import Store


def keep_name(tx: Tx, keys: TenantKeys, user_id: str | None, thread: str, name: str) -> None:
    sealed = keys.for_user(tx, user_id).seal(name.encode(), "thread_names", thread)
    sql = (
        "INSERT INTO thread_names (tenant, thread, user_id, used_at, name) VALUES (?, ?, ?, ?, ?)"
        " ON CONFLICT (tenant, thread) DO UPDATE SET used_at = excluded.used_at"
    )
    tx.run(sql, keys.tenant, thread, user_id or "", time.time(), sealed)


def delete_names(tx: Tx, tenant: str, before: float) -> None:
    tx.run("DELETE FROM thread_names WHERE tenant = ? AND used_at < ?", tenant, before)


async def thread_names(store: Store, tenant: str, *among: str) -> dict[str, str]:
    """Each of a tenant's threads by digest, or some. The names are raw: mask them before showing them."""
    keys = await store.keyring.of(tenant)
    sql = (
        "SELECT thread, user_id, wrapped, name FROM thread_names LEFT JOIN user_keys USING (tenant, user_id)"
        " WHERE tenant = ? AND (user_id = '' OR user_id IN (SELECT user_id FROM end_users WHERE tenant = ?))"
    ) + f" AND thread IN ({marks(among)})" * bool(among)
    return {
        thread: (keys.with_user_key(user_id, wrapped) if user_id else keys)
        .unseal(name, "thread_names", thread)
        .decode()
        for thread, user_id, wrapped, name in await store.db.scan(
            lambda tx: tx.all(sql, tenant, tenant, *among)
        )
    }
