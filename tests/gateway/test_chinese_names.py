"""Names that travel in a header or a path, where only ASCII is safe."""

from urllib.parse import quote

import httpx
import pytest

from tests.support.a2a_agents import Agent
from tests.support.mcp_servers import connect, crm, over_http
from tests.support.site import ADMIN_TOKEN, EVERYTHING
from tests.support.upstream import Raw, json_reply


@pytest.mark.parametrize("name", ["张三", "张\u3000三", "小王👩\u200d💻"], ids=ascii)
async def test_a_tag_is_the_same_in_utf_8_and_percent_encoded(site, name):
    await site.start()
    for each in name, quote(name):
        assert (await site.request("GET", "/v1/whoami", user=each)).json["user"] == name


async def test_a_tag_in_another_encoding_never_makes_two_names_one(site):
    await site.start()
    for name in quote("张三", encoding="gbk"), "50%de":
        assert (await site.request("GET", "/v1/whoami", user=name)).json["user"] == name
    async with httpx.AsyncClient(trust_env=False) as client:
        reply = await client.get(f"{site.url}/v1/whoami", headers=site.headers(user="张三".encode("gbk")))
    assert reply.json()["error"]["message"] == "The header x-sluiceway-user is not UTF-8."


async def test_the_run_that_a_reply_names_can_be_sent_back_with_a_score(site):
    await site.start()
    named = (await site.chat(run="订单-1")).headers["x-sluiceway-run"]
    for run in named, "订单-1":
        reply = await site.request("POST", "/v1/feedback", {"run": run, "score": 1})
        assert reply.json == {"run": "订单-1", "score": 1}


async def test_a_header_or_a_path_names_a_model(site, upstream):
    site.configure(models={"客服/快速": site.config["models"]["fast"]})
    del site.config["models"]["*"]
    site.configure()
    await site.start()
    assert (await site.request("GET", f"/v1/models/{quote('客服/快速', safe='')}")).json["id"] == "客服/快速"
    upstream.script(json_reply({"id": "file-1"}))
    reply = await site.openai().files.with_raw_response.create(
        file=("退款 政策.txt", b"x"),
        purpose="user_data",
        extra_headers={"x-sluiceway-model": quote("客服/快速")},
    )
    assert reply.status_code == 200 and 'filename="退款 政策.txt"'.encode() in upstream.requests[0].raw


async def test_a_downloaded_file_keeps_its_name(site, upstream):
    await site.start()
    named = {"content-disposition": 'attachment; filename="退款 政策.txt"'}
    upstream.script(json_reply({"id": "file-1"}), Raw([b"x"], content_type="text/plain", headers=named))
    await site.openai().files.create(file=("退款 政策.txt", b"x"), purpose="user_data")
    reply = await site.request("GET", "/v1/files/file-1/content")
    assert reply.headers["content-disposition"] == named["content-disposition"]


async def test_a_link_that_signs_in_leads_to_its_page(site):
    await site.start()
    link = f"{site.url}/console/login?token={ADMIN_TOKEN}&next={quote('/console/runs?agent=客服')}"
    async with site.http.get(link, allow_redirects=False) as reply:
        assert reply.headers["location"] == f"/console/runs?agent={quote('客服')}"


async def test_servers_agents_graphs_versions_threads_and_state_have_chinese_names(site):
    supervisor = {"model": "fast", "members": {"退款": {"model": "fast", "description": "退款"}}}
    async with over_http(crm()) as url, Agent().serving() as agent:
        site.configure(
            mcp={"客户 系统": {"url": url}},
            agents={"物流（华东）": {"url": agent.url}},
            graphs={"售后": {"versions": {"第二版": {"supervisor": supervisor}}}},
        )
        site.policy("acme", allow=EVERYTHING | {"mcp": ["*"]})
        await site.start()
        async with connect(site, quote("客户 系统")) as client:
            assert not (await client.call_tool("find_invoice", {"customer": "王"})).is_error
        card = await site.request("GET", "/a2a/物流（华东）/.well-known/agent-card.json")
        assert f"/a2a/{quote('物流（华东）')}" in card.raw.decode()
    tags = {"version": quote("第二版"), "thread": quote("订单 1")}
    assert (await site.chat(body={"model": "graph/售后"}, **tags)).status == 200
    assert len((await site.request("GET", "/v1/threads/订单 1")).json["turns"]) == 1
    assert {"graph": "售后", "version": "第二版"} in await site.sql("SELECT graph, version FROM runs")
    await site.request("PUT", "/v1/state/记忆/张三/地址", "上海")
    assert (await site.request("GET", "/v1/state/记忆/张三/地址")).json == "上海"
