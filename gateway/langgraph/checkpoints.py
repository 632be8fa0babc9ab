"""Saving, finding and deleting LangGraph's checkpoints."""

import time
from collections.abc import Callable

from sluiceway.gateway.langgraph.messages import (
    Blob,
    Checkpoint,
    DeleteThread,
    FindCheckpoints,
    Page,
    PutCheckpoint,
    PutWrites,
    Saved,
    Write,
)
from sluiceway.gateway.langgraph.threads import Threads, open_threads
from sluiceway.gateway.langgraph.tracing import Tracing
from sluiceway.policy.authority import Authority
from sluiceway.policy.identity import Caller
from sluiceway.redaction.redactor import Redactor
from sluiceway.store.database import Tx, marks
from sluiceway.store.store import Store

PAGE_BYTES = 16 << 20
VALUES_PER_QUERY = 500


class Checkpoints:
    def __init__(self, store: Store, authority: Authority, redactor: Redactor) -> None:
        self._store = store
        self._authority = authority
        self._redactor = redactor

    async def put(self, caller: Caller, put: PutCheckpoint) -> None:
        threads = await open_threads(self._store, self._authority, caller, "write", put.namespace)
        checkpoint, tracing = put.checkpoint, await self._tracing(caller, put.namespace)
        thread, subgraph = threads.digest(checkpoint.thread), threads.digest(checkpoint.subgraph)
        progress = put.progress and await tracing.vetted_progress(put.progress)

        def write(tx: Tx) -> None:
            own, owner, trail = threads.enter(tx, thread)
            body = own.seal(checkpoint, thread, subgraph, checkpoint.id)
            values = [
                (caller.tenant, thread, version, own.seal(put.values[channel], thread, version))
                for version, channel in _versions(threads, checkpoint).items()
                if channel in put.values
            ]
            tx.many("INSERT INTO langgraph_values VALUES (?, ?, ?, ?) ON CONFLICT DO NOTHING", values)
            tx.run(
                "INSERT INTO langgraph_checkpoints VALUES (?, ?, ?, ?, ?)"
                " ON CONFLICT (tenant, thread, subgraph, id) DO UPDATE SET body = excluded.body",
                *(caller.tenant, thread, subgraph, checkpoint.id, body),
            )
            if progress:
                tracing.reach(tx, owner, trail, checkpoint.id, progress, time.time())
                own.keep(tx, thread, trail)

        await self._store.db.write(write)
        tracing.queue_snapshots(self._redactor, thread)

    async def put_writes(self, caller: Caller, put: PutWrites) -> None:
        threads = await open_threads(self._store, self._authority, caller, "write", put.namespace)
        thread, checkpoint = threads.digest(put.thread), threads.digest(put.subgraph, put.checkpoint)
        tracing = await self._tracing(caller, put.namespace)
        task = put.task and await tracing.vetted_task(put.task)

        def rows(own: Threads, wanted: Callable[[int], bool]) -> list[tuple[object, ...]]:
            slots = (
                (threads.digest(each.task, each.index), each) for each in put.writes if wanted(each.index)
            )
            return [
                (caller.tenant, thread, checkpoint, slot, own.seal(each, thread, checkpoint, slot))
                for slot, each in slots
            ]

        def write(tx: Tx) -> None:
            own, owner, trail = threads.enter(tx, thread)
            kept, replaced = rows(own, lambda index: index >= 0), rows(own, lambda index: index < 0)
            insert = "INSERT INTO langgraph_writes VALUES (?, ?, ?, ?, ?) ON CONFLICT"
            tx.many(f"{insert} DO NOTHING", kept)
            tx.many(
                f"{insert} (tenant, thread, checkpoint, slot) DO UPDATE SET body = excluded.body", replaced
            )
            if task:
                tracing.finish(tx, owner, trail, task, time.time())
                own.keep(tx, thread, trail)

        await self._store.db.write(write)
        tracing.queue_snapshots(self._redactor, thread)

    async def find(self, caller: Caller, find: FindCheckpoints) -> Page:
        threads = await open_threads(self._store, self._authority, caller, "read", find.namespace)
        is_short = find.thread is not None and find.limit == 1
        return await (self._store.db.read if is_short else self._store.db.scan)(
            lambda tx: _page(tx, threads, find)
        )

    async def delete(self, caller: Caller, delete: DeleteThread) -> None:
        threads = await open_threads(self._store, self._authority, caller, "write", delete.namespace)
        thread = threads.digest(delete.thread)

        def write(tx: Tx) -> None:
            tx.lock(f"langgraph {thread}")
            if threads.find(tx, thread):
                tx.run("DELETE FROM langgraph_threads WHERE tenant = ? AND thread = ?", caller.tenant, thread)

        await self._store.db.write(write)

    async def _tracing(self, caller: Caller, namespace: str) -> Tracing:
        graph = await self._authority.label(caller.tenant, f"langgraph/{namespace}")
        return Tracing(self._authority, caller, await self._authority.scope(caller), graph)


def _versions(threads: Threads, checkpoint: Checkpoint) -> dict[str, str]:
    """Each channel, by the digest under which its value in this checkpoint is kept."""
    return {threads.digest(checkpoint.subgraph, *each): each[0] for each in checkpoint.versions.items()}


def _page(tx: Tx, threads: Threads, find: FindCheckpoints) -> Page:
    caller = threads.caller
    conditions: dict[str, tuple[object, ...]] = {
        "tenant = ? AND namespace = ?": (caller.tenant, threads.namespace)
    }
    if not caller.may_see("anybody"):
        conditions["user_id IN ('', ?)"] = (caller.user_id or "",)
    if find.thread is not None:
        conditions["thread = ?"] = (threads.digest(find.thread),)
    if find.subgraph is not None:
        conditions["subgraph = ?"] = (threads.digest(find.subgraph),)
    if find.id is not None:
        conditions["id = ?"] = (find.id,)
    if find.before is not None:
        conditions["(id, thread || subgraph) < (?, ?)"] = find.before
    is_one_chain = find.thread is not None and find.subgraph is not None
    rows = tx.all(
        "SELECT thread, subgraph, id, body, user_id FROM langgraph_checkpoints"
        " JOIN langgraph_threads USING (tenant, thread)"
        f" WHERE {' AND '.join(conditions)}"
        f" ORDER BY id DESC{'' if is_one_chain else ', thread || subgraph DESC'} LIMIT ?",
        *(value for values in conditions.values() for value in values),
        find.limit,
    )
    page, size = Page(), 0
    for thread, subgraph, id_, body, user_id in rows:
        own = threads.of_user(tx, user_id)
        saved = _load(tx, own, thread, own.unseal(body, Checkpoint, thread, subgraph, id_))
        page.saved.append(saved)
        size += len(body) + sum(len(value) for _, value in saved.values.values())
        if len(page.saved) == find.limit or size > PAGE_BYTES:
            page.next = id_, thread + subgraph
            break
    if (
        rows
        and find.subgraph == ""
        and (found := threads.find(tx, rows[0][0]))
        and found.trail.status != "done"
    ):
        page.unfinished_run = found.trail.run_id
    return page


def _load(tx: Tx, threads: Threads, thread: str, checkpoint: Checkpoint) -> Saved:
    channels, tenant = _versions(threads, checkpoint), threads.caller.tenant
    values: dict[str, Blob] = {}
    for start in range(0, len(channels), VALUES_PER_QUERY):
        some = list(channels)[start : start + VALUES_PER_QUERY]
        where = f"tenant = ? AND thread = ? AND version IN ({marks(some)})"
        sql = f"SELECT version, body FROM langgraph_values WHERE {where}"
        for version, body in tx.all(sql, tenant, thread, *some):
            values[channels[version]] = threads.unseal(body, tuple[str, bytes], thread, version)
    digest = threads.digest(checkpoint.subgraph, checkpoint.id)
    sql = "SELECT slot, body FROM langgraph_writes WHERE tenant = ? AND thread = ? AND checkpoint = ?"
    writes = [
        threads.unseal(body, Write, thread, digest, slot)
        for slot, body in tx.all(sql, tenant, thread, digest)
    ]
    writes.sort(key=lambda each: (each.task_path, each.task, each.index))
    return Saved(checkpoint=checkpoint, values=values, writes=writes)
