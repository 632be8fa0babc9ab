import asyncio

import pytest

from sluiceway.policy.audit import verify, write_audit
from sluiceway.store.records.audit import Audit
from sluiceway.store.records.base import now


async def note(store, count):
    entries = (
        Audit(tenant="acme", action="denied", subject=f"models:{n}", happened_at=now()) for n in range(count)
    )
    await asyncio.gather(*(write_audit(store, entry) for entry in entries))


def edit(tx):
    seq, body = tx.all("SELECT seq, body FROM records ORDER BY seq")[2]
    tx.run("UPDATE records SET body = ? WHERE seq = ?", body.replace(b"denied", b"erased"), seq)


def remove(position):
    return lambda tx: tx.run(
        "DELETE FROM records WHERE seq = ?", tx.all("SELECT seq FROM records ORDER BY 1")[position][0]
    )


def cut_short_and_move_the_head(tx):
    remove(-1)(tx)
    mac = tx.all("SELECT body FROM records ORDER BY seq")[-1][0].decode().split('"')[-2]
    tx.run("UPDATE audit_head SET number = number - 1, mac = ?", mac)


async def test_concurrent_entries_form_one_chain(store):
    assert await verify(store) == (0, "", None)
    await note(store, 30)

    verdict = await verify(store)

    assert (verdict.entries, verdict.problem) == (30, None)


@pytest.mark.parametrize(
    "tamper",
    [
        edit,
        remove(0),
        remove(2),
        remove(-1),
        cut_short_and_move_the_head,
        lambda tx: tx.run("DELETE FROM audit_head"),
    ],
)
async def test_tampering_shows_even_after_more_is_written(store, tamper):
    await note(store, 5)

    await store.db.write(tamper)

    assert (await verify(store)).problem
    await note(store, 1)
    assert (await verify(store)).problem
