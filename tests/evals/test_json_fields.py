"""Users' programs read the commands' JSON, so json_fields.txt may gain fields, and never lose one."""

from pathlib import Path

from msgspec import inspect

from sluiceway.evals.changes.batch import Batch
from sluiceway.evals.changes.comparison import Comparison
from sluiceway.evals.changes.replaying import ReplayReport
from sluiceway.evals.fitting.report import FitReport
from sluiceway.evals.labels.proposing import Proposals
from sluiceway.evals.scoring.report import RouteReport
from sluiceway.graph.learned.router import Prediction

PRINTED = {
    "routes": RouteReport,
    "run.batch": Batch,
    "compare": Comparison,
    "replay": ReplayReport,
    "propose": Proposals,
    "fit": FitReport,
    "predict": Prediction,
}


def objects(path, kind):
    """A line for each object within `kind`: where it is, and its fields."""
    if isinstance(kind, inspect.StructType):
        yield f"{path}: {' '.join(field.encode_name for field in kind.fields)}"
        for field in kind.fields:
            yield from objects(f"{path}.{field.encode_name}", field.type)
    for inner in [kind.item_type] if isinstance(kind, inspect.ListType) else getattr(kind, "types", ()):
        yield from objects(path, inner)


def test_the_json_has_the_fields_that_were_released():
    lines = [line for name, kind in PRINTED.items() for line in objects(name, inspect.type_info(kind))]

    assert lines == Path(__file__).with_name("json_fields.txt").read_text().splitlines()
