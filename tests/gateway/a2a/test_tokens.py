"""What a run token lets an agent do, and for how long."""

import asyncio

import pytest

from sluiceway import SluicewayError
from sluiceway.gateway.a2a import hops
from sluiceway.integrations.a2a import Run
from sluiceway.policy.erasure import erase
from sluiceway.policy.identity import Tags
from tests.support.a2a_agents import answer_of, task_of
from tests.support.site import eventually, key_entry


async def token_of(town, agent, /, **options):
    await town.send("help", **options)
    return agent.turns[-1].token


async def status_with(site, token):
    return (await site.request("GET", "/v1/whoami", key=token)).status


async def test_an_agent_learns_whom_it_serves_and_headers_cannot_change_that(town, site):
    agent = await town.agent("help")
    await site.start()
    token = await token_of(town, agent, run="r1", user="ann")
    forged = {"run": "other", "user": "bob", "agent": "boss"}
    me = (await site.request("GET", "/v1/whoami", key=token, **forged)).json
    assert [me[each] for each in ("tenant", "agent", "user", "run", "route")] == [
        "acme",
        "help",
        "ann",
        "r1",
        ["help"],
    ]
    await site.chat(key=token, **forged)
    hop, model = await site.calls()
    assert (model["run_id"], model["agent"], model["user_id"]) == ("r1", "help", hop["user_id"])


async def test_a_tagged_route_stays(town, site):
    agent = await town.agent("help")
    await site.start()
    await site.chat(key=await token_of(town, agent, route="checkout", agent="web"))
    assert [list(each.values()) for each in await site.calls("agent, route")] == [
        ["web", "checkout"],
        ["help", "checkout"],
    ]


async def test_the_helper_reaches_state_in_the_callers_tenant(town, site):
    async def remembers(turn):
        async with Run(turn.context, site.url).http() as gateway:
            await gateway.put("/v1/state/notes/last", json=turn.text)
        await turn.answer("Noted.")

    agent = await town.agent("help", remembers)
    await site.start()
    await town.send("help", "hello", key="globex-key")
    assert (await site.request("GET", "/v1/state/notes/last", key="globex-key")).json == "hello"
    assert (await site.request("GET", "/v1/state/notes/last")).status == 404
    del agent.turns[0].headers["x-sluiceway-token"]
    with pytest.raises(SluicewayError, match="no run token"):
        Run(agent.turns[0].context, site.url)


async def test_rights_only_narrow_along_a_chain(town, site):
    async def forwards(turn):
        await turn.answer(await Run(turn.context, site.url).ask("inner", turn.text))

    await town.agent("help", forwards)
    inner = await town.agent("inner")
    await town.agent("vault")
    rules = {
        "help": {"allow": {"models": ["fast"], "agents": ["inner"]}, "state": {"write": ["orders"]}},
        "inner": {"allow": {"models": ["*"], "agents": ["*"]}, "state": {"write": ["*"]}},
    }
    site.policy("acme", agents=rules)
    await site.start()
    await town.send("help", key="acme-ops")
    token = inner.turns[0].token
    assert (await site.chat(key=token)).status == 200
    assert (await site.chat(key=token, body={"model": "large"})).status == 403
    assert (await town.send("vault", key=token)).status == 403
    assert (await site.request("PUT", "/v1/state/orders/1", 1, key=token)).status < 300
    assert (await site.request("PUT", "/v1/state/secrets/1", 1, key=token)).status == 403
    assert not (await site.gateway.authority.identify(token, Tags())).approver


async def test_a_token_is_unreadable_and_useless_once_altered(town, site):
    agent = await town.agent("help")
    await site.start()
    token = await token_of(town, agent)
    middle = len(token) // 2
    flipped = token[:middle] + ("A" if token[middle] != "A" else "B") + token[middle + 1 :]
    assert await status_with(site, token) == 200
    assert {await status_with(site, each) for each in (flipped, token[:-4], "swt_", "swt_é")} == {401}


async def test_a_token_ends_with_its_key_and_its_end_user(town, site):
    agent = await town.agent("help")
    site.policy("acme", keys=[key_entry("temporary")])
    await site.start()
    by_key, by_user = await token_of(town, agent, key="temporary"), await token_of(town, agent, user="ann")
    await erase(site.gateway.store, "acme", "ann")
    assert (await status_with(site, by_key), await status_with(site, by_user)) == (200, 401)
    site.policy("acme")

    async def is_refused():
        return await status_with(site, by_key) == 401

    await eventually(is_refused)


async def test_a_token_outlives_its_task_but_not_by_much(database_url, town, site, monkeypatch):
    finish = asyncio.Event()

    async def long(turn):
        await turn.start_work()
        await finish.wait()
        await turn.complete()

    monkeypatch.setattr(hops, "GRACE_SECONDS", 0)
    site.configure(**{"database": database_url} if database_url else {})
    agent = await town.agent("help", long)
    overdue = await town.agent("overdue", long, {"task_timeout": 0.001})
    await site.start()
    at_once = {"configuration": {"returnImmediately": True}}
    task = task_of(await town.send("help", params=at_once))
    await town.send("overdue", params=at_once)
    assert await status_with(site, agent.turns[0].token) == 200
    assert (await site.chat(key=overdue.turns[0].token)).json["error"]["code"] == "token_expired"
    finish.set()

    async def has_ended():
        return (
            (await town.rpc("help", "GetTask", {"id": task["id"]}))
            .json["result"]["status"]["state"]
            .endswith("COMPLETED")
        )

    await eventually(has_ended)
    assert await status_with(site, agent.turns[0].token) == 401
    monkeypatch.undo()
    assert await status_with(site, agent.turns[0].token) == 200


async def test_the_tokens_of_every_turn_end_with_the_task(town, site, monkeypatch):
    async def asks_once(turn):
        await (turn.complete() if turn.context.current_task else turn.requires_input())

    monkeypatch.setattr(hops, "GRACE_SECONDS", 0)
    agent = await town.agent("help", asks_once)
    await site.start()
    task = task_of(await town.send("help"))
    assert await status_with(site, agent.turns[0].token) == 200
    await town.send("help", fields={"taskId": task["id"]})
    assert [await status_with(site, turn.token) for turn in agent.turns] == [401, 401]


def calling(town, following):
    async def behave(turn):
        reply = await town.send(following, key=turn.token)
        error = reply.json.get("error")
        await turn.answer(f"{reply.status} {error['message']}" if error else answer_of(task_of(reply)))

    return behave


async def test_two_agents_that_call_each_other_are_stopped_with_the_path(town, site):
    await town.agent("a", calling(town, "b"))
    await town.agent("b", calling(town, "a"))
    site.policy("globex", mode="observe")
    await site.start()
    assert answer_of(task_of(await town.send("a"))) == "403 This call would close a cycle: a → b → a."
    observed = answer_of(task_of(await town.send("a", key="globex-key")))
    assert observed == f"403 No run may go deeper than 16: {' → '.join('ab' * 8 + 'a')}."
    audited = await site.sql(
        "SELECT DISTINCT tenant, action, rule FROM audit WHERE rule IS NOT NULL ORDER BY ALL"
    )
    assert [tuple(each.values()) for each in audited] == [
        ("acme", "denied", "cycle"),
        ("globex", "denied", "depth"),
        ("globex", "would_deny", "cycle"),
    ]


async def test_excess_depth_is_refused_with_the_path(town, site):
    await town.agent("a", calling(town, "b"))
    await town.agent("b", calling(town, "c"))
    last = await town.agent("c")
    site.policy("acme", limits={"run_depth": 2})
    site.policy("globex", limits={"run_depth": 3})
    await site.start()
    refused = answer_of(task_of(await town.send("a")))
    assert refused.startswith("403") and "limits.run_depth" in refused and "a → b → c" in refused
    assert last.turns == []
    assert answer_of(task_of(await town.send("a", key="globex-key"))) == "You said: Hello?"
