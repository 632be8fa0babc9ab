import pytest

from sluiceway.embedded import App
from sluiceway.policy.identity import Tags


@pytest.fixture
def serve(site):
    """Starts (or restarts) a real gateway that offers these graphs, and acts on it as the tenant acme."""

    async def serve(graph=None, **graphs):
        await site.stop()
        await site.start()
        for name, each in ({"g": graph} if graph else graphs).items():
            site.gateway.runtime.add(name, each)
        return App(site.gateway, "acme")

    return serve


@pytest.fixture
def run(serve):
    """Runs one graph once."""

    async def run(graph, input="hi", **options):
        return await (await serve(graph)).run("g", input, **options)

    return run


@pytest.fixture
def each_database(database_url, site):
    """In this order, so that the gateway closes before its schema is dropped."""
    if database_url:
        site.configure(database=database_url)


@pytest.fixture
def caller(site):
    """Whoever presents this key and these tags."""
    return lambda key="acme-key", **tags: site.gateway.authority.identify(key, Tags(**tags))
