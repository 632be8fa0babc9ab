import asyncio
import logging
import subprocess
import sys

import pytest

from sluiceway.redaction.detector import Detector
from sluiceway.redaction.logs import WITHHELD, mask_log
from sluiceway.redaction.placeholders import PLACEHOLDER
from sluiceway.redaction.settings import OwnPattern
from tests.support.site import eventually

ORDINARY_WORK = """
import asyncio, random, sys, uuid
from datetime import UTC, datetime
from sluiceway.redaction.logs import mask_log
from sluiceway.redaction.redactor import Redactor
from sluiceway.redaction.settings import PiiSettings
from sluiceway.store.sealing import TenantKeys

class Store:
    db = None

rng, redactor, keys = random.Random(1), Redactor(Store()), TenantKeys("acme", bytes(32))
tags = ["run-123", "gpt-4o-2024-08-06", "claude-sonnet-4-5-20250929", "support/refunds", "客服"]
for _ in range(500):
    at = datetime.fromtimestamp(rng.uniform(1.7e9, 1.9e9), UTC)
    tags += [str(uuid.UUID(int=rng.getrandbits(128), version=4)), f"{rng.getrandbits(128):032x}"]
    tags += [f"call_{rng.getrandbits(108):027x}", at.isoformat(), f"run-{at:%Y%m%d-%H%M%S}"]
    tags += [f"{at:%Y%m%d%H%M%S}"]
    tags += [f"{at:%Y-%m-%d %H:%M:%S}", f"job-{at.timestamp():.0f}", f"{at.timestamp() * 1000:.0f}"]
loop = asyncio.new_event_loop()
for tag in tags:
    assert loop.run_until_complete(redactor.label(keys, PiiSettings(), tag)) == tag, tag
    line = f"2026-03-14 09:26:53,589 INFO http://127.0.0.1:8080 run={tag} status=200 tokens=1234 in 12.5 ms"
    assert mask_log(line) == line, line
    assert "sluiceway.redaction.presidio" not in sys.modules, tag
"""


def test_ordinary_tags_and_log_lines_are_unchanged_and_load_no_presidio():
    done = subprocess.run([sys.executable, "-c", ORDINARY_WORK], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr


SLOW_PRESIDIO = """
import pathlib, sys, time

def hold_up(event, arguments):
    if event == "import" and arguments[0] == "sluiceway.redaction.presidio":
        pathlib.Path("importing").touch()
        while not pathlib.Path("go").exists():
            time.sleep(0.01)

sys.addaudithook(hold_up)
"""


async def test_other_calls_go_on_while_the_first_tag_with_pii_waits_for_presidio(site):
    (site.folder / "sitecustomize.py").write_text(SLOW_PRESIDIO)
    await site.spawn(PYTHONPATH=str(site.folder))
    try:
        tagged = asyncio.create_task(site.chat(run="ann@example.com"))
        await eventually((site.folder / "importing").exists)
        assert (await asyncio.wait_for(site.chat(run="plain"), 20)).status == 200
        assert not tagged.done()
    finally:
        (site.folder / "go").touch()
    assert PLACEHOLDER.fullmatch((await tagged).headers["x-sluiceway-run"])


@pytest.mark.parametrize("text", ["ann@example.com", "run-13812345678", "x/4111111111111111/10.1.2.3", "ABC"])
async def test_a_tag_is_masked_the_same_way_each_time_and_only_once(redactor, scope, text):
    acme, globex = scope(patterns=(OwnPattern(name="CODE", regex="[A-Z]{3}"),)), scope(tenant="globex")
    tag = await redactor.label(acme.keys, acme.settings, text)
    assert PLACEHOLDER.sub("", tag) in ("", "run-", "x//")
    assert tag == await redactor.label(acme.keys, acme.settings, text)
    assert tag == await redactor.label(acme.keys, acme.settings, tag)
    assert tag != await redactor.label(globex.keys, acme.settings, text)


def formatted(message, *arguments, error=None):
    record = logging.LogRecord("any", logging.ERROR, "app.py", 7, message, arguments, error)
    return mask_log(logging.Formatter("%(levelname)s %(message)s").format(record))


def test_message_arguments_and_chained_tracebacks_are_masked():
    try:
        try:
            raise KeyError("13812345678")
        except KeyError as error:
            raise ValueError({"full_name": "Zoe " + "Quill", "note": "hi\nb@example.com"}) from error
    except ValueError:
        line = formatted("a@example.com sent %r", b"4111111111111111", error=sys.exc_info())
    assert line.startswith("ERROR [EMAIL] sent b'[CARD]'\nTraceback")
    assert line.endswith("ValueError: {'full_name': '[PERSON]', 'note': 'hi\\n[EMAIL]'}")
    assert "KeyError: '[PHONE]'" in line


async def test_a_log_shows_no_upstream_placeholder(redactor, scope):
    (sent,) = (await redactor.outbound(scope(), ["a@example.com"])).values
    assert mask_log(f"The provider rejected {sent}") == "The provider rejected [EMAIL]"


def test_a_line_is_withheld_when_masking_fails(monkeypatch):
    monkeypatch.delattr(Detector, "find")
    assert mask_log("a@example.com") == WITHHELD
