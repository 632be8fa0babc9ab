"""With default settings, what providers bill never passes a cap, whatever is asked of them."""

import asyncio
import contextlib
import random
from decimal import Decimal

import pytest

from sluiceway.metering import ledger
from tests.support import billing
from tests.support.site import HELLO

TEXTS = (
    "Where is my order? ",
    "3.14159,2718281,1414213\n",
    "订单已经发货，请耐心等待。",
    "def f(x):\n    return x\n",
)
PNG = "data:image/png;base64," + "iVBORw0KGgo" * 40
PDFS = [billing.pdf(pages) for pages in (1, 12)]


def chat_request(rng, text):
    model = rng.choice(["gpt-5", "gpt-4o", "gpt-4o-mini", "qwen-plus", "llama3", "small-server", "deployed"])
    image = {"type": "image_url", "image_url": {"url": rng.choice([PNG, "https://example.com/a"])}}
    file = {"type": "file", "file": {"file_data": f"data:application/pdf;base64,{rng.choice(PDFS)}"}}
    parts = [{"type": "text", "text": text}, *rng.choice([[], [], [image] * rng.randint(1, 4), [file]])]
    name = rng.choice(["max_tokens", "max_completion_tokens"])
    limit = rng.choice([{}, {}, {name: rng.choice([0, -1, 50, 2000])}, {"n": 3}])
    return "chat/completions", {"model": model, "messages": [{"role": "user", "content": parts}], **limit}


def responses_request(rng, text):
    media = [
        {"type": "input_image", "image_url": PNG},
        {"type": "input_file", "file_data": rng.choice(PDFS)},
        {"type": "input_file", "file_url": "https://example.com/a.pdf"},
    ]
    parts = [{"type": "input_text", "text": text}, *rng.sample(media, rng.choice([0, 0, 1]))]
    more = rng.choice([{}, {"max_output_tokens": 500}, {"tools": [{"type": "web_search"}]}])
    model = rng.choice(["gpt-5", "gpt-4o-mini"])
    return "responses", {"model": model, "input": [{"role": "user", "content": parts}], **more}


def messages_request(rng, text):
    media = [
        {"type": "image", "source": {"type": "url", "url": "https://example.com/a"}},
        {"type": "document", "source": {"type": "base64", "data": rng.choice(PDFS)}},
    ]
    parts = [{"type": "text", "text": text}, *rng.sample(media, rng.choice([0, 0, 1]))]
    tools = [
        {"type": "web_search_20250305", "name": "web_search"},
        {"type": "web_fetch_20260318", "name": "web_fetch"},
    ]
    body = {"model": "claude-haiku-4-5", "max_tokens": rng.choice([0, 200, 4000])}
    body |= {
        "messages": [{"role": "user", "content": parts}],
        "tools": rng.sample(tools, rng.choice([0, 0, 1, 2])),
    }
    return "messages", body


async def test_a_fetched_pdf_is_held_though_no_limit_applies_to_it(site, upstream):
    site.configure(**billing.settings(upstream))
    site.policy("acme", budget={"day": "0.4"})
    await site.start()
    upstream.answer = biller = billing.Biller(delay=0)
    fetch = {"type": "web_fetch_20260318", "name": "web_fetch", "max_content_tokens": 900}
    body = {"model": "claude-haiku-4-5", "max_tokens": 200, "messages": HELLO, "tools": [fetch]}

    replies = [await site.request("POST", "/v1/messages", body) for _ in range(4)]

    assert (replies[0].status, replies[-1].status) == (200, 429)
    assert Decimal("0.15") < biller.bill <= Decimal("0.4")


@pytest.mark.parametrize(("seed", "cap"), [(1, "0.05"), (2, "0.4"), (3, "2"), (4, "8"), (5, "30")])
async def test_mixed_traffic_from_many_callers_never_passes_a_cap(site, upstream, monkeypatch, seed, cap):
    monkeypatch.setattr(ledger, "WAIT_SECONDS", 0.1)
    rng, cap = random.Random(seed), Decimal(cap)
    site.configure(**billing.settings(upstream))
    site.policy("acme", budget={"day": str(cap)}, pii={"capture": "none"})
    await site.start()
    upstream.answer = biller = billing.Biller(delay=0.02)
    requests = [
        (
            *rng.choice([chat_request, chat_request, responses_request, messages_request])(rng, text),
            rng.random(),
        )
        for text in (rng.choice(TEXTS) * rng.choice([1, 30, 400]) for _ in range(120))
    ]

    async def caller():
        while requests:
            path, body, chance = requests.pop()
            with contextlib.suppress(TimeoutError):  # one in five gives up
                async with asyncio.timeout(0.015 if chance < 0.2 else None):
                    reply = await site.request("POST", f"/v1/{path}", body | {"stream": chance * 100 % 2 < 1})
                    assert reply.status in (200, 400, 429), reply.raw

    await asyncio.gather(*(caller() for _ in range(15)))
    while (await site.chat(body={"model": "gpt-5", "messages": HELLO})).status == 200:
        pass

    await site.assert_books_balance()
    while (await site.chat(body={"model": "gpt-5", "messages": HELLO})).status == 200:
        pass
    (charged,) = await site.sql("SELECT sum(cost_usd) AS cost FROM calls")
    assert cap * Decimal("0.97") < biller.bill <= charged["cost"] <= cap
    assert await site.sql("SELECT subject FROM audit WHERE action = 'hold_exceeded'") == []
