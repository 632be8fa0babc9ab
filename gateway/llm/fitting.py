"""A chat that another provider began, for one that would refuse that provider's ids or fields."""

import re
from collections.abc import Iterator

import msgspec

from sluiceway.conversation.values import Object, objects, string
from sluiceway.gateway.llm.request import ModelRequest
from sluiceway.gateway.llm.slices import Slice
from sluiceway.gateway.llm.translation.chat import REPLY_TO_RESULTS
from sluiceway.gateway.llm.translation.names import digest
from sluiceway.metering.providers import Provider


def fitted(request: ModelRequest, provider: Provider) -> ModelRequest:
    if request.endpoint == "chat" and (
        provider.is_strict or (provider.call_ids and any(each.outline.has_long_id for each in request.slices))
    ):
        return request.restated(type(request), request.body, list(_slices(request.slices, provider)))
    return request


def _slices(slices: list[Slice], provider: Provider) -> Iterator[Slice]:
    role, pattern = "", provider.call_ids
    for each in slices:
        outline = each.outline
        if provider.needs_reply_to_results and (role, outline.role) == ("tool", "user"):
            yield msgspec.structs.replace(each, raw=msgspec.json.encode(REPLY_TO_RESULTS))
        role, ids = outline.role, (*outline.call_ids, *outline.result_ids)
        refused = outline.reply_fields - {provider.reasoning_field} if provider.is_strict else set()
        if refused or (pattern and not all(map(pattern.fullmatch, ids))):
            message = each.decoded()
            if "refusal" in refused and message.get("refusal"):
                message["content"] = message.get("content") or message["refusal"]
            for holder in (message, *objects(message.get("tool_calls"))):
                _fit_id(holder, "tool_call_id" if holder is message else "id", pattern)
                for name in refused:
                    holder.pop(name, None)
            each = msgspec.structs.replace(each, raw=msgspec.json.encode(message))
        yield each


def _fit_id(holder: Object, key: str, pattern: re.Pattern[str] | None) -> None:
    """An upstream never quotes an earlier call's id, so it needs no way back."""
    if pattern and (given := string(holder, key)) and not pattern.fullmatch(given):
        holder[key] = digest(given, 9)
