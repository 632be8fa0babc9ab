"""The routes of graphs' threads."""

from urllib.parse import parse_qsl

import msgspec

from sluiceway.gateway.hosting.runs import body_of, shown
from sluiceway.gateway.http.routing import route
from sluiceway.gateway.http.wire import Http
from sluiceway.gateway.pipeline.limiting import Limiter
from sluiceway.graph.runtime import Runtime
from sluiceway.graph.views import Role
from sluiceway.store.errors import Refusal

PATHS = "A thread has GET /v1/threads/ID and POST /v1/threads/ID/messages."


class NewMessage(msgspec.Struct, kw_only=True, forbid_unknown_fields=True):
    role: Role
    content: str
    graph: str | None = None


# One route for both, because a thread's name may hold a slash.
@route("/v1/threads/{rest:path}", "GET", "POST")
async def about_thread(http: Http, runtime: Runtime, limiter: Limiter) -> None:
    """Reads a graph's thread, or adds a message to it.

    - `GET /v1/threads/ID` returns its turns, its messages and its cost.
    - `POST /v1/threads/ID/messages` with `{role, content}` adds a message, such as a human agent's, and
      starts no run. `role` is `user` or `assistant`.

    Both take `?graph=NAME`, which is needed where several graphs have a thread of that name, and to begin
    a thread with a message.
    """
    caller, graph = await http.identify(), dict(parse_qsl(http.query)).get("graph")
    match http.method, http.segments()[2:]:
        case "GET", [name]:
            view = await runtime.thread(caller, name, graph)
            await http.reply(shown(http, view) | {"turns": [shown(http, each) for each in view.turns]})
        case "POST", [name, "messages"]:
            await limiter.check(caller)
            await http.server.authority.count(caller, "state_requests_per_minute")
            given = await body_of(http, NewMessage)
            said = await runtime.add_message(caller, name, given.role, given.content, given.graph or graph)
            await http.reply(msgspec.to_builtins(said))
        case _:
            raise Refusal(404, "unknown_path", PATHS)


ROUTES = [about_thread]
