"""Starting, replacing and stopping the workers of `serve --workers`."""

import asyncio
import os
import signal
import socket
from urllib.parse import urlsplit

import aiohttp
import pytest

from sluiceway.metering.shared_limits import TRUSTED_SECONDS
from tests.support.faults import FaultSite, outcomes
from tests.support.prometheus import scrape
from tests.support.replicas import GRAPHS, Model, begin, furnish, outcome
from tests.support.site import eventually, is_running
from tests.support.upstream import Say


@pytest.fixture
async def site(tmp_path, upstream):
    made = FaultSite(tmp_path / "site", upstream)
    made.workers = 2
    yield made
    await made.close()


def callers_of(site, worker):
    port = urlsplit(site.url).port
    return sum(each.laddr.port == port for each in worker.net_connections("tcp"))


async def hold_calls(site, upstream, count):
    """Each on a new connection. Returns their replies, and the event that lets the upstream answer."""
    release, before = asyncio.Event(), len(upstream.requests)

    async def answer_later(_):
        await release.wait()
        return Say("Hello.")

    await site.http.close()
    site.http, calls = aiohttp.ClientSession(), []
    for _ in range(count):
        upstream.script(answer_later)
        calls.append(asyncio.create_task(site.ask()))
        await eventually(lambda: len(upstream.requests) == before + len(calls))
    return asyncio.gather(*calls, return_exceptions=True), release


async def test_connections_are_spread_and_a_signal_to_the_whole_group_drains_them(site, upstream):
    await site.spawn()
    workers = site.serving_processes()
    calls, release = await hold_calls(site, upstream, 6)
    await eventually(lambda: [callers_of(site, each) for each in workers] == [3, 3])
    assert (await scrape(site)).total("calls_in_flight") == 6

    for each in (site.process, *workers):  # as Ctrl-C does
        each.send_signal(signal.SIGINT)

    async def is_draining():
        return (await site.readiness()).json["status"] == "draining"

    await eventually(is_draining)
    release.set()
    assert [each.status for each in await calls] == [200] * 6
    assert await site.process.wait() == 0
    assert not any(map(is_running, workers))
    assert site.log_path.read_text() == f"Serving 2 tenants with 2 workers. OPENAI_BASE_URL={site.url}/v1\n"


async def test_a_dead_worker_is_replaced_and_its_calls_are_settled(site, upstream):
    site.policy("acme", budget={"month": 100}, limits={"concurrency": 2}, pii={"capture": "none"})
    await site.spawn()
    first, second = site.serving_processes()
    calls, release = await hold_calls(site, upstream, 2)
    assert (await site.ask()).status == 429

    first.kill()
    await eventually(lambda: len(site.rows("SELECT 1 FROM open_calls")) == 1)
    await asyncio.sleep(TRUSTED_SECONDS)
    assert (await site.ask()).status == 200
    assert (await scrape(site)).total("calls_in_flight") == 1  # it has waited for the replacement
    assert len(set(site.serving_processes()) - {first, second}) == 1
    release.set()
    await calls

    assert outcomes(await site.reconcile()) == {(200, None): 2, (500, "abandoned"): 1}
    assert "Worker 0 was ended by signal 9, and is being replaced." in site.log_path.read_text()


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGSTOP, signal.SIGTERM])
async def test_a_frozen_or_dismissed_worker_is_replaced_while_the_other_serves(site, number):
    site.limits["cli.workers.STUCK_SECONDS"] = 2
    await site.spawn()
    await site.http.close()
    site.http = aiohttp.ClientSession(connector=aiohttp.TCPConnector(force_close=True))
    _, second = site.serving_processes()
    async with site.traffic(4, pause=0.02):
        second.send_signal(number)
        await eventually(lambda: not is_running(second))
        await site.answers_more(20)
        await eventually(lambda: all(callers_of(site, each) for each in site.serving_processes()[1:]))
    assert len(site.serving_processes()) == 2
    await site.reconcile(unsent=4)


async def test_killing_the_parent_leaves_no_worker_and_frees_the_port(site):
    await site.spawn()
    workers = site.serving_processes()
    os.kill(site.process.pid, signal.SIGKILL)
    await site.process.wait()
    socket.create_server(("127.0.0.1", urlsplit(site.url).port)).close()
    await eventually(lambda: not any(map(is_running, workers)))


async def test_a_worker_that_cannot_start_ends_serve_with_the_cause_once(site):
    site.configure(graphs={"support": {"python": "no_such_module:graph"}})
    failed = await site.cli("serve", "--port", 0, "--workers", 3)
    assert (failed.code, len(failed.err.splitlines())) == (2, 1)
    assert "no_such_module" in failed.err


@pytest.mark.parametrize("edit", ["data: elsewhere", "models: ["])
async def test_replacements_go_on_with_the_last_good_files(site, edit):
    async def all_answer():
        replies = [await site.chat(body={"model": "added"}) for _ in range(4)]
        return [each.status for each in replies] == [200] * 4

    await site.spawn()
    site.configure(models=site.config["models"] | {"added": site.config["models"]["fast"]})
    await eventually(all_answer)
    site.config_path.write_text(edit)
    with (site.folder / "policies/acme.yaml").open("a") as policy:
        policy.write("\nbudgett: 1\n")
    for worker in site.serving_processes():
        worker.kill()
    await eventually(lambda: site.log_path.read_text().count("is being replaced") == 2)

    assert await all_answer()
    assert not (site.folder / "elsewhere").exists()


async def test_a_first_start_makes_one_key_and_one_secret(site, upstream, tmp_path):
    site.folder = tmp_path / "empty"
    site.folder.mkdir()
    await site.spawn(OPENAI_API_KEY="sk-test", OPENAI_BASE_URL=upstream.url)
    [key] = {word.rpartition("=")[2] for word in site.log_path.read_text().split() if "sw-" in word}
    replies = await asyncio.gather(*(site.request("GET", "/v1/models", key=key) for _ in range(4)))
    assert [each.status for each in replies] == [200] * 4
    assert site.log_path.read_text().count("Serving") == 1


async def test_a_dead_workers_run_is_finished_without_repeating_its_finished_calls(site, upstream):
    model = Model(upstream)
    held = model.hold("r1 two")
    furnish(site).configure(graphs=GRAPHS)
    await site.spawn()
    running = begin(site, "steps", "r1")
    await eventually(lambda: model.asked["r1 two"])
    [holder] = [each for each in site.serving_processes() if callers_of(site, each)]
    holder.kill()
    await asyncio.gather(running, return_exceptions=True)
    assert await outcome(site, "r1") == "one#1 two#2 three#1"
    held.set()
