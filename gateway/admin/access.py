"""Who the admin is."""

import hmac

from sluiceway.gateway.http.wire import Http, credential_in
from sluiceway.gateway.sso.sign_on import SignOn
from sluiceway.policy.identity import key_digest
from sluiceway.policy.people import Person
from sluiceway.store.errors import Refusal

ADMIN = "admin_token"


class NotAnAdmin(Refusal):
    def __init__(self, person: Person) -> None:
        super().__init__(403, "permission_denied", f"{person.name} is not among `oidc.admins`.{person.hint}")
        self.name = person.name


async def admin_name(http: Http) -> str:
    """The name by which the audit log knows the admin who sent this request. Anybody else is refused."""
    sign_on: SignOn = http.server.parts[SignOn]
    try:
        await require_token(http, http.server.admin_token)
    except Refusal:
        if (person := await sign_on.bearer(http.scope, credential_in(http.headers))) is None:
            raise
        if not sign_on.is_admin(person):
            raise NotAnAdmin(person) from None
        return person.name
    return ADMIN


async def require_token(http: Http, *tokens: str | None) -> None:
    given = credential_in(http.headers) or ""
    await http.server.parts[SignOn].guesses.screen(http.scope, given, *tokens)
    if not any(hmac.compare_digest(key_digest(given), key_digest(token)) for token in tokens if token):
        message = "This path needs the config's `admin_token`, as `Authorization: Bearer TOKEN`."
        raise Refusal(401, "invalid_admin_token", message)
