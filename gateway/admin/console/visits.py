"""One request to the console: who made it, what it asks for, and links that keep its filters."""

import functools
import hmac
import math
import re
from datetime import UTC, datetime
from typing import Any, NamedTuple, cast
from urllib.parse import parse_qsl, quote, urlencode
from zoneinfo import ZoneInfo

from litestar import Request
from litestar.datastructures import FormMultiDict

from sluiceway.gateway.admin.console.periods import Calendar, Period, period_of
from sluiceway.gateway.admin.console.viewers import Viewer, holder_of, person_as_viewer, session_holder
from sluiceway.gateway.admin.parts import AdminParts
from sluiceway.gateway.http.wire import SERVER_STATE, credential_in
from sluiceway.policy.identity import key_digest
from sluiceway.store.errors import Refusal, bad_request
from sluiceway.store.records.base import now

AnyRequest = Request[Any, Any, Any]

ROOT = "/console"
COOKIE = "sluiceway_console"
SCOPE = ("tenant", "period", "from", "to")
"""The filters that carry over from one section to another."""
PASSING = ("before", "page", "done", "decided", "of", "reveal")
"""These belong to one view of a page, and no link keeps them."""
TAGS = ("agent", "route", "model")
UNTAGGED = "(none)"
MOST_FIELDS = 10_000
LONGEST_PAGE = 2000
_COOKIE = re.compile(rf"(?:^|; ?){COOKIE}=([^;]*)")
_OWN_PAGE = re.compile(rf"{ROOT}(/[a-z][a-z.-]*)*(\?[!-~]*)?")


class SignedOut(Refusal):
    def __init__(self, form_page: str | None = None) -> None:
        super().__init__(401, "signed_out", "Sign in with the admin token, or a key with `console: true`.")
        self.form_page = form_page
        """Set where a form was sent: the page to go back to."""


class StaleForm(Refusal):
    def __init__(self, form: FormMultiDict) -> None:
        super().__init__(
            403, "csrf", "Nothing was saved, because this form is not from your present sign-in."
        )
        self.form_page = _page_of(form)


class Paging(NamedTuple):
    number: int
    last: int
    start: int
    end: int
    total: int


class Visit:
    def __init__(self, request: AnyRequest, viewer: Viewer) -> None:
        self.request = request
        self.gateway = gateway_of(request)
        self.viewer = viewer
        self.query: dict[str, str] = {name: value for name, value in request.query_params.items() if value}
        self.tenant = viewer.within(self.query.get("tenant"))
        self.period = self._period_in("UTC")

    @functools.cached_property
    def calendar(self) -> Calendar:
        """For sums of money, which have to agree with bills and with `sluiceway costs`."""
        policies = self.gateway.authority.policies
        zones = set(map(policies.timezone, [self.tenant] if self.tenant else policies.by_tenant))
        return self.calendar_in(zones.pop() if len(zones) == 1 else None)

    @property
    def zone(self) -> str:
        """Times are shown on the clock that dates are filtered and billed by."""
        return self.calendar.zone or "UTC"

    @property
    def clock(self) -> str:
        """The zone of the period's ends, for records that have no local time."""
        return self.zone if self.calendar.is_local else "UTC"

    @property
    def span(self) -> tuple[datetime, datetime]:
        """The period's ends in UTC, for such records."""
        since, before = (
            end.replace(tzinfo=ZoneInfo(self.clock)).astimezone(UTC).replace(tzinfo=None)
            for end in (self.calendar.period.since, self.calendar.before)
        )
        return since, before

    def during(self, column: str) -> dict[str, object]:
        """For `where`."""
        return dict(zip((f"{column} >= ?", f"{column} < ?"), self.span, strict=True))

    def local(self, when: datetime, zone: str | None = None) -> datetime:
        return when.replace(tzinfo=UTC).astimezone(ZoneInfo(zone or self.zone)).replace(tzinfo=None)

    def moment(self, when: datetime) -> str:
        return f"{self.local(when):%Y-%m-%d %H:%M:%S} {self.zone}"

    def calendar_in(self, zone: str | None) -> Calendar:
        in_utc = Calendar(self.period, zone)
        return Calendar(self._period_in(zone), zone) if zone and in_utc.is_local else in_utc

    def _period_in(self, zone: str) -> Period:
        preset, first, last = (self.query.get(name) for name in ("period", "from", "to"))
        return period_of(preset, first, last, now().astimezone(ZoneInfo(zone)))

    @property
    def tags(self) -> dict[str, str]:
        return {name: self.query[name] for name in TAGS if name in self.query}

    def number(self, name: str) -> int | None:
        given = self.query.get(name)
        if given and not (given.isascii() and given.isdigit() and len(given) < 18):
            raise bad_request(f"`{name}` must be a whole number.")
        return int(given) if given else None

    def paging(self, total: int, size: int) -> Paging:
        """A list can shrink under its reader, so a page past the end is the last."""
        last = max(math.ceil(total / size), 1)
        number = min(self.number("page") or 1, last)
        return Paging(number, last, (number - 1) * size, min(number * size, total), total)

    def here(self, /, **changes: object) -> str:
        """This page from its top, with some filters changed. None removes one."""
        return link(self.request.url.path.removeprefix(ROOT), **self.kept(**changes))

    def kept(self, /, **changes: object) -> dict[str, object]:
        filters = self.query | dict.fromkeys(PASSING) | changes
        return {name: value for name, value in filters.items() if value is not None}

    def to(self, path: str, /, **more: object) -> str:
        """Another section, for the same tenant and period."""
        return link(path, **{name: self.query.get(name) for name in SCOPE} | more)

    async def form(self) -> FormMultiDict:
        """A form that this session's own page sent."""
        return await own_form(self.request, self.viewer.csrf)


async def visit_of(request: AnyRequest) -> Visit:
    gateway, viewer = gateway_of(request), None
    asked = request.query_params.get("tenant")
    if cookie := session_cookie(request):
        viewer = await session_holder(gateway, cookie, asked)
    if viewer is None and (credential := credential_in(request.headers)):
        viewer = await holder_of(gateway, key_digest(credential))
        if viewer is None or viewer.tenant is None:
            await gateway.sign_on.guesses.screen(request.scope, credential, gateway.server.admin_token)
        if viewer is None and (person := await gateway.sign_on.bearer(request.scope, credential)):
            viewer = await person_as_viewer(gateway, person, asked)
            # A script would take the first tenant's report for the whole.
            if viewer and len(viewer.tenants) > 1 and not asked:
                raise bad_request(f"{person.name} has several tenants. Name one with `?tenant=NAME`.")
    if viewer is None:
        raise SignedOut(_page_of(await form_of(request)) if request.method == "POST" else None)
    return Visit(request, viewer)


def session_cookie(request: AnyRequest) -> str:
    """The first of its name, which is ours. A stale one for a wider path comes later, and would win."""
    found = _COOKIE.search("; ".join(request.headers.getall("cookie", [])))
    return found[1] if found else ""


async def own_form(request: AnyRequest, csrf: str | None) -> FormMultiDict:
    form = await form_of(request)
    if not (csrf and hmac.compare_digest(key_digest(form.get("csrf", "")), key_digest(csrf))):
        raise StaleForm(form)
    return form


def own_page(asked: str) -> str:
    page = re.sub(r"[^\x00-\x7f]+", lambda found: quote(found[0], errors="replace"), asked)
    return page if len(page) <= LONGEST_PAGE and _OWN_PAGE.fullmatch(page) else ROOT


def _page_of(form: FormMultiDict) -> str:
    page = own_page(form.get("back", ""))
    return f"{page}{'&' if '?' in page else '?'}done=unsent"


async def form_of(request: AnyRequest) -> FormMultiDict:
    if request.headers.get("sec-fetch-site", "none") not in ("same-origin", "none"):
        raise Refusal(403, "csrf", "This form was sent from another site.")
    if request.content_type[0] != "application/x-www-form-urlencoded":
        raise bad_request("This address takes one of the console's forms.")
    try:  # Litestar's own parser keeps the last thousand bodies in memory, whoever sent them
        text = (await request.body()).decode()
        return FormMultiDict(parse_qsl(text, keep_blank_values=True, max_num_fields=MOST_FIELDS))
    except ValueError:
        raise bad_request(f"A form is UTF-8, with at most {MOST_FIELDS:,} fields.") from None


def gateway_of(request: AnyRequest) -> AdminParts:
    gateway: AdminParts = cast(Any, request.scope)[SERVER_STATE].parts[AdminParts]
    return gateway


def is_https(request: AnyRequest) -> bool:
    return "https" in (request.url.scheme, request.headers.get("x-forwarded-proto"))


def public_address(request: AnyRequest) -> str:
    own = f"{'https' if is_https(request) else 'http'}://{request.url.netloc}"
    return (gateway_of(request).server.public_url or own).rstrip("/")


def link(path: str, /, **query: object) -> str:
    given = urlencode({name: value for name, value in query.items() if value is not None})
    return f"{ROOT}{path}?{given}" if given else ROOT + path


def tag_conditions(tags: dict[str, str]) -> dict[str, object]:
    """For `where`. Calls without a tag go by one name, so that they can be drilled into as well."""
    return {
        f"coalesce({name}, '{UNTAGGED}') = ?" if value == UNTAGGED else f"{name} = ?": value
        for name, value in tags.items()
    }
