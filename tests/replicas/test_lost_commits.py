"""PostgreSQL commits, and the connection breaks before it can say so."""

from urllib.parse import urlsplit

import pytest

from tests.support.replicas import CALL_COST
from tests.support.servers import relay


class Cutter:
    """Picks the COMMIT that follows a statement on its connection, once."""

    def __init__(self):
        self.statement = None
        self.cuts = 0
        self._connection = None

    def __call__(self, connection, data):
        if self.statement and self.statement in data:
            self.statement, self._connection = None, connection
        if is_cut := connection is self._connection and b"COMMIT" in data:
            self._connection, self.cuts = None, self.cuts + 1
        return is_cut


@pytest.fixture
async def cut_off(replicas, postgres_url):
    cutter, port = Cutter(), urlsplit(postgres_url).port
    with relay(port, cuts_after=cutter) as relayed:
        url = postgres_url.replace(f":{port}/", f":{relayed}/") + "&sslmode=disable"
        (site,) = replicas(1, database=url)
        site.policy("acme", pii={"capture": "none"}, budget={"month": 100})
        yield await site.start(), cutter
        await site.stop()


async def test_a_hold_whose_commit_went_unanswered_is_freed_and_costs_nothing(cut_off, upstream):
    site, cutter = cut_off
    cutter.statement = b"INSERT INTO open_calls"
    refused = await site.chat()
    assert (refused.status, refused.json["error"]["code"], cutter.cuts) == (503, "store_unavailable", 1)
    assert upstream.requests == []

    await site.assert_books_balance()
    assert await site.calls("status, error, cost_usd, usage_source") == [
        {"status": 503, "error": "store_unavailable", "cost_usd": 0, "usage_source": "none"}
    ]
    assert (await site.chat()).status == 200


async def test_a_settlement_whose_commit_went_unanswered_is_charged_once(cut_off):
    site, cutter = cut_off
    cutter.statement = b"DELETE FROM open_calls"
    assert ((await site.chat()).status, cutter.cuts) == (200, 1)

    await site.gateway.ledger.recover()  # which writes it again
    await site.assert_books_balance()
    assert await site.calls("status, cost_usd") == [{"status": 200, "cost_usd": CALL_COST}]
