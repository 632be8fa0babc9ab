import pytest

from tests.support.faults import FaultSite


@pytest.fixture
async def site(tmp_path, upstream):
    made = FaultSite(tmp_path / "site", upstream)
    yield made
    await made.close()
