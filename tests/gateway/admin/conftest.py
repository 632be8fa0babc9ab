import re
from dataclasses import dataclass
from html.parser import HTMLParser

import pytest

from tests.support.browser import browse, chromium  # noqa: F401 (fixtures)
from tests.support.site import ADMIN_TOKEN, key_entry
from tests.support.upstream import Say

MEMBERS = {
    "shipping": {"description": "Where a parcel is", "model": "fast", "instruction": "Answer briefly."},
    "refunds": {"description": "Money back", "model": "fast", "instruction": "Be exact.", "approval": True},
}
FLOWS = """
from sluiceway import Context, Graph, Text, node, stages, tool


@node(writes="output")
async def ask(input: str, context: Context) -> str:
    return "Order " + await context.ask("Which order?")


@node(writes="output")
async def confirm(input: str, context: Context) -> str:
    return await context.approve("Set this?", {input: "on"})


@tool(approval=True)
def refund(order: str, amount: float) -> str:
    return f"{order}: {amount}"


@node(writes="output")
async def settle(input: str, context: Context) -> str:
    return await context.call(refund, input, 100)


refunding = Graph(Text, settle)
asking = Graph(Text, stages(intake=ask))
confirming = Graph(Text, confirm)
"""


class _Reader(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.texts, self.elements = [], []
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.elements.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.texts.append(data)


@dataclass
class Page:
    status: int
    headers: dict
    html: str

    @property
    def text(self):
        return " ".join(" ".join(_Reader(self.html).texts).split())

    @property
    def elements(self):
        return _Reader(self.html).elements

    def links(self, start):
        addresses = (each.get("href", "") for tag, each in self.elements if tag == "a")
        return [each for each in addresses if each.startswith(start)]


class Visitor:
    """Somebody at the console, who keeps its cookie and follows no redirect."""

    def __init__(self, site, **headers):
        self._site, self.headers, self.csrf = site, headers, None

    async def get(self, address):
        return await self._send("GET", address)

    async def post(self, address, headers=None, **fields):
        fields = {"csrf": self.csrf or ""} | fields
        return await self._send("POST", address, fields, headers)

    async def sign_in(self, credential):
        assert (await self.post("/console/login", credential=credential)).status == 303
        self.csrf = re.search(r'name="csrf" value="(.+?)"', (await self.get("/console/approvals")).html)[1]
        return self

    async def _send(self, method, address, fields=None, headers=None):
        async with self._site.http.request(
            method,
            self._site.url + address,
            data=fields,
            headers=self.headers | (headers or {}),
            allow_redirects=False,
        ) as reply:
            if cookie := reply.headers.get("set-cookie"):
                self.headers["cookie"] = cookie.partition(";")[0]
            return Page(reply.status, reply.headers, await reply.text())


def supervise(received):
    """Sends a refund to `refunds` and all else to `shipping`, once."""
    body = received.body
    if not body.get("tools") or body["messages"][-1]["role"] == "tool":
        return Say("已处理。Done.")
    asked = body["messages"][-1]["content"]
    return Say(tools=[("refunds" if "refund" in asked else "shipping", {"task": asked})])


@pytest.fixture
async def desk(site, upstream, monkeypatch):
    """A started site. Each tenant has the console keys TENANT-lead, who approves, and TENANT-viewer."""

    def policy(tenant, **rules):
        keys = [
            key_entry(f"{tenant}-lead", console=True, approver=True),
            key_entry(f"{tenant}-viewer", console=True),
        ]
        site.policy(tenant, **{"keys": keys} | rules)

    async def run(text, tenant="acme", graph="support", **tags):
        asked = {"graph": graph, "input": text}
        reply = await site.request("POST", "/v1/runs", asked, key=f"{tenant}-key", **tags)
        await site.gateway.redactor.flush()
        return reply.json

    upstream.answer = supervise
    monkeypatch.setattr("sluiceway.gateway.app.jobs.RELOAD_SECONDS", 0.05)
    (site.folder / "desk_flows.py").write_text(FLOWS)
    supervisor = {"supervisor": {"model": "fast", "members": MEMBERS}}
    flows = {name: {"python": f"desk_flows:{name}"} for name in ("asking", "confirming", "refunding")}
    site.configure(graphs={"support": supervisor} | flows)
    policy("acme", budget={"month": 10})
    policy("globex", allow={"models": ["fast"], "graphs": ["*"]})
    site.console_policy, site.run = policy, run
    site.visitor = lambda **headers: Visitor(site, **headers)
    site.signed_in = lambda credential: Visitor(site).sign_in(credential)
    site.admin = Visitor(site, authorization=f"Bearer {ADMIN_TOKEN}")
    return await site.start()
