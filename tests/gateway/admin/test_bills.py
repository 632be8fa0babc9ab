"""Charges in a tenant's currency, and its own people's view of them. Each call costs $0.002."""

import csv
import io
from datetime import UTC, date, datetime
from decimal import Decimal
from zoneinfo import ZoneInfo

import pytest

from sluiceway.evals.costs import cost_rows
from sluiceway.evals.periods import month
from sluiceway.gateway.admin.console import charts
from sluiceway.policy.model import Policy
from sluiceway.policy.yaml_files import Document
from sluiceway.store.errors import SluicewayError
from tests.support.admin import admin
from tests.support.bills import CALL, YUAN, call, serve, set_policy
from tests.support.site import ADMIN_TOKEN, key_entry
from tests.support.upstream import Raw, Say, chunk, json_reply

VIEWER = [key_entry("acme-viewer", console=True)]


async def bill(site, *by, **period):
    rows = await cost_rows(site.gateway.store, by, **period)
    return sorted((*(row[name] for name in by), row["currency"], row["charge"]) for row in rows)


async def test_a_new_rate_leaves_old_charges_as_they_were_and_currencies_are_never_added(site):
    await serve(site, billing=YUAN)
    await call(site, run="r1")
    await set_policy(site, billing=YUAN | {"rate": 7, "markup": 0})
    await call(site, run="r1")
    await call(site, run="r2")
    await set_policy(site, billing={"currency": "JPY", "rate": 150})
    await call(site, run="r2")
    await call(site, key="globex-key", run="r3")

    expected = [("CNY", Decimal("0.04504")), ("JPY", Decimal("0.3")), ("USD", CALL)]
    assert await bill(site) == expected
    assert await bill(site, "model") == [("small-1", *each) for each in expected]
    runs = await site.sql("SELECT charge, currency FROM runs ORDER BY run_id")
    assert [tuple(each.values()) for each in runs] == [
        (Decimal("0.03104"), "CNY"),
        (None, None),
        (CALL, "USD"),
    ]
    table = await site.cli("costs")
    assert "Total: $0.01" in table.out and "Charged: 0.04504" in table.out


async def test_a_bill_adds_up_to_the_cent_in_the_tenants_month_and_shows_no_cost(site, clock):
    await serve(site, billing=YUAN)
    clock("2027-01-31T15:59")
    for user in "=1+1", "客服", "c", "d", "e", "f":  # 0.10224 in all, but 0.12 if each is rounded alone
        await call(site, user=user)
    clock("2027-01-31T16:00")
    await call(site)

    reply = await admin(site, "GET", "tenants/acme/bill?month=2027-01&by=user")

    assert reply.raw.startswith(b"\xef\xbb\xbf") and b"cost" not in reply.raw and b"0.002" not in reply.raw
    *lines, total = csv.DictReader(io.StringIO(reply.raw.decode("utf-8-sig")))
    assert sorted(each["charge"] for each in lines) == ["0.01"] * 2 + ["0.02"] * 4
    assert {each["user"] for each in lines} > {"'=1+1", "客服"}
    assert [total[name] for name in ("tenant", "calls", "charge", "currency")] == [
        "Total",
        "6",
        "0.10",
        "CNY",
    ]
    printed = await site.cli("bill", "acme", "--month", "2027-01", "--by", "user")
    assert printed.out.encode() == reply.raw
    assert (await site.request("GET", "/admin/v1/tenants/acme/bill")).status in (401, 403)
    for path, status in ("acne/bill", 404), ("acme/bill?by=cost", 400), ("acme/bill?month=May", 400):
        assert (await admin(site, "GET", f"tenants/{path}")).status == status


async def test_a_bill_has_one_currency_and_is_at_cost_only_if_asked(site, clock):
    async def last_line(query=""):
        reply = await admin(site, "GET", f"tenants/acme/bill?month=2027-01{query}")
        return reply.raw.decode().splitlines()[-1]

    await serve(site)
    clock("2027-01-10T12:00")
    assert (await last_line()).endswith(",0,0.00,USD")
    await call(site)
    await set_policy(site, billing={"currency": "JPY", "rate": 1400})
    assert "charged at your cost" in await last_line()
    await call(site)

    assert "charges in JPY and USD" in await last_line()
    assert await last_line("&currency=jpy") == "Total,2027-01,,1,100,0,950,0,0,3,JPY"
    assert (await last_line("&currency=USD")).endswith("0.00,USD")
    assert "only in JPY and USD" in await last_line("&currency=CNY")


async def test_a_bill_says_when_it_is_not_the_whole_month(site, clock, monkeypatch):
    async def warning(at="2027-01-31T16:00Z"):
        monkeypatch.setattr("sluiceway.evals.bills.now", lambda: datetime.fromisoformat(at))
        reply = await admin(site, "GET", "tenants/acme/bill?month=2027-01&currency=CNY")
        return reply.headers.get("x-sluiceway-warning")

    await serve(site, billing=YUAN)
    clock("2027-01-31T15:59")
    await call(site)
    assert await warning("2027-01-31T15:59Z") == "2027-01 has not ended in Asia/Shanghai."
    clock("2027-01-31T16:00")
    assert await warning() is None

    await set_policy(site, billing={"currency": "JPY", "rate": 150})
    await call(site)  # still January, by UTC
    assert "charges in JPY are not on this bill" in await warning()
    printed = await site.cli("bill", "acme", "--month", "2027-01", "--currency", "CNY")
    assert "charges in JPY are not on this bill" in printed.err


async def test_a_bill_names_users_and_models_as_the_tenant_does(site, clock):
    await serve(site, billing=YUAN)
    clock("2027-01-10T12:00")
    for user in "00123", "123", "7245678901234567891", "12e4":
        await call(site, user=user)

    reply = await admin(site, "GET", "tenants/acme/bill?month=2027-01&by=user,alias")

    *lines, _ = csv.DictReader(io.StringIO(reply.raw.decode("utf-8-sig")))
    assert [each["user"] for each in lines] == ["'00123", "123", "'12e4", "'7245678901234567891"]
    assert {each["alias"] for each in lines} == {"fast"}
    by_alias = await admin(site, "GET", "tenants/acme/bill?month=2027-01&by=alias")
    assert b"acme,2027-01,fast,4," in by_alias.raw


async def test_an_export_does_not_change_with_the_cost_behind_a_charge(site):
    def priced(times):
        price = {"input": 2 * times, "cached_input": times, "output": 4 * times}
        return {"upstream": "main", "price": price}

    async def amounts(user):
        [row] = (await admin(site, "GET", f"tenants/acme/users/{user}")).json["data"]["ledger"]
        numbers = {name: value for name, value in row.items() if str(value).replace(".", "").isdigit()}
        return {
            name: value for name, value in numbers.items() if not name.endswith(("_ms", "_digest", "_id"))
        }

    site.configure(models={"cheap": priced(1), "dear": priced(2)})
    await serve(site, billing={"currency": "CNY", "rate": 8})
    await site.chat(body={"model": "cheap"}, user="ann")
    await set_policy(site, billing={"currency": "CNY", "rate": 4})
    await site.chat(body={"model": "dear"}, user="bo")

    assert "charge" in await amounts("ann") and await amounts("ann") == await amounts("bo")


async def test_a_charge_of_billions_of_dong_is_exact(site, upstream):
    site.configure(models={"dear": {"upstream": "main", "price": {"input": "999.999999", "output": 0}}})
    await serve(site, billing={"currency": "VND", "rate": "25431.123", "markup": "0.15"})
    upstream.answer = Say("Hi", tokens=(99_999_999, 1))
    await site.chat(body={"model": "dear"})

    [row] = csv.DictReader(io.StringIO((await site.cli("costs", "--csv")).out))

    assert (row["cost_usd"], row["currency"]) == ("99999.998900000001", "VND")
    assert row["charge"] == "2924579112.829629434246"


async def test_a_call_is_billed_in_the_month_that_its_tenant_then_had(site, clock):
    await serve(site, billing={"timezone": "Asia/Kolkata"})
    for moment in "2027-01-31T18:29", "2027-01-31T18:30":
        clock(moment)
        await call(site)
    await call(site, key="globex-key")
    await set_policy(site, billing={"timezone": "America/New_York"})

    months = [("acme", "2027-01"), ("acme", "2027-02"), ("globex", "2027-01")]
    assert await bill(site, "tenant", "month") == [(*each, "USD", CALL) for each in months]
    assert await bill(site, "key", "day", since=date(2027, 2, 1)) == [("acme-key", "2027-02-01", "USD", CALL)]
    for period in ("--month", "2027-02"), ("--since", "2027-02-01"):
        assert [
            (row["tenant"], row["calls"]) for row in (await site.cli("costs", *period, "--json")).json
        ] == [("acme", 1)]


async def test_times_are_shown_on_the_clock_that_dates_are_filtered_and_billed_by(site, clock):
    await serve(site, billing=YUAN, keys=VIEWER)
    clock("2026-05-31T18:30")
    await call(site, run="late", user="ada")

    async def get(path, key="acme-viewer"):
        return (await site.request("GET", f"/console{path}", key=key)).raw.decode()

    for path in "/runs?from=2026-06-01&to=2026-06-01", "/users", "/users?user=ada", "/run?id=late":
        assert "2026-06-01 02:30:00 Asia/Shanghai" in await get(path), path
    assert "2026-05-31 18:30:00 UTC" in await get("/users", ADMIN_TOKEN)
    assert '<td class="num">0.0170 CNY</td>' in await get("?from=2026-06-01&to=2026-06-01", ADMIN_TOKEN)


@pytest.mark.parametrize("zone", ["Pacific/Kiritimati", "Etc/GMT+12", "Asia/Kathmandu"])
async def test_scores_and_denials_fall_on_the_tenants_own_day(site, zone):
    await serve(site, billing={"timezone": zone}, keys=VIEWER, allow={"models": ["fast"]})
    first = datetime.now(ZoneInfo(zone)).date()
    await call(site, run="r1")
    await site.request("POST", "/v1/feedback", {"run": "r1", "score": 0})
    assert (await site.chat(body={"model": "other"})).status == 403
    days = f"from={first}&to={datetime.now(ZoneInfo(zone)).date()}"
    for path, shown in ("scores", "Latest low scores"), ("denials", f"Times are {zone}"):
        assert shown.encode() in (await site.request("GET", f"/console/{path}?{days}", key="acme-viewer")).raw


def test_a_chart_of_hours_over_several_days_has_their_dates():
    start = datetime(2027, 1, 1, tzinfo=UTC)
    axis = charts.Axis(start, charts.HOUR, 48, zoomed=False)
    assert [text for _, text in charts.stacked(axis, [], [], str).times][2:4] == [
        "Jan 1, 20:00",
        "Jan 2, 04:00",
    ]


async def test_the_console_keeps_calls_that_a_change_of_zone_has_dated_tomorrow(site, clock, monkeypatch):
    await serve(site, billing={"timezone": "Asia/Shanghai"}, keys=VIEWER)
    clock("2027-01-10T20:00")
    monkeypatch.setattr(
        "sluiceway.gateway.admin.console.visits.now", lambda: datetime(2027, 1, 10, 20, tzinfo=UTC)
    )
    await call(site)
    await set_policy(site, billing={"timezone": "America/Los_Angeles"}, keys=VIEWER)
    await site.sql("SELECT 1")

    async def get(path):
        return await site.request("GET", f"/console/{path}", key="acme-viewer")

    for period in "month", "7d":
        (row,) = csv.DictReader(
            io.StringIO((await get(f"costs.csv?period={period}")).raw.decode("utf-8-sig"))
        )
        assert row["calls"] == "1"
        assert b"0.002" in (await get(f"?period={period}")).raw
    assert (await get("costs.csv?month=2027-01")).status == 400


def test_last_month_is_the_one_that_has_ended_in_the_zone(monkeypatch):
    monkeypatch.setattr("sluiceway.evals.periods.now", lambda: datetime(2027, 1, 31, 17, tzinfo=UTC))

    assert month("last", "Asia/Shanghai") == (date(2027, 1, 1), date(2027, 2, 1))
    assert month("last") == (date(2026, 12, 1), date(2027, 1, 1))


async def test_a_background_response_keeps_the_rate_at_which_it_began(site, upstream):
    await serve(site, billing=YUAN)
    queued = {"id": "resp_bg", "background": True, "status": "queued", "output": [], "usage": None}
    usage = {"input_tokens": 100, "output_tokens": 950, "cost_in_usd_ticks": 7}
    upstream.script(json_reply(queued), json_reply(queued | {"status": "completed", "usage": usage}))
    await site.request("POST", "/v1/responses", {"model": "fast", "input": "Hi", "background": True})
    await set_policy(site, billing=YUAN | {"rate": 9})

    finished = await site.request("GET", "/v1/responses/resp_bg")

    assert finished.json["usage"] == {"input_tokens": 100, "output_tokens": 950}
    assert await bill(site) == [("CNY", Decimal("0.01704"))]
    assert (await site.cli("costs", "--tenant", "acme", "--month", "last", "--json")).json == []


async def test_a_billed_tenants_people_see_charges_everywhere_and_the_cost_nowhere(desk, upstream):
    await set_policy(desk, keys=VIEWER, billing=YUAN, budget={"month": 10})
    upstream.script(Say(tools=[("shipping", {"task": "Look"})], tokens=(100, 950)))
    upstream.answer = Say("Done.", tokens=(100, 950))
    asked = {"graph": "support", "input": "Where is it?", "thread": "t1"}
    run = (await desk.request("POST", "/v1/runs", asked, user="ada")).json
    charge = float(len(upstream.requests) * Decimal("0.01704"))
    await desk.request(
        "POST", "/v1/feedback", {"run": run["run_id"], "expected": ["refunds"]}, key="acme-ops"
    )
    thread = (await desk.request("GET", "/v1/threads/t1")).json
    for each in run, (await desk.request("GET", f"/v1/runs/{run['id']}")).json, thread, *thread["turns"]:
        assert (each["charge"], each["currency"], "cost_usd" in each) == (charge, "CNY", False)

    viewer = await desk.signed_in("acme-viewer")
    await viewer.post(f"/console/run?id={run['run_id']}", expected="refunds")
    for path in "", "?by=tenant", "?period=24h", f"/run?id={run['run_id']}", "/routing", "/users?user=ada":
        page = await viewer.get(f"/console{path}")
        assert f"{charge:.3g} CNY" in page.text and "$" not in page.html, path
    page = await viewer.get("/console/runs")
    assert f"{charge}CNY" in page.text.replace(" ", "") and "$" not in page.html
    [row] = csv.DictReader(io.StringIO((await viewer.get("/console/costs.csv?by=tenant")).html))
    assert (float(row["charge"]), row["currency"], "cost_usd" in row) == (charge, "CNY", False)
    page = await desk.admin.get("/console?tenant=acme")
    assert f"${len(upstream.requests) * CALL:.5f}" in page.text and f"Charged: {charge:.3g} CNY" in page.text

    chat = await desk.chat(body={"model": "graph/support"})
    assert chat.json["sluiceway"]["currency"] == "CNY" and b"cost" not in chat.raw
    refused = (await desk.chat(body={"max_tokens": 6_000_000})).json["error"]["message"]
    assert refused.startswith("The budget of 85.2 CNY (rule budget.month) has 85.") and "$" not in refused


async def test_a_thread_and_a_page_keep_two_currencies_apart(desk, upstream):
    upstream.answer = Say("Done.", tokens=(100, 950))
    for billing in YUAN, {"currency": "JPY", "rate": 150}:
        await set_policy(desk, keys=VIEWER, billing=billing)
        await desk.request("POST", "/v1/runs", {"graph": "support", "input": "Hello", "thread": "t1"})

    thread = (await desk.request("GET", "/v1/threads/t1")).json
    assert (thread["charge"], thread["charges"]) == (None, {"CNY": 0.01704, "JPY": 0.3})
    viewer = await desk.signed_in("acme-viewer")
    assert "Spend 0.300 JPY" in (await viewer.get("/console")).text
    assert "Spend 0.0170 CNY" in (await viewer.get("/console?currency=CNY")).text


@pytest.mark.parametrize("stream", [False, True])
async def test_the_cost_that_a_provider_reports_is_charged_on_but_not_passed_on(site, upstream, stream):
    site.configure(upstreams={"main": {"base_url": upstream.url, "provider": "openrouter"}})
    await serve(site, billing=YUAN)
    usage = {
        "prompt_tokens": 1,
        "completion_tokens": 1,
        "cost": 0.5,
        "cost_details": {"upstream_inference_cost": 0.4},
    }
    choice = {"index": 0, "message": {"role": "assistant", "content": "Hi"}, "finish_reason": "stop"}
    events = [chunk({"content": "Hi"}), chunk({}, "stop", usage=usage), b"data: [DONE]\n\n"]
    upstream.answer = Raw(events) if stream else json_reply({"choices": [choice], "usage": usage})
    body = {"stream": True, "stream_options": {"include_usage": True}} if stream else {}

    billed, plain = [await site.chat(body=body, key=key) for key in ("acme-key", "globex-key")]

    assert b"prompt_tokens" in billed.raw and b"cost" not in billed.raw and b'"cost"' in plain.raw
    assert [each["charge"] for each in await site.calls("charge")] == [Decimal("4.26"), Decimal("0.5")]


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("billing: {currency: CNY}", "`rate` is missing"),
        ("billing: {rate: 7.1}", "`currency` is missing"),
        ("billing: {currency: 元, rate: 7}", "three capitals"),
        ("billing: {currency: RMB, rate: 7}", "is CNY"),
        ("billing: {timezone: Asia/Beijing}", "not `Asia/Beijing`.$"),
        ("billing: {currency: CNY, rate: 0}", "above 0"),
        ("billing: {markup: 20}", "write 0.2"),
        ("billing: {timezone: Asia/shanghai}", "Did you mean `Asia/Shanghai`"),
        ("billing: {timezone: UTC+8}", "such as Asia/Shanghai"),
        ("budget: {day: 1, alert: {at: [80], webhook: 'https://example.com'}}", "such as \\[0.8, 1\\]"),
        ("budget: {day: 1, alert: {webhook: example.com/spend}}", "begins with http"),
    ],
)
def test_a_mistake_is_named(tmp_path, line, said):
    with pytest.raises(SluicewayError, match=said):
        Document(tmp_path / "acme.yaml", f"tenant: acme\n{line}\n").convert(Policy)
