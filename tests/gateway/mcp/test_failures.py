"""HTTP servers that restart, die or answer wrongly."""

import asyncio

import pytest

from benchmarks.ports import reserved_port
from tests.gateway.mcp.scripted import HELLO, call, initialize, message, post, refusal, result, text
from tests.support.upstream import Raw, json_reply, sse


@pytest.mark.parametrize(
    "lost",
    [
        json_reply({}, 404),
        json_reply({}, 410),
        json_reply("No valid session ID", 400),
        json_reply("Session not found", 401),
    ],
)
async def test_a_lost_session_is_opened_again_once_even_after_a_restart(site, scripted, lost):
    opened = []

    def answer(got):
        if got.body["method"] == "initialize":
            opened.append(got.body["params"])
            return result({}, **{"mcp-session-id": f"s{len(opened)}"})
        return result(text("ok")) if got.headers["mcp-session-id"] == "s2" else lost

    scripted.answer = answer
    await site.start()
    session = await initialize(site)
    await site.stop()
    await site.start()
    assert (
        await asyncio.gather(*(call(site, "refund", session=session) for _ in range(3))) == [text("ok")] * 3
    )
    assert opened == [HELLO, HELLO]
    assert [each["status"] for each in await site.calls()] == [200] * 3


async def test_a_dead_server_affects_no_other_and_costs_nothing(site, scripted):
    site.configure(mcp={"dead": {"url": f"http://127.0.0.1:{reserved_port()}/mcp"}})
    site.policy("acme", allow={"mcp": ["*"]}, tools={"*": {"price": 1}})
    await site.start()
    assert (await post(site, message("tools/list"), server="dead")).status == 502
    assert refusal(await call(site, "refund", server="dead")) == "upstream_unreachable"
    assert await call(site, "refund") == text("ok")
    assert [each["cost_usd"] for each in await site.calls()] == [0, 1]


@pytest.mark.parametrize(
    ("reply", "said"),
    [
        (json_reply({}, 503), "status 503"),
        (Raw([b"Method Not Allowed"], 405, "text/plain"), "streamable HTTP"),
        (Raw([b""], 307, headers={"location": "/mcp/"}), "redirect"),
        (Raw([b"<html>"], content_type="text/html"), "did not answer in MCP"),
        (Raw([sse({"jsonrpc": "2.0", "method": "notifications/message"})]), "before the reply was complete"),
        (Raw([b"id: 1\ndata: {}\n\n"], cut=True), "broke off"),
    ],
)
async def test_a_failed_call_is_told_to_the_model_and_is_not_repeated(site, scripted, reply, said):
    scripted.script(reply)
    await site.start()
    found = await call(site, "refund")
    assert found["isError"] and said in found["content"][0]["text"]
    assert len(scripted.requests) == 1
    await site.assert_books_balance()
