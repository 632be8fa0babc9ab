import asyncio
import contextlib
import subprocess
import sys
import threading
from decimal import Decimal

import duckdb
import pytest

from sluiceway.store import warehouse
from sluiceway.store.records.base import Purge, append, now, purge
from sluiceway.store.records.calls import Call
from sluiceway.store.records.content import Message
from sluiceway.store.store import open_store
from tests.support.environment import files_holding


def call(call_id, **fields):
    return Call(
        **{"tenant": "acme", "run_id": "r", "status": 200} | fields, call_id=call_id, started_at=now()
    )


async def record(store, *records):
    await store.db.write(lambda tx: append(tx, records))


async def call_ids(store):
    return [
        row["call_id"] for row in await store.warehouse.rows("SELECT call_id FROM calls ORDER BY call_id")
    ]


async def test_money_stays_exact(store):
    await record(store, *(call(str(n), cost_usd=Decimal("1E-12") + Decimal("0.1")) for n in range(3)))

    assert await store.warehouse.rows("SELECT sum(cost_usd) AS total FROM calls") == [
        {"total": Decimal("0.300000000003")}
    ]


async def test_two_loaders_copy_each_record_once(store, database_url, monkeypatch):
    monkeypatch.setattr(warehouse, "PAGE_ROWS", 7)
    async with open_store(store.folder, database_url) as other:
        for batch in range(3):
            await record(store, *(call(f"{batch}-{n:02}") for n in range(20)))
            await asyncio.gather(store.warehouse.load(), other.warehouse.load())

    assert await call_ids(store) == [f"{batch}-{n:02}" for batch in range(3) for n in range(20)]


@pytest.mark.parametrize("database_url", ["postgres"], indirect=True)
async def test_a_record_that_commits_late_is_not_skipped(store):
    inserted, finish = threading.Event(), threading.Event()

    def slow(tx):
        append(tx, [call("early")])
        inserted.set()
        finish.wait(10)

    early = asyncio.create_task(store.db.write(slow))
    await asyncio.to_thread(inserted.wait)
    await record(store, call("late"))
    loading = asyncio.create_task(store.warehouse.load())
    await asyncio.sleep(0.3)
    finish.set()
    await asyncio.gather(early, loading)

    assert await call_ids(store) == ["early", "late"]


@contextlib.contextmanager
def open_shell(path):
    script = "import duckdb, sys; c = duckdb.connect(sys.argv[1], read_only=True); print(flush=True); input()"
    with subprocess.Popen([sys.executable, "-c", script, path], stdin=-1, stdout=-1) as shell:
        shell.stdout.readline()
        yield
        shell.communicate(b"\n")


async def test_an_open_shell_delays_rows_with_a_warning_and_loses_none(store, caplog, monkeypatch):
    monkeypatch.setattr(warehouse, "LOCK_SECONDS", 0.1)
    await record(store, call("a"))
    await store.warehouse.load()

    with open_shell(store.warehouse.path):
        await record(store, call("b"))
        assert await call_ids(store) == ["a"]
        assert "may be missing" in caplog.text

    assert await call_ids(store) == ["a", "b"]


async def test_a_deleted_file_is_rebuilt(store):
    await record(store, call("a"))
    await store.warehouse.load()
    store.warehouse.path.unlink()

    assert await call_ids(store) == ["a"]


@pytest.mark.parametrize(
    "sql",
    [
        "DELETE FROM ledger",
        "FROM read_text('pyproject.toml')",
        "SET enable_external_access = true",
        "INSTALL tpch",
    ],
)
async def test_queries_cannot_write_or_leave_the_file(store, sql):
    with pytest.raises(duckdb.Error):
        await store.warehouse.rows(sql)


async def test_a_purge_leaves_no_trace_in_any_file(store):
    def message(user, text):
        return Message(tenant="acme", user_id=user, digest=user, body=text)

    await record(store, message("u1", "zebra-crossing"), message("u2", "kept"), message("u2", "again"))
    await store.warehouse.load()
    assert files_holding(store.folder, "zebra-crossing")

    assert await purge(store.db, Purge(tenant="acme", user_id="u1", tables=["messages"])) == 1
    await store.db.scrub()

    assert await store.warehouse.rows("SELECT body FROM messages") == [{"body": "kept"}]
    assert files_holding(store.folder, "zebra-crossing") == []


async def test_tagged_calls_make_a_run_with_a_route(store):
    routes = ["triage", "refunds", "refunds", "triage"]
    await record(store, *(call(str(n), route=route, cost_usd=Decimal(1)) for n, route in enumerate(routes)))
    await record(store, call("other", tenant="globex"))

    assert await store.warehouse.rows("SELECT tenant, route, cost_usd FROM runs ORDER BY tenant") == [
        {"tenant": "acme", "route": ["triage", "refunds", "triage"], "cost_usd": 4},
        {"tenant": "globex", "route": [], "cost_usd": None},
    ]
