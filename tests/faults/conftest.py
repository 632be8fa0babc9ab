import pytest

from tests.support.faults import FaultSite


@pytest.fixture(params=[1, pytest.param(2, marks=pytest.mark.slow)], ids=["one process", "two workers"])
async def site(tmp_path, upstream, request):
    made = FaultSite(tmp_path / "site", upstream)
    made.workers = request.param
    yield made
    await made.close()
