"""Tenants and keys through the admin API, beside those of the files."""

import asyncio
import json
import re
from urllib.parse import quote

import jsonschema
import pytest

from sluiceway.gateway.admin.api.routes import OPERATIONS
from sluiceway.policy import tenant_changes
from sluiceway.policy.identity import Tags, key_digest
from sluiceway.policy.registry import PolicyFolder
from sluiceway.policy.tenants import Tenants
from sluiceway.store.errors import Refusal, StoreUnavailable
from tests.support.admin import OPEN, admin, new_key, refusal, sign_up
from tests.support.site import ADMIN_TOKEN, eventually
from tests.support.stored_text import places_showing
from tests.support.upstream import Say


async def failing(site):
    return (await site.request("GET", "/readyz")).json["failing"]


async def test_only_the_admin_gets_in(site):
    site.configure(metrics_token="for-prometheus")
    await site.start()
    assert (await site.request("GET", "/metrics", key="for-prometheus")).status == 200
    for path in "/console/costs.csv", "/v1/models":
        assert (await site.request("GET", path, key="for-prometheus")).status == 401
    console_key = await sign_up(site, "initech") and await new_key(
        site, "initech", console=True, approver=True
    )
    for each in OPERATIONS:
        path = each.path.format(tenant="initech", key="app", user="ann")
        for key in (None, "for-prometheus", "acme-ops", console_key):
            assert refusal(await site.request(each.method, path, {}, key=key)) == (401, "invalid_admin_token")


async def test_a_change_holds_in_the_other_process_before_it_is_answered(pair):
    one, two = [await each.start() for each in pair]
    key = await sign_up(one, "initech")
    answered, late = asyncio.Event(), []

    async def keep_calling():  # so that the other's lease is never about to run out
        while not late:
            after_answer = answered.is_set()
            reply = await two.request("GET", "/v1/models", key=key)
            if after_answer:
                late.append(reply.status)

    assert (await two.chat(key=key)).status == 200
    caller = await two.gateway.authority.identify(key, Tags())
    token = await two.gateway.authority.token_for(caller, 60)
    await admin(one, "PUT", "tenants/initech", {"allow": {"models": ["other"]}})
    with pytest.raises(Refusal, match="rule allow"):  # as a run that is under way asks
        await two.gateway.authority.require(caller, "models", "fast")
    for _ in range(5):
        calling = asyncio.create_task(keep_calling())
        await admin(one, "DELETE", "tenants/initech/keys/app")
        answered.set()
        await calling
        assert (late.pop(), (await two.chat(key=token)).status) == (401, 401)
        answered.clear()
        key = await new_key(one, "initech", name="app")


async def test_concurrent_edits_lose_nothing_silently(pair):
    one, two = [await each.start() for each in pair]
    sign_ups = await asyncio.gather(
        *(
            admin(site, "PUT", "tenants/initech", {"budget": {"day": n}}, if_none_match="*")
            for n, site in enumerate(pair * 3)
        )
    )
    assert sorted(each.status for each in sign_ups) == [201, *[412] * 5]

    etag = (await admin(two, "GET", "tenants/initech")).headers["etag"]
    puts = [
        admin(site, "PUT", "tenants/initech", OPEN | {"budget": {"day": 10 + n}}, if_match=etag)
        for n, site in enumerate(pair * 3)
    ]
    replies = await asyncio.gather(*puts, *(new_key(site, "initech") for site in pair * 5))
    assert sorted(each.status for each in replies[:6]) == [200, *[412] * 5]
    assert {(await one.chat(key=key)).status for key in replies[6:]} == {200}
    assert (await admin(one, "DELETE", "tenants/initech", if_match=etag)).status == 412

    first = (await admin(one, "GET", "tenants/initech")).json["policy"]
    blind = await asyncio.gather(
        *(
            admin(site, "PUT", "tenants/initech", {"budget": {"day": 20 + n}})
            for n, site in enumerate(pair * 3)
        )
    )
    assert {each.status for each in blind} <= {200, 409}
    done = [each.json for each in blind if each.status == 200]
    last = (await admin(two, "GET", "tenants/initech")).json["policy"]
    told = [last, *(each["replaced"] for each in done)]
    assert sorted(map(str, told)) == sorted(map(str, [first, *(each["policy"] for each in done)]))


MISTAKES = [
    '{"budgte": {"day": 1}}',
    '{"budget": {"day": "$5"}}',
    '{"budget": {"day": -1}}',
    '{"budget": {"day": 1, "day": 2}}',
    '{"budget": {"month": 1e9}}',
    '{"limits": {"concurrency": 1.5}}',
    '{"limits": {"concurrency": "1e999999999"}}',
    '{"allow": {"models": "fast"}}',
    '{"mode": "observ"}',
    '{"extends": "gold"}',
    '{"format": 2}',
    '{"capture_days": 0}',
]


async def test_a_mistake_gets_the_message_that_a_file_gets(site, tmp_path):
    await site.start()
    (folder := tmp_path / "files").mkdir()
    for text in MISTAKES:
        (folder / "a.yaml").write_text('{"tenant": "initech", ' + text[1:])
        files = PolicyFolder(folder)
        files.load()
        [expected] = files.problems.values()
        reply = await admin(site, "PUT", "tenants/initech", text.encode())
        assert refusal(reply) == (400, "invalid_policy")
        assert reply.json["error"]["message"] == expected.replace(f"{folder}/a.yaml:1", "the API's `initech`")
    assert (await admin(site, "GET", "tenants/initech")).status == 404


async def test_bad_requests_are_refused_and_change_nothing(site, monkeypatch):
    monkeypatch.setenv("HIDDEN", "marzipan")
    monkeypatch.setattr(tenant_changes, "MOST_KEYS", 2)
    await site.start()
    key = await sign_up(site, "initech")
    deep = b'{"a":' * 5000 + b"1" + b"}" * 5000
    bodies = b"", b"[]", b"allow: {}", b'{"a": "\\ud800"}', b"\xff", deep, {"keys": []}, {"tenant": "acme"}
    keys = [{"sha256": "0" * 64}, {"name": "a\0"}, {"name": "a" * 257}, {"name": ["a"]}, {"aprover": True}]
    keys += [{"agent": "a", "approver": True}, {"name": "app", "agent": "a"}, {"expires": "soon"}]
    for status, method, path, body in [
        *((400, "PUT", "tenants/initech", each) for each in bodies),
        (400, "PUT", "tenants/initech", b'{"budget": {"day": "\\u0024{HIDDEN}"}}'),
        (413, "PUT", "tenants/initech", {"allow": {"models": ["m" * 300_000]}}),
        *((400, "PUT", f"tenants/{name}", {}) for name in ("_defaults", "a%20b", "a%00", "a%0A", "a" * 257)),
        *((400, "POST", "tenants/initech/keys", each) for each in keys),
        *((400, "GET", path, None) for path in ("tenants?limit=0", "tenants?limit=x", "tenants?page=2")),
        *((400, "GET", f"costs?{query}", None) for query in ("tenat=a", "by=tenat", "month=13", "since=x")),
        *(
            (404, method, f"tenants/{name}", None)
            for method in ("GET", "DELETE")
            for name in ("nobody", "a%00")
        ),
        (404, "POST", "tenants/nobody/keys", {}),
        (404, "GET", "tenants/a%00/users/ann", None),
        (404, "DELETE", "tenants/initech/keys/ap", None),
        (405, "DELETE", "tenants/initech/keys/", None),
        (404, "DELETE", "tenants/initech/users/", None),
        (404, "DELETE", "tenants/initech/users/..", None),
    ]:
        reply = await admin(site, method, path, body)
        assert reply.status == status and b"marzipan" not in reply.raw, (path, body, reply.raw)
    assert (await admin(site, "GET", "tenants/initech")).json["policy"] == OPEN
    assert (await site.chat(key=key)).status == 200
    await new_key(site, "initech")
    assert refusal(await admin(site, "POST", "tenants/initech/keys", {})) == (409, "too_many_keys")


async def test_a_policy_comes_back_as_sent_and_can_be_sent_again(site):
    await site.start()
    text = b'{\n\t"budget": {"day": 0.100000000000000000001, "month": null}, "extends": null,'
    text += b'\n\t"allow": {"models": ["\\ud83d\\ude00\\/no"]}}'
    assert (await admin(site, "PUT", "tenants/no", text)).status == 201
    read = await admin(site, "GET", "tenants/no")
    policy = site.gateway.authority.policy("no")
    assert text in read.raw and (str(policy.budget.day), policy.allow.models) == (
        "0.100000000000000000001",
        ("😀/no",),
    )
    again = await admin(site, "PUT", "tenants/no", text, if_match="W/" + read.headers["etag"])
    assert (again.status, again.json["version"]) == (200, read.json["version"])
    assert len(await site.sql("FROM audit WHERE tenant = 'no'")) == 1


async def test_a_key_is_shown_once_and_a_policy_is_sealed(site):
    await site.start()
    await sign_up(site, "initech", allow={"models": ["*"], "webhooks": ["https://example.com/marzipan"]})
    made = await admin(site, "POST", "tenants/initech/keys", {"name": "团队/a b%2F[1]", "console": True})
    key = made.json["key"]
    assert made.headers["cache-control"] == "no-store"
    assert (await site.request("GET", "/console", key=key)).status == 200
    listed = await admin(site, "GET", "tenants/initech/keys")
    assert listed.json["data"][1] | {"key": key} == made.json
    assert [places_showing(site.data, each) for each in (key, key_digest(key), "marzipan")] == [[], [], []]

    twin = await new_key(site, "initech", name=made.json["name"])
    expired = await new_key(site, "initech", expires="2020-01-01T08:00:00+08:00")
    await admin(site, "DELETE", f"tenants/initech/keys/{made.json['digest']}")
    assert [(await site.chat(key=each)).status for each in (key, twin, expired)] == [401, 200, 401]
    async with site.http.get(f"{site.url}/console", headers=site.headers(key)) as page:
        assert page.url.path.endswith("/login") or page.status == 401
    await admin(site, "DELETE", f"tenants/initech/keys/{quote(made.json['name'], safe='')}")
    assert (await site.chat(key=twin)).status == 401


async def test_a_row_that_was_altered_closes_only_its_tenant(site):
    await site.start()
    keys = [await sign_up(site, name) for name in ("initech", "hooli")]
    swap = "UPDATE api_tenants SET sealed = (SELECT sealed FROM api_tenants WHERE tenant = 'hooli')"
    await site.gateway.store.db.write(lambda tx: tx.run(swap))
    await site.stop()
    await site.start()
    assert [(await site.chat(key=key)).status for key in keys] == [401, 200]
    assert "cannot be read" in (await admin(site, "GET", "tenants/initech")).json["problem"]
    assert (await admin(site, "PUT", "tenants/initech", OPEN)).status == 200
    assert (await site.chat(key=await new_key(site, "initech"))).status == 200


async def test_pages_skip_and_repeat_nothing_while_the_list_changes(site):
    await site.start()
    await asyncio.gather(*(admin(site, "PUT", f"tenants/t{n}", {}) for n in range(5)))
    first = (await admin(site, "GET", "tenants?limit=3")).json
    await admin(site, "DELETE", "tenants/t0")
    rest = (await admin(site, "GET", f"tenants?limit=4&after={first['next']}")).json
    assert [(each["tenant"], each["owner"]) for each in first["data"] + rest["data"]] == [
        *(("acme", "file"), ("globex", "file")),
        *((f"t{n}", "api") for n in range(5)),
    ]
    assert rest["next"] is None

    await asyncio.gather(*(new_key(site, "t1", name="same") for _ in range(3)))
    first = (await admin(site, "GET", "tenants/t1/keys?limit=2")).json
    rest = (await admin(site, "GET", f"tenants/t1/keys?after={quote(first['next'])}")).json
    assert len({each["digest"] for each in first["data"] + rest["data"]}) == 3
    assert len((await admin(site, "GET", "tenants/acme/keys")).json["data"]) == 2


async def test_the_api_takes_no_name_that_a_file_has_or_had(pair):
    one, two = pair
    two.policy("only-on-two")
    one.policy("former")
    await one.start(), await two.start()
    for method, path in ("PUT", ""), ("DELETE", ""), ("POST", "/keys"), ("DELETE", "/keys/acme-key"):
        assert refusal(await admin(one, method, f"tenants/acme{path}", {})) == (409, "owned_by_file")
    await one.stop()
    (one.folder / "policies/former.yaml").unlink()
    await one.start()
    for name in "former", "only-on-two":
        assert refusal(await admin(one, "PUT", f"tenants/{name}", {})) == (409, "name_taken")


async def test_a_file_takes_neither_a_name_nor_a_key_of_the_apis(site):
    await site.start()
    key = await sign_up(site, "initech")
    await sign_up(site, "gone")
    await admin(site, "DELETE", "tenants/gone")
    site.policy("initech"), site.policy("gone")
    site.policy("copier", keys=[{"name": "copy", "sha256": key_digest(key).upper()}])

    for _ in "running", "started afresh":
        await eventually(lambda: len(site.gateway.tenants.problems()) == 3)
        assert [(await site.chat(key=f"{name}-key")).status for name in ("initech", "gone", "copier")] == [
            401
        ] * 3
        assert site.gateway.authority.key(key)[0].tenant == "initech"
        assert (await site.chat()).status == 200
        await site.stop()
        await site.start()
    checked = await site.cli("policy", "check")
    assert checked.code == 2
    for words in "belongs to the admin API", "cannot be used again", "also a key of the API's `initech`":
        assert words in checked.err


async def test_shared_files_lie_under_the_apis_tenants_too(site):
    gold = site.folder / "policies/_gold.yaml"
    gold.write_text("allow: {models: [fast]}\n")
    (site.folder / "policies/_defaults.yaml").write_text("budget: {day: '${CAP:-7}'}\n")
    await site.start()
    key = await sign_up(site, "initech", allow={}, extends="gold")
    spare, tenants = await new_key(site, "initech"), site.gateway.tenants
    assert ((await site.chat(key=key)).status, site.gateway.authority.policy("initech").budget.day) == (
        200,
        7,
    )

    async def save(text):
        gold.write_text(text)
        tenants.folder.load()
        await tenants.follow_folder()

    await save("allow: {models: [fast, other]}\n")
    assert site.gateway.authority.policy("initech").allow.models == ("fast", "other")
    await save("allow: [")
    await admin(site, "DELETE", "tenants/initech/keys/app")
    assert [(await site.chat(key=each)).status for each in (key, spare)] == [401, 200]
    assert "_gold.yaml" in tenants.problems()[0]

    await site.stop()
    await site.start()
    tenants = site.gateway.tenants
    assert (refusal(await site.chat(key=spare)), await failing(site)) == (
        (503, "policy_invalid"),
        ["policies"],
    )
    await save("allow: {models: [fast]}\n")
    assert ((await site.chat(key=spare)).status, tenants.problems()) == (200, [])
    assert await site.sql("FROM audit WHERE tenant = '' AND action = 'policy_changed'")


async def test_a_removed_tenants_data_goes_on_expiring_or_is_erased(site):
    await site.start()
    for name, word, rules in ("a", "marzipan", {"capture_days": 1e-9}), ("b", "tangerine", {}):
        await site.chat(f"I want a {word}", key=await sign_up(site, name, **rules), user="ann")
        await site.gateway.redactor.flush()
        assert (await admin(site, "DELETE", f"tenants/{name}")).status == 200
    await site.gateway.jobs.enforce_retention()
    assert b"marzipan" not in (await admin(site, "GET", "tenants/a/users/ann")).raw
    assert b"tangerine" in (await admin(site, "GET", "tenants/b/users/ann")).raw
    assert (await admin(site, "DELETE", "tenants/b?erase=true")).json["erased_rows"] > 0
    assert places_showing(site.data, "tangerine") == []
    assert (await admin(site, "DELETE", "tenants/acme?erase=true")).status == 409


async def test_the_commands_cover_both_kinds(either_site):
    site = await either_site.start()
    await sign_up(site, "initech", allow={"models": ["fast"], "agents": ["nobody"]})
    (site.folder / "policies/a.test.yaml").write_text(
        "- {tenant: initech, key: app, model: other, expect: deny}\n"
        "- {tenant: acme, model: other, expect: allow}"
    )
    checked, explained, tested, made = await asyncio.gather(
        site.cli("policy", "check", "--json"),
        site.cli("policy", "explain", "initech", "--model", "fast"),
        site.cli("policy", "test"),
        site.cli("key", "new", "initech", "--name", "cli", "--approver", "--json"),
    )
    assert checked.json["tenants"].keys() == {"acme", "globex", "initech"}
    assert checked.json["warnings"][0].startswith("the API's `initech`: allow.agents[0]: `nobody` is not in")
    assert explained.out == "Allowed by allow.models, at the API's `initech`.\n"
    assert tested.out == "2 of 2 expectations hold.\n"
    assert (await site.chat(key=made.json["key"])).status == 200
    assert (await site.cli("key", "revoke", "initech", "cli")).code == 0
    assert (await site.chat(key=made.json["key"])).status == 401
    assert [each["name"] for each in (await site.cli("key", "list", "--json")).json][-2:] == [
        "globex-ops",
        "app",
    ]
    assert not (site.folder / "policies/initech.yaml").exists()


async def test_a_check_makes_no_database_and_needs_none(site):
    assert (await site.cli("policy", "check")).code == 0 and not site.data.exists()
    site.configure(database="not a URL")
    checked = await site.cli("policy", "check")
    assert checked.code == 0 and "the admin API's tenants are left out" in checked.err


async def test_a_change_checks_only_its_own_tenant(site, monkeypatch):
    await site.start()
    await asyncio.gather(*(admin(site, "PUT", f"tenants/t{n}", {}) for n in range(20)))
    taken, take = [], Tenants._take
    monkeypatch.setattr(
        Tenants, "_take", lambda self, name, *rest: taken.append(name) or take(self, name, *rest)
    )
    assert (await site.chat(key=await new_key(site, "t3"))).status == 403
    assert taken == ["t3"]


async def test_requests_and_replies_fit_the_description(site):
    await site.start()
    described = (await site.request("GET", "/admin/openapi.json", key=ADMIN_TOKEN)).json
    await site.chat(user="ann")
    policy, tried = OPEN | {"budget": {"day": 0.5}}, set()

    def check(value, part):
        jsonschema.validate(
            value, part["content"]["application/json"]["schema"] | {"components": described["components"]}
        )

    for method, path, body in [
        *[("PUT", "tenants/initech", policy)] * 2,
        ("POST", "tenants/initech/keys", {"name": "app"}),
        *(("GET", path, None) for path in ("tenants", "tenants/initech", "tenants/initech/keys", "costs")),
        *((method, "tenants/acme/users/ann", None) for method in ("GET", "DELETE")),
        *(("DELETE", path, None) for path in ("tenants/initech/keys/app", "tenants/initech")),
    ]:
        [operation] = [
            methods[method.lower()]
            for template, methods in described["paths"].items()
            if re.fullmatch(re.sub(r"{\w+}", "[^/]+", template), f"/admin/v1/{path}")
        ]
        reply = await admin(site, method, path, body)
        check(reply.json, operation["responses"][str(reply.status)])
        if body:
            check(body, operation["requestBody"])
        tried.add(operation["operationId"])
    check((await admin(site, "GET", "tenants/initech")).json, operation["responses"]["default"])
    assert len(tried) == len(OPERATIONS) - 2
    bill = described["paths"]["/admin/v1/tenants/{tenant}/bill"]["get"]["responses"]["200"]
    assert [*bill["content"]] == [(await admin(site, "GET", "tenants/acme/bill")).headers["content-type"][:8]]
    assert (
        set(re.findall(r'schemas/([^"]+)', json.dumps(described)))
        <= described["components"]["schemas"].keys()
    )
    assert all(re.fullmatch(r"[\w.-]+", name) for name in described["components"]["schemas"])


async def test_a_cap_can_be_lowered_lifted_and_put_back_without_losing_spend(pair):
    one, two = [await each.start() for each in pair]
    key = await sign_up(one, "initech", budget={"month": 5})
    statuses = [(await two.chat(key=key)).status]
    for cap in 0.0001, None, 0.0002, 0, "NaN", 5:
        changed = await admin(one, "PUT", "tenants/initech", OPEN | {"budget": {"month": cap}})
        statuses.append((await two.chat(key=key)).status == 200 if changed.status == 200 else changed.status)
    assert statuses == [200, False, True, False, False, 400, True]


async def test_while_the_database_is_away_only_the_files_keys_are_known(site, monkeypatch):
    await site.start()
    key = await sign_up(site, "initech")

    async def away(_):
        raise StoreUnavailable("away")

    with monkeypatch.context() as outage:
        outage.setattr("sluiceway.store.lease.LEASE_SECONDS", 0)
        outage.setattr(site.gateway.store.db, "read", away)
        found = [(await site.request("GET", "/v1/models", key=each)).status for each in (key, "acme-key")]
    assert (found, (await site.chat(key=key)).status) == ([503, 200], 200)


async def test_a_removed_tenants_waiting_run_can_be_approved_by_none_and_breaks_no_page(site):
    members = {"refunds": {"description": "Money", "model": "fast", "approval": True}}
    site.configure(graphs={"support": {"supervisor": {"model": "fast", "members": members}}})
    await site.start()
    key, approver = await sign_up(site, "initech"), await new_key(site, "initech", approver=True)
    site.upstream.script(Say(tools=[("refunds", {"task": "Refund"})]))
    paused = await site.request("POST", "/v1/runs", {"graph": "support", "input": "Refund"}, key=key)
    assert paused.json["status"] == "waiting"

    await admin(site, "DELETE", "tenants/initech")

    assert (await site.request("GET", "/v1/approvals", key=approver)).status == 401
    await site.gateway.runtime.housekeep()
    for path in "/console", "/console/approvals", "/console/runs", "/metrics":
        assert (await site.request("GET", path, key=ADMIN_TOKEN)).status == 200
    assert await failing(site) == []
