"""The walkthrough's own commands, in a shell, with a scripted provider in place of OpenAI."""

import asyncio
import contextlib
import csv
import os
import re
import signal
import sys
from pathlib import Path

import pytest

from benchmarks.ports import reserved_port
from sluiceway.store.records.base import now
from tests.support.stored_text import places_showing
from tests.support.upstream import Say

PAGE = Path(__file__).parents[2] / "docs/start/walkthrough.md"
APP = '''
import sys
from agents import Agent, Runner, function_tool

@function_tool
def find_invoice(contact: str) -> str:
    """Find a customer's invoice."""
    print("The tool got", contact)
    return f"Invoice 7, of {contact}"

billing = Agent(name="billing", model="gpt-4o-mini", tools=[find_invoice])
triage = Agent(name="triage", model="gpt-4o-mini", handoffs=[billing])
print(Runner.run_sync(triage, sys.argv[1]).final_output)
'''


def provider(received):
    items, [tool] = received.body["input"], received.body["tools"]
    if tool["name"] == "transfer_to_billing":
        return Say(tools=[(tool["name"], {})])
    if items[-2]["name"] == "transfer_to_billing":
        return Say(tools=[("find_invoice", {"contact": re.findall(r"\[\w+\]", items[0]["content"])[-1]})])
    return Say(items[-1]["output"])


def script(provider_url, port):
    text = "".join(re.findall(r"```sh\n(.*?)```", PAGE.read_text(), re.DOTALL))
    chargeback = text.splitlines()[-1]
    this_month = chargeback.replace("last", f"{now():%Y-%m}").replace("chargeback", "this-month")
    wait = "until grep -qs Serving serve.log; do kill -0 $!; sleep 0.1; done"
    serve = f"serve --port {port} 2> serve.log &\n{wait}"
    text = text.replace("https://api.openai.com/v1", provider_url).replace("8400", str(port))
    return f"{text.replace('serve &', serve)}{this_month}\nkill $!; wait $!"


@pytest.mark.slow  # each line of the page starts an interpreter
async def test_two_tenants_are_masked_and_charged_back(tmp_path, upstream):
    upstream.answer = provider
    (tmp_path / "app.py").write_text(APP)
    shell = await asyncio.create_subprocess_exec(
        *("bash", "-ec", script(upstream.url, reserved_port())),
        cwd=tmp_path,
        env=os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"},
        stdout=asyncio.subprocess.PIPE,
        start_new_session=True,
    )
    try:
        assert await shell.wait() == 0
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(shell.pid, signal.SIGKILL)

    out = (await shell.stdout.read()).decode()
    for contact in ("ann@example.com", "13812345678"):
        assert f"The tool got {contact}\nInvoice 7, of {contact}\n" in out
    for value in ("Ann Lee", "ann@example.com", "张三", "13812345678"):
        assert not any(value in str(each.body) for each in upstream.requests)
        assert places_showing(tmp_path, value) == []
    last, this = ((tmp_path / name).read_text().splitlines() for name in ("chargeback.csv", "this-month.csv"))
    assert last == this[:1]
    assert [(row["tenant"], row["agent"], row["cost_usd"]) for row in csv.DictReader(this)] == [
        (tenant, agent, cost)  # each call is 100 tokens at $0.15 a million, and 20 at $0.60
        for tenant in ("acme", "huaxing")
        for agent, cost in (("billing", "0.000054"), ("supervisor", "0.000027"))
    ]
