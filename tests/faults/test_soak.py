import pytest

from tests.support.faults import outcomes
from tests.support.soak import MINUTES, soak


@pytest.mark.on_request
@pytest.mark.timeout(60 * (MINUTES + 5))
async def test_memory_and_descriptors_stay_flat_for_ten_minutes(site, upstream):
    await soak([site], upstream)

    ledger = await site.reconcile()
    print(f"{len(ledger)} calls: {dict(outcomes(ledger))}")
