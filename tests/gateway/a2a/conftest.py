import contextlib

import pytest

from tests.support.a2a_agents import DIALECTS, Town


@pytest.fixture
async def town(site):
    async with contextlib.AsyncExitStack() as stack:
        yield Town(site, stack)


@pytest.fixture(params=DIALECTS, ids="-".join)
def dialect(request):
    return request.param
