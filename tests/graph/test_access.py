"""Who may see a run, or join its thread."""

import pytest

from sluiceway import Graph, Refusal, Text, node
from tests.support.site import key_entry


@pytest.fixture
async def runtime(site, serve, request):
    keys = [key_entry("other"), key_entry("bot", agent="billing")]
    site.policy("acme", keys=keys, pii={"upstream": getattr(request, "param", "allow")})
    return (await serve(Graph(Text, node(lambda: "Done.", writes="output"))))._gateway.runtime


async def is_open(runtime, caller):
    """Whether the run `first` can be read, and whether its thread can be joined."""
    answers = []
    for attempt in (runtime.get(caller, "first"), runtime.run(caller, "g", "Hi", thread="t1")):
        try:
            answers.append(bool(await attempt))
        except Refusal as refusal:
            assert refusal.status == 404
            answers.append(False)
    return answers


async def test_a_token_and_an_agents_key_see_only_their_own(site, runtime, caller):
    async def token(run):
        return await caller(
            await site.gateway.authority.token_for((await caller(run=run)).as_agent("billing"), 60)
        )

    await runtime.run(await caller(run="first"), "g", "Hi", thread="t1")

    assert await is_open(runtime, await token("second")) == [False, False]
    assert await is_open(runtime, await caller("bot")) == [False, False]
    assert (await runtime.get(await token("first"), "first")).output == "Done."
    assert await is_open(runtime, await caller("other")) == [True, True]


@pytest.mark.parametrize("runtime", ["reversible"], indirect=True)
async def test_restored_values_stay_with_their_key_and_its_approvers(runtime, caller):
    await runtime.run(await caller(run="first"), "g", "Hi", thread="t1")

    assert await is_open(runtime, await caller("other")) == [False, False]
    assert await is_open(runtime, await caller()) == [True, True]
    assert (await runtime.get(await caller("acme-ops"), "first")).status == "done"
