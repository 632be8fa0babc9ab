"""Batches: each request obeys the policy, and the hold stays until the results settle it."""

import asyncio
import json
from decimal import Decimal

import anthropic
import openai
import pytest

from sluiceway.gateway.llm.endpoints.batch_results import settle_batches
from tests.support.site import EVERYTHING, HELLO
from tests.support.upstream import json_reply

CHAT = "/v1/chat/completions"
ROW = "endpoint, model, status, input_tokens, output_tokens, cost_usd"


def line(number=0, url=CHAT, **body):
    request = {"model": "fast", "messages": HELLO, "max_tokens": 1000} | body
    return json.dumps({"custom_id": f"r{number}", "method": "POST", "url": url, "body": request})


async def upload(client, *lines):
    return await client.files.create(
        file=("ann@example.com.jsonl", "\n".join(lines).encode()), purpose="batch"
    )


async def start(client, file):
    return await client.batches.create(input_file_id=file.id, endpoint=CHAT, completion_window="24h")


async def charged(site):
    return [each for each in await site.calls(ROW) if each["endpoint"].endswith("batches.create")]


async def test_a_batch_holds_its_cost_until_its_results_settle_it_once(either_site, account):
    site = either_site
    site.policy("acme", budget={"day": 0.005})
    client = (await site.start()).openai()
    file = await upload(client, line(1), line(2), line(3))
    batch = await start(client, file)
    with pytest.raises(openai.RateLimitError, match="budget"):
        await start(client, file)
    assert (await client.batches.retrieve(batch.id)).status == "validating" and not await charged(site)
    account.finish(batch.id, (100, 200), None, (300, 400))
    done, _ = await asyncio.gather(client.batches.retrieve(batch.id), client.batches.retrieve(batch.id))
    assert [tuple(each.values()) for each in await charged(site)] == [
        ("batches.create", "small-1", 200, 400, 600, Decimal("0.0008"))
    ]
    assert len((await client.files.content(done.output_file_id)).text.splitlines()) == 3
    assert {each.id async for each in client.files.list()} == {file.id, done.output_file_id}
    with pytest.raises(openai.NotFoundError):
        await site.openai("globex-key").files.content(done.output_file_id)
    assert (await site.openai("globex-key").batches.list()).data == []
    await site.assert_books_balance()


async def test_a_batch_that_nobody_asks_about_is_settled_after_a_restart(site, upstream, account):
    tiers = [{"above": 1000, "input": 10, "output": 10}]
    price = {"input": 9, "output": 9, "service_tiers": {"batch": {"input": 1, "output": 1, "tiers": tiers}}}
    site.configure(models={"fast": {"upstream": "main", "model": "small-1", "price": price}})
    client = (await site.start()).openai()
    file = await upload(client, line(1), line(2), line(3))
    cancelled, failed = await start(client, file), await start(client, file)
    await site.stop()
    await site.start()
    account.finish(cancelled.id, (900, 100), (2000, 0), status="cancelled")
    account.finish(failed.id, status="failed")
    upstream.script(json_reply({}, 503), json_reply({}, 503))
    await settle_batches(site.gateway.models)
    assert not await charged(site)
    await settle_batches(site.gateway.models)
    assert [each["cost_usd"] for each in await charged(site)] == [Decimal("0.021"), 0]
    await site.assert_books_balance()


async def test_a_listed_model_is_charged_its_listed_batch_price(site, account):
    account.model = "gpt-4o-mini"
    client = (await site.start()).openai()
    batch = await start(client, await upload(client, line(model="gpt-4o-mini")))
    account.finish(batch.id, (100_000, 10_000))
    await client.batches.retrieve(batch.id)
    assert (await charged(site))[0]["cost_usd"] == Decimal("0.0105")


async def test_a_batch_is_settled_before_its_results_are_deleted(site, account):
    client = (await site.start()).openai()
    batch = await start(client, await upload(client, line()))
    account.finish(batch.id, (10, 900))
    await client.files.delete((await client.batches.list()).data[0].output_file_id)
    await settle_batches(site.gateway.models)
    assert [each["cost_usd"] for each in await charged(site)] == [Decimal("0.000905")]


@pytest.mark.parametrize(
    "results", [{"output_file_id": "expired"}, {"output_file_id": "", "output_blob": "https://example.com/b"}]
)
async def test_a_batch_whose_results_cannot_be_read_is_charged_its_hold(site, account, results):
    site.policy("acme", budget={"day": 1})
    client = (await site.start()).openai()
    batch = await start(client, await upload(client, line()))
    account.things[batch.id][1].update(results, status="completed", request_counts={"completed": 1})
    await settle_batches(site.gateway.models)
    assert Decimal("0.001005") <= (await charged(site))[0]["cost_usd"] < Decimal("0.002")


@pytest.mark.parametrize(
    ("second", "status", "words"),
    [
        (line(tools=[{"type": "function", "function": {"name": "wire_money"}}]), 403, "wire_money"),
        (line(messages=[{"role": "user", "content": [{"file": {"file_id": "f1"}}]}]), 404, "No such file"),
        (line(model="other"), 400, "same model"),
        (line(url="/v1/images/generations"), 400, "`url` must be"),
        (line()[:-5], 400, "not valid JSON"),
        (line(messages=[{"role": "user", "content": "I am ann@example.com"}]), 403, "personal data"),
    ],
    ids=range(6),
)
async def test_each_line_obeys_the_policy(site, upstream, second, status, words):
    site.policy("acme", allow=EVERYTHING | {"tools": []}, pii={"upstream": "block"})
    with pytest.raises(openai.APIStatusError, match=f"Line 2: .*{words}") as refusal:
        await upload((await site.start()).openai(), line(), second)
    assert (refusal.value.status_code, upstream.requests) == (status, [])


async def test_lines_are_masked_and_limited_however_the_file_was_saved(site, upstream, account):
    site.policy("acme", pii={"upstream": "mask"}, budget={"day": 1})
    client = (await site.start()).openai()
    said = line(messages=[{"role": "user", "content": "I am ann@example.com"}], max_tokens=None)
    file = await upload(client, "\ufeff" + said + "\r", "", line(2) + "\r", "")
    assert b"ann@" not in upstream.requests[0].raw
    assert [json.loads(each)["body"]["max_tokens"] for each in account.contents[file.id].splitlines()] == [
        16384,
        1000,
    ]
    with pytest.raises(openai.BadRequestError, match="UTF-8"):
        await client.files.create(file=("a.jsonl", said.encode("utf-16")), purpose="batch")


async def test_a_file_that_was_not_checked_for_todays_policy_starts_no_batch(site, account):
    client = (await site.start()).openai()
    unchecked = await client.files.create(file=("a.jsonl", line().encode()), purpose="user_data")
    with pytest.raises(openai.BadRequestError, match="`purpose` batch"):
        await start(client, unchecked)
    file = await upload(client, line())
    for rules, words in [
        ({"budget": {"day": 1}}, "Upload it again"),
        ({"allow": {"models": ["other"]}}, "use the model `fast`"),
        ({"pii": {"upstream": "reversible"}}, "neither masked nor restored"),
    ]:
        await site.stop()
        site.policy("acme", **rules)
        with pytest.raises(openai.PermissionDeniedError, match=words):
            await start((await site.start()).openai(), file)
    assert not account.lines


async def test_an_anthropic_batch_is_read_through_the_gateway(site, account):
    site.policy("acme", budget={"day": 1})
    batches = (await site.start()).anthropic().messages.batches
    params = {"model": "fast", "max_tokens": 500, "messages": HELLO}
    batch = await batches.create(requests=[{"custom_id": name, "params": params} for name in "ab"])
    account.finish(batch.id, (100, 200), None)
    assert (await batches.list()).data[0].results_url == f"{site.url}/v1/messages/batches/{batch.id}/results"
    assert [each.result.type async for each in await batches.results(batch.id)] == ["succeeded", "expired"]
    assert [each["cost_usd"] for each in await charged(site)] == [Decimal("0.00025")]
    with pytest.raises(anthropic.NotFoundError):
        await site.anthropic("globex-key").messages.batches.cancel(batch.id)
    with pytest.raises(anthropic.RateLimitError, match="budget"):
        await batches.create(requests=[{"custom_id": "a", "params": params | {"max_tokens": 1_000_000}}])
    await batches.delete(batch.id)
    await site.assert_books_balance()


async def test_a_batch_that_the_upstream_refuses_is_not_sent_again_or_charged(site, upstream, account):
    site.configure(upstreams={"main": site.config["upstreams"]["main"] | {"retries": 2}})
    site.policy("acme", budget={"day": 1})
    client = (await site.start()).openai()
    file = await upload(client, line())
    upstream.script(json_reply({}, 500))
    with pytest.raises(openai.InternalServerError):
        await start(client, file)
    assert [each["cost_usd"] for each in await charged(site)] == [0]
    await site.assert_books_balance()
