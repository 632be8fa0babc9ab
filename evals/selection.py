"""Which recorded runs a command looks at."""

from datetime import UTC, datetime

import msgspec

GROUPINGS = {
    "tenant": "tenant",
    "graph": "graph",
    "version": "version",
    "hour": "strftime(started_at, '%Y-%m-%d %H:00')",
    "day": "strftime(started_at, '%Y-%m-%d')",
    "week": "strftime(started_at, '%G-W%V')",
    "month": "strftime(started_at, '%Y-%m')",
}


LABELLING_PREFIX = "eval-labelling."
"""Starts the run ids of the calls that propose labels. They are in the ledger, but are nobody's route."""
NOT_LABELLING = f"NOT starts_with(run_id, '{LABELLING_PREFIX}')"


class Selection(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """Each field that is set narrows the runs. With no tenant it spans them all, as an operator's view."""

    tenant: str | None = None
    graph: str | None = None
    version: str | None = None
    batch: str | None = None
    """The name of an `eval run`. Of an input that it tried again, only the last try counts."""
    run: str | None = None
    since: datetime | None = None
    until: datetime | None = None

    def query(self) -> tuple[str, list[object]]:
        """A query for the selected rows of `runs`, and its parameters."""
        conditions = {
            "tenant = ?": self.tenant,
            "graph = ?": self.graph,
            "version = ?": self.version,
            "starts_with(run_id, ?)": self.batch and batch_prefix(self.batch),
            "run_id = ?": self.run,
            "started_at >= ?": self.since and _stored(self.since),
            "started_at < ?": self.until and _stored(self.until),
        }
        given = {sql: value for sql, value in conditions.items() if value is not None}
        sql = f"SELECT * FROM runs WHERE {' AND '.join([NOT_LABELLING, *given])}"
        if self.batch:
            sql += (
                " QUALIFY row_number() OVER (PARTITION BY tenant, input_digest ORDER BY started_at DESC) = 1"
            )
        return sql, list(given.values())

    def describe(self) -> str:
        given = [
            f"{name} {value:%Y-%m-%d %H:%M}" if isinstance(value, datetime) else f"{name} {value}"
            for name, value in msgspec.structs.asdict(self).items()
            if value is not None
        ]
        return ", ".join(given) or "all runs"


EVERY_RUN = Selection()


def batch_prefix(batch: str) -> str:
    return f"eval.{batch}."


def _stored(moment: datetime) -> datetime:
    return moment.astimezone(UTC).replace(tzinfo=None) if moment.tzinfo else moment
