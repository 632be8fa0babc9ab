"""Each provider enforces its own subset of JSON Schema, and refuses a schema that goes beyond it."""

import copy
from collections.abc import Iterator

from sluiceway.conversation.values import Object, objects
from sluiceway.gateway.llm.translation.losses import Losses

OPENAIS_FORMATS = (None, "date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid")
ANTHROPICS_KEYWORDS = """type title description properties required additionalProperties items anyOf allOf
    enum const default pattern $ref $defs definitions $schema""".split()  # noqa: SIM905
ANTHROPICS_VALUES = {"format": (*OPENAIS_FORMATS, "uri"), "minItems": (0, 1)}


def openai_enforces(schema: Object) -> bool:
    return all(
        "allOf" not in each and each.get("format") in OPENAIS_FORMATS and _is_closed(each)
        for each in _within(schema)
    )


def for_anthropic(schema: Object, losses: Losses) -> Object:
    """Objects are closed, and what it cannot enforce is only described."""
    for each in _within(schema := copy.deepcopy(schema)):
        if "oneOf" in each and "anyOf" not in each:
            each["anyOf"] = each.pop("oneOf")
        if "properties" in each and "type" in each:
            losses.update(["additionalProperties"] * bool(each.get("additionalProperties")))
            each["additionalProperties"] = False
        if names := [
            name
            for name, value in each.items()
            if name not in ANTHROPICS_KEYWORDS and value not in ANTHROPICS_VALUES.get(name, ())
        ]:
            losses.update(names)
            rules = ", ".join(f"{name}: {each.pop(name)}" for name in names)
            each["description"] = f"{each.get('description') or ''} ({rules})".strip()
    return schema


def _is_closed(schema: Object) -> bool:
    """Every property is required, and no other is allowed."""
    if not isinstance(properties := schema.get("properties"), dict):
        return True
    required = schema["required"] if isinstance(schema.get("required"), list) else []
    return schema.get("additionalProperties") is False and all(name in required for name in properties)


def _within(schema: Object) -> Iterator[Object]:
    yield schema
    inner = objects([schema.get("items")])
    for name in ("anyOf", "allOf", "oneOf", "prefixItems", "properties", "$defs", "definitions"):
        inner += objects(list(given.values()) if isinstance(given := schema.get(name), dict) else given)
    for each in inner:
        yield from _within(each)
