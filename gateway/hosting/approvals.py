"""The routes of the approvals inbox."""

from urllib.parse import parse_qsl

from sluiceway.gateway.approvals.inbox import Inbox
from sluiceway.gateway.hosting.runs import LISTED, Decision, body_of, decide_on_run
from sluiceway.gateway.http.routing import route
from sluiceway.gateway.http.wire import Http
from sluiceway.gateway.sso.sign_on import SignOn
from sluiceway.graph.runtime import Runtime
from sluiceway.policy.identity import Caller
from sluiceway.store.errors import bad_request


@route("/v1/approvals", "GET")
async def all_approvals(http: Http, inbox: Inbox, sign_on: SignOn) -> None:
    """Lists the 100 oldest things that wait for this approver, from graphs and held tool calls.

    `?offset=100` lists the next 100.
    """
    caller, offset = await _approver(http, sign_on), dict(parse_qsl(http.query)).get("offset", "0")
    if not (offset.isascii() and offset.isdigit() and len(offset) <= 4):
        raise bad_request("`offset` must be a whole number up to 9999.")
    await http.reply({"data": (await inbox.waiting(caller, int(offset) + LISTED))[int(offset) :]})


@route("/v1/approvals/{approval:str}", "GET", "POST")
async def one_approval(http: Http, inbox: Inbox, runtime: Runtime, sign_on: SignOn) -> None:
    """Decides an approval, or says what has become of a held tool call.

    - `POST` with `{approve: true}` or `{approve: false, answer?}` needs an approver's key or OIDC token.
      For a held call it returns `{id, run_id, status}`. For a graph's pause it does what the run's own
      route does. The app or the model reads `answer`, so it may reach the customer.
    - `GET` returns the same three fields of a held call, also to the key whose call it is.
    """
    caller, approval = await _approver(http, sign_on), http.scope["path_params"]["approval"]
    run = await inbox.graph_run_of(caller, approval)
    if http.method == "GET":
        await http.reply(await inbox.status_of_held(caller, approval))
    elif run:
        await decide_on_run(http, runtime, caller, run, approval)
    else:
        given = await body_of(http, Decision)
        await http.reply(await inbox.decide_held(caller, approval, given.approve, given.answer))


async def _approver(http: Http, sign_on: SignOn) -> Caller:
    caller = await sign_on.key_or_approver(http)
    if dict(parse_qsl(http.query)).get("tenant", caller.tenant) != caller.tenant:
        raise bad_request(f"This key belongs to `{caller.tenant}`, and not to the tenant that was named.")
    return caller


ROUTES = [all_approvals, one_approval]
