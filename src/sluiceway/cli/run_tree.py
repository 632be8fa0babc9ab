"""Printing one run's trajectory."""

from collections import deque
from typing import Any

import msgspec
from rich.text import Text
from rich.tree import Tree

from sluiceway.cli.output import cell, console, printable
from sluiceway.evals.trajectory import Hop, Trajectory
from sluiceway.evals.transcript import gist
from sluiceway.store.records.base import Json

EXCERPT = 160
NO_CONTENT = "This run's content was erased or has expired, or it has not been captured."


def print_trajectory(found: Trajectory, *, full: bool = False, messages: bool = True) -> None:
    """`full` shows whole texts. Without `messages`, only the steps' snapshots are shown."""
    run = found.run
    facts = [
        run["tenant"],
        run["graph"],
        run["status"],
        run["reason"],
        "inferred" if run["inferred"] else None,
    ]
    title = Text.assemble((f"Run {cell(run['run_id'])}", "bold"), "  ", cell(", ".join(filter(None, facts))))
    tree = Tree(
        title.append(f"\nroute: {_route(run['route'])}   cost: {_dollars(run['cost_usd'])}"),
        guide_style="dim",
    )
    if found.input is not None:
        tree.add(_said("input", found.input, full))
    audit = deque(found.audit)
    for hop in found.hops:
        while audit and audit[0]["happened_at"] < hop.started_at:
            tree.add(_audited(audit.popleft(), full))
        _add(tree, hop, full, messages)
    for entry in audit:
        tree.add(_audited(entry, full))
    if found.output is not None:
        tree.add(_said("output", found.output, full))
    console().print(tree)
    if found.input is None and found.output is None and not _has_content(found.hops):
        console().print(Text(NO_CONTENT, "dim"))


def _has_content(hops: list[Hop]) -> bool:
    """A call whose messages have gone may still have its two empty lists."""
    return any(
        hop.content not in (None, {"request": [], "reply": []}) or _has_content(hop.children) for hop in hops
    )


def _add(parent: Tree, hop: Hop, full: bool, messages: bool) -> None:
    row, is_call = hop.details, hop.kind in ("llm", "a2a", "mcp")
    label = Text.assemble((f"{hop.kind} ", "dim"), (cell(hop.name), "cyan" if is_call else "bold"))
    if row.get("choice"):
        label.append(f" → {cell(row['choice'])}", "green").append(f" (by {row['decided_by']})", "dim")
    if is_call and row["agent"]:
        label.append(f" for {cell(row['agent'])}")
    if row.get("stage"):
        label.append(f"  stage {cell(row['stage'])}")
    if hop.kind == "llm":
        label.append(f"  {row['input_tokens']}+{row['output_tokens']} tokens  {_dollars(hop.cost_usd)}")
    elif hop.kind == "mcp" and hop.cost_usd:
        label.append(f"  {_dollars(hop.cost_usd)}")
    label.append(f"  {hop.duration_ms:.0f} ms", "dim")
    if hop.status not in ("done", "200"):
        label.append(f"  {cell(hop.status)}", "red" if row["error"] else "yellow")
    if is_call and hop.content and messages:
        if hop.resent:
            label.append(f"\n({hop.resent} sent again from earlier hops)", "dim")
        for message in (*hop.content["request"], *hop.content["reply"]):
            role = (message.get("role") or message.get("type")) if isinstance(message, dict) else None
            label.append("\n").append(_said(str(role or "message"), gist(message), full))
    elif not is_call and hop.content:
        label.append("\n").append(_said("snapshot", hop.content, full))
    branch = parent.add(label)
    for child in hop.children:
        _add(branch, child, full, messages)


def _audited(entry: dict[str, Any], full: bool) -> Text:
    """A refusal, a hold or a verdict, none of which the call's own row shows."""
    label = Text.assemble((cell(entry["action"]), "yellow"), " ", cell(entry["subject"]))
    if entry["rule"]:
        label.append(f"  rule {cell(entry['rule'])}", "dim")
    elif entry["key"]:
        label.append(f"  by {cell(entry['key'])}", "dim")
    if entry["action"] == "approval_requested" and (held := entry["held"]):
        label.append("\n").append(_said(held.get("name") or "details", held.get("details"), full))
        for reason in held.get("reasons") or ():
            label.append("\n").append(_said("reason", reason, full))
    return label


def _said(who: str, value: Json, full: bool) -> Text:
    text = value if isinstance(value, str) else msgspec.json.encode(value).decode()
    if not full:
        text = " ".join(text.split())
        text = text[: EXCERPT - 1] + "…" if len(text) > EXCERPT else text
    return Text.assemble((f"{printable(who)}: ", "dim"), printable(text))


def _route(names: list[str] | None) -> str:
    return "(unknown)" if names is None else cell(names)


def _dollars(cost: object) -> str:
    return "unknown" if cost is None else f"${cell(cost)}"
