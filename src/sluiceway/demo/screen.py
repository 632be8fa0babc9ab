"""What the demo prints."""

import itertools
import shlex
from collections.abc import Iterator
from decimal import Decimal

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text
from rich.tree import Tree

from sluiceway.cli.output import printable
from sluiceway.demo import messages, settings
from sluiceway.demo.findings import Findings, Routing, Row
from sluiceway.demo.settings import Model
from sluiceway.demo.stage import Stage
from sluiceway.evals.changes.comparison import Comparison
from sluiceway.evals.route import NO_MEMBER, path
from sluiceway.evals.scoring.wording import count, interval, money, percent
from sluiceway.evals.trajectory import Hop, Trajectory
from sluiceway.graph.codec import as_text

WIDEST = 100
LONGEST_BAR = 20
BESIDE_BAR = 68
MISTAKES_SHOWN = 3
TRY = '{"model": "graph/support", "messages": [{"role": "user", "content": "Where is order A1002?"}]}'


class Screen:
    def __init__(self) -> None:
        self.console = Console(markup=False, highlight=False, emoji=False)
        self.console.width = min(self.console.width, WIDEST) if self.console.is_terminal else WIDEST

    def welcome(self, model: Model | None) -> None:
        self.console.print(Text.assemble(("Sluiceway demo", "bold cyan")))
        self._say("Two tenants share a customer-service team of five agents, behind a real gateway.")
        if model:
            self._say(f"The model is {model.name} at {model.url}, and its calls are real.", "yellow")
        else:
            prices = f"${settings.INPUT_PRICE:.2f} in and ${settings.OUTPUT_PRICE:.2f} out"
            self._say(
                "The model is a stand-in: keyword rules on a local server, which never see the labels."
                f" Its price is made up: {prices} per million tokens.",
                "yellow",
            )

    def report(self, found: Findings) -> None:
        self._costs(found.costs)
        self._heading("One run, as it was recorded: masked")
        self.console.print(_tree(found.sample))
        self._routing(found.routing["model"], found.routing["router"], found.change)
        self._heading("Governance")
        for row in found.denials:
            self._fact("Denied", "red", f"{row['tenant']} asked for {row['subject']} (rule {row['rule']})")
        for item in found.waiting:
            self._fact("Waiting", "yellow", f"{item.tenant} has to approve {item.node} {item.details}")

    def invite(self, stage: Stage, found: Findings, *, serves: bool, keeps: bool) -> None:
        self._heading("Try it")
        if stage.folder.kept:
            self._say(f"Kept as you changed it: {', '.join(stage.folder.kept)}", "yellow")
        if serves:
            self._paste(
                "Open the console. The link signs you in with the admin token:",
                f"{stage.url}/console/login?token={stage.keys['admin']}",
            )
            self._paste(
                "Ask the team, as any OpenAI client would:", _curl(stage, "acme", "chat/completions", TRY)
            )
            for item in found.waiting[:1]:
                where = f"runs/{item.run_id}/approvals/{item.id}"
                self._paste(
                    "Approve the refund:", _curl(stage, f"{item.tenant}-ops", where, '{"approve": true}')
                )
        if serves or keeps:
            config = f"--config {shlex.quote(str(stage.folder.config))}"
            commands = "costs --by tenant,agent", f"runs show {found.sample.run['run_id']}", "eval routes"
            self._paste("Query the records:", *(f"sluiceway {each} {config}" for each in commands))
        if serves:
            ending = "" if keeps else " The records go with it; --dir keeps them."
            self._say(f"Serving until Ctrl-C.{ending}", "bold")
        else:
            self._say(
                "Without --once it keeps serving, with the console at /console."
                + ("" if keeps else " --dir keeps the records.")
            )

    def _costs(self, rows: list[Row]) -> None:
        self._heading("Cost by tenant, agent and route")
        rows = [row for row in rows if row["input_tokens"]]
        longest = min(LONGEST_BAR, self.console.width - BESIDE_BAR)
        dearest = max((row["cost_usd"] or 0 for row in rows), default=0)
        table = _table("tenant", "agent", "route", ">calls", ">tokens", ">cost", "")
        for tenant, group in itertools.groupby(rows, lambda row: row["tenant"]):
            own = list(group)
            table.add_row(_text(tenant, "bold"), "all", "", *_totals(own), style="bold")
            for row in own:
                bar = "▇" * round(longest * (row["cost_usd"] or 0) / (dearest or 1))
                names = (_text(row[name] or "-") for name in ("agent", "route"))
                table.add_row("", *names, *_totals([row]), Text(bar, "cyan"))
        self.console.print(table)

    def _routing(self, before: Routing, after: Routing, change: Comparison) -> None:
        self._heading("Routing score, without and with the learned router")
        table = _table("", ">accuracy", ">95% interval", ">by router", ">model calls", ">cost")
        for name, each in ("model alone", before), ("router first", after):
            exact = each.score.exact
            table.add_row(
                name,
                Text.assemble((percent(exact.value), "bold"), f" {exact.right}/{exact.of}"),
                interval(exact),
                str(each.decided_by_router),
                str(each.model_calls),
                _dollars(each.score.spend.cost_usd),
            )
        self.console.print(table)
        chance = "" if change.verdict in ("better", "worse") else ", which could be chance"
        self._say(
            f"The router fixed {count(change.fixed, 'route')} and broke {change.broken}{chance}"
            f" (p = {change.p_value:.2g}). It was just fitted, on {len(messages.training())} other messages."
            " All the messages are fictional and model-labelled.",
            "dim",
        )
        if failed := before.score.failed + after.score.failed:
            self._say(f"{count(failed, 'run')} failed. `sluiceway runs --status failed` lists them.", "red")
        if before.score.confused:
            self._say("\nSome wrong routes of the model alone:")
        for pair in before.score.confused[:MISTAKES_SHOWN]:
            said = pair.examples[0].input if pair.examples else None
            chosen, expected = (name.replace(NO_MEMBER, "nobody") for name in (pair.chosen, pair.expected))
            wrong = "to ", (chosen, "red"), ", not ", (expected, "green"), ":"
            self.console.print(Text.assemble("  ", *wrong, " ", printable(said or "")))

    def _heading(self, title: str) -> None:
        self.console.print()
        self.console.rule(Text(title, "bold"), align="left", style="dim")

    def _say(self, text: str, style: str = "") -> None:
        self.console.print(_text(text, style))

    def _fact(self, label: str, style: str, text: str) -> None:
        self.console.print(Text.assemble((f"{label:<9}", style), printable(text)))

    def _paste(self, title: str, *lines: str) -> None:
        """Unwrapped, so that it can be copied."""
        self._say(title)
        for line in lines:
            self.console.print(_text(f"  {line}", "cyan"), soft_wrap=True)
        self.console.print()


def _curl(stage: Stage, key: str, where: str, body: str) -> str:
    return f"curl {stage.url}/v1/{where} -H 'Authorization: Bearer {stage.keys[key]}' -d '{body}'"


def _tree(found: Trajectory) -> Tree:
    run = found.run
    facts = f"  {run['tenant']}  {path(run['route'])}  {_dollars(run['cost_usd'])}"
    tree = Tree(Text.assemble((run["run_id"], "bold"), facts), guide_style="dim")
    tree.add(_said("customer", found.input))
    _grow(tree, found.hops)
    tree.add(_said("reply", found.output))
    return tree


def _grow(tree: Tree, hops: list[Hop]) -> None:
    """Decisions and calls. `runs show` has the steps and the messages between them too."""
    for hop in hops:
        label = Text.assemble(*_describe(hop))
        _grow(tree.add(label) if label else tree, hop.children)


def _describe(hop: Hop) -> Iterator[tuple[str, str]]:
    row = hop.details
    if row.get("choice"):
        yield from ((hop.name, "bold"), (" chose ", ""), (row["choice"], "green"))
    elif hop.kind == "a2a":
        yield from ((hop.name, "bold"), (" over A2A, with a run token", ""))
    elif hop.kind == "llm":
        yield printable(hop.name), "cyan"
        yield f"  {row['input_tokens']} + {row['output_tokens']} tokens  {_dollars(hop.cost_usd)}", "dim"


def _said(who: str, value: object) -> Text:
    text = Text.assemble((f"{who}: ", "dim"), printable(" ".join(as_text(value).split())[:300]))
    text.highlight_regex(r"\[[A-Z_]+\w+\]", "magenta")
    return text


def _table(*titles: str) -> Table:
    """A title that starts with `>` is of a column of figures."""
    table = Table(
        box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, header_style="dim", border_style="dim"
    )
    for title in titles:
        table.add_column(
            title.lstrip(">"), justify="right" if title.startswith(">") else "left", no_wrap=True
        )
    return table


def _totals(rows: list[Row]) -> tuple[str, str, str]:
    tokens = sum(row["input_tokens"] + row["output_tokens"] for row in rows)
    known = [row["cost_usd"] for row in rows if row["cost_usd"] is not None]
    cost = f"${sum(known):.4f}" if known else "unknown"
    return f"{sum(row['calls'] for row in rows):,}", f"{tokens:,}", cost


def _dollars(cost: Decimal | None) -> str:
    return "unknown" if cost is None else money(cost)


def _text(text: str, style: str = "") -> Text:
    return Text(printable(text), style)
