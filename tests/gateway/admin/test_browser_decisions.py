import asyncio

import pytest
from playwright.async_api import expect

from tests.support.browser import follow, sign_in
from tests.support.site import ADMIN_TOKEN

pytestmark = pytest.mark.slow  # drives Chromium
DECIDED = "SELECT run_id FROM audit WHERE action IN ('approved', 'rejected')"


async def middle_of(locator):
    box = await locator.bounding_box()
    return box["x"] + box["width"] / 2, box["y"] + box["height"] / 2


@pytest.mark.parametrize("is_slow", [False, True])
async def test_a_double_click_decides_one_refund_and_the_notice_names_it(desk, browse, is_slow):
    for order in "A1", "A2", "A3":
        await desk.run(order, graph="refunding", run=order)
    page = await browse("/console/approvals", credential="acme-lead")
    approve = page.get_by_role("button", name="Approve").first
    if is_slow:  # its second half comes after the page has changed, and lands on the next card's button
        await approve.click()
        await page.wait_for_url("**decided=**")
        await page.mouse.move(*await middle_of(approve))
        await page.mouse.down(click_count=2)
        await page.mouse.up(click_count=2)
        await approve.click(trial=True)  # waits until buttons work again
        await page.mouse.down(click_count=3)
        await page.mouse.up(click_count=3)
    else:
        await page.mouse.dblclick(*await middle_of(approve))

    await expect(page.get_by_role("status")).to_contain_text("Approved: Run refund?")
    await expect(page.get_by_role("status")).to_contain_text("order A1")
    await page.reload()
    await expect(page.get_by_role("article")).to_have_count(2)
    assert await desk.sql(DECIDED) == [{"run_id": "A1"}]


async def test_without_scripts_no_button_can_be_hit_just_after_a_decision(desk, browse):
    for order in "A1", "A2":
        await desk.run(order, graph="refunding")
    page = await browse("/console/approvals", credential="acme-lead")
    await page.route("**/console.js*", lambda sent: sent.fulfill(body="", content_type="text/javascript"))
    await page.reload()
    await page.get_by_text("Correct the arguments").first.click()
    await page.get_by_label("amount").first.press("Enter")
    await page.get_by_role("button", name="Reject").first.click()
    await expect(page.get_by_role("status")).to_contain_text("Rejected")

    # The clock is held, so that the test does not depend on how quickly it gets here.
    tools = await page.context.new_cdp_session(page)
    await tools.send("Animation.setPlaybackRate", {"playbackRate": 0})
    await page.reload()
    await page.mouse.click(*await middle_of(page.get_by_role("button", name="Approve")))
    await page.reload()
    await expect(page.get_by_role("article")).to_have_count(1)


async def test_the_newest_of_many_approvals_is_decided_from_the_list_and_from_its_run(desk, browse):
    for at in range(53):
        await desk.run(f"order-{at}.", graph="refunding", run=f"r{at}")
    page = await browse("/console/approvals", credential="acme-lead")
    await expect(page.get_by_role("navigation", name="Pages")).to_contain_text("1–50 of 53")
    await follow(page, "Next")
    await page.get_by_role("article").filter(has_text="order-51.").get_by_text("Approve").click()
    await expect(page.get_by_role("status")).to_contain_text("order-51.")
    await expect(page.get_by_role("navigation", name="Pages")).to_contain_text("51–52 of 52")

    await follow(page, "Newest first")
    await expect(page.get_by_role("article").first).to_contain_text("order-52.")
    await page.get_by_role("link", name="See the run").first.click()
    await page.get_by_role("button", name="Reject").click()
    await expect(page.get_by_role("status")).to_contain_text("Rejected")
    assert await desk.sql(f"{DECIDED} ORDER BY seq") == [{"run_id": "r51"}, {"run_id": "r52"}]


async def test_a_decision_sent_after_the_sign_in_ended_says_so_and_comes_back_as_typed(desk, browse):
    run = await desk.run("A1", graph="refunding")
    page = await browse("/console/approvals", credential="acme-lead")
    await page.get_by_text("Correct the arguments").click()
    await page.get_by_label("amount").fill("50")
    await page.context.clear_cookies()  # as a browser does when the cookie expires

    await page.get_by_role("button", name="Approve").click()

    await expect(page.get_by_role("alert")).to_contain_text("sign-in had ended, so nothing was decided")
    await sign_in(page, "acme-lead")
    await expect(page.get_by_role("alert")).to_contain_text("was not saved")
    await expect(page.get_by_label("amount")).to_have_value("50")
    assert (await desk.sql(DECIDED), await page.evaluate("sessionStorage.length")) == ([], 0)
    await page.get_by_role("button", name="Approve").click()
    await expect(page.get_by_role("status")).to_contain_text("amount 50")
    assert (await desk.request("GET", f"/v1/runs/{run['id']}?wait=true")).json["output"] == "A1: 50.0"


async def test_a_label_typed_in_a_tab_of_an_earlier_sign_in_comes_back_as_typed(desk, browse):
    await desk.run("Where is A1?", run="r1")
    page = await browse("/console/run?tenant=acme&id=r1", credential=ADMIN_TOKEN)
    await page.get_by_label("Expected hop 2").fill("refunds")
    await page.get_by_label("Expected hop 3").fill("shipping")
    other_tab = await page.context.new_page()
    await other_tab.goto("/console/login")
    await sign_in(other_tab, ADMIN_TOKEN)

    await page.get_by_role("button", name="Save label").click()

    await expect(page.get_by_role("alert")).to_contain_text("Nothing was saved")
    await follow(page, "Back to the form")
    await expect(page.get_by_label("Expected hop 3")).to_have_value("shipping")
    await page.get_by_role("button", name="Save label").click()
    await expect(page.get_by_role("status")).to_contain_text("saved")
    assert await desk.sql("SELECT expected FROM labels") == [
        {"expected": ["shipping", "refunds", "shipping"]}
    ]


async def test_signing_out_ends_the_session_for_a_copy_of_its_cookie_and_for_no_other(desk, browse):
    page, other = await asyncio.gather(browse(credential="acme-lead"), browse(credential="acme-lead"))
    copy = await browse()
    await copy.context.add_cookies(await page.context.cookies())
    assert (await copy.reload()).status == 200

    await page.get_by_role("button", name="Sign out").click()

    await expect(page.get_by_role("heading", name="Sign in")).to_be_visible()
    assert [(await each.reload()).status for each in (copy, other)] == [401, 200]
    await expect(copy.get_by_role("alert")).to_have_text("Your sign-in has ended.")


async def test_an_answer_is_typed_in_chinese_after_signing_in_over_a_stale_cookie(desk, browse):
    run = await desk.run("hello", graph="asking")
    page = await browse()
    await page.context.add_cookies([{"name": "sluiceway_console", "value": "stale", "url": f"{desk.url}/"}])
    await page.goto("/console/approvals")
    await sign_in(page, "acme-lead")
    await page.get_by_label("Answer").focus()
    tools = await page.context.new_cdp_session(page)
    await tools.send("Input.imeSetComposition", {"text": "yi", "selectionStart": 2, "selectionEnd": 2})
    await tools.send(
        "Input.dispatchKeyEvent", {"type": "rawKeyDown", "key": "Enter", "windowsVirtualKeyCode": 229}
    )
    await tools.send("Input.insertText", {"text": "一〇四二"})
    await page.keyboard.press("Enter")
    await expect(page.get_by_role("status")).to_contain_text("Answered: Which order?")
    assert (await desk.request("GET", f"/v1/runs/{run['id']}?wait=true")).json["output"] == "Order 一〇四二"


async def test_a_refused_correction_leads_back_to_the_form_as_typed(desk, browse):
    await desk.run("A1", graph="refunding")
    page = await browse("/console/approvals", credential="acme-lead")
    await page.get_by_text("Correct the arguments").click()
    await page.get_by_label("amount").fill("half")
    await page.get_by_role("button", name="Approve").click()
    await expect(page.get_by_role("alert")).to_contain_text("amount")
    await page.get_by_role("button", name="Back to the form").click()
    await expect(page.get_by_label("amount")).to_have_value("half")
    await expect(page.get_by_label("amount")).to_be_visible()
