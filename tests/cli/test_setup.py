"""From nothing to a first call, and the one-line errors on the way."""

import re
import shutil
import socket

import pytest

from tests.support.environment import files_holding
from tests.support.upstream import Say


@pytest.fixture
def empty(site):
    site.config_path.unlink()
    shutil.rmtree(site.folder / "policies")
    return site


async def test_serve_with_only_a_provider_key_makes_a_tenant_and_shows_its_key_once(empty, upstream):
    environment = {"OPENAI_API_KEY": "sk-provider-123456", "OPENAI_BASE_URL": upstream.url}
    await empty.spawn(**environment)
    (key,) = re.findall(r"^sw-\S+", empty.log_path.read_text(), re.MULTILINE)
    upstream.answer = Say("Hi", tokens=(1_000_000, 0))

    assert (await empty.chat(key=key, body={"model": "gpt-4o-mini"})).status == 200
    await empty.stop()
    await empty.spawn(**environment)

    assert upstream.requests[0].headers["authorization"] == "Bearer sk-provider-123456"
    assert (empty.log_path.read_text().count(key), files_holding(empty.folder, key)) == (1, [empty.log_path])
    assert files_holding(empty.folder, "sk-provider") == []
    assert (await empty.cli("costs", "--json")).json[0][
        "cost_usd"
    ] == 0.15  # while it serves, with no provider key
    assert await empty.sql("SELECT body FROM messages LIMIT 1") == [
        {"body": '{"role":"user","content":"Hello?"}'}
    ]


async def test_init_then_key_new_then_serve(empty, upstream):
    assert (await empty.cli("init", "--upstream", upstream.url)).code == 0
    key = (await empty.cli("key", "new", "客户一", "--agent", "billing")).out.strip()
    await empty.spawn(OPENAI_API_KEY="sk-provider")

    who = (await empty.request("GET", "/v1/whoami", key=key)).json
    assert (who["tenant"], who["agent"], (await empty.chat(key=key)).status) == ("客户一", "billing", 200)
    assert [(await empty.cli(*command)).code for command in (["init"], ["key", "new", "../a"])] == [2, 2]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"modles": {}}, r"sluiceway.yaml:\d+: unknown key `modles`. Did you mean `models`\?"),
        (
            {"models": {"x": {"upstream": "mian"}}},
            r"models.x.upstream: `mian` is not in `upstreams`. Did you mean `main`",
        ),
        (
            {"admin_token": "${NOT_SET_ANYWHERE}"},
            r"sluiceway.yaml:1: admin_token: .* NOT_SET_ANYWHERE is not set",
        ),
        ({"upstreams": {"x": {"base_url": "api.example.com"}}}, "`base_url` must start with http"),
        ({"data": "sluiceway.yaml/inside"}, "Cannot write to the data folder"),
        ({"policies": "nowhere"}, "Cannot read the policies in .*nowhere"),
        (
            {"database": "postgresql://ops:hunter22@127.0.0.1:1/none"},
            "^(?!.*hunter22).*PostgreSQL: connection",
        ),
    ],
)
async def test_a_mistake_in_the_config_is_one_line(site, change, message):
    site.configure(**change)

    failed = await site.cli("serve", "--port", 0)

    assert (failed.code, failed.err.count("\n"), bool(re.search(message, failed.err))) == (2, 1, True), (
        failed.err
    )


async def test_a_taken_port_and_a_missing_config_are_one_line(site):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        busy = await site.cli("serve", "--port", taken.getsockname()[1])
    lost = await site.cli("--config", "other.yaml", "runs", "show", "r1")

    assert [(each.code, each.err.count("\n")) for each in (busy, lost)] == [(2, 1), (2, 1)]
    assert "already in use" in busy.err and "There is no other.yaml" in lost.err
