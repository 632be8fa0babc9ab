from tests.gateway.admin.conftest import Visitor
from tests.support.site import ADMIN_TOKEN


async def test_signing_out_on_one_replica_ends_the_session_on_another(replicas):
    first, second = [await site.start() for site in replicas(2)]
    here = await Visitor(first).sign_in(ADMIN_TOKEN)
    there = Visitor(second, **here.headers)
    assert (await there.get("/console/approvals?tenant=acme")).status == 200

    assert (await here.post("/console/logout")).status == 303

    assert (await there.get("/console/approvals")).status == 401
