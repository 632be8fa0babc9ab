"""Real providers' replies, cut at random bytes, arrive whole and are metered to their own counts."""

import json
import random

from tests.support.environment import shared_path
from tests.support.site import EVERYTHING, Reply
from tests.support.upstream import Raw

ENDPOINTS = ("/chat/completions", "/responses", "/messages")


def cut(data, rng):
    edges = sorted(rng.sample(range(1, len(data)), min(len(data) // 40 + 1, 150)))
    return [data[start:end] for start, end in zip([0, *edges], [*edges, len(data)], strict=True)]


def is_usage_alone(event):
    return isinstance(event, dict) and event.get("usage") and event.get("choices") == []


async def test_every_recorded_exchange(site, upstream, subtests):
    files = sorted(shared_path("data", "wire").glob("*.json"))
    assert len(files) >= 40
    site.policy("acme", allow=EVERYTHING | {"ids": ["*"]})  # some requests continue an earlier response
    await site.start()
    rng = random.Random(7)
    exchanges = {file.stem: json.loads(file.read_text()) for file in files}

    for name, recorded in exchanges.items():
        with subtests.test(name):
            request, body = recorded["request"], recorded["body"].encode()
            path = next(each for each in ENDPOINTS if recorded["path"].endswith(each))
            upstream.script(Raw(cut(body, rng), recorded["status"], recorded["content_type"]))

            reply = await site.request("POST", f"/v1{path}", request, run=name)

            assert reply.status == recorded["status"]
            events = Reply(200, {}, body).events
            if any(map(is_usage_alone, events)) and "stream_options" not in request:
                assert reply.events == [event for event in events if not is_usage_alone(event)]
            else:
                assert reply.raw == body
            sent = upstream.requests[-1].body
            changed = {key for key in sent | request if sent.get(key) != request.get(key)}
            assert changed <= {"stream_options", "prompt_cache_key"}

    calls = await site.calls()
    for run, recorded in exchanges.items():
        with subtests.test(f"{run} in the ledger"):
            (row,) = [each for each in calls if each["run_id"] == run]
            if recorded["usage"]:
                assert {name: row[f"{name}_tokens"] for name in recorded["usage"]} == recorded["usage"]
                assert row["usage_source"] == "reported"
            elif recorded["status"] == 200:
                assert (row["usage_source"], row["input_tokens"] > 0, row["output_tokens"] > 0) == (
                    "estimated",
                    True,
                    True,
                )
            else:
                assert (row["usage_source"], row["input_tokens"], row["output_tokens"]) == ("none", 0, 0)
