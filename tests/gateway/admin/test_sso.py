"""Tokens and sign-ins, against a provider that is strict about PKCE and can be made to misbehave."""

import asyncio
import base64
import hashlib
import json
import re
import time
from urllib.parse import unquote

import aiohttp
import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer
from click.testing import CliRunner
from joserfc import jwt
from joserfc.jwk import ECKey, KeySet, OctKey, OKPKey
from yarl import URL

from sluiceway.cli.main import main
from sluiceway.gateway.app.config import load_config
from sluiceway.gateway.sso.failures import MOST_FAILURES
from sluiceway.store.errors import SluicewayError
from tests.support.site import ADMIN_TOKEN, eventually

SECRET = "s3cr+t/%:"
PEOPLE = [
    {"group": "leads", "approver": True, "console": True},
    {"email": "*@kiosk.example", "console": True},
]


def new_key(name):
    return ECKey.generate_key("P-256", {"kid": name})


class Provider:
    def __init__(self):
        self.key, self.is_down, self.key_reads = new_key("first"), False, 0
        self.metadata, self.userinfo, self.codes = {}, None, {}

    def token(self, key=None, alg="ES256", **claims):
        usual = {"iss": self.url + "/", "aud": "gateway", "sub": "u1", "exp": int(time.time()) + 600}
        usual |= {"email": "ada@corp.example", "email_verified": True, "groups": ["leads"]}
        claims = {name: value for name, value in (usual | claims).items() if value is not None}
        key = key or self.key
        return jwt.encode({"alg": alg, "kid": key.kid}, claims, key, algorithms=[alg])

    async def serve(self, request):
        if self.is_down:
            return web.Response(status=503)
        if request.path == "/keys":
            self.key_reads += 1
            return web.json_response(KeySet([self.key]).as_dict())
        if request.path == "/userinfo":
            return web.json_response(self.userinfo) if self.userinfo else web.Response(status=401)
        if request.path == "/token":
            return self._redeem(await request.post(), request.headers.get("authorization"))
        assert request.path == "/.well-known/openid-configuration"
        paths = {"issuer": "", "jwks_uri": "keys", "userinfo_endpoint": "userinfo"}
        paths |= {"authorization_endpoint": "authorize?policy=staff", "token_endpoint": "token"}
        return web.json_response({name: f"{self.url}/{path}" for name, path in paths.items()} | self.metadata)

    def _redeem(self, form, basic):
        asked, claims = self.codes.pop(form["code"], ({}, {}))
        if "token_endpoint_auth_methods_supported" in self.metadata:
            client = [form.get("client_id"), form.get("client_secret")]
        else:
            client = [unquote(each) for each in base64.b64decode(basic[6:]).decode().split(":")]
        proof = base64.urlsafe_b64encode(hashlib.sha256(form["code_verifier"].encode()).digest()).decode()
        wanted = asked.get("code_challenge"), asked.get("redirect_uri"), ["gateway", SECRET]
        if (proof.rstrip("="), form["redirect_uri"], client) != wanted:
            return web.json_response({"error": "invalid_grant"}, status=400)
        token = self.token(**{"nonce": asked["nonce"]} | claims)
        return web.json_response({"id_token": token, "access_token": "opaque"})


class Browser:
    def __init__(self, site, provider, http):
        self.site, self.provider, self.http = site, provider, http

    async def begin(self, page="/console/runs", **claims):
        """The address to which the provider sends this person back."""
        start = URL(self.site.url + "/console/sso").with_query(next=page)
        async with self.http.get(start, allow_redirects=False) as reply:
            asked = URL(reply.headers["location"]).query
        assert (asked["policy"], asked["code_challenge_method"]) == ("staff", "S256")
        self.provider.codes[code := asked["state"][::-1]] = asked, claims
        return URL(asked["redirect_uri"]).with_query(code=code, state=asked["state"])

    async def open(self, address):
        async with self.http.get(URL(self.site.url).join(URL(address))) as reply:
            self.url, self.html = reply.url, await reply.text()
            return reply.status

    async def sign_in(self, **claims):
        return await self.open(await self.begin(**claims))


@pytest.fixture
async def provider(site):
    provider, app = Provider(), web.Application()
    app.router.add_route("*", "/{path:.*}", provider.serve)
    async with TestServer(app, host="127.0.0.1") as server:
        provider.url = str(server.make_url("")).rstrip("/")
        oidc = {"issuer": provider.url, "client_id": "gateway", "client_secret": SECRET}
        site.configure(oidc=oidc | {"admins": [{"group": "platform"}]})
        yield provider


@pytest.fixture
async def office(provider, desk):
    await grant(desk, "acme", PEOPLE)
    return desk


@pytest.fixture
async def browser(office, provider):
    async with aiohttp.ClientSession(cookie_jar=aiohttp.CookieJar(unsafe=True)) as http:
        yield Browser(office, provider, http)


async def grant(site, tenant, people):
    site.console_policy(tenant, people=people)
    await eventually(lambda: len(site.gateway.authority.policy(tenant).people) == len(people))


async def status(site, token, path="/v1/approvals"):
    return (await site.request("GET", path, key=token)).status


async def test_a_token_approves_for_its_own_tenant_alone_and_the_audit_log_names_the_person(office, provider):
    await office.run("refund A1")
    [theirs] = (await office.run("refund G1", "globex"))["approvals"]
    token = provider.token()
    [own] = (await office.request("GET", "/v1/approvals", key=token)).json["data"]

    async def approve(approval, key):
        return (
            await office.request("POST", f"/v1/approvals/{approval['id']}", {"approve": True}, key=key)
        ).status

    assert await approve(theirs, token) == 404
    assert await status(office, token, "/v1/approvals?tenant=globex") == 403
    assert await approve(own, provider.token(groups=[], email="bo@kiosk.example")) == 403
    assert await approve(own, token) == 200
    assert await office.sql("SELECT key FROM audit WHERE action = 'approved'") == [
        {"key": "ada@corp.example"}
    ]
    assert (await office.chat(key=token)).status == 401
    assert await status(office, token, "/admin/v1/tenants") == 403


async def test_an_admin_is_named_in_a_change_and_never_by_an_unverified_address(office, provider):
    token = provider.token(groups=["platform"], email_verified=None)
    made = await office.request("PUT", "/admin/v1/tenants/initech", {"people": [PEOPLE[0]]}, key=token)
    assert made.status == 201
    assert await office.sql("SELECT DISTINCT key FROM audit WHERE tenant = 'initech'") == [{"key": "oidc:u1"}]
    assert await status(office, provider.token()) == 400
    assert await status(office, provider.token(), "/v1/approvals?tenant=initech") == 200


async def test_wrong_tokens_are_refused(office, provider):
    now, payload = int(time.time()), provider.token().split(".")[1]

    def unsigned(header):
        return f"{base64.urlsafe_b64encode(json.dumps(header).encode()).decode().rstrip('=')}.{payload}."

    wrong = {
        "another key": provider.token(new_key("first")),
        "an unknown key": provider.token(new_key("other")),
        "a shared secret": provider.token(OctKey.generate_key(256, {"kid": "first"}), "HS256"),
        "no algorithm": unsigned({"alg": "none", "kid": "first"}),
        "another kind of key": unsigned({"alg": "RS256", "kid": "first"}),
        "an odd header": unsigned({"alg": ["ES256"], "kid": {}, "crit": 1}),
        "no token": "eyJ.x.y",
        "issuer": provider.token(iss=provider.url + "/other"),
        "audience": provider.token(aud="gateway-2"),
        "expired": provider.token(exp=now - 60),
        "early": provider.token(nbf=now + 600),
        **{f"no {claim}": provider.token(**{claim: None}) for claim in ("iss", "aud", "exp", "sub")},
    }
    assert {name: await status(office, token) for name, token in wrong.items()} == dict.fromkeys(wrong, 401)
    assert await status(office, provider.token(aud=["other", "gateway"], iat=now + 10, groups="leads")) == 200


async def test_only_a_verified_address_in_the_domain_counts(office, provider):
    async def sees(email, verified=True):
        token = provider.token(groups=None, email=email, email_verified=verified)
        return await status(office, token, "/console/approvals") == 200

    assert await sees("Bo@KIOSK.example")
    assert await sees("bo@kiosk.example", "true")
    for unverified in (False, "false", None):
        assert not await sees("bo@kiosk.example", unverified)
    for other in ("bo@kiosk.example.org", "bo@x.example@kiosk.example", "bo@\u212aiosk.example"):
        assert not await sees(other)


async def test_google_vouches_only_for_addresses_that_it_hosts(office, provider, monkeypatch):
    monkeypatch.setattr("sluiceway.gateway.sso.provider.GOOGLE", provider.url + "/")
    for domain, expected in (("kiosk.example", 200), (None, 401)):
        token = provider.token(groups=None, email="bo@kiosk.example", hd=domain)
        assert await status(office, token, "/console/approvals") == expected


async def test_entra_id_vouches_for_an_address_in_a_claim_of_its_own(browser, provider):
    provider.userinfo = {"sub": "u1", "email": "bo@kiosk.example"}
    claims = {"groups": None, "email": "bo@kiosk.example", "email_verified": None}
    assert await browser.sign_in(**claims, xms_edov=False) == 403
    assert await browser.sign_in(**claims, xms_edov=True) == 200


async def test_keys_rotate_and_wrong_tokens_neither_flood_the_provider_nor_lock_people_out(office, provider):
    old = provider.token()
    assert await status(office, old) == 200
    provider.key = new_key("second")
    assert await status(office, provider.token()) == 200
    statuses = [await status(office, old) for _ in range(MOST_FAILURES + 1)]
    assert statuses == [401] * MOST_FAILURES + [429]
    assert provider.key_reads < 6
    assert await status(office, provider.token()) == 200


@pytest.mark.filterwarnings("ignore:EdDSA is deprecated")
async def test_an_edwards_signature_passes_under_either_of_its_names(office, provider):
    provider.key = OKPKey.generate_key("Ed25519", {"kid": "edwards"})
    assert [await status(office, provider.token(alg=name)) for name in ("Ed25519", "EdDSA")] == [200, 200]


async def test_guesses_at_the_form_are_limited_for_a_while(desk, monkeypatch):
    visitor = desk.visitor()
    for _ in range(MOST_FAILURES):
        assert (await visitor.post("/console/login", credential="guess")).status == 401
    refused = await visitor.post("/console/login", credential="guess")
    assert (refused.status, "retry-after" in refused.headers) == (429, True)
    assert (await visitor.get("/console/login?token=guess")).status == 429
    await desk.signed_in("acme-lead")  # behind a proxy, everybody has the guesser's address
    assert (await desk.visitor().get(f"/console/login?token={ADMIN_TOKEN}")).status == 303
    assert (await desk.chat()).status == 200
    monkeypatch.setattr("sluiceway.gateway.sso.failures.WINDOW_SECONDS", 0)
    assert (await visitor.post("/console/login", credential="guess")).status == 401


@pytest.mark.parametrize("guessed_at", ["/admin/v1/tenants", "/metrics", "/console/costs.csv"])
async def test_past_the_limit_no_route_tells_a_short_token_from_a_guess(site, guessed_at, monkeypatch):
    site.configure(admin_token="sk-1234", metrics_token="m" * 32)
    await site.start()
    for _ in range(MOST_FAILURES + 1):  # the right one is never counted
        assert await status(site, "sk-1234", "/admin/v1/tenants") == 200
    assert 429 not in [await status(site, f"sk-{n}", guessed_at) for n in range(MOST_FAILURES)]

    for token in "sk-1234", "sk-1235":
        for path in "/admin/v1/tenants", "/metrics", "/console/costs.csv", f"/console/login?token={token}":
            assert await status(site, token, path) == 429
        async with site.http.post(f"{site.url}/console/login", data={"credential": token}) as reply:
            assert reply.status == 429
    assert await status(site, "m" * 32, "/metrics") == (await site.chat()).status == 200
    monkeypatch.setattr("sluiceway.gateway.sso.failures.WINDOW_SECONDS", 0)
    assert await status(site, "sk-1234", "/admin/v1/tenants") == 200


async def test_while_the_provider_is_down_people_are_refused_and_calls_go_on(browser, provider, monkeypatch):
    office = browser.site
    assert await browser.sign_in() == 200
    monkeypatch.setattr("sluiceway.gateway.sso.provider.RETRY_SECONDS", 0)
    back, provider.is_down = await browser.begin(), True
    assert await browser.open(back) == 503
    monkeypatch.setattr("sluiceway.gateway.sso.provider.KEYS_SECONDS", 0)
    assert [await status(office, provider.token()), await browser.open("/console")] == [503, 503]
    assert (await office.chat()).status == await status(office, "acme-ops") == 200
    assert await status(office, ADMIN_TOKEN, "/admin/v1/tenants") == 200
    provider.is_down = False
    assert await status(office, provider.token()) == 200


async def test_a_provider_that_gives_another_issuer_is_not_trusted(office, provider):
    provider.metadata = {"issuer": provider.url + "/other"}
    assert await status(office, provider.token(iss=provider.url + "/other")) == 503


async def test_a_sign_in_needs_its_own_state_nonce_and_code(browser):
    first, second = await browser.begin(), await browser.begin()
    assert (await browser.site.visitor().get(first.path_qs)).status == 401
    assert await browser.open(first.update_query(state="other")) == 401
    assert await browser.open(first.update_query(code=second.query["code"])) == 401
    assert await browser.sign_in(nonce="other") == await browser.sign_in(nonce=None) == 401
    assert await browser.sign_in(groups=[]) == 403
    assert await browser.open("/console") == 401
    assert await browser.open(first) == 200  # from a tab that was opened before all the others
    assert browser.url.path == "/console/runs"
    assert await browser.open(first) == 401
    assert await browser.open(await browser.begin("//127.0.0.1:1/console")) == 200
    assert browser.url == URL(browser.site.url + "/console")


async def test_sign_ins_as_real_providers_make_them(browser, provider):
    provider.metadata = {"token_endpoint_auth_methods_supported": ["client_secret_post"]}
    assert await browser.sign_in(groups=[f"group-{n:032}" for n in range(500)] + ["leads"]) == 200
    assert max(len(each.value) for each in browser.http.cookie_jar) < 1000
    assert await browser.sign_in(email=None, email_verified=None) == 200  # userinfo answers 401
    provider.userinfo = {"sub": "u1", "groups": ["leads"], "email": "cy@corp.example", "email_verified": True}
    assert await browser.sign_in(groups=None, email="bo@kiosk.example", email_verified=None) == 200
    assert "cy@corp.example" in browser.html
    assert await browser.sign_in(groups=None, sub="u2") == 403


async def test_a_session_has_the_rights_that_each_tenant_gives_now(browser):
    office = browser.site
    run = await office.run("refund G1", "globex")
    assert await browser.sign_in() == 200
    assert await browser.open("/console/runs?tenant=globex") == 404
    await grant(office, "globex", [{"group": "leads", "console": True}])
    assert await browser.open(page := f"/console/run?tenant=globex&id={run['id']}") == 200
    form = {"csrf": re.search(r'name="csrf" value="(.+?)"', browser.html)[1], "expected": "refunds"}
    assert (await browser.http.post(office.url + page, data=form)).status == 200
    assert await office.sql("SELECT key FROM audit WHERE action = 'labelled'") == [
        {"key": "ada@corp.example"}
    ]
    form |= {"tenant": "globex", "run": run["id"], "id": run["approvals"][0]["id"], "verdict": "approved"}
    for query, refusal in (("", 404), ("?tenant=globex", 403)):
        assert (
            await browser.http.post(f"{office.url}/console/approvals{query}", data=form)
        ).status == refusal

    await grant(office, "globex", [])
    assert await browser.open(page) == 404
    (office.folder / "policies" / "acme.yaml").write_text("tenant: acme\nmistake: 1\n")
    await eventually(lambda: not office.gateway.authority.policy("acme").people)
    assert await browser.open("/console") == 401


@pytest.mark.parametrize(
    ("oidc", "problem"),
    [
        ({"issuer": "http://login.example.com"}, "must start with https://"),
        ({"admins": [{}]}, "either `group` or `email`"),
        ({"admins": [{"group": "a", "email": "a@b.example"}]}, "and not both"),
        ({"admins": [{"email": "*corp.example"}]}, "must have one @"),
    ],
)
async def test_a_config_that_would_let_too_many_in_is_refused(site, oidc, problem):
    site.configure(oidc={"issuer": "https://login.example.com", "client_id": "gateway"} | oidc)
    with pytest.raises(SluicewayError, match=problem):
        load_config(site.config_path)


async def test_a_script_must_name_one_of_several_tenants_and_a_refused_person_is_audited(office, provider):
    for tenant in "acme", "globex":
        await grant(office, tenant, [{"group": "finance", "console": True}])
    token = provider.token(groups=["finance"])

    reports = [await status(office, token, f"/console/costs.csv{query}") for query in ("", "?tenant=acme")]

    assert (reports, await status(office, token, "/v1/approvals?tenant=globex")) == ([400, 200], 403)
    denied = await office.sql("SELECT tenant, rule FROM audit WHERE action = 'denied'")
    assert denied == [{"tenant": "globex", "rule": "people.approver"}]


async def test_the_approvals_command_names_one_of_several_tenants(office, provider):
    await grant(office, "globex", [{"group": "finance", "approver": True}])
    await grant(office, "acme", [{"group": "finance", "approver": True}])

    async def run(key, *arguments):
        words, environment = ["approvals", "--url", office.url, *arguments], {"SLUICEWAY_KEY": key}
        return (await asyncio.to_thread(CliRunner().invoke, main, words, env=environment)).output

    token = provider.token(groups=["finance"])
    assert "several tenants" in await run(token)
    assert "Nothing is waiting" in await run(token, "--tenant", "acme")
    assert "No such" in await run(token, "--tenant", "acme", "approve", "apr_1")
    assert "belongs to `acme`" in await run("acme-ops", "--tenant", "globex")


@pytest.mark.parametrize("overage", [{"_claim_names": {"groups": "src1"}}, {"hasgroups": True}, {}])
async def test_somebody_in_too_many_groups_for_a_token_is_told_so(office, provider, browser, overage):
    assert await browser.sign_in(groups=None, **overage) == 403
    assert ("left the groups out" in browser.html) == bool(overage)
    for path in "/v1/approvals", "/admin/v1/tenants":
        reply = await office.request("GET", path, key=provider.token(groups=None, **overage))
        assert (reply.status, b"left the groups out" in reply.raw) == (403, bool(overage))
