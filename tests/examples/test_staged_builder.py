import itertools
import json
import shutil
import sys
from pathlib import Path

import pytest

from sluiceway import embed
from tests.support.upstream import Say

PLAN = Say(json.dumps({"title": "Revenue", "columns": ["year", "revenue"]}))
GOOD = "SELECT strftime('%Y', placed_on) AS year, sum(total - refunded) AS revenue FROM orders GROUP BY 1"
BAD = "SELECT takings FROM orders"


@pytest.fixture
async def app(tmp_path, upstream, monkeypatch):
    monkeypatch.setenv("OPENAI_BASE_URL", upstream.url)
    monkeypatch.setenv("OPENAI_API_KEY", "sk-test")
    monkeypatch.setattr(sys, "path", list(sys.path))
    source = Path(__file__).parents[2] / "examples" / "staged_builder"
    folder = shutil.copytree(source, tmp_path / "builder", ignore=shutil.ignore_patterns(".sluiceway"))
    async with embed(folder / "sluiceway.yaml") as opened:
        yield opened


async def test_it_clarifies_mends_its_sql_and_shows_its_stages(app, upstream):
    skill = Say(tools=[("load_skill", {"name": "money"})])
    upstream.script(Say("By year?"), Say("CLEAR"), PLAN, Say(BAD), Say(GOOD), skill, Say("It does."))
    waiting = await app.run("builder", "Revenue over time")
    assert waiting.approvals[0].prompt == "By year?"
    view = await app.answer(waiting, "Yes")
    assert view.output == {"title": "Revenue", "query": GOOD, "review": "It does."}
    assert b"By year? Yes" in upstream.requests[2].raw and b"total minus refunded" in upstream.requests[2].raw
    assert b"no such column: takings" in upstream.requests[4].raw
    steps = await app._gateway.store.warehouse.rows("SELECT stage FROM steps ORDER BY seq")
    stages = [stage for stage, _ in itertools.groupby(each["stage"] for each in steps)]
    assert stages == ["knowledge", "clarify", "design", "build", "review"]


@pytest.mark.parametrize(
    ("last", "query"), [(GOOD, GOOD), (BAD, 'SELECT NULL AS "year", NULL AS "revenue" WHERE false')]
)
async def test_after_two_retries_it_walks_its_fallbacks(app, upstream, last, query):
    upstream.script(Say("CLEAR"), PLAN, Say(BAD), Say(BAD), Say("SELECT 1"), Say(last))
    assert (await app.run("builder", "Revenue")).output["query"] == query
    assert [each.body["model"] for each in upstream.requests[2:6]] == ["gpt-4o-mini"] * 3 + ["gpt-4o"]
