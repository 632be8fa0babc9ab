import csv
import io
import json
import shlex
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from pathlib import Path

import pytest
from playwright.async_api import expect

from sluiceway.evals.scoring.routes import score_routes
from sluiceway.store.records.base import append, now
from sluiceway.store.records.calls import Call
from tests.policy.commands import command
from tests.support.browser import follow
from tests.support.site import ADMIN_TOKEN, eventually

pytestmark = pytest.mark.slow  # drives Chromium
PHONE = {"width": 390, "height": 800}


async def record_costs(desk, *costs):
    same = {"tenant": "acme", "status": 200, "input_tokens": 10, "started_at": now()}
    calls = [
        Call(call_id=f"c{at}", run_id=f"r{at}", cost_usd=Decimal(cost), **same | fields)
        for at, (cost, fields) in enumerate(costs)
    ]
    await desk.gateway.store.db.write(lambda tx: append(tx, calls))


async def shown_amounts(page):
    """The rows of the table, and its total."""
    await expect(page.get_by_role("row", name="Total")).to_be_visible()
    *rows, total = [
        Decimal(each[1:].replace(",", "")) for each in await page.locator("td .amount").all_inner_texts()
    ]
    return rows, total


async def test_each_level_of_costs_sums_to_the_row_above_and_equals_the_command(desk, browse):
    await record_costs(
        desk,
        ("1234.56789", {"agent": "客服", "route": "退款"}),
        ("0.00444444", {"agent": "客服", "route": "shipping"}),
        ("0.00444444", {"agent": "客服"}),
        ("7", {"tenant": "globex"}),
        *(("0.0049", {"agent": f"agent-{at}"}) for at in range(60)),
    )
    page, above, commands = await browse(credential=ADMIN_TOKEN), None, {}
    for name in "acme", "客服", None:
        rows, total = await shown_amounts(page)
        assert (sum(rows), above or total) == (total, total)
        commands[await page.locator("footer code").inner_text()] = above = rows[0]
        if name:
            await page.get_by_role("table").get_by_role("link", name=name, exact=True).click()
            await expect(page.get_by_role("navigation", name="Drill-down")).to_contain_text(name)
    await desk.stop()
    for text, first in commands.items():
        printed = json.loads((await command(desk, *shlex.split(text)[1:], "--json")).out)
        assert Decimal(str(printed[0]["cost_usd"])) == first


async def test_a_tenant_whose_day_has_turned_sums_to_its_row_among_all_tenants(desk, browse, monkeypatch):
    desk.console_policy("acme", billing={"timezone": "Asia/Shanghai"})
    await eventually(lambda: desk.gateway.authority.policy("acme").billing)
    evening = datetime(2027, 1, 31, 20, tzinfo=UTC)
    monkeypatch.setattr("sluiceway.gateway.admin.console.visits.now", lambda: evening)
    await record_costs(desk, ("3", {"started_at": evening.replace(day=15)}))
    page = await browse("/console?period=month", credential=ADMIN_TOKEN)
    await page.get_by_role("table").get_by_role("link", name="acme", exact=True).click()
    await page.wait_for_url("**tenant=acme**")
    assert await shown_amounts(page) == ([3], 3)


async def test_an_export_states_its_filters_and_no_two_share_a_name(desk, browse):
    await record_costs(desk, ("1", {"agent": "客服"}), ("2", {"agent": "other"}), ("4", {"tenant": "globex"}))

    async def export(page, kind):
        await page.get_by_text("Export CSV").click()
        said = await page.locator(".menu[open] p").inner_text()
        async with page.expect_download() as download:
            await page.get_by_role("link", name=kind).click()
        await page.keyboard.press("Escape")
        file = await download.value
        text = Path(await file.path()).read_text("utf-8-sig")
        return said, file.suggested_filename, list(csv.DictReader(io.StringIO(text)))

    page = await browse("/console?tenant=acme&agent=客服&period=7d", credential=ADMIN_TOKEN)
    said, name, [row] = await export(page, "Totals")
    assert said == "Only tenant acme, agent 客服\nLast 7 days"
    assert name.startswith("costs-tenant-acme-") and name.endswith("-agent-客服-by-tenant.csv")
    assert (row["tenant"], row["agent"], row["cost_usd"]) == ("acme", "客服", "1")
    names = {name, (await export(page, "Daily"))[1]}
    for credential in ADMIN_TOKEN, "acme-viewer", "globex-viewer":
        names.add((await export(await browse(credential=credential), "Totals"))[1])
    assert len(names) == 5


async def test_a_mistyped_label_is_caught_and_a_label_can_be_removed(desk, browse):
    await desk.run("Where is A1?", run="r1")
    page = await browse("/console/run?id=r1", credential="acme-viewer")

    async def save(name):
        await page.get_by_label("Expected hop 1").fill(name)
        await page.get_by_role("button", name="Save label").click()

    await save("refnds")
    await expect(page.get_by_role("alert")).to_contain_text("Did you mean refunds?")  # no run has gone there
    assert await desk.sql("FROM labels") == []
    await page.get_by_role("button", name="Save label").click()
    await expect(page.get_by_role("status")).to_contain_text("saved")
    assert await desk.sql("SELECT expected FROM labels") == [{"expected": ["refunds"]}]

    await save("人工")
    await page.get_by_role("button", name="Save it as I typed it").click()
    await expect(page.get_by_label("Expected hop 1")).to_have_value("人工")
    assert (await score_routes(desk.gateway.store)).scored == 1

    await page.get_by_role("button", name="Remove label").click()
    await expect(page.get_by_role("status")).to_contain_text("removed")
    assert (await desk.sql("FROM labels"), (await score_routes(desk.gateway.store)).scored) == ([], 0)
    await follow(page, "Routing")
    await expect(page.get_by_role("main")).to_contain_text("No labelled runs")


async def test_a_cell_of_the_matrix_lists_all_of_its_runs(desk, browse):
    async def label(run, expected):
        await desk.run(f"Where is {run}?", run=run)
        await desk.request("POST", "/v1/feedback", {"run": run, "expected": [expected]})

    for at in range(23):
        await label(f"many-{at}", "refunds")
    for at in range(26):  # more names than the matrix has rows
        await label(f"rare-{at}", f"member-{at}")
    page = await browse("/console/routing", credential="acme-viewer")
    listed = page.locator("#examples .row-link .id")

    await page.get_by_title("Expected refunds, chose shipping").click()
    await expect(page.get_by_role("heading", name="23 runs that expected refunds")).to_be_visible()
    first = await listed.all_inner_texts()
    await follow(page, "Next")
    await expect(listed).to_have_count(3)
    assert {*first, *await listed.all_inner_texts()} == {f"many-{at}" for at in range(23)}

    others = page.get_by_title("others), chose shipping")
    count = int(await others.inner_text())
    await others.click()
    await expect(listed).to_have_count(count)
    assert all(each.startswith("rare-") for each in await listed.all_inner_texts())


async def test_a_denial_says_why_and_leads_on_even_on_a_phone(desk, browse):
    await desk.chat(key="globex-key", run="begun")
    for run in "begun", "never-begun":
        await desk.chat(body={"model": f"big-{run}"}, key="globex-key", run=run)
    page = await browse("/console/denials", credential=ADMIN_TOKEN, viewport=PHONE)
    row = page.get_by_role("row").filter(has_text="big-never-begun")
    await row.scroll_into_view_if_needed()
    for part in row.get_by_text("globex", exact=True), row.locator("time"):
        await expect(part).to_be_in_viewport(ratio=1)

    await follow(page, "models:big-never-begun")
    for words in "asked to use the model big-never-begun", "allow.models", "fast", "No run is on record":
        await expect(page.get_by_role("main")).to_contain_text(words)
    await expect(page.get_by_role("link", name="See the run")).to_have_count(0)
    assert (await (await desk.signed_in("acme-lead")).get(page.url.removeprefix(desk.url))).status == 404

    await follow(page, "Denials by this rule")
    await follow(page, "models:big-begun")
    await follow(page, "See the run")
    await expect(page.get_by_role("heading", level=1)).to_contain_text("begun")


async def test_single_days_sum_to_their_range_in_a_zone_of_half_hours_whatever_the_browsers_zone(
    desk, browse
):
    desk.console_policy("acme", billing={"timezone": "Asia/Kolkata"})
    await eventually(lambda: desk.gateway.authority.policy("acme").billing)
    midnight = datetime(2026, 5, 10, 18, 30, tzinfo=UTC)
    moments = {"1": midnight - timedelta(minutes=1), "2": midnight, "4": midnight + timedelta(hours=23.9)}
    await record_costs(
        desk, *((cost, {"started_at": at, "utc_offset_minutes": 330}) for cost, at in moments.items())
    )
    page = await browse(credential="acme-viewer", timezone_id="America/Los_Angeles")
    for first, last, total in (10, 10, 1), (11, 11, 6), (10, 11, 7):
        await page.goto(f"/console?from=2026-05-{first}&to=2026-05-{last}")
        assert await shown_amounts(page) == ([total], total)
