"""A real llama.cpp server behind the gateway. docs/contributing.md says how to run it."""

import asyncio
import contextlib
import os
import re

import aiohttp
import pytest

from benchmarks.ports import reserved_port
from tests.support.apis import Client
from tests.support.environment import program
from tests.support.site import eventually


@pytest.mark.slow
async def test_the_ledger_equals_llama_cpps_own_counts(site):
    model = os.environ.get("SLUICEWAY_TEST_GGUF") or pytest.skip("SLUICEWAY_TEST_GGUF names no model file")
    origin = f"http://127.0.0.1:{(port := reserved_port())}"
    options = (
        "--host",
        "127.0.0.1",
        "--port",
        str(port),
        "--jinja",
        "--offline",
        "--metrics",
        "--threads",
        "1",
    )
    server = await asyncio.create_subprocess_exec(program("llama-server"), "-m", model, *options)

    async def metrics():
        with contextlib.suppress(aiohttp.ClientError):
            async with site.http.get(f"{origin}/metrics") as reply:
                return reply.ok and await reply.text()

    try:
        await eventually(metrics, 90)
        at = {"base_url": f"{origin}/v1"}
        site.configure(
            upstreams={"main": at, "chat": at | {"api": ["chat"]}},
            models={"translated": site.config["models"]["fast"] | {"upstream": "chat"}},
        )
        await site.start()
        client, messages = site.openai(), [{"role": "user", "content": "Name three fruits. 用中文。"}]
        for stream in (False, True):
            asked = {"model": "fast", "stream": stream}
            replies = [
                await client.chat.completions.create(**asked, messages=messages, max_tokens=24),
                await client.responses.create(**asked, input="Count to five.", max_output_tokens=24),
                await site.anthropic().messages.create(**asked, messages=messages, max_tokens=24),
                await client.completions.create(**asked, prompt="Once upon a time", max_tokens=24),
            ]
            for reply in replies if stream else ():
                assert len([event async for event in reply]) > 2
            for api, limit in (("messages", "max_tokens"), ("responses", "max_output_tokens")):
                question, more = (
                    "What is the capital of France?",
                    {limit: 24, "extra_body": {"temperature": 0}},
                )
                answer = await Client(site, api, "translated", question, stream=stream, **more).next()
                row = (await site.calls())[-1]
                assert "Paris" in answer.text
                assert answer.usage == (row["input_tokens"], row["cached_tokens"], 0, row["output_tokens"])
        counted = dict(re.findall(r"^llamacpp:(\w+) (\d+)$", await metrics(), re.MULTILINE))
    finally:
        server.terminate()
        await server.wait()

    rows = await site.calls()
    assert [(row["status"], row["usage_source"]) for row in rows] == [(200, "reported")] * 12
    assert sum(row["output_tokens"] for row in rows) == int(counted["tokens_predicted_total"])
    assert sum(row["input_tokens"] - row["cached_tokens"] for row in rows) == int(
        counted["prompt_tokens_total"]
    )
