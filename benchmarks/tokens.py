"""Tokens of a customer-service team on whole conversations, against one agent that holds all its tools.

    python benchmarks/tokens.py [--precision 0.99 0.9]

The team is examples/customer_service. Each conversation is served by a router that was fitted on the other
folds, and on the demo's single messages. The figures are the ledger's.
"""

import argparse
import asyncio
import json
import os
import sys
import tempfile
from pathlib import Path

import tiktoken
from tokens_model import ScriptedModel

import sluiceway
from sluiceway import END, Agent, Graph, HandBack, flow, node, then
from sluiceway.cli.output import print_table
from sluiceway.demo import messages
from sluiceway.demo.loopback import on_loopback
from sluiceway.evals.fitting.fit import fit_router
from sluiceway.evals.labels.files import conversations, read_labels
from sluiceway.metering.tokens import ENCODING

EXAMPLE = Path(__file__).parent.parent / "examples" / "customer_service"
sys.path.append(str(EXAMPLE))
import team as example  # noqa: E402

FOLDS = 5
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
    SELECT count(*) AS calls, sum(input_tokens + output_tokens) AS tokens, sum(cost_usd) AS cost,
        coalesce(sum(input_tokens + output_tokens) FILTER (agent = 'intent'), 0) AS supervisor
    FROM calls WHERE starts_with(run_id, ?)"""
MEMBERS = {getattr(example, name).instruction: name for name in ("order_lookup", "after_sales", "calming")}
MEMBERS[example.summary.instruction] = "handover"


@node(writes="output")
def answer_or_escalate(intent: str) -> str:
    if intent.startswith("ESCALATE"):
        raise HandBack(intent)
    return intent


def one_agent():
    """One call does a turn's work, even a handover. The team's own code opens tickets."""
    escalate = "If a person is needed, reply with only ESCALATE and two sentences on what the customer wants."
    parts = example.STYLE, example.ORDER_LOOKUP, example.AFTER_SALES, example.CALMING, escalate
    tools = [*example.ORDER_TOOLS, *example.AFTER_SALES_TOOLS]
    everything = Agent("fast", "\n".join(parts), name="everything", tools=tools)
    edges = {
        node(everything, writes="intent", sees="conversation"): answer_or_escalate,
        answer_or_escalate: then(END, on_error={HandBack: example.open_ticket}),
        example.open_ticket: END,
    }
    return Graph(example.Case, flow(edges))


async def play(app, model, design, folds):
    """A turn is right if the customer gets the scripted reply or a ticket, and only the refund asked for."""
    script = [json.loads(line) for line in (EXAMPLE / "conversations.jsonl").read_text("utf-8").splitlines()]
    right = []
    for graph, threads in folds:
        for row in (row for thread in threads for row in thread):
            model.turn, refunds = script[row.line - 1], 0
            names = {"thread": f"{design}.{row.thread}", "run_id": f"{design}.{row.line}"}
            run = await app.run(graph, row.input, **names)
            while run.status == "waiting":
                run, refunds = await app.approve(run), refunds + 1
            assert run.status == "done", run.error
            answered = any(
                each in run.output for each in ([row.reply] if row.reply else ["colleague", "人工客服"])
            )
            right.append(answered and refunds == (model.turn.get("action") == "refund"))
    [totals] = await app._gateway.store.warehouse.rows(TOTALS, f"{design}.")
    return {"right": f"{sum(right)}/{len(right)}"} | totals


async def compare(folder, precisions, model):
    threads = conversations(read_labels(EXAMPLE / "conversations.jsonl"))
    graphs, designs = {}, {}
    for precision in precisions:
        for fold in range(FOLDS):
            kept = [row for place, thread in enumerate(threads) if place % FOLDS != fold for row in thread]
            fit_router(
                messages.training() + kept, router := folder / f"{precision}-{fold}", precision=precision
            )
            for name, graph in (
                ("one agent", one_agent()),
                ("supervisor", example.team()),
                (f"router at {precision}", example.team(router)),
            ):
                folds = designs.setdefault(name, [])
                if len(folds) == fold:
                    folds.append((key := f"g{len(graphs)}", threads[fold::FOLDS]))
                    graphs[key] = graph
    (folder / "policies").mkdir()
    (folder / "policies" / "shop.yaml").write_text(POLICY)
    async with on_loopback(lambda _: model.app) as origin:
        (folder / "sluiceway.yaml").write_text(CONFIG.format(origin=origin))
        async with sluiceway.embed(folder / "sluiceway.yaml", graphs=graphs) as app:
            found = {name: await play(app, model, folds[0][0], folds) for name, folds in designs.items()}
    return [
        {"design": name}
        | totals
        | {
            f"{key} against one": f"{totals[key] / found['one agent'][key] - 1:+.1%}"
            for key in ("tokens", "cost")
        }
        for name, totals in found.items()
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--precision", type=float, nargs="+", default=[0.99, 0.9])
    precisions = parser.parse_args().precision
    if shared := os.environ.get("SLUICEWAY_SHARED"):
        os.environ.setdefault("TIKTOKEN_CACHE_DIR", f"{shared}/tiktoken")
    encoding = tiktoken.get_encoding(ENCODING)
    model = ScriptedModel(lambda text: len(encoding.encode_ordinary(text)), MEMBERS)
    with tempfile.TemporaryDirectory() as scratch:
        print_table(asyncio.run(compare(Path(scratch), precisions, model)))


if __name__ == "__main__":
    main()
