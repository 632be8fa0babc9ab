"""Follows docs/start/tutorial.md block by block, with its own commands and files."""

import asyncio
import contextlib
import json
import os
import re
import shlex
import shutil
import socket
import sys
from pathlib import Path

from click.testing import CliRunner

from benchmarks.ports import reserved_port
from sluiceway.cli.main import main
from sluiceway.gateway.app.gateway import open_gateway
from sluiceway.gateway.app.routes import serving
from sluiceway.gateway.http.server import listen
from tests.support.site import eventually
from tests.support.upstream import Say

PAGE = Path(__file__).parents[2] / "docs" / "start/tutorial.md"


def model(got):
    """Chooses the member whose description shares most words with the request, and else repeats."""

    def words(text):
        return set(re.findall(r"\w{4,}", text.lower()))

    last = got.body["messages"][-1]
    if last["role"] != "user" or "tools" not in got.body:
        return Say(last["content"])
    members = [each["function"] for each in got.body["tools"]]
    best = max(members, key=lambda each: len(words(each["description"]) & words(last["content"])))
    return Say(tools=[(best["name"], {"task": last["content"]})])


class Reader:
    """Takes the page's blocks in order. `sluiceway` runs in this process, and all else in a shell."""

    def __init__(self, servers):
        self.servers = servers
        self.variables = {}
        self.port, self.agent_port = reserved_port(), reserved_port()
        text = PAGE.read_text().replace("8400", str(self.port)).replace("9001", str(self.agent_port))
        self.blocks = re.findall(r"```(\w+)\n(.*?)```", text, re.DOTALL)

    def take(self, language):
        found, text = self.blocks.pop(0)
        assert found == language, text
        return text

    def save(self, language, name, before=""):
        Path(name).write_text(before + self.take(language))

    def edit(self, name):
        old, new = (line[1:] for line in self.take("diff").splitlines())
        text = Path(name).read_text()
        assert old in text
        Path(name).write_text(text.replace(old, new))

    async def run(self):
        """The output of the next block of commands."""
        script = self.take("sh")
        if "sluiceway" in script:
            return "".join([await self._command(line) for line in script.splitlines()])
        shell = await asyncio.create_subprocess_shell(
            script, stdout=asyncio.subprocess.PIPE, env=os.environ | self.variables
        )
        return (await shell.communicate())[0].decode()

    async def sluiceway(self, line):
        return await asyncio.to_thread(
            CliRunner().invoke, main, shlex.split(line)[1:], catch_exceptions=False
        )

    async def _command(self, line):
        if line == "sluiceway serve &":
            gateway = await self.servers.enter_async_context(open_gateway(Path("sluiceway.yaml").absolute()))
            listener = self.servers.enter_context(listen("127.0.0.1", self.port))
            await self.servers.enter_async_context(serving(gateway, listener))
            return ""
        if line.startswith("python "):
            agent = await asyncio.create_subprocess_exec(sys.executable, line.split()[1])
            self.servers.push_async_callback(agent.wait)
            self.servers.callback(agent.kill)
            return ""
        assigned = re.fullmatch(r"(\w+)=\$\((.*)\)", line)
        result = await self.sluiceway(assigned[2] if assigned else line)
        assert result.exit_code == 0, result.output
        if assigned:
            self.variables[assigned[1]] = result.stdout.strip()
        return result.stdout

    def agent_listens(self):
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.agent_port)) == 0


async def test_a_reader_builds_a_supervisor_fixes_its_worst_misroute_and_gates_it(
    tmp_path, upstream, monkeypatch, capfd
):
    upstream.answer = model
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("OPENAI_API_KEY", "sk-test")
    monkeypatch.setattr(sys, "path", list(sys.path))
    config = Path("sluiceway.yaml")

    async with contextlib.AsyncExitStack() as servers:
        reader = Reader(servers)
        reader.blocks[0] = "sh", reader.blocks[0][1].replace("init", f"init --upstream {upstream.url}")
        await reader.run()
        reader.save("yaml", config, before=f"{config.read_text()}tiktoken: false\n")
        reader.edit("policies/acme.yaml")
        reader.save("python", "billing.py")
        assert "billing: A2A" in await reader.run()
        await eventually(reader.agent_listens, 60)

        reader.save("csv", "labels.csv")
        assert '"output":"Your invoice is on its way.","route":["billing"]' in await reader.run()
        [waiting] = json.loads(await reader.run())["data"]
        reader.variables |= {"RUN": waiting["id"], "APPROVAL": waiting["approvals"][0]["id"]}
        refund = json.loads(await reader.run())
        assert (refund["status"], refund["route"]) == ("done", ["refunds"])

        report = await reader.run()
        assert reader.take("text").strip() in report
        await reader.run()
        unfixed = config.read_text()
        reader.edit(config)
        comparison = await reader.run()
        assert reader.take("text").strip() in comparison

    assert "AgentCard" not in capfd.readouterr().err  # the SDK warns of an incomplete one

    async def in_ci(command):
        shutil.rmtree(".sluiceway")
        return (await reader.sluiceway(command)).exit_code

    assert await in_ci(gate := reader.take("sh")) == 0
    config.write_text(unfixed)
    assert (await in_ci(gate), reader.blocks) == (1, [])
