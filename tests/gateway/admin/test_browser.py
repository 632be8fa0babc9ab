import re
from pathlib import Path

import pytest
from oidc_provider_mock import User, run_server_in_thread
from playwright.async_api import expect

from sluiceway.gateway.admin.console.sections import SECTIONS
from tests.support.browser import follow, sign_in
from tests.support.site import ADMIN_TOKEN, eventually


@pytest.mark.slow  # drives Chromium
async def test_from_a_tenant_to_a_run_a_label_and_a_refund_which_another_tenant_never_sees(desk, browse):
    parcel = await desk.run("订单A1002我想退货，请联系ada@example.com")
    refund = await desk.run("Please refund order A1001.")
    await desk.run("Where is my globe?", "globex")

    page = await browse()
    await sign_in(page, ADMIN_TOKEN)
    assert await page.evaluate("document.cookie") == ""
    await expect(page.get_by_role("row", name="acme")).to_contain_text("$0.00056")
    await follow(page, "acme")
    await follow(page, "shipping")
    await expect(page.get_by_role("heading", name="by route")).to_be_visible()
    await page.get_by_text("Export CSV").click()
    async with page.expect_download() as download:
        await page.get_by_role("link", name="Chargeback").click()
    [_, row] = Path(await (await download.value).path()).read_text("utf-8-sig").splitlines()
    assert row.endswith(",acme,shipping,shipping,small-1,1,100,0,20,0.00014,0,0,0.00014,USD")
    await page.get_by_role("table").get_by_role("link", name="shipping", exact=True).click()
    await page.get_by_role("link", name="订单A1002我想退货").click()
    await expect(page.get_by_role("heading", level=1)).to_contain_text(parcel["id"])
    await page.locator("summary", has_text="small-1").nth(1).click()
    await expect(page.get_by_text("Answer briefly.")).to_be_visible()
    assert "ada@example.com" not in await page.content()

    await page.get_by_label("Expected hop 1").fill("refunds")
    await page.get_by_role("button", name="Save label").click()
    await expect(page.get_by_text("not as labelled")).to_be_visible()
    assert await desk.sql("SELECT run_id, expected FROM labels") == [
        {"run_id": parcel["id"], "expected": ["refunds"]}
    ]
    run_address = page.url
    await follow(page, "Routing")
    await expect(page.get_by_title("Expected refunds, chose shipping")).to_have_text("1")

    other = await browse()
    await sign_in(other, "globex-lead")
    for section, shows in {
        "Runs": "Where is my globe?",
        "Approvals": "Nothing is waiting",
        "Routing": "No labelled runs",
        "Costs": "$0.000420",
    }.items():
        await follow(other, section)
        await expect(other.get_by_role("main")).to_contain_text(shows)
        assert not re.search("acme|A100", await other.content())
    assert (await other.goto(run_address)).status == 404

    await page.get_by_role("link", name="Approvals").click()
    await expect(page.get_by_role("article")).to_contain_text("Please refund order A1001.")
    await page.get_by_role("button", name="Approve").click()
    await expect(page.get_by_role("status")).to_contain_text("Approved")
    ended = (await desk.request("GET", f"/v1/runs/{refund['id']}?wait=true")).json
    assert (ended["status"], ended["route"]) == ("done", ["refunds"])
    assert await desk.sql("SELECT key FROM audit WHERE action = 'approved'") == [{"key": "admin_token"}]

    await page.get_by_role("button", name="Sign out").click()
    await expect(page.get_by_role("heading", name="Sign in")).to_be_visible()
    assert (await page.goto("/console")).status == 401


@pytest.mark.slow  # drives Chromium
async def test_the_keyboard_alone_labels_a_run_and_a_phone_needs_no_sideways_scrolling(desk, browse):
    await desk.run("refund " + "很长的名字" * 40, run="r" * 200)
    await desk.chat(body={"model": "m" * 200}, key="globex-key")
    await desk.run("Where is A1?", run="latest")
    page = await browse(f"/console/login?token={ADMIN_TOKEN}")
    assert page.url == f"{desk.url}/console"

    async def press(*keys, opens):
        for key in keys:
            await page.keyboard.press(key)
        await page.wait_for_url(re.compile(opens))

    await press("g", "r", opens="/runs$")
    await press("j", "j", "k", "Enter", opens="id=latest$")
    await page.keyboard.press("e")
    await expect(page.get_by_text("Answer briefly.")).to_be_visible()
    await press(*"lgr", "Tab", "j", "Enter", opens="id=latest$")
    await page.get_by_role("button", name="Save it as I typed it").press("Enter")
    await page.wait_for_url(re.compile("done=labelled"))
    assert await desk.sql("SELECT expected FROM labels") == [{"expected": ["gr", "j"]}]

    await press("/", opens="#find$")
    await expect(page.get_by_label("Run id")).to_be_focused()

    await page.set_viewport_size({"width": 375, "height": 700})
    for address in *(each.path for each in SECTIONS.values()), f"/run?tenant=acme&id={'r' * 200}":
        await page.goto(f"/console{address}")
        assert await page.evaluate("document.documentElement.scrollWidth") == 375, address
        for name in SECTIONS:
            await expect(page.get_by_label("Sections").get_by_text(name)).to_be_in_viewport(ratio=1)


@pytest.fixture
def issuer(site):
    """A real OIDC server, on another site than the gateway as far as cookies go."""
    people = [
        User(sub=name, claims={"email": f"{name}@corp.example", "email_verified": True, "groups": [group]})
        for name, group in (("ada", "acme-leads"), ("bo", "globex-leads"), ("cy", "interns"))
    ]
    with run_server_in_thread(require_nonce=True, user_claims=people) as server:
        url = f"http://localhost:{server.server_port}"
        site.configure(oidc={"issuer": url, "client_id": "sluiceway", "client_secret": "secret"})
        yield url


@pytest.mark.slow  # drives Chromium
async def test_a_person_signs_in_through_oidc_and_approves_a_refund(issuer, desk, browse):
    for tenant in ("acme", "globex"):
        desk.console_policy(tenant, people=[{"group": f"{tenant}-leads", "approver": True, "console": True}])
    await eventually(lambda: all(desk.gateway.authority.policy(each).people for each in ("acme", "globex")))
    refund = await desk.run("Please refund order A1001.")

    async def signed_in(name):
        page = await browse("/console/approvals", issuer)
        await follow(page, "Continue with single sign-on")
        await page.get_by_role("button", name=name, exact=True).click()
        return page

    await expect((await signed_in("cy")).get_by_role("alert")).to_contain_text("No entry in `people`")
    other = await signed_in("bo")
    await expect(other.get_by_role("main")).to_contain_text("Nothing is waiting")
    assert (await other.goto(f"/console/run?tenant=acme&id={refund['id']}")).status == 404

    page = await signed_in("ada")
    await expect(page.get_by_role("article")).to_contain_text("Please refund order A1001.")
    await page.get_by_role("button", name="Approve").click()
    await expect(page.get_by_role("status")).to_contain_text("Approved")
    assert (await desk.request("GET", f"/v1/runs/{refund['id']}?wait=true")).json["status"] == "done"
    assert await desk.sql("SELECT key FROM audit WHERE action = 'approved'") == [{"key": "ada@corp.example"}]
