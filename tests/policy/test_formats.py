"""What format 1 wrote stays readable, and a newer format is refused by name. Never edit the samples."""

from base64 import b64decode, urlsafe_b64encode

import pytest

from sluiceway.policy import audit, tokens
from sluiceway.policy.identity import Caller
from sluiceway.policy.registry import PolicyFolder
from sluiceway.redaction import vault
from sluiceway.redaction.placeholders import stored_placeholder, upstream_placeholder
from sluiceway.redaction.scope import Scope
from sluiceway.redaction.settings import PiiSettings
from sluiceway.store import sealing
from sluiceway.store.errors import SluicewayError
from sluiceway.store.records.audit import Audit
from sluiceway.store.records.base import now
from sluiceway.store.sealing import GATEWAY, TenantKeys

KEYS = TenantKeys("acme", bytes(range(32)))
SCOPE = Scope(keys=KEYS, settings=PiiSettings(), run_id="r1", key="web")
NEWER = "newer Sluiceway"

SEALED = "AXO9lGxONqbtfTQfwas18EcdWSdK7XT79hgHXA0xsiOd6a3uCmaIyto1Rt8="
WRAPPED = "Aa+SAU+v5Hzbn2Cqf9t8F6ENLLH27FA0JPKEyvIRLIeFSFWvUZzoQh2GnmZu51HDmBVGaHy4QygEOE1cLD2rl9RFEDiE"
WRAPPED_BY_FILE = (
    "AWezKW3B7mIS9cVoLVVvLwVE04avn/+sVIN6HLCzbep9q68XtkrzaGxagLQB0q6/OqfNPiZtDEmlqng1KiLr/VzoRX+1"
)
TOKEN = (
    "swt_AXO9lGxoMD87FeuwTblg42BM3SdvBdu8xTOzAJ6C4yr5GMDV7JURNRGcZ1fTyBURQxFeQ0J1SZLBJl9jkNn_DKLL3K8LvhOW"
    "B2BrAVK_Ojr_k1062suN_ciWyefB9Y3fOJUwFDM0h5y9cV2fztMzulvkAcznnLEbNBzIl9GID5ni3rDX7o3K8EZ1z8h-01Ixt_4U"
    "TPNalWKnlPIjo_UhlFoLdW_cE-wEiGd0"
)
PLACEHOLDER = "[EMAIL_pcgstvlkcczsnzktc]"
VAULT_KEY = (
    "ff806743ba388ecad415ccad9bf369f6",
    "2ea2f70a9b2eb7d5cef5ccc2bb5bc00a",
    "371701348bba0f659e5613b0f1c6604e",
)
VAULT_ROW = (
    "AXO9lGwKR9kd8mQo5wZNy39y3a0fmJLRRw6ypOteNNn/nIWKDsfimHpZ+/HxH9Z2G1gvAQ8x+xqoBkaUBHAzEYNsKc4j/1L2uRMn"
    "2swnMSm3fgmAzKY="
)
AUDIT_HEAD = (1, "ca8cd4d0e83a7c6878e7460371892fd5", "1:2ecbafaff7b0888032004e73ab261f1f")
AUDIT_ENTRY = (
    b'{"tenant":"acme","user_id":null,"action":"denied","subject":"models:x","rule":null,"policy_version":'
    b'null,"key":null,"agent":null,"run_id":null,"happened_at":"2027-01-01T00:00:00Z","number":1,"mac":"ca'
    b'8cd4d0e83a7c6878e7460371892fd5"}'
)


def test_sealed_values_and_wrapped_keys_of_format_1_open():
    assert KEYS.unseal(b64decode(SEALED), "state", 1) == b"order 7"
    for secret, wrapped in ("sws1_sample", WRAPPED), ("sws1_" + "ab" * 32, WRAPPED_BY_FILE):
        assert sealing._wrapper(secret, "installation").unseal(b64decode(wrapped), "acme") == bytes(range(32))


def test_placeholders_keep_their_spelling():
    assert upstream_placeholder(KEYS, "EMAIL", "ann@example.com") == PLACEHOLDER
    assert stored_placeholder(KEYS, "EMAIL", "Ann@example.com") == "[EMAIL_sgjbsnkmqsdxprpdn]"


def test_a_token_of_format_1_is_read():
    caller = tokens.read_token(KEYS, TOKEN)
    assert (caller.tenant, caller.key, caller.agents, caller.user) == ("acme", "web", ("billing",), "ann")


def test_a_vault_row_of_format_1_is_restored():
    place, rows = vault.Place(VAULT_KEY[0]), [(0, *VAULT_KEY[1:], b64decode(VAULT_ROW), "", 0, KEYS)]
    place.take(rows)
    assert vault.restorer(SCOPE, [vault.News(place, rows)], {}).text(PLACEHOLDER) == "ann@example.com"


async def test_an_audit_chain_of_format_1_verifies_and_grows(store):
    await audit.write_audit(store, Audit(tenant="acme", action="denied", happened_at=now()))
    store.keyring._keys[GATEWAY] = KEYS
    await store.db.write(lambda tx: tx.run("UPDATE records SET body = ?", AUDIT_ENTRY))
    await store.db.write(
        lambda tx: tx.run("UPDATE audit_head SET number = ?, mac = ?, seal = ?", *AUDIT_HEAD)
    )

    await audit.write_audit(store, Audit(tenant="acme", action="erased", happened_at=now()))

    verdict = await audit.verify(store)
    assert (verdict.entries, verdict.problem) == (2, None)


def test_a_newer_sealed_value_is_refused():
    with pytest.raises(SluicewayError, match=NEWER):
        KEYS.unseal(b"\2" + b64decode(SEALED)[1:], "state", 1)


async def test_a_newer_wrapped_key_is_not_taken_for_a_wrong_secret(store):
    await store.keyring.of(GATEWAY)
    await store.db.write(lambda tx: tx.run("UPDATE tenant_keys SET wrapped = ?", b"\2..."))
    with pytest.raises(SluicewayError, match=NEWER):
        await store.keyring.of("acme")


async def test_a_newer_secret_file_is_refused(store):
    (store.folder / "secret").write_text("sws2_sample")
    with pytest.raises(SluicewayError, match=NEWER):
        await store.keyring.of("acme")


def test_a_newer_token_is_refused_and_a_forged_one_is_only_unknown(monkeypatch):
    with monkeypatch.context() as later:
        later.setattr(tokens, "FORMAT", 2)
        token = tokens.issue_token(KEYS, Caller(tenant="acme", key="web", run_id="r1"), 60)
    with pytest.raises(SluicewayError, match=NEWER):
        tokens.read_token(KEYS, token)
    assert tokens.read_token(KEYS, "swt_" + urlsafe_b64encode(b"\2" * 60).decode()) is None


def test_a_newer_vault_row_is_refused():
    with pytest.raises(SluicewayError, match=NEWER):
        sealed = KEYS.seal(b"[2]", "vault", *VAULT_KEY)
        vault.Place(VAULT_KEY[0]).take([(0, *VAULT_KEY[1:], sealed, "", 0, KEYS)])


async def test_a_newer_audit_chain_is_neither_judged_nor_extended(store):
    await store.db.write(lambda tx: tx.run("INSERT INTO audit_head VALUES (1, 'mac', '2:seal')"))
    with pytest.raises(SluicewayError, match=NEWER):
        await audit.verify(store)
    with pytest.raises(SluicewayError, match=NEWER):
        await audit.write_audit(store, Audit(tenant="acme", action="denied", happened_at=now()))


@pytest.mark.parametrize("name", ["acme.yaml", "_defaults.yaml"])
def test_a_newer_policy_file_is_refused_before_its_unknown_keys(tmp_path, name):
    (tmp_path / "acme.yaml").write_text("format: 1\ntenant: acme\n")
    assert PolicyFolder(tmp_path).check().by_tenant.keys() == {"acme"}
    (tmp_path / name).write_text("quotas: 3\nformat: 2\n")
    with pytest.raises(SluicewayError, match=f"{name}:2: format: .*{NEWER}"):
        PolicyFolder(tmp_path).check()
