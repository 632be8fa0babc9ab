"""Timeouts, retries, breakers, error edges, loop limits and the validation loop."""

import asyncio
import sys

import pytest

from sluiceway import (
    END,
    Agent,
    Breaker,
    CallFailed,
    CircuitOpen,
    Context,
    Graph,
    Retry,
    State,
    Text,
    branch,
    flow,
    node,
    parallel,
    then,
    tool,
    validate,
)
from sluiceway.graph.execution import calling
from sluiceway.metering import ledger
from tests.support.site import eventually
from tests.support.upstream import Say, json_reply


def says(text):
    return node(lambda: text, name=text, writes="output")


async def test_a_node_is_retried_with_growing_waits_and_each_attempt_is_a_step(run, site, upstream):
    upstream.script(json_reply({}, 500), Say("not a number"), Say("7"))

    @node(writes="output", retry=Retry(2, backoff=0.01))
    async def count(ctx: Context):
        return str(int(await ctx.chat("fast", "How many?")))

    assert (await run(Graph(Text, count))).output == "7"
    steps = await site.sql("SELECT attempt, status, error FROM steps ORDER BY attempt")
    assert [(each["attempt"], each["status"]) for each in steps] == [
        (1, "failed"),
        (2, "failed"),
        (3, "done"),
    ]
    assert steps[1]["error"] == "ValueError"
    waits = [
        Retry(9, backoff=1, max_backoff=5)._wait_after(attempt, OSError()) for attempt in (1, 2, 3, 9, 10)
    ]
    assert 0.5 <= waits[0] <= 1 <= waits[1] <= 2 <= waits[2] <= 4 and waits[3] <= 5 and waits[4] is None


async def test_a_refusal_is_not_retried(run, site):
    site.policy("acme", allow={"graphs": ["*"], "models": []})

    @node(writes="output", retry=Retry(3, backoff=0))
    async def talk(ctx: Context):
        return await ctx.chat("fast", "hi")

    view = await run(Graph(Text, talk))
    assert (view.reason, view.error.status, view.error.node) == ("permission_denied", 403, "talk")
    assert len(await site.sql("SELECT * FROM steps")) == 1


@pytest.mark.parametrize(
    ("rules", "code"),
    [({"limits": {"concurrency": 1}}, "rate_limit_exceeded"), ({"budget": {"day": 0.04}}, "budget_busy")],
)
@pytest.mark.parametrize("is_patient", [True, False])
async def test_a_call_waits_out_its_tenants_own_limit(
    serve, site, upstream, monkeypatch, rules, code, is_patient
):
    site.policy("acme", **rules)
    monkeypatch.setattr(ledger, "WAIT_SECONDS", 0)
    if not is_patient:
        monkeypatch.setattr(calling, "PATIENCE_SECONDS", 0.5)
    app = await serve(Agent("fast", options={"max_tokens": 15_000}))
    upstream.script(Say("first", delay=0.3), Say("second"))
    first = asyncio.create_task(app.run("g", "hi"))
    await eventually(lambda: upstream.requests)

    second = await app.run("g", "hi")

    assert ((await first).output, second.output or second.reason) == (
        "first",
        "second" if is_patient else code,
    )


async def test_a_limit_that_outlasts_the_nodes_timeout_is_refused_at_once(serve, site):
    site.policy("acme", limits={"requests_per_minute": 1})
    site.configure(models={"fast": {"upstream": "main", "timeout": 5}})
    app = await serve(Graph(Text, node(Agent("fast"), name="talk", timeout=5)))

    first, second = await app.run("g", "hi"), await app.run("g", "hi")

    assert (first.status, second.reason, second.error.status) == ("done", "rate_limit_exceeded", 429)


@pytest.mark.parametrize("nested", [False, True])
async def test_a_node_that_has_begun_a_side_effect_is_not_retried(run, nested):
    paid = []
    pay = tool(lambda: paid.append(1), name="pay", side_effect=True)

    async def pay_then_fail(ctx: Context):
        await ctx.call(pay)
        raise OSError

    work = Graph(Text, node(pay_then_fail, writes="output"), name="inner") if nested else pay_then_fail
    view = await run(Graph(Text, node(work, writes="output", retry=Retry(3, backoff=0))))
    assert (view.reason, paid) == ("OSError", [1])


async def test_a_side_effect_is_refused_in_a_branch_that_may_be_cancelled(run):
    paid = []

    @node(writes="output")
    async def hidden(ctx: Context):
        return await ctx.call(tool(lambda: paid.append(1), name="pay", side_effect=True))

    assert ((await run(Graph(Text, parallel(hidden, join="any")))).reason, paid) == ("graph_error", [])


class OutOfStock(LookupError):
    def __init__(self, sku, *, left):
        super().__init__(f"{sku}: {left}")


@pytest.mark.parametrize(
    ("error", "outcome"), [(OutOfStock("k", left=0), "lookup"), (None, "late"), (OSError(), "other")]
)
async def test_error_edges_go_by_kind_and_hold_after_a_restart(serve, error, outcome):
    tries = []

    @node(timeout=0.05)
    async def work():
        tries.append(1)
        raise error or await asyncio.sleep(5)

    async def pause(ctx: Context):
        await ctx.ask("Go on?")

    ends = {says(text): END for text in ("late", "lookup", "other")}
    edges = then(END, on_error={TimeoutError: "late", LookupError: "lookup", Exception: "other"})
    graph = Graph(Text, flow({work: edges, **ends}), pause)
    waiting = await (await serve(graph)).run("g", "hi")
    assert (await (await serve(graph)).answer(waiting, "yes")).output == outcome
    assert tries == [1]


async def test_a_failed_call_that_a_node_caught_fails_the_same_way_after_a_pause(serve, upstream):
    upstream.script(json_reply({}, 503))

    @node(writes="output")
    async def careful(ctx: Context):
        try:
            reply = await ctx.chat("fast", "hi")
        except CallFailed as error:
            reply = f"failed with {error.status}"
        return f"{reply} {await ctx.ask('And?')}"

    app = await serve(Graph(Text, careful))
    assert (await app.answer(await app.run("g", "hi"), "so")).output == "failed with 503 so"
    assert len(upstream.requests) == 1


async def test_a_breaker_opens_for_one_tenant_and_closes_again(serve):
    healthy, tries = [], []

    @node(writes="output", breaker=Breaker(failures=2, seconds=0.3))
    async def stock():
        tries.append(1)
        return healthy[0]

    app = await serve(
        Graph(Text, flow({stock: then(END, on_error={CircuitOpen: "resting"}), says("resting"): END}))
    )
    outcomes = [await app.run("g", "hi") for _ in range(3)]
    assert [each.output or each.reason for each in outcomes] == ["IndexError", "IndexError", "resting"]
    assert len(tries) == 2
    healthy.append("fine")
    assert (await app.for_tenant("globex").run("g", "hi")).output == "fine"
    await asyncio.sleep(0.3)
    assert [(await app.run("g", "hi")).output for _ in range(2)] == ["fine", "fine"]


async def test_two_nodes_that_call_each_other_stop_with_a_reason_a_partial_result_and_the_cost(run):
    async def talk(ctx: Context):
        return await ctx.chat("fast", "Your turn")

    ping, pong = node(talk, name="ping", writes="output"), node(talk, name="pong", writes="output")
    view = await run(
        Graph(
            Text, flow({ping: pong, pong: branch(lambda: False, {True: END, False: ping})}, limits={ping: 3})
        )
    )
    assert (view.status, view.reason, view.output) == ("failed", "loop_limit", "Hello.")
    assert (view.input_tokens, view.output_tokens, float(view.cost_usd)) == (600, 120, 0.00084)


async def cancelled():
    raise asyncio.CancelledError


@pytest.mark.parametrize("work", [lambda: sys.exit(1), cancelled])
async def test_a_node_cannot_end_the_process_or_strand_its_run(run, work):
    assert (await run(Graph(Text, node(work, writes="output")))).reason == "RuntimeError"


async def test_an_exceptions_text_goes_neither_to_a_key_holder_nor_to_the_log(serve, caller, site, caplog):
    def leak(input):
        raise ValueError(input)

    app = await serve(Graph(Text, node(leak, writes="output")))
    view = await app._gateway.runtime.run(await caller(), "g", "mail d@example.com")
    assert view.error.message == "The node `leak` failed with ValueError."
    assert "in leak" in caplog.text and "example.com" not in caplog.text
    (step,) = await site.sql("SELECT snapshot FROM steps")
    assert "mail " in step["snapshot"] and "example.com" not in step["snapshot"]


class Draft(State):
    input: str
    problem: str = ""
    output: str


@pytest.mark.parametrize(
    ("good", "made"),
    [
        ("make", ["make"]),
        ("make after not make", ["make", "make after not make"]),
        ("spare", ["make", "make after not make", "spare"]),
        ("nothing", ["make", "make after not make", "spare"]),
    ],
)
async def test_validation_feeds_the_fault_back_and_then_walks_the_fallbacks(run, good, made):
    seen = []

    def check(output):
        seen.append(output)
        return "" if output == good else f"not {output}"

    def broken():
        raise OSError

    make = node(lambda problem: f"make after {problem}" if problem else "make", writes="output")
    loop = validate(
        make,
        check=node(check, writes="problem"),
        problem="problem",
        retries=1,
        fallbacks=[broken, says("spare")],
    )
    view = await run(Graph(Draft, loop))
    assert seen == made
    assert (view.output, view.reason) == (made[-1], "validation_failed" if good == "nothing" else None)
