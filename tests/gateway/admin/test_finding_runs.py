"""From a complaint to its cause: finding a run, and reading it."""

import json
import re
from decimal import Decimal
from urllib.parse import urlencode

import pytest
from playwright.async_api import expect

from sluiceway.gateway.admin.console import runs
from tests.support.browser import follow
from tests.support.site import ADMIN_TOKEN, eventually
from tests.support.talk import Talk
from tests.support.upstream import Say


@pytest.fixture(autouse=True)
def unhurried(monkeypatch):
    monkeypatch.setattr(runs, "SEARCH_SECONDS", 60)


@pytest.fixture
def each_database(database_url, site):
    if database_url:
        site.configure(database=database_url)


async def listed(desk, query, visitor=None):
    """The ids on every page of a list, and how many pages it has."""
    await desk.gateway.redactor.flush()
    found, pages, following = [], 0, [f"/console/runs?{query}"]
    while following:
        page, pages = await (visitor or desk.admin).get(following[0]), pages + 1
        assert page.status == 200, page.text
        found += [each.rpartition("=")[2] for each in page.links("/console/run?")]
        following = [each["href"] for _, each in page.elements if each.get("rel") == "next"]
    return found, pages


async def test_words_are_found_in_the_run_that_said_them_however_they_were_encoded(each_database, desk):
    first = Talk(desk, "我的快递还没到, 100% late_again", system="Mind the walrus.", run="first")
    await first.ask(("look_up", {"city": "乌鲁木齐"}), result=json.dumps({"状态": "滞留", "order": 7731}))
    await first.ask(answer=Say("Sorry, your Parcel is at the Café."))
    first.messages.append({"role": "user", "content": "那就退款吧, write to ada@example.com"})
    await first.ask(run="second")
    await desk.run("Where is my globe? 快递", "globex", run="theirs")
    await desk.request("POST", "/v1/feedback", {"run": "second", "score": 0, "comment": "太慢了"})

    for words, wanted in {
        "快递": ["first", "theirs"],
        "乌鲁木齐": ["first"],
        "滞留+７７３１": ["first"],
        "CAFÉ+parcel": ["first"],
        "100%25+late_again": ["first"],
        "退款": ["second"],
        "太慢": ["second"],
        "快递没到": ["first"],
        "滞留7731": ["first"],
        "快递丢失": [],
        "快递&tenant=acme": ["first"],
        "快递&status=failed": [],
        **{absent: [] for absent in ("walrus", "ada@example.com", "assistant", "1_0", "退款+parcel", "'%00")},
    }.items():
        assert sorted((await listed(desk, f"words={words}"))[0]) == wanted, words
    assert (await listed(desk, "words=快递", await desk.signed_in("globex-viewer")))[0] == ["theirs"]
    stored = b"".join(file.read_bytes() for file in desk.data.rglob("*") if file.is_file())
    assert "快递".encode() not in stored


async def test_a_search_that_runs_out_of_time_says_how_far_it_looked_and_goes_on_from_there(
    desk, monkeypatch
):
    for number in range(4):
        await desk.chat(f"{'parcel' if number % 3 == 0 else 'invoice'} {number}", run=f"r{number}")
    monkeypatch.setattr(runs, "SEARCH_SECONDS", 0)
    found, pages = await listed(desk, "words=parcel")
    assert (list(dict.fromkeys(found)), pages >= 4) == (["r3", "r0"], True)
    text = (await desk.admin.get("/console/runs?words=parcel")).text
    assert re.search(r"back to 20\S+ \S+ UTC. Older ones have not been searched yet", text)


async def test_runs_are_found_by_end_user_and_by_score(desk):
    for run, user, key, score in (
        ("a", "张伟", "acme-key", 0),
        ("b", "张伟", "acme-key", 1),
        ("c", "bo", "acme-key", None),
        ("d", "张伟", "globex-key", 0.4),
    ):
        await desk.chat(run=run, key=key, body={"user": user})
        if score is not None:
            await desk.request("POST", "/v1/feedback", {"run": run, "score": score}, key=key)
    for query, wanted in {
        "user=张伟": "dba",
        "user=张伟&tenant=acme": "ba",
        "user=nobody": "",
        "score=low": "da",
        "score=high": "b",
        "score=given&user=张伟&tenant=acme&status=done": "ba",
    }.items():
        assert "".join((await listed(desk, query))[0]) == wanted, query
    printed = await desk.cli("runs", "--user", "张伟", "--tenant", "acme", "--json")
    assert [row["run_id"] for row in printed.json] == ["b", "a"]


async def test_an_end_users_name_among_the_words_leads_to_their_runs(desk):
    await desk.chat("重复扣费", run="hers", body={"user": "王芳"})
    await desk.chat("重复扣费", run="his", body={"user": "李伟"})
    await desk.gateway.redactor.flush()
    ours, theirs = await desk.signed_in("acme-viewer"), await desk.signed_in("globex-viewer")
    page = await ours.get("/console/runs?words=王芳+扣费")
    assert "王芳 is an end user" in page.text
    [address] = [each for each in page.links("/console/runs?") if "user=" in each]
    assert (await listed(desk, address.partition("?")[2], ours))[0] == ["hers"]
    assert "is an end user" not in (await theirs.get("/console/runs?words=王芳+扣费")).text
    assert "王芳 重复扣费" in (await ours.get("/console/users")).text


async def test_an_approval_says_whom_it_is_for_and_offers_real_values_only_if_some_are_masked(desk):
    desk.console_policy("acme", tools={"refund": {"approval": True}}, approval_wait=0)
    await eventually(lambda: desk.gateway.authority.policy("acme").tools)
    await desk.run("A1001", graph="refunding", user="customer-7")
    desk.upstream.script(Say(tools=[("refund", {"order": "ada@example.com"})]))
    tools = [{"type": "function", "function": {"name": "refund"}}]
    assert (await desk.chat(user="customer-8", body={"tools": tools})).status == 403
    text = (await (await desk.signed_in("acme-lead")).get("/console/approvals")).text
    plain, _, masked = text.partition("For customer-8")
    assert "For customer-7" in plain
    assert ("real values" in plain, "real values" in masked) == (False, True)
    assert "Only the tenant's own approvers can see" in (await desk.admin.get("/console/approvals")).text


async def test_what_would_be_held_is_listed_explained_and_shown_in_its_run(desk):
    tools = {"read": {"untrusted": True}, "pay": {"approval": "observe", "targets": ["to"]}}
    desk.console_policy("acme", tools=tools, flow="observe")
    await eventually(lambda: desk.gateway.authority.policy("acme").tools)
    talk = Talk(desk, "Look", run="watched")
    await talk.ask(("read", {}))
    await talk.ask(("pay", {"to": "eve"}))
    await desk.gateway.redactor.flush()
    listing = await desk.admin.get("/console/denials?action=would_hold")
    flow, approval = [(await desk.admin.get(each)).text for each in listing.links("/console/denial?")]
    assert "pay . The rule flow would have held it" in flow
    assert "With approval: true" in approval
    run = (await desk.admin.get("/console/run?tenant=acme&id=watched")).text
    assert "pay (unnamed target in to) would have been held by the rule flow" in run


async def test_a_repeated_tool_call_is_told_once_and_its_waste_names_the_request(desk):
    talk = Talk(desk, "Where is B2009?", run="looping")
    for name, result in *[("track", "in transit")] * 5, ("ask_courier", "delivered"):
        await talk.ask((name, {"order": "B2009"}), result=result)
    await talk.ask()
    await desk.gateway.redactor.flush()
    text = (await desk.admin.get("/console/run?tenant=acme&id=looping")).text.partition("Timeline")[0]
    assert (text.count("Result in transit"), text.count("again, with the same")) == (1, 4)
    assert "Result delivered" in text
    assert "Where is B2009? looping" in (await desk.admin.get("/console/waste")).text


async def test_a_thread_costs_what_its_turns_do_also_where_the_client_keeps_the_history(each_database, desk):
    talk = Talk(desk, "Hello", user="ada")
    await talk.ask()
    talk.messages.append({"role": "user", "content": "And then?"})
    await talk.ask()
    for text in "One", "Two", "Three":
        await desk.chat(text, user="ada", thread="tickets/7 退货")
    await desk.chat("Not hers", user="bo", thread="tickets/7 退货")
    await desk.chat(user="ada", key="globex-key", body={"model": "other"})
    await desk.gateway.redactor.flush()

    text = (await desk.admin.get("/console/users?user=ada&tenant=acme")).text
    assert re.search(
        r"tickets/7 退货 3 turns \$0.000420 One .* Unnamed thread 2 turns \$0.000280 Hello", text
    )
    assert "Not hers" not in text and "refused" not in text
    assert "refused before any call" in (await desk.admin.get("/console/users?user=ada&tenant=globex")).text


@pytest.mark.slow  # drives Chromium
async def test_from_an_end_users_name_to_the_agent_at_fault_which_another_tenant_never_sees(desk, browse):
    async def say(text, user):
        asked = {"graph": "support", "input": text, "thread": f"chat of {user}"}
        return (await desk.request("POST", "/v1/runs", asked, user=user)).json["run_id"]

    await say("Where is A1001?", "customer-7")
    misrouted = await say("订单A1002我想退货，请联系ada@example.com", "customer-7")
    await say("Where is B2?", "customer-8")
    complaint = {"run": misrouted, "score": 0, "comment": "我要退货，不是查物流。电话13800138000"}
    assert (await desk.request("POST", "/v1/feedback", complaint, user="customer-7")).status == 200
    await desk.gateway.redactor.flush()

    page = await browse(credential="acme-viewer")
    await follow(page, "End users")
    await page.get_by_label("End user").fill("customer-7")
    await page.keyboard.press("Enter")
    thread = page.locator(".thread")
    await expect(thread).to_contain_text(re.compile(r"chat of customer-7\s+2 turns\s+\$0.000840"))
    addresses = [page.url]
    await thread.get_by_role("row").filter(has_text="★ 0").get_by_role("link").click()
    await expect(
        page.get_by_role("list", name="Conversation").get_by_role("heading", level=3)
    ).to_contain_text(
        ["customer-7 asked", "supervisor handed off to shipping", "shipping said", "supervisor answered"]
    )
    await expect(page.locator(".verdict")).to_contain_text("我要退货，不是查物流")
    assert not re.search("ada@example.com|13800138000", await page.content())
    addresses.append(page.url)

    await follow(page, "Scores")
    for by, name in ("route", "shipping"), ("agent", "shipping"), ("version", "support"):
        await follow(page, f"By {by}")
        await expect(page.locator(".chooser").get_by_role("row", name=name)).to_contain_text("0.00")
    await expect(page.locator("#low")).to_contain_text("不是查物流")
    addresses.append(page.url)
    await follow(page, "Runs")
    await page.get_by_label("Words").fill("退货")
    await page.get_by_role("button", name="Find runs").click()
    await expect(page.get_by_role("status")).to_contain_text("to the start of the period")
    await expect(page.locator("tbody tr")).to_contain_text([misrouted])
    addresses += [page.url, "/console/users", f"/console/runs?id={misrouted}", "/console/runs?score=low"]
    [(user_id,)] = await desk.table("SELECT user_id FROM records WHERE kind = 'score_updates'")
    addresses += [f"/console/{path}?user={user_id}" for path in ("users", "runs")]

    other = await browse(credential="globex-lead")
    await page.set_viewport_size({"width": 375, "height": 700})
    for address in addresses:
        await page.goto(address)
        assert re.search("customer-7", await page.locator("main").inner_text()), address
        assert await page.evaluate("document.documentElement.scrollWidth") == 375, address
        await other.goto(address)
        assert not re.search(
            "acme|customer-[78]|A100|退货|shipping", await other.locator("body").inner_text()
        ), address


@pytest.mark.slow  # drives Chromium
async def test_the_runs_under_a_row_of_costs_add_up_to_it(desk, browse, upstream, monkeypatch):
    monkeypatch.setattr(runs, "PAGE_RUNS", 2)
    for number, route in enumerate(["a", "b", "a", "a", "b", "a", None, "a"]):
        upstream.answer = Say("Done.", tokens=(101 + 37 * number, 7))
        await desk.chat(run=f"r{number // 2}", agent="clerk", **{"route": route} if route else {})
    costs = {
        row["route"] or "(none)": row for row in (await desk.cli("costs", "--by", "route", "--json")).json
    }

    async def amounts(cells):
        return [Decimal(each.removeprefix("$")) for each in await cells.locator(".amount").all_inner_texts()]

    page = await browse(credential=ADMIN_TOKEN)
    for route, cost in costs.items():
        await page.goto("/console?tenant=acme&agent=clerk")
        row = page.get_by_role("row").filter(has=page.get_by_role("link", name=route, exact=True))
        [above], shares = await amounts(row), []
        await row.get_by_role("link", name=route, exact=True).click()
        while True:
            await expect(page.get_by_role("columnheader", name="Matching cost")).to_be_visible()
            here, (*parts, total) = await amounts(page.locator("tbody")), await amounts(page.locator("tfoot"))
            assert (sum(here), sum(parts)) == (parts[0], total) and total == above
            shares += here
            if not await (older := page.get_by_role("link", name="Older")).count():
                break
            await page.goto(await older.get_attribute("href"))
        assert sum(shares) == above == Decimal(str(cost["cost_usd"])), route


@pytest.mark.slow  # drives Chromium
async def test_a_hop_shows_a_message_that_was_sent_twice(desk, browse):
    talk = Talk(desk, "Are you there?", tools=[], run="twice")
    await talk.ask()
    talk.messages.append({"role": "user", "content": "Are you there?"})
    await talk.ask()
    await desk.chat("Are you there?", run="twice")
    await desk.gateway.redactor.flush()

    page = await browse("/console/run?tenant=acme&id=twice", credential=ADMIN_TOKEN)
    await expect(page.locator(".transcript").get_by_text("Are you there?")).to_have_count(3)
    for hop in await page.locator(".waterfall details").all():
        await hop.locator("summary").click()
        await expect(hop.get_by_text("Are you there?")).to_have_count(1)
    await page.get_by_role("link", name="that it sent again").click()
    await expect(page.locator(".waterfall details[open] .said p")).to_have_text(
        ["Lead.", "Are you there?", "Done.", "Are you there?", "Done."]
    )


@pytest.mark.slow  # drives Chromium
async def test_an_id_finds_its_run_whatever_the_filters_and_leaves_them_working(desk, browse):
    await desk.run("Where is A1?", run="wanted")
    await desk.run("Where is my globe?", "globex", run="other")
    page = await browse("/console/runs?tenant=globex&status=failed&period=last-month", credential=ADMIN_TOKEN)
    await page.get_by_label("Run id").fill(" wanted ")
    await page.keyboard.press("Enter")
    await expect(page.locator("tbody tr")).to_contain_text(["Where is A1?"])

    await page.goto("/console/runs?id=wanted&tenant=globex&status=failed")
    await expect(page.locator("tbody tr")).to_contain_text(["acme"])
    await expect(page.get_by_label("Status")).to_have_count(0)
    await follow(page, "Back to the list")
    await page.get_by_label("Status").select_option("done")
    await page.get_by_role("button", name="Find runs").click()
    await expect(page.locator("tbody tr")).to_have_text([re.compile("Where is my globe?")])


async def test_odd_text_in_a_run_is_shown_and_searched_as_text(desk):
    planted, talk = (
        "<img src=x id=planted>",
        Talk(desk, "Look", run="odd", user="a/b?c=%2F <i>", thread="<b>"),
    )
    nested = ["[" * depth + '"deep"' + "]" * depth for depth in (300, 960, 5000)]
    for result in *nested, '{"cut": "off', '["\\ud83d", 1e999]', json.dumps({planted: planted}), "":
        await talk.ask(("look", {"for": result[:20]}), result=result)
    await talk.ask(answer=Say(f"{planted} \u202e"))
    await desk.request("POST", "/v1/feedback", {"run": "odd", "score": 0, "comment": planted})
    assert (await listed(desk, "words=deep"))[0] == (await listed(desk, "words=planted"))[0] == ["odd"]
    user = urlencode({"user": "a/b?c=%2F <i>"})
    for address in "run?tenant=acme&id=odd", "runs?words=<img", f"users?{user}", "users", "scores":
        page = await desk.admin.get(f"/console/{address}")
        assert (page.status, "a/b?c=%2F <i>" in page.text) == (200, True), address
        assert all(each.get("id") != "planted" for _, each in page.elements), address
