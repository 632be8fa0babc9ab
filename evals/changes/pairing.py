"""Finding the runs in which two versions or batches met the same input, after the same earlier inputs."""

from collections.abc import Mapping
from decimal import Decimal
from typing import TYPE_CHECKING, Literal, NamedTuple

from sluiceway.evals.route import Route, arranged, decode_route
from sluiceway.evals.scoring.outcomes import Rules
from sluiceway.evals.scoring.report import Spend
from sluiceway.evals.selection import CONVERSATION, REPEAT, batch_prefix
from sluiceway.policy.yaml_files import suggestion
from sluiceway.store.errors import SluicewayError

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection

Kind = Literal["batch", "version"]


class Run(NamedTuple):
    id: str
    route: Route
    spend: Spend
    failed: bool


class Pair(NamedTuple):
    tenant: str
    cluster: object
    """Shared by the turns of one conversation."""
    expected: Route | None
    is_disputed: bool
    """The two sides' runs have different labels, so they were not asked the same thing after all."""
    before: list[Run]
    after: list[Run]


def gather(duck: "DuckDBPyConnection", table: str, name: str, other: str) -> Kind:
    """Make a table of one side's runs: a batch's with their repeats, or a version's last for each input."""
    conditions: dict[Kind, tuple[str, list[str], str]] = {
        "batch": ("starts_with(run_id, ?)", [batch_prefix(name)], f"{CONVERSATION}, {REPEAT}"),
        # The other side may be a batch on this version, and must not be paired with itself.
        "version": ("version = ? AND NOT starts_with(run_id, ?)", [name, batch_prefix(other)], "graph"),
    }
    for kind, (condition, values, apart) in conditions.items():
        duck.execute(
            f"""CREATE OR REPLACE TEMP TABLE {table} AS
            FROM judged WHERE {condition} AND status <> 'running' AND turn IS NOT NULL
            QUALIFY 1 = row_number() OVER (PARTITION BY tenant, turn, graph, {apart} ORDER BY started_at DESC)
            """,
            values,
        )
        [(runs, graphs)] = duck.execute(f"SELECT count(*), count(DISTINCT graph) FROM {table}").fetchall()
        if graphs > 1:
            raise SluicewayError(f"Several graphs have a {kind} `{name}`. Add --graph.")
        if runs:
            return kind
    its_own = "FROM judged WHERE version = ? AND starts_with(run_id, ?) LIMIT 1"
    if duck.execute(its_own, conditions["version"][1]).fetchall():
        raise SluicewayError(f"The version `{name}` has no finished run outside the batch `{other}`.")
    known = duck.execute(
        """SELECT DISTINCT unnest([version, regexp_extract(run_id, '^eval\\.([^.]+)\\.', 1)]) FROM judged"""
    ).fetchall()
    hint = suggestion(name, [each for (each,) in known if each]) if known else "No run is selected."
    raise SluicewayError(f"No finished run belongs to a batch or a version `{name}`. {hint}".strip())


def pairs(duck: "DuckDBPyConnection", rules: Rules, renamed: Mapping[str, str]) -> list[Pair]:
    """Of the tables `a` and `b`, given `failures`."""
    side = """(
        SELECT
            tenant, turn, min(cluster) AS cluster, arg_max(expected, started_at) AS expected,
            min((started_at, run_id)) AS first,
            list(
                (run_id, taken, branches, cause IS NOT NULL, cost_usd, duration_ms / 1000, unpriced_calls)
                ORDER BY started_at
            ) AS runs
        FROM {0} LEFT JOIN failures USING (tenant, run_id) GROUP BY ALL
    ) AS {0}""".format
    rows = duck.execute(
        f"""SELECT tenant, coalesce(b.cluster, a.cluster), coalesce(b.expected, a.expected, known.expected),
            a.expected, a.runs, b.runs
        FROM {side("a")} JOIN {side("b")} USING (tenant, turn) LEFT JOIN (
            SELECT tenant, turn, arg_max(expected, started_at) AS expected FROM judged GROUP BY ALL
        ) AS known USING (tenant, turn) ORDER BY a.first"""
    ).fetchall()
    taken = duck.execute("SELECT taken FROM a UNION SELECT taken FROM b").fetchall()
    routes = {text: tuple(renamed.get(name, name) for name in decode_route(text)) for (text,) in taken}
    labels = rules.read({label for row in rows for label in row[2:4]}, routes.values())

    def runs(
        side: list[tuple[str, str, str, bool, Decimal | None, float, int]], label: str | None
    ) -> list[Run]:
        expected = labels.get(label or "", ())
        return [
            Run(
                run_id,
                arranged(routes[text], decode_route(branches), expected)[: rules.depth],
                Spend(1, cost, seconds, unpriced),
                failed,
            )
            for run_id, text, branches, failed, cost, seconds, unpriced in side
        ]

    return [
        Pair(
            tenant,
            cluster or (place,),
            labels.get(label),
            own is not None and labels[own] != labels[label],
            runs(before, label),
            runs(after, label),
        )
        for place, (tenant, cluster, label, own, before, after) in enumerate(rows)
    ]
