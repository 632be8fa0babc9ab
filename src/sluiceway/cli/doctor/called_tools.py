"""The names of the tools that tenants' traffic has lately called, read from what is stored anyway."""

import functools
from collections.abc import Iterator

import msgspec

from sluiceway.conversation.messages import parts_of
from sluiceway.gateway.attribution.evidence import issued_tools
from sluiceway.policy.tenants import Tenants
from sluiceway.store.database import Database, Tx
from sluiceway.store.records.calls import Call
from sluiceway.store.records.content import Message, unsealed
from sluiceway.store.sealing import Keyring, KeysByUser, TenantKeys

RECORDS_READ = 200_000
MESSAGES_READ = 2000


async def tools_called(db: Database, keyring: Keyring, tenants: Tenants) -> dict[str, set[str]]:
    """For each tenant whose policy has `tools`."""
    called: dict[str, set[str]] = {}
    for tenant, loaded in tenants.policies.by_tenant.items():
        if loaded.policy.tools and (keys := await keyring.unlock(tenant)):
            called[tenant] = await db.read(functools.partial(_in_replies, keys=keys))
    for tenant, tool in await db.read(lambda tx: set(_over_mcp(tx))) if called else ():
        called.setdefault(tenant, set()).add(tool)
    return called


def _in_replies(tx: Tx, keys: TenantKeys) -> set[str]:
    """Attribution has an app's calls even with no capture. Only messages have those made with a run token."""
    found, users = issued_tools(tx, keys), KeysByUser(tx, keys)
    sql = (
        "SELECT user_id, body, sealed FROM records WHERE tenant = ? AND kind <> 'ledger' AND kind = ?"
        f" ORDER BY at DESC LIMIT {MESSAGES_READ}"
    )
    for user_id, body, sealed in tx.all(sql, keys.tenant, Message.table):
        if sealed and (own := users[user_id]):
            parts = parts_of(msgspec.json.decode(unsealed(own, body, sealed).body))
            found.update(each.name for each in parts if each.kind == "tool_call")
    return found


def _over_mcp(tx: Tx) -> Iterator[tuple[str, str]]:
    """A call that failed may have named a tool that does not exist."""
    sql = f"SELECT body FROM records WHERE kind = ? AND seq > (SELECT max(seq) FROM records) - {RECORDS_READ}"
    for (body,) in tx.all(sql, Call.table):
        call = msgspec.json.decode(body, type=Call)
        if call.kind == "mcp" and call.model and not call.error:
            yield call.tenant, call.model
