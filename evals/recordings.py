"""The masked inputs of recorded runs. No other text of a user's is ever shown or trained on."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Literal

import msgspec

from sluiceway.evals.label_files import LabelRow
from sluiceway.evals.scratch import create_table
from sluiceway.evals.selection import EVERY_RUN, Selection
from sluiceway.store.store import Store

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection

RunKey = tuple[str, str]
"""A tenant and a run id."""

INPUTS = (
    "(SELECT tenant, run_id, arg_min(body, seq) AS body FROM snapshots WHERE step_id = 'input' GROUP BY ALL)"
)


async def labelled_inputs(
    store: Store, selection: Selection = EVERY_RUN, *, model_labels: bool = False
) -> list[LabelRow]:
    """Labelled runs whose input was captured, oldest first. A model's label never outranks a person's."""
    runs, parameters = selection.query()
    rows = await store.warehouse.rows(
        f"""SELECT tenant, run_id, expected, body
        FROM ({runs}) JOIN labels USING (tenant, run_id) JOIN {INPUTS} USING (tenant, run_id)
        WHERE ? OR NOT by_model
        QUALIFY row_number() OVER (PARTITION BY tenant, run_id ORDER BY by_model) = 1
        ORDER BY started_at, tenant, run_id""",
        *parameters,
        model_labels,
    )
    return [
        LabelRow(
            line=number,
            expected=tuple(row["expected"]),
            input=as_text(row["body"]),
            run=row["run_id"],
            tenant=row["tenant"],
        )
        for number, row in enumerate(rows, 1)
    ]


def masked_texts(
    duck: "DuckDBPyConnection", runs: Iterable[RunKey], part: Literal["input", "output"] = "input"
) -> dict[RunKey, str]:
    create_table(duck, "wanted", {"tenant": "VARCHAR", "run_id": "VARCHAR"}, runs)
    rows = duck.execute(
        """SELECT tenant, run_id, body FROM snapshots SEMI JOIN wanted USING (tenant, run_id)
        WHERE step_id = ? ORDER BY seq DESC""",
        [part],
    ).fetchall()
    return {(tenant, run_id): as_text(body) for tenant, run_id, body in rows}


def as_text(snapshot: str) -> str:
    """A text input as itself, and any other as its JSON."""
    value = msgspec.json.decode(snapshot)
    return value if isinstance(value, str) else snapshot
