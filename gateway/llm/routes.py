"""The OpenAI and Anthropic routes."""

from abc import ABC, abstractmethod

from litestar.handlers import BaseRouteHandler

from sluiceway.conversation.values import Object
from sluiceway.gateway.http.routing import route
from sluiceway.gateway.http.wire import Http
from sluiceway.gateway.llm.call import Models
from sluiceway.gateway.llm.chat import Chat, Completions, Embeddings
from sluiceway.gateway.llm.messages import Messages, anthropic_error
from sluiceway.gateway.llm.request import ModelRequest
from sluiceway.gateway.llm.responses import Responses, StoredResponse
from sluiceway.gateway.llm.settings import GRAPH_PREFIX
from sluiceway.gateway.llm.stored_ids import is_fit_for_path
from sluiceway.gateway.pipeline.adapters import Registration
from sluiceway.gateway.pipeline.limiting import Limiter
from sluiceway.policy.identity import Caller
from sluiceway.store.errors import Refusal, not_found


class HostedModels(ABC):
    """What answers to the names `graph/NAME`."""

    @abstractmethod
    def names(self, caller: Caller) -> list[str]: ...

    @abstractmethod
    async def serve(self, http: Http, caller: Caller, request: ModelRequest) -> None: ...


async def read_request(
    http: Http, models: Models, limiter: Limiter, api: type[ModelRequest]
) -> tuple[Caller, ModelRequest]:
    http.error_body = api.error_body
    caller = await http.identify()
    await limiter.check(caller)  # before a flood's bodies are read and parsed
    request = await models.parse(api, caller, await http.body(copies=1), http.headers)
    return await models.core.authority.with_body_user(caller, request.user), request


def _model_route(api: type[ModelRequest]) -> BaseRouteHandler:
    async def handle(http: Http, models: Models, hosted: HostedModels, limiter: Limiter) -> None:
        """Relays a model call to its upstream. The model `graph/NAME` runs that graph instead."""
        caller, request = await read_request(http, models, limiter, api)
        with http.until_disconnect():
            if request.model.startswith(GRAPH_PREFIX):
                await limiter.check_before_run(caller)
                await hosted.serve(http, caller, request)
            else:
                await models.call(caller, request, http)

    return route(f"/v1{api.path}", "POST")(handle)


@route("/v1/responses/{response_id:str}", "GET", "DELETE")
async def stored_response(http: Http, models: Models) -> None:
    """Retrieves or deletes one of the tenant's stored responses."""
    await _about_response(http, models, "retrieve" if http.method == "GET" else "delete")


@route("/v1/responses/{response_id:str}/cancel", "POST")
async def cancel_response(http: Http, models: Models) -> None:
    """Cancels one of the tenant's background responses."""
    await _about_response(http, models, "cancel")


async def _about_response(http: Http, models: Models, action: str) -> None:
    caller = await http.identify(may_finish_work=True)
    response_id = http.scope["path_params"]["response_id"]
    if not is_fit_for_path(response_id):
        raise not_found("response")
    keys = await models.core.store.keyring.of(caller.tenant)
    request = StoredResponse(action, response_id, http.query, http.headers, keys, models.slices)
    with http.until_disconnect():
        await models.call(caller, request, http)


@route("/v1/models", "GET")
async def all_models(http: Http, models: Models, hosted: HostedModels) -> None:
    """Lists the models and graphs that the caller may use, all on one page."""
    caller = await _identify(http)
    listed = [_model(name) for name in (*models.access.usable_models(caller), *hosted.names(caller))]
    await http.reply({"object": "list", "data": listed, "has_more": False})


@route("/v1/models/{name:path}", "GET")
async def one_model(http: Http, models: Models, hosted: HostedModels) -> None:
    """Describes one model or graph that the caller may use."""
    caller, name = await _identify(http), http.scope["path_params"]["name"].removeprefix("/")
    if name not in hosted.names(caller) and not models.access.usable(caller, [name]):
        raise Refusal(404, "model_not_found", "This model does not exist.")
    await http.reply(_model(name))


async def _identify(http: Http) -> Caller:
    if "anthropic-version" in http.headers:
        http.error_body = anthropic_error
    return await http.identify()


def _model(name: str) -> Object:
    openai = {"id": name, "object": "model", "created": 0, "owned_by": "sluiceway"}
    anthropic = {"type": "model", "display_name": name, "created_at": "1970-01-01T00:00:00Z"}
    return openai | anthropic | {"lifecycle": "active"}


CALLS = [_model_route(api) for api in (Chat, Completions, Embeddings, Responses, Messages)]
MODELS = Registration(Models, [*CALLS, stored_response, cancel_response, all_models, one_model])
