"""From nothing to a first call, and the one-line errors on the way."""

import re
import shutil
import socket

import click
import pytest
from click.testing import CliRunner

from sluiceway.cli.main import main
from sluiceway.gateway.app.gateway import open_gateway
from sluiceway.store.errors import SluicewayError
from tests.support.commands import command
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
    # While it serves, and with no provider key.
    assert (await command(empty, "costs", "--json")).json[0]["cost_usd"] == 0.15
    assert (await command(empty, "sql", "SELECT body FROM messages LIMIT 1", "--json")).json == [
        {"body": '{"role":"user","content":"Hello?"}'}
    ]


async def test_init_then_key_new_then_serve(empty, upstream, monkeypatch):
    assert (await command(empty, "init", "--upstream", upstream.url)).code == 0
    key = (await command(empty, "key", "new", "客户一", "--agent", "billing")).out.strip()
    assert [(await command(empty, *each)).code for each in (["init"], ["key", "new", "../a"])] == [2, 2]
    monkeypatch.setenv("OPENAI_API_KEY", "sk-provider")
    with empty.config_path.open("a") as config:
        config.write("tiktoken: false\n")
    await empty.start()

    who = (await empty.request("GET", "/v1/whoami", key=key)).json
    assert (who["tenant"], who["agent"], (await empty.chat(key=key)).status) == ("客户一", "billing", 200)


@pytest.mark.parametrize(("path", "is_noted"), [("", True), ("/", True), ("/v1", False)])
async def test_init_notes_an_upstream_with_no_path(empty, path, is_noted):
    done = await command(empty, "init", "--upstream", f"https://models.example{path}")

    assert (done.code, "end in /v1" in done.err) == (0, is_noted)


async def test_init_takes_neither_a_broken_url_nor_the_gateways_own_as_the_upstream(empty):
    broken = await command(empty, "init", "--upstream", "api.example.com")
    assert (broken.code, "must start with http" in broken.err, empty.config_path.exists()) == (2, True, False)

    await command(empty, "init", OPENAI_BASE_URL="http://localhost:8400/v1")
    assert "https://api.openai.com/v1" in empty.config_path.read_text()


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
        ({"public_url": "gateway.example.com"}, "`public_url` must start with http"),
        ({"max_body": 0}, "`max_body` must be at least 1 byte"),
        ({"models": {"x": {"upstream": "main", "max_output": 0}}}, "models.x: `max_output` must be at least"),
        ({"models": {"x": {"upstream": "main", "timeout": 0}}}, "models.x: `timeout` must be above 0"),
        ({"later": 1, "format": 2}, "format: expected 1, not `2`. A later format needs a newer Sluiceway"),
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

    with pytest.raises(SluicewayError, match=message) as failed:
        await site.start()

    assert "\n" not in str(failed.value)


async def test_a_first_start_for_the_admin_api_needs_no_policies_but_a_later_one_does(tmp_path):
    config = tmp_path / "sluiceway.yaml"
    config.write_text("admin_token: a-long-and-random-token\n")

    async with open_gateway(config):
        pass
    (tmp_path / "policies").rmdir()

    with pytest.raises(SluicewayError, match="Cannot read the policies"):
        async with open_gateway(config):
            pass


async def test_serve_reports_a_mistake_or_a_taken_port_in_one_line(site):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        busy = await command(site, "serve", "--port", taken.getsockname()[1])
    lost = await command(site, "--config", "other.yaml", "runs", "show", "r1")
    site.configure(data="sluiceway.yaml/inside")
    wrong = await site.cli("serve", "--port", 0)

    assert [(each.code, each.err.count("\n")) for each in (busy, lost, wrong)] == [(2, 1)] * 3
    assert (
        "already in use" in busy.err and "There is no other.yaml" in lost.err and "data folder" in wrong.err
    )


def test_the_help_lists_every_command_and_explains_every_option():
    def unexplained(group, path):
        for name in group.list_commands(None):
            each = group.get_command(None, name)
            options = (param for param in each.params if isinstance(param, click.Option))
            yield from (
                f"{path}{name} {option.opts[0]}" for option in options if not (option.help or option.hidden)
            )
            if isinstance(each, click.Group):
                yield from unexplained(each, f"{path}{name} ")

    shown = CliRunner().invoke(main, ["--help"]).stdout

    assert re.findall(r"^  (\w[\w-]*)  ", shown, re.MULTILINE) == main.list_commands(None)
    assert list(unexplained(main, "")) == []
