import asyncio
import contextlib
import re
import signal
import stat
from pathlib import Path

import pytest
import yaml
from click.testing import CliRunner

from benchmarks.ports import reserved_port
from sluiceway.cli.main import main
from sluiceway.cli.sidecar import sidecar
from sluiceway.gateway.app.routes import serving
from sluiceway.gateway.app.sidecar import open_sidecar
from sluiceway.gateway.http.server import listen
from sluiceway.store.errors import SluicewayError
from tests.support.environment import files_holding
from tests.support.frameworks import agents_app, recorded_runs, run_agents, scripted_model
from tests.support.processes import python
from tests.support.site import HELLO, UPSTREAM_KEY, eventually
from tests.support.upstream import DONE, Raw, chunk

PAGE = Path(__file__).parents[2] / "docs/connect/sidecar.md"
MANIFEST = Path(__file__).parents[2] / "examples/kubernetes/sidecar.yaml"


@pytest.fixture
def configure(monkeypatch, site):
    def set_variables(**variables):
        for name, value in variables.items():
            monkeypatch.setenv(f"SLUICEWAY_{name.upper()}", str(value))

    set_variables(tenant="acme", agent="billing", data=site.data, settings="tiktoken: false")
    set_variables(upstream_url=site.upstream.url, upstream_key=f"{UPSTREAM_KEY}\n")
    return set_variables


@contextlib.asynccontextmanager
async def in_process(site):
    with listen("127.0.0.1", 0) as listener:
        async with open_sidecar() as site.gateway, serving(site.gateway, listener):
            site.url = site.gateway.local_url
            yield


@contextlib.asynccontextmanager
async def spawned(arguments, ready_probe):
    process = await python("-m", "sluiceway", *arguments)

    async def is_ready():
        assert process.returncode is None
        return (await asyncio.to_thread(CliRunner().invoke, main, ready_probe[1:])).exit_code == 0

    try:
        await eventually(is_ready, 60)
        yield process
    finally:
        if process.returncode is None:
            process.kill()
            await process.wait()


async def exit_code(command):
    process = await python("-m", *command, stderr=asyncio.subprocess.DEVNULL)
    return await process.wait()


async def test_every_caller_is_the_one_agent_and_needs_no_key(site, configure):
    configure(policy="allow: {models: [fast]}\npii: {upstream: mask}")
    async with in_process(site):
        for key in (None, "unused", "globex-key"):
            assert (await site.chat("I am a@example.com", key=key, agent="other")).status == 200
        assert (await site.chat(body={"model": "dear"})).status == 403
        assert (await site.chat(key=None, headers={"origin": "https://page.test"})).status == 401
        assert (
            await site.sql("SELECT tenant, agent FROM calls") == [{"tenant": "acme", "agent": "billing"}] * 3
        )
    for sent in site.upstream.requests:
        assert sent.headers["authorization"] == f"Bearer {UPSTREAM_KEY}" and b"a@example.com" not in sent.raw
    assert files_holding(site.data, UPSTREAM_KEY) == []


@pytest.mark.parametrize(("variables", "status"), [({}, 200), ({"FOR_USERS": "false"}, 403)])
async def test_callers_name_end_users_unless_that_is_turned_off(site, configure, variables, status):
    configure(**variables)
    async with in_process(site):
        assert (await site.chat(key=None, user="ann")).status == status


async def test_the_policy_and_the_settings_on_the_sidecars_page(site, configure):
    exports = dict(re.findall(r"export SLUICEWAY_(\w+)='(.*)'", PAGE.read_text()))
    configure(policy=exports["POLICY"], settings=f"{exports['SETTINGS']}\ntiktoken: false")
    async with in_process(site):
        assert [(await site.chat(body={"model": each})).status for each in ("fast", "dear")] == [200, 403]
    assert site.upstream.requests[0].body["model"] == "gpt-4o-mini"


async def test_the_route_inside_the_agent_is_still_inferred(site, configure):
    configure(settings="tiktoken: false\nmodels:\n  fast: {upstream: default, price: {input: 1, output: 2}}")
    site.upstream.answer = scripted_model()
    async with in_process(site):
        await run_agents(agents_app(site.openai("unused")), "shipping")
        [run] = await recorded_runs(site)
    assert (run["route"], list(run["costs"])) == (["shipping", "translator"], ["billing"])
    assert run["cost_usd"] > 0


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({"tenant": " "}, "Set SLUICEWAY_TENANT"),
        ({"agent": ""}, "Set SLUICEWAY_AGENT"),
        ({"upstream_url": "", "upstream_key": ""}, "Set SLUICEWAY_UPSTREAM_KEY"),
        ({"upstream_url": "api.example.com"}, "SLUICEWAY_UPSTREAM_URL .* must start with http"),
        ({"policy": "limits: {}\nbudgte: {day: 5}"}, "SLUICEWAY_POLICY:2: .*Did you mean `budget`"),
        ({"policy": "policies/acme.yaml"}, "SLUICEWAY_POLICY:1: expected `key: value` pairs"),
        ({"policy": "tenant: globex"}, "SLUICEWAY_TENANT names the tenant"),
        ({"settings": "models: {fast: {upstream: openai}}"}, "SLUICEWAY_SETTINGS:1: .*`openai` is not in"),
    ],
)
async def test_a_mistake_names_its_variable(configure, variables, message):
    configure(**variables)
    with pytest.raises(SluicewayError, match=message):
        async with open_sidecar():
            pass


@pytest.mark.parametrize(
    "address", ["0.0.0.0:8400", "[::]:8400", ":8400", "192.0.2.1:8400", "host.test:8400"]
)
def test_it_refuses_to_listen_beyond_loopback(address):
    result = CliRunner().invoke(sidecar, env={"SLUICEWAY_LISTEN": address})
    assert "not a loopback address" in str(result.exception)


async def test_a_unix_socket(site, configure, tmp_path_factory):
    path = tmp_path_factory.mktemp("s") / "s"
    configure(listen=f"unix:{path}")
    async with spawned(["sidecar"], ["sluiceway", "sidecar", "--probe", "readyz"]) as process:
        assert stat.S_IMODE(path.stat().st_mode) == 0o660
        example = re.search(r"```python\n(.*?)```", PAGE.read_text(), re.DOTALL)[1]
        names = {}
        exec(example.replace("/run/sluiceway/gateway.sock", str(path)), names)
        with names["client"] as client:
            reply = await asyncio.to_thread(client.chat.completions.create, model="any", messages=HELLO)
        assert reply.choices[0].message.content == "Hello."
        process.send_signal(signal.SIGTERM)
        assert await process.wait() == 0
    assert not path.exists()


@pytest.mark.parametrize("database_url", ["postgres"], indirect=True)
async def test_the_kubernetes_example_probes_and_finishes_its_streams(
    site, configure, monkeypatch, database_url
):
    pod = yaml.safe_load(MANIFEST.read_text())["spec"]["template"]["spec"]
    [container], port = pod["initContainers"], reserved_port()
    secret = {"upstream-key": UPSTREAM_KEY, "database": database_url, "secret": "a long secret for tests"}
    for each in container["env"]:
        monkeypatch.setenv(
            each["name"], each.get("value") or secret[each["valueFrom"]["secretKeyRef"]["key"]]
        )
    price = "{upstream: default, price: {input: 1, output: 2}}"
    configure(
        data=site.data, listen=f"127.0.0.1:{port}", settings=f"tiktoken: false\nmodels: {{'*': {price}}}"
    )
    probes = {
        name: container[f"{name}Probe"]["exec"]["command"] for name in ("startup", "readiness", "liveness")
    }
    site.url, release = f"http://127.0.0.1:{port}", asyncio.Event()
    site.upstream.script(
        Raw([chunk({"content": "Half"}), release.wait(), chunk({"content": "!"}, "stop"), DONE])
    )

    async def refuses_probes():
        return await exit_code(probes["readiness"]) == 1

    async with spawned(container["args"], probes["startup"]) as process:
        assert [await exit_code(probes[name]) for name in ("readiness", "liveness")] == [0, 0]
        stream = asyncio.create_task(site.chat(key="unused", body={"model": "gpt-4o-mini", "stream": True}))
        await eventually(lambda: site.upstream.requests)
        process.send_signal(signal.SIGTERM)
        await eventually(refuses_probes)
        release.set()
        assert (await stream).events[-1] == "[DONE]"
        assert await process.wait() == 0
    site.configure(database=database_url)
    await site.start()
    assert await site.calls("tenant, agent, status") == [
        {"tenant": "acme", "agent": "billing", "status": 200}
    ]
    assert len(await site.sql("FROM captures")) == 1
    await site.stop()
