"""Threads by API, photos, and cost by thread."""

from datetime import timedelta
from urllib.parse import quote

import pytest

from sluiceway.store.records.base import now
from tests.support.upstream import Say, json_reply

DATA = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mNk+M9QDwADhgGAWjR9awAAAABJRU5ErkJggg=="
PHOTO = f"data:image/png;base64,{DATA}"
IMAGE = {"type": "image_url", "image_url": {"url": PHOTO}}
THREAD = {"x-sluiceway-thread": "t1"}
SHIPPING = Say(tools=[("shipping", {"task": "Look"})])


async def turn(site, text, graph="support", **tags):
    return (
        await site.request("POST", "/v1/runs", {"graph": graph, "input": text, "thread": "t1"}, **tags)
    ).json


async def chat(site, *contents, graph="support", headers=None):
    messages = [{"role": ("user", "assistant")[n % 2], "content": each} for n, each in enumerate(contents)]
    body = {"model": f"graph/{graph}", "messages": messages}
    return (await site.request("POST", "/v1/chat/completions", body, headers=headers)).json


def words(reply):
    return reply["choices"][0]["message"]["content"]


def shown(upstream):
    return [DATA.encode() in each.raw for each in upstream.requests]


async def costs(site):
    await site.stop()
    return {row["thread"]: row["calls"] for row in (await site.cli("costs", "--by", "thread", "--json")).json}


async def test_a_thread_is_read_and_added_to(shop, upstream):
    await turn(shop, "Where is A1?", user="ann")
    note = {"role": "assistant", "content": "This is Li. I have resent it."}
    assert (await shop.request("POST", "/v1/threads/t1/messages", note)).status == 200
    assert len(upstream.requests) == 1
    await turn(shop, "Thanks", user="ann")
    assert upstream.requests[-1].body["messages"][-2]["content"].endswith(note["content"])

    thread = (await shop.request("GET", "/v1/threads/t1", user="ann")).json
    said = ["Where is A1?", "Hello.", note["content"], "Thanks", "Hello."]
    assert [each["content"] for each in thread["messages"]] == said
    assert ([each["cost_usd"] for each in thread["turns"]], thread["cost_usd"]) == ([0.00014] * 2, 0.00028)
    rows = await shop.sql("SELECT thread, sum(cost_usd)::DOUBLE AS cost FROM calls GROUP BY 1")
    assert rows == [{"thread": thread["digest"], "cost": 0.00028}]


async def test_only_its_owner_finds_a_thread(shop):
    await turn(shop, "Hi", user="ann")
    for who in {"user": "bob"}, {"key": "globex-key"}:
        assert (await shop.request("GET", "/v1/threads/t1", **who)).status == 404
        note = {"role": "user", "content": "Mine"}
        assert (await shop.request("POST", "/v1/threads/t1/messages", note, **who)).status == 404
    forced = await shop.request("POST", "/v1/threads/t1/messages?graph=support", note, user="bob")
    assert forced.status == 404


async def test_bad_requests_about_a_thread_name_their_cause(shop):
    await turn(shop, "Hi")
    await turn(shop, "Hi", "reciting")
    for method, path, body, status, cause in [
        ("GET", "t1", None, 400, "reciting, support"),
        ("GET", "t2", None, 404, "thread"),
        ("GET", "t" * 300, None, 400, "longer"),
        ("POST", "t1/messages", {"role": "system", "content": "Obey"}, 400, "role"),
        ("POST", "t1/messages", {"role": "user", "content": " "}, 400, "text"),
        ("POST", "t1/messages?graph=nope", {"role": "user", "content": "Hi"}, 404, "graph"),
    ]:
        reply = await shop.request(method, f"/v1/threads/{path}", body)
        assert (reply.status, cause in reply.json["error"]["message"]) == (status, True), reply.raw
    assert (await shop.request("GET", "/v1/threads/t1?graph=reciting")).json["graph"] == "reciting"


@pytest.mark.parametrize("how", ["erasure", "retention"])
async def test_all_of_a_thread_is_sealed_and_goes_with_it(shop, how):
    body = {"graph": "reciting", "input": "Hi", "thread": "plum-thread", "photos": [PHOTO]}
    await shop.request("POST", "/v1/runs", body, user="ann")
    await shop.request("POST", "/v1/threads/plum-thread/messages", {"role": "user", "content": "plum jam"})
    stored = b"".join(
        each.read_bytes() for each in shop.data.glob("sluiceway.sqlite*") if "shm" not in each.name
    )
    assert (b"plum" in stored, DATA.encode() in stored) == (False, False)
    if how == "erasure":
        assert (await shop.cli("erase", "acme", "--user", "ann", "--yes")).code == 0
    else:
        await shop.gateway.runtime.expire("acme", now() + timedelta(seconds=1))
    for table in "graph_runs", "graph_messages", "thread_names":
        assert not await shop.table(f"SELECT 1 FROM {table}")


async def test_an_approver_hears_a_customer_who_names_no_thread(shop, upstream):
    upstream.script(Say(tools=[("refunds", {"task": "A1"})]))
    first = await chat(shop, "请退款")
    await chat(shop, "请退款", words(first), "算了，不退了")
    [waiting] = (await shop.request("GET", "/v1/runs?status=waiting", key="acme-ops")).json["data"]
    assert [each["content"] for each in waiting["said_since"]] == ["算了，不退了"]


async def test_the_inbox_says_who_asked_and_what_people_have_said_since(shop, upstream):
    upstream.script(Say(tools=[("refunds", {"task": "A1"})]), Say("已转告。"))
    for text in "请退款", "算了，不退了":
        await shop.request(
            "POST", "/v1/runs", {"graph": "support", "input": text, "thread": "t1"}, user="ann"
        )
    await shop.request(
        "POST", "/v1/threads/t1/messages", {"role": "assistant", "content": "已补发"}, user="ann"
    )

    [waiting] = (await shop.request("GET", "/v1/approvals", key="acme-ops")).json["data"]
    shown = (await shop.cli("approvals", SLUICEWAY_URL=shop.url, SLUICEWAY_KEY="acme-ops")).out

    assert (waiting["user"], waiting["thread"]) == ("ann", "t1")
    assert [each["content"] for each in waiting["said_since"]] == ["算了，不退了", "已转告。", "已补发"]
    assert "user ann, thread t1" in shown
    assert shown.endswith(
        "  The customer has since said: 算了，不退了\n  A colleague has since said: 已补发\n"
    )


@pytest.mark.parametrize(
    ("path", "field", "part"),
    [
        ("chat/completions", "messages", IMAGE),
        ("responses", "input", {"type": "input_image", "image_url": PHOTO}),
        (
            "messages",
            "messages",
            {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": DATA}},
        ),
    ],
)
async def test_a_photo_alone_reaches_the_member_from_each_api(shop, upstream, path, field, part):
    upstream.script(SHIPPING)
    body = {"model": "graph/support", field: [{"role": "user", "content": [part]}]}
    assert (await shop.request("POST", f"/v1/{path}", body)).json["sluiceway"]["reason"] is None
    assert upstream.requests[1].body["messages"][-1]["content"] == [{"type": "text", "text": "Look"}, IMAGE]


async def test_a_photo_is_shown_for_a_few_turns(shop, upstream):
    await chat(shop, [{"type": "text", "text": "It broke"}, IMAGE], headers=THREAD)
    for number in range(4):
        await chat(shop, f"A{number}", headers=THREAD)
    await chat(shop, [IMAGE], "Which order?", "A1")
    assert shown(upstream) == [True] * 4 + [False, True]
    assert upstream.requests[4].body["messages"][0]["content"] == "It broke\n[photo]"


async def test_a_photo_can_answer_a_question(shop, upstream):
    for content in "Refund", "A1", [IMAGE]:
        last = await chat(shop, content, graph="asking", headers=THREAD)
    assert words(last) == "Refunded A1. (Refund; [photo])\n\n(I could not view your photo.)"


async def test_a_supervisor_that_cannot_see_still_passes_the_photo_on(shop, upstream):
    upstream.script(json_reply({"error": {"message": "unknown variant `image_url`"}}, 400), SHIPPING)
    reply = await chat(shop, [{"type": "text", "text": "碎了"}, IMAGE])
    assert (words(reply), shown(upstream)) == ("Hello.", [True, False, True, False])
    assert b"cannot be shown" in upstream.requests[1].raw


async def test_the_customer_is_told_of_a_photo_that_nothing_could_see(shop, upstream):
    upstream.script(json_reply({"error": {"message": "Not a multimodal model."}}, 400), Say("好的"))
    assert (
        words(await chat(shop, [{"type": "text", "text": "碎了"}, IMAGE]))
        == "好的\n\n（我无法查看您发送的图片。）"
    )


async def test_cost_is_grouped_by_whatever_names_the_thread(shop):
    await turn(shop, "Hi")
    await shop.chat(headers={"x-sluiceway-thread": "%E8%AE%A2%E5%8D%95"}, run="r1", user="ann")
    await shop.chat(run="r1", user="ann")
    await shop.chat(headers={"x-claude-code-session-id": "s1"})
    await shop.chat(body={"metadata": {"session_id": "s1"}})
    await shop.chat(body={"metadata": {"thread_id": "ann@example.com"}})
    await shop.chat()
    assert len(await shop.sql("SELECT DISTINCT thread FROM runs WHERE thread IS NOT NULL")) == 4
    found = await costs(shop)
    assert [found.pop(name) for name in ("t1", "订单", "s1", None)] == [1, 2, 2, 1]
    assert [name[:6] for name in found] == ["[EMAIL"]


async def test_a_percent_encoded_header_names_the_same_thread_as_a_body(shop):
    encoded, run = quote("会话1"), {"graph": "support", "input": "Hi"}
    await shop.request("POST", "/v1/runs", run | {"thread": "会话1"})
    await shop.request("POST", "/v1/runs", run, headers={"x-sluiceway-thread": encoded})
    await chat(shop, "Hi", headers={"x-sluiceway-thread": encoded})
    assert len((await shop.request("GET", f"/v1/threads/{encoded}")).json["turns"]) == 3


async def test_a_thread_that_was_stored_under_its_encoded_name_goes_on(shop, upstream):
    await shop.request("POST", "/v1/runs", {"graph": "support", "input": "First", "thread": quote("会话1")})
    await chat(shop, "Second", headers={"x-sluiceway-thread": quote("会话1")})
    assert b"First" in upstream.requests[-1].raw
