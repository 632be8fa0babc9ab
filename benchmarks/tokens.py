"""Tokens of the five-agent customer service, against one agent that holds every instruction and tool.

    python benchmarks/tokens.py [--turns 1 4 12]

The demo's 36 messages are sent as conversations of each length. The demo's stand-in model answers, and
counts the JSON of what it reads and writes with tiktoken. The figures are the ledger's.
"""

import argparse
import asyncio
import os
import tempfile
from pathlib import Path

import tiktoken

import sluiceway
from sluiceway import END, Agent, Graph, HandBack, flow, node, then
from sluiceway.cli.output import print_table
from sluiceway.demo import agents, messages
from sluiceway.demo.loopback import on_loopback
from sluiceway.demo.stand_in import stand_in
from sluiceway.demo.team import Case, customer_service, open_ticket, settle
from sluiceway.metering.tokens import ENCODING

CONFIG = """
tiktoken: false
upstreams: {{main: {{base_url: "{origin}/v1"}}}}
models: {{fast: {{upstream: main, price: {{input: 2.5, output: 10}}}}}}
"""
POLICY = """
tenant: shop
allow: {models: [fast], graphs: ["*"]}
state: {write: [handovers]}
"""
TOTALS = """
    SELECT count(*) AS calls, sum(input_tokens + output_tokens) AS tokens, sum(cost_usd) AS cost
    FROM calls WHERE starts_with(run_id, ?)"""


def one_agent() -> Graph:
    """It has the team's own words, once each, and the same code pays its refunds and opens its tickets."""
    parts = agents.STYLE, agents.ORDER_LOOKUP, agents.AFTER_SALES, agents.CALMING, agents.HANDOVER
    tools = [*agents.order_lookup.tools, *agents.after_sales.tools]
    agent = Agent(agents.MODEL, "\n".join(parts), name="everything", tools=tools)
    advise = node(agent, writes="advice", sees="conversation")
    return Graph(
        Case, flow({advise: settle, settle: then(END, on_error={HandBack: open_ticket}), open_ticket: END})
    )


async def measure(app: sluiceway.App, graph: str, turns: int) -> dict:
    prefix, refunds = f"{graph}.{turns}.", 0
    for number, row in enumerate(messages.customers()):
        run = await app.run(graph, row.input, thread=f"{prefix}{number // turns}", run_id=f"{prefix}{number}")
        while run.status == "waiting":
            run, refunds = await app.approve(run), refunds + 1
        assert run.status == "done", run.error
    [totals] = await app._gateway.store.warehouse.rows(TOTALS, prefix)
    return totals | {"refunds": refunds}


async def compare(lengths: list[int], count) -> list[dict]:
    graphs = {"one": one_agent(), "narrow": customer_service(), "full": customer_service(full_context=True)}
    rows = []
    with tempfile.TemporaryDirectory() as scratch:
        config = Path(scratch, "sluiceway.yaml")
        Path(scratch, "policies").mkdir()
        Path(scratch, "policies", "shop.yaml").write_text(POLICY)
        async with on_loopback(lambda _: stand_in(count)) as origin:
            config.write_text(CONFIG.format(origin=origin))
            async with sluiceway.embed(config, graphs=graphs) as app:
                for turns in lengths:
                    found = {name: await measure(app, name, turns) for name in graphs}
                    for name, totals in found.items():
                        ratios = {
                            f"against {base}": f"{totals['tokens'] / found[base]['tokens'] - 1:+.1%}"
                            for base in ("one", "full")
                        }
                        rows.append({"turns": turns, "design": name} | totals | ratios)
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--turns", type=int, nargs="+", default=[1, 4, 12])
    lengths = parser.parse_args().turns
    if shared := os.environ.get("SLUICEWAY_SHARED"):
        os.environ.setdefault("TIKTOKEN_CACHE_DIR", f"{shared}/tiktoken")
    encoding = tiktoken.get_encoding(ENCODING)
    print_table(asyncio.run(compare(lengths, lambda text: len(encoding.encode_ordinary(text)))))
    print(
        "one: a single agent. narrow: five agents, members see their task. full: they see the conversation."
    )


if __name__ == "__main__":
    main()
