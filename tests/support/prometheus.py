"""A real Prometheus on loopback, with the project's own config, and a reader of /metrics."""

import asyncio
import contextlib
import time
from pathlib import Path
from urllib.parse import urlsplit

import aiohttp
import yaml
from prometheus_client.parser import text_string_to_metric_families

from benchmarks.ports import reserved_port
from tests.support.environment import program
from tests.support.site import ADMIN_TOKEN, eventually

CONFIG_FOLDER = Path(__file__).parents[2] / "grafana" / "prometheus"


class Samples:
    def __init__(self, text):
        self.text = text
        self.all = [each for family in text_string_to_metric_families(text) for each in family.samples]

    def matching(self, name, **labels):
        return [s for s in self.all if s.name == f"sluiceway_{name}" and labels.items() <= s.labels.items()]

    def total(self, name, **labels):
        return sum(each.value for each in self.matching(name, **labels))

    def by(self, label, name, **labels):
        names = {each.labels[label] for each in self.matching(name, **labels)}
        return {each: self.total(name, **labels | {label: each}) for each in names}


async def scrape(site):
    reply = await site.request("GET", "/metrics", key=ADMIN_TOKEN)
    assert reply.status == 200, reply.raw
    return Samples(reply.raw.decode())


class Prometheus:
    def __init__(self, url, http):
        self._url = url
        self._http = http

    async def ask(self, path, **parameters):
        async with self._http.get(f"{self._url}/api/v1/{path}", params=parameters) as response:
            answer = await response.json()
        assert answer["status"] == "success", (parameters, answer)
        return answer["data"]

    async def by(self, label, query, at=None):
        found = (await self.ask("query", query=query, time=at or time.time()))["result"]
        return {each["metric"].get(label, ""): float(each["value"][1]) for each in found}

    async def next_scrape(self):
        """Wait for a whole scrape that began after now, and return its time."""
        asked = time.time()

        async def latest():
            with contextlib.suppress(aiohttp.ClientError):  # it is still starting
                times = await self.by("job", "timestamp(up) and up == 1")
                return next((each for each in times.values() if each > asked), None)

        return await eventually(latest, 60)


@contextlib.asynccontextmanager
async def running_prometheus(folder, gateway_url, token=ADMIN_TOKEN, interval="1s"):
    """Only the target, the token's file and the intervals differ from the committed config."""
    folder.mkdir()
    (folder / "token").write_text(token)
    config = yaml.safe_load((CONFIG_FOLDER / "prometheus.yml").read_text())
    config["global"] = {"scrape_interval": interval, "evaluation_interval": interval}
    config["rule_files"] = [str(CONFIG_FOLDER / name) for name in config["rule_files"]]
    (job,) = config["scrape_configs"]
    job["authorization"]["credentials_file"] = str(folder / "token")
    job["static_configs"] = [{"targets": [urlsplit(gateway_url).netloc]}]
    (folder / "prometheus.yml").write_text(yaml.safe_dump(config))
    address = f"127.0.0.1:{reserved_port()}"
    with (folder / "log").open("wb") as log:
        process = await asyncio.create_subprocess_exec(
            program("prometheus"),
            f"--config.file={folder / 'prometheus.yml'}",
            f"--storage.tsdb.path={folder / 'data'}",
            f"--web.listen-address={address}",
            stdout=log,
            stderr=log,
        )
    try:
        async with aiohttp.ClientSession() as http:
            yield Prometheus(f"http://{address}", http)
    finally:
        process.kill()
        await process.wait()
