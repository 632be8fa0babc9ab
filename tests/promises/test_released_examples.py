"""The first release's example programs run unchanged, on each database.

examples_1/SHA256SUMS lists their files. Those that have since changed in examples/ are kept beside it.
"""

import hashlib
import os
from pathlib import Path
from subprocess import PIPE

import psutil
import pytest
import yaml

from benchmarks.ports import reserved_port
from tests.support.processes import python
from tests.support.site import eventually, key_entry
from tests.support.upstream import Say

KEPT = Path(__file__).with_name("examples_1")
CURRENT = Path(__file__).parents[2] / "examples"


@pytest.fixture
def released(tmp_path, upstream, monkeypatch):
    monkeypatch.setenv("OPENAI_BASE_URL", upstream.url)
    monkeypatch.setenv("OPENAI_API_KEY", "sk-test")
    for digest, name in map(str.split, (KEPT / "SHA256SUMS").read_text().splitlines()):
        content = (KEPT / name if (KEPT / name).exists() else CURRENT / name).read_bytes()
        assert hashlib.sha256(content).hexdigest() == digest, f"Keep the released {name} in {KEPT}."
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(content)
    return tmp_path


async def run(*arguments, typed=b"", **environment):
    process = await python(*arguments, env=os.environ | environment, stdin=PIPE, stdout=PIPE, stderr=PIPE)
    out, err = await process.communicate(typed)
    assert process.returncode == 0, err.decode()
    return out.decode()


def use(name, /, **arguments):
    return Say(tools=[(name, arguments)])


EMBEDDED = {
    "order_assistant": ([use("refund", confidence=0.9)], "Your receipt is R-A1001.\ndone, by way of refund,"),
    "customer_service": (
        [
            use("after_sales", task="Refund A1001"),
            use("refund", number="A1001"),
            lambda got: use("hand_back", reason=got.body["messages"][-1]["content"]),
            use("handover", task="A1001"),
            Say("They want a person."),
        ],
        "已为您转接人工客服。\ndone, by way of after_sales > handover,",
    ),
    "staged_builder": (
        [
            *map(Say, ["By year?", "CLEAR", '{"title": "Totals", "columns": ["total"]}']),
            *map(Say, ["SELECT takings FROM orders", "SELECT total FROM orders", "It does."]),
        ],
        "[review] publish: done\nTotals\nSELECT total FROM orders\nIt does.\n",
    ),
}


@pytest.mark.parametrize("name", EMBEDDED)
async def test_a_program_that_embeds_the_gateway(released, upstream, database_url, name):
    answers, ending = EMBEDDED[name]
    upstream.script(*answers)
    if database_url:
        with (released / name / "sluiceway.yaml").open("a") as config:
            config.write(f'database: "{database_url}"\n')

    printed = await run(released / name / "main.py", typed=b"y\n")

    assert ending in printed
    assert len(upstream.requests) == len(answers)
    assert (released / name / ".sluiceway/sluiceway.sqlite").exists() == (not database_url)


@pytest.mark.slow
async def test_the_programs_of_other_frameworks(released, either_site, upstream):
    site = await either_site.start()
    gateway = {"OPENAI_BASE_URL": f"{site.url}/v1", "OPENAI_API_KEY": "acme-key"}
    triage, support = released / "openai_agents_triage/triage.py", released / "langgraph_support/support.py"
    upstream.script(use("transfer_to_billing"), use("find_invoice", number=7), Say("It is."), Say("Sorry."))

    assert await run(triage, "Is invoice 7 paid?", **gateway) == "It is.\n"
    assert await run(support, "Please refund order 7", **gateway) == "Send this? Sorry.\n"
    assert await run(support, "yes", **gateway) == "Sent: Sorry.\n"

    runs = await site.sql("SELECT route FROM runs ORDER BY started_at")
    assert runs == [{"route": ["billing"]}, {"route": ["draft", "send"]}]


@pytest.mark.slow
async def test_the_chain_of_agents(released, either_site, upstream):
    site, folder = either_site, released / "a2a_chain"
    config = yaml.safe_load((folder / "sluiceway.yaml").read_text())
    ports = {name: str(reserved_port()) for name in config["agents"]}
    site.configure(
        **config | {"agents": {name: {"url": f"http://127.0.0.1:{ports[name]}"} for name in ports}}
    )
    policy = (folder / "policies/acme.yaml").read_text() + yaml.safe_dump({"keys": [key_entry("acme-key")]})
    (site.folder / "policies/acme.yaml").write_text(policy)
    await site.start()
    upstream.answer = lambda got: Say(got.body["messages"][-1]["content"] + "!")
    message = {"messageId": "1", "role": "ROLE_USER", "parts": [{"text": "Write to ann@example.com"}]}
    request = {"jsonrpc": "2.0", "id": 1, "method": "SendMessage", "params": {"message": message}}

    agents, environment = [], os.environ | {"SLUICEWAY_URL": site.url}
    try:
        for name, *following in (["triage", "billing"], ["billing", "writer"], ["writer"]):
            agents.append(await python(folder / "agent.py", name, ports[name], *following, env=environment))
        await eventually(lambda: all(psutil.Process(each.pid).net_connections("tcp4") for each in agents), 90)
        reply = await site.request("POST", "/a2a/triage", request, headers={"A2A-Version": "1.0"})
    finally:
        for each in agents:
            if each.returncode is None:
                each.kill()
            await each.wait()

    assert reply.json["result"]["task"]["artifacts"][0]["parts"] == [{"text": "Write to ann@example.com!!!"}]
    assert await site.sql("SELECT route FROM runs") == [{"route": ["triage", "billing", "writer"]}]
