"""A model's default request fields."""

import copy

from sluiceway.conversation.values import Object
from sluiceway.gateway.llm.destinations import Destination
from sluiceway.gateway.llm.request import ModelRequest
from sluiceway.gateway.llm.settings import OUTPUT_LIMITS
from sluiceway.gateway.llm.translation.base import present
from sluiceway.redaction.messages import raw_message

SAMPLING = {"temperature", "top_p", "top_k"}


def defaults_for(request: ModelRequest, to: Destination) -> Object:
    """Without those that Claude refuses beside the caller's own fields. A translation fits its own."""
    defaults = to.settings.defaults
    if request.endpoint != "messages" or "claude" not in (to.settings.base_model or to.model):
        return defaults
    given = present(request.body)
    sampling = {name for name in SAMPLING & given.keys() if given[name] != 1}
    unfit = {"temperature", "top_p"} if given.keys() & {"temperature", "top_p"} else set()
    thinking = given.get("thinking", defaults.get("thinking"))
    if isinstance(thinking, dict) and thinking.get("type") != "disabled":
        choice, budget, limit = (
            given.get("tool_choice"),
            thinking.get("budget_tokens"),
            given.get("max_tokens"),
        )
        is_forced = isinstance(choice, dict) and choice.get("type") in ("any", "tool")
        is_short = isinstance(budget, int) and isinstance(limit, int) and limit <= budget
        unfit |= {"thinking"} if "thinking" not in given and (sampling or is_forced or is_short) else SAMPLING
    return {name: value for name, value in defaults.items() if name not in unfit}


def with_defaults(request: ModelRequest, defaults: Object) -> ModelRequest:
    """A copy that reads as if the caller had sent them, so that its hold covers them too."""
    given = {name: value for name, value in request.body.items() if value is not None or name not in defaults}
    limits, added = request.output_limit_fields, copy.deepcopy(defaults)
    for name in OUTPUT_LIMITS:  # each API has its own name for it, and OpenAI refuses two
        if (limit := added.pop(name, None)) and limits and all(given.get(each) is None for each in limits):
            given[name if name in limits else limits[0]] = limit
    changed = copy.copy(request)
    settings = raw_message(request.keys, _merged(added, given))
    changed.replace({-1: settings})  # read anew, as one may turn a tool on
    return changed


def _merged(defaults: Object, given: Object) -> Object:
    """An object with a `type` is one choice, so only other objects are filled in."""
    both = defaults | given
    for name in defaults.keys() & given.keys():
        if isinstance(defaults[name], dict) and isinstance(given[name], dict) and "type" not in given[name]:
            both[name] = _merged(defaults[name], given[name])
    return both
