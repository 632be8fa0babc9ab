"""Talking to the identity provider, and checking the tokens that it signs."""

import asyncio
import base64
import hashlib
import logging
import math
import time
from typing import Any, NamedTuple
from urllib.parse import quote, urlencode

import msgspec
from joserfc import jws, jwt
from joserfc.errors import BadSignatureError, ClaimError, InvalidKeyIdError, JoseError
from joserfc.jwk import KeySet, KeySetSerialization
from yarl import URL

from sluiceway.conversation.values import field
from sluiceway.gateway.sso.settings import OidcSettings, is_protected
from sluiceway.gateway.upstreams.client import Outgoing, UpstreamFailure, Upstreams, reply_object
from sluiceway.policy.people import Person
from sluiceway.store.errors import Refusal

log = logging.getLogger(__name__)

KEYS_SECONDS = 300
"""How long a key that the provider has withdrawn may still be trusted."""
RETRY_SECONDS = 2
TIMEOUT_SECONDS = 5
LEEWAY_SECONDS = 30
ALGORITHMS = [f"{kind}{bits}" for kind in ("RS", "PS", "ES") for bits in (256, 384, 512)]
ALGORITHMS += ["Ed25519", "EdDSA"]  # RFC 9864 retired the second name, but providers still sign with it
GOOGLE = "https://accounts.google.com"
GOOGLES_OWN = ("@gmail.com", "@googlemail.com", ".gserviceaccount.com")

Claims = dict[str, Any]

_REGISTRY = jws.JWSRegistry(algorithms=ALGORITHMS, strict_check_header=False)  # providers add their own
_REGISTRY.max_header_length = 8192  # room for a certificate


class Metadata(msgspec.Struct, frozen=True):
    issuer: str
    authorization_endpoint: str
    token_endpoint: str
    jwks_uri: str
    userinfo_endpoint: str | None = None
    scopes_supported: tuple[str, ...] = ()
    token_endpoint_auth_methods_supported: tuple[str, ...] = ("client_secret_basic",)


class Published(NamedTuple):
    metadata: Metadata
    keys: KeySet
    read_at: float


class Attempt(msgspec.Struct, frozen=True):
    """One sign-in by the code flow, which the browser keeps until the provider sends it back."""

    state: str
    nonce: str
    verifier: str
    redirect_uri: str
    page: str
    expires_at: float


class Provider:
    """Nothing is fetched until a person needs it, so the gateway starts and serves calls without it."""

    def __init__(self, settings: OidcSettings, upstreams: Upstreams) -> None:
        self.settings = settings
        self._upstreams = upstreams
        self._published: Published | None = None
        self._reading: asyncio.Task[Published | None] | None = None
        self._retry_at = -math.inf

    async def published(self, *, again: bool = False) -> Published:
        """Callers share one read. Neither an outage nor a flood of wrong tokens makes reads frequent."""
        known, now = self._published, time.monotonic()
        if known and not again and now < known.read_at + KEYS_SECONDS:
            return known
        if self._reading is None or (self._reading.done() and now >= self._retry_at):
            self._reading = asyncio.create_task(self._read())
            self._retry_at = now + RETRY_SECONDS if again else now
        if (found := await asyncio.shield(self._reading)) is None:
            raise _unavailable()
        return found

    async def holder_of(self, token: str) -> Person:
        return self._person(await self._claims(token))

    async def authorization_url(self, attempt: Attempt) -> str:
        metadata = (await self.published()).metadata
        challenge = base64.urlsafe_b64encode(hashlib.sha256(attempt.verifier.encode()).digest())
        query = {
            "response_type": "code",
            "client_id": self.settings.client_id,
            "redirect_uri": attempt.redirect_uri,
            # Some providers send groups only for this scope, and others refuse a scope that they lack.
            "scope": "openid email profile" + " groups" * ("groups" in metadata.scopes_supported),
            "state": attempt.state,
            "nonce": attempt.nonce,
            "code_challenge": challenge.decode().rstrip("="),
            "code_challenge_method": "S256",
        }
        return str(URL(metadata.authorization_endpoint).update_query(query))

    async def redeem(self, attempt: Attempt, code: str) -> Person:
        metadata = (await self.published()).metadata
        try:
            tokens = await self._tokens(metadata, attempt, code)
            claims = await self._claims(str(tokens.get("id_token")))
            if claims.get("nonce") != attempt.nonce:
                raise _invalid("it is from another sign-in")
            return self._person(await self._completed(metadata, claims, str(tokens.get("access_token"))))
        except UpstreamFailure as error:
            log.warning("A sign-in failed: %s", error)
            raise _unavailable() from error

    async def _tokens(self, metadata: Metadata, attempt: Attempt, code: str) -> Claims:
        client, secret = self.settings.client_id, self.settings.client_secret
        headers = {"content-type": "application/x-www-form-urlencoded"}
        form = {
            "grant_type": "authorization_code",
            "code": code,
            "redirect_uri": attempt.redirect_uri,
            "code_verifier": attempt.verifier,
        }
        if secret and "client_secret_basic" in metadata.token_endpoint_auth_methods_supported:
            pair = f"{quote(client, safe='')}:{quote(secret, safe='')}"
            headers["authorization"] = f"Basic {base64.b64encode(pair.encode()).decode()}"
        else:
            form |= {"client_id": client} | ({"client_secret": secret} if secret else {})
        status, tokens = await self._fetch(metadata.token_endpoint, headers, urlencode(form).encode())
        if status != 200:
            log.warning("The identity provider refused a code with %d: %.80r", status, tokens.get("error"))
            message = "The identity provider did not accept this sign-in. The gateway's log has the cause."
            raise Refusal(401, "invalid_token", message)
        return tokens

    async def _completed(self, metadata: Metadata, claims: Claims, access_token: str) -> Claims:
        """Some providers tell the address or the groups only at their userinfo endpoint."""
        groups = self.settings.groups_claim
        if not metadata.userinfo_endpoint or {"email", "email_verified", groups} <= claims.keys():
            return claims
        _, info = await self._fetch(metadata.userinfo_endpoint, {"authorization": f"Bearer {access_token}"})
        if info.get("sub") != claims["sub"]:
            return claims
        # An address and its verification must come from the same place.
        source = claims if {"email", "email_verified"} <= claims.keys() else info
        address = {name: source.get(name) for name in ("email", "email_verified")}
        return {groups: info.get(groups)} | claims | address

    async def _claims(self, token: str) -> Claims:
        published = await self.published()
        try:
            try:
                claims = jwt.decode(token, published.keys, registry=_REGISTRY).claims
            except (InvalidKeyIdError, BadSignatureError):  # the provider may have a new key
                published = await self.published(again=True)
                claims = jwt.decode(token, published.keys, registry=_REGISTRY).claims
            jwt.JWTClaimsRegistry(
                leeway=LEEWAY_SECONDS,
                iss={"essential": True, "value": published.metadata.issuer},
                aud={"essential": True, "value": self.settings.client_id},
                exp={"essential": True},
                sub={"essential": True},
            ).validate(claims)
        except ClaimError as error:
            causes = {
                "exp": "it has expired, or names no expiry",
                "aud": "its audience is not `oidc.client_id`",
            }
            raise _invalid(
                causes.get(error.claim, f"its claim `{error.claim}` is missing or wrong")
            ) from error
        except (JoseError, ValueError, TypeError, RecursionError) as error:
            raise _invalid("it does not bear the identity provider's signature") from error
        if "xms_edov" in claims:  # Entra ID's name for it
            claims.setdefault("email_verified", claims["xms_edov"])
        return claims

    def _person(self, claims: Claims) -> Person:
        email, groups = claims.get("email"), claims.get(self.settings.groups_claim)
        is_address = isinstance(email, str) and email.count("@") == 1 and email.isprintable()
        is_verified = is_address and claims.get("email_verified") in (True, "true")
        if claims["iss"] == GOOGLE and not (claims.get("hd") or str(email).endswith(GOOGLES_OWN)):
            is_verified = False  # a private account stays verified after its holder has lost the mailbox
        listed = groups if isinstance(groups, list) else [groups]  # a lone group may come without a list
        names = frozenset(each for each in listed if isinstance(each, str))
        is_elsewhere = claims.get("hasgroups") or field(claims, "_claim_names", self.settings.groups_claim)
        return Person(claims["sub"], email if is_verified else None, names, bool(is_elsewhere and not names))

    async def _read(self) -> Published | None:
        issuer = self.settings.issuer.rstrip("/")
        try:
            metadata = msgspec.convert(
                await self._get(f"{issuer}/.well-known/openid-configuration"), Metadata
            )
            if metadata.issuer.rstrip("/") != issuer:
                raise ValueError(f"it calls itself {metadata.issuer!r}, which is not `oidc.issuer`.")
            listed = (await self._get(metadata.jwks_uri))["keys"]
            keys = KeySet.import_key_set(KeySetSerialization(keys=listed))
        except (UpstreamFailure, JoseError, ValueError, KeyError, TypeError) as error:
            log.warning("The identity provider's keys cannot be read: %s", error)
            self._retry_at = time.monotonic() + RETRY_SECONDS
            return None
        self._published = Published(metadata, keys, time.monotonic())
        return self._published

    async def _get(self, url: str) -> Claims:
        status, found = await self._fetch(url, {})
        if status != 200:
            raise ValueError(f"{url} answered with {status}.")
        return found

    async def _fetch(
        self, url: str, headers: dict[str, str], body: bytes | None = None
    ) -> tuple[int, Claims]:
        if not is_protected(url):
            raise UpstreamFailure(502, "upstream_broken", "`oidc` names an endpoint without https://.")
        request = Outgoing("POST" if body else "GET", url, headers | {"accept": "application/json"}, body)
        async with self._upstreams.send(request, "oidc", TIMEOUT_SECONDS) as reply:
            if reply.status >= 500:
                raise UpstreamFailure(502, "upstream_broken", f"`oidc` answered with {reply.status}.")
            return reply.status, reply_object(await reply.whole()) or {}


def _invalid(reason: str) -> Refusal:
    return Refusal(401, "invalid_token", f"This token is refused: {reason}.")


def _unavailable() -> Refusal:
    message = "The identity provider is not available. The gateway's log has the cause."
    return Refusal(503, "oidc_unavailable", message, retry_after=RETRY_SECONDS)
