"""Editing a supervisor in the console, scoring it, and moving traffic."""

import asyncio
import re
import sys
from asyncio.subprocess import PIPE
from collections import Counter
from decimal import Decimal
from html.parser import HTMLParser
from pathlib import Path
from urllib.parse import urlencode

import pytest
import yaml
from playwright.async_api import expect

from sluiceway.evals.scoring.routes import score_routes
from sluiceway.gateway.app.config import load_config
from sluiceway.graph.learned.router import LearnedRouter
from sluiceway.policy.audit import verify
from tests.evals.desk import command, write_rows
from tests.support.browser import follow
from tests.support.site import ADMIN_TOKEN, Site, eventually
from tests.support.upstream import Say

MEMBERS = {
    "shipping": {"description": "parcel 包裹", "model": "fast", "instruction": "Answer briefly."},
    "refunds": {"description": "refund", "model": "fast", "instruction": "Be exact.", "approval": True},
}
TEAM = {"model": "fast", "members": MEMBERS}
LABELLED = {"Where is my parcel?": "shipping", "Please refund it": "refunds"} | {
    f"订单{number}我想退货": "refunds" for number in range(6)
}


def by_description(received):
    """Chooses the last member whose description has a word of the message. A member says its instruction."""
    messages, tools = received.body["messages"], received.body.get("tools")
    said = messages[-1]["content"]
    if not tools or messages[-1]["role"] == "tool":
        return Say(said if tools else messages[0]["content"])
    members = [each["function"] for each in tools]
    fitting = [each for each in members if any(word in said for word in each["description"].split())]
    return Say(tools=[((fitting or members[:1])[-1]["name"], {"task": said})])


class Form(HTMLParser):
    """What a browser would send for the form with this action."""

    def __init__(self, html, action):
        super().__init__()
        self.fields, self._action, self._inside, self._open = {}, action, False, None
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        given = dict(attributes)
        if tag == "form":
            self._inside = given.get("action", "").startswith(self._action)
        elif self._inside and tag == "input" and (given.get("type") != "checkbox" or "checked" in given):
            self.fields[given["name"]] = given.get("value", "on")
        elif self._inside and tag in ("textarea", "select"):
            self._open = given["name"]
        elif self._open and tag == "option" and ("selected" in given or self._open not in self.fields):
            self.fields[self._open] = given["value"]

    def handle_data(self, data):
        if self._open and self.lasttag == "textarea":
            self.fields[self._open] = data.removeprefix("\n").replace("\n", "\r\n")

    def handle_endtag(self, tag):
        self._open = None if tag in ("textarea", "select") else self._open


class Admin:
    def __init__(self, visitor):
        self.visitor, self.graph = visitor, "support"

    def address(self, path, version=None):
        return f"/console/graph/{path}?" + urlencode({"name": self.graph, "version": version or ""})

    async def page(self, version=None, path="versions"):
        return await self.visitor.get(self.address(path, version))

    async def open(self, version=None):
        return Form((await self.page(version, "edit")).html, "/console/graph/edit").fields

    async def submit(self, form, changes):
        return await self.visitor.post(self.address("edit"), **form | changes)

    async def save(self, changes, version=None):
        reply = await self.submit(await self.open(version), changes)
        assert reply.status == 303, reply.text
        return re.search(r"version=([\w-]+)", reply.headers["location"])[1]

    async def seen(self, version):
        return Form((await self.page(version)).html, "/console/graph/share").fields.get("seen", "")

    async def share(self, version, percent, seen=None):
        seen = seen or await self.seen(version)
        return await self.visitor.post(self.address("share", version), percent=str(percent), seen=seen)

    async def score(self, version, cap="1"):
        reply = await self.visitor.post(self.address("score", version), tenant="acme", cap=cap)
        assert reply.status == 303, reply.text

        async def ended():
            page = await self.page(version)
            return "refresh" not in page.headers and page.text

        return await eventually(ended)


async def admin_of(site, desk):
    return Admin(await type(desk.admin)(site).sign_in(ADMIN_TOKEN))


async def ask(site, text="Where is my parcel?", headers=None, **more):
    body = {"graph": "support", "input": text} | more
    return (await site.request("POST", "/v1/runs", body, headers=headers)).json


async def deploy(site, entry, **sections):
    site.configure(graphs={"support": entry}, **sections)
    wanted = load_config(site.config_path)
    await eventually(lambda: site.gateway.config == wanted)


async def label(site, text, expected, **tags):
    run = await site.run(text, **tags)
    reply = await site.request("POST", "/v1/feedback", {"run": run["run_id"], "expected": [expected]})
    assert reply.status < 300


async def audit(site):
    rows = await site.sql("SELECT action, subject, key FROM audit WHERE action LIKE 'graph%' ORDER BY number")
    return [tuple(row.values()) for row in rows]


@pytest.fixture
async def admin(desk, upstream):
    upstream.answer = by_description
    await deploy(desk, {"versions": {"v1": {"supervisor": TEAM}}})
    return await admin_of(desk, desk)


async def test_a_saved_version_serves_nobody_until_it_has_a_share_and_each_step_is_audited(desk, admin):
    assert await admin.save({"s.0.instruction": "简短回答。", "note": "用中文"}) == "edit-1"
    page = await admin.page("edit-1")
    assert "<del>Answer briefly.</del><ins>简短回答。</ins>" in page.html
    assert (await ask(desk))["output"] == "Answer briefly."

    await admin.share("edit-1", 50)
    threads = {f"t{n}": (await ask(desk, thread=f"t{n}"))["version"] for n in range(24)}
    assert set(threads.values()) == {"v1", "edit-1"}
    await admin.share("edit-1", 1)
    assert {name: (await ask(desk, thread=name))["version"] for name in threads} == threads

    await admin.share("edit-1", 100)
    assert {(await ask(desk, thread=name))["output"] for name in list(threads)[:8]} == {"简短回答。"}
    await admin.share("edit-1", 0)
    assert (await ask(desk, thread="t0"))["version"] == "v1"
    assert await audit(desk) == [
        ("graph_saved", "support:edit-1 (from v1)", "admin_token"),
        ("graph_shared", "support:edit-1 (v1 50%, edit-1 50%)", "admin_token"),
        ("graph_shared", "support:edit-1 (v1 99%, edit-1 1%)", "admin_token"),
        ("graph_promoted", "support:edit-1 (edit-1 100%)", "admin_token"),
        ("graph_rolled_back", "support:edit-1 (v1 100%)", "admin_token"),
    ]
    assert (await verify(desk.gateway.store)).problem is None


async def test_each_rollback_goes_one_promotion_further_back(desk, admin):
    for text in "one", "two":
        version = await admin.save({"s.0.instruction": text})
        await admin.share(version, 10)
        await admin.share(version, 100)
    for version, then in ("edit-2", "edit-1"), ("edit-1", "v1"):
        assert f"Roll back to {then}" in (await admin.page(version)).text
        seen = await admin.seen(version)
        assert [(await admin.share(version, 0, seen)).status for _ in range(2)] == [303, 303]
        assert desk.gateway.runtime.edits.shares("support") == {then: 1}
    assert (
        "No other version" in (await admin.share("v1", 0, desk.gateway.runtime.edits.state("support"))).text
    )


async def test_an_open_duckdb_shell_keeps_nobody_from_rolling_back(desk, admin, monkeypatch):
    await admin.share(await admin.save({"s.instruction": "Mine."}), 100)
    monkeypatch.setattr("sluiceway.store.warehouse.LOCK_SECONDS", 0.1)
    hold = "import duckdb, sys; held = duckdb.connect(sys.argv[1]); print(flush=True); sys.stdin.read()"
    path = desk.gateway.store.warehouse.path
    shell = await asyncio.create_subprocess_exec(sys.executable, "-c", hold, path, stdin=PIPE, stdout=PIPE)
    await shell.stdout.readline()
    reply = await admin.share("edit-1", 0)
    await shell.communicate(b"\n")
    assert (reply.status, (await ask(desk))["version"]) == (303, "v1")


async def test_a_caller_can_pin_only_a_live_version_by_any_protocol(desk, admin):
    async def pinned(version):
        headers = {"x-sluiceway-version": version}
        message = {"messageId": version, "role": "ROLE_USER", "parts": [{"text": "parcel"}]}
        call = {"jsonrpc": "2.0", "id": 1, "method": "SendMessage", "params": {"message": message}}
        replies = [
            await desk.request("POST", "/v1/runs", {"graph": "support", "input": "hi", "version": version}),
            await desk.chat(body={"model": "graph/support"}, headers=headers),
            await desk.request("POST", "/a2a/support", call, headers=headers | {"a2a-version": "1.0"}),
        ]
        return {
            re.search(rb"Mine\.|Answer briefly\.|No such live version|$", each.raw)[0] for each in replies
        }

    await admin.save({"s.0.instruction": "Mine."})
    assert await pinned("edit-1") == await pinned("invented") == {b"No such live version"}
    await admin.share("edit-1", 1)
    assert (await pinned("edit-1"), await pinned("v1")) == ({b"Mine."}, {b"Answer briefly."})
    once = {"idempotency-key": "k"}
    first = await ask(desk, version="v1", headers=once)
    await admin.share("edit-1", 100)
    assert "error" in await ask(desk, version="v1")
    assert await ask(desk, version="v1", headers=once) == first


async def test_paused_runs_finish_on_their_own_version_after_a_rollback_a_deploy_and_a_restart(desk, admin):
    on_file = await ask(desk, "refund it")
    await admin.share(await admin.save({"s.1.name": "退款", "s.1.instruction": "Mine."}), 100)
    on_edit = await ask(desk, "refund it")
    await admin.share("edit-1", 0)
    changed = TEAM | {"members": MEMBERS | {"refunds": MEMBERS["refunds"] | {"instruction": "Changed."}}}
    await deploy(
        desk, {"versions": {"v1": {"supervisor": changed}, "old": {"supervisor": TEAM, "weight": 0}}}
    )
    await desk.stop()
    await desk.start()
    for run, ending in (on_file, ("v1", "Be exact.")), (on_edit, ("edit-1", "Mine.")):
        path = f"/v1/runs/{run['id']}/approvals/{run['approvals'][0]['id']}"
        done = (await desk.request("POST", path, {"approve": True}, key="acme-ops")).json
        assert (done["version"], done["output"]) == ending


async def test_a_mistake_is_shown_at_its_field_and_what_was_typed_is_kept(desk, admin):
    grown = await admin.submit(await admin.open(), {"add": "s", "s.instruction": "\r\n<b>你好</b> &amp;"})
    form = Form(grown.html, "/console/graph/edit").fields
    typed = {"s.2.name": "refunds", "s.2.description": "发票", "s.0.name": "a/b", "s.1.removed": "on"}
    refused = await admin.submit(form, typed | {"s.2.instruction": "x" * 50_001})
    assert refused.status == 400
    assert "cannot name a member" in refused.text
    assert "the limit is 50,000" in refused.text
    kept = Form(refused.html, "/console/graph/edit").fields
    assert kept.items() >= (typed | {"s.instruction": "\r\n<b>你好</b> &amp;"}).items()

    assert (await admin.submit(kept, {"s.0.name": "shipping", "s.2.instruction": ""})).status == 303
    saved = desk.gateway.runtime.edits.supervisor("support", "edit-1")
    assert (saved.instruction, list(saved.members)) == ("\n<b>你好</b> &amp;", ["shipping", "refunds"])
    assert "<b>你好" not in (await admin.page("edit-1")).html


async def test_only_text_and_configured_names_can_be_set(desk, admin):
    form = await admin.open()
    for changes, problem in [
        ({}, "Nothing differs"),
        ({"s.0.python": "os:getcwd", "s.router": "/tmp", "s.0.options": "{a: 1}"}, "Nothing differs"),
        ({"s.0.runs": "python:os:getcwd"}, "Choose one of those"),
        ({"s.0.runs": "agents:http://agent.invalid"}, "Choose one of those"),
        ({"s.0.runs": "models:matches-only-the-pattern"}, "Choose one of those"),
        ({"s.runs": "models:*"}, "Choose one of those"),
        ({"s.0.runs": ""}, "Choose one of those"),
        ({"s.0.mcp": "npx server"}, "not among the config's MCP servers"),
        ({"s.instruction": "Say ${HOME}"}, "environment variable"),
        ({"s.0.description": "${UNSET:-x}"}, "environment variable"),
        ({"s.0.name": "refunds"}, "Another member has this name"),
        ({"s.0.name": " "}, "Give this member a name"),
        ({"s.0.removed": "on", "s.1.removed": "on"}, "needs 1 to 128 members"),
        ({"base": "bm90IHNlYWxlZA=="}, "not one of the editor's"),
    ]:
        reply = await admin.submit(form, changes)
        assert (reply.status, problem in reply.text) == (400, True), changes
    assert desk.gateway.runtime.edits.labels("support") == ["v1"]


async def test_two_admins_lose_nothing_and_neither_moves_traffic_blind(desk, admin):
    other = await admin_of(desk, desk)
    mine, theirs = await admin.open(), await other.open()
    replies = await asyncio.gather(
        admin.submit(mine, {"s.0.instruction": "Mine."}),
        admin.submit(mine, {"s.0.instruction": "Mine."}),
        other.submit(theirs, {"s.1.instruction": "Theirs."}),
    )
    first, again, second = (re.search(r"edit-\d", each.headers["location"])[0] for each in replies)
    assert first == again != second
    seen = await other.seen(second)
    await admin.share(first, 100)
    late = await other.share(second, 100, seen)
    assert late.status == 409
    assert f"Differences from {first}" in late.text
    assert "<del>Mine</del>" in late.html
    assert (await ask(desk))["output"] == "Mine."


async def test_a_change_in_the_file_takes_the_traffic_back_for_good_and_keeps_the_edits(desk, admin):
    await admin.share(await admin.save({"s.0.instruction": "Mine."}), 100)
    original = {"versions": {"v1": {"supervisor": TEAM}}}
    await deploy(desk, original | {"description": "Elsewhere"}, max_body=2**20)
    assert (await ask(desk))["version"] == "edit-1"

    form = await admin.open("v1")
    await deploy(desk, {"supervisor": TEAM | {"members": {"only": MEMBERS["shipping"]}}})
    assert (await ask(desk))["route"] == ["only"]

    async def is_recorded():
        return "the file took the traffic back from edit-1" in (await admin.page("edit-1")).text

    await eventually(is_recorded)
    assert (await audit(desk))[-1][0] == "graph_file_changed"
    assert (await admin.submit(form, {"s.1.instruction": "Typed meanwhile."})).status == 303
    assert "made from an earlier sluiceway.yaml" in (await admin.page("edit-2")).text
    await deploy(desk, original)
    assert (await ask(desk))["version"] == "v1"
    await admin.share("edit-1", 100)
    assert (await ask(desk))["output"] == "Mine."


async def test_a_live_version_whose_model_leaves_the_config_gives_way(desk, admin):
    entry = {"versions": {"v1": {"supervisor": TEAM}}}
    del desk.config["models"]["*"]
    await deploy(desk, entry, models={"dear": {"upstream": "main"}})
    await admin.share(await admin.save({"s.0.runs": "models:dear"}), 100)
    assert "dear , which is denied to globex" in (await admin.page("edit-1")).text
    del desk.config["models"]["dear"]
    await deploy(desk, entry)
    assert (await ask(desk))["version"] == "v1"
    assert "cannot run" in (await admin.page("edit-1")).text
    assert (await admin.share("edit-1", 10, desk.gateway.runtime.edits.state("support"))).status == 400


async def test_python_is_carried_over_but_never_edited(desk, admin):
    members = MEMBERS | {"flow": {"python": "desk_flows:asking"}}
    await deploy(desk, {"supervisor": TEAM | {"members": members}})
    await admin.save({"s.2.description": "Asks", "s.2.runs": "models:fast"})
    assert desk.gateway.runtime.edits.supervisor("support", "edit-1").members["flow"].python
    await deploy(desk, {"supervisor": TEAM})
    assert "no longer names desk_flows:asking" in (await admin.page("edit-1")).text
    assert (await admin.visitor.get("/console/graph/edit?name=asking")).status == 400


async def test_a_fitted_router_stays_only_while_the_members_do(desk, admin):
    folder = Path(__file__).parents[2] / "graph/learned/format-1"
    members = {route[0]: MEMBERS["shipping"] for route in LearnedRouter.load(folder).routes if route}
    await deploy(desk, {"supervisor": TEAM | {"members": members, "router": str(folder), "unsure": "ask"}})
    assert "A fitted router chooses first" in (await admin.page(path="edit")).text
    edits, new = desk.gateway.runtime.edits, f"s.{len(members)}.name"
    assert edits.supervisor("support", await admin.save({"s.0.instruction": "Mine."})).router
    for changes in {"s.0.name": "other"}, {"s.0.removed": "on"}, {new: "more"}:
        version = await admin.save(changes)
        assert edits.supervisor("support", version).router is None
        assert "does without the fitted router" in (await admin.page(version)).text


async def test_an_export_loads_as_the_same_version_whatever_its_text(desk, admin):
    inner = {"supervisor": TEAM | {"options": {"temperature": 0, "stop": []}}, "final": "always"}
    hook = {"url": "http://127.0.0.1:1/hook", "secret": "whsec_" + "A" * 32}
    await deploy(desk, {"supervisor": TEAM | {"members": MEMBERS | {"inner": inner}}, "webhook": hook})
    texts = [
        "!!python/name:os.getcwd",
        "null",
        " 甲：\r\n  - 乙 \r\n\r\n",
        "a\x85b\u2028\x00\t😀",
        "*a #b {{c}}",
    ]
    fields = ["s.instruction", "s.0.description", "s.0.instruction", "s.2.1.instruction", "s.2.instruction"]
    await admin.save(dict(zip(fields, texts, strict=True)) | {"s.1.name": "no", "s.2.0.name": "<<"})
    await admin.share(await admin.save({"s.instruction": "Another"}), 100)
    saved, exported = (
        desk.gateway.runtime.edits.supervisor("support", "edit-1"),
        await admin.page("edit-1", "export"),
    )
    assert "whsec" not in exported.html
    rest = yaml.safe_dump({key: value for key, value in desk.config.items() if key != "graphs"})
    desk.config_path.write_text(rest + exported.html)
    assert load_config(desk.config_path).graphs["support"].versions["edit-1"].supervisor == saved
    await eventually(lambda: desk.gateway.runtime.edits.shares("support") == {"edit-1": 1})


async def test_scoring_follows_a_renamed_member_and_calls_no_member(desk, admin, upstream):
    for text, expected in LABELLED.items():
        await label(desk, text, expected)
    await desk.run("Nobody labelled this turn", thread="t")
    await label(desk, "And the parcel?", "shipping", thread="t")
    await admin.save({"s.1.name": "returns", "s.1.description": "refund 退货"})
    before, waiting = len(upstream.requests), await desk.gateway.inbox.count()

    text = await admin.score("edit-1")
    assert re.search(
        r"acme better v1 33.3% 3 of 9 right .* edit-1 100.0% 9 of 9 right .* 6 fixed, 0 broken", text
    )
    assert "订单3我想退货" in text
    assert [bool(each.body.get("tools")) for each in upstream.requests[before:]] == [True] * 20
    assert await desk.gateway.inbox.count() == waiting
    assert (await audit(desk))[-1][1] == "support:edit-1 (beside v1, as acme, for up to $1)"
    assert (await ask(desk))["version"] == "v1"


async def test_a_name_that_reads_as_two_hops_and_a_lost_description_are_not_saved(admin):
    reply = await admin.submit(await admin.open(), {"s.0.name": "a > b", "s.1.description": " "})
    assert reply.status == 400
    assert "between a route's hops" in reply.text and "The supervisor chooses by this" in reply.text


async def test_scoring_stops_at_its_cap_and_says_when_it_has_nothing_to_go_on(desk, admin):
    await deploy(desk, {"versions": {"v1": {"supervisor": TEAM}}}, models={"unpriced": {"upstream": "main"}})
    await admin.save({"s.instruction": "Choose."})
    assert "has no labelled run" in await admin.score("edit-1")
    for number in range(20):
        await label(desk, f"parcel {number}", "shipping")
    assert "It stopped after" in await admin.score("edit-1", cap="0.003")
    [row] = await desk.sql("SELECT sum(cost_usd) AS spent FROM runs WHERE is_eval")
    assert 0 < row["spent"] <= Decimal("0.003")
    await admin.save({"s.instruction": "Another."}, "v1")
    assert "acme failed The cost cap of $0.0000001 is too low" in await admin.score("edit-2", cap="0.0000001")
    assert "--max-cost" in (await desk.admin.get("/console/denials")).text
    assert "--max-cost" not in (await (await desk.signed_in("acme-viewer")).get("/console/denials")).text
    await admin.save({"s.runs": "models:unpriced"}, "v1")
    assert "acme has failures stopped early" in await admin.score("edit-3")
    for cap in "0", "-1", "NaN", "1e9", "一":
        reply = await admin.visitor.post(admin.address("score", "edit-1"), tenant="acme", cap=cap)
        assert reply.status == 400


async def test_scoring_spends_no_end_users_budget_and_is_erased_with_them(desk, admin):
    desk.console_policy("acme", budget={"user": {"day": 0.0009}})
    await eventually(lambda: desk.gateway.authority.policy("acme").budget.user.day)
    await label(desk, "订单7我想退货", "refunds", user="ada")
    await admin.save({"s.1.description": "退货"})
    spent = "SELECT spent FROM spend WHERE scope LIKE 'user:%'"
    before = await desk.table(spent)
    assert "订单7我想退货" in await admin.score("edit-1")
    assert await desk.table(spent) == before
    assert len((await admin.visitor.get("/console/users?tenant=acme&user=ada")).links("/console/run?")) == 1
    erased = await desk.request("DELETE", "/admin/v1/tenants/acme/users/ada", key=ADMIN_TOKEN)
    assert erased.status < 300, erased.raw
    assert "订单7" not in (await admin.page("edit-1")).text
    assert await desk.table("SELECT id FROM graph_runs") == []


async def test_scoring_is_neither_charged_to_a_customer_nor_their_traffic(desk, admin):
    desk.console_policy("acme", budget={"total": 5}, billing={"currency": "CNY", "rate": 7})
    await eventually(lambda: desk.gateway.authority.policy("acme").billing)
    await label(desk, "parcel", "shipping")
    await admin.save({"s.instruction": "Choose."})
    theirs = await desk.signed_in("acme-lead")

    async def seen():
        bill = await desk.sql("SELECT currency, sum(charge) FROM calls GROUP BY ALL")
        drawn = await desk.sql("SELECT sum(calls), sum(visits) FROM graph_hours_of(0, 1000000)")
        spent = await desk.table("SELECT period, spent FROM spend WHERE scope = 'tenant' ORDER BY period")
        listed = [
            (await theirs.get(f"/console/runs{q}")).links("/console/run?") for q in ("", "?words=parcel")
        ]
        return bill, drawn, spent, listed, (await score_routes(desk.gateway.store)).health

    before = await seen()
    assert "1 of 1 right" in await admin.score("edit-1")

    assert await seen() == before
    assert await desk.sql("SELECT DISTINCT cost_usd > 0 AS paid FROM runs WHERE is_eval") == [{"paid": True}]


async def test_scoring_holds_up_nothing_and_a_restart_ends_it(desk, admin, upstream):
    await label(desk, "parcel", "shipping")
    await admin.save({"s.instruction": "Slowly."})

    async def answer(sent):
        if "Slowly." in str(sent.body):
            await eventually(lambda: server.is_draining and not scorer._tasks)
        return by_description(sent)

    upstream.answer, server, scorer = answer, desk.gateway.server, desk.gateway.scorer
    for _ in range(2):
        await admin.visitor.post(admin.address("score", "edit-1"), tenant="acme", cap="1")
    await eventually(lambda: any("Slowly." in str(each.body) for each in upstream.requests))
    assert (await ask(desk))["status"] == "done"
    assert "You can leave this page" in (await admin.page("edit-1")).text
    assert Counter(action for action, *_ in await audit(desk))["graph_scored"] == 1
    await desk.stop()
    await desk.start()
    assert "stopped before the scoring had finished" in (await admin.page("edit-1")).text


async def test_a_tenants_people_see_and_do_none_of_it(desk, admin):
    await label(desk, "parcel", "shipping")
    form = await admin.open()
    await admin.save({"s.instruction": "Unreleased", "note": "Unreleased"})
    await admin.score("edit-1")
    fields = {"percent": "100", "seen": await admin.seen("edit-1"), "tenant": "acme", "cap": "1"}
    before = await audit(desk)
    [run] = await desk.sql("SELECT run_id FROM runs WHERE version = 'edit-1'")
    scoring = f"/console/run?tenant=acme&id={run['run_id']}"
    assert "Unreleased" in (await admin.visitor.get(scoring)).text
    for key in "acme-lead", "globex-lead":
        theirs = Admin(await desk.signed_in(key))
        replies = [await theirs.page("edit-1", path) for path in ("versions", "edit", "export")]
        replies += [
            await theirs.visitor.post(admin.address(path, "edit-1"), **fields) for path in ("share", "score")
        ]
        replies.append(await theirs.submit(form, {"csrf": theirs.visitor.csrf, "s.instruction": "Theirs"}))
        assert {each.status for each in replies} == {404}
        assert (await theirs.visitor.get(scoring)).status in (403, 404)
    for address in (
        "graphs",
        "graph?name=support",
        "graph?name=support&version=edit-1",
        "runs",
        "routing",
        "denials",
    ):
        assert not re.search(
            "Unreleased|>edit-1<|graph/edit", (await theirs.visitor.get(f"/console/{address}")).html
        )
    assert (await desk.admin.post(admin.address("share", "edit-1"), **fields)).status == 403  # no session
    assert await audit(desk) == before


async def test_a_change_holds_on_every_replica_once_it_is_answered(
    desk, tmp_path, upstream, database_url, monkeypatch
):
    """On SQLite the two are workers that share a folder."""
    monkeypatch.setenv("SLUICEWAY_SECRET", "the secret that the replicas share")
    upstream.answer, sites = by_description, [Site(tmp_path / name, upstream) for name in ("one", "two")]
    storage = {"database": database_url} if database_url else {"data": str(tmp_path / "shared")}
    try:
        for site in sites:
            site.configure(graphs={"support": {"versions": {"v1": {"supervisor": TEAM}}}}, **storage)
            await site.start()
        (one, two), admins = sites, [await admin_of(site, desk) for site in sites]
        saved = await asyncio.gather(
            *(admins[n % 2].save({"s.0.instruction": str(n)}, "v1") for n in range(6))
        )
        assert len(set(saved)) == 6
        for number, version in enumerate(saved):
            assert (await admins[number % 2].share(version, 100)).status == 303
            assert [(await ask(site))["output"] for site in sites] == [str(number)] * 2

        await two.stop()
        await two.start()
        assert (await ask(two))["version"] == saved[-1]

        await deploy(two, {"versions": {"v2": {"supervisor": TEAM}}})  # a rolling deploy, half done
        await eventually(lambda: one.gateway.runtime.edits.splits["support"][-1].action == "file_changed")
        assert [(await ask(site))["version"] for site in sites] == [saved[-1], "v2"]
    finally:
        await asyncio.gather(*(site.close() for site in sites))


async def test_a_name_in_chinese_or_with_a_slash_or_a_number_is_only_a_name(desk, admin):
    versions = {
        "1": {"supervisor": TEAM},
        "edit-1": {"supervisor": TEAM, "weight": 0},
        "二": {"supervisor": TEAM},
    }
    desk.configure(graphs={"售后/a&b": {"versions": versions}})
    await eventually(lambda: "售后/a&b" in desk.gateway.runtime.names())
    admin.graph = "售后/a&b"
    assert await admin.save({"s.0.instruction": "Mine."}, "二") == "edit-2"
    await admin.share("edit-2", 50)
    assert desk.gateway.runtime.edits.shares(admin.graph) == {"1": 0.25, "二": 0.25, "edit-2": 0.5}
    assert (await ask(desk, graph=admin.graph, headers={"x-sluiceway-version": "%E4%BA%8C"}))[
        "version"
    ] == "二"
    assert [*yaml.safe_load((await admin.page("1", "export")).html)["graphs"][admin.graph]["versions"]] == [
        "1"
    ]


@pytest.mark.slow  # drives Chromium
async def test_from_an_edit_through_a_score_a_share_and_a_promotion_to_a_rollback(desk, admin, browse):
    for text, expected in LABELLED.items():
        await label(desk, text, expected)
    page = await browse("/console/graph?name=support", credential=ADMIN_TOKEN)
    await follow(page, "Edit as a new version")
    await page.get_by_role("group", name="refunds").get_by_label("Description").fill("refund 退货")
    await page.get_by_role("button", name="Add a member").click()
    new = page.get_by_role("group", name="New member")
    await expect(new.get_by_label("Name")).to_be_focused()
    await new.get_by_label("Description").fill("发票")
    await page.get_by_role("button", name="Save as a new version").click()
    await expect(new.get_by_text("Give this member a name.")).to_be_visible()
    await new.get_by_label("Name").fill("开票")
    await page.keyboard.press("Enter")
    await expect(page.get_by_role("status")).to_contain_text("Saved as edit-1")
    await expect(page.locator(".change")).to_have_text(
        [re.compile("refunds changed"), re.compile("开票 added")]
    )

    await page.get_by_role("button", name="Score beside v1").click()
    await expect(page.locator("#score")).to_contain_text("6 fixed, 0 broken")
    await page.get_by_label("Its share, in percent").fill("25")
    await page.get_by_role("button", name="Set the share").click()
    await expect(page.get_by_role("status")).to_contain_text("v1 (75%), edit-1 (25%)")
    await page.get_by_role("button", name="Promote to all traffic").dblclick()
    await expect(page.get_by_role("heading", level=1)).to_contain_text("live · 100%")
    assert (await ask(desk, "我要发票"))["route"] == ["开票"]
    await page.get_by_role("button", name="Roll back to v1").click()
    await expect(page.get_by_role("heading", level=1)).to_contain_text("no traffic")
    assert (await ask(desk, "我要发票"))["route"] == ["shipping"]


@pytest.mark.slow  # drives Chromium
async def test_an_edit_outlives_the_sign_in(desk, admin, browse):
    page = await browse("/console/graph/edit?name=support", credential=ADMIN_TOKEN)
    await page.get_by_role("button", name="Add a member").click()
    await page.get_by_role("group", name="New member").get_by_label("Name").fill("开票")
    await page.get_by_label("What changed").fill("For invoices")
    await page.context.clear_cookies()
    await page.get_by_role("button", name="Save as a new version").click()
    await page.get_by_label("Admin token or tenant key").fill(ADMIN_TOKEN)
    await page.get_by_role("button", name="Sign in").click()
    await expect(page.get_by_label("What changed")).to_have_value("For invoices")
    await page.get_by_role("button", name="Save as a new version").click()
    await expect(page.locator(".change")).to_contain_text("开票 added")


async def test_eval_run_scores_the_version_with_most_traffic(desk, admin):
    rows = write_rows(desk, [{"input": "Where is my parcel?", "expected": ["shipping"]}])
    version = await admin.save({"s.0.instruction": "new"})
    for percent, code, said in (
        (10, 0, "support at version v1 (live, with 90% of the traffic)"),
        (50, 2, "These are live, with equal traffic: v1, edit-1."),
        (100, 0, "support at version edit-1 (live, with 100% of the traffic)"),
    ):
        await admin.share(version, percent)
        done = await command(desk, "eval", "run", rows, "--tenant", "acme", "--graph", "support")
        assert (done.code, said in done.err) == (code, True), done.err
