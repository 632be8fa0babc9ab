"""Budgets that hold. The model `fast` costs $1 per million tokens in and $2 out."""

import asyncio
import contextlib
import json
from collections import Counter
from decimal import Decimal

import openai
import pytest

from sluiceway.metering import ledger
from tests.support.environment import connect_sqlite, shared_path
from tests.support.site import EVERYTHING, HELLO, eventually, key_entry
from tests.support.upstream import Raw, Say, json_reply

LIMITED = {"max_tokens": 1000}
FULL_LENGTH = Say("Hi", tokens=(10, 1000), delay=0.02)
"""Costs $0.00201, and its hold is about $0.0021."""


async def spent(site):
    return (await site.sql("SELECT sum(cost_usd) AS cost FROM calls"))[0]["cost"]


async def use_up(site, **options):
    for made in range(500):
        reply = await site.chat(body=LIMITED, **options)
        if reply.status != 200:
            return made, reply
    raise AssertionError("no cap applied")


async def test_500_concurrent_calls_never_pass_a_cap_and_nearly_all_of_it_can_be_used(either_site, upstream):
    site = either_site
    site.policy("acme", budget={"day": "0.1"}, pii={"capture": "none"})
    await site.start()
    upstream.answer = lambda _: Say(
        "Hi", tokens=(10, 1000 if len(upstream.requests) % 2 else 300), delay=0.02
    )

    replies = await asyncio.gather(*(site.chat(body=LIMITED) for _ in range(500)))

    assert {reply.status for reply in replies} == {200, 429}
    assert await spent(site) <= Decimal("0.1")
    _, last = await use_up(site)
    assert (last.json["error"]["code"], last.headers["x-should-retry"]) == ("budget_exceeded", "false")
    assert Decimal("0.09") <= await spent(site) <= Decimal("0.1")
    assert len(await site.calls("call_id")) == len(upstream.requests)
    await site.assert_books_balance()


@pytest.mark.parametrize("rules", [{"budget": {"run": "0.0065"}}, {"limits": {"run_calls": 3}}])
async def test_a_run_with_room_for_three_calls_sends_three_of_twenty(either_site, upstream, rules):
    site = either_site
    site.policy("acme", **rules)
    site.policy("globex", **rules)
    await site.start()
    upstream.answer = FULL_LENGTH

    replies = await asyncio.gather(*(site.chat(body=LIMITED, run="r1") for _ in range(20)))

    assert (Counter(reply.status for reply in replies), len(upstream.requests)) == ({200: 3, 429: 17}, 3)
    assert (await site.chat(body=LIMITED, run="r2")).status == 200
    assert (await site.chat(body=LIMITED, run="r1", key="globex-key")).status == 200


async def test_agents_and_end_users_have_caps_of_their_own(site, upstream):
    agents = {"billing": {"budget": {"month": "0.005"}}}
    site.policy(
        "acme", keys=[key_entry("bot", agent="billing")], agents=agents, budget={"user": {"day": "0.007"}}
    )
    await site.start()
    upstream.answer = FULL_LENGTH

    by_agent, refusal = await use_up(site, key="bot", agent="somebody-else")
    by_user, _ = await use_up(site, user="ann")

    assert (by_agent, by_user) == (2, 3)
    assert "agents.billing.budget.month" in refusal.json["error"]["message"]
    assert (await site.chat(body=LIMITED, user="bo", agent="billing")).status == 200


async def test_the_sdk_does_not_retry_an_exhausted_budget(site):
    site.policy("acme", budget={"day": 0})
    await site.start()

    with pytest.raises(openai.RateLimitError) as refused:
        await site.openai(max_retries=2).chat.completions.create(model="fast", messages=HELLO)

    assert refused.value.code == "budget_exceeded"
    assert await site.sql("SELECT rule FROM audit WHERE action = 'denied'") == [{"rule": "budget.day"}]


async def test_the_output_limit_is_what_the_remainder_pays_for(site, upstream):
    site.policy("acme", budget={"day": "0.002"})
    site.policy("globex", budget={"day": 50})
    site.configure(
        models={"thinker": {"upstream": "main", "model": "gpt-5", "price": {"input": 1, "output": 2}}}
    )
    await site.start()
    upstream.answer = Say("Hi", tokens=(1, 1))

    await site.chat(key="globex-key")
    await site.chat()
    await site.chat(body={"n": 4, "max_tokens": -1})
    await site.chat(body={"model": "thinker"})
    await site.request("POST", "/v1/responses", {"model": "fast", "input": "Hi"})

    ample, small, four, thinker, responses = (each.body for each in upstream.requests)
    assert ample["max_tokens"] == 16_384
    for limit in (small["max_tokens"], thinker["max_completion_tokens"], responses["max_output_tokens"]):
        assert 900 < limit < 1000
    assert 225 < four["max_tokens"] < 250


async def test_a_call_blocked_only_by_holds_waits_and_is_then_told_to_retry(site, upstream, monkeypatch):
    site.policy("acme", budget={"day": "0.003"})
    await site.start()
    finish = asyncio.Event()

    async def slow(_):
        await finish.wait()
        return Say("Hi", tokens=(10, 10))

    upstream.script(slow)
    first = asyncio.create_task(site.chat(body=LIMITED))
    await eventually(lambda: upstream.requests)
    monkeypatch.setattr(ledger, "WAIT_SECONDS", 0.2)
    told = await site.chat(body=LIMITED)
    monkeypatch.setattr(ledger, "WAIT_SECONDS", 30)
    waiting = asyncio.create_task(site.chat(body=LIMITED))
    await asyncio.sleep(0.1)
    finish.set()

    assert (told.status, told.json["error"]["code"], told.headers["retry-after"]) == (429, "budget_busy", "1")
    assert "x-should-retry" not in told.headers
    assert [(await each).status for each in (first, waiting)] == [200, 200]


async def test_an_excess_over_the_hold_is_charged_and_audited(site, upstream):
    site.policy("acme", budget={"day": "0.003"})
    await site.start()
    upstream.script(Say("Hi", tokens=(5000, 1000)))

    await site.chat(body=LIMITED)

    assert await spent(site) == Decimal("0.007")
    assert len(await site.sql("FROM audit WHERE action = 'hold_exceeded'")) == 1
    assert (await site.chat(body={"max_tokens": 1})).status == 429


async def test_holds_cover_what_real_providers_counted(site, upstream):
    site.policy("acme", budget={"day": 100}, allow=EVERYTHING | {"ids": ["*"]})
    site.configure(
        models={
            "*": {"upstream": "main", "price": {"input": 1, "output": 0, "tools": {"code_interpreter": 0}}}
        }
    )
    await site.start()
    files = sorted(shared_path("data", "wire").glob("*.json"))
    await asyncio.to_thread(site.gateway.models.counter.load_in_background().join)

    for file in files:
        recorded = json.loads(file.read_text())
        if recorded["usage"] and "models" not in recorded["request"]:
            path = next(
                each
                for each in ("/chat/completions", "/responses", "/messages")
                if recorded["path"].endswith(each)
            )
            upstream.script(Raw([recorded["body"].encode()], content_type=recorded["content_type"]))
            assert (
                await site.request("POST", f"/v1{path}", recorded["request"], run=file.stem)
            ).status == 200

    assert len(upstream.requests) > 30
    assert await site.sql("SELECT run_id, subject FROM audit WHERE action = 'hold_exceeded'") == []


@pytest.mark.parametrize(
    "body",
    [
        {
            "messages": [
                {"role": "user", "content": [{"type": "image_url", "image_url": {"url": "https://a.test/a"}}]}
            ]
        },
        {"messages": [{"role": "user", "content": "word " * 3000}]},
        {"n": 2},
    ],
)
async def test_images_input_and_choices_enlarge_the_hold(site, body):
    site.policy("acme", budget={"day": "0.003"})
    await site.start()

    assert (await site.chat(body=LIMITED | body)).json["error"]["code"] == "budget_exceeded"
    assert (await site.chat(body=LIMITED)).status == 200


@pytest.mark.parametrize("stream", [False, True])
async def test_history_kept_by_the_provider_enlarges_the_hold(site, upstream, stream):
    site.policy("acme", budget={"day": "0.02"})
    await site.start()
    upstream.script(Say("Hi", tokens=(100, 6000)))
    request = {"model": "fast", "input": "Go on", "max_output_tokens": 6000, "stream": stream}
    first = await site.request("POST", "/v1/responses", request)
    made = first.events[-1]["response"] if stream else first.json

    short = request | {"max_output_tokens": 1000}
    assert (
        await site.request("POST", "/v1/responses", short | {"previous_response_id": made["id"]})
    ).status == 429
    assert (await site.request("POST", "/v1/responses", short)).status == 200


@pytest.mark.parametrize(
    ("body", "remedy"),
    [
        ({"model": "house-model"}, "`price`"),
        ({"models": ["house-model"]}, "`price`"),
        ({"service_tier": "priority"}, "`price"),
        ({"web_search_options": {}}, "`price.tools.web_search`"),
        ({"model": "gpt-4o-audio-preview", "modalities": ["audio"], "audio": {}}, "`price.audio_output`"),
    ],
)
async def test_what_has_no_price_is_refused_under_a_budget(site, upstream, body, remedy):
    site.policy("acme", budget={"month": 100})
    await site.start()

    refused = await site.chat(body=body)

    assert (refused.status, refused.json["error"]["code"], upstream.requests) == (403, "price_unknown", [])
    assert remedy in refused.json["error"]["message"]
    assert (await site.chat(body=body, key="globex-key")).status == 200


async def test_alternative_models_are_held_and_charged_at_their_own_price(site, upstream):
    site.policy("acme", budget={"day": "0.005"})
    await site.start()
    request = LIMITED | {"model": "gpt-4o-mini", "models": ["gpt-4o"]}
    upstream.script(json_reply({"model": "gpt-4o-2024-08-06", "usage": {"prompt_tokens": 1000}}))

    assert (await site.chat(body=request)).status == 429
    await site.chat(body=request, key="globex-key")

    assert await spent(site) == Decimal("0.0025")


async def test_hosted_tools_are_bounded_and_charged(site, upstream):
    site.policy("acme", budget={"day": 5})
    await site.start()
    searches = [{"type": "web_search_call", "id": f"ws_{n}"} for n in range(2)]
    upstream.script(json_reply({"id": "resp_1", "output": searches, "usage": {"input_tokens": 1000}}))

    await site.request(
        "POST", "/v1/responses", {"model": "gpt-4o", "input": "Hi", "tools": [{"type": "web_search_preview"}]}
    )

    assert upstream.requests[0].body["max_tool_calls"] == 5
    assert await spent(site) == Decimal("0.0025") + 2 * Decimal("0.01")


async def test_cancelled_and_failed_calls_and_a_crash_leave_no_hold(either_site, upstream):
    site = either_site
    site.policy("acme", budget={"day": 10}, pii={"capture": "none"})
    await site.spawn()
    upstream.answer = json_reply({"error": {}}, 500)
    await asyncio.gather(*(site.chat(body=LIMITED, route="failed") for _ in range(50)))
    given_up = asyncio.Event()

    async def late(_):
        await given_up.wait()
        return Say("Hi")

    upstream.answer = late
    cancelled = [asyncio.create_task(site.chat(body=LIMITED, route="cancelled")) for _ in range(50)]
    await eventually(lambda: upstream.open_requests == 50)
    for task in cancelled:
        task.cancel()
    await asyncio.wait(cancelled)
    given_up.set()
    await eventually(lambda: upstream.open_requests == 0)
    await eventually(lambda: site.sql("SELECT count(*) FROM calls HAVING count(*) = 100"))
    upstream.answer = Say(delay=60)
    crashed = asyncio.create_task(site.chat(body=LIMITED, route="crashed"))
    await eventually(lambda: upstream.open_requests == 1)
    await site.kill()
    await asyncio.wait([crashed])
    assert crashed.exception()

    await site.start()

    await site.assert_books_balance()
    rows = await site.sql(
        "SELECT route, count(*) AS calls, usage_source, max(cost_usd) AS cost FROM calls GROUP BY ALL"
    )
    by_route = {row["route"]: row for row in rows}
    assert {route: (row["calls"], row["usage_source"]) for route, row in by_route.items()} == {
        "failed": (50, "none"),
        "cancelled": (50, "reported"),
        "crashed": (1, "estimated"),
    }
    assert Decimal("0.002") < by_route["crashed"]["cost"] < Decimal("0.0022")


async def test_a_budget_set_later_counts_what_was_spent_before_a_restart(site, upstream):
    upstream.answer = FULL_LENGTH
    await site.start()
    await site.chat()
    await site.stop()
    site.policy("acme", budget={"month": "0.005"})
    await site.start()

    assert (await use_up(site))[0] == 1


async def test_a_second_gateway_on_the_folder_leaves_live_calls_alone(site, upstream):
    upstream.script(Say("Hi", delay=60))
    await site.spawn()
    call = asyncio.create_task(site.chat())
    await eventually(lambda: upstream.requests)
    await site.start()

    assert await site.gateway.ledger.recover() == 0
    assert await site.calls() == []
    call.cancel()


async def test_rate_limits_say_when_to_retry_and_spare_other_tenants(site, upstream):
    site.policy("acme", limits={"requests_per_minute": 5})
    site.policy("globex", limits={"tokens_per_minute": 200})
    await site.start()

    flood = await asyncio.gather(*(site.chat() for _ in range(100)))
    others = [await site.chat(key="globex-key") for _ in range(3)]

    assert Counter(reply.status for reply in flood) == {200: 5, 429: 95}
    assert [reply.status for reply in others] == [200, 200, 429]
    assert all(
        0 < int(reply.headers["retry-after"]) <= 60 for reply in (*flood, *others) if reply.status == 429
    )
    assert len(await site.sql("FROM audit WHERE rule = 'limits.requests_per_minute'")) < 20


async def test_calls_at_once_are_limited_until_one_ends(site, upstream):
    site.policy("acme", limits={"concurrency": 2})
    await site.start()
    upstream.script(Say(delay=60), Say(delay=60))
    slow = [asyncio.create_task(site.chat()) for _ in range(2)]
    await eventually(lambda: upstream.open_requests == 2)

    assert ((await site.chat()).status, (await site.chat(key="globex-key")).status) == (429, 200)
    for task in slow:
        task.cancel()
    await site.assert_books_balance()
    assert (await site.chat()).status == 200


async def test_a_negative_tool_limit_does_not_shrink_the_hold(site, upstream):
    site.configure(tiktoken=False)  # or it could finish loading between the two calls
    site.policy("acme", budget={"day": "0.001"})
    await site.start()
    request = {"model": "fast", "input": "word " * 5000, "tools": [{"type": "mcp"}]}

    negative, one = [
        await site.request("POST", "/v1/responses", request | {"max_tool_calls": n}) for n in (-1000, 1)
    ]

    assert (negative.status, negative.json["error"]["code"]) == (429, "budget_exceeded")
    holds = [
        float(each.json["error"]["message"].rpartition("$")[2].split(". ")[0]) for each in (negative, one)
    ]
    assert holds[0] == pytest.approx(holds[1], abs=1e-5)  # the longer number is a few tokens more
    assert upstream.requests == []


async def test_a_caller_who_leaves_before_its_hold_is_taken_pays_nothing(site, upstream):
    site.policy("acme", budget={"day": 1})
    await site.start()
    await site.chat(key="globex-key")
    await site.request("GET", "/v1/state/a")  # the tenant's key now exists, so the hold is the first write

    with contextlib.closing(connect_sqlite(site.data / "sluiceway.sqlite")) as other:
        other.execute("BEGIN IMMEDIATE")
        call = asyncio.create_task(site.chat())
        await eventually(lambda: site.gateway.limiter.traffic["acme"].in_flight)
        call.cancel()
        await asyncio.sleep(0.3)

    rows = await eventually(lambda: site.sql("SELECT status, cost_usd FROM calls WHERE tenant = 'acme'"))
    assert (rows, len(upstream.requests)) == ([{"status": 499, "cost_usd": 0}], 1)
    await site.assert_books_balance()


@pytest.mark.parametrize(
    ("budget", "words", "by_bytes"), [(50, 400, True), (1, 400, False), (5, 1100, False)]
)
async def test_only_a_request_that_is_negligible_to_its_budget_is_held_by_its_bytes(
    site, upstream, budget, words, by_bytes
):
    shared_path("tiktoken")
    site.policy("acme", budget={"day": budget, "month": 500})
    await site.start()
    await asyncio.to_thread(site.gateway.models.counter.load_in_background().join)
    upstream.script(Say(delay=60))

    call = asyncio.create_task(site.chat("word " * words, body={"max_tokens": 1}))
    await eventually(lambda: upstream.requests)

    ((held,),) = await site.table("SELECT max(held) FROM spend")
    tokens_a_word = held / 10**6 / words
    assert 5 < tokens_a_word < 7 if by_bytes else 1 < tokens_a_word < 2
    call.cancel()


@pytest.mark.parametrize(
    ("text", "limit", "hint"),
    [("word " * 20_000, 20, "is for its input"), ("Hello?", 10_000, "whole output limit")],
    ids=["input", "output"],
)
async def test_a_refusal_names_the_larger_part_of_the_hold(site, text, limit, hint):
    site.policy("acme", budget={"day": "0.01"})
    await site.start()
    assert hint in (await site.chat(text, body={"max_tokens": limit})).json["error"]["message"]
