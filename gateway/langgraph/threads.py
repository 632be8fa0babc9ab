"""Who may use a LangGraph thread, and the row that everything in it hangs on."""

import time
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple, TypeVar

import msgspec

from sluiceway.gateway.langgraph.trail import Trail
from sluiceway.policy.authority import Authority
from sluiceway.policy.decisions import matches
from sluiceway.policy.identity import Caller
from sluiceway.store.database import Tx
from sluiceway.store.errors import Refusal, not_found
from sluiceway.store.sealing import TenantKeys
from sluiceway.store.store import Store

T = TypeVar("T")


@dataclass(frozen=True, slots=True)
class Threads:
    """The threads of one state namespace, for a caller whom the policy lets in."""

    caller: Caller
    keys: TenantKeys
    namespace: str
    """A digest, which takes in the end user where the namespace is kept for each."""

    def digest(self, *names: str | int) -> str:
        return self.keys.digest("langgraph", msgspec.json.encode((self.namespace, *names)))

    def of_user(self, tx: Tx, user_id: str) -> "Threads":
        """A thread is sealed under the key of its end user, whoever writes to it."""
        return replace(self, keys=self.keys.for_user(tx, user_id))

    def seal(self, value: object, *row: str) -> bytes:
        return self.keys.seal(msgspec.msgpack.encode(value), "langgraph", *row)

    def unseal(self, sealed: bytes, kind: type[T], *row: str) -> T:
        return msgspec.msgpack.decode(self.keys.unseal(sealed, "langgraph", *row), type=kind)

    def find(self, tx: Tx, thread: str) -> "Thread | None":
        """Somebody else's thread is as good as absent."""
        row = self._row(tx, thread)
        if row is None or not self.caller.may_see(row[0]):
            return None
        threads = self.of_user(tx, row[0])
        return Thread(threads, row[0], threads.unseal(row[1], Trail, "trail", thread))

    def enter(self, tx: Tx, thread: str) -> "Thread":
        """Lock a thread for writing. A new one belongs to the caller's end user."""
        tx.lock(f"langgraph {thread}")
        user_id, fresh = self.caller.user_id or "", self.seal(Trail(), "trail", thread)
        tx.run(
            "INSERT INTO langgraph_threads VALUES (?, ?, ?, ?, ?, ?)"
            " ON CONFLICT (tenant, thread) DO UPDATE SET at = excluded.at",
            *(self.caller.tenant, thread, self.namespace, user_id, time.time(), fresh),
        )
        if found := self.find(tx, thread):
            return found
        raise not_found("thread")

    def keep(self, tx: Tx, thread: str, trail: Trail) -> None:
        sql = "UPDATE langgraph_threads SET trail = ? WHERE tenant = ? AND thread = ?"
        tx.run(sql, self.seal(trail, "trail", thread), self.caller.tenant, thread)

    def _row(self, tx: Tx, thread: str) -> tuple[str, bytes] | None:
        sql = "SELECT user_id, trail FROM langgraph_threads WHERE tenant = ? AND thread = ?"
        return tx.one(sql, self.caller.tenant, thread)


class Thread(NamedTuple):
    threads: Threads
    """With the keys of the thread's end user."""
    user_id: str
    trail: Trail


async def open_threads(
    store: Store, authority: Authority, caller: Caller, access: Literal["read", "write"], namespace: str
) -> Threads:
    await authority.require(caller, access, namespace)
    user_id = namespace_user(authority, caller, namespace)
    if user_id is None:
        message = "This namespace is kept per end user. Name one in the config's `sluiceway_user`."
        refusal = Refusal(403, "permission_denied", message, rule="state.per_user")
        await authority.refuse(caller, refusal, observable=False)
    keys = await store.keyring.of(caller.tenant)
    return Threads(
        caller, keys, keys.digest("langgraph namespace", msgspec.json.encode((namespace, user_id)))
    )


def namespace_user(authority: Authority, caller: Caller, namespace: str) -> str | None:
    """Empty for a namespace that the tenant shares. None where it needs an end user, and none is named."""
    return caller.user_id if matches(authority.policy(caller.tenant).state.per_user, namespace) else ""
