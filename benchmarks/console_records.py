"""A month of made-up records for the console's benchmark, written straight into the DuckDB file.

Each run has four calls, each with a capture and a new message. Run ids are random, which is the worst case
for finding one. Half of the runs are a graph's, with steps and snapshots, and the rest are tagged calls.
One run in five is given a fault that wastes money.
An end user's runs lie all over the month, some on threads. The latest runs, and all of one end user's, have
real sealed text in the database, half of it Chinese. The others have none, or it would take hours to write.
"""

import functools
import time
from datetime import datetime
from pathlib import Path

import duckdb
import msgspec

from sluiceway.store import warehouse_tables
from sluiceway.store.database import Row, Tx, marks
from sluiceway.store.records.audit import Audit
from sluiceway.store.records.base import Masked, append, now
from sluiceway.store.records.content import Content, Message, Snapshot, Text, sealed_row
from sluiceway.store.records.kinds import KINDS, duckdb_table
from sluiceway.store.schema import numbered_files
from sluiceway.store.sealing import KeysByUser, TenantKeys
from sluiceway.store.store import open_store
from sluiceway.store.summaries import summarise

TENANTS = 20
CALLS_EACH = 4
DAYS = 29
RECORDS_EACH = 16
"""About as many as a run has, so that the parts of the file are as full as real ones."""
USERS = 50_000
RUNS_WITH_TEXT = 20_000
CUSTOMER, CUSTOMER_ID = "customer-7", "usr_7"
"""An end user of the first tenant, with a run in every 50,000."""
ASKED = (
    "Where is order {}? It was due on Monday, and I need it soon.",
    "Where is order {}？周一就该到了，请帮我查一下物流。",
)
ANSWERS = (
    "Order {} is on its way. " + "The carrier has it at a depot near you. " * 8,
    "Order {} is on its way. " + "包裹已到达您附近的网点。" * 12,
)

RUNS = f"""
    CREATE TEMP VIEW made AS
    SELECT n, n * {RECORDS_EACH} AS base, 'run_' || md5(n::VARCHAR)[:27] AS run_id, n % 2 = 0 AS in_graph,
        if(n % {USERS} < 2 AND n // {USERS} % 2 = n % 2, 7, 8 + hash(n, 2) % {USERS}) AS person,
        'tenant-' || if(person = 7, 0, floor({TENANTS} * (hash(person) % 1000 / 1000) ** 3)::INT) AS tenant,
        'usr_' || person AS user_id, 'member_' || hash(n, 3) % 12 AS taken,
        if(in_graph, md5(user_id || '/' || n // {10 * USERS}), NULL) AS thread,
        if(hash(n, 4) % 10 = 0, 'member_' || hash(n, 5) % 12, taken) AS expected,
        hash(n, 6) % 100 = 0 AS failed,
        ['loop', 'repeat', 'retry', 'hand_back', 'cache_miss'][1 + (hash(n, 7) % 25)::INT] AS fault,
        getvariable('ends') - to_milliseconds((getvariable('runs') - n) * getvariable('gap_ms')) AS began,
        began + INTERVAL 3 SECOND AS recorded_at
    FROM range(getvariable('runs')) AS runs(n);
    CREATE TEMP VIEW hops AS
    SELECT *, 'call_' || run_id[5:] || hop AS call_id, began + to_milliseconds(hop * 500) AS started_at,
        md5(call_id) AS digest, 200 + hash(n, if(fault = 'repeat', 0, hop)) % 3000 AS tokens
    FROM (SELECT *, unnest(range({CALLS_EACH})) AS hop FROM made)"""
TABLES = {
    "ledger": """
        SELECT tenant, user_id, run_id, call_id, if(hop = 0, 'supervisor', taken) AS agent, taken AS route,
            'llm' AS kind, 'model-' || hash(n, 8) % 4 AS model, 'fast' AS alias, 'web' AS key, 1 AS attempt,
            if(failed AND hop = 3 OR fault = 'retry' AND hop = 2, 502, 200) AS status, tokens AS input_tokens,
            if(fault = 'cache_miss' AND hop = 3, 0, tokens // 3) AS cached_tokens,
            0 AS cache_write_tokens, tokens // 9 AS output_tokens, 0 AS reasoning_tokens,
            hop * 50 AS history_tokens,
            tokens / 1e6 AS cost_usd, tokens / 1e7 AS cache_savings_usd, 'reported' AS usage_source,
            thread, false AS inferred, started_at, 200 + tokens / 11 AS duration_ms, digest[:16] AS span_id,
            if(in_graph, 'support', NULL) AS graph_name, if(in_graph, 'v1', NULL) AS graph_version,
            if(in_graph, md5(run_id || least(hop, 1))[:16], NULL) AS parent_span_id,
            hash(n, if(fault IN ('repeat', 'retry'), least(hop, 2), hop), 7) >> 32 AS request_digest,
            hash(n, if(fault = 'loop', least(hop, 1), hop), 8) >> 32 AS exchange_digest,
            hash(n, 9) >> 32 AS opening_digest, hop = 0 AS hands_off, 0.9 AS cache_discount,
            base + 1 + hop AS seq, recorded_at
        FROM hops""",
    "sealed_captures": """
        SELECT tenant, user_id, run_id, call_id, [md5(tenant), md5('call_' || run_id[5:] || 0)] AS request,
            if(hop = 0, [], [digest]) AS reply,
            base + 5 + hop AS seq, recorded_at
        FROM hops""",
    "sealed_messages": """
        SELECT tenant, user_id, digest, base + 9 + hop AS seq, recorded_at
        FROM hops""",
    "run_updates": """
        SELECT tenant, user_id, run_id, 'support' AS graph, 'v1' AS version, false AS inferred,
            thread, md5(user_id) AS input_digest,
            if(n // 50000 % 4 = 0, md5(user_id), NULL) AS context_digest,
            if(ended = 0, 'running', if(failed, 'failed', 'done')) AS status,
            if(ended = 1, [taken], []) AS route, began AS started_at, base + ended * 13 AS seq,
            began + to_seconds(ended * 2) AS updated_at, recorded_at
        FROM (SELECT *, unnest([0, 1]) AS ended FROM made WHERE in_graph)""",
    "step_attempts": """
        SELECT tenant, user_id, run_id, 'step_' || call_id AS step_id, 'support' AS graph, 1 AS attempt,
            if(hop = 0, 'decision', if(fault = 'hand_back', 'handback', 'node')) AS kind,
            if(hop = 0, 'supervisor', taken) AS node, [] AS path,
            'v1' AS graph_version, md5(run_id || hop)[:16] AS span_id, if(hop = 0, taken, NULL) AS choice,
            'done' AS status, started_at, 500 AS duration_ms, base + 14 + hop AS seq, recorded_at
        FROM hops WHERE in_graph AND hop < 2""",
    "sealed_snapshots": """
        SELECT tenant, user_id, run_id, if(hop = 0, 'input', 'output') AS step_id, base + 14 + hop AS seq,
            recorded_at
        FROM hops WHERE in_graph AND hop < 2""",
    "label_updates": """
        SELECT tenant, user_id, run_id, [expected] AS expected, 'feedback' AS source, base + 15 AS seq,
            recorded_at AS labelled_at, recorded_at
        FROM made WHERE n % 101 = 0""",
    "score_updates": """
        SELECT tenant, user_id, run_id, if(taken = expected, 1, 0) AS score,
            if(in_graph, 'support', NULL) AS graph, if(in_graph, 'v1', NULL) AS version,
            [taken] AS route, ['supervisor', taken] AS agents,
            base + 15 AS seq, recorded_at AS scored_at, recorded_at
        FROM made WHERE n % 19 = 0""",
    "audit": """
        SELECT tenant, user_id, run_id, 'denied' AS action, 'models:' || taken AS subject, 'web' AS key,
            'allow.models' AS rule, began AS happened_at, base + 15 AS seq, recorded_at
        FROM made WHERE n % 25 = 0""",
}


async def write_records(data: Path, calls: int, ends: datetime) -> None:
    runs = calls // CALLS_EACH
    async with open_store(data) as store:
        # What the gateway records afterwards is numbered on from this one.
        first = Audit(tenant="tenant-0", action="policy_changed", happened_at=now())
        await store.db.write(lambda tx: append(tx, [first]))
        await store.db.write(lambda tx: tx.run("UPDATE records SET seq = ?", runs * RECORDS_EACH))
        await store.warehouse.load()
    with duckdb.connect(store.warehouse.path, config={"threads": 1}) as duck:
        for name, value in ("ends", ends), ("runs", runs), ("gap_ms", DAYS * 86_400_000 // runs):
            duck.execute(f"SET VARIABLE {name} = ?", [value])
        duck.execute(f"SET enable_progress_bar = false; {RUNS}")
        for table, rows in TABLES.items():
            duck.execute(f"INSERT INTO {table} BY NAME {rows}")
        duck.execute("UPDATE summarised SET before_seq = 0")
        summarise(duck)
        wanted = f"(n >= {runs - RUNS_WITH_TEXT} OR user_id = '{CUSTOMER_ID}')"
        texts = duck.execute(
            f"SELECT tenant, user_id, run_id, n, hop, digest, base, in_graph FROM hops WHERE {wanted}"
        ).fetchall()
    async with open_store(data) as store:
        for tenant in {row[0] for row in texts}:
            keys, own = await store.keyring.of(tenant), [row[1:] for row in texts if row[0] == tenant]
            await store.db.write(functools.partial(_write_texts, keys=keys, hops=own))


def _write_texts(tx: Tx, keys: TenantKeys, hops: list[Row]) -> None:
    users, rows = KeysByUser(tx, keys), []
    for user_id in {hop[0] for hop in hops}:
        keys.make_user_key(tx, user_id)
        name = user_id.replace("usr_", "customer-")
        sealed = keys.for_user(tx, user_id).seal(name.encode(), "end_users", user_id)
        tx.run(
            "INSERT INTO end_users VALUES (?, ?, ?, ?)",
            keys.tenant,
            keys.digest("end user", name),
            user_id,
            sealed,
        )
    for user_id, run_id, number, hop, digest, base, in_graph in hops:
        said = (ANSWERS if hop else ASKED)[number // 2 % 2].format(number)
        whose = {"tenant": keys.tenant, "user_id": user_id}
        texts: list[tuple[int, Message | Snapshot, object]] = [
            (9, Message(**whose, digest=digest), {"role": "assistant" if hop else "user", "content": said})
        ]
        if in_graph and hop < 2:
            texts.append((14, Snapshot(**whose, run_id=run_id, step_id=("input", "output")[hop]), said))
        for place, record, value in texts:
            content = Content(record, Text(Masked(msgspec.json.encode(value).decode())))
            row = base + place + hop, record.table, keys.tenant, user_id, time.time(), record.once()
            rows.append((*row, *sealed_row(users[user_id] or keys, content)))
    tx.many(
        f"INSERT INTO records (seq, kind, tenant, user_id, at, once, body, sealed) VALUES ({marks(rows[0])})",
        rows,
    )


async def bring_up_to_date(data: Path) -> None:
    """Give kept records today's layout. The gateway would rebuild the file, and lose them."""
    async with open_store(data) as store:
        path, installation = store.warehouse.path, store.keyring.installation
    with duckdb.connect(path) as duck, duckdb.connect() as empty:
        if warehouse_tables.position(duck, installation) is not None:
            return
        warehouse_tables.create(empty, installation)
        duck.execute("SET enable_progress_bar = false; BEGIN")
        for table in (duckdb_table(kind.table) for kind in KINDS):
            duck.execute(f"CREATE TABLE IF NOT EXISTS {table} (seq BIGINT)")
            for name, kind, *_ in empty.execute(f"DESCRIBE {table}").fetchall():
                duck.execute(f'ALTER TABLE {table} ADD COLUMN IF NOT EXISTS "{name}" {kind}')
        duck.execute("\n".join(numbered_files("views").values()))
        duck.execute(
            "UPDATE loading SET source = ?", empty.execute("SELECT source FROM loading").fetchall()[0]
        )
        summarise(duck)
        duck.commit()
