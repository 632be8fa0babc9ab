"""Each API's official SDK, against an upstream of each API."""

import itertools
import json
from decimal import Decimal

import pytest

from tests.support.apis import APIS, CROSSING, PAIRS, PATHS, Client, ask, assert_well_formed
from tests.support.site import EVERYTHING
from tests.support.upstream import Raw, Say, chunk, json_reply, sse

CALLS = [("weather", {"city": "北京"}), ("time", {"city": 'Paris "Centre"'})]
TOOLS = ["weather", "time"]
THINKS = {
    "chat": {"reasoning_effort": "low"},
    "responses": {"reasoning": {"effort": "low"}},
    "messages": {"thinking": {"type": "enabled", "budget_tokens": 2000}},
}
STOPS = {
    "chat": ("tool_calls", "stop"),
    "responses": ("completed",) * 2,
    "messages": ("tool_use", "end_turn"),
}
USAGE = {"include_usage": True}
EMAIL = "ann.lee@example.com"


@pytest.mark.parametrize("stream", [True, False])
async def test_a_loop_with_two_parallel_tools(apis, upstream, stream, subtests):
    await apis.start()
    for caller, api in PAIRS:
        with subtests.test(f"{caller} to {api}"):
            upstream.script(
                Say("Looking.", CALLS, (130, 20), thinking="Two lookups.", cache=(100, 20)),
                Say("晴, at noon.", tokens=(200, 7)),
            )
            client = Client(apis, caller, api, "Weather and time?", TOOLS, stream, **THINKS[caller])

            first = await client.next()
            client.answer({first.calls[0][0]: "Sunny", first.calls[1][0]: "12:00"})
            last = await client.next()

            assert (first.text, first.thinking, last.text) == ("Looking.", "Two lookups.", "晴, at noon.")
            assert [call[1:] for call in first.calls] == CALLS
            assert (first.stop, last.stop) == STOPS[caller]
            assert (first.usage, last.usage) == ((130, 100, 20, 20), (200, 0, 0, 7))
            sent = upstream.requests[-1]
            assert sent.path == PATHS[api]
            assert ("x-api-key" in sent.headers) == (api == "messages")
            assert all(each.encode() in sent.raw for each in ("Two lookups.", "Sunny", "12:00"))
            assert sent.body.keys() & {"thinking", "reasoning", "reasoning_effort"}
            rows = (await apis.calls())[-2:]
            assert [(r["endpoint"], r["usage_source"], r["finish_reason"], r["cost_usd"]) for r in rows] == [
                (caller, "reported", "tool_call", Decimal(10 + 10 + 25 + 40) / 10**6),
                (caller, "reported", "stop", Decimal(200 + 14) / 10**6),
            ]
            assert rows[0]["run_id"] == rows[1]["run_id"]
    await apis.assert_books_balance()


async def test_streams_are_well_formed(apis, upstream):
    await apis.start()
    upstream.answer = Say("Looking.", CALLS, thinking="Hm.")
    for caller, api in CROSSING:
        assert_well_formed(caller, (await ask(apis, caller, api, tools=TOOLS, stream=True)).events)


@pytest.mark.parametrize("stream", [True, False])
async def test_masking_is_the_same(apis, upstream, stream):
    apis.policy("acme", pii={"upstream": "reversible"})
    await apis.start()

    def echo(received):
        said = received.raw.decode().partition("Write to ")[2].partition(" now")[0]
        return Say(f"Writing to {said}.", [("weather", {"city": said})], piece=3, thinking=f"Mail {said}.")

    upstream.answer = echo
    for caller, api in CROSSING:
        client = Client(apis, caller, api, f"Write to {EMAIL} now", TOOLS, stream, **THINKS[caller])
        answer = await client.next()
        client.answer({answer.calls[0][0]: f"Sent to {EMAIL}"})
        await client.next()

        assert (answer.text, answer.calls[0][2]) == (f"Writing to {EMAIL}.", {"city": EMAIL})
        assert answer.thinking.startswith("Mail [" if caller == "messages" else f"Mail {EMAIL}")
        assert b"Mail [" in upstream.requests[-1].raw
    assert not any(EMAIL.encode() in each.raw for each in upstream.requests)
    captured = json.dumps(await apis.sql("SELECT * FROM messages"), default=str)
    assert "Writing to" in captured
    assert EMAIL not in captured


@pytest.mark.parametrize("stream", [True, False])
async def test_a_masked_reply_shows_nothing_and_its_thinking_still_returns(apis, upstream, stream):
    apis.policy("acme", pii={"reply": "mask"})
    await apis.start()
    upstream.answer = Say(f"It is {EMAIL}.", CALLS[:1], piece=3, thinking=f"I found {EMAIL}.")
    for caller, api in CROSSING:
        client = Client(apis, caller, api, tools=TOOLS, stream=stream, **THINKS[caller])
        client.answer({(await client.next()).calls[0][0]: "Sunny"})
        await client.next()

        assert "It is [" in json.dumps(client.history)
        assert EMAIL not in json.dumps(client.history)
        assert (b"I found " if api == "chat" else f"I found {EMAIL}".encode()) in upstream.requests[-1].raw


@pytest.mark.parametrize("api", ["responses", "messages"])
async def test_a_graph_runs_on_any_upstream(apis, upstream, api):
    member = {"description": "Where a parcel is", "model": api, "instruction": "Answer briefly."}
    apis.configure(graphs={"support": {"supervisor": {"model": api, "members": {"shipping": member}}}})
    await apis.start()

    def supervise(received):
        (offered,) = received.body["tools"]
        argument = next(iter((offered.get("parameters") or offered["input_schema"])["properties"]))
        return Say("", [(offered["name"], {argument: "Find A1002."})], thinking="Ask shipping.")

    upstream.script(supervise, Say("In Oslo."), Say("It is in Oslo."))

    answer = await Client(apis, "chat", "graph/support", "Where is A1002?").next()

    assert answer.text == "It is in Oslo."
    assert {each.path for each in upstream.requests} == {PATHS[api]}
    assert b"Ask shipping." in upstream.requests[-1].raw


async def test_a_budget_limits_the_output_under_the_upstreams_own_name(apis, upstream):
    apis.policy("acme", budget={"run": 0.01})
    await apis.start()
    for caller, api in CROSSING:
        assert (await ask(apis, caller, api, **THINKS[caller])).status == 200
        limit = upstream.requests[-1].body["max_output_tokens" if api == "responses" else "max_tokens"]
        assert limit == 4000 if caller == "messages" else 1000 < limit < 5000
    refused = await ask(apis, "messages", "chat", max_tokens=9000)
    assert refused.json["error"]["code"] == "budget_exceeded"
    await apis.assert_books_balance()


async def test_tool_rules_are_the_same(apis, upstream):
    apis.policy("acme", allow=EVERYTHING | {"tools": ["weather"]})
    await apis.start()
    upstream.answer = Say("", [("refund", {"order": "A1002"})])
    for caller, api in CROSSING:
        assert (await ask(apis, caller, api, tools=["refund"])).status == 403
        for stream in (False, True):
            reply = await ask(apis, caller, api, tools=["weather"], stream=stream)
            assert b"permission_denied" in reply.raw
            assert b"A1002" not in reply.raw
    assert [row["input_tokens"] > 0 for row in await apis.calls()] == [True] * 12


async def test_stored_ids_stay_their_owners(apis, upstream):
    await apis.start()
    file = [{"type": "document", "source": {"type": "file", "file_id": "file-of-globex"}}]
    hidden = [{"type": "document", "source": {"type": "text", "data": "fileid://file-of-globex"}}]

    assert (await ask(apis, "messages", "chat", file)).status == 404
    assert "a file that the provider stores" in (await ask(apis, "messages", "chat", hidden)).raw.decode()
    assert upstream.requests == []


@pytest.mark.parametrize("failure", ["status", "event"])
async def test_a_fallback_crosses_apis_and_comes_back(apis, upstream, failure):
    """The first model's own API would refuse the signature that the other's thinking came with."""
    for first, second in CROSSING:
        apis.configure(models={f"{first}-{second}": apis.config["models"][first] | {"fallbacks": [second]}})
    await apis.start()
    error = {"type": "error", "error": {"type": "overloaded_error", "message": "Busy."}}
    for caller in APIS:
        for first, second in CROSSING:
            busy = json_reply(error, 503) if failure == "status" else Raw([sse(error, "error")])
            upstream.script(busy, Say("", CALLS[:1], thinking="Hm."), Say("Done."))
            client = Client(apis, caller, f"{first}-{second}", tools=TOOLS)

            client.answer({(await client.next()).calls[0][0]: "Sunny"})

            assert (await client.next()).text == "Done."
            assert [each.path for each in upstream.requests[-3:]] == [
                PATHS[each] for each in (first, second, first)
            ]


async def test_a_fallback_that_cannot_carry_the_request_is_passed_over(apis, upstream):
    apis.configure(models={"both": apis.config["models"]["chat"] | {"fallbacks": ["responses", "messages"]}})
    await apis.start()
    upstream.script(json_reply({"error": {"message": "Busy."}}, 503))

    assert (await ask(apis, "chat", "both", stop=["END"])).status == 200
    assert upstream.requests[-1].body["stop_sequences"] == ["END"]
    assert [row["upstream"] for row in await apis.calls()] == ["chat", "messages"]


@pytest.mark.parametrize(
    ("failure", "words"),
    [
        (json_reply({"error": {"message": "Busy."}}, 503), "Busy."),
        (Raw([b"Bad gateway"], 502, "text/plain"), "Bad gateway"),
        (json_reply({}, 307), "redirect"),
    ],
)
@pytest.mark.parametrize(("first", "second"), [("chat", "responses"), ("responses", "chat")])
async def test_the_last_error_names_what_was_passed_over(apis, upstream, failure, words, first, second):
    apis.configure(models={"both": apis.config["models"][first] | {"fallbacks": [second]}})
    await apis.start()
    upstream.answer = failure
    message = (await ask(apis, "chat", "both", stop=["END"])).json["error"]["message"]
    assert words in message.partition("at `responses` was skipped: `stop` cannot be carried")[0]
    assert message.count("was skipped") == 1


@pytest.mark.parametrize(
    "bare",
    [
        json_reply({"detail": "Not Found"}, 404),
        json_reply({"error": {"code": 404, "message": "File Not Found"}}, 404),
        json_reply({"detail": "Method Not Allowed"}, 405),
        Raw([b"404 page not found\n"], 404, "text/plain"),
        Raw([b"<html>\n<h1>404</h1></html>"], 404, "text/html"),
        Raw([], 404, "text/plain"),
    ],
)
async def test_a_bare_404_names_the_upstream_and_suggests_api(site, upstream, bare):
    await site.start()
    upstream.answer = bare
    replies = [await ask(site, api, "fast") for api in ("responses", "messages")]
    assert "`api: [messages]`" in (await ask(site, "chat", "fast")).json["error"]["message"]
    replies.append(await site.request("POST", "/v1/audio/speech", {"model": "fast", "input": "Hi"}))
    for reply in replies:
        error = reply.json["error"]
        assert (reply.status, error["code"]) == (bare.status, "not_supported")
        assert "`main`" in error["message"] and "`api`" in error["message"]
    assert replies[1].json["type"] == "error"
    upstream.answer = json_reply(explained := {"error": {"message": "Model not found: small-1"}}, 404)
    assert (await ask(site, "responses", "fast")).json == explained


async def test_an_error_keeps_its_words_and_takes_the_callers_shape(apis, upstream):
    await apis.start()
    words = "This model's maximum context length is 8192 tokens."
    for caller, api in CROSSING:
        upstream.script(json_reply({"error": {"message": "Slow down."}}, 429, **{"retry-after": "7"}))
        upstream.script(json_reply([{"error": {"message": words}}], 400))
        limited, long = await ask(apis, caller, api), await ask(apis, caller, api, stream=True)

        assert (limited.status, limited.headers["retry-after"]) == (429, "7")
        assert (limited.json["error"]["type"], limited.json["error"]["message"]) == (
            "rate_limit_error",
            "Slow down.",
        )
        assert ("type" in limited.json) == (caller == "messages")
        assert long.json["error"]["message"] == f"prompt is too long: {words}"
        assert long.json["error"]["code"] == "context_length_exceeded"


@pytest.mark.parametrize("ending", [[], [sse({"error": {"message": "Out of memory."}})], [b"error: {}\n\n"]])
async def test_a_stream_that_breaks_off_is_an_error(apis, upstream, ending):
    await apis.start()
    for caller in ("responses", "messages"):
        upstream.script(Raw([chunk({"content": "Hel"}), *ending]))
        with pytest.raises(Exception, match=r"memory|before the reply was complete|reported an error"):
            await Client(apis, caller, "chat").next()
    assert all(row["error"] and row["usage_source"] != "reported" for row in await apis.calls())


async def test_a_providers_apis_are_known_and_an_unknown_server_is_relayed_to(site, upstream):
    providers = {
        "claude": {"provider": "anthropic"},
        "openai": {"provider": "openai"},
        "glm": {"provider": "zai"},
        "apart": {"provider": "zai", "base_url": f"{upstream.origin}/api/anthropic/v1"},
    }
    site.configure(
        upstreams={name: {"base_url": upstream.url} | each for name, each in providers.items()},
        models={name: {"upstream": name} for name in providers},
    )
    await site.start()
    await ask(site, "chat", "claude")
    await ask(site, "messages", "openai")
    await ask(site, "messages", "openai", stop_sequences=["END"])  # which Responses lacks
    await ask(site, "responses", "glm")
    await ask(site, "messages", "apart")
    await ask(site, "messages", "fast")

    last_words = [each.path.rsplit("/", 1)[1] for each in upstream.requests]
    assert last_words == ["messages", "responses", "completions", "completions", "messages", "messages"]


@pytest.mark.parametrize("stream", [True, False])
async def test_a_caller_gets_the_form_that_it_asked_for_whatever_the_server_sends(apis, upstream, stream):
    await apis.start()
    say = Say("Looking.", CALLS, (130, 20), thinking="Hm.", cache=(100, 20))

    def contrary(received):
        received.raw = json.dumps(received.body | {"stream": not stream, "stream_options": USAGE}).encode()
        return say

    for caller, api in PAIRS:
        upstream.script(contrary, Say("Done."))
        client = Client(apis, caller, api, tools=TOOLS, stream=stream, **THINKS[caller])
        answer = await client.next()
        client.answer({each[0]: "Sunny" for each in answer.calls})
        await client.next()

        assert (answer.text, answer.thinking, answer.usage) == ("Looking.", "Hm.", (130, 100, 20, 20))
        assert ([call[1:] for call in answer.calls], answer.stop) == (CALLS, STOPS[caller][0])
    assert {(row["input_tokens"], row["error"]) for row in await apis.calls()} == {(130, None), (100, None)}


async def test_a_body_without_an_answer_is_a_failure(apis, upstream):
    await apis.start()
    upstream.answer = json_reply({})
    for (caller, api), stream in itertools.product(PAIRS, (False, True)):
        assert (await ask(apis, caller, api, stream=stream)).json["error"]["code"] == "upstream_broken"
