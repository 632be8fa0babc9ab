"""Temporal as a hosted service asks to be used, and the workflows that an upgrade finds open."""

import ipaddress
import ssl
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from temporalio.client import Client, WorkflowHistory
from temporalio.worker import Replayer

from benchmarks.ports import reserved_port
from sluiceway.graph.temporal.workflow import RunWorkflow, Ticket, workflow_id
from tests.support.replicas import are_linked, outcome
from tests.support.servers import relay, temporal_server
from tests.support.site import eventually

TEAM = {"supervisor": {"model": "fast", "members": {"help": {"description": "Helps", "model": "fast"}}}}
UNWATCHED = {"graph": "team", "input": "Hi", "wait": False}
HISTORIES = sorted(Path(__file__).with_name("histories").iterdir())


@pytest.fixture(scope="module")
def temporal_port():
    with temporal_server(port := reserved_port(), "--namespace", "ours"):
        yield port


def self_signed(folder):
    key, name, now = (
        ec.generate_private_key(ec.SECP256R1()),
        x509.Name.from_rfc4514_string("CN=t"),
        datetime.now(UTC),
    )
    address = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))])
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, now - timedelta(1), now + timedelta(1))
    certificate = builder.add_extension(address, critical=False).sign(key, hashes.SHA256())
    pem, plain = serialization.Encoding.PEM, serialization.NoEncryption()
    (folder / "cert.pem").write_bytes(certificate.public_bytes(pem))
    (folder / "key.pem").write_bytes(key.private_bytes(pem, serialization.PrivateFormat.PKCS8, plain))
    return str(folder / "cert.pem"), str(folder / "key.pem")


async def test_a_namespace_mutual_tls_and_the_longest_names(temporal_port, replicas, tmp_path, monkeypatch):
    certificate, key = self_signed(tmp_path)
    tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=certificate)
    tls.load_cert_chain(certificate, key)
    tls.set_alpn_protocols(["h2"])
    tls.verify_mode = ssl.CERT_REQUIRED
    monkeypatch.setenv("TEMPORAL_NAMESPACE", "ours")
    monkeypatch.setenv("TEMPORAL_TLS_SERVER_CA_CERT_PATH", certificate)
    monkeypatch.setenv("TEMPORAL_TLS_CLIENT_CERT_PATH", certificate)
    monkeypatch.setenv("TEMPORAL_TLS_CLIENT_KEY_PATH", key)
    monkeypatch.setattr(
        "sluiceway.graph.lifecycle.takeover.SCHEDULERS_TURN_SECONDS", 3600
    )  # only Temporal can start it
    run = "r" * 256
    with relay(temporal_port, tls=tls) as port:
        (site,) = replicas(1, temporal=f"127.0.0.1:{port}", graphs={"team": TEAM})
        site.policy("acme", tenant="茶" * 256, pii={"capture": "none"})
        await site.start()
        await eventually(lambda: are_linked([site]))
        await site.request("POST", "/v1/runs", UNWATCHED, run=run)
        assert await outcome(site, run) == "Hello."
        await site.stop()

    client = await Client.connect(f"127.0.0.1:{temporal_port}", namespace="ours")

    async def listed():
        return [each.workflow_type async for each in client.list_workflows()]

    assert set(await eventually(listed)) == {"sluiceway-run"}


async def test_a_wrong_namespace_is_named_and_runs_go_on(temporal_port, replicas, monkeypatch, caplog):
    monkeypatch.setenv("TEMPORAL_NAMESPACE", "theirs")
    (site,) = replicas(1, temporal=f"127.0.0.1:{temporal_port}", graphs={"team": TEAM})
    site.policy("acme", pii={"capture": "none"})
    await site.start()
    await eventually(lambda: "Namespace theirs is not found" in caplog.text)
    assert (await site.request("GET", "/readyz")).json["failing"] == ["temporal"]
    await site.request("POST", "/v1/runs", UNWATCHED, run="r1")
    assert await outcome(site, "r1") == "Hello."


def test_two_tenants_never_share_a_workflow():
    alike = [("a/b", "c"), ("a", "b/c"), ("a" * 50, "c"), ("a" * 51, "c")]
    assert len({workflow_id("queue", Ticket(*each)) for each in alike}) == len(alike)


@pytest.mark.parametrize("path", HISTORIES, ids=lambda path: path.stem)
async def test_a_workflow_that_an_earlier_release_began_replays(path):
    """Never change a history. A release that changes the workflow adds its own."""
    history = WorkflowHistory.from_json("run", path.read_text())
    assert (
        await Replayer(workflows=[RunWorkflow], build_id="test").replay_workflow(history)
    ).replay_failure is None
