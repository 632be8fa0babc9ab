import pytest

from sluiceway.redaction.redactor import Redactor
from sluiceway.redaction.scope import Scope
from sluiceway.redaction.settings import PiiSettings
from sluiceway.store.store import open_store


@pytest.fixture
async def store(request, tmp_path):
    """SQLite, unless the test also asks for `database_url`, and so for each database in turn."""
    url = request.getfixturevalue("database_url") if "database_url" in request.fixturenames else None
    async with open_store(tmp_path / "data", url) as opened:
        yield opened


@pytest.fixture
async def redactor(store):
    started = Redactor(store)
    await started.start()
    yield started
    await started.close()


@pytest.fixture
async def scope(store):
    """Makes scopes: the tenant acme's run r1 in reversible mode, unless told otherwise."""
    keys = {tenant: await store.keyring.of(tenant) for tenant in ("acme", "globex")}

    def make(tenant="acme", run_id="r1", key="web", user_id=None, thread=None, lasting=True, **settings):
        return Scope(
            keys=keys[tenant],
            settings=PiiSettings(**{"upstream": "reversible", **settings}),
            run_id=run_id,
            key=key,
            user_id=user_id,
            thread=thread,
            lasting=lasting,
        )

    return make
