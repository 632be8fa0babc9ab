"""The status of an unchanged application's run, which the wire never states."""

import re

from tests.support.site import ADMIN_TOKEN
from tests.support.upstream import Say

REFUND = {"tools": [{"type": "function", "function": {"name": "refund", "parameters": {"type": "object"}}}]}


async def statuses(site):
    return {row["run_id"]: (row["status"], row["reason"]) for row in await site.sql("FROM runs")}


async def listed(site, status):
    page = await site.request("GET", f"/console/runs?status={status}", key=ADMIN_TOKEN)
    return sorted(re.findall(r"/console/run\?tenant=acme&amp;id=(\w+)", page.raw.decode()))


async def test_a_run_that_was_stopped_refused_or_held_is_not_done(site, upstream):
    allow = {"models": ["fast"], "tools": ["refund"]}
    tools = {"refund": {"approval": True}}
    site.policy("acme", allow=allow, tools=tools, approval_wait=0, budget={"run": 0.01})
    await site.start()
    upstream.answer = lambda got: Say(
        tools=[("refund", {"for": got.body["messages"][0]["content"]})] * ("tools" in got.body)
    )
    for run in "spent", "refused", "recovered":
        assert (await site.chat(run=run, body={"max_tokens": 50})).status == 200
    assert (await site.chat("long " * 20_000, run="spent")).status in (402, 429)
    for run in "refused", "recovered":
        assert (await site.chat(run=run, body={"model": "other"})).status == 403
    await site.chat(run="recovered")
    held = {
        run: (await site.chat(run, run=run, body=REFUND)).json
        for run in ("held", "approved", "late", "rejected")
    }
    for run in "approved", "late", "rejected":
        [approval] = held[run]["error"]["approvals"]
        await site.request(
            "POST", f"/v1/approvals/{approval}", {"approve": run != "rejected"}, key="acme-ops"
        )
    assert (await site.chat("approved", run="approved", body=REFUND)).status == 200
    assert (await site.chat("held", run="again", body=REFUND)).status == 403

    assert await statuses(site) == {
        "spent": ("failed", "budget_exceeded"),
        "refused": ("failed", "permission_denied"),
        "recovered": ("done", None),
        "held": ("waiting", "approval_required"),
        "again": ("waiting", "approval_required"),
        "approved": ("done", None),
        "late": ("failed", "approval_unused"),
        "rejected": ("failed", "approval_rejected"),
    }
    assert await listed(site, "failed") == ["late", "refused", "rejected", "spent"]
    assert await listed(site, "waiting") == ["again", "held"]
    assert await listed(site, "done") == ["approved", "recovered"]

    [shared] = held["held"]["error"]["approvals"]
    await site.request("POST", f"/v1/approvals/{shared}", {"approve": True}, key="acme-ops")
    assert (await site.chat("held", run="again", body=REFUND)).status == 200
    assert (await statuses(site))["again"] == ("done", None)
