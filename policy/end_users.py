"""The random ids by which records name end users. Erasure clears this table, which makes them anonymous."""

import hashlib
import secrets

from sluiceway.policy.model import LONGEST_NAME
from sluiceway.store.database import Tx, marks
from sluiceway.store.store import Store

_FIND = "SELECT user_id FROM end_users WHERE tenant = ? AND digest = ?"


def shortened(name: str) -> str:
    """A name in a body can be of any length, and has to fit in a run token."""
    if len(name) <= LONGEST_NAME:
        return name
    digest = hashlib.sha256(name.encode()).hexdigest()
    return name[: LONGEST_NAME - len(digest)] + digest


async def find_user(store: Store, tenant: str, name: str) -> str | None:
    digest = (await store.keyring.of(tenant)).digest("end user", shortened(name))
    row = await store.db.read(lambda tx: tx.one(_FIND, tenant, digest))
    return row[0] if row else None


async def users_named(store: Store, tenant: str | None, name: str) -> list[str]:
    """The ids of those who have this name, in one tenant or in all."""
    stored = await store.db.read(lambda tx: tx.all("SELECT tenant FROM tenant_keys"))
    found = [await find_user(store, each, name) for (each,) in stored if tenant in (None, each)]
    return list(filter(None, found))


async def find_or_add_user(store: Store, tenant: str, name: str) -> str:
    """It writes, so try `find_user` first."""
    keys = await store.keyring.of(tenant)
    digest, fresh_id = keys.digest("end user", name), f"usr_{secrets.token_hex(12)}"

    def add(tx: Tx) -> str:
        if tx.run(
            "INSERT INTO end_users VALUES (?, ?, ?, ?) ON CONFLICT DO NOTHING", tenant, digest, fresh_id, b""
        ):
            keys.make_user_key(tx, fresh_id)
            sealed = keys.for_user(tx, fresh_id).seal(name.encode(), "end_users", fresh_id)
            tx.run("UPDATE end_users SET name = ? WHERE tenant = ? AND digest = ?", sealed, tenant, digest)
        return str(tx.all(_FIND, tenant, digest)[0][0])

    return await store.db.write(add)


async def user_names(store: Store, tenant: str, *among: str) -> dict[str, str]:
    """Each of a tenant's end users by id, or only some. The names are raw: mask them before showing them."""
    keys = await store.keyring.of(tenant)
    sql = "SELECT user_id, wrapped, name FROM end_users LEFT JOIN user_keys USING (tenant, user_id)"
    some = f" AND user_id IN ({marks(among)})" * bool(among)
    return {
        user_id: keys.with_user_key(user_id, wrapped).unseal(name, "end_users", user_id).decode()
        for user_id, wrapped, name in await store.db.scan(
            lambda tx: tx.all(f"{sql} WHERE tenant = ?{some}", tenant, *among)
        )
    }
