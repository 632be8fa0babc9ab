"""Signing in and out."""

import logging
import secrets
import time

from litestar import Response, get, post

from sluiceway.gateway.admin.console.pages import redirect, sign_in_page
from sluiceway.gateway.admin.console.viewers import (
    Session,
    digest_of,
    end_session,
    holder_of,
    new_session,
    opened,
    person_as_viewer,
    sealed,
)
from sluiceway.gateway.admin.console.visits import (
    COOKIE,
    ROOT,
    AnyRequest,
    form_of,
    gateway_of,
    is_https,
    link,
    own_form,
    own_page,
    public_address,
    session_cookie,
)
from sluiceway.gateway.sso.provider import Attempt, Provider
from sluiceway.policy.identity import key_digest
from sluiceway.policy.people import with_named_groups
from sluiceway.store.errors import Refusal, bad_request, not_found

log = logging.getLogger(__name__)

ATTEMPT_SECONDS = 600
LARGEST_COOKIE = 4000
CALLBACK = link("/sso/callback")
NO_RIGHTS = (
    "That is neither the admin token nor a key with console rights."
    " An approver's key also needs `console: true` on its line in the policy."
)


@get("/login")
async def sign_in_by_link(request: AnyRequest) -> Response[str]:
    """Only the admin token works in a link, so that nobody can sign a visitor in to a tenant of their own."""
    token = request.query_params.get("token")
    if token is None:
        refused = "refused" in request.query_params
        return sign_in_page(request, ROOT, "That link's token is not the admin token." if refused else None)
    gateway = gateway_of(request)
    viewer = await holder_of(gateway, key_digest(token))
    if viewer is None or viewer.tenant is not None:
        await gateway.sign_on.guesses.count(request.scope)
        return redirect(link("/login", refused=1))
    await gateway.sign_on.guesses.screen(request.scope, token, gateway.server.admin_token)
    page = own_page(request.query_params.get("next", ""))
    return await _admit(request, new_session(key_digest(token)), page)


@post("/login")
async def sign_in(request: AnyRequest) -> Response[str]:
    form = await form_of(request)
    credential, asked = str(form.get("credential", "")).strip(), str(form.get("next", ""))
    gateway, page = gateway_of(request), own_page(asked)
    viewer = await holder_of(gateway, key_digest(credential))
    if viewer is None:
        await gateway.sign_on.guesses.count(request.scope)
        return sign_in_page(request, page, NO_RIGHTS)
    if viewer.tenant is None:
        await gateway.sign_on.guesses.screen(request.scope, credential, gateway.server.admin_token)
    return await _admit(request, new_session(key_digest(credential)), page)


@get("/sso")
async def go_to_provider(request: AnyRequest) -> Response[str]:
    attempt = Attempt(
        state=secrets.token_urlsafe(24),
        nonce=secrets.token_urlsafe(24),
        verifier=secrets.token_urlsafe(48),
        redirect_uri=public_address(request) + CALLBACK,
        page=own_page(request.query_params.get("next", "")),
        expires_at=time.time() + ATTEMPT_SECONDS,
    )
    response = redirect(await _provider(request).authorization_url(attempt))
    await _keep(request, response, _attempt_cookie(attempt.state), CALLBACK, attempt)
    return response


@get("/sso/callback")
async def return_from_provider(request: AnyRequest) -> Response[str]:
    gateway, provider, query = gateway_of(request), _provider(request), request.query_params
    name = _attempt_cookie(state := query.get("state", ""))
    async with gateway.sign_on.limited(request.scope):
        if not (code := query.get("code")):
            raise Refusal(401, "sign_in_failed", "The identity provider did not sign you in.")
        attempt = await opened(gateway, request.cookies.get(name, ""), Attempt)
        if attempt is None or attempt.state != state:
            raise Refusal(401, "sign_in_failed", "This sign-in is too old, or began in another browser.")
        person = await provider.redeem(attempt, code)
    if await person_as_viewer(gateway, person, None) is None:
        message = f"No entry in `people` or `oidc.admins` opens the console to {person.name}.{person.hint}"
        raise Refusal(403, "permission_denied", message)
    if person.has_unlisted_groups:
        log.warning("Somebody signed in without the rights of their groups.%s", person.hint)
    person = with_named_groups(person, gateway.authority.policies, provider.settings.admins)
    response = await _admit(request, new_session(digest_of(provider), person), attempt.page)
    response.delete_cookie(name, path=CALLBACK)
    return response


@post("/logout")
async def sign_out(request: AnyRequest) -> Response[str]:
    """It asks for no rights, so that a session can be ended even while they cannot be looked up."""
    if session := await _session(request):
        await own_form(request, session.csrf)
        await end_session(gateway_of(request), session)
    else:
        await form_of(request)
    response = redirect(link("/login"))
    response.delete_cookie(COOKIE, path=ROOT)
    return response


async def _admit(request: AnyRequest, session: Session, page: str) -> Response[str]:
    if replaced := await _session(request):  # nobody could sign out of it later
        await end_session(gateway_of(request), replaced)
    response = redirect(page)
    await _keep(request, response, COOKIE, ROOT, session)
    return response


async def _session(request: AnyRequest) -> Session | None:
    return await opened(gateway_of(request), session_cookie(request), Session)


async def _keep(
    request: AnyRequest, response: Response[str], name: str, path: str, value: Session | Attempt
) -> None:
    cookie = await sealed(gateway_of(request), value)
    if len(cookie) > LARGEST_COOKIE:  # a browser would drop it without a word
        raise bad_request("The policies name more of this person's groups than a session can hold.")
    seconds = round(value.expires_at - time.time())
    response.set_cookie(
        name, cookie, max_age=seconds, path=path, secure=is_https(request), httponly=True, samesite="lax"
    )


def _provider(request: AnyRequest) -> Provider:
    if (provider := gateway_of(request).sign_on.provider) is None:
        raise not_found("page")
    return provider


def _attempt_cookie(state: str) -> str:
    """One for each attempt, so that two tabs can sign in at once."""
    return f"sluiceway_sso_{key_digest(state)[:12]}"
