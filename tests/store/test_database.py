import asyncio
import secrets

import pytest

from sluiceway.store.errors import Refusal, SluicewayError
from sluiceway.store.store import open_store


def add(name):
    return lambda tx: tx.run("INSERT INTO processes VALUES (?, 0)", name)


async def names(store):
    return [
        name for (name,) in await store.db.read(lambda tx: tx.all("SELECT id FROM processes ORDER BY id"))
    ]


async def test_a_failed_write_undoes_only_itself(store):
    def add_then_fail(tx):
        add("b")(tx)
        raise ValueError("no")

    writes = [store.db.write(work) for work in (add("a"), add_then_fail, add("c"))]
    results = await asyncio.gather(*writes, return_exceptions=True)

    assert isinstance(results[1], ValueError)
    assert await names(store) == ["a", "c"]


async def test_a_cancelled_write_still_happens_before_the_next(store):
    task = asyncio.create_task(store.db.write(add("a")))
    await asyncio.sleep(0)
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task

    assert await store.db.write(lambda tx: tx.run("DELETE FROM processes WHERE id = 'a'")) == 1


async def test_locked_read_then_write_loses_no_update_across_connections(store, database_url):
    def increment(tx):
        tx.lock("counter")
        (value,) = tx.one("SELECT seen_at FROM processes WHERE id = 'n'")
        tx.run("UPDATE processes SET seen_at = ? WHERE id = 'n'", value + 1)

    await store.db.write(add("n"))
    async with open_store(store.folder, database_url) as other:
        await asyncio.gather(*(each.db.write(increment) for each in (store, other) for _ in range(50)))

    assert await store.db.read(lambda tx: tx.one("SELECT seen_at FROM processes WHERE id = 'n'")) == (100,)


async def test_a_newer_schema_is_refused(store, database_url):
    await store.db.write(lambda tx: tx.run("INSERT INTO migrations VALUES ('9999_future.sql')"))

    with pytest.raises(SluicewayError, match="newer Sluiceway"):
        async with open_store(store.folder, database_url):
            pass


async def test_only_a_dead_process_counts_as_dead(store, database_url):
    async with open_store(store.folder, database_url) as other:
        assert await store.process.dead_among([other.process.id, store.process.id]) == set()

    assert await store.process.dead_among([other.process.id]) == {other.process.id}


async def test_a_key_too_long_for_an_index_is_the_callers_fault_and_no_outage(store, database_url):
    write = store.db.write(add(secrets.token_urlsafe(4000)))

    if database_url:
        with pytest.raises(Refusal, match="too long to store"):
            await write
    else:
        assert await write == 1
