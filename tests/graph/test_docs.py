import asyncio
import re
import sys
from pathlib import Path

import yaml

from tests.support.upstream import Say

DOCS = Path(__file__).parents[2] / "docs"


def first_block(page, language):
    return re.search(rf"```{language}\n(.*?)```", (DOCS / page).read_text(), re.DOTALL)[1]


async def test_the_first_example_runs_alone_and_is_served(site, upstream):
    upstream.answer = lambda _: Say("80")
    (site.folder / "refund_flow.py").write_text(first_block("graphs.md", "python"))
    program = await asyncio.create_subprocess_exec(
        sys.executable, "refund_flow.py", cwd=site.folder, stdout=asyncio.subprocess.PIPE
    )
    assert (await program.communicate())[0] == b"Refunded $80.00.\n"

    site.configure(**yaml.safe_load(first_block("graphs.md", "yaml")))
    await site.spawn()
    run = (await site.request("POST", "/v1/runs", {"graph": "refund", "input": "80 back"})).json
    path = f"/v1/runs/{run['id']}/approvals/{run['approvals'][0]['id']}"
    assert (await site.request("POST", path, {"approve": True}, key="acme-ops")).json[
        "output"
    ] == "Refunded $80.00."
