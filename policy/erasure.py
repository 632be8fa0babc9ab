"""Removing an end user's or a tenant's data on request, and old content on schedule."""

from datetime import timedelta

from sluiceway.policy.audit import write_audit
from sluiceway.policy.end_users import find_user
from sluiceway.policy.state import recount
from sluiceway.store.database import Tx
from sluiceway.store.errors import SluicewayError
from sluiceway.store.records.audit import Audit
from sluiceway.store.records.base import Purge, now, purge
from sluiceway.store.records.kinds import tables_holding
from sluiceway.store.schema import tables_with
from sluiceway.store.store import Store

KEPT = {"records", "end_users"}
"""Records are purged by kind, and end users go last, so that an erasure cut short can be run again."""


async def erase(store: Store, tenant: str, user: str | None = None) -> int:
    """Remove content and state down to the files' bytes, and return how many rows went. Costs stay."""
    if not await store.db.read(lambda tx: tx.one("SELECT 1 FROM tenant_keys WHERE tenant = ?", tenant)):
        raise SluicewayError(f"Nothing was ever stored for a tenant `{tenant}`. Check its spelling.")
    user_id = None if user is None else await find_user(store, tenant, user)
    if user is not None and user_id is None:
        raise SluicewayError(f"The tenant `{tenant}` has no such end user, so nothing was erased.")
    whose, owner = (
        ("tenant = ?", [tenant]) if user_id is None else ("tenant = ? AND user_id = ?", [tenant, user_id])
    )
    order = Purge(tenant=tenant, user_id=user_id, tables=tables_holding("content", "history"))

    def delete_rows(tx: Tx, tables: set[str]) -> int:
        count = sum(tx.run(f"DELETE FROM {table} WHERE {whose}", *owner) for table in sorted(tables))
        recount(tx, tenant)
        return count

    tables = tables_with("tenant", "user_id") - KEPT
    count = await store.db.write(lambda tx: delete_rows(tx, tables)) + await purge(store.db, order)
    # With the end user gone a running gateway stores no more of theirs. This takes what just slipped in.
    count += await store.db.write(lambda tx: delete_rows(tx, tables | {"end_users"})) + await purge(
        store.db, order
    )
    subject = "user" if user_id else "tenant"
    await write_audit(
        store, Audit(tenant=tenant, user_id=user_id, action="erased", subject=subject, happened_at=now())
    )
    await store.db.scrub()
    await store.warehouse.load()
    return count


async def expire(store: Store, tenant: str, days: float) -> int:
    """Remove a tenant's content that is older than `days`. Returns how many rows went."""
    before = now() - timedelta(days=days)
    count = await purge(store.db, Purge(tenant=tenant, tables=tables_holding("content"), before=before))
    tables = sorted(tables_with("tenant", "user_id", "at") - KEPT)
    sql = "DELETE FROM {} WHERE tenant = ? AND at < ?"
    return count + await store.db.write(
        lambda tx: sum(tx.run(sql.format(table), tenant, before.timestamp()) for table in tables)
    )
