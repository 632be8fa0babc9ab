"""Mistakes are refused when a graph is built, by name."""

import subprocess
import sys
from typing import Literal

import pytest

import sluiceway
from sluiceway import (
    END,
    Agent,
    Graph,
    GraphError,
    Member,
    Remote,
    Retry,
    Router,
    State,
    Supervisor,
    Text,
    branch,
    flow,
    node,
    parallel,
    then,
    tool,
    validate,
)


class Part(State):
    count: int
    name: str


class Other(State):
    name: str


class Whole(State):
    input: str
    part: Part
    other: Other
    output: str


@node(writes="output")
def first(input: str) -> str:
    return input


@node(writes="output")
def second(input: str) -> str:
    return input


def yes() -> bool:
    return True


def colour() -> Literal["red", "green"]:
    return "red"


def gives_text() -> str:
    return "x"


def takes_number(input: int):
    pass


pay = tool(lambda: None, name="pay", side_effect=True)

MISTAKES = {
    "points at `secnd`, which is not in its flow. Did you mean `second`": lambda: flow(
        {first: "secnd", second: END}
    ),
    "`first` points at `second`, which is not in its flow": lambda: flow(
        {first: then(END, on_error={OSError: second})}
    ),
    "`second` is a dead end": lambda: flow({first: second, second: None}),
    "`second` is a dead end: no path": lambda: flow(
        {first: branch(yes, {True: END, False: second}), second: second}, limits={second: 2}
    ),
    "No edge leads to the node `second`": lambda: flow({first: END, second: END}),
    "The loop .*second.* has no bound": lambda: flow(
        {first: second, second: branch(yes, {True: END, False: first})}
    ),
    "The loop first > first has no bound": lambda: flow({first: then(END, on_error={OSError: first})}),
    "`colour` may return 'green'": lambda: branch(colour, {"red": END}),
    "`yes` may return False": lambda: branch(yes, {True: END}),
    "reads `part.count`, which nothing writes": lambda: Graph(Whole, node(lambda count: "", writes="output")),
    "Nothing writes `output`": lambda: Graph(Text, lambda input: None),
    "reads `inptu`, which Whole does not have. Did you mean `input`": lambda: Graph(Whole, lambda inptu: 1),
    "`name`, which could be `part.name` or `other.name`": lambda: Graph(Whole, lambda name: 1),
    "writes `part.count`, where str would have to be int": lambda: Graph(
        Whole, node(gives_text, writes="count")
    ),
    "reads `input`, where str would have to be int": lambda: Graph(Whole, takes_number),
    "has no parameter for it": lambda: Graph(Whole, node(gives_text, reads="input", writes="output")),
    "has a side effect, so it cannot have a `retry`": lambda: node(
        gives_text, side_effect=True, retry=Retry()
    ),
    "`a` has a side effect": lambda: node(Agent("fast", tools=[pay], name="a"), retry=Retry()),
    "`billing` has a side effect": lambda: node(Remote("billing"), retry=Retry()),
    "none may have a side effect": lambda: parallel(first, pay, join="any"),
    "no option `timeuot`": lambda: node(gives_text, timeuot=1),
    "Give this Agent a `name`": lambda: Graph(Text, Agent("fast")),
    "needs a field or a partition named `input`": lambda: Graph(Part, gives_text),
    "check must write `other.name`": lambda: Graph(
        Whole, validate(first, check=second, problem="other.name")
    ),
    "A router needs": lambda: Router({"a": first}),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_is_named(message):
    with pytest.raises(GraphError, match=message):
        MISTAKES[message]()


async def test_a_node_may_not_time_out_before_its_call(site, serve):
    site.configure(models={"quick": {"upstream": "main", "timeout": 20}})
    app = await serve(Graph(Text, node(Agent("quick"), name="a", timeout=30)))
    with pytest.raises(GraphError, match="`b` times out after 10 s, but `quick` may take 20 s"):
        app._gateway.runtime.add("h", Graph(Text, node(Agent("quick"), name="b", timeout=10)))
    assert app._gateway.runtime.names() == ["g"]


async def test_an_agent_that_the_config_lacks_is_reported_at_loading(serve, caplog):
    await serve(Graph(Text, Remote("biling")))
    assert "calls `biling`, which is not in `agents`" in caplog.text


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: Member(Agent("fast"), sees="all"), "`sees` must be 'task' or 'conversation', not 'all'"),
        (lambda: Member(Agent("fast"), returns="all"), "`returns` must be"),
        (lambda: node(Agent("fast"), name="a", sees="all"), "`sees` must be"),
        (lambda: Supervisor("fast", {"a": Agent("fast")}, unsure="user"), "`unsure` must be"),
        (lambda: Supervisor("fast", {"a": Agent("fast")}, unsure="ask"), "needs a `router`"),
        (lambda: Supervisor("fast", {}), "at least one member"),
    ],
)
def test_python_refuses_what_the_config_would(build, message):
    with pytest.raises(GraphError, match=message):
        build()


def test_a_node_is_still_its_function():
    assert first("plain") == "plain"


def test_every_public_name_exists_and_none_is_imported_early():
    assert all(getattr(sluiceway, name) for name in dir(sluiceway)) and "Graph" in dir(sluiceway)
    assert not hasattr(sluiceway, "Grahp")
    code = (
        "import sys, sluiceway.cli.graph; early = 'sluiceway.graph' in sys.modules; sluiceway.Graph;"
        " sys.exit(early or 'sluiceway.gateway' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
