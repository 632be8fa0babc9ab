"""A graph, called as an A2A agent by the official client."""

from datetime import UTC, datetime

import pytest
from a2a.helpers import get_message_text
from a2a.types import CancelTaskRequest, GetTaskRequest, ListTasksRequest, SubscribeToTaskRequest, TaskState
from a2a.utils.errors import TaskNotCancelableError, TaskNotFoundError

from sluiceway import Context, Graph, State, node
from sluiceway.integrations.a2a import Run
from tests.support.a2a_agents import DIALECTS, answer_of, asking, collect, listed_ids, task_of
from tests.support.upstream import Raw, Say

REFUND = Say(tools=[("refunds", {"task": "Refund 7"})])


@pytest.fixture(autouse=True)
def support(site, strict_upstream):
    members = {
        "shipping": {"description": "Parcels", "model": "fast"},
        "refunds": {"description": "Money", "model": "fast", "approval": True},
    }
    site.configure(graphs={"support": {"supervisor": {"model": "fast", "members": members}}})


class Lookup(State):
    input: str
    output: str = ""


@node(writes="output")
async def look_up(context: Context, input: str) -> str:
    return f"{input}: order {await context.ask('Which order?')}"


@pytest.mark.parametrize(
    ("reply", "code", "said"),
    [
        (Say("Print the", finish="length"), "reply_cut_off", "was cut off"),
        (Say(more={"refusal": "Not that."}), "reply_refused", "Not that."),
        (Say(finish="content_filter"), "reply_filtered", "content filter"),
        (Say(), "reply_empty", "empty reply"),
    ],
)
@pytest.mark.parametrize("streaming", [False, True])
async def test_a_reply_that_is_no_answer_fails_the_task(town, site, upstream, reply, code, said, streaming):
    upstream.answer = lambda _: reply
    await site.start()
    client = await town.client("support", DIALECTS[0], streaming=streaming)
    *_, last = await collect(client.send_message(asking("How?")))
    ending = last.status_update if streaming else last.task
    assert ending.status.state == TaskState.TASK_STATE_FAILED
    assert said in get_message_text(ending.status.message) and ending.metadata["sluiceway"]["error"] == code


async def test_a_task_is_a_run_and_a_context_is_a_thread(town, site, upstream, dialect):
    upstream.script(Say(tools=[("shipping", {"task": "Find 7"})]), Say("In Leeds."), Say("It is in Leeds."))
    await site.start()
    client = await town.client("support", dialect)
    [reply] = await collect(client.send_message(asking("Where is 7?")))
    task = await client.get_task(GetTaskRequest(id=reply.task.id))
    assert task == reply.task and answer_of(task) == "It is in Leeds."
    assert await site.sql("SELECT run_id, route FROM runs") == [{"run_id": task.id, "route": ["shipping"]}]
    await collect(client.send_message(asking("And 8?", context_id=task.context_id)))
    assert "Where is 7?" in str(upstream.requests[-1].body)
    other = await town.client("support", dialect, key="globex-key")
    await collect(other.send_message(asking("And 9?", context_id=task.context_id)))
    assert "Where is 7?" not in str(upstream.requests[-1].body)
    with pytest.raises(TaskNotFoundError):
        await other.get_task(GetTaskRequest(id=task.id))
    with pytest.raises(TaskNotCancelableError):
        await client.cancel_task(CancelTaskRequest(id=task.id))


@pytest.mark.parametrize(("dialect", "remark"), [*zip(DIALECTS, ["", "Let me look."] * 2, strict=True)])
async def test_the_answer_streams_as_an_artifact(town, site, upstream, dialect, remark):
    upstream.script(
        Say(remark, tools=[("shipping", {"task": "Find 7"})]), Say("Leeds."), Say("It is in Leeds.")
    )
    await site.start()
    events = await collect(
        (await town.client("support", dialect, streaming=True)).send_message(asking("Where?"))
    )
    updates, text = [each.artifact_update for each in events if each.HasField("artifact_update")], ""
    for each in updates:
        text = (text if each.append else "") + each.artifact.parts[0].text
    assert text == "It is in Leeds." and len(updates) > 3 and updates[-1].last_chunk
    assert (
        events[0].HasField("task") and events[-1].status_update.status.state == TaskState.TASK_STATE_COMPLETED
    )


@pytest.mark.parametrize(("dialect", "by_task"), [*zip(DIALECTS, [True, False, False, True], strict=True)])
async def test_a_question_is_input_required(town, site, dialect, by_task):
    await site.start()
    site.gateway.runtime.add("orders", Graph(Lookup, look_up))
    client = await town.client("orders", dialect)
    task = (await collect(client.send_message(asking("Find"))))[0].task
    assert task.status.state == TaskState.TASK_STATE_INPUT_REQUIRED
    assert get_message_text(task.status.message) == "Which order?"
    follower = await town.client("orders", dialect, streaming=True)
    assert (await collect(follower.subscribe(SubscribeToTaskRequest(id=task.id))))[
        0
    ].task.status == task.status
    ids = {"task_id": task.id} if by_task else {"context_id": task.context_id}
    done = (await collect(client.send_message(asking("7", **ids))))[0].task
    assert (done.id, answer_of(done)) == (task.id, "Find: order 7")


async def test_only_an_approver_approves(town, site, upstream):
    upstream.script(REFUND, Say("Refunded."), Say("Done."))
    await site.start()
    task = task_of(await town.send("support", "退款"))
    assert "等待审批" in task["status"]["message"]["parts"][0]["text"]
    approve = {"taskId": task["id"], "parts": [{"data": {"approve": True}}]}
    assert (await town.send("support", "yes", fields={"taskId": task["id"]}, key="acme-ops")).status == 400
    assert (await town.send("support", fields=approve)).status == 403
    assert answer_of(task_of(await town.send("support", fields=approve, key="acme-ops"))) == "Done."


async def test_a_list_goes_on_past_what_one_request_reads(town, site, monkeypatch):
    monkeypatch.setattr("sluiceway.gateway.hosting.agents.RUNS_LISTED", 2)
    await site.start()
    sent = [task_of(await town.send("support"))["id"] for _ in range(4)]
    assert await listed_ids(await town.client("support")) == (sent[::-1], 4)


async def test_a_long_run_is_followed_listed_and_cancelled(town, site, upstream):
    await site.start()
    client = await town.client("support")
    done = (await collect(client.send_message(asking("Hi"))))[0].task
    await town.send("support", key="globex-key")
    upstream.answer, meanwhile = lambda _: Say("Late.", delay=30), datetime.now(UTC)
    task = (await collect(client.send_message(asking("Go", {"return_immediately": True}))))[0].task
    assert task.status.state == TaskState.TASK_STATE_WORKING
    events = (await town.client("support", streaming=True)).subscribe(SubscribeToTaskRequest(id=task.id))
    assert (await anext(events)).task.context_id == task.context_id
    for wanted, found in [
        ({}, [task, done]),
        ({"status": TaskState.TASK_STATE_WORKING}, [task]),
        ({"context_id": done.context_id}, [done]),
        ({"status_timestamp_after": meanwhile}, [task]),
    ]:
        assert [each.id for each in (await client.list_tasks(ListTasksRequest(**wanted))).tasks] == [
            each.id for each in found
        ]
    assert (await town.rpc("support", "ListTasks", {"statusTimestampAfter": "today"})).status == 400
    await client.cancel_task(CancelTaskRequest(id=task.id))
    assert (await collect(events))[-1].status_update.status.state == TaskState.TASK_STATE_CANCELED


async def test_a_failed_run_is_a_failed_task(town, site, upstream):
    upstream.script(Raw([b"{}"], 500, "application/json"))
    await site.start()
    task = task_of(await town.send("support"))
    assert (task["status"]["state"], task["metadata"]["sluiceway"]["error"]) == (
        "TASK_STATE_FAILED",
        "upstream_error",
    )


async def test_an_agent_calls_a_graph_within_its_run_and_cannot_come_back_to_it(town, site, upstream):
    async def asks_the_graph(turn):
        try:
            await turn.answer(await Run(turn.context, site.url).ask("loop", "Again"))
        except Exception as error:
            await turn.answer(str(error))

    await town.agent("help", asks_the_graph)
    members = {"help": {"description": "Helps", "agent": "help"}}
    site.configure(graphs={"loop": {"supervisor": {"model": "fast", "members": members}}})
    await site.start()
    assert answer_of(task_of(await town.send("help", run="r1"))) == "Hello."
    assert {each["run_id"] for each in await site.calls()} == {"r1"}
    upstream.script(
        Say(tools=[("help", {"task": "Go"})]), lambda got: Say(got.body["messages"][-1]["content"])
    )
    assert "cycle: loop → help → loop" in answer_of(task_of(await town.send("loop")))


async def test_a_message_sent_again_joins_its_task(town, site, upstream):
    members = {"refunds": {"description": "Money back", "model": "fast"}}
    site.configure(graphs={"desk": {"supervisor": {"model": "fast", "members": members}}})
    await site.start()

    ids = [task_of(await town.send("desk", fields={"messageId": each}))["id"] for each in ("a", "a", "b")]

    assert (ids[0] == ids[1] != ids[2], len(upstream.requests)) == (True, 2)


async def test_a_message_over_the_rate_limit_begins_no_run(town, site):
    site.policy("acme", limits={"requests_per_minute": 1})
    await site.start()
    await site.chat()

    refused = await town.send("support")

    assert (refused.status, refused.json["error"]["data"][0]["metadata"]) == (
        429,
        {"code": "rate_limit_exceeded"},
    )
    assert await site.table("SELECT id FROM graph_runs") == []


async def test_a_task_of_a_newer_release_is_not_called_missing(town, site, monkeypatch):
    await site.start()
    task = task_of(await town.send("support"))
    monkeypatch.setattr("sluiceway.graph.storage.stored.FORMAT", 0)
    reply = await town.rpc("support", "GetTask", {"id": task["id"]})
    assert (reply.status, reply.json["error"]["data"][0]["metadata"]["code"]) == (409, "newer_format")
