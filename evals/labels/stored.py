"""The labels that the database holds: adding them, and reading them to fit a router."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from sluiceway.evals.labels.files import LabelRow
from sluiceway.evals.labels.matching import matcher
from sluiceway.evals.labels.use import LabelUse
from sluiceway.evals.recordings import masked_texts
from sluiceway.evals.route import LONGEST_ROUTE, NO_MEMBER, decode_route
from sluiceway.evals.selection import EVERY_RUN, Selection
from sluiceway.evals.turns import Turn, earlier_turns
from sluiceway.graph.storage import runs
from sluiceway.policy.authority import Authority
from sluiceway.policy.identity import Caller
from sluiceway.policy.model import LONGEST_NAME
from sluiceway.store.database import Row
from sluiceway.store.errors import bad_request, not_found
from sluiceway.store.records.base import append, now
from sluiceway.store.records.labels import Label
from sluiceway.store.store import Store
from sluiceway.store.summaries import narrow_to_runs

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection

LONGEST_CONVERSATION = 1000
SAVED_AT_ONCE = 2000


async def add_label(
    store: Store,
    tenant: str,
    run_id: str,
    expected: Sequence[str],
    source: str,
    *,
    authority: Authority,
    caller: Caller | None = None,
) -> Label:
    """Label one of a tenant's runs. With a `caller`, only one that this caller may see."""
    names = await _storable(authority, tenant, expected)
    found = await own_run(store, authority, tenant, run_id, caller)
    label = Label(
        tenant=tenant,
        run_id=found.id,
        user_id=found.user_id,
        expected=names,
        source=source,
        labelled_at=now(),
    )
    await save_labels(store, [label])
    return label


async def import_labels(
    store: Store, labels: Sequence[LabelRow], selection: Selection, *, authority: Authority
) -> tuple[int, LabelUse]:
    """Store a file's labels on the runs that they match. Returns how many runs those are."""
    match = await matcher(store, labels, selection.tenant)

    def work(duck: "DuckDBPyConnection") -> tuple[LabelUse, list[Row]]:
        use = match.apply(duck, selection, ["user_id"])
        sql = "SELECT tenant, expected, run_id, user_id FROM judged WHERE expected IS NOT NULL"
        return use, duck.execute(sql).fetchall()

    use, rows = await store.warehouse.query(work)
    names = {
        (tenant, route): await _storable(authority, tenant, decode_route(route))
        for tenant, route in {row[:2] for row in rows}
    }
    for start in range(0, len(rows), SAVED_AT_ONCE):
        some = [
            Label(
                tenant=tenant,
                run_id=run,
                user_id=user,
                expected=names[tenant, route],
                source="file",
                labelled_at=now(),
            )
            for tenant, route, run, user in rows[start : start + SAVED_AT_ONCE]
        ]
        await save_labels(store, some)
    return len(rows), use


async def labelled_inputs(
    store: Store, selection: Selection = EVERY_RUN, *, model_labels: bool = False
) -> list[LabelRow]:
    """Labelled runs whose input was captured, with the turns before them, by conversation.

    A model's label never outranks a person's.
    """
    runs, parameters = selection.query()

    def work(duck: "DuckDBPyConnection") -> list[LabelRow]:
        found = duck.execute(
            f"""SELECT tenant, run_id, expected FROM ({runs}) JOIN labels USING (tenant, run_id)
            WHERE ? OR NOT by_model
            QUALIFY row_number() OVER (PARTITION BY tenant, run_id ORDER BY by_model) = 1
            ORDER BY started_at, tenant, run_id""",
            [*parameters, model_labels],
        ).fetchall()
        labels = {(tenant, run): expected for tenant, run, expected in found}
        inputs = masked_texts(duck, labels)
        earlier = earlier_turns(duck, [key for key in labels if key in inputs], LONGEST_CONVERSATION)
        inner = {(tenant, turn.run_id) for (tenant, _), turns in earlier.items() for turn in turns}
        rows: list[LabelRow] = []
        for (tenant, last), turns in earlier.items():
            if (tenant, last) in inner:
                continue
            for turn in *turns, Turn(last, inputs[tenant, last], None, ()):
                expected = labels.pop((tenant, turn.run_id), None)  # two conversations may share a start
                row = LabelRow(
                    line=len(rows) + 1,
                    expected=tuple(turn.route if expected is None else expected),
                    input=turn.input,
                    run=turn.run_id,
                    tenant=tenant,
                    thread=last if turns else None,
                    reply=turn.output,
                    labelled=expected is not None,
                )
                rows.append(row)
        return rows

    return await store.warehouse.query(work, text=True)


async def _storable(authority: Authority, tenant: str, route: Sequence[str]) -> list[str]:
    """A route's names, which anybody may have typed, bounded and masked."""
    if len(route) > LONGEST_ROUTE:
        raise bad_request(f"`expected` has more than {LONGEST_ROUTE} names.")
    if not all(0 < len(name.strip()) <= LONGEST_NAME and name.strip().isprintable() for name in route):
        raise bad_request(f"Each name in `expected` must have 1 to {LONGEST_NAME} printable characters.")
    return [await authority.label(tenant, name.strip()) for name in route if name.strip() != NO_MEMBER]


async def save_labels(store: Store, labels: Sequence[Label]) -> None:
    await store.db.write(lambda tx: append(tx, labels))


class _Run(NamedTuple):
    id: str
    user_id: str | None
    keys: list[str | None]
    """The names of the keys that began it, or made its calls."""

    def is_open_to(self, caller: Caller) -> bool:
        """A run token speaks for its own run alone, and an agent's key for the runs that it made."""
        if not caller.may_see(self.user_id):
            return False
        if caller.run_proven:
            return self.id == caller.run_id
        return not caller.agents or self.keys == [caller.key]


async def own_run(
    store: Store, authority: Authority, tenant: str, run_id: str, caller: Caller | None
) -> _Run:
    """One of a tenant's runs. With a `caller`, only one that this caller may see."""
    # A run id that held personal data was masked when the run was tagged.
    found = await _find_run(store, tenant, run_id, await authority.label(tenant, run_id))
    if found is None or (caller and not found.is_open_to(caller)):
        raise not_found("run")
    return found


async def _find_run(store: Store, tenant: str, given: str, masked: str) -> _Run | None:
    """A graph's run is found without opening the DuckDB file."""
    if not given.isprintable() or len(given) > LONGEST_NAME:
        return None
    where = "run_id IN (?, ?) ORDER BY started_at"
    if row := await store.db.read(lambda tx: runs.first(tx, tenant, where, given, masked)):
        starter = row.open_start(await store.keyring.of(tenant, row.user_id)).caller
        return _Run(row.run_id, row.user_id or None, [starter.key])

    def look_up(duck: "DuckDBPyConnection") -> Row | None:
        narrow_to_runs(duck, [given, masked], ("ledger", "run_updates"), whole_calls=True)
        return duck.execute(
            """SELECT run_id, any_value(user_id), list(DISTINCT key) FILTER (is_call)
            FROM (
                SELECT tenant, run_id, user_id, NULL AS key, false AS is_call FROM run_updates
                UNION ALL SELECT tenant, run_id, user_id, key, true FROM ledger
            )
            WHERE tenant = ? AND run_id IN (?, ?) GROUP BY run_id""",
            [tenant, given, masked],
        ).fetchone()

    found = await store.warehouse.query(look_up)
    return _Run(found[0], found[1], found[2] or []) if found else None
