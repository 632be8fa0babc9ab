import asyncio
import random
from urllib.parse import quote

import pytest
from yarl import URL

from sluiceway.policy.identity import Tags
from sluiceway.store.errors import Refusal
from tests.support.environment import files_holding
from tests.support.site import eventually, key_entry


def at(namespace, key=None, query=""):
    return "/v1/state/" + "/".join(quote(part, safe="") for part in (namespace, key) if part) + query


async def test_values_are_kept_exactly_sealed_and_across_a_restart(either_site):
    site = await either_site.start()
    value = b'{"note": "marzipan", "price": 0.10, "big": 123456789012345678901234567890}'

    await site.request("PUT", at("orders", "tangerine"), value)
    await site.stop()
    await site.start()

    assert (await site.request("GET", at("orders", "tangerine"))).raw == value
    assert (await site.request("GET", at("orders"))).json == {"keys": ["tangerine"], "next": None}
    assert files_holding(site.data, "marzipan") == files_holding(site.data, "tangerine") == []
    assert [(await site.request("DELETE", at("orders", "tangerine"))).status for _ in range(2)] == [200, 404]


async def test_compare_and_set_lets_exactly_one_writer_win(either_site):
    site = await either_site.start()
    path = at("orders", "7")

    made = await asyncio.gather(
        *(site.request("PUT", path, n, headers={"if-none-match": "*"}) for n in range(10))
    )
    version = {"if-match": (await site.request("GET", path)).headers["etag"]}
    changed = await asyncio.gather(*(site.request("PUT", path, n, headers=version) for n in range(10)))

    for replies in (made, changed):
        assert sorted(reply.status for reply in replies) == [200] + [412] * 9
    assert (await site.request("GET", path)).json == [reply.status for reply in changed].index(200)
    await site.request("DELETE", path)
    await site.request("PUT", path, "made again")
    assert (await site.request("DELETE", path, headers=version)).status == 412


async def test_a_value_expires_and_frees_its_quota(either_site):
    either_site.policy("acme", state={"read": ["*"], "write": ["*"], "max_bytes": 1000})
    site = await either_site.start()
    large = "x" * 700

    assert (await site.request("PUT", at("a", "1"), large)).status == 200
    assert (await site.request("PUT", at("a", "2"), large)).json["error"]["code"] == "quota_exceeded"
    assert (await site.request("PUT", at("a", "1"), large * 2)).status == 413
    assert (await site.request("GET", at("a", "1"))).json == large
    await site.request("PUT", at("a", "1", "?ttl=0.05"), large)
    await asyncio.sleep(0.1)

    async def fits():
        return (await site.request("PUT", at("a", "2"), large)).status == 200

    assert (await site.request("GET", at("a", "1"))).status == 404
    assert (await site.request("GET", at("a"))).json["keys"] == []
    await eventually(fits)


async def test_pages_give_every_key_once(either_site):
    site = await either_site.start()
    await asyncio.gather(*(site.request("PUT", at("a", f"k{n:02}"), n) for n in range(25)))

    pages = [(await site.request("GET", at("a", query="?limit=10"))).json]
    while pages[-1]["next"]:
        pages.append((await site.request("GET", at("a", query=f"?limit=10&after={pages[-1]['next']}"))).json)

    assert [len(page["keys"]) for page in pages] == [10, 10, 5]
    assert sorted(key for page in pages for key in page["keys"]) == [f"k{n:02}" for n in range(25)]


async def test_an_agent_has_only_its_own_grants(site):
    agents = {"billing": {"state": {"read": ["orders", "invoices"], "write": ["invoices"]}}}
    site.policy("acme", agents=agents, keys=[key_entry("bot", agent="billing")], mode="observe")
    await site.start()

    async def statuses(method):
        names = ("invoices", "orders", "staff")
        return [
            (await site.request(method, at(name, "1"), 1, key="bot", agent="boss")).status for name in names
        ]

    assert await statuses("PUT") == [200, 403, 403]
    assert await statuses("GET") == [200, 404, 403]
    assert await statuses("DELETE") == [200, 403, 403]


async def test_a_busy_budget_does_not_keep_a_spent_one_out_of_the_audit_log(site):
    await site.start()
    authority = site.gateway.authority
    embedded = await authority.admit("acme", Tags())  # it has no key
    for code, retry_after in [("budget_busy", 1), *[("budget_exceeded", None)] * 3]:
        with pytest.raises(Refusal):
            await authority.refuse(
                embedded, Refusal(429, code, "No.", rule="budget.day", retry_after=retry_after)
            )

    rows = await site.sql("SELECT subject FROM audit WHERE rule = 'budget.day' ORDER BY number")
    assert [row["subject"] for row in rows] == ["budget_busy", *["budget_exceeded"] * 3]


async def test_a_per_user_namespace_keeps_customers_apart(site):
    site.policy("acme", state={"read": ["*"], "write": ["*"], "per_user": ["orders"]})
    await site.start()
    await site.request("PUT", at("orders", "last"), "Ann's", user="ann")

    assert (await site.request("GET", at("orders", "last"), user="ann")).json == "Ann's"
    assert (await site.request("GET", at("orders", "last"), user="bo")).status == 404
    assert (await site.request("GET", at("orders"), user="bo")).json["keys"] == []
    assert (await site.request("GET", at("orders", "last"))).status == 403


async def test_bad_input_is_named(site):
    await site.start()

    for path, body, headers, status, cause in [
        (at("a", "1"), b"{broken", {}, 400, "JSON"),
        (at("a", "1"), "x" * 2**20, {}, 413, "at most 1048576 bytes"),
        (at("a", "k" * 257), 1, {}, 400, "1 to 256"),
        (at("a", "1", "?ttl=soon"), 1, {}, 400, "`ttl`"),
        (at("a", "1", "?ttl=nan"), 1, {}, 400, "`ttl`"),
        (at("a", "1"), 1, {"if-match": "latest"}, 400, "If-Match"),
        (at("a"), 1, {}, 405, "Name a key"),
    ]:
        reply = await site.request("PUT", path, body, headers=headers)
        assert (reply.status, cause in reply.json["error"]["message"]) == (status, True), path


async def test_awkward_names_never_let_two_owners_meet(either_site):
    """Tenants, end users, namespaces and keys whose joined or folded spellings would collide."""
    site, rng = either_site, random.Random(3)
    names = [
        "a",
        "A",
        "a/b",
        "a:b",
        "b",
        "a%2Fb",
        "%",
        "_",
        "*",
        "a'--",
        "é",
        "e\u0301",
        "订单",
        "a b",
        "..",
        "a\\",
    ]
    for number, tenant in enumerate(names):
        rules = {
            "keys": [key_entry(f"key-{number}")],
            "state": {"read": ["*"], "write": ["*"], "per_user": ["b"]},
        }
        site.policy(f"t{number}", **rules | {"tenant": tenant})
    await site.start()
    expected = {}

    for step in range(400):
        tenant, user = rng.randrange(len(names)), rng.choice(["a", "A", "a/b"])
        namespace, key = rng.choice(names[:5]), rng.choice([*names, "\0"])
        place = (tenant, user if namespace == "b" else None, namespace, key)
        url, headers = (
            URL(site.url + at(namespace, key), encoded=True),
            site.headers(f"key-{tenant}", user=user),
        )
        async with site.http.get(url, headers=headers) as found:
            assert (await found.json() if found.status == 200 else found.status) == expected.get(
                place, 404
            ), place
        async with site.http.put(url, json=f"value {step}", headers=headers) as put:
            assert put.status == 200
        expected[place] = f"value {step}"

    for tenant in range(len(names)):
        listed = (await site.request("GET", at("a"), key=f"key-{tenant}")).json["keys"]
        assert listed == sorted(place[3] for place in expected if place[:3] == (tenant, None, "a"))
