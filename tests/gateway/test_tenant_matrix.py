"""Every route, tried by a second tenant with the first one's ids. A new route needs a row here."""

import contextlib
import re
from types import SimpleNamespace
from urllib.parse import urlencode

import msgspec

from sluiceway.gateway.admin.api.routes import ROUTES as ADMIN_ROUTES
from sluiceway.gateway.app.routes import litestar_app
from sluiceway.gateway.llm.endpoints.table import ENDPOINTS
from tests.support.a2a_agents import V1, Town, task_of
from tests.support.site import EVERYTHING, HELLO, key_entry
from tests.support.upstream import Say

SECRET = "marzipan"
MEMBERS = {"refunds": {"description": "Money back", "model": "fast", "approval": True}}
NO_TENANT_DATA = {
    *("POST /v1/images/generations", "POST /v1/images/variations", "POST /v1/audio/translations"),
    *("POST /v1/moderations", "POST /v1/rerank", "POST /v1/files"),
    *(
        "POST /v1/completions",
        "POST /v1/embeddings",
        "GET /v1/models",
        "GET /v1/models/{name:path}",
        "GET /a2a",
    ),
    *("GET /healthz", "HEAD /healthz", "GET /readyz", "HEAD /readyz", "GET /console/assets/{name:str}"),
    *("GET /console/login", "POST /console/login", "POST /console/logout", "GET /console/{rest:path}"),
    *("GET /console/sso", "GET /console/sso/callback"),
}
ADMIN_ONLY = {f"{each.opt['methods'][0]} {path}" for each in ADMIN_ROUTES for path in each.paths}
"""admin/test_tenants.py tries a tenant's keys on each of these."""
EDITOR = {
    *(f"GET /console/graph/{page}" for page in ("versions", "edit", "export")),
    *(f"POST /console/graph/{form}" for form in ("edit", "score", "share")),
}
"""They are for admins too, and admin/test_versions.py tries a tenant's keys on each."""
IDS_IN_HEADERS = {f"{method} /mcp/{{rest:path}}" for method in ("GET", "POST", "DELETE")}
"""mcp/test_tenants.py tries these in the same way."""


def packed(value):
    return msgspec.msgpack.encode(value)


def rows(it):
    """By route, the requests that present the ids in `it`: a path and a body each."""
    message = {"messageId": "m", "role": "ROLE_USER", "parts": [{"text": "Hi"}]}
    thread = {"namespace": "langgraph", "thread": it.thread}
    write = {"task": "t", "task_path": "", "index": 0, "channel": "c", "value": ("bytes", b"intruder")}
    item = {"namespace": ["notes"], "key": it.key}
    in_console = [f"/console/run?tenant={tenant}&id={it.run}" for tenant in (it.tenant, "globex")]
    verdicts = [
        {"tenant": tenant, "run": it.run, "id": approval, "verdict": "approved"}
        for approval in (it.approval, it.held)
        for tenant in (it.tenant, "globex")
    ]

    def rpc(agent, method, **params):
        return f"/a2a/{agent}", {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}

    def pages(path):
        return [(path, None), (f"{path}?tenant={it.tenant}", None)]

    def file(kind, **holder):
        return {"model": "fast", "messages": [{"role": "user", "content": [{"type": kind, **holder}]}]}

    tasks = [("help", it.task), ("support", it.run)]
    return {
        "POST /v1/chat/completions": [("/v1/chat/completions", file("file", file={"file_id": it.item}))],
        "POST /v1/messages": [("/v1/messages", file("document", source={"file_id": it.item}))],
        "POST /v1/messages/count_tokens": [
            ("/v1/messages/count_tokens", file("document", source={"file_id": it.item}))
        ],
        **{
            f"POST {path}": [(path, {"model": "fast", "previous_response_id": it.response})]
            for path in ("/v1/responses/compact", "/v1/responses/input_tokens")
        },
        "POST /v1/responses": [
            *(
                ("/v1/responses", {"model": model, "input": "Hi", "previous_response_id": made})
                for model in ("fast", "graph/support")
                for made in (it.response, it.graph_response)
            ),
            ("/v1/responses", {"model": "fast", "input": [{"id": it.item}]}),
        ],
        **{
            f"{method} /v1/responses/{{response_id:str}}": [(f"/v1/responses/{it.response}", None)]
            for method in ("GET", "DELETE")
        },
        **{
            f"{row.method} /v1{row.path.replace('}', ':str}')}": [
                ("/v1" + row.path.format(id=it.response, item=it.item), {} if row.body else None)
            ]
            for row in ENDPOINTS
            if "{id}" in row.path
        },
        "POST /v1/batches": [("/v1/batches", {"input_file_id": it.item})],
        "POST /v1/messages/batches": [
            (
                "/v1/messages/batches",
                {"requests": [{"custom_id": "1", "params": file("document", source={"file_id": it.item})}]},
            )
        ],
        "POST /v1/conversations": [("/v1/conversations", {"items": [{"id": it.item}]})],
        "POST /v1/images/edits": [("/v1/images/edits", {"model": "fast", "images": [{"file_id": it.item}]})],
        "POST /v1/audio/speech": [("/v1/audio/speech", {"model": "fast", "voice": {"id": it.item}})],
        "POST /v1/audio/transcriptions": [
            ("/v1/audio/transcriptions", {"model": "fast", "file_id": it.item})
        ],
        **{
            f"GET {path}": [(f"{path}?{cursor}={it.item}", None)]
            for path, cursor in (
                ("/v1/files", "after"),
                ("/v1/batches", "after"),
                ("/v1/messages/batches", "after_id"),
            )
        },
        "POST /v1/responses/{response_id:str}/cancel": [(f"/v1/responses/{it.response}/cancel", None)],
        "GET /v1/runs": [("/v1/runs?status=waiting", None)],
        "GET /v1/runs/{rest:path}": [
            (f"/v1/runs/{it.run}{query}", None) for query in ("", "?wait=true", "?stream=true")
        ],
        "POST /v1/runs/{rest:path}": [
            (f"/v1/runs/{it.run}/approvals/{it.approval}", {"approve": True}),
            (f"/v1/runs/{it.run}/cancel", None),
        ],
        "GET /v1/approvals": [("/v1/approvals", None)],
        **{
            f"{method} /v1/approvals/{{approval:str}}": [
                (f"/v1/approvals/{each}", {"approve": True}) for each in (it.approval, it.held)
            ]
            for method in ("GET", "POST")
        },
        "GET /v1/threads/{rest:path}": [
            (f"/v1/threads/{it.thread}{query}", None) for query in ("", "?graph=support")
        ],
        "POST /v1/threads/{rest:path}": [
            (f"/v1/threads/{it.thread}/messages", {"role": "user", "content": "Hi"})
        ],
        "POST /v1/feedback": [("/v1/feedback", {"run": it.run, "expected": ["refunds"]})],
        "GET /v1/state/{address:path}": [(f"/v1/state/orders/{it.key}", None), ("/v1/state/orders", None)],
        "DELETE /v1/state/{address:path}": [(f"/v1/state/orders/{it.key}", None)],
        "GET /v1/whoami": [(f"/v1/whoami?tenant={it.tenant}", None)],
        "GET /metrics": [("/metrics", None)],
        "GET /a2a/{rest:path}": [
            (f"/a2a/{agent}/tasks{tail}", None) for agent, task in tasks for tail in ("", f"/{task}")
        ],
        "POST /a2a/{rest:path}": [
            *(
                rpc(agent, method, id=task)
                for agent, task in tasks
                for method in ("GetTask", "CancelTask", "SubscribeToTask")
            ),
            *(rpc(agent, "SendMessage", message=message | {"taskId": task}) for agent, task in tasks),
        ],
        "DELETE /a2a/{rest:path}": [(f"/a2a/help/tasks/{it.task}/pushNotificationConfigs/c", None)],
        "POST /v1/langgraph/find": [
            ("/v1/langgraph/find", packed(thread | each)) for each in ({}, {"thread": None})
        ],
        "POST /v1/langgraph/store": [
            ("/v1/langgraph/store", packed([item | {"type": "GetItem"}])),
            (
                "/v1/langgraph/store",
                packed([{"type": "SearchItems", "prefix": ["notes"], "filter": {}, "limit": 9, "offset": 0}]),
            ),
            ("/v1/langgraph/store", packed([item | {"type": "PutItem", "value": None}])),
        ],
        **{
            f"GET /console{page}": pages(f"/console{page}")
            for page in (
                "",
                "/costs.csv",
                "/runs",
                "/approvals",
                "/routing",
                "/denials",
                "/waste",
                "/users",
                "/scores",
                "/graphs",
            )
        },
        "GET /console/graph": [
            (f"/console/graph?name=support&tenant={it.tenant}", None),
            ("/console/graph?name=support", None),
        ],
        "GET /console/app": pages("/console/app"),
        "GET /console/denial": [(f"/console/denial?seq={it.denial.replace('zz', '9999')}", None)],
        "GET /console/run": [(path, None) for path in in_console],
        "POST /console/run": [
            (path, urlencode({"expected": "x", "csrf": it.csrf}).encode()) for path in in_console
        ],
        "POST /console/approvals": [
            ("/console/approvals", urlencode(each | {"csrf": it.csrf}).encode()) for each in verdicts
        ],
        # These make something of the second tenant's own under the same name, so they come last.
        "POST /v1/langgraph/put": [("/v1/langgraph/put", checkpoint(it.thread, b"intruder"))],
        "POST /v1/langgraph/writes": [
            ("/v1/langgraph/writes", packed(thread | {"subgraph": "", "checkpoint": "1", "writes": [write]}))
        ],
        "POST /v1/langgraph/path": [("/v1/langgraph/path", packed({"nodes": ["intruder"]}))],
        "POST /v1/langgraph/delete": [("/v1/langgraph/delete", packed(thread))],
        "PUT /v1/state/{address:path}": [(f"/v1/state/orders/{it.key}", "intruder")],
        "POST /v1/runs": [("/v1/runs", {"graph": "support", "input": "Hi", "thread": it.thread})],
    }


def checkpoint(thread, content):
    blobs = {"body": ("bytes", content), "metadata": ("bytes", b"")}
    saved = {"thread": thread, "subgraph": "", "id": "1", "parent": None, "versions": {}} | blobs
    return packed({"namespace": "langgraph", "checkpoint": saved, "values": {}})


async def make_acmes_things(site, town):
    site.upstream.script(Say(SECRET), Say(SECRET), Say(tools=[("refunds", {"task": SECRET})]))
    response = (
        await site.request("POST", "/v1/responses", {"model": "fast", "input": SECRET}, agent=SECRET)
    ).json
    of_graph = (await site.request("POST", "/v1/responses", {"model": "graph/support", "input": SECRET})).json
    run = (await site.request("POST", "/v1/runs", {"graph": "support", "input": SECRET, "thread": "t1"})).json
    note = {"type": "PutItem", "namespace": ["notes"], "key": "k1", "value": f'{{"a": "{SECRET}"}}'}
    made = [
        await site.request("PUT", "/v1/state/orders/k1", SECRET),
        await site.request("POST", "/v1/langgraph/put", checkpoint("t1", SECRET.encode())),
        await site.request("POST", "/v1/langgraph/store", packed([note])),
    ]
    assert [reply.status for reply in made] == [200] * 3
    assert (await site.chat(body={"model": SECRET, "messages": HELLO})).status == 403
    site.upstream.script(Say(tools=[("pay", {"to": SECRET})]))
    return {
        "tenant": "acme",
        "held": (await site.chat()).json["error"]["approvals"][0],
        "response": response["id"],
        "item": response["output"][0]["id"],
        "graph_response": of_graph["id"],
        "run": run["id"],
        "approval": run["approvals"][0]["id"],
        "task": task_of(await town.send("help", SECRET))["id"],
        "denial": str((await site.sql("SELECT seq FROM audit WHERE action = 'denied'"))[0]["seq"]),
        "thread": "t1",
        "key": "k1",
    }


async def what_acme_has(site, ids):
    replies = [
        await site.request("GET", f"/v1/runs/{ids['run']}"),
        await site.request("GET", "/v1/approvals", key="acme-ops"),
        await site.request("GET", "/v1/threads/t1"),
        await site.request("GET", "/v1/state/orders/k1"),
        await site.request("GET", f"/a2a/help/tasks/{ids['task']}", headers=V1),
        await site.request("POST", "/v1/langgraph/find", packed({"namespace": "langgraph", "thread": "t1"})),
        await site.request(
            "POST", "/v1/langgraph/store", packed([{"type": "GetItem", "namespace": ["notes"], "key": "k1"}])
        ),
    ]
    assert all(SECRET.encode() in reply.raw for reply in replies)
    return [reply.raw for reply in replies], await site.sql("FROM label_updates")


async def sign_in(site):
    form = {"credential": "globex-all"}
    async with site.http.post(f"{site.url}/console/login", data=form, allow_redirects=False) as reply:
        cookie = {"cookie": reply.headers["set-cookie"].split(";")[0]}
    page = await site.request("GET", "/console/runs", key=None, headers=cookie)
    return cookie, re.search(r'name="csrf" value="([^"]+)"', page.raw.decode())[1]


async def test_no_route_tells_another_tenants_id_from_an_invented_one(site, upstream):
    async with contextlib.AsyncExitStack() as stack:
        town = Town(site, stack)
        agent = await town.agent("help")
        site.configure(graphs={"support": {"supervisor": {"model": "fast", "members": MEMBERS}}})
        held = {"tools": {"pay": {"approval": True}}, "approval_wait": 0}
        site.policy("acme", allow=EVERYTHING | {"models": ["fast"]}, **held)
        site.policy("globex", keys=[key_entry("globex-all", approver=True, console=True)])
        await site.start()
        ids = await make_acmes_things(site, town)
        before, sent, (cookie, csrf) = (
            await what_acme_has(site, ids),
            len(upstream.requests),
            await sign_in(site),
        )
        real = rows(SimpleNamespace(**ids, csrf=csrf))
        invented = rows(
            SimpleNamespace(**{name: value[:-2] + "zz" for name, value in ids.items()}, csrf=csrf)
        )
        agent.paths.clear()

        async def attempt(method, path, body):
            form = {"content-type": "application/x-www-form-urlencoded"} | cookie
            options = (
                {"key": None, "headers": form}
                if path.startswith("/console")
                else {"key": "globex-all", "headers": V1}
            )
            return await site.request(method, path, body, **options)

        for route, requests in real.items():
            for presented, made_up in zip(requests, invented[route], strict=True):
                theirs, nobodys = (
                    (await attempt(route.split()[0], *presented)),
                    (await attempt(route.split()[0], *made_up)),
                )
                assert SECRET.encode() not in theirs.raw, presented
                assert theirs.status == nobodys.status and theirs.status in (200, 401, 403, 404), (
                    presented,
                    theirs.raw,
                )
                if theirs.status != 200 and "console" not in route:
                    assert theirs.raw == nobodys.raw, presented

        assert set(agent.paths) == {"/inner/rest/tasks"}  # listings, which are filtered on the way back
        assert [SECRET.encode() in each.raw for each in upstream.requests[sent:]] == [
            False,
            False,
        ]  # globex's own runs
        assert await what_acme_has(site, ids) == before

    handlers = (
        (route.path, each)
        for route in litestar_app().routes
        for each in getattr(route, "route_handlers", None) or [route.route_handler]
    )
    served = {
        f"{method} {path}"
        for path, each in handlers
        for method in each.opt.get("methods") or each.http_methods - {"OPTIONS"}
    }
    assert served == real.keys() | NO_TENANT_DATA | ADMIN_ONLY | EDITOR | IDS_IN_HEADERS
