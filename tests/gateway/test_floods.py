"""What costs a caller nothing is bounded all the same, and what is left out of the audit log is counted."""

import asyncio
from collections import Counter
from types import SimpleNamespace

import msgspec
import openai
import pytest
from langgraph.checkpoint.base import empty_checkpoint

from sluiceway.gateway.langgraph import quota
from sluiceway.gateway.pipeline.limiting import Limiter
from sluiceway.integrations.langgraph import GatewaySaver, link
from sluiceway.policy import floods
from sluiceway.store.errors import Refusal
from sluiceway.store.records.audit import Audit
from tests.support.admin import admin, refusal
from tests.support.site import eventually
from tests.support.upstream import json_reply

LIMITED = 429, "rate_limit_exceeded"


@pytest.fixture
def time(monkeypatch):
    """It stands still until `time.now` is set."""
    time = SimpleNamespace(now=0, monotonic=lambda: time.now)
    monkeypatch.setattr(floods, "time", time)
    monkeypatch.setattr(floods, "BURST", 3)
    return time


async def audited(site, rule):
    rows = await site.table("SELECT body FROM records WHERE kind = 'audit' ORDER BY seq")
    entries = (msgspec.json.decode(body, type=Audit) for (body,) in rows)
    return [(each.action, each.subject, each.key) for each in entries if each.rule == rule]


async def restarted(site):
    await site.stop()
    return await site.start()


async def test_a_flood_of_denials_is_refused_in_full_and_summarised_at_shutdown(site, time):
    site.policy("acme", state={})
    await site.start()
    assert {(await site.request("GET", f"/v1/state/n{n}")).status for n in range(20)} == {403}
    await site.request("GET", "/v1/state/other", key="acme-ops")
    time.now = 1
    await site.request("GET", "/v1/state/later")
    assert await audited(await restarted(site), "state.read") == [
        *(("denied", f"read:n{n}", "acme-key") for n in range(3)),
        ("denied", "read:other", "acme-ops"),
        ("denied", "read:later", "acme-key"),
        ("denials_omitted", "17", "acme-key"),
    ]


async def test_repeats_of_a_would_deny_hide_no_new_name_and_are_summarised_soon(site, time, monkeypatch):
    monkeypatch.setattr(floods, "SUMMARY_SECONDS", 0.01)
    site.policy("acme", mode="observe", allow={})
    await site.start()
    for name in [*["fast"] * 10, "b", "c", "d", "e"]:
        assert (await site.chat(body={"model": name})).status == 200

    async def counts():
        rows = await audited(site, "allow.models")
        omitted = sum(int(subject) for action, subject, _ in rows if action == "would_deny_omitted")
        return omitted == 8 and Counter(subject for action, subject, _ in rows if action == "would_deny")

    assert await eventually(counts) == {"models:fast": 4, "models:b": 1, "models:c": 1}


async def test_new_end_users_are_limited_and_known_ones_still_pass(site, time):
    site.policy("acme", mode="observe", limits={"new_users_per_minute": 2})
    await site.start()
    assert [(await site.chat(user=name)).status for name in "abab"] == [200] * 4
    refused = await site.request("GET", "/v1/whoami", user="c")
    assert (refusal(refused), refused.headers["retry-after"]) == (LIMITED, "30")
    assert refusal(await site.chat(body={"user": "d"})) == LIMITED
    assert await site.table("SELECT count(*) FROM user_keys") == [(2,)]
    assert (await site.chat(user="c", key="globex-key")).status == 200
    time.now = 30
    assert (await site.chat(user="c")).status == 200


async def test_state_requests_of_every_kind_share_one_limit(site, time):
    site.policy("acme", limits={"state_requests_per_minute": 1})
    await site.start()
    assert (await site.request("PUT", "/v1/state/a/b", 1)).status == 200
    assert refusal(await site.request("GET", "/v1/state/a/b")) == LIMITED
    for path in "langgraph/find", "feedback", "threads/t/messages":
        assert refusal(await site.request("POST", f"/v1/{path}", {})) == LIMITED
    assert (await site.chat()).status == 200
    assert (await site.request("PUT", "/v1/state/a/b", 1, key="globex-key")).status == 200
    rows = await audited(await restarted(site), "limits.state_requests_per_minute")
    assert [each[:2] for each in rows] == [("denied", "rate_limit_exceeded"), ("denials_omitted", "3")]


async def test_workers_take_a_limit_in_lots_and_never_pass_it(site):
    gateway = (await site.start()).gateway
    workers = [Limiter(gateway.authority, gateway.store) for _ in range(2)]

    def take(turn, amount=1):
        return workers[turn % 2]._take("acme", "uses", amount, 5000, 10**9)

    assert await take(0, 4980) == 0
    assert (await asyncio.gather(*map(take, range(60)))).count(0) == 20
    assert [await take(1, -5), await take(0, 5)] == [0, 0]


def save(saver, thread, size):
    checkpoint = empty_checkpoint() | {"channel_values": {"a": b"x" * size}, "channel_versions": {"a": "1"}}
    config = {"configurable": {"thread_id": thread, "checkpoint_ns": ""}}
    return saver.aput(config, checkpoint, {}, {"a": "1"})


async def test_the_saver_waits_out_the_limit(site, time, monkeypatch):
    monkeypatch.setattr(
        link, "time", SimpleNamespace(sleep=lambda wait: setattr(time, "now", time.now + wait))
    )
    site.policy("acme", limits={"state_requests_per_minute": 1})
    saver = GatewaySaver((await site.start()).url, "acme-key")
    for thread in "ab":
        await save(saver, thread, 10)
    saver.close()
    assert (time.now, await site.table("SELECT count(*) FROM langgraph_threads")) == (60, [(2,)])


async def test_checkpoints_have_a_quota_that_outlasts_a_restart(either_site, monkeypatch):
    monkeypatch.setattr(quota, "FULL_SECONDS", 0)
    site = either_site
    site.policy("acme", state={"read": ["*"], "write": ["*"], "max_checkpoint_bytes": 250_000})
    saver = GatewaySaver((await site.start()).url, "acme-key")
    await save(saver, "a", 100_000)
    saver.close()
    saver = GatewaySaver((await restarted(site)).url, "acme-key")
    await save(saver, "b", 100_000)
    with pytest.raises(Refusal, match="max_checkpoint_bytes"):
        await save(saver, "c", 100_000)
    await saver.adelete_thread("a")
    await save(saver, "c", 100_000)
    saver.close()


async def test_uploads_are_limited_and_audited_by_size_unless_they_fail(site, time):
    site.policy("acme", limits={"upload_bytes_per_day": 1000})
    site.upstream.script(json_reply({"error": {"message": "No."}}, 400), json_reply({"id": "file-1"}))
    files = (await site.start()).openai().files
    with pytest.raises(openai.BadRequestError):
        await files.create(file=b"x" * 600, purpose="user_data")
    await files.create(file=b"x" * 600, purpose="user_data")
    with pytest.raises(openai.RateLimitError, match="1000 bytes of files a day"):
        await files.create(file=b"x" * 600, purpose="user_data")
    assert len(site.upstream.requests) == 2
    assert [each for each in await audited(site, None) if each[0] == "file_uploaded"] == [
        ("file_uploaded", "600", "acme-key")
    ]


async def test_refusals_on_admin_are_audited_within_bounds(site, time):
    await site.start()
    await asyncio.gather(*(site.request("DELETE", f"/admin/v1/tenants/t{n}", key=f"k{n}") for n in range(10)))
    time.now = 30
    await site.request("GET", "/admin/v1/costs", key=None)
    await admin(site, "PUT", "tenants/new", {"budgit": 5})
    await admin(site, "GET", "tenants/absent")
    assert await audited(await restarted(site), "admin") == [
        *[("denied", "DELETE /admin/v1/tenants/{tenant}: invalid_admin_token", None)] * 3,
        ("denied", "PUT /admin/v1/tenants/{tenant}: invalid_policy", "admin_token"),
        ("denials_omitted", "8", None),
    ]


async def test_made_up_keys_paths_and_models_add_no_rows_and_no_series(site, time):
    site.policy("acme", allow={"models": ["fast"]})
    await site.start()

    async def sizes_after(numbers):
        for n in numbers:
            await site.chat(key=f"made-up-{n}")
            await site.request("GET", f"/files/{n}.php")
            await site.chat(body={"model": f"typo-{n}"}, agent=f"agent-{n}", route=f"route-{n}")
        metrics = await site.request("GET", "/metrics", key=site.config["admin_token"])
        return metrics.raw.count(b'tenant="'), await site.table("SELECT count(*) FROM records")

    assert await sizes_after(range(5)) == await sizes_after(range(5, 25))
