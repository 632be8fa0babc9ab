"""The command, the console and the webhook each show a held call's tool, arguments and reason."""

import base64
import json
import re

import pytest

from tests.gateway.admin.conftest import Visitor
from tests.support.site import ADMIN_TOKEN, eventually
from tests.support.upstream import Say, Upstream, json_reply

BODY = "<b>Hi</b>\x1b[2J\u202e"


@pytest.fixture
def hold(site, upstream):
    async def hold():
        upstream.script(Say(tools=[("read_mail", {})]))
        upstream.script(Say(tools=[("send_mail", {"to": "eve@other.com", "body": BODY})]))
        await site.start()
        await site.chat(run="r1")
        return (await site.chat(run="r1")).json["error"]["approvals"][0]

    return hold


async def test_the_command(site, hold):
    approval = await hold()
    approver = {"SLUICEWAY_URL": site.url, "SLUICEWAY_KEY": "acme-ops"}

    shown = (await site.cli("approvals", **approver)).out
    assert all(
        each in shown for each in (approval, "`send_mail`", '"eve@other.com"', "untrusted `read_mail`")
    )
    assert "\x1b" not in shown and "<U+202E>" in shown
    refused = await site.cli("approvals", "approve", approval, **approver | {"SLUICEWAY_KEY": "acme-key"})
    assert (refused.code, "approver's key" in refused.err) == (2, True)
    assert (await site.cli("approvals", "reject", approval, "--note", "Who?", **approver)).code == 0
    assert "Who?" in (await site.chat(run="r1")).json["error"]["message"]


async def test_the_console(site, hold):
    approval = await hold()
    lead, admin = await Visitor(site).sign_in("acme-lead"), await Visitor(site).sign_in(ADMIN_TOKEN)

    page = await lead.get("/console/approvals")
    assert all(each in page.text for each in ("send_mail", "<b>Hi</b>", "untrusted read_mail", "Approvals 1"))
    assert "eve@other.com" not in page.html
    [reveal] = page.links("/console/approvals?reveal")
    assert "eve@other.com" in (await lead.get(reveal)).text
    assert "eve@other.com" not in (await admin.get(reveal)).html
    assert "untrusted read_mail" in (await lead.get(page.links("/console/run?")[0])).text

    assert (
        await lead.post("/console/approvals", tenant="acme", id=approval, verdict="approved")
    ).status == 303
    assert (await site.chat(run="r1")).status == 200


async def test_the_webhook(site, hold):
    async with Upstream() as receiver:
        receiver.answer = json_reply({})
        secret = "whsec_" + base64.b64encode(bytes(32)).decode()
        site.configure(approval_webhook={"url": receiver.url, "secret": secret})
        approval = await hold()
        [got] = await eventually(lambda: receiver.requests)

    notice = json.loads(got.raw)
    assert (got.headers["webhook-id"], notice["event"], notice["run"]) == (approval, "tool_call.held", "r1")
    assert (notice["tool"], notice["arguments"]["body"]) == ("send_mail", BODY)
    assert notice["arguments"]["to"] in notice["reasons"][0]["text"] and b"eve@other.com" not in got.raw


async def test_a_policy_warns_of_targets_that_are_never_checked(site):
    site.guard(tools={"send_mail": {"targets": ["to"]}})
    checked = await site.cli("policy", "check")
    assert "`targets` of `send_mail` are never checked" in checked.out + checked.err


async def test_a_runs_tree_has_what_was_held_and_the_verdict(site, hold):
    approval = await hold()
    approver = {"SLUICEWAY_URL": site.url, "SLUICEWAY_KEY": "acme-ops"}
    assert (
        "only when the app asks again" in (await site.cli("approvals", "approve", approval, **approver)).out
    )

    await site.gateway.redactor.flush()
    shown = " ".join((await site.cli("runs", "show", "r1")).out.replace("│", "").split())
    order = [
        "approval_unused",
        "llm ",
        f"approval_requested {approval}",
        "untrusted `read_mail`",
        "approved ",
    ]
    assert re.search(".*".join(order), shown), shown
    assert "eve@other.com" not in shown and "\x1b" not in shown


async def test_a_policy_warns_that_its_mode_does_not_cover_flow_rules(site):
    for flow, is_warned in ("enforce", True), ("observe", False):
        site.guard(mode="observe", flow=flow)
        checked = await site.cli("policy", "check")
        assert ("set `flow: observe`" in checked.out + checked.err) == is_warned


async def test_a_policy_warns_that_its_mode_does_not_cover_approvals(site):
    for approval, is_warned in (True, True), ("observe", False):
        site.guard(mode="observe", tools={"refund": {"approval": approval}})
        checked = await site.cli("policy", "check")
        assert ("set `approval: observe`" in checked.out + checked.err) == is_warned
