"""Where a provider reports no usage, a budget takes the hold, and a bill only the tokens that it shows."""

from decimal import Decimal

import pytest

from sluiceway.evals.costs import cost_rows
from tests.gateway.endpoints.test_media import recording
from tests.support.bills import YUAN, serve
from tests.support.upstream import Raw, Say, chunk, json_reply

PRICE = {"input": 1, "output": 2}


@pytest.mark.parametrize("stream", [False, True])
async def test_a_budget_adds_nothing_to_the_charge_for_a_call_that_fails(site, upstream, stream):
    site.configure(models={"slow": {"upstream": "main", "price": PRICE, "timeout": 0.2}})
    site.policy("globex", billing=YUAN)
    await serve(site, billing=YUAN, budget={"month": 50})
    upstream.answer = Raw([chunk({"content": "Hello " * 50})], cut=True) if stream else Say("Hi", delay=2)

    for key in "acme-key", "globex-key":
        await site.chat(body={"model": "slow", "stream": stream}, key=key)

    capped, free = await cost_rows(site.gateway.store, ["tenant", "upstream"])
    assert (capped["upstream"], capped["estimated_calls"]) == ("main", 1)
    assert capped["cost_usd"] > free["cost_usd"]
    assert capped["charge"] == free["charge"] == free["cost_usd"] * Decimal("8.52") > 0


async def test_a_call_that_is_never_settled_is_charged_for_its_input(site, upstream):
    site.configure(models={"slow": {"upstream": "main", "price": PRICE}})
    await serve(site, billing=YUAN, budget={"month": 50})
    upstream.answer = json_reply({"id": "resp_1", "background": True, "status": "queued", "output": []})
    await site.request("POST", "/v1/responses", {"model": "slow", "input": "Hi", "background": True})

    await site.gateway.store.db.write(lambda tx: tx.run("UPDATE open_calls SET deadline = 0"))
    assert await site.gateway.ledger.recover() == 1

    [row] = await cost_rows(site.gateway.store, ["tenant"])
    assert row["cost_usd"] > Decimal("0.03")
    assert row["charge"] == row["input_tokens"] * Decimal("0.00000852") > 0


async def test_a_budget_adds_nothing_to_the_charge_at_another_endpoint(site, upstream):
    site.configure(models={"gpt-4o-transcribe": {"upstream": "main"}})
    site.policy("globex", billing=YUAN)
    await serve(site, billing=YUAN, budget={"month": 50})
    upstream.answer = json_reply({"text": "Hi"})

    for key in "acme-key", "globex-key":
        await site.openai(key).audio.transcriptions.create(model="gpt-4o-transcribe", file=recording(5))

    capped, free = await cost_rows(site.gateway.store, ["tenant"])
    assert capped["cost_usd"] > free["cost_usd"]
    assert capped["charge"] == free["charge"] > 0
