import pytest

from sluiceway.redaction.logs import mask_log
from sluiceway.store.errors import SluicewayError
from sluiceway.store.sealing import BrokenSeal, TenantKeys
from sluiceway.store.store import open_store


async def test_a_sealed_value_opens_only_for_its_tenant_and_row(store):
    acme, globex = await store.keyring.of("acme"), await store.keyring.of("globex")
    sealed = acme.seal(b"order 7", "state", "a", "bc")

    assert b"order 7" not in sealed
    assert acme.unseal(sealed, "state", "a", "bc") == b"order 7"
    for keys, row in [(globex, ("state", "a", "bc")), (acme, ("state", "ab", "c"))]:
        with pytest.raises(BrokenSeal):
            keys.unseal(sealed, *row)
    assert acme.digest("input", "hello") != globex.digest("input", "hello")
    texts = ["hello", "", "退款"]
    assert acme.digests("input", texts) == [acme.digest("input", text) for text in texts]


@pytest.mark.parametrize("new_secret", [None, "a new secret from the environment"])
async def test_rotation_keeps_values_and_retires_the_old_secret(store, database_url, monkeypatch, new_secret):
    sealed = (await store.keyring.of("acme")).seal(b"kept", "row")
    secret_file = store.folder / "secret"
    old_secret = secret_file.read_text()
    assert secret_file.stat().st_mode & 0o777 == 0o600

    assert await store.keyring.rotate(new_secret) == 2

    monkeypatch.setenv("SLUICEWAY_SECRET", new_secret or "")
    async with open_store(store.folder, database_url) as reopened:
        assert (await reopened.keyring.of("acme")).unseal(sealed, "row") == b"kept"
        monkeypatch.setenv("SLUICEWAY_SECRET", old_secret)
        with pytest.raises(SluicewayError, match="SLUICEWAY_SECRET is not the secret"):
            await reopened.keyring.of("globex")


async def test_a_lost_secret_is_named_and_not_replaced(store):
    await store.keyring.of("acme")
    (store.folder / "secret").unlink()

    with pytest.raises(SluicewayError, match="secret for this data is missing"):
        await store.keyring.of("globex")
    assert not (store.folder / "secret").exists()


@pytest.mark.parametrize("length", [0, 1, 5, 21, 36, 43])
def test_a_value_that_is_cut_short_is_a_broken_seal(length):
    keys = TenantKeys("acme", bytes(32))
    with pytest.raises(BrokenSeal):
        keys.unseal(keys.seal(b"order 7", "row")[:length], "row")


def test_no_two_values_share_a_key_and_nonce():
    keys = TenantKeys("acme", bytes(32))
    assert len({keys.seal(bytes(16), "row")[-32:] for _ in range(1000)}) == 1000


def test_a_value_past_the_ciphers_limit_is_refused():
    with pytest.raises(SluicewayError, match="too large"):
        TenantKeys("acme", bytes(32)).seal(bytes(2**31), "row")  # untouched pages, so no memory is used


async def test_the_secret_is_the_same_however_it_was_copied(store, monkeypatch):
    await store.keyring.of("acme")
    secret = (store.folder / "secret").read_text()
    (store.folder / "secret").write_bytes(f"\ufeff{secret}\r\n".encode())
    await store.keyring.of("globex")
    monkeypatch.setenv("SLUICEWAY_SECRET", f"{secret}\n")
    await store.keyring.of("initech")
    assert mask_log(f"started with {secret}") == "started with [SECRET]"
