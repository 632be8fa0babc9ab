"""Scores and comments, from the route to SQL, the export and erasure."""

import pytest

from tests.support.site import ADMIN_TOKEN, key_entry


async def score(site, run, value=0, key="acme-key", tags=None, **more):
    body = {"run": run, "score": value} | more
    return await site.request("POST", "/v1/feedback", body, key=key, **tags or {})


async def test_an_unchanged_app_scores_its_run_and_the_comment_goes_with_its_end_user(desk):
    asked = [{"role": "user", "content": "Where is A1?"}]
    reply = await desk.openai().chat.completions.with_raw_response.create(
        model="fast", messages=asked, user="ada"
    )
    run = reply.headers["x-sluiceway-run"]
    liked = {"run": run, "score": 1}
    assert await desk.openai().post("/feedback", cast_to=object, body=liked) == liked
    answer = await score(
        desk, run, 0, user="ada", comment="答非所问, nonsense, ada@example.com", expected=["refunds"]
    )
    assert answer.json == {"run": run, "score": 0, "expected": ["refunds"]}

    [row] = await desk.sql("FROM scores")
    assert (row["run_id"], row["score"]) == (run, 0)
    assert row["comment"].startswith("答非所问, nonsense, [EMAIL_")
    assert not any(b"nonsense" in file.read_bytes() for file in desk.data.rglob("*") if file.is_file())

    ada = "/admin/v1/tenants/acme/users/ada"
    exported = (await desk.request("GET", ada, key=ADMIN_TOKEN)).raw.decode()
    assert "答非所问, nonsense" in exported and '"score":0' in exported
    assert (await desk.request("DELETE", ada, key=ADMIN_TOKEN)).status < 300
    assert await desk.sql("SELECT run_id FROM scores UNION ALL SELECT run_id FROM snapshots") == []


async def test_a_score_says_what_its_own_run_was(desk):
    await desk.run("Where is A1?", thread="t")
    run = await desk.run("Where is A2?", thread="t")
    assert (await score(desk, run["run_id"], 0.25)).status == 200
    [row] = await desk.sql("SELECT run_id, graph, version, route, agents, comment FROM scores")
    assert row == {name: run[name] for name in ("run_id", "graph", "version", "route")} | {
        "agents": ["shipping", "supervisor"],
        "comment": None,
    }


async def test_nobody_scores_a_run_that_is_not_theirs(site):
    site.policy("acme", keys=[key_entry("bot", agent="bot")])
    await site.start()
    await site.chat(run="r", user="ada")
    for refused in (
        await score(site, "r", tags={"user": "bo"}),
        await score(site, "r", user="bo"),
        await score(site, "r", user="ada", tags={"user": "bo"}),
        await score(site, "r", key="bot"),
        await score(site, "r", key="globex-key"),
        await score(site, "no such run"),
    ):
        assert refused.status == 404
    assert await site.sql("FROM scores") == []
    assert (await score(site, "r", tags={"user": "ada"})).status == 200


@pytest.mark.parametrize(
    "bad", [{"score": 1.01}, {"score": -1}, {"score": True}, {"score": None}, {"comment": "x" * 4001}]
)
async def test_a_bad_score_is_refused_and_stores_nothing(site, bad):
    await site.start()
    reply = await site.request("POST", "/v1/feedback", {"run": "r", "score": 1} | bad)
    assert (reply.status, next(iter(bad)) in reply.raw.decode()) == (400, True)
    assert await site.table("SELECT 1 FROM records WHERE kind = 'score_updates'") == []
