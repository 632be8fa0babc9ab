import asyncio
import contextlib
import os
import re
import struct
import subprocess
import sys
import threading
from decimal import Decimal
from pathlib import Path

import duckdb
import pytest

from sluiceway.store import unsealing, warehouse, warehouse_tables
from sluiceway.store.deleting import purge
from sluiceway.store.errors import SluicewayError
from sluiceway.store.records.base import Purge, append, now
from sluiceway.store.records.calls import Call
from sluiceway.store.records.content import Capture
from sluiceway.store.store import open_store
from tests.evals.recording import message, record
from tests.support.environment import files_holding

MANUAL = (Path(__file__).parents[2] / "docs" / "operate/sql.md").read_text()
on_sqlite = pytest.mark.parametrize("database_url", ["sqlite"], indirect=True)


def call(call_id, **fields):
    return Call(
        **{"tenant": "acme", "run_id": "r", "status": 200} | fields, call_id=call_id, started_at=now()
    )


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
    monkeypatch.setattr(warehouse, "PAGE_ROWS", 12)
    async with open_store(store.folder, database_url) as other:
        for batch in range(2):
            await record(store, *(call(f"{batch}-{n:02}") for n in range(20)))
            await asyncio.gather(store.warehouse.load(), other.warehouse.load())

    assert await call_ids(store) == [f"{batch}-{n:02}" for batch in range(2) for n in range(20)]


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


@on_sqlite
async def test_a_long_reader_holds_up_no_query_and_hides_no_row(store, caplog, monkeypatch):
    monkeypatch.setattr(warehouse, "LOCK_SECONDS", 600)
    monkeypatch.setattr(warehouse, "READERS_SECONDS", 0)
    await record(store, call("a"))
    await store.warehouse.load()

    with open_shell(store.warehouse.path):
        await record(store, call("b"))
        assert await call_ids(store) == ["a", "b"]
        copy = store.warehouse.path.stat()
        await record(store, call("c"))
        assert await call_ids(store) == ["a", "b", "c"]

    assert (store.warehouse.path.stat().st_ino, copy.st_mode & 0o077, caplog.text) == (copy.st_ino, 0, "")


@on_sqlite
async def test_a_deleted_file_is_rebuilt(store):
    await record(store, call("a"))
    await store.warehouse.load()
    store.warehouse.path.unlink()

    assert await call_ids(store) == ["a"]


@on_sqlite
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


async def test_a_purge_does_not_rewrite_the_file(store):
    await record(store, message("d", "gone", user_id="u1"), message("d", "kept", user_id="u2"))
    await record(store, message("d", "again", user_id="u2"))
    await store.warehouse.load()
    file = store.warehouse.path.stat().st_ino

    assert await purge(store.db, Purge(tenant="acme", user_id="u1", tables=["messages"])) == 1

    assert await store.warehouse.rows("SELECT body FROM messages") == [{"body": "kept"}]
    assert store.warehouse.path.stat().st_ino == file


@on_sqlite
async def test_the_file_alone_shows_no_text(store):
    await record(store, message("d", "zebra-crossing"))
    assert await store.warehouse.rows("SELECT body FROM messages") == [{"body": "zebra-crossing"}]

    with duckdb.connect(store.warehouse.path, read_only=True) as duck:
        assert duck.execute("SELECT digest, body FROM messages").fetchall() == [("d", None)]
    assert files_holding(store.folder, "zebra-crossing") == []


@on_sqlite
async def test_a_query_unseals_only_what_it_needs_and_then_cannot_spill(store, monkeypatch):
    opened, unsealed = set(), unsealing.unsealed
    monkeypatch.setattr(unsealing, "unsealed", lambda *row: opened.add(row[1]) or unsealed(*row))
    await record(store, *(message(str(n), f"text {n}") for n in range(40)))
    spills = "current_setting('temp_directory') <> '' AS spills"

    assert await store.warehouse.rows(f"SELECT count(*) n, {spills} FROM messages") == [
        {"n": 40, "spills": True}
    ]
    assert not opened
    assert await store.warehouse.rows(f"SELECT body, {spills} FROM messages WHERE digest = '7'") == [
        {"body": "text 7", "spills": False}
    ]
    assert len(opened) == 1
    everything = await store.warehouse.rows("SELECT body FROM messages ORDER BY seq")
    assert [row["body"] for row in everything] == [f"text {n}" for n in range(40)]


@on_sqlite
async def test_text_is_found_inside_an_expression_that_swallows_errors(store):
    await record(store, message("d", "7"))

    assert await store.warehouse.rows("SELECT try(body::INT) AS n FROM messages") == [{"n": 7}]


@on_sqlite
async def test_a_load_that_another_process_has_made_meanwhile_is_not_repeated_in_a_copy(store):
    await store.warehouse.load()
    async with open_store(store.folder) as other:
        await record(store, call("a"))
        await other.warehouse.load()
    with open_shell(store.warehouse.path):
        await record(store, call("b"))
        assert await call_ids(store) == ["a", "b"]


@on_sqlite
async def test_text_needs_the_secret_and_costs_do_not(store):
    await record(store, call("a"), message("d", "zebra-crossing"))
    (store.folder / "secret").unlink()

    async with open_store(store.folder) as reopened:
        assert await call_ids(reopened) == ["a"]
        with pytest.raises(SluicewayError, match="secret for this data is missing"):
            await reopened.warehouse.rows("FROM messages")


@on_sqlite
async def test_tagged_calls_make_a_run_with_a_route(store):
    routes = ["triage", "refunds", "refunds", "triage"]
    await record(store, *(call(str(n), route=route, cost_usd=Decimal(1)) for n, route in enumerate(routes)))
    await record(store, call("other", tenant="globex"))

    assert await store.warehouse.rows("SELECT tenant, route, cost_usd FROM runs ORDER BY tenant") == [
        {"tenant": "acme", "route": ["triage", "refunds", "triage"], "cost_usd": 4},
        {"tenant": "globex", "route": [], "cost_usd": None},
    ]


async def test_large_records_are_loaded_a_few_at_a_time(store, monkeypatch):
    pages, add = [], warehouse_tables.add
    monkeypatch.setattr(warehouse, "PAGE_BYTES", 2_500_000)
    monkeypatch.setattr(
        warehouse_tables,
        "add",
        lambda duck, page, *a, **k: pages.append(len(page)) or add(duck, page, *a, **k),
    )
    sizes = [10**6, 10**6, 10**6, 17 * 2**20, 1]  # DuckDB reads no larger JSON object than 16 MiB unless told
    await record(store, *(call(str(n), error="x" * size) for n, size in enumerate(sizes)))

    rows = await store.warehouse.rows("SELECT length(error) AS size FROM ledger ORDER BY seq")

    assert ([row["size"] for row in rows], pages) == (sizes, [2, 1, 1, 1])


@on_sqlite
async def test_a_number_too_large_for_its_column_holds_up_nothing(store):
    await record(store, call("a", cost_usd=Decimal(10**6), input_tokens=5), call("b", cost_usd=Decimal(1)))

    assert await store.warehouse.rows("SELECT call_id, input_tokens, cost_usd FROM calls ORDER BY 1") == [
        {"call_id": "a", "input_tokens": 5, "cost_usd": None},
        {"call_id": "b", "input_tokens": 0, "cost_usd": 1},
    ]


def by_a_newer_sluiceway(path):
    with duckdb.connect(path) as duck:
        duck.execute(
            "ALTER TABLE loading RENAME seq TO reached; CREATE TABLE notes AS SELECT 'zebra-crossing'"
        )


def by_a_newer_duckdb(path):
    """Raises the version in the file's header, and keeps the header's checksum true."""
    with path.open("r+b") as file:
        checksum, old = struct.unpack("<QQ", file.read(16))
        new = int.from_bytes(b"DUCK" + struct.pack("<I", 5000), "little")
        for word in old, new:
            checksum ^= word * 0xBF58476D1CE4E5B9 % 2**64
        file.seek(0)
        file.write(struct.pack("<QQ", checksum, new))
    with pytest.raises(duckdb.Error, match="version"):
        duckdb.connect(path)


def in_the_newest_format(path):
    path.unlink()
    duckdb.connect(path).close()


@on_sqlite
@pytest.mark.parametrize("rewrite", [by_a_newer_sluiceway, by_a_newer_duckdb, in_the_newest_format])
async def test_a_file_of_another_version_is_rebuilt_and_nothing_of_it_stays(store, rewrite):
    await record(store, call("a"))
    await store.warehouse.load()
    rewrite(store.warehouse.path)

    async with open_store(store.folder) as reopened:
        assert await call_ids(reopened) == ["a"]
    assert files_holding(store.folder, "zebra-crossing") == []


@on_sqlite
async def test_the_file_is_private_and_in_the_format_of_duckdb_1_4_before_and_after_an_erasure(store):
    sql = "SELECT tags.storage_version AS format FROM duckdb_databases() WHERE NOT internal"
    for _ in "before", "after":
        assert await store.warehouse.rows(sql) == [{"format": "v1.4.0+"}]
        assert store.warehouse.path.stat().st_mode & 0o077 == 0
        await purge(store.db, Purge(tenant="acme", tables=["messages"]))


@on_sqlite
async def test_the_log_of_a_load_and_the_folder_for_spilling_are_private(store, monkeypatch):
    await store.warehouse.load()
    seen, add = {}, warehouse_tables.add

    def look(*arguments, **options):
        seen.update({path.suffix: path.stat() for path in store.folder.glob("sluiceway.duckdb.*")})
        return add(*arguments, **options)

    monkeypatch.setattr(warehouse_tables, "add", look)
    await record(store, call("a"))
    await store.warehouse.load()

    assert {name: each.st_mode & 0o777 for name, each in seen.items()} == {".wal": 0o600, ".tmp": 0o700}
    assert not list(store.folder.glob("*.wal"))


@on_sqlite
@pytest.mark.on_request  # downloads another DuckDB
async def test_duckdb_1_4_reads_every_public_view(store, tmp_path):
    await record(store, call("a", route="billing"))
    await store.warehouse.load()
    subprocess.run(["uv", "pip", "install", "--target", tmp_path / "old", "duckdb==1.4.*"], check=True)
    script = f"""import duckdb
duck = duckdb.connect({str(store.warehouse.path)!r}, read_only=True)
for view in {list(documented())}: duck.execute("FROM " + view).fetchall()
print(duckdb.__version__[:3], duck.execute("SELECT route FROM runs").fetchall())"""

    printed = subprocess.check_output(
        [sys.executable, "-c", script], env=os.environ | {"PYTHONPATH": str(tmp_path / "old")}, text=True
    )

    assert printed == "1.4 [(['billing'],)]\n"


def documented():
    """Each public view of the manual, with the columns that the first cells of its table name."""
    reference = (Path(__file__).parents[2] / "docs/reference/sql.md").read_text()
    sections = re.findall(r"^## `(\w+)`\n(.*?)(?=^#|\Z)", reference, re.MULTILINE | re.DOTALL)
    cells = {
        view: re.findall(r"^(?:\||Common columns:) (`[^|\n]*)", text, re.MULTILINE) for view, text in sections
    }
    return {view: set(re.findall(r"`(\w+)`", "".join(found))) for view, found in cells.items()}


@on_sqlite
async def test_the_manual_has_every_public_column_and_the_other_tables_say_that_they_are_internal(store):
    rows = await store.warehouse.rows(
        """SELECT table_name, list(column_name) AS columns
        FROM information_schema.columns JOIN information_schema.tables USING (table_name)
        WHERE table_comment IS DISTINCT FROM 'internal' GROUP BY ALL"""
    )
    bookkeeping = {"seq", "recorded_at", "sampled"}

    assert {row["table_name"]: set(row["columns"]) - bookkeeping for row in rows} == documented()


@on_sqlite
async def test_the_manuals_queries_run(store):
    await record(
        store,
        call("a", route="billing", cost_usd=Decimal(1)),
        Capture(tenant="acme", run_id="r", call_id="a", request=["d"], reply=[]),
        message("d", '{"content": "Hello?"}'),
    )

    found = [await store.warehouse.rows(sql) for sql in re.findall(r"```sql\n(.*?)```", MANUAL, re.DOTALL)]

    assert found == [[{"route": ["billing"], "runs": 1, "cost_usd": 1}], [{"call_id": "a", "said": "Hello?"}]]


@pytest.mark.parametrize("name", ["prod[1]", "prod*"])
async def test_a_folder_whose_name_looks_like_a_pattern_loads_only_its_own_records(tmp_path, name):
    (tmp_path / "prod1").mkdir()
    (tmp_path / "prod1" / "sluiceway.page").write_text('{"call_id": "theirs"}\n')
    async with open_store(tmp_path / name) as store:
        await record(store, call("ours"))

        assert await call_ids(store) == ["ours"]


@on_sqlite
async def test_a_cancelled_query_stops_and_holds_up_no_other(store):
    await record(store, call("a"))
    began = threading.Event()

    def for_minutes(duck):
        began.set()
        duck.execute("SELECT max(hash(i)) FROM range(50_000_000_000) AS numbers(i)").fetchall()

    query = asyncio.create_task(store.warehouse.query(for_minutes))
    await asyncio.to_thread(began.wait, 20)
    query.cancel()

    assert await asyncio.wait_for(call_ids(store), 20) == ["a"]
    await asyncio.wait([query])
    assert query.cancelled()


@on_sqlite
@pytest.mark.skipif(sys.platform != "linux", reason="It counts threads in /proc.")
async def test_a_load_leaves_no_pool_of_threads_behind(store):
    await record(store, call("a"))
    before = set(Path("/proc/self/task").iterdir())
    await store.warehouse.load()

    assert len(set(Path("/proc/self/task").iterdir()) - before) < 4  # our own, for DuckDB and SQLite
