"""What the ledger says of each call."""

import asyncio
import json
import os
import socket
from decimal import Decimal

import psutil
import pytest

from tests.support.commands import command
from tests.support.environment import shared_path
from tests.support.site import HELLO, eventually
from tests.support.upstream import DONE, Raw, Say, chunk, json_reply

PRICED = {"upstream": "main", "price": {"input": "0.15", "cached_input": "0.075", "output": "0.60"}}


def plain_reply(usage, **fields):
    choice = {"index": 0, "message": {"role": "assistant", "content": "Hi"}, "finish_reason": "stop"}
    return json_reply({"choices": [choice], "usage": usage} | fields)


def endless():
    return Raw(asyncio.sleep(0.01) if n % 2 else chunk({"content": "word "}) for n in range(6000))


async def read_and_leave(site, events):
    body = {"model": "fast", "messages": HELLO, "stream": True}
    async with site.http.post(
        f"{site.url}/v1/chat/completions", json=body, headers=site.headers()
    ) as response:
        for _ in range(events):
            await response.content.readuntil(b"\n\n")
        response.close()


async def test_tags_and_ids_reach_the_ledger(either_site):
    site = await either_site.start()

    reply = await site.chat(agent="%E5%AE%A2%E6%9C%8D", route="refunds", run="r-1", user="u-7")

    (row,) = await site.calls()
    assert (row["tenant"], row["agent"], row["route"], row["run_id"]) == ("acme", "客服", "refunds", "r-1")
    assert (row["call_id"], row["run_id"]) == (
        reply.headers["x-sluiceway-call"],
        reply.headers["x-sluiceway-run"],
    )
    assert (row["kind"], row["status"], row["cost_usd"]) == ("llm", 200, Decimal("0.00014"))
    assert row["user_id"].startswith("usr_")
    await site.assert_books_balance()


async def test_without_a_run_header_the_trace_is_the_run(site):
    await site.start()
    trace = "4bf92f3577b34da6a3ce929d0e0e4736"

    for parent in (
        f"00-{trace}-00f067aa0ba902b7-01",
        f"00-{trace}-00f067aa0ba902b8-00",
        f"00-{'0' * 32}-1-01",
        "x",
    ):
        await site.chat(headers={"traceparent": parent})

    runs = [row["run_id"] for row in await site.calls()]
    assert runs[:2] == [trace, trace]
    assert len(set(runs)) == 3


async def test_cached_tokens_cost_the_same_streamed_or_plain(site, upstream):
    site.configure(models={"fast": PRICED})
    await site.start()
    usage = {"prompt_tokens": 2000, "completion_tokens": 10, "prompt_tokens_details": {"cached_tokens": 1500}}
    upstream.script(plain_reply(usage), Raw([chunk({"content": "Hi"}, "stop", usage=usage), DONE]))

    await site.chat()
    streamed = await site.chat(body={"stream": True})

    assert streamed.events[0]["choices"][0]["delta"] == {"content": "Hi"}
    cost = (500 * Decimal("0.15") + 1500 * Decimal("0.075") + 10 * Decimal("0.60")) / 10**6
    expected = {"input_tokens": 2000, "cached_tokens": 1500, "output_tokens": 10, "cost_usd": cost}
    assert await site.calls(", ".join(expected)) == [expected, expected]


async def test_reasoning_is_counted_once_wherever_it_is_reported(site, upstream):
    await site.start()
    inside = {"completion_tokens": 100, "completion_tokens_details": {"reasoning_tokens": 70}}
    for usage in (inside, {"completion_tokens": 30}):
        upstream.script(plain_reply({"prompt_tokens": 20, "total_tokens": 120} | usage))
        await site.chat()

    assert (
        await site.calls("output_tokens, reasoning_tokens")
        == [{"output_tokens": 100, "reasoning_tokens": 70}] * 2
    )


async def test_a_running_total_in_every_chunk_is_not_summed(site, upstream):
    await site.start()
    totals = [{"prompt_tokens": 9, "completion_tokens": n} for n in (1, 2, 3)]
    upstream.script(Raw([*(chunk({"content": "a"}, usage=each) for each in totals), chunk({}, "stop"), DONE]))

    await site.chat(body={"stream": True})

    assert await site.calls("input_tokens, output_tokens") == [{"input_tokens": 9, "output_tokens": 3}]


async def test_the_usage_chunk_goes_only_to_a_caller_who_asked(site, upstream):
    await site.start()

    silent = await site.chat(body={"stream": True})
    asking = await site.chat(body={"stream": True, "stream_options": {"include_usage": True}})

    assert upstream.requests[0].body["stream_options"] == {"include_usage": True}
    assert [b"prompt_tokens" in reply.raw for reply in (silent, asking)] == [False, True]
    assert [row["usage_source"] for row in await site.calls()] == ["reported"] * 2


async def test_missing_usage_is_estimated_with_tiktoken(site, upstream):
    shared_path("tiktoken")
    import tiktoken

    await site.start()
    await asyncio.to_thread(site.gateway.models.counter.load_in_background().join)
    answer = "Your parcel left the warehouse on Tuesday. 订单已发货。"
    upstream.script(Raw([chunk({"content": answer}, "stop"), DONE]))

    await site.chat(body={"stream": True})

    (row,) = await site.calls()
    assert row["usage_source"] == "estimated"
    assert row["output_tokens"] == len(tiktoken.get_encoding("o200k_base").encode(answer))


async def test_a_tokenizer_download_that_hangs_blocks_nothing(site, upstream, tmp_path):
    site.configure(tiktoken=True)
    upstream.script(Raw([chunk({"content": "Twelve chars"}, "stop"), DONE]))
    with socket.create_server(("127.0.0.1", 0)) as silent_proxy:
        proxy = f"http://127.0.0.1:{silent_proxy.getsockname()[1]}"
        await site.spawn(TIKTOKEN_CACHE_DIR=str(tmp_path / "empty"), https_proxy=proxy, no_proxy="")

        assert (await site.chat(body={"stream": True})).status == 200
        await site.stop()

    assert site.process.returncode == 0
    assert (await command(site, "sql", "SELECT usage_source, output_tokens FROM calls", "--json")).json == [
        {"usage_source": "estimated", "output_tokens": 3}
    ]


async def test_a_caller_who_hangs_up_is_charged_an_estimate(site, upstream):
    await site.start()
    upstream.script(endless())

    await read_and_leave(site, 3)

    await eventually(lambda: upstream.open_requests == 0)
    (row,) = await eventually(site.calls)
    assert (row["status"], row["usage_source"]) == (499, "estimated")
    assert row["cost_usd"] > 0 and row["output_tokens"] >= 3


async def test_aborted_streams_leave_nothing_behind(site, upstream):
    site.policy("acme", budget={"day": 100}, limits={"concurrency": 200})
    await site.start()
    await site.chat()
    upstream.answer = lambda _: endless()

    def in_use():
        return len(psutil.Process(os.getpid()).net_connections()), len(asyncio.all_tasks())

    sockets, tasks = in_use()
    await asyncio.gather(*(read_and_leave(site, 2) for _ in range(200)))

    await site.assert_books_balance()
    await eventually(lambda: in_use()[0] <= sockets and in_use()[1] <= tasks)
    assert (upstream.open_requests, site.gateway.limiter.traffic["acme"].in_flight) == (0, 0)
    assert len(await site.calls("call_id")) == 201


async def test_an_unknown_price_is_null_and_warned_of(site, upstream, caplog):
    await site.start()
    upstream.script(Say(), json_reply({"error": {}}, 400))

    for _ in range(2):
        await site.chat(body={"model": "house-model-9"})

    assert [row["cost_usd"] for row in await site.calls()] == [None, None]
    assert "No price is known for `house-model-9`" in caplog.text
    await site.stop()
    report = await command(site, "costs", "--json")
    assert (report.json[0]["cost_usd"], report.json[0]["unpriced_calls"]) == (None, 1)
    assert "no known price" in report.err


async def test_the_tier_that_served_sets_the_price(site, upstream):
    price = {"input": 1, "output": 2, "service_tiers": {"priority": {"input": 10, "output": 20}}}
    site.configure(models={"fast": {"upstream": "main", "price": price}})
    await site.start()
    usage = {"prompt_tokens": 1000, "completion_tokens": 0}

    for served in ("priority", "default"):
        upstream.script(plain_reply(usage, service_tier=served))
        await site.chat(body={"service_tier": "priority"})

    assert [row["cost_usd"] for row in await site.calls()] == [Decimal("0.01"), Decimal("0.001")]


async def test_a_background_response_is_charged_once_when_its_usage_shows(site, upstream):
    site.policy("acme", budget={"day": 1})
    await site.start()
    queued = {"id": "resp_bg", "background": True, "status": "queued", "output": [], "usage": None}
    finished = queued | {"status": "completed", "usage": {"input_tokens": 50, "output_tokens": 25}}
    upstream.script(json_reply(queued), json_reply(queued))
    upstream.answer = json_reply(finished)

    await site.request(
        "POST", "/v1/responses", {"model": "fast", "input": "Hi", "background": True}, agent="writer"
    )
    await site.request("GET", "/v1/responses/resp_bg")
    assert await site.table("SELECT 1 FROM spend WHERE held > 0")
    await asyncio.gather(*(site.request("GET", "/v1/responses/resp_bg") for _ in range(3)))

    charged = await site.sql("SELECT agent, cost_usd, usage_source FROM calls WHERE input_tokens > 0")
    assert charged == [{"agent": "writer", "cost_usd": Decimal("0.0001"), "usage_source": "reported"}]
    await site.assert_books_balance()


@pytest.mark.parametrize("nonsense", ["many", -5, None, 10**30, {"a": 1}])
async def test_counts_that_make_no_sense_are_estimated(site, upstream, nonsense):
    await site.start()
    upstream.script(plain_reply({"prompt_tokens": nonsense, "completion_tokens": nonsense}))

    reply = await site.chat()

    assert json.dumps(nonsense) in reply.raw.decode()
    assert [row["usage_source"] for row in await site.calls()] == ["estimated"]


async def test_a_cancelled_background_response_frees_its_hold_and_its_items_are_the_callers(site, upstream):
    site.policy("acme", budget={"day": 1})
    await site.start()
    queued = {"id": "resp_bg", "background": True, "status": "queued"}
    output = [{"id": "msg_late", "type": "message", "content": [{"type": "output_text", "text": "So far"}]}]
    upstream.script(json_reply(queued), json_reply(queued | {"status": "cancelled", "output": output}))

    await site.request("POST", "/v1/responses", {"model": "fast", "input": "Hi", "background": True})
    await site.request("POST", "/v1/responses/resp_bg/cancel")

    await site.assert_books_balance()
    assert await site.sql("SELECT usage_source, output_tokens FROM calls WHERE input_tokens > 0") == [
        {"usage_source": "estimated", "output_tokens": 2}
    ]
    assert (await site.request("POST", "/v1/responses", {"model": "fast", "input": output})).status == 200


async def test_work_that_was_cut_short_is_estimated(site, upstream):
    site.configure(upstreams={"main": site.config["upstreams"]["main"] | {"timeout": 0.5}})
    await site.start()
    running_total = chunk({"content": "a"}, usage={"prompt_tokens": 9, "completion_tokens": 0})
    cut_body = Raw([b'{"choices": ['], content_type="application/json", cut=True)
    upstream.script(Say(delay=5), cut_body, Raw([running_total, chunk({"content": " word" * 60})]))

    for stream in (False, False, True):
        await site.chat(body={"stream": stream})

    rows = await site.calls()
    assert [(row["usage_source"], row["cost_usd"] > 0) for row in rows] == [("estimated", True)] * 3
    assert (rows[2]["input_tokens"], rows[2]["output_tokens"] >= 60) == (9, True)


async def test_a_price_of_input_alone_does_not_make_output_free(site):
    site.configure(models={"fast": {"upstream": "main", "price": {"input": 1}}})
    await site.start()

    await site.chat()
    await site.request("POST", "/v1/embeddings", {"model": "fast", "input": "Hi"})

    assert [row["cost_usd"] for row in await site.calls()] == [None, Decimal("0.0001")]


async def test_a_search_that_translation_drops_is_not_charged(site, upstream):
    site.configure(
        upstreams={"chat": {"base_url": f"{upstream.origin}/v1", "provider": "openai", "api": ["chat"]}},
        models={"searching": {"upstream": "chat", "model": "gpt-4o", "defaults": {"enable_search": True}}},
    )
    await site.start()

    await site.request("POST", "/v1/responses", {"model": "searching", "input": "Hi"})

    assert "enable_search" not in upstream.requests[0].body
    assert await site.calls("cost_usd") == [{"cost_usd": Decimal("0.00045")}]


async def test_a_chats_search_is_charged_whether_the_caller_or_a_default_turns_it_on(site):
    search = {"web_search_options": {}}
    site.configure(models={"searching": {"upstream": "main", "model": "gpt-4o", "defaults": search}})
    await site.start()

    await site.chat(body={"model": "gpt-4o"} | search)
    await site.chat(body={"model": "searching"})

    assert await site.calls("cost_usd") == [{"cost_usd": Decimal("0.00045") + Decimal("0.01")}] * 2
