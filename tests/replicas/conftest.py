import asyncio
import contextlib
import os
import secrets
import signal

import psycopg
import pytest

from tests.support.environment import missing
from tests.support.servers import OwnPostgres
from tests.support.site import Site


@pytest.fixture
def postgres_url():
    """A schema of its own in the PostgreSQL that all tests share."""
    server = os.environ.get("SLUICEWAY_TEST_POSTGRES") or missing("SLUICEWAY_TEST_POSTGRES names no server")
    schema = f"test_{secrets.token_hex(6)}"
    with psycopg.connect(server, autocommit=True) as admin:
        admin.execute(f"CREATE SCHEMA {schema}")
        yield f"{server}?options=-csearch_path%3D{schema}"
        admin.execute(f"DROP SCHEMA {schema} CASCADE")


@pytest.fixture
def postgres():
    with OwnPostgres() as server:
        yield server


@pytest.fixture(autouse=True)
def secret(monkeypatch):
    monkeypatch.setenv("SLUICEWAY_SECRET", "the secret that all the replicas share")


@pytest.fixture
async def replicas(tmp_path, upstream, postgres_url):
    """Makes sites that have the same settings, and each a data folder of its own."""
    sites = []

    def make(count, **settings):
        for _ in range(count):
            sites.append(Site(tmp_path / f"replica-{len(sites)}", upstream))
            sites[-1].configure(**{"database": postgres_url} | settings)
        return sites[-count:]

    yield make
    for site in sites:
        if site.process and site.process.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                site.process.send_signal(signal.SIGCONT)
    await asyncio.gather(*(site.close() for site in sites))
