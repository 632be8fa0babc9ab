"""Drawing a graph as a Mermaid flowchart."""

from sluiceway.graph.definition.chart import chart_of
from sluiceway.graph.definition.parts import Worker

SHAPES = {
    "box": "n{}[{}]",
    "round": "n{}([{}])",
    "choice": "n{}{{{}}}",
    "effect": "n{}[[{}]]",
    "group": "subgraph n{}[{}]",
    "end of group": "end",
}


def mermaid(worker: Worker) -> str:
    chart, lines = chart_of(worker), ["flowchart TD"]
    for at, box in enumerate(chart.boxes):
        label = _quoted(f"{box.name}: {box.detail}" if box.detail else box.name)
        lines.append("    " * (len(box.groups) + 1) + SHAPES[box.shape].format(at, label))
    for edge in chart.edges:
        arrow = ("-.->" if edge.dotted else "-->") + (f"|{_quoted(edge.label)}|" if edge.label else "")
        lines.append(f"    n{edge.source} {arrow} n{edge.target}")
    return "\n".join(lines) + "\n"


def _quoted(label: str) -> str:
    return '"' + "".join(c if c.isalnum() or c in " _-.,:()" else f"#{ord(c)};" for c in label) + '"'
