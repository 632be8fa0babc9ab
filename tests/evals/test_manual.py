"""The commands of docs/build/evals.md and docs/build/router.md, as they are written there."""

import json
import re
import shlex
from pathlib import Path

import pytest
import yaml

from sluiceway.evals.labels.files import read_labels
from tests.evals.desk import ask, command, supervisor
from tests.support.upstream import Say

DOCS = Path(__file__).parents[2] / "docs"


def examples(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (DOCS / page).read_text(), re.DOTALL)


async def follow(site, block):
    """Run each line of a console example, and return what the last one printed."""
    for line in block.splitlines():
        piped, _, arguments = line.removeprefix("$ ").partition("sluiceway ")
        done = await command(site, *shlex.split(arguments), stdin=shlex.split(piped)[1] if piped else "")
        assert done.code == 0, line + done.err
    return done.out


@pytest.fixture(autouse=True)
def desk(site, upstream):
    """One tenant, the manual's label file, and a model that routes as the file says."""
    (site.folder / "policies" / "globex.yaml").unlink()
    (site.folder / "labels.csv").write_text(examples("build/evals.md", "csv")[0])
    routes = {row.input: row.expected for row in read_labels(site.folder / "labels.csv")}

    def answer(received):
        last = received.body["messages"][-1]
        chosen = (
            routes.get(last["content"], ()) if "tools" in received.body and last["role"] == "user" else ()
        )
        return Say(tools=[(name, {"task": "Help."}) for name in chosen]) if chosen else Say("Done.")

    upstream.answer = answer
    site.configure(graphs={"support": {"versions": {"v1": supervisor(), "v2": supervisor()}}})


async def test_the_evals_page(site):
    scoring, proving, replaying = examples("build/evals.md", "console")

    assert "Compared batch old with batch new on 4 inputs." in await follow(site, proving)
    assert "Scored 8 of 8 runs" in await follow(site, scoring)
    assert "4 kept their route" in await follow(site, replaying)
    assert "Gate passed" in (site.folder / "report.html").read_text()
    (site.folder / "thread.jsonl").write_text(examples("build/evals.md", "json")[0])
    assert [row.thread for row in read_labels(site.folder / "thread.jsonl")] == ["c1", "c1"]


async def test_the_router_page(site):
    printed = await follow(site, examples("build/router.md", "console")[0])
    site.configure(**yaml.safe_load(examples("build/router.md", "yaml")[0]))
    await site.start()
    await ask(site, "Where is my parcel?")

    assert json.loads(printed)["route"] == ["refunds"]
    assert await site.sql("SELECT choice FROM steps WHERE confidence IS NOT NULL") == [{"choice": "shipping"}]


async def test_a_report_says_how_many_inputs_the_router_was_fitted_on(site):
    await follow(site, examples("build/router.md", "console")[0])
    site.configure(**yaml.safe_load(examples("build/router.md", "yaml")[0]))
    with (site.folder / "labels.csv").open("a") as file:
        file.write("Where is my parcel now?,shipping\n")

    done = await command(site, "eval", "run", "labels.csv", "--router-only")

    [routed] = await site.sql("SELECT count(DISTINCT run_id) AS runs FROM steps WHERE decided_by = 'router'")
    assert f"Scored runs whose router was fitted on their input: {routed['runs'] - 1}." in done.out
