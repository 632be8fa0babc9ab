import pytest


@pytest.fixture
def connect(site):
    """Makes a LangGraph checkpointer or store for a key, and closes it."""
    made = []

    def make(kind, key="acme-key", **options):
        made.append(kind(site.url, key, **options))
        return made[-1]

    yield make
    for each in made:
        each.close()
