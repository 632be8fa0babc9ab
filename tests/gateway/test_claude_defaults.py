"""A model's defaults never make Claude refuse a request that it would have taken."""

import pytest

THINKING = {"type": "enabled", "budget_tokens": 2000}
FORCED = {"tool_choice": {"type": "any"}, "tools": [{"name": "sh", "input_schema": {"type": "object"}}]}
CLAUDE = "claude-sonnet-4-5"
COOL = {"temperature": 0.2, "top_k": 5}


@pytest.mark.parametrize(
    ("model", "defaults", "given", "added"),
    [
        (CLAUDE, COOL, {"thinking": THINKING}, {}),
        (CLAUDE, COOL, {"thinking": {"type": "adaptive"}}, {}),
        (CLAUDE, COOL, {"thinking": {"type": "disabled"}}, COOL),
        (CLAUDE, COOL, {"top_p": 0.9}, {"top_k": 5}),
        (CLAUDE, COOL | {"thinking": THINKING}, {}, {"thinking": THINKING}),
        (CLAUDE, {"thinking": THINKING}, {"temperature": 1}, {"thinking": THINKING}),
        (CLAUDE, {"thinking": THINKING}, {"temperature": 0}, {}),
        (CLAUDE, {"thinking": THINKING}, {"max_tokens": 512}, {}),
        (CLAUDE, {"thinking": THINKING}, FORCED, {}),
        ("qwen3", COOL, {"thinking": THINKING}, COOL),
    ],
)
async def test_the_callers_fields_outrank_defaults(site, upstream, model, defaults, given, added):
    site.configure(models={"fast": {"upstream": "main", "model": model, "defaults": defaults}})
    await site.start()
    body = {"model": "fast", "max_tokens": 4000, "messages": [{"role": "user", "content": "Hi"}]} | given

    assert (await site.request("POST", "/v1/messages", body)).status == 200

    (sent,) = upstream.requests
    assert sent.body == body | added | {"model": model}
