import asyncio
import contextlib
import itertools
import os
import resource
import subprocess
import sys
from pathlib import Path

import duckdb
import pytest

from sluiceway.store import sqlite
from sluiceway.store.errors import StoreUnavailable
from sluiceway.store.store import open_store
from tests.support.environment import connect_sqlite
from tests.support.faults import outcomes
from tests.support.site import eventually
from tests.support.upstream import Say


def on_a_full_disk(site, *arguments, room):
    return subprocess.run(
        [sys.executable, "-m", "sluiceway", *arguments],
        cwd=site.folder,
        capture_output=True,
        text=True,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (room, room)),
    )


async def test_a_full_disk_refuses_calls_and_loses_none(site, upstream):
    release = asyncio.Event()

    async def answer_later(_):
        await release.wait()
        return Say("Hello.")

    site.limits |= {"gateway.app.jobs.LOAD_SECONDS": 0.1, "gateway.admin.health.UNREADY_SECONDS": 0.5}
    site.mask_and_capture()
    upstream.script(answer_later, answer_later)
    await site.spawn()
    in_flight = asyncio.gather(site.ask(), site.ask(stream=True))
    await eventually(lambda: len(upstream.requests) == 2)

    site.limit_files(1)
    release.set()
    assert [reply.status for reply in await in_flight] == [200, 200]
    for options in ({}, {"stream": True}, {"key": "globex-key", "user": "ann"}):
        refused = await site.ask("Write to ann@example.com", **options)
        assert (refused.status, refused.json["error"]["code"]) == (503, "store_unavailable")
    assert len(upstream.requests) == 2
    assert (await site.readiness()).status == 503
    await asyncio.sleep(1.2)  # and it stays so with no calls to show it
    assert (await site.readiness()).status == 503
    assert (await site.request("GET", "/healthz")).status == 200

    site.limit_files()
    await site.becomes_ready()
    async with site.traffic() as statuses:  # now it fills up in the middle of the work
        await site.answers_more(20)
        site.limit_files(max(path.stat().st_size for path in site.data.glob("*.sqlite*")) + 50_000)
        await eventually(lambda: statuses[503] > 10, 60)
        site.limit_files()
        await site.answers_more(20)
    await site.becomes_ready()

    assert set(statuses) == {200, 503}
    assert outcomes(await site.reconcile()) == {(200, None): len(site.answered)}

    (site.data / "sluiceway.duckdb").unlink()
    failed = on_a_full_disk(site, "sql", "SELECT count(*) FROM calls", room=40_000)
    assert (failed.returncode, len(failed.stderr.splitlines())) == (2, 1), failed.stderr
    assert "File too large" in failed.stderr
    assert len(await site.reconcile()) == len(site.answered)


async def test_a_duckdb_file_that_a_user_holds_open_costs_no_call_and_no_row(site):
    site.limits["gateway.app.jobs.LOAD_SECONDS"] = 0.1
    await site.spawn()
    path = site.data / "sluiceway.duckdb"

    def open_shell():
        with contextlib.suppress(duckdb.IOException):
            return path.exists() and duckdb.connect(path)

    async def is_reported():
        reply = await site.readiness()
        assert reply.status == 200
        return reply.json["failing"] == ["duckdb"]

    async with site.traffic(pause=0.02) as statuses:
        with await eventually(open_shell):
            await eventually(is_reported)
            await site.answers_more(20)
    await site.becomes_ready()

    assert set(statuses) == {200}
    assert "Close it." in site.log_path.read_text()
    ledger = await site.reconcile()
    assert len(ledger) == len(site.answered)

    whole = path.read_bytes()
    for damaged in (b"", whole[:5000], whole[:20_000], whole[:12_288] + bytes(len(whole) - 12_288)):
        path.write_bytes(damaged)
        assert len(await site.reconcile()) == len(ledger)


async def test_a_long_reader_does_not_keep_the_log_from_the_disk(tmp_path, monkeypatch):
    synced, fsync = [], os.fsync
    monkeypatch.setattr(
        os, "fsync", lambda fd: (synced.append(Path(f"/proc/self/fd/{fd}").readlink()), fsync(fd))
    )
    monkeypatch.setattr(sqlite, "SYNC_SECONDS", 0.02)
    monkeypatch.setattr(sqlite, "KEPT_WAL_BYTES", 2**20)
    wal = tmp_path / "sluiceway.sqlite-wal"
    async with open_store(tmp_path) as store:
        await store.db.write(lambda tx: tx.run("CREATE TABLE filler (data BLOB)"))
        with contextlib.closing(connect_sqlite(tmp_path / "sluiceway.sqlite")) as reader:
            reader.execute("BEGIN")
            reader.execute("SELECT * FROM filler").fetchall()
            for _ in range(3):
                synced.clear()
                await store.db.write(lambda tx: tx.run("INSERT INTO filler VALUES (zeroblob(1000000))"))
                await eventually(lambda: wal in synced, 5)
            assert wal.stat().st_size > 3_000_000

        async def has_shrunk():
            await store.process.beat()
            return wal.stat().st_size <= 2**20

        await eventually(has_shrunk)


async def test_readers_that_overlap_do_not_make_the_log_grow_without_end(tmp_path, monkeypatch):
    monkeypatch.setattr(sqlite, "SYNC_SECONDS", 0.02)
    monkeypatch.setattr(sqlite, "STARVED_WAL_PAGES", 200)
    monkeypatch.setattr(sqlite, "STARVED_PAUSE_MS", 5000)
    path = tmp_path / "sluiceway.sqlite"

    def restarts():
        with Path(f"{path}-wal").open("rb") as wal:
            return wal.read(16)[12:]

    async with open_store(tmp_path) as store:
        await store.db.write(lambda tx: tx.run("CREATE TABLE filler (data BLOB)"))
        with contextlib.ExitStack() as stack:
            readers = [stack.enter_context(contextlib.closing(connect_sqlite(path))) for _ in range(2)]
            for reader in readers:
                reader.execute("BEGIN; SELECT count(*) FROM filler").fetchall()

            async def take_turns():
                for reader in itertools.cycle(readers):
                    await asyncio.sleep(0.05)
                    reader.execute("COMMIT; BEGIN; SELECT count(*) FROM filler").fetchall()

            async def has_restarted():
                await store.db.write(lambda tx: tx.run("INSERT INTO filler VALUES (zeroblob(100000))"))
                return restarts() != before

            await store.process.beat()
            before, reading = restarts(), asyncio.create_task(take_turns())
            stack.callback(reading.cancel)
            await eventually(has_restarted, 10)


@pytest.mark.parametrize("name", ["sluiceway.sqlite", "sluiceway.sqlite-wal"])
async def test_nothing_is_committed_to_a_file_that_has_been_taken_away(tmp_path, monkeypatch, name):
    monkeypatch.setattr(sqlite, "SYNC_SECONDS", 0.02)
    async with open_store(tmp_path) as store:

        async def problem():
            try:
                await store.process.beat()
            except StoreUnavailable as error:
                return str(error)

        async def is_well():
            return not await problem()

        (tmp_path / name).rename(tmp_path / "away")
        assert "deleted, moved or replaced" in await eventually(problem)
        (tmp_path / "away").rename(tmp_path / name)
        await eventually(is_well)
