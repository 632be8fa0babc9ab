"""One agent, which cannot tell tenants apart, shared by two of them."""

from collections import defaultdict

import pytest
from a2a.types import ListTasksRequest

from sluiceway.gateway.a2a import task_lists
from tests.support.a2a_agents import DIALECTS, V1, answer_of, listed_ids, task_of
from tests.support.upstream import json_reply

HOOK = {"url": "http://127.0.0.1/never-called"}


def attempts(task):
    """Every way of naming a task, as a JSON-RPC method and its parameters, or a REST verb, path and body."""
    message = {"messageId": "m", "role": "ROLE_USER", "parts": [{"text": "Hi"}]}
    for method in (
        "GetTask",
        "CancelTask",
        "SubscribeToTask",
        "tasks/get",
        "tasks/cancel",
        "tasks/resubscribe",
    ):
        yield method, {"id": task}
    for key in ("taskId", "task_id", "TASKID"):
        yield "SendMessage", {"message": message | {key: task}}
        yield "CreateTaskPushNotificationConfig", {key: task} | HOOK
        yield "ListTaskPushNotificationConfigs", {key: task}
        yield "DeleteTaskPushNotificationConfig", {key: task, "id": "c"}
        yield "tasks/pushNotificationConfig/set", {key: task, "pushNotificationConfig": HOOK}
    for key in ("referenceTaskIds", "reference_task_ids"):
        yield "SendStreamingMessage", {"message": message | {key: [task]}}
    yield "tasks/pushNotificationConfig/get", {"id": task}
    for prefix in ("", "/v1"):
        yield "GET", f"{prefix}/tasks/{task}", None
        yield "POST", f"{prefix}/tasks/{task}:cancel", None
        yield "GET", f"{prefix}/tasks/{task}:subscribe", None
        yield "GET", f"{prefix}/tasks/{task}/pushNotificationConfigs", None
        yield "POST", f"{prefix}/message:send", {"request": message | {"task_id": task}}


async def test_another_tenants_task_is_exactly_as_an_invented_one(town, site):
    agent = await town.agent("help")
    site.policy("globex", allow={"agents": ["help"], "webhooks": ["*"]})
    await site.start()
    theirs = task_of(await town.send("help"))["id"]
    own = task_of(await town.send("help", key="globex-key"))["id"]

    async def attempt(first, *rest):
        if len(rest) == 1:
            reply = await town.rpc("help", first, rest[0], key="globex-key")
        else:
            reply = await site.request(first, f"/a2a/help{rest[0]}", rest[1], key="globex-key", headers=V1)
        return reply.status, reply.json

    for real, invented in zip(attempts(theirs), attempts("invented"), strict=True):
        status, body = await attempt(*real)
        assert (status, body) == await attempt(*invented), real
        assert status == 404 and body["error"]["code"] == (-32001 if len(real) == 2 else 404), real
    for smuggled in ({"id": theirs}, {"name": f"tasks/{theirs}"}):
        assert (await attempt("POST", f"/tasks/{own}:cancel", smuggled))[0] == 404
    assert (await attempt("ListTaskPushNotificationConfigs", {"taskId": own, "task_id": theirs}))[0] == 400
    assert len(agent.paths) == 2


async def test_an_end_users_task_is_closed_to_another(town, site):
    await town.agent("help")
    await site.start()
    task = {"id": task_of(await town.send("help", user="ann"))["id"]}
    statuses = [
        (await town.rpc("help", "GetTask", task, **who)).status
        for who in ({"user": "ann"}, {}, {"user": "bob"})
    ]
    assert statuses == [200, 200, 404]


@pytest.fixture
async def remembering(town, site):
    """An agent that keeps a history for each thread, as Spring AI Alibaba's do, or else for each context."""
    histories = defaultdict(list)

    async def recite(turn):
        history = histories[turn.context.metadata.get("threadId") or turn.context_id]
        history.append(turn.text)
        await turn.answer(" ".join(history))

    agent = await town.agent("help", recite)
    site.configure(agents={"alias": {"url": agent.url}})
    await site.start()
    return agent


@pytest.mark.parametrize(
    "t1",
    [
        {"fields": {"contextId": "t1"}},
        {"fields": {"context_id": "t1"}},
        {"params": {"metadata": {"threadId": "t1"}}},
    ],
)
async def test_two_tenants_both_use_t1(town, remembering, t1):
    said = [("a1", "acme-key"), ("g1", "globex-key"), ("a2", "acme-key"), ("g2", "globex-key")]
    tasks = [task_of(await town.send("help", text, key=key, **t1)) for text, key in said]
    assert [answer_of(each) for each in tasks] == ["a1", "g1", "a1 a2", "g1 g2"]
    if "fields" in t1:
        fetched = (await town.rpc("help", "GetTask", {"id": tasks[0]["id"]})).json["result"]
        assert {each["contextId"] for each in (*tasks, fetched, *fetched["history"])} == {"t1"}


async def test_a_context_that_the_agent_made_carries_its_history_for_one_tenant(town, remembering):
    context = {"contextId": task_of(await town.send("help", "secret"))["contextId"]}
    assert context["contextId"] == remembering.turns[0].context_id
    assert answer_of(task_of(await town.send("help", "one", fields=context, key="globex-key"))) == "one"
    assert answer_of(task_of(await town.send("alias", "two", fields=context, key="globex-key"))) == "one two"
    assert answer_of(task_of(await town.send("help", "more", fields=context))) == "secret more"


@pytest.mark.parametrize("dialect", DIALECTS[:2], ids="-".join)
async def test_lists_hold_only_the_tenants_own_tasks_with_its_own_pages_and_totals(
    town, site, dialect, monkeypatch
):
    monkeypatch.setattr(task_lists, "LARGEST_PAGE", 3)
    monkeypatch.setattr(task_lists, "USUAL_PAGE", 3)
    await town.agent("help")
    await site.start()
    own = []
    for context in ("t1", "t2", "t1", "t2", "t1"):
        own.insert(0, task_of(await town.send("help", fields={"contextId": context}))["id"])
        await town.send("help", fields={"contextId": context}, key="globex-key")
    client, pages, token = await town.client("help", dialect), [], ""
    while not pages or token:
        pages.append(page := await client.list_tasks(ListTasksRequest(page_size=2, page_token=token)))
        token = page.next_page_token
    assert [[task.id for task in each.tasks] for each in pages] == [own[:2], own[2:4], own[4:]]
    assert {each.total_size for each in pages} == {5}
    in_t2 = await client.list_tasks(ListTasksRequest(context_id="t2"))
    assert [(task.id, task.context_id) for task in in_t2.tasks] == [(own[1], "t2"), (own[3], "t2")]
    pages_read = await site.sql("FROM calls WHERE endpoint = 'ListTasks'")
    assert len(pages_read) == 13  # each page of the agent's own is a call

    monkeypatch.setattr(task_lists, "PAGES_READ", 1)
    assert await listed_ids(client) == (own, 5)


async def test_a_task_id_that_an_agent_gives_out_twice_is_open_to_neither_tenant(town, site, upstream):
    upstream.answer = lambda _: json_reply(
        {"result": {"task": {"id": "1", "status": {"state": "completed"}}}}
    )
    site.configure(agents={"help": {"url": upstream.origin}})
    await site.start()
    await town.send("help")
    assert (await town.rpc("help", "GetTask", {"id": "1"})).status == 200
    await town.send("help", key="globex-key")
    assert (await town.rpc("help", "GetTask", {"id": "1"})).status == 404
