"""A `database` as people first write it."""

import secrets

import pytest

from sluiceway.store.errors import StoreUnavailable

postgres = pytest.importorskip("sluiceway.store.postgres")


@pytest.mark.parametrize(
    ("url", "remedy"),
    [
        ("postgresql://app:hunter%zz@127.0.0.1:0/db", "% as %25"),
        ("postgresql://app:hunter@127.0.0.1:0/db?schema=public&connection_limit=10", "Prisma's `schema`"),
        ("postgresql+asyncpg://app:hunter@127.0.0.1:0/db", "not a PostgreSQL URL"),
    ],
)
async def test_a_url_that_cannot_be_read_gets_its_remedy_and_is_not_quoted(url, remedy):
    with pytest.raises(StoreUnavailable, match=remedy) as caught:
        postgres.Postgres(url)
    assert "hunter" not in str(caught.value)


@pytest.mark.parametrize("database_url", ["postgres"], indirect=True)
async def test_a_user_without_rights_is_told_what_it_needs(database_url):
    db, role = postgres.Postgres(database_url), f"app_{secrets.token_hex(6)}"

    def create_as_nobody(tx):
        tx.run(f"CREATE ROLE {role}")  # rolled back with the rest
        tx.run(f"SET LOCAL ROLE {role}")
        tx.run("CREATE SCHEMA forbidden")

    try:
        with pytest.raises(StoreUnavailable, match=r"permission denied.*owner of the gateway's schema"):
            await db.write(create_as_nobody)
    finally:
        await db.close()
