"""Erasure, retention and rotation, by the real commands, beside a running gateway."""

import asyncio
import subprocess
import sys

import pytest

from sluiceway.policy import erasure
from sluiceway.policy.end_users import find_or_add_user, find_user
from sluiceway.policy.erasure import erase, finish_erasures
from sluiceway.policy.keys import add_key
from sluiceway.policy.registry import PolicyFolder
from sluiceway.store.errors import SluicewayError, StoreUnavailable
from sluiceway.store.schema import primary_key, tables_with
from sluiceway.store.sealing import BrokenSeal, Erased
from sluiceway.store.store import open_store
from tests.policy.commands import command
from tests.support.site import eventually
from tests.support.stored_text import places_showing
from tests.support.upstream import Say

SUPPORT = {
    "supervisor": {
        "model": "fast",
        "members": {"refunds": {"description": "Money", "model": "fast", "approval": True}},
    }
}


async def leave_traces(site, word, **who):
    """A captured call, a vault row, a provider's id, a state value and a paused run."""
    await site.request(
        "POST",
        "/v1/responses",
        {"model": "fast", "input": f"{word} {word}@example.com"},
        run=f"r-{len(word)}",
        **who,
    )
    await site.request("PUT", "/v1/state/orders/last", word, **who)
    site.upstream.script(Say(tools=[("refunds", {"task": word})]))
    paused = await site.request(
        "POST", "/v1/runs", {"graph": "support", "input": word, "thread": word}, **who
    )
    assert paused.json["status"] == "waiting"
    return paused.json["id"]


async def start(site, **rules_by_tenant):
    site.configure(graphs={"support": SUPPORT})
    for tenant in ("acme", "globex"):
        site.policy(
            tenant,
            pii={"upstream": "reversible"},
            state={"read": ["*"], "write": ["*"], "per_user": ["*"]},
            **rules_by_tenant.get(tenant, {}),
        )
    return await site.start()


async def shows(site, word):
    bodies = "SELECT body FROM messages UNION ALL SELECT body FROM snapshots"
    return await site.sql(f"FROM ({bodies}) WHERE body LIKE '%{word}%'")


async def rows_of(site, whose):
    tables = sorted(tables_with("tenant", "user_id") - {"records", "user_keys"})
    return [table for table in tables if await site.table(f"SELECT 1 FROM {table} WHERE {whose}")]


async def test_erasing_an_end_user_leaves_only_anonymous_costs(either_site):
    site = await start(either_site)
    run = await leave_traces(site, "marzipan", user="ann")
    await leave_traces(site, "tangerine", user="bo")
    await leave_traces(site, "persimmon", user="ann", key="globex-key")
    costs = await site.sql("SELECT call_id, user_id, cost_usd FROM calls ORDER BY started_at")
    ann = f"user_id = '{costs[0]['user_id']}'"
    assert await shows(site, "marzipan") and len(await rows_of(site, ann)) >= 5

    erased = await site.cli("erase", "acme", "--user", "ann", "--yes")

    assert erased.code == 0, erased.err
    assert (await shows(site, "marzipan"), await rows_of(site, ann)) == ([], [])
    assert await shows(site, "tangerine") and await shows(site, "persimmon")
    assert await site.sql("SELECT call_id, user_id, cost_usd FROM calls ORDER BY started_at") == costs
    assert await site.sql(f"SELECT input_digest FROM runs WHERE {ann} AND input_digest IS NOT NULL") == []
    assert (await site.request("GET", f"/v1/runs/{run}")).status == 404
    assert (await site.request("GET", "/v1/state/orders/last", user="ann")).status == 404
    assert (await site.request("GET", "/v1/state/orders/last", user="bo")).json == "tangerine"
    await site.stop()
    by_user = (await command(site, "costs", "--by", "user", "--tenant", "acme", "--json")).json
    assert sorted(row["user"] for row in by_user) == ["bo", costs[0]["user_id"]]
    gone, kept = [await command(site, "runs", "show", each, "--tenant", "acme") for each in ("r-8", "r-9")]
    assert "erased or has expired" in gone.out and "Hello." in kept.out and "erased" not in kept.out
    assert (await command(site, "audit", "--action", "erased", "--json")).json[0]["subject"] == "user"
    assert (await command(site, "audit", "verify")).code == 0


async def test_erasing_a_tenant_spares_the_others_and_asks_first(site):
    await start(site)
    await leave_traces(site, "marzipan", user="ann")
    await site.chat("quince")
    await leave_traces(site, "tangerine", user="ann", key="globex-key")
    await site.sql("SELECT 1")

    assert (await command(site, "erase", "acme", stdin="n\n")).code == 1
    assert (await command(site, "erase", "acme", "--user", "", "--yes")).code == 2
    with pytest.raises(SluicewayError, match="Check its spelling"):
        await erase(site.gateway.store, "acem")
    assert places_showing(site.data, "marzipan")
    assert (await site.cli("erase", "acme", stdin="y\n")).code == 0

    assert places_showing(site.data, "marzipan") == places_showing(site.data, "quince") == []
    assert await rows_of(site, "tenant = 'acme'") == []
    assert places_showing(site.data, "tangerine")

    async def is_captured_again():
        await site.chat("quince")
        return await site.sql("FROM messages WHERE body LIKE '%quince%'")

    await eventually(is_captured_again)


async def test_several_end_users_go_together_or_not_at_all(site):
    await site.start()
    for user, word in ("ann", "marzipan"), ("bo", "tangerine"), ("cy", "persimmon"):
        await site.chat(word, user=user)
    await site.stop()

    mistyped = await command(site, "erase", "acme", "--user", "ann", "--user", "ob", "--yes")
    assert (mistyped.code, "no end user `ob`" in mistyped.err) == (2, True)
    assert places_showing(site.data, "marzipan")
    assert (await command(site, "erase", "acme", "--user", "ann", "--user", "bo", "--yes")).code == 0

    assert [bool(places_showing(site.data, each)) for each in ("marzipan", "tangerine", "persimmon")] == [
        False,
        False,
        True,
    ]


async def test_an_erasure_that_was_cut_short_shows_nothing_and_is_finished_later(site, monkeypatch):
    store = (await site.start()).gateway.store
    await site.chat("marzipan", user="ann")
    await site.sql("SELECT 1")

    async def away(*_):
        raise StoreUnavailable("away")

    with monkeypatch.context() as outage, pytest.raises(StoreUnavailable):
        outage.setattr(erasure, "delete_rows", away)
        await erase(store, "acme", "ann")
    assert await find_user(store, "acme", "ann") is None
    assert await site.sql("SELECT DISTINCT body FROM messages") == [{"body": None}]

    with pytest.raises(SluicewayError, match="is now finished"):
        await erase(store, "acme", "ann")
    assert (await site.sql("FROM messages"), await finish_erasures(store)) == ([], None)


async def test_an_erased_key_is_refused_in_every_process_at_once(store, database_url):
    user_id = await find_or_add_user(store, "acme", "ann")
    async with open_store(store.folder, database_url) as other:
        sealed = (await other.keyring.of("acme", user_id)).seal(b"marzipan")
        assert (await store.keyring.of("acme", user_id)).unseal(sealed) == b"marzipan"

        await erase(store, "acme", "ann")

        with pytest.raises(Erased):
            await other.keyring.of("acme", user_id)
        with pytest.raises(BrokenSeal):
            (await other.keyring.of("acme")).unseal(sealed)


COPIES = """import pathlib, sys
held = b"".join(path.read_bytes() for path in pathlib.Path(sys.argv[1]).rglob("*") if path.is_file())
print(sum(bytes.fromhex(key) in held for key in sys.stdin))"""


@pytest.mark.parametrize("database_url", ["sqlite"], indirect=True)
async def test_no_copy_of_an_erased_key_stays_in_any_file(store):
    def copies():  # in another process, because closing the database's file would drop SQLite's locks
        listed = "\n".join(wrapped[-32:].hex() for (wrapped,) in keys)
        return int(
            subprocess.check_output([sys.executable, "-c", COPIES, store.folder], input=listed, text=True)
        )

    for number in range(600):  # enough to split the table's pages
        await find_or_add_user(store, "acme", f"user {number}")
    keys = await store.db.read(lambda tx: tx.all("SELECT wrapped FROM user_keys WHERE seq % 15 = 1"))
    assert copies() == 40

    await erase(store, "acme", *(f"user {number}" for number in range(0, 600, 15)))

    assert copies() == 0


async def test_all_of_an_end_users_values_are_under_their_own_key(site):
    await start(site)
    await leave_traces(site, "marzipan", user="ann")
    await site.sql("SELECT 1")
    store = site.gateway.store
    own = (await store.keyring.of("acme", await find_user(store, "acme", "ann"))).seal(b"")[:5]

    key_ids = {
        (table, value[:5] == own)
        for table in tables_with("tenant", "user_id") - {"user_keys"}
        for row in await site.table(f"SELECT * FROM {table} WHERE user_id <> ''")
        for value in row
        if isinstance(value, bytes) and value.startswith(b"\1")
    }

    assert {table for table, _ in key_ids} >= {
        "records",
        "vault",
        "owners",
        "state",
        "graph_runs",
        "end_users",
    }
    # The evidence for inferred runs has only digests and agents' names, which a key's end users share.
    assert {table for table, is_own in key_ids if not is_own} == {"run_evidence"}


def test_every_table_that_erasure_reaches_has_a_key_to_delete_by():
    assert [table for table in tables_with("tenant", "user_id") if not primary_key(table)] == []


def test_a_new_tenants_policy_expires_captures_after_30_days_unless_the_defaults_say(tmp_path):
    (tmp_path / "old.yaml").write_text("tenant: old\n")
    for tenant in "old", "new":
        add_key(tmp_path, tenant)

    def ages():
        policies = PolicyFolder(tmp_path).load().by_tenant
        return {
            name: (each.policy.capture_days, each.policy.retention_days) for name, each in policies.items()
        }

    assert ages() == {"old": (None, None), "new": (30, None)}
    (tmp_path / "_defaults.yaml").write_text("capture_days: 7\n")
    add_key(tmp_path, "later")
    assert ages()["later"] == (7, None)


async def test_capture_days_removes_captures_and_nothing_else(site):
    await start(site, acme={"capture_days": 1e-9})
    site.upstream.answer = Say("Done.")
    asked = {"graph": "support", "input": "marzipan a@example.com"}
    run = (await site.request("POST", "/v1/runs", asked)).json["id"]
    assert await shows(site, "marzipan")
    others = await rows_of(site, "tenant = 'acme'")

    await site.gateway.jobs.enforce_retention()

    assert await shows(site, "marzipan") == await site.sql("FROM captures") == []
    assert "vault" in others and await rows_of(site, "tenant = 'acme'") == others
    assert (await site.request("GET", f"/v1/runs/{run}")).json["output"] == "Done."


async def test_retention_removes_old_content_and_keeps_costs_and_routes(either_site):
    site = await start(either_site, acme={"retention_days": 0.2 / 86_400})
    site.upstream.answer = Say("Done.")
    run = (await site.request("POST", "/v1/runs", {"graph": "support", "input": "marzipan"})).json["id"]
    await site.chat("tangerine", key="globex-key")
    await site.sql("SELECT 1")
    await asyncio.sleep(0.25)

    await site.gateway.jobs.enforce_retention()

    assert await site.sql("SELECT DISTINCT tenant FROM messages") == [{"tenant": "globex"}]
    assert await shows(site, "marzipan") == []
    assert (await site.request("GET", f"/v1/runs/{run}")).status == 404
    assert await site.sql("SELECT status, cost_usd > 0 AS paid FROM runs WHERE graph = 'support'") == [
        {"status": "done", "paid": True}
    ]


async def test_the_secret_is_rotated_under_a_running_gateway(site, monkeypatch):
    await site.start()
    await site.request("PUT", "/v1/state/a/b", "kept")
    old_secret = (site.data / "secret").read_text()

    assert (await site.cli("secret", "rotate")).code == 0

    assert (await site.request("PUT", "/v1/state/a/b", "new", key="globex-key")).status == 200
    await site.stop()
    assert (await command(site, "audit", "verify", SLUICEWAY_SECRET=old_secret)).err.endswith(
        "sealed with. Restore that one.\n"
    )
    with monkeypatch.context() as environment, pytest.raises(SluicewayError, match="sealed with"):
        environment.setenv("SLUICEWAY_SECRET", old_secret)
        await site.start()
    await site.start()
    assert (await site.request("GET", "/v1/state/a/b")).json == "kept"
    assert (await site.request("GET", "/v1/state/a/b", key="globex-key")).json == "new"
