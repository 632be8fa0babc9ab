import aiohttp
import pytest

from tests.support.faults import FaultSite


@pytest.fixture
async def site(tmp_path, upstream):
    """Two workers. Each request has a connection of its own, so one after another they go to each in turn."""
    made = FaultSite(tmp_path / "site", upstream)
    made.workers = 2
    await made.http.close()
    made.http = aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0, force_close=True))
    yield made
    await made.close()
