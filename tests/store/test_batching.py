import asyncio
import threading

import psycopg
import pytest

from sluiceway.store.batching import WriteBatcher
from sluiceway.store.postgres import PostgresTx


def adding(transactions):
    def apply(tx, names):
        transactions.append(list(names))
        tx.many("INSERT INTO processes VALUES (?, ?)", [(name, 1 / len(name)) for name in names])
        return [KeyError(name) if name == "refused" else None for name in names]

    return apply


async def stored(store):
    return [name for (name,) in await store.db.read(lambda tx: tx.all("SELECT id FROM processes ORDER BY 1"))]


async def test_changes_made_at_once_share_a_transaction_and_each_gets_its_own_answer(store):
    batcher = WriteBatcher(store.db, adding(transactions := []))

    writes = (batcher.write("acme", name) for name in ("a", "refused", "b"))
    answers = await asyncio.gather(*writes, return_exceptions=True)

    assert transactions == [["a", "refused", "b"]]
    assert [type(each) for each in answers] == [type(None), KeyError, type(None)]


async def test_a_change_that_cannot_be_stored_fails_alone(store):
    batcher = WriteBatcher(store.db, adding([]))

    answers = await asyncio.gather(
        *(batcher.write("acme", name) for name in ("a", "", "b")), return_exceptions=True
    )

    assert [type(each) for each in answers] == [type(None), ZeroDivisionError, type(None)]
    assert await stored(store) == ["a", "b"]


async def test_a_cancelled_change_is_still_made_before_closing(store):
    batcher = WriteBatcher(store.db, adding([]))
    batcher.write("acme", "a").cancel()

    await batcher.close()

    assert await stored(store) == ["a"]


async def test_tenants_share_a_transaction(store):
    batcher = WriteBatcher(store.db, adding(transactions := []))

    await asyncio.gather(batcher.write("acme", "a"), batcher.write("globex", "b"))

    assert transactions == [["a", "b"]]


@pytest.mark.parametrize("database_url", ["postgres"], indirect=True)
async def test_locked_tenants_keep_their_order_and_hold_up_no_other(store, database_url):
    def apply(tx, names):
        tx.lock(*{name.partition(" ")[0] for name in names})
        applied.extend(names)
        return [None] * len(names)

    def write(tenant, number):
        return batcher.write(tenant, f"{tenant} {number}")

    batcher, applied, locked = WriteBatcher(store.db, apply), [], [f"locked-{n}" for n in range(8)]
    with psycopg.connect(database_url, cursor_factory=psycopg.RawCursor) as holder:
        PostgresTx(holder).lock(*locked)
        waiting = [write(tenant, 1) for tenant in locked]
        await asyncio.wait_for(write("free", 1), 20)
        waiting += [write(tenant, 2) for tenant in locked]
        await asyncio.wait_for(write("free", 2), 20)
        assert applied == ["free 1", "free 2"]
    await asyncio.gather(*waiting)

    assert all(applied.index(f"{tenant} 1") < applied.index(f"{tenant} 2") for tenant in locked)
    assert len(applied) == len(set(applied))


@pytest.mark.parametrize("database_url", ["postgres"], indirect=True)
async def test_a_batch_that_stalls_loses_its_locks_and_is_made_again(store, database_url):
    def apply(tx, names):
        tx.lock("rows")
        if not is_holding.is_set():
            is_holding.set()
            assert may_go_on.wait(20)
        return adding([])(tx, names)

    batcher, is_holding, may_go_on = WriteBatcher(store.db, apply), threading.Event(), threading.Event()
    writes = asyncio.gather(batcher.write("acme", "a"), batcher.write("globex", "b"))
    await asyncio.to_thread(is_holding.wait, 20)
    await store.db.write(lambda tx: tx.lock("rows"))
    may_go_on.set()
    await writes

    assert await stored(store) == ["a", "b"]
