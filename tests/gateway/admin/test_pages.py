import asyncio
import csv
import io
import sys
from datetime import timedelta
from decimal import Decimal
from subprocess import PIPE
from urllib.parse import urlencode

from sluiceway.evals.labels.stored import save_labels
from sluiceway.evals.scoring.routes import score_routes
from sluiceway.store import warehouse
from sluiceway.store.records.base import append, now
from sluiceway.store.records.calls import Call
from sluiceway.store.records.labels import Label
from tests.policy.commands import command
from tests.support.site import ADMIN_TOKEN, eventually
from tests.support.upstream import Say

MARKUP = "<img src=x id=planted>\"'{{7*7}}"


async def record_calls(desk, *calls):
    made = [
        Call(**{"tenant": "acme", "call_id": f"c{at}", "run_id": f"r{at}", "status": 200} | fields)
        for at, fields in enumerate(calls)
    ]
    await desk.gateway.store.db.write(lambda tx: append(tx, made))


def spent(dollars, days_ago=0, **fields):
    cost = None if dollars is None else Decimal(dollars)
    return {"cost_usd": cost, "input_tokens": 10, "started_at": now() - timedelta(days=days_ago)} | fields


async def rows_of(visitor, address):
    return list(csv.DictReader(io.StringIO((await visitor.get(address)).html.removeprefix("\ufeff"))))


async def test_each_section_says_when_it_is_empty(desk):
    for page, words in {
        "": "No calls in this period",
        "/runs": "No runs in this period",
        "/runs?status=failed": "No runs match",
        "/approvals": "Nothing is waiting",
        "/routing": "No labelled runs in this period",
        "/denials": "No denials in this period",
    }.items():
        assert words in (await desk.admin.get(f"/console{page}")).text


async def test_costs_follow_the_period_and_the_drill_down(desk):
    await record_calls(
        desk,
        spent("1.25", agent="客服", route="退款"),
        spent("2", 3, agent="客服", route="shipping"),
        spent("4", 10),
        spent("8", 50, agent="客服"),
        spent("16", tenant="globex", agent="客服"),
    )
    day = (now() - timedelta(days=3)).date()
    for query, total in {
        "": "$23.25",
        "period=24h": "$17.25",
        "period=90d": "$31.25",
        f"from={day}&to={day}": "$2.00",
        "tenant=acme": "$7.25",
        "tenant=acme&agent=客服": "$3.25",
        "tenant=acme&agent=(none)": "$4.00",
        "tenant=acme&agent=客服&route=退款": "$1.25",
    }.items():
        page = await desk.admin.get(f"/console?{query}")
        assert f"Spend {total} " in page.text
        drawn = [each["data-value"] for _, each in page.elements if each.get("class") == "column"]
        exported = [row["cost_usd"] for row in await rows_of(desk.admin, f"/console/costs.csv?{query}")]
        for amounts in drawn, exported:
            assert sum(Decimal(each.lstrip("$")) for each in amounts) == Decimal(total[1:])


async def test_a_call_with_no_price_is_never_shown_as_free(desk):
    await record_calls(desk, spent(None, model="unlisted"), spent(0, model="unlisted", input_tokens=0))
    text = (await desk.admin.get("/console?by=model")).text
    assert "Spend unknown" in text
    assert "leaves out 1 call with no known price" in text
    [row] = await rows_of(desk.admin, "/console/costs.csv")
    assert (row["cost_usd"], row["unpriced_calls"], row["calls"]) == ("", "1", "2")


async def test_the_csv_equals_the_costs_command_and_holds_no_formula(desk):
    await desk.chat(agent="=HYPERLINK(1)", route='a,"b"')
    await desk.chat(agent="客服", key="globex-key")
    reply = await desk.admin.get("/console/costs.csv")
    assert reply.html.startswith("\ufeffmonth,tenant,agent,route,model,calls,")
    assert reply.headers["content-disposition"].startswith('attachment; filename="costs-')
    rows = await rows_of(desk.admin, "/console/costs.csv")
    assert [(row["agent"], row["route"]) for row in rows] == [("'=HYPERLINK(1)", 'a,"b"'), ("客服", "")]
    await desk.stop()
    printed = await command(desk, "costs", "--by", "month,tenant,agent,route,model", "--csv")
    assert reply.html[1:].splitlines() == printed.out.splitlines()


async def test_a_run_shows_its_hops_their_cost_and_only_masked_content(desk):
    run = await desk.run("请联系ada@example.com，where is A1?")
    await desk.run("refund for ada@example.com")
    page = await desk.admin.get(f"/console/run?tenant=acme&id={run['id']}")
    assert "Cost $0.000420 Calls 3" in page.text
    assert "supervisor → shipping by model" in page.text
    assert page.text.count("small-1 120 tokens") == 3
    assert "system Answer briefly." in page.text
    for each in page, *[await desk.admin.get(f"/console/{name}") for name in ("runs", "approvals")]:
        assert "[EMAIL_" in each.html
        assert "ada@example.com" not in each.html


async def test_users_text_stays_text_on_every_page(desk):
    odd_id = f"../{MARKUP}&x=#1"
    await desk.run(f"refund {MARKUP}", run=odd_id)
    await record_calls(desk, spent(1, agent=MARKUP, route=MARKUP, model=MARKUP))
    await desk.chat(body={"model": MARKUP}, key="globex-key")
    admin = await desk.signed_in(ADMIN_TOKEN)
    [address] = (await admin.get("/console/runs?status=waiting")).links("/console/run?")
    assert (await admin.post(address, expected=MARKUP, keep="yes")).status == 303
    names = urlencode(dict.fromkeys(("agent", "route", "model"), MARKUP))
    pages = [
        "?by=agent",
        "?by=model",
        f"?{names}",
        "/runs",
        f"/runs?{names}",
        "/approvals",
        "/routing",
        "/denials",
    ]
    for each in address, *(f"/console{page}" for page in pages):
        page = await admin.get(each)
        assert MARKUP in page.text, each
        assert [tag for tag, attributes in page.elements if attributes.get("id") == "planted"] == []


async def test_an_approver_is_shown_the_characters_that_would_reorder_or_hide_text(desk):
    await desk.run("refund \u202e001$\u202c to A1\U000e0032")
    assert (await desk.run("\u202edetail's name", graph="confirming"))["status"] == "waiting"
    page = await desk.admin.get("/console/approvals")
    assert "refund <U+202E>001$<U+202C> to A1<U+E0032>" in page.text
    assert "\u202e" not in page.html


async def test_a_label_keeps_its_order_and_the_scores_are_those_of_the_evals(desk):
    lead = await desk.signed_in("acme-lead")
    for at, expected in enumerate([["shipping"], ["shipping"], ["refunds", "", " 人工 "], [""]]):
        await desk.run(f"where is parcel {at}", run=f"r{at}")
        assert (await lead.post(f"/console/run?id=r{at}", expected=expected, keep="yes")).status == 303
    stored = await desk.sql("SELECT expected, source FROM labels ORDER BY run_id")
    assert [row["expected"] for row in stored] == [["shipping"], ["shipping"], ["refunds", "人工"], []]
    assert {row["source"] for row in stored} == {"console"}

    report, page = await score_routes(desk.gateway.store), await lead.get("/console/routing")
    assert (report.accuracy, report.scored) == (0.5, 4)
    assert "Whole route right 50.0%" in page.text
    assert "refunds 1 shipping 2 (none) 1" in page.text
    cell = await lead.get("/console/routing?expected=refunds&chosen=shipping")
    assert cell.links("/console/run?") == ["/console/run?tenant=acme&id=r2"]
    assert "人工 1" in (await lead.get("/console/routing?hop=2")).text
    assert "No labelled runs" in (await lead.get("/console/routing?graph=asking")).text


async def test_an_approver_corrects_one_argument_and_the_masked_one_stays_as_it_was(desk):
    run = await desk.run("ada@example.com", graph="refunding")
    lead = await desk.signed_in("acme-lead")
    html = (await lead.get("/console/approvals")).html
    assert 'name="text:order"' in html and 'name="json:amount"' in html and "ada@" not in html
    form = {"tenant": "acme", "run": run["id"], "id": run["approvals"][0]["id"], "verdict": "approved"}

    refused = await lead.post("/console/approvals", **form, **{"text:order": "", "json:amount": "half"})
    assert (refused.status, "amount" in refused.text) == (400, True)
    await lead.post("/console/approvals", **form, **{"text:order": "", "json:amount": "50"})

    ended = (await desk.request("GET", f"/v1/runs/{run['id']}?wait=true")).json
    assert ended["output"] == "ada@example.com: 50.0"


async def test_a_question_is_answered_from_the_inbox(desk):
    run = await desk.run("hello", graph="asking")
    viewer, lead = await desk.signed_in("acme-viewer"), await desk.signed_in("acme-lead")
    assert "Which order? question hello" in (await viewer.get("/console/approvals")).text
    question = {"tenant": "acme", "run": run["id"], "id": run["approvals"][0]["id"], "verdict": "answered"}
    assert (await viewer.post("/console/approvals", answer="1", **question)).status == 403
    assert (await lead.post("/console/approvals", **question)).status == 400
    assert (await lead.post("/console/approvals", answer="一〇四二", **question)).status == 303
    assert (await desk.request("GET", f"/v1/runs/{run['id']}?wait=true")).json["output"] == "Order 一〇四二"
    await desk.gateway.redactor.flush()
    text = (await viewer.get(f"/console/run?id={run['id']}")).text
    assert "approval ask intake answered" in text
    assert 'snapshot { "output": "Order 一〇四二" }' in text


async def test_an_open_duckdb_shell_is_named_and_keeps_nobody_from_approving(desk, monkeypatch):
    await desk.run("refund A1")
    await desk.sql("FROM calls")
    monkeypatch.setattr(warehouse, "LOCK_SECONDS", 0.1)
    hold = "import duckdb, sys; held = duckdb.connect(sys.argv[1]); print(flush=True); sys.stdin.read()"
    shell = await asyncio.create_subprocess_exec(
        sys.executable, "-c", hold, desk.gateway.store.warehouse.path, stdin=PIPE, stdout=PIPE
    )
    await shell.stdout.readline()
    costs, inbox = await desk.admin.get("/console"), await desk.admin.get("/console/approvals")
    await shell.communicate(b"\n")
    assert (costs.status, "Another program has" in costs.text) == (503, True)
    assert (inbox.status, "task refund A1" in inbox.text) == (200, True)


async def test_denials_tell_refused_from_observed_and_page_back(desk):
    desk.console_policy("acme", mode="observe", allow={})
    await eventually(lambda: desk.gateway.authority.policy("acme").mode == "observe")
    await desk.chat()
    for at in range(50):
        await desk.chat(body={"model": f"big-{at}"}, key="globex-key")
    first = await desk.admin.get("/console/denials")
    assert "allow.models 50 1" in first.text
    assert "models:big-49" in first.text
    [older] = first.links("/console/denials?before=")
    for address in older, "/console/denials?action=would_deny":
        text = (await desk.admin.get(address)).text
        assert ("models:fast" in text, "models:big" in text) == (True, False)


async def test_a_bad_address_gets_a_page_that_names_the_cause(desk):
    await desk.chat()
    for address, words in {
        "?period=year": "`period` must be one of",
        "?from=yesterday": "must be dates",
        "?from=2027-02-01&to=2027-01-01": "must not be after",
        "?from=0001-01-01&to=9999-12-31": "2000 to 2199",
        "?by=key": "`by` must be one of",
        "/costs.csv?by=tenat": "Cannot group by `tenat`",
        "/runs?status=lost": "`status` must be one of",
        "/runs?before=-1": "whole number",
        "/denials?before=" + "9" * 30: "whole number",
        "/routing?hop=²": "whole number",
    }.items():
        page = await desk.admin.get(f"/console{address}")
        assert (page.status, words in page.text) == (400, True), address
    for address in "?agent=%00%ff", "/runs?id=%00'", "?from=2000-01-01&to=2199-12-31", "/runs?self=1&path=2":
        assert (await desk.admin.get(f"/console{address}")).status == 200, address
    assert (await desk.admin.get("/console/run?tenant=acme&id=invented")).status == 404
    assert (await desk.visitor().post("/console/login", credential="x" * 300_000)).status == 413


async def test_a_follow_up_is_shown_after_its_own_conversation(desk):
    desk.upstream.answer = Say("Shall I?")
    for thread, text in ("1", f"My invoice {MARKUP}"), ("2", "Another matter"), ("1", "是的"):
        run = await desk.request("POST", "/v1/runs", {"graph": "support", "input": text, "thread": thread})
    await desk.sql("FROM snapshots")

    page = await desk.admin.get(f"/console/run?tenant=acme&id={run.json['id']}")

    assert f"Earlier request My invoice {MARKUP} Reply Shall I? The end user asked 是的" in page.text
    assert "Another matter" not in page.text


async def test_the_terminal_removes_a_label_and_leaves_the_models_and_another_tenants(desk):
    same = {"run_id": "r1", "expected": ["refunds"], "labelled_at": now()}
    whose = ("acme", "feedback"), ("acme", "console"), ("acme", "model"), ("globex", "console")
    await save_labels(desk.gateway.store, [Label(tenant=each, source=by, **same) for each, by in whose])
    await desk.stop()

    async def left():
        printed = await command(desk, "sql", "SELECT tenant, source FROM labels ORDER BY ALL", "--csv")
        return printed.out.splitlines()[1:]

    assert "Removed" in (await command(desk, "eval", "unlabel", "r1", "--tenant", "acme")).out
    assert await left() == ["acme,model", "globex,console"]
    assert (
        "has no run `r1` with a label"
        in (await command(desk, "eval", "unlabel", "r1", "--tenant", "acme")).err
    )
    await command(desk, "eval", "unlabel", "r1", "--tenant", "acme", "--model-label")
    assert await left() == ["globex,console"]


async def test_a_notice_names_only_what_was_decided_and_only_to_its_tenant(desk):
    run = await desk.run("A1", graph="refunding")
    lead, other = await desk.signed_in("acme-lead"), await desk.signed_in("globex-lead")
    approval = run["approvals"][0]["id"]
    assert 'role="status"' not in (await lead.get(f"/console/approvals?decided={approval}")).html
    sent = await lead.post(
        "/console/approvals", tenant="acme", run=run["id"], id=approval, verdict="rejected"
    )
    assert "Rejected: Run refund ? order A1" in (await lead.get(sent.headers["location"])).text
    assert (await other.get(sent.headers["location"])).status == 404
    for query in f"decided={approval}", f"reveal={approval}", "decided=%00&page=99":
        page = await other.get(f"/console/approvals?{query}")
        assert (page.status, "order A1" in page.text) == (200, False)


async def test_an_api_approver_lists_the_approvals_past_the_first_page(desk, monkeypatch):
    monkeypatch.setattr("sluiceway.gateway.hosting.approvals.LISTED", 2)
    asked = [(await desk.run(f"A{at}", graph="refunding"))["approvals"][0]["id"] for at in range(3)]
    *pages, refused = [
        await desk.request("GET", f"/v1/approvals?offset={offset}", key="acme-lead") for offset in (0, 2, -1)
    ]
    assert [[each["id"] for each in page.json["data"]] for page in pages] == [asked[:2], asked[2:]]
    assert refused.status == 400
