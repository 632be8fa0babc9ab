import json
import os
import re
import subprocess
import sys
from pathlib import Path

from sluiceway.metering.telemetry.logs import DELAYED
from tests.support.site import eventually

TRACE = "4bf92f3577b34da6a3ce929d0e0e4736"
NOISY = """
import logging, threading, warnings
from sluiceway.gateway.app.telemetry import configure_logging
from sluiceway.policy.identity import Caller, current_caller

configure_logging()
address = "kim@" + "example.com"
current_caller.set(Caller(tenant="商店", key=None, run_id="r1"))
logging.getLogger("library").warning("To %s\\nERROR forged \\x1b[2J", address)
logging.getLogger("library").warning("%d", address)
own = logging.getLogger("with.own.handler")
own.propagate = False
own.addHandler(logging.StreamHandler(open("own.log", "w")))
own.error("To %s", address, exc_info=ValueError(address))
warnings.warn(address)
logging.getLogger().handle(logging.makeLogRecord({"name": "relayed", "msg": address, "levelno": 40}))
thread = threading.Thread(target=lambda: int(address))
thread.start()
thread.join()
raise KeyError(address)
"""
ON_A_LOOP = """
import asyncio, logging, sys, threading
from sluiceway.gateway.app.telemetry import configure_logging
from sluiceway.policy.identity import Caller, current_caller

has_logged = threading.Event()

def hold_up(event, arguments):
    if event == "import" and arguments[0] == "sluiceway.redaction.presidio":
        has_logged.wait(20)

async def main():
    current_caller.set(Caller(tenant="acme", key=None, run_id="r1"))
    logging.getLogger("library").error("Not sent.", exc_info=ValueError("kim@example.com"))
    logging.getLogger("library").warning("The loop goes on.")
    has_logged.set()

sys.addaudithook(hold_up)
configure_logging()
asyncio.run(main())
"""


def run_noisy(folder, program=NOISY, **environment):
    return subprocess.run(
        [sys.executable, "-c", program],
        cwd=folder,
        env=os.environ | environment,
        capture_output=True,
        text=True,
    ).stderr


async def test_a_line_about_a_request_names_its_tenant_run_and_trace(site):
    for tenant in ("acme", "globex"):
        site.policy(tenant, pii={"capture": "none"})
    await site.spawn()
    traceparent = {"traceparent": f"00-{TRACE}-00f067aa0ba902b7-01"}
    await site.chat(body={"model": "never-priced"}, run="r1", headers=traceparent)
    (found,) = await eventually(
        lambda: [s for s in site.log_path.read_text().splitlines() if "No price" in s]
    )
    line = json.loads(found)
    manual = (Path(__file__).parents[2] / "docs" / "operate/tracing.md").read_text()
    assert line.keys() == json.loads(re.search(r"```json\n(.*?)```", manual, re.DOTALL)[1]).keys()
    assert (line["level"], line["tenant"], line["run_id"], line["trace_id"]) == (
        "warning",
        "acme",
        "r1",
        TRACE,
    )


def test_every_way_into_the_log_is_masked(tmp_path):
    written = run_noisy(tmp_path)
    lines = [json.loads(line) for line in written.splitlines()]
    assert "kim@" not in written
    assert lines[0]["message"].startswith("To [EMAIL]\n")
    assert "could not be formatted" in lines[1]["message"]
    assert ["[EMAIL]" in json.dumps(line) for line in lines[2:]] == [True] * 4
    assert lines[-1]["error"].endswith("KeyError: '[EMAIL]'")
    assert (tmp_path / "own.log").read_text() == "To [EMAIL]\nValueError: [EMAIL]\n"


def test_a_line_that_needs_presidio_holds_no_loop_up_and_is_written_even_at_exit(tmp_path):
    notice, other, late = map(json.loads, run_noisy(tmp_path, ON_A_LOOP).splitlines())
    assert (notice["message"], notice["run_id"], other["message"]) == (DELAYED, "r1", "The loop goes on.")
    assert late == notice | {"message": "Not sent.", "error": "ValueError: [EMAIL]"}


def test_text_lines_are_for_reading_and_cannot_be_forged(tmp_path):
    written = run_noisy(tmp_path, SLUICEWAY_LOG_FORMAT="text")
    first, second, *_ = written.splitlines()
    assert first.endswith(" WARNING To [EMAIL]")
    assert second == "    ERROR forged \\x1b[2J  [tenant=商店 run_id=r1]"
    assert "kim@" not in written


async def test_an_unknown_log_level_is_named(site):
    finished = await site.cli("serve", "--port", 0, SLUICEWAY_LOG_LEVEL="loud")
    assert (finished.code, "SLUICEWAY_LOG_LEVEL must be one of" in finished.err) == (2, True)
