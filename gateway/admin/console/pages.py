"""Turning templates into responses, under a policy that lets a page load only the console's own files."""

import asyncio
import functools
import hashlib
from importlib.resources import files
from typing import TYPE_CHECKING

from litestar import Response, get
from litestar.exceptions import HTTPException

from sluiceway.gateway.admin.console import formats
from sluiceway.gateway.admin.console.bills import own_billing
from sluiceway.gateway.admin.console.periods import PRESETS
from sluiceway.gateway.admin.console.sections import SECTIONS
from sluiceway.gateway.admin.console.visits import (
    COOKIE,
    ROOT,
    UNTAGGED,
    AnyRequest,
    SignedOut,
    StaleForm,
    Visit,
    gateway_of,
    link,
    public_address,
)
from sluiceway.gateway.http.errors import as_refusal, refusal_headers
from sluiceway.store.errors import Refusal, not_found
from sluiceway.store.warehouse import WarehouseBusy

if TYPE_CHECKING:
    from jinja2 import Environment

HEADERS = {
    "content-security-policy": (
        "default-src 'none'; style-src 'self'; script-src 'self'; img-src 'self'; form-action 'self';"
        " base-uri 'none'; frame-ancestors 'none'"
    ),
    "x-content-type-options": "nosniff",
    "referrer-policy": "no-referrer",
}
PRIVATE = {"cache-control": "no-store"}
UNSENT = "Your sign-in had ended, so nothing was decided or saved. Sign in, and you can send it again."
MEDIA_TYPES = {"css": "text/css", "js": "text/javascript", "svg": "image/svg+xml"}


async def page(visit: Visit, template: str, **values: object) -> Response[str]:
    gateway, own = visit.gateway, visit.viewer.tenant
    waiting = await gateway.inbox.count()
    values |= {
        "visit": visit,
        "viewer": visit.viewer,
        "billing": own_billing(visit),
        "tenants": [] if own else sorted(gateway.authority.policies.by_tenant),
        "waiting": waiting.get(visit.tenant, 0) if visit.tenant else sum(waiting.values()),
    }
    return _html(await asyncio.to_thread(_render, template, values), 200)


def redirect(address: str) -> Response[str]:
    return Response("", status_code=303, headers=PRIVATE | {"location": address}, media_type="text/plain")


def sign_in_page(request: AnyRequest, next_page: str, problem: str | None = None) -> Response[str]:
    # The sign-in must begin on the host that the provider sends people back to, or its cookie is lost.
    sso = gateway_of(request).sign_on.provider and public_address(request) + link("/sso", next=next_page)
    text = _render("sign_in.html", {"next": next_page, "problem": problem, "sso": sso})
    return _html(text, 401, refusal_headers(SignedOut()))


def error_page(request: AnyRequest, error: Exception) -> Response[str]:
    if isinstance(error, SignedOut) and error.form_page:
        return sign_in_page(request, error.form_page, UNSENT)
    if isinstance(error, SignedOut):
        asked = link(
            request.url.path.removeprefix(ROOT), **dict(request.query_params.items()) | {"token": None}
        )
        return sign_in_page(request, asked, "Your sign-in has ended." if COOKIE in request.cookies else None)
    if isinstance(error, HTTPException):
        error = Refusal(error.status_code, "invalid_request", error.detail)
    elif isinstance(error, WarehouseBusy):
        message = "Another program has the gateway's DuckDB file open. Calls are still being recorded."
        error = Refusal(503, "unavailable", message, retry_after=5)
    refusal = as_refusal(error)
    back = error.form_page if isinstance(error, StaleForm) else None
    values: dict[str, object] = {"refusal": refusal, "back": back, "was_form": request.method == "POST"}
    return _html(_render("error.html", values), refusal.status, refusal_headers(refusal))


@get("/assets/{name:str}")
async def asset(request: AnyRequest) -> Response[bytes]:
    name = request.path_params["name"]
    if name not in _assets():
        raise not_found("file")
    media_type = MEDIA_TYPES[name.rpartition(".")[2]]
    return Response(_assets()[name], media_type=media_type, headers={"cache-control": "max-age=86400"})


def _html(text: str, status: int, headers: dict[str, str] | None = None) -> Response[str]:
    return Response(
        text, status_code=status, media_type="text/html", headers=HEADERS | PRIVATE | (headers or {})
    )


def _render(template: str, values: dict[str, object]) -> str:
    return _templates().get_template(template).render(values)


@functools.cache
def _assets() -> dict[str, bytes]:
    found = files(__package__).joinpath("static").iterdir()
    return {each.name: each.read_bytes() for each in found if each.name.rpartition(".")[2] in MEDIA_TYPES}


@functools.cache
def _templates() -> "Environment":
    import jinja2

    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("sluiceway.gateway.admin.console"),
        autoescape=True,
        auto_reload=False,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    assets = {
        name: link(f"/assets/{name}", v=hashlib.sha256(content).hexdigest()[:8])
        for name, content in _assets().items()
    }
    templates.filters |= formats.FILTERS
    templates.globals |= {
        "link": link,
        "assets": assets,
        "sections": SECTIONS,
        "presets": PRESETS,
        "untagged": UNTAGGED,
    }
    return templates
