"""Push notifications, which reach only allowed addresses, and only by way of the gateway."""

import asyncio
import re

import pytest
from a2a.types import (
    DeleteTaskPushNotificationConfigRequest,
    GetTaskPushNotificationConfigRequest,
    ListTaskPushNotificationConfigsRequest,
    TaskPushNotificationConfig,
)

from tests.support.a2a_agents import asking, collect, task_of
from tests.support.site import EVERYTHING, eventually
from tests.support.upstream import json_reply

TEXT = "Write to ann@example.com today"


@pytest.fixture
def hook(site, upstream):
    upstream.answer = lambda _: json_reply({})
    site.policy(
        "acme",
        allow=EVERYTHING | {"webhooks": [f"{upstream.origin}/hooks/*"]},
        pii={"upstream": "reversible"},
    )
    return f"{upstream.origin}/hooks/1"


def with_push(url, **config):
    return {"configuration": {"task_push_notification_config": {"url": url} | config}}


async def test_deliveries_come_with_the_callers_credentials_ids_and_values(
    town, site, upstream, hook, dialect
):
    async def in_pieces(turn):
        await turn.answer(turn.text, piece=7)

    agent = await town.agent("help", in_pieces)
    await site.start()
    config = {"url": hook, "token": "mine", "authentication": {"scheme": "Bearer", "credentials": "secret"}}
    request = asking(TEXT, {"task_push_notification_config": config}, context_id="t1")
    await collect((await town.client("help", dialect)).send_message(request))
    await eventually(lambda: upstream.requests and "statusUpdate" in upstream.requests[-1].body)
    updates = [each.body["artifactUpdate"] for each in upstream.requests if "artifactUpdate" in each.body]
    assert "".join(each["artifact"]["parts"][0]["text"] for each in updates) == TEXT
    assert {each["contextId"] for each in updates} == {"t1"}
    sent = {
        (r.path, r.headers["x-a2a-notification-token"], r.headers["authorization"]) for r in upstream.requests
    }
    assert sent == {("/hooks/1", "mine", "Bearer secret")}
    given = agent.turns[0].context.configuration.task_push_notification_config
    assert given.url.startswith(f"{site.url}/a2a/help/push/") and not given.token


async def test_configs_read_back_as_they_were_set(town, site, upstream, hook, dialect):
    finish = asyncio.Event()

    async def waits(turn):
        await finish.wait()
        await turn.complete()

    await town.agent("help", waits)
    await site.start()
    client = await town.client("help", dialect)
    task = (await collect(client.send_message(asking("Go", {"return_immediately": True}))))[0].task.id
    for name in ("kept", "dropped"):
        config = TaskPushNotificationConfig(task_id=task, id=name, url=f"{hook}/{name}", token="mine")
        assert await client.create_task_push_notification_config(config) == config
    ids = {"task_id": task, "id": "dropped"}
    assert (
        await client.get_task_push_notification_config(GetTaskPushNotificationConfigRequest(**ids)) == config
    )
    if dialect != ("HTTP+JSON", "0.3"):  # its client has neither
        await client.delete_task_push_notification_config(DeleteTaskPushNotificationConfigRequest(**ids))
        listed = await client.list_task_push_notification_configs(
            ListTaskPushNotificationConfigsRequest(task_id=task)
        )
        assert [each.url for each in listed.configs] == [f"{hook}/kept"]
    finish.set()
    await eventually(lambda: "/hooks/1/kept" in [each.path for each in upstream.requests])


async def test_an_address_that_the_policy_does_not_allow_is_refused(town, site, upstream, hook):
    agent = await town.agent("help")
    site.policy("globex", mode="observe")
    site.policy("wild", allow=EVERYTHING | {"webhooks": ["http://*.acme.test/*"]})
    await site.start()
    for url, key, status in [
        (f"{upstream.origin}/admin", "acme-key", 403),
        (hook, "globex-key", 403),
        (f"{upstream.origin}/.acme.test/", "wild-key", 403),
        (f"{upstream.origin}/hooks/../admin", "acme-key", 400),
        (f"{upstream.origin}/hooks/%2e%2e/admin", "acme-key", 400),
        (hook.replace("//", "//user@"), "acme-key", 400),
        ("hooks/1", "acme-key", 400),
    ]:
        assert (await town.send("help", params=with_push(url), key=key)).status == status, url
    assert (await town.send("help", params=with_push(hook, token="a\r\nb: c"))).status == 400
    assert agent.paths == upstream.requests == []


async def test_each_delivery_is_checked_again(town, site, upstream, hook, monkeypatch):
    agent = await town.agent("help")
    await town.agent("other")
    await site.start()
    task = task_of(await town.send("help", params=with_push(hook), headers={"host": upstream.origin[7:]}))
    address = agent.turns[0].context.configuration.task_push_notification_config.url
    assert address.startswith(site.url)

    own = address.removeprefix(site.url)

    async def deliver(path=own, notice=task):
        return (await site.request("POST", path, notice, key=None)).status

    assert await deliver() == 200
    assert await deliver(notice={"anything": 1}) == 400
    assert await deliver(own[:-8]) == 404
    assert await deliver(own.replace("help", "other", 1)) == 404
    with monkeypatch.context() as older:
        older.setattr("sluiceway.gateway.a2a.subscriptions.FORMAT", 0)
        assert b"a newer Sluiceway" in (await site.request("POST", own, task, key=None)).raw
    theirs = task_of(await town.send("help", key="globex-key"))
    await deliver(notice=theirs)
    for key, status in ("acme-key", 404), ("globex-key", 200):
        assert (await town.rpc("help", "GetTask", {"id": theirs["id"]}, key=key)).status == status
    upstream.answer = lambda _: json_reply({}, 500)
    assert await deliver() == 502
    site.policy("acme")

    async def is_denied():
        return await deliver() == 403

    await eventually(is_denied)


async def test_a_failed_delivery_that_is_sent_again_keeps_its_text_whole(town, site, upstream, hook):
    agent = await town.agent("help")
    await site.start()
    task = task_of(await town.send("help", TEXT, params=with_push(hook)))
    await eventually(lambda: upstream.requests and "statusUpdate" in upstream.requests[-1].body)
    [turn], received = agent.turns, []
    path = turn.context.configuration.task_push_notification_config.url.removeprefix(site.url)

    for text in (turn.text[:15], turn.text[15:]):  # cut inside the placeholder
        artifact = {"artifactId": "more", "parts": [{"text": text}]}
        notice = {"artifactUpdate": {"taskId": task["id"], "artifact": artifact, "append": True}}
        upstream.script(json_reply({}, 503))
        assert [(await site.request("POST", path, notice, key=None)).status for _ in range(2)] == [502, 200]
        received.append(upstream.requests[-1].body["artifactUpdate"]["artifact"]["parts"][0]["text"])

    assert "".join(received) == TEXT


@pytest.mark.parametrize("masks_replies", [False, True])
async def test_a_value_split_between_deliveries_to_two_gateways_arrives_whole(
    town, site, upstream, hook, masks_replies
):
    if masks_replies:
        site.policy("acme", allow=EVERYTHING | {"webhooks": [hook]}, pii={"reply": "mask"})
    agent = await town.agent("help")
    await site.start()
    task = task_of(await town.send("help", TEXT, params=with_push(hook)))
    await eventually(lambda: upstream.requests and "statusUpdate" in upstream.requests[-1].body)
    [turn], before = agent.turns, len(upstream.requests)
    path = turn.context.configuration.task_push_notification_config.url.removeprefix(site.url)

    for text, is_last in (turn.text[:15], False), (turn.text[15:], True):
        await site.stop()
        await site.start()
        artifact = {"artifactId": "more", "parts": [{"text": text}]}
        update = {"taskId": task["id"], "artifact": artifact, "append": True, "lastChunk": is_last}
        assert (await site.request("POST", path, {"artifactUpdate": update}, key=None)).status == 200

    parts = [each.body["artifactUpdate"]["artifact"]["parts"][0] for each in upstream.requests[before:]]
    expected = r"Write to \W?EMAIL\S* today" if masks_replies else TEXT
    assert re.fullmatch(expected, "".join(each["text"] for each in parts))
