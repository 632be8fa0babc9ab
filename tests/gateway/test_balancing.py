"""A model with several upstreams: weights, affinity, cooldowns, and fallbacks for long prompts."""

import asyncio
import socket
from collections import Counter
from types import SimpleNamespace

import pytest

from sluiceway.gateway.app.config import load_config
from sluiceway.gateway.upstreams import health
from sluiceway.store.errors import SluicewayError
from tests.support.site import ADMIN_TOKEN, HELLO
from tests.support.upstream import Say, json_reply

PRICE = {"input": 1, "output": 2}
DOWN = json_reply({"error": {"message": "down"}}, 503)
TOO_LONG = [
    "This model's maximum context length is 8192 tokens. However, your messages resulted in 9000 tokens.",
    "Your input exceeds the context window of this model. Please adjust your input and try again.",
    "prompt is too long: 210000 tokens > 200000 maximum",
    "input length and `max_tokens` exceed context limit: 198000 + 8192 > 200000",
    "The input token count (1200000) exceeds the maximum number of tokens allowed (1048576).",
    "<400> InternalError.Algo.InvalidParameter: Range of input length should be [1, 30720]",
    "request (5000 tokens) exceeds the available context size (4096 tokens), try increasing it",
    "The input (40000 tokens) is longer than the model's context length (32768 tokens).",
    "Input is too long for requested model.",
]


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0, monotonic=lambda: clock.now)
    monkeypatch.setattr(health, "time", clock)
    return clock


def balance(site, weights, east=None, **model):
    """Two accounts at one host, which tell apart by their paths."""
    at = {
        name: {"base_url": f"{site.upstream.origin}/{name}/v1", "api_key": f"sk-{name}"} for name in weights
    }
    at["east"] |= east or {}
    site.configure(upstreams=at, models={"fast": {"upstream": weights, "price": PRICE, **model}})


def visited(upstream):
    places = [each.path.split("/")[1] for each in upstream.requests]
    upstream.requests.clear()
    return places


def failing(upstream, reply, where="east"):
    upstream.answer = lambda received: reply if where in received.path else Say("Hello.")


async def calls(site, number, **options):
    return {(await site.chat(**options)).status for _ in range(number)}


async def test_weights_split_the_load_and_a_run_stays_in_one_place(site, upstream):
    balance(site, {"east": 3, "west": 1, "spare": 0})
    await site.start()
    for _ in range(8):
        await asyncio.gather(*(site.chat() for _ in range(30)))
    shares = Counter(visited(upstream))
    assert shares.keys() == {"east", "west"} and 145 < shares["east"] < 215  # five standard deviations
    for run in range(6):
        await asyncio.gather(*(site.chat(f"Step {step}", run=f"r{run}") for step in range(4)))
        assert len(set(visited(upstream))) == 1
        await asyncio.gather(*(site.chat(run=f"turn{turn}", thread=f"t{run}") for turn in range(4)))
        assert len(set(visited(upstream))) == 1


async def test_an_untagged_conversation_stays_where_its_prompt_is_cached(site, upstream):
    balance(site, ["east", "west"])
    await site.start()
    for number in range(8):
        messages = [{"role": "user", "content": f"Order {number}?"}]
        for turn in range(3):
            await site.chat(body={"messages": messages})
            messages += [{"role": "assistant", "content": "Hello."}, {"role": "user", "content": f"{turn}?"}]
        assert len(set(visited(upstream))) == 1


async def test_a_stored_id_goes_only_to_the_account_that_issued_it(site, upstream):
    balance(site, ["east", "west"], model_at={"east": "deployment"})
    client = (await site.start()).openai()
    for _ in range(8):
        made = await client.responses.create(model="fast", input="Hi")
        await client.responses.create(model="fast", input="And?", previous_response_id=made.id)
        await client.responses.create(model="fast", input=[made.output[0].to_dict(), *HELLO])
        (place,) = set(visited(upstream))
        assert made.model == ("deployment" if place == "east" else "fast")
    failing(upstream, json_reply({}, 503, **{"retry-after": "60"}), place)
    reply = await site.request("POST", "/v1/responses", {"model": "fast", "previous_response_id": made.id})
    assert (reply.status, visited(upstream)) == (503, [place])


@pytest.mark.parametrize(("status", "tries"), [(503, 3), (429, 3), (404, 3), (401, 1), (402, 1)])
async def test_a_failing_upstream_gets_only_probes_until_it_is_well(site, upstream, clock, status, tries):
    balance(site, {"east": 1, "west": 0})
    await site.start()
    failing(upstream, json_reply({"error": {"message": "no"}}, status))
    assert await calls(site, 8) == {200}
    assert Counter(visited(upstream)) == {"east": tries, "west": 8}
    scrape = (await site.request("GET", "/metrics", key=ADMIN_TOKEN)).raw.decode()
    assert 'sluiceway_upstream_healthy{key_of="",model="fast",upstream="east"} 0' in scrape
    assert 'sluiceway_upstream_healthy{key_of="",model="fast",upstream="west"} 1' in scrape
    clock.now += 6
    assert {each.status for each in await asyncio.gather(*(site.chat() for _ in range(8)))} == {200}
    assert Counter(visited(upstream)) == {"east": 1, "west": 8}
    failing(upstream, DOWN, "nowhere")
    clock.now += 11
    assert (await calls(site, 3), visited(upstream)) == ({200}, ["east"] * 3)
    assert not any(each["fallback"] for each in await site.calls("fallback"))
    await site.assert_books_balance()


async def test_an_upstream_that_refuses_connections_is_tried_once(site, clock):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        balance(site, {"east": 9, "west": 1}, {"base_url": f"http://127.0.0.1:{closed.getsockname()[1]}/v1"})
        await site.start()
        assert await calls(site, 12) == {200}
    assert Counter(each["upstream"] for each in await site.calls("upstream")) == {"east": 1, "west": 12}


async def test_a_run_that_had_to_move_does_not_move_back(site, upstream):
    balance(site, {"east": 10**9, "west": 1})
    await site.start()
    upstream.script(DOWN)
    await calls(site, 3, run="r1")
    assert visited(upstream) == ["east", "west", "west", "west"]


async def test_one_tenants_spent_quota_cools_nothing_for_others(site, upstream, clock):
    balance(site, {"east": 1, "west": 0}, {"tenant_keys": {"acme": "sk-acme"}})
    await site.start()
    spent = json_reply({"error": {"code": "insufficient_quota"}}, 429, **{"retry-after": "30"})
    upstream.answer = lambda got: spent if "sk-acme" in got.headers["authorization"] else Say("Hello.")
    await calls(site, 2)
    await calls(site, 1, key="globex-key")
    clock.now += 29
    await calls(site, 1)
    assert visited(upstream) == ["east", "west", "west", "east", "west"]


async def test_a_bad_request_is_not_sent_twice_and_cools_nothing(site, upstream):
    balance(site, {"east": 1, "west": 0})
    await site.start()
    failing(upstream, json_reply({"error": {"message": "Unknown parameter"}}, 400))
    assert (await calls(site, 5), visited(upstream)) == ({400}, ["east"] * 5)


async def test_upstreams_that_are_all_cooling_are_still_tried(site, upstream, clock):
    balance(site, {"east": 1, "west": 0})
    await site.start()
    upstream.answer = json_reply({"error": {"message": "slow down"}}, 429, **{"retry-after": "60"})
    assert (await calls(site, 2), visited(upstream)) == ({429}, ["east", "west"] * 2)
    failing(upstream, DOWN)
    assert await calls(site, 1) == {200}


async def test_a_cooling_model_is_passed_over_for_its_fallback_unless_that_has_no_price(
    site, upstream, clock
):
    balance(site, ["east"], fallbacks=["other"])
    site.policy("globex", budget={"day": 5})
    await site.start()
    upstream.script(json_reply({}, 429, **{"retry-after": "60"}))
    assert (await calls(site, 2), visited(upstream)) == ({200}, ["east", "v1", "v1"])
    assert (await calls(site, 1, key="globex-key"), visited(upstream)) == ({200}, ["east"])


async def test_a_prompt_that_is_too_long_goes_to_a_larger_model(site, upstream):
    balance(site, ["east", "west"], fallbacks=["other"], context_fallbacks=["denied", "large", "huge"])
    site.policy("acme", allow={"models": ["fast", "other", "large", "huge"]})
    await site.start()
    for message in TOO_LONG:
        upstream.requests.clear()
        upstream.script(*[json_reply({"error": {"message": message}}, 400)] * 2)
        assert (await site.chat(body={"stream": True})).status == 200
        assert [each.body["model"] for each in upstream.requests] == ["fast", "large", "huge"]
    upstream.requests.clear()
    upstream.answer = json_reply({}, 503, **{"retry-after": "60"})
    await site.chat()
    assert [each.body["model"] for each in upstream.requests] == ["fast", "fast", "other"]


async def test_a_fallback_that_is_too_small_does_not_end_the_chain(site, upstream):
    balance(site, ["east"], {"retries": 0}, fallbacks=["small", "other"])
    await site.start()
    too_long = json_reply({"error": {"message": TOO_LONG[0]}}, 400)
    upstream.script(DOWN, too_long, Say("Hello."), DOWN, too_long, too_long)
    assert [(await site.chat()).status for _ in range(2)] == [200, 503]


async def test_a_request_that_its_fallback_refuses_still_gets_the_cooling_model(site, upstream, clock):
    balance(site, ["east"], fallbacks=["other"])
    await site.start()
    upstream.script(json_reply({}, 429, **{"retry-after": "60"}), Say("Hello."), json_reply({}, 400))
    assert (await calls(site, 2), visited(upstream)) == ({200}, ["east", "v1", "v1", "east"])


@pytest.mark.parametrize("status", [401, 403, 404])
async def test_a_request_that_every_upstream_denies_cools_none_of_them(site, upstream, status):
    balance(site, {"east": 1, "west": 0}, fallbacks=["other"])
    await site.start()
    upstream.answer = json_reply({}, status)
    assert (await calls(site, 5), visited(upstream)) == ({status}, ["east", "west"] * 5)


def test_a_later_error_does_not_shorten_a_cooldown(clock):
    state = health.Health()
    for asked in ("1", "60", "1"):
        state.note_failure(429, {"retry-after": asked}, False)
    clock.now += 59
    assert not state.admits()


async def test_upstreams_of_different_apis_share_a_model_with_its_defaults_and_masking(site, upstream):
    balance(site, {"west": 1, "east": 0}, {"api": ["messages"]}, defaults={"max_tokens": 50})
    site.policy("acme", pii={"upstream": "mask"})
    await site.start()
    upstream.script(DOWN)
    assert (await site.chat("Write to ann@example.com")).json["choices"][0]["message"]["content"] == "Hello."
    assert [(each.path, each.body["max_tokens"], b"ann@" in each.raw) for each in upstream.requests] == [
        ("/west/v1/chat/completions", 50, False),
        ("/east/v1/messages", 50, False),
    ]


async def test_defaults_fill_in_what_is_left_out_and_stay_with_their_model(site, upstream):
    defaults = {"temperature": 0.2, "max_tokens": 50, "chat_template_kwargs": {"enable_thinking": False}}
    balance(site, ["east"], {"retries": 0}, defaults=defaults, fallbacks=["other"])
    site.policy("acme", pii={"upstream": "mask"})
    await site.start()
    upstream.script(DOWN)
    own = {"temperature": 0, "max_completion_tokens": 9, "chat_template_kwargs": {"a": 1}}
    await site.chat("Write to ann@example.com")
    await site.chat(body=own)
    await site.request("POST", "/v1/responses", {"model": "fast", "input": "Hi"})
    filled, fallback, kept, other_api = (each.body for each in upstream.requests)
    assert filled.items() >= defaults.items() and "ann@" not in str(filled)
    assert fallback.keys() == {"model", "messages"}
    assert kept == {"model": "fast", "messages": HELLO} | own | {
        "chat_template_kwargs": {"a": 1, "enable_thinking": False}
    }
    assert other_api["max_output_tokens"] == 50 and "max_tokens" not in other_api


async def test_a_hold_covers_the_defaults(site):
    balance(site, ["east"], defaults={"max_tokens": 1000, "n": 100})
    site.policy("acme", budget={"day": 0.1})
    await site.start()
    assert (await site.chat()).json["error"]["code"] == "budget_exceeded"
    assert (await site.chat(body={"n": 1})).status == 200


async def test_a_search_that_a_default_turns_on_needs_a_price_under_a_budget(site, upstream):
    balance(site, ["east"], defaults={"enable_search": True})
    site.policy("acme", budget={"day": 100})
    await site.start()
    assert "`price.tools.web_search`" in (await site.chat()).json["error"]["message"]
    assert (await site.chat(body={"enable_search": False})).status == 200


@pytest.mark.parametrize(
    ("model", "words"),
    [
        ({"upstream": ["main", "mian"]}, "`mian` is not in `upstreams`"),
        ({"upstream": []}, "needs a name"),
        ({"upstream": {"main": 0}}, "one weight above 0"),
        ({"upstream": "main", "model_at": {"east": "x"}}, "`model_at` names `east`"),
        ({"upstream": "main", "defaults": {"stream": True}}, "cannot set `stream`"),
        ({"upstream": "main", "defaults": {"max_tokens": "many"}}, "`defaults.max_tokens` must be"),
    ],
)
async def test_a_mistake_in_a_model_is_named(site, model, words):
    site.configure(models={"fast": model})
    with pytest.raises(SluicewayError, match=words):
        load_config(site.config_path)


@pytest.mark.parametrize(("mode", "action"), [("enforce", "denied"), ("observe", "would_deny")])
async def test_a_call_that_no_upstream_has_the_budget_for_is_one_denial(site, upstream, mode, action):
    balance(site, ["east", "west"])
    site.policy("acme", budget={"day": 0.001}, mode=mode)
    upstream.script(DOWN)  # so that an observed call tries both
    await site.start()
    await site.chat(body={"max_tokens": 1000})
    assert await site.sql("SELECT action FROM audit WHERE rule = 'budget.day'") == [{"action": action}]


async def test_a_call_that_a_cheaper_fallback_serves_is_no_denial(site, upstream):
    balance(site, ["east"], fallbacks=["dear", "cheap"])
    dear = {"upstream": "east", "price": {"input": 1, "output": 900}}
    site.configure(models=site.config["models"] | {"dear": dear, "cheap": dear | {"price": PRICE}})
    site.policy("acme", budget={"day": 0.1})
    upstream.answer = lambda received: DOWN if received.body["model"] == "fast" else Say("Hello.")
    await site.start()
    assert (await site.chat(body={"max_tokens": 1000})).status == 200
    assert upstream.requests[-1].body["model"] == "cheap"
    assert await site.sql("SELECT action FROM audit WHERE rule = 'budget.day'") == []
