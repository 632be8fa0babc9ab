"""The stretch of time that a page covers. Its ends are whole hours, as the ledger's summary is."""

from datetime import date, datetime, timedelta
from typing import NamedTuple

from sluiceway.store.errors import bad_request

HOUR, DAY = timedelta(hours=1), timedelta(days=1)
DEFAULT = "30d"
PRESETS = {
    "24h": "Last 24 hours",
    "7d": "Last 7 days",
    "30d": "Last 30 days",
    "90d": "Last 90 days",
    "month": "This month",
    "last-month": "Last month",
}


class Period(NamedTuple):
    since: datetime
    before: datetime
    title: str
    is_open: bool = False
    """It runs to today. After a change of zone, calls can be dated tomorrow, and they belong to it."""

    @property
    def last_day(self) -> date:
        return (self.before - HOUR).date()


class Calendar(NamedTuple):
    """A period as a bill reads it: in days of the tenant's own clock."""

    period: Period
    zone: str | None
    """None where tenants have different ones, and each call counts by its own tenant's."""

    @property
    def is_local(self) -> bool:
        """The last 24 hours are the same on every clock, and are read in UTC."""
        return self.period.title != PRESETS["24h"]

    @property
    def before(self) -> datetime:
        return self.period.before + DAY * self.period.is_open

    @property
    def clock(self) -> str:
        return (self.zone or "each tenant's own") if self.is_local else "UTC"

    @property
    def ends(self) -> tuple[date, date]:
        """For `cost_rows`."""
        since, before = self.period.since, self.before
        return (since.date(), before.date()) if self.is_local else (since, before)

    @property
    def conditions(self) -> dict[str, object]:
        """For `where`, over `calls`. The wider range is one by which DuckDB can skip blocks."""
        since, before = self.period.since, self.before
        if not self.is_local:
            return {"started_at >= ?": since, "started_at < ?": before}
        wide: dict[str, object] = {"started_at >= ?": since - DAY, "started_at < ?": before + DAY}
        return wide | {"local_started_at >= ?": since, "local_started_at < ?": before}


def period_of(preset: str | None, first: str | None, last: str | None, now: datetime) -> Period:
    """A preset, or else from one date to the end of another."""
    today = _midnight(now.date())
    if first or last:
        return _between(first, last, today)
    name, month = preset or DEFAULT, today.replace(day=1)
    if name not in PRESETS:
        raise bad_request(f"`period` must be one of {', '.join(PRESETS)}.")
    if name == "24h":
        before = today + (now.hour + 1) * HOUR
        return Period(before - DAY, before, PRESETS[name])
    if name == "last-month":
        return Period((month - DAY).replace(day=1), month, PRESETS[name])
    since = month if name == "month" else today - (int(name[:-1]) - 1) * DAY
    ends_the_month = name == "month" and (today + DAY).day == 1
    return Period(since, today + DAY, PRESETS[name], is_open=not ends_the_month)


def _between(first: str | None, last: str | None, today: datetime) -> Period:
    try:
        until = _midnight(date.fromisoformat(last)) if last else today
        since = _midnight(date.fromisoformat(first)) if first else until.replace(day=1)
    except ValueError:
        raise bad_request("`from` and `to` must be dates, such as 2027-01-31.") from None
    if not 2000 <= since.year <= until.year < 2200 or since > until:
        raise bad_request("`from` must not be after `to`, and both must lie in the years 2000 to 2199.")
    return Period(since, until + DAY, f"{since:%Y-%m-%d} to {until:%Y-%m-%d}", is_open=not last)


def _midnight(day: date) -> datetime:
    return datetime.combine(day, datetime.min.time())
