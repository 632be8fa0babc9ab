import pytest


@pytest.fixture
def database_url():
    """Evals read only DuckDB, so one database is enough."""
