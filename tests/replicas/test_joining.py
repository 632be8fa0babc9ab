"""Starting as a replica, and sharing a database with one that stalls."""

import asyncio
import re
import threading
from pathlib import Path

import pytest

from benchmarks.ports import reserved_port
from sluiceway.gateway.app.config import load_config
from sluiceway.store import locks, postgres
from sluiceway.store.errors import SluicewayError, StoreUnavailable
from sluiceway.store.store import open_store
from tests.support.site import eventually

TEAM = {"supervisor": {"model": "fast", "members": {"help": {"description": "Helps", "model": "fast"}}}}


def test_the_manuals_config_loads(tmp_path, monkeypatch):
    monkeypatch.setenv("DATABASE_URL", "postgresql:///sluiceway")
    manual = (Path(__file__).parents[2] / "docs" / "operate/replicas.md").read_text()
    (tmp_path / "sluiceway.yaml").write_text(re.search(r"```yaml\n(.*?)```", manual, re.DOTALL)[1])
    config = load_config(tmp_path / "sluiceway.yaml")
    assert (config.database, config.temporal) == ("postgresql:///sluiceway", "127.0.0.1:7233")


async def test_temporal_needs_a_database(site):
    site.configure(temporal="127.0.0.1:7233")
    with pytest.raises(SluicewayError, match="`temporal` needs `database`"):
        await site.start()


async def test_a_second_replica_is_told_which_secret_it_needs(replicas, monkeypatch, caplog):
    monkeypatch.delenv("SLUICEWAY_SECRET")
    first, second = replicas(2)
    await first.start()
    assert "Replicas need the same SLUICEWAY_SECRET" in caplog.text
    with pytest.raises(SluicewayError, match=r"Replicas need the same SLUICEWAY_SECRET.*file `secret`"):
        await second.start()
    monkeypatch.setenv("SLUICEWAY_SECRET", "another secret than the first replica's")
    with pytest.raises(SluicewayError, match="SLUICEWAY_SECRET is not the secret"):
        await second.start()
    monkeypatch.setenv("SLUICEWAY_SECRET", (first.data / "secret").read_text())
    assert (await (await second.start()).chat()).status == 200


async def test_with_temporal_away_a_replica_says_so_and_runs_graphs_itself(replicas):
    (site,) = replicas(1, temporal=f"127.0.0.1:{reserved_port()}", graphs={"team": TEAM})
    site.policy("acme", pii={"capture": "none"})
    await site.start()
    ready = await site.request("GET", "/readyz")
    assert (ready.status, ready.json["failing"]) == (200, ["temporal"])
    await site.request("POST", "/v1/runs", {"graph": "team", "input": "Hi", "wait": False}, run="r1")
    assert (await site.request("GET", "/v1/runs/r1?wait=true")).json["output"] == "Hello."


async def test_a_replica_frozen_in_a_transaction_loses_its_locks_and_its_write(
    tmp_path, postgres_url, monkeypatch
):
    monkeypatch.setattr(postgres, "BEGIN_WRITE", postgres.BEGIN_WRITE.replace("'4.5s'", "'1s'"))
    frozen, thaw = threading.Event(), threading.Event()

    def stall(tx):
        tx.run("UPDATE metrics_position SET seq = seq + 100")
        frozen.set()
        thaw.wait(20)

    async with open_store(tmp_path / "a", postgres_url) as store:
        stalled = asyncio.create_task(store.db.write(stall))
        await eventually(frozen.is_set)
        await store.db.write(lambda tx: tx.run("UPDATE metrics_position SET seq = seq + 1"))
        thaw.set()
        with pytest.raises(StoreUnavailable):
            await stalled
        assert await store.db.read(lambda tx: tx.all("SELECT seq FROM metrics_position")) == [(1,)]


async def test_a_frozen_replicas_queued_writes_never_get_the_lock(tmp_path, postgres_url):
    """Each would hold it for a timeout of its own."""
    release, thaw, tries, got_it = threading.Event(), threading.Event(), [], []

    def queue_and_freeze(tx):
        tries.append(1)
        try:
            tx.lock("audit")
            got_it.append(not thaw.is_set())
        finally:
            thaw.wait(20)

    async with (
        open_store(tmp_path / "a", postgres_url) as healthy,
        open_store(tmp_path / "b", postgres_url) as frozen,
    ):
        has_lock = threading.Event()
        holding = asyncio.create_task(
            healthy.db.write(lambda tx: (tx.lock("audit"), has_lock.set(), release.wait(20)))
        )
        await eventually(has_lock.is_set)
        writes = asyncio.gather(*(frozen.db.write(queue_and_freeze) for _ in range(3)))
        await eventually(lambda: len(tries) == 3)
        await asyncio.sleep(4 * postgres.LOCK_WAIT_SECONDS)
        release.set()
        await holding
        await healthy.db.write(lambda tx: tx.lock("audit"))
        thaw.set()
        await writes

    assert got_it == [False] * 3


async def test_a_long_outage_of_the_database_is_not_taken_for_the_death_of_the_others(tmp_path, postgres_url):
    async with open_store(tmp_path / "a", postgres_url) as a, open_store(tmp_path / "b", postgres_url) as b:
        await asyncio.gather(a.process.beat(), b.process.beat())
        age = "UPDATE processes SET seen_at = seen_at - 600"
        await a.db.write(lambda tx: tx.run(age))
        await a.process.beat()
        assert await a.process.dead_among([b.process.id]) == set()
        await a.db.write(lambda tx: tx.run(f"{age} WHERE id = ?", b.process.id))
        await a.process.beat()
        assert await a.process.dead_among([b.process.id]) == {b.process.id}


async def test_a_lock_excludes_other_replicas_until_it_is_released_or_its_holder_is_dead(
    tmp_path, postgres_url, monkeypatch
):
    inside, most = [], []

    async def take_turn(store):
        async with locks.lock(store, "conversation"):
            inside.append(store)
            await store.db.read(lambda tx: tx.one("SELECT 1"))
            most.append(len(inside))
            inside.pop()

    async with open_store(tmp_path / "a", postgres_url) as a, open_store(tmp_path / "b", postgres_url) as b:
        await asyncio.gather(*map(take_turn, [a, b] * 4))
        monkeypatch.setattr(locks, "HELD_SECONDS", 0.05)
        async with locks.lock(a, "conversation"):
            await take_turn(b)
    assert most == [1] * 9


ASKING = """
from sluiceway import Context, Graph, Text, node


@node(writes="output")
async def refund(input: str, context: Context) -> str:
    return f"Refunded {await context.ask('Which order?')}."


graph = Graph(Text, refund)
"""


async def test_customers_with_the_same_words_at_two_replicas_each_answer_a_question(replicas):
    sites = replicas(2, graphs={"asking": {"python": "asking_replica:graph"}})
    for site in sites:
        (site.folder / "asking_replica.py").write_text(ASKING)
        await site.start()

    async def say(number, *texts):
        said = [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(texts)]
        reply = await sites[number % 2].chat(body={"model": "graph/asking", "messages": said})
        return reply.json["choices"][0]["message"]["content"]

    asked = await asyncio.gather(*(say(n, "Refund") for n in range(10)))
    answers = await asyncio.gather(*(say(n + 1, "Refund", asked[n], f"A-{n}") for n in range(10)))

    assert answers == [f"Refunded A-{n}." for n in range(10)]
