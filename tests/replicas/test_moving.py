import contextlib

import pytest

from sluiceway.policy.audit import verify
from sluiceway.store.errors import SluicewayError
from sluiceway.store.moving import move
from sluiceway.store.sealing import GATEWAY
from sluiceway.store.store import open_store
from tests.support.environment import connect_sqlite
from tests.support.upstream import Say

REFUNDS = {"description": "Money back", "model": "fast", "approval": True}
GRAPHS = {"team": {"supervisor": {"model": "fast", "members": {"refunds": REFUNDS}}}}
ORDER = "/v1/state/orders/42"


async def test_all_of_an_installation_carries_on_from_another_folder(
    site, replicas, postgres_url, upstream, monkeypatch
):
    monkeypatch.delenv("SLUICEWAY_SECRET")
    site.configure(graphs=GRAPHS)
    site.policy("acme", pii={"capture": "none"})
    await site.start()
    await site.request("PUT", ORDER, {"item": "茶壶"})
    upstream.script(Say(tools=[("refunds", {"task": "Refund 42"})]))
    paused = (await site.request("POST", "/v1/runs", {"graph": "team", "input": "Money back"})).json
    calls, audit = await site.sql("FROM calls ORDER BY started_at"), await verify(site.gateway.store)
    spend = await site.table("SELECT * FROM spend ORDER BY 1, 2, 3")
    ((last,),) = await site.table("SELECT max(seq) FROM records")
    await site.stop()
    with contextlib.closing(connect_sqlite(site.data / "sluiceway.sqlite")) as old, old:
        old.execute("UPDATE sqlite_sequence SET seq = seq + 1000")  # as if the newest had been erased

    site.configure(database=postgres_url)
    with pytest.raises(SluicewayError, match="Run `sluiceway move-to-postgres`"):
        await site.start()
    moved = await site.cli("move-to-postgres")
    secret = (site.data / "secret").read_text()
    assert f"All {audit.entries} entries" in moved.out and "set SLUICEWAY_SECRET" in moved.out, moved.err
    assert secret not in moved.out
    assert list(site.data.glob("*.sqlite*")) == []

    monkeypatch.setenv("SLUICEWAY_SECRET", secret)
    (replica,) = replicas(1, graphs=GRAPHS)
    replica.policy("acme", pii={"capture": "none"})
    await replica.start()
    assert (await replica.sql("FROM calls ORDER BY started_at"), await verify(replica.gateway.store)) == (
        calls,
        audit,
    )
    assert spend and await replica.table("SELECT * FROM spend ORDER BY 1, 2, 3") == spend
    assert (await replica.request("GET", ORDER)).json == {"item": "茶壶"}
    path = f"/v1/runs/{paused['id']}/approvals/{paused['approvals'][0]['id']}"
    assert (await replica.request("POST", path, {"approve": True}, key="acme-ops")).json["status"] == "done"
    assert len(upstream.requests) == 3
    assert await replica.table(f"SELECT min(seq) FROM records WHERE seq > {last}") == [(last + 1001,)]
    after = await verify(replica.gateway.store)
    assert after.problem is None and after.entries > audit.entries
    await replica.assert_books_balance()
    async with open_store(site.data, postgres_url) as first:  # its DuckDB file carries on too
        assert await first.warehouse.rows("SELECT count(*) AS calls FROM calls") == [{"calls": 3}]
    with pytest.raises(SluicewayError, match="moved already"):
        await move(site.data, postgres_url)


async def test_nothing_moves_from_a_folder_in_use_without_its_secret_or_into_a_used_database(
    tmp_path, postgres_url, monkeypatch
):
    async with open_store(tmp_path / "old") as old:
        await old.keyring.of("acme")
        with pytest.raises(SluicewayError, match="Stop it first"):
            await move(old.folder, postgres_url)
    with monkeypatch.context() as patch, pytest.raises(SluicewayError, match="not the secret"):
        patch.setenv("SLUICEWAY_SECRET", "not the secret that it was sealed with")
        await move(old.folder, postgres_url)
    async with open_store(tmp_path / "other", postgres_url) as other:
        await other.keyring.of(GATEWAY)
        with pytest.raises(SluicewayError, match="holds an installation already"):
            await move(old.folder, postgres_url)
        assert await other.db.read(lambda tx: tx.all("SELECT tenant FROM tenant_keys")) == [("",)]
    async with open_store(old.folder) as still:
        assert len(await still.db.read(lambda tx: tx.all("SELECT tenant FROM tenant_keys"))) == 2
