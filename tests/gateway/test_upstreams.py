"""What goes upstream, what comes back, and what happens when an upstream fails."""

import asyncio
import email.utils
import time

import pytest

from benchmarks.ports import reserved_port
from sluiceway.gateway.upstreams.retries import retry_wait
from tests.support.site import HELLO, UPSTREAM_KEY
from tests.support.upstream import Raw, Say, chunk, json_reply, sse

BUSY = {"error": {"message": "Slow down", "code": "rate_limit_exceeded"}}


def with_fallback(site, **main):
    site.configure(
        upstreams={"first": {"base_url": site.upstream.url, "retries": 0} | main},
        models={"flaky": {"upstream": "first", "fallbacks": ["fast"]}},
    )


async def test_unknown_fields_and_images_reach_the_upstream(site, upstream):
    await site.start()
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,iVBORw0KGgo=", "detail": "low"}}
    body = {
        "messages": [{"role": "user", "content": [image], "novel": 1}],
        "enable_thinking": False,
        "invented": {"nested": [1.0, 1e-7, 2**70, None, "订单"]},
    }

    await site.chat(body=body)

    assert upstream.requests[0].body == body | {"model": "small-1"}


async def test_a_repeated_key_means_the_same_upstream(site, upstream):
    site.policy("acme", allow={"models": ["cheap"]})
    await site.start()

    await site.request("POST", "/v1/chat/completions", b'{"model": "dear", "messages": [], "model": "cheap"}')

    assert b"dear" not in upstream.requests[0].raw


async def test_credentials_cross_in_neither_direction(site, upstream):
    await site.start()
    starred = f"{UPSTREAM_KEY[:8]}**********{UPSTREAM_KEY[-4:]}"
    rejected = {"error": {"message": f"Bad key {UPSTREAM_KEY}, shown as {starred}."}}
    leaks = {"set-cookie": "a=b", "openai-organization": "org-1", "x-request-id": "req_1"}
    upstream.script(json_reply(rejected, 401, **leaks), Raw([chunk({"content": "a"}), sse(rejected)]))
    extra = {"x-api-key": "acme-key", "cookie": "c=d", "openai-organization": "org-2", "baggage": "e=f"}

    plain = await site.chat(headers=extra, user="u-1")
    streamed = await site.chat(body={"stream": True})

    sent = upstream.requests[0].headers
    assert sent["authorization"] == f"Bearer {UPSTREAM_KEY}"
    assert not [name for name in sent if name in extra or name.startswith("x-sluiceway")]
    assert (
        plain.json
        == streamed.events[-1]
        == {"error": {"message": "Bad key [redacted], shown as [redacted]."}}
    )
    assert (plain.status, [name for name in leaks if name in plain.headers]) == (401, ["x-request-id"])


@pytest.mark.parametrize(
    ("settings", "path"),
    [
        ({"base_url": "{}", "api_version": "2024-10-21"}, "/openai/deployments/gpt 4o/chat/completions"),
        (
            {"base_url": "{}/openai/deployments/d1?api-version=2024-10-21"},
            "/openai/deployments/d1/chat/completions",
        ),
    ],
)
async def test_azures_url_and_header(site, upstream, settings, path):
    azure = settings | {"base_url": settings["base_url"].format(upstream.origin), "api_key": "azure-key"}
    site.configure(upstreams={"azure": azure}, models={"fast": {"upstream": "azure", "model": "gpt 4o"}})
    await site.start()

    assert (await site.chat()).status == 200

    (sent,) = upstream.requests
    assert (sent.path, sent.query) == (path, {"api-version": "2024-10-21"})
    assert (sent.headers["api-key"], "authorization" in sent.headers) == ("azure-key", False)


async def test_a_retry_waits_as_asked_and_gets_a_row_of_its_own(site, upstream):
    with_fallback(site, retries=2)
    await site.start()
    upstream.script(json_reply(BUSY, 429, **{"retry-after-ms": "700"}))

    reply = await site.chat(body={"model": "flaky"})

    first, second = await site.calls()
    assert [(row["attempt"], row["status"], row["alias"]) for row in (first, second)] == [
        (1, 429, "flaky"),
        (2, 200, "flaky"),
    ]
    assert (second["started_at"] - first["started_at"]).total_seconds() >= 0.69
    assert (reply.headers["x-sluiceway-call"], first["run_id"]) == (second["call_id"], second["run_id"])


def test_retry_after_is_read_in_each_of_its_forms():
    soon = email.utils.formatdate(time.time() + 6, usegmt=True)

    assert retry_wait({"retry-after": "3"}, 0) == 3
    assert retry_wait({"retry-after": "3", "retry-after-ms": "40"}, 0) == 0.04
    assert 3 < retry_wait({"retry-after": soon}, 0) <= 6
    assert retry_wait({"retry-after": "soon"}, 0) <= 0.25
    assert retry_wait({"retry-after": "3600"}, 0) is None


@pytest.mark.parametrize(
    ("failure", "status"),
    [
        (lambda: json_reply(BUSY, 503), 503),
        (lambda: json_reply(BUSY, 429, **{"retry-after": "3600"}), 429),
        (lambda: Say(delay=5), 504),
        (lambda: Raw([], cut=True), 502),
        (lambda: Raw([b"<html>Welcome</html>"], content_type="text/html"), 502),
        (lambda: Raw([], 307, headers={"location": "/elsewhere"}), 502),
    ],
)
async def test_a_failure_before_the_first_byte_falls_back(site, upstream, failure, status):
    with_fallback(site, timeout=0.5)
    await site.start()
    upstream.script(failure())

    reply = await site.chat(body={"model": "flaky", "stream": True})

    assert (reply.status, reply.events[-1]) == (200, "[DONE]")
    assert [(row["model"], row["status"]) for row in await site.calls()] == [
        ("flaky", status),
        ("small-1", 200),
    ]


async def test_nothing_is_retried_after_the_first_byte(site, upstream):
    with_fallback(site, retries=2)
    await site.start()
    upstream.script(Raw([chunk({"content": "Half"})]))

    reply = await site.chat(body={"model": "flaky", "stream": True})

    assert (len(upstream.requests), reply.events[-1]["error"]["code"]) == (1, "upstream_broken")


@pytest.mark.parametrize(("status", "headers"), [(400, {}), (500, {"x-should-retry": "false"})])
async def test_a_final_error_keeps_its_status_and_body(site, upstream, status, headers):
    with_fallback(site, retries=2)
    await site.start()
    upstream.script(Raw([b"[not, even json"], status, "text/plain", headers))

    reply = await site.chat(body={"model": "flaky"})

    assert (reply.status, reply.raw, len(upstream.requests)) == (status, b"[not, even json", 1)


async def test_a_fallback_that_the_policy_denies_is_not_used(site, upstream):
    with_fallback(site)
    site.policy("acme", allow={"models": ["flaky"]})
    await site.start()
    upstream.script(json_reply(BUSY, 503, **{"retry-after": "7"}))

    reply = await site.chat(body={"model": "flaky"})

    assert (reply.status, reply.headers["retry-after"], len(upstream.requests)) == (503, "7", 1)
    assert reply.json["error"]["message"].startswith(BUSY["error"]["message"])
    assert reply.json["error"]["message"].endswith("` was skipped: The policy does not allow this model.")
    upstream.script(json_reply(BUSY, 400))  # no fallback would have been tried
    assert (await site.chat(body={"model": "flaky"})).json == BUSY


async def test_a_dead_upstream_is_named_and_costs_nothing(site):
    site.configure(upstreams={"main": {"base_url": f"http://127.0.0.1:{reserved_port()}/v1", "retries": 1}})
    await site.start()

    reply = await site.chat()

    assert (reply.status, reply.json["error"]["message"]) == (
        502,
        "`main` could not be reached: connection refused.",
    )
    assert (
        await site.calls("status, cost_usd, usage_source")
        == [{"status": 502, "cost_usd": 0, "usage_source": "none"}] * 2
    )


async def test_a_credential_in_a_header_or_the_url_is_not_echoed(site, upstream):
    token, code = "tok-0123456789abcdefghij", "code-0123456789abcdefghij"
    headers = {"proxy-token": f"Bearer {token}", "x-region": "east"}
    site.configure(upstreams={"main": {"base_url": f"{upstream.url}?code={code}", "headers": headers}})
    await site.start()
    upstream.script(json_reply({"error": {"message": f"{token} and {code} are unknown in east."}}, 401))

    assert (await site.chat()).json["error"]["message"] == "[redacted] and [redacted] are unknown in east."


@pytest.mark.parametrize("words", ["`temperature` may only be 1.", "prompt is too long: 9000 tokens"])
async def test_the_last_error_tells_how_the_other_model_failed(site, upstream, words):
    with_fallback(site)
    await site.start()
    refused = {"error": {"message": f"{words} {UPSTREAM_KEY}"}}
    upstream.answer = lambda sent: json_reply(
        *((BUSY, 503) if sent.body["model"] == "flaky" else (refused, 400))
    )

    for _ in range(8):  # by the last of which the first model is cooling down, and is tried last
        message = (await site.chat(body={"model": "flaky"})).json["error"]["message"]
        assert "Slow down" in message and UPSTREAM_KEY not in message
        # Clients shorten their history on those words, which the model that they asked for does not need.
        assert (
            ("too small a context" in message and words not in message)
            if "long" in words
            else words in message
        )
    assert "`fast` at `main` also failed with 400" in message


def kept_alive(*chunks):
    for each in chunks:
        yield each
        yield asyncio.sleep(0.02)


COMMENT = b": OPENROUTER PROCESSING\n\n"


@pytest.mark.parametrize(
    ("api", "first", "filler"),
    [
        ("chat", [], COMMENT),
        ("messages", [], COMMENT),
        ("chat", [chunk({"content": "Half"})], COMMENT),
        ("chat", [], sse({"type": "ping"}, "ping")),
    ],
)
async def test_keep_alives_do_not_put_off_the_timeout(site, upstream, api, first, filler):
    site.configure(upstreams={"main": {"base_url": upstream.url, "timeout": 0.2, "api": ["chat"]}})
    await site.start()
    upstream.script(Raw(kept_alive(*first, *[filler] * 150)))

    path = "/v1/chat/completions" if api == "chat" else "/v1/messages"
    body = {"model": "fast", "messages": HELLO, "max_tokens": 9, "stream": True}
    assert b"did not answer within 0.2 s" in (await site.request("POST", path, body)).raw


async def test_content_between_keep_alives_does_put_it_off(site, upstream):
    site.configure(upstreams={"main": {"base_url": upstream.url, "timeout": 1}})
    await site.start()
    upstream.script(
        Raw(kept_alive(*[COMMENT, chunk({"content": "a"})] * 35, chunk({}, "stop"), sse("[DONE]")))
    )

    assert (await site.chat(body={"stream": True})).events[-1] == "[DONE]"
