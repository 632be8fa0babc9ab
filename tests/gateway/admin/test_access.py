import pytest

from sluiceway.gateway.admin.console import viewers
from tests.support.site import ADMIN_TOKEN, eventually, key_entry

SECTIONS = ["/console", "/console/runs", "/console/approvals", "/console/routing", "/console/denials"]
PAGES = [*SECTIONS, "/console/costs.csv", "/console/run?tenant=acme&id=r1"]


async def test_pages_need_the_admin_token_or_a_console_key(desk):
    await desk.chat(run="r1")
    for credential, status in (None, 401), ("wrong", 401), ("acme-ops", 401), ("acme-viewer", 200):
        visitor = desk.visitor(**desk.headers(credential))
        assert [(await visitor.get(page)).status for page in PAGES] == [status] * len(PAGES)
    assert [(await desk.admin.get(page)).status for page in PAGES] == [200] * len(PAGES)
    assert (await desk.visitor().get("/console/invented")).status == 401
    assert (await desk.admin.get("/console/invented")).status == 404


async def test_no_admin_token_admits_nobody_as_admin(site):
    site.configure(admin_token=None)
    await site.start()
    for address in "/console", "/console/login?token=", "/console/login?token=None":
        assert (await site.request("GET", address, key=None)).status == 401


@pytest.mark.parametrize(
    ("asked", "page"), [("/console/waste", "/console/waste"), ("//elsewhere", "/console")]
)
async def test_the_link_leads_on_only_to_a_page_of_the_console(desk, asked, page):
    reply = await desk.visitor().get(f"/console/login?token={ADMIN_TOKEN}&next={asked}")
    assert (reply.status, reply.headers["location"]) == (303, page)


async def test_the_link_signs_in_and_takes_the_token_out_of_the_address(desk):
    visitor = desk.visitor()
    reply = await visitor.get(f"/console/login?token={ADMIN_TOKEN}")
    assert (reply.status, reply.headers["location"]) == (303, "/console")
    assert {"HttpOnly", "SameSite=lax", "Path=/console"} <= set(reply.headers["set-cookie"].split("; "))
    assert "Secure" not in reply.headers["set-cookie"]
    assert (await visitor.get("/console")).status == 200
    behind_tls = await desk.visitor(**{"x-forwarded-proto": "https"}).get(
        f"/console/login?token={ADMIN_TOKEN}"
    )
    assert "Secure" in behind_tls.headers["set-cookie"]

    for token in "wrong", "acme-lead":
        reply = await desk.visitor().get(f"/console/login?token={token}")
        assert (reply.status, reply.headers["location"]) == (303, "/console/login?refused=1")
        assert "set-cookie" not in reply.headers


async def test_signing_in_returns_to_the_page_asked_for_and_never_leaves_the_console(desk):
    form = await desk.visitor().get("/console/runs?status=failed&agent=客服")
    [asked] = [each["value"] for _, each in form.elements if each.get("name") == "next"]
    assert asked == "/console/runs?status=failed&agent=%E5%AE%A2%E6%9C%8D"
    outside = ["//example.com", "https://example.com/console", "/console/../v1", "/console?a=\r\nb: c"]
    for given, reached in [(asked, asked), *((each, "/console") for each in outside)]:
        reply = await desk.visitor().post("/console/login", credential=" acme-lead\n", next=given)
        assert reply.headers["location"] == reached
    refused = await desk.visitor().post("/console/login", credential="acme-key")
    assert refused.status == 401
    assert "acme-key" not in refused.html


async def test_a_session_ends_with_its_rights(desk):
    lead, viewer, other, admin = [
        await desk.signed_in(each) for each in ("acme-lead", "acme-viewer", "globex-lead", ADMIN_TOKEN)
    ]
    desk.console_policy("acme", keys=[key_entry("acme-lead", console=True, expires="2020-01-01")])
    desk.console_policy("globex", keys=[key_entry("globex-lead", approver=True)])
    desk.configure(admin_token="another-admin-token")

    async def all_are_out():
        return {(await each.get("/console/approvals")).status for each in (lead, viewer, other, admin)} == {
            401
        }

    await eventually(all_are_out)


async def test_an_old_or_altered_cookie_is_no_session(desk, monkeypatch):
    cookie = (await desk.signed_in("acme-lead")).headers["cookie"]
    altered = cookie[:60] + ("A" if cookie[60] != "A" else "B") + cookie[61:]
    for each in altered, cookie[:-30], cookie[:24], "sluiceway_console=é", "sluiceway_console=A":
        assert (await desk.visitor(cookie=each).get("/console")).status == 401
    monkeypatch.setattr(viewers, "SESSION_SECONDS", 0)
    late = desk.visitor()
    assert (await late.post("/console/login", credential="acme-lead")).status == 303
    assert len(late.headers["cookie"]) == len(cookie)
    assert (await late.get("/console")).status == 401


async def test_a_change_needs_the_sessions_own_form(desk):
    run = await desk.run("refund A1")
    lead, other = await desk.signed_in("acme-lead"), await desk.signed_in("acme-lead")
    decision = {"tenant": "acme", "run": run["id"], "id": run["approvals"][0]["id"], "verdict": "approved"}
    for address, fields in [
        ("/console/approvals", decision),
        (f"/console/run?tenant=acme&id={run['id']}", {"expected": "shipping"}),
        ("/console/logout", {}),
    ]:
        attempts = [
            await lead.post(address, csrf="", **fields),
            await lead.post(address, csrf=other.csrf, **fields),
            await lead.post(address, {"sec-fetch-site": "same-site"}, **fields),
            *([await desk.admin.post(address, **fields)] if fields else []),
        ]
        assert {each.status for each in attempts} == {403}
    assert (await desk.request("GET", f"/v1/runs/{run['id']}")).json["status"] == "waiting"
    assert await desk.sql("FROM labels") == []
    foreign = await desk.visitor().post(
        "/console/login", {"sec-fetch-site": "cross-site"}, credential="acme-lead"
    )
    assert foreign.status == 403


async def test_a_tenant_sees_nothing_of_another(desk):
    run = await desk.run("refund the 独角兽", run="shared-id")
    await desk.chat(agent="secret-agent", run="only-acme")
    await desk.request("POST", "/v1/feedback", {"run": "shared-id", "expected": ["secret-member"]})
    desk.console_policy("acme", allow={})
    await eventually(lambda: not desk.gateway.authority.policy("acme").allow.models)
    assert (await desk.chat(body={"model": "secret-model"})).status == 403
    await desk.run("where is it", "globex", run="shared-id")
    await desk.request(
        "POST", "/v1/feedback", {"run": "shared-id", "expected": ["refunds"]}, key="globex-key"
    )

    secrets = ["acme", "独角兽", "secret-agent", "secret-member", "secret-model", "only-acme"]
    globex = await desk.signed_in("globex-lead")
    pages = [*SECTIONS, "/console?by=agent", "/console/costs.csv", "/console/runs?id=shared-id"]
    admins = "".join([(await desk.admin.get(page)).html for page in pages])
    assert [each for each in secrets if each in admins] == secrets
    for page in [*pages, "/console/run?id=shared-id"]:
        seen = await globex.get(page)
        assert (seen.status, [each for each in secrets if each in seen.html]) == (200, [])

    for page in [*SECTIONS, "/console/costs.csv", "/console/run"]:
        theirs, invented = [
            await globex.get(f"{page}?id=only-acme&tenant={each}") for each in ("acme", "nobody")
        ]
        assert (theirs.status, theirs.html) == (404, invented.html)
    for tenant in "acme", "globex":
        decision = {
            "tenant": tenant,
            "run": run["id"],
            "id": run["approvals"][0]["id"],
            "verdict": "approved",
        }
        assert (await globex.post("/console/approvals", **decision)).status == 404
        assert (await globex.post(f"/console/run?tenant={tenant}&id=only-acme", expected="x")).status == 404


@pytest.mark.parametrize(("credential", "name"), [("acme-lead", "acme-lead"), (ADMIN_TOKEN, "admin_token")])
async def test_only_an_approver_decides_and_the_audit_log_names_them(desk, credential, name):
    run = await desk.run("refund A1")
    decision = {"tenant": "acme", "run": run["id"], "id": run["approvals"][0]["id"]}
    viewer, approver = await desk.signed_in("acme-viewer"), await desk.signed_in(credential)
    assert 'value="approved"' not in (await viewer.get("/console/approvals")).html
    assert (await viewer.post("/console/approvals", verdict="approved", **decision)).status == 403
    assert (await approver.post("/console/approvals", verdict="rejected", **decision)).status == 303
    late = await approver.post("/console/approvals", verdict="approved", **decision)
    assert (late.status, "It is rejected." in late.text) == (409, True)
    audited = await desk.sql(
        "SELECT action, key FROM audit WHERE action IN ('denied', 'rejected') ORDER BY seq"
    )
    assert audited == [{"action": "denied", "key": "acme-viewer"}, {"action": "rejected", "key": name}]


async def test_an_approver_is_warned_that_the_model_reads_a_rejections_note(desk, upstream):
    run, approver = await desk.run("refund A1"), await desk.signed_in("acme-lead")
    assert "may repeat it to the customer" in (await approver.get("/console/approvals")).text
    decision = {"tenant": "acme", "run": run["id"], "id": run["approvals"][0]["id"]}
    await approver.post("/console/approvals", verdict="rejected", note="Too late", **decision)
    await eventually(lambda: b"They said: Too late" in upstream.requests[-1].raw)


async def test_every_answer_carries_the_content_policy_and_is_not_cached(desk):
    answers = [await desk.admin.get(page) for page in (*SECTIONS, "/console/costs.csv", "/console/invented")]
    for answer in *answers, await desk.visitor().get("/console"):
        policy = answer.headers["content-security-policy"]
        assert policy.startswith("default-src 'none';")
        assert "frame-ancestors 'none'" in policy
        assert {each for rule in policy.split(";") for each in rule.split()[1:]} == {"'none'", "'self'"}
        assert answer.headers["cache-control"] == "no-store"
