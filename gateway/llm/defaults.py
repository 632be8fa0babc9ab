"""A model's default request fields."""

import copy

import msgspec

from sluiceway.conversation.values import Object
from sluiceway.gateway.llm.request import ModelRequest
from sluiceway.gateway.llm.settings import OUTPUT_LIMITS


def with_defaults(request: ModelRequest, defaults: Object) -> ModelRequest:
    """A copy that reads as if the caller had sent them, so that its hold covers them too."""
    given = {name: value for name, value in request.body.items() if value is not None or name not in defaults}
    limits, added = request.output_limit_fields, copy.deepcopy(defaults)
    for name in OUTPUT_LIMITS:  # each API has its own name for it, and OpenAI refuses two
        if (limit := added.pop(name, None)) and limits and all(given.get(each) is None for each in limits):
            given[name if name in limits else limits[0]] = limit
    changed = copy.copy(request)
    changed.replace({-1: msgspec.json.encode(_merged(added, given))})  # read anew, as one may turn a tool on
    return changed


def _merged(defaults: Object, given: Object) -> Object:
    """An object with a `type` is one choice, so only other objects are filled in."""
    both = defaults | given
    for name in defaults.keys() & given.keys():
        if isinstance(defaults[name], dict) and isinstance(given[name], dict) and "type" not in given[name]:
            both[name] = _merged(defaults[name], given[name])
    return both
