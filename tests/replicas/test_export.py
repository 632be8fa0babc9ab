from datetime import UTC, date, datetime
from decimal import Decimal

import duckdb

from sluiceway.evals.export import TABLES, Scope, export
from sluiceway.policy import erasure
from sluiceway.store.records.base import append
from sluiceway.store.records.calls import Call


def read(folder, table, columns):
    files = str(folder / table / "*/*/*.parquet")
    query = f"SELECT {columns} FROM read_parquet(?, hive_partitioning = true) ORDER BY ALL"
    with duckdb.connect() as duck:
        return duck.execute(query, [files]).fetchall()


def call(name, tenant, day):
    moment = datetime(2026, 3, day, 23, 59, tzinfo=UTC)
    fixed = {"run_id": name, "kind": "llm", "endpoint": "chat", "status": 200, "cost_usd": Decimal("1e-12")}
    return Call(call_id=name, tenant=tenant, started_at=moment, **fixed)


async def test_any_replica_exports_the_calls_of_all_and_content_only_when_asked(replicas, tmp_path):
    sites, out = replicas(2), tmp_path / "it's out"
    for site, key in zip(sites, ("acme-key", "globex-key"), strict=True):
        await (await site.start()).chat("Write to a@example.com", key=key)
        await site.gateway.redactor.flush()

    counts = {row["table"]: row["rows"] for row in (await sites[0].cli("export", out, "--json")).json}
    assert (counts["calls"], counts["runs"], counts["audit"] > 0) == (2, 2, True)
    assert read(out, "calls", "tenant, cost_usd") == [(t, Decimal("0.00014")) for t in ("acme", "globex")]
    assert len(read(out, "audit", "number")) == counts["audit"]
    assert {path.name for path in out.iterdir()} == {"calls", "runs", "audit"}

    store = sites[1].gateway.store
    await export(store.warehouse, out, list(TABLES), Scope())
    messages = str(read(out, "messages", "*"))
    assert "Write to" in messages and "a@example.com" not in messages
    await erasure.erase(store, "acme", None)
    await export(store.warehouse, out, list(TABLES), Scope())
    assert read(out, "messages", "DISTINCT tenant") == [("globex",)]


async def test_exporting_again_replaces_only_the_days_and_the_tenant_asked_for(store, tmp_path):
    odd, out = "北京/a b", tmp_path / "out"
    await store.db.write(lambda tx: append(tx, [call("a", "acme", 1), call("b", odd, 1), call("c", odd, 2)]))
    await export(store.warehouse, out, ["calls"], Scope())
    await store.db.write(lambda tx: append(tx, [call("d", "acme", 2), call("e", odd, 1), call("f", odd, 2)]))
    second = date(2026, 3, 2)

    assert await export(store.warehouse, out, ["calls"], Scope(odd, second, second)) == {"calls": 2}
    rows = read(out, "calls", "call_id, tenant, day(day)")
    assert rows == [("a", "acme", 1), ("b", odd, 1), ("c", odd, 2), ("f", odd, 2)]
