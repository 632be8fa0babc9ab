"""Values to JSON and back, by their declared types. Nothing in a run is ever pickled."""

import hashlib
from typing import Any

import msgspec

from sluiceway.store.records.base import Json


def _dump(value: Any) -> Any:
    if hasattr(value, "model_dump"):  # Pydantic
        return value.model_dump(mode="json", by_alias=True)
    raise TypeError(f"a {type(value).__name__} cannot be stored as JSON")


def _load(kind: Any, value: Any) -> Any:
    return kind.model_validate(value) if hasattr(kind, "model_validate") else value


def _describe(kind: Any) -> dict[str, Any]:
    if hasattr(kind, "model_json_schema"):
        return dict(kind.model_json_schema())
    raise NotImplementedError


encode = msgspec.json.Encoder(enc_hook=_dump).encode
_canonical = msgspec.json.Encoder(enc_hook=_dump, order="deterministic").encode


def decode(data: bytes | str | msgspec.Raw, kind: Any = Any) -> Any:
    return None if kind is None else msgspec.json.decode(data, type=kind, dec_hook=_load)


def plain(value: object) -> Json:
    """The value as lists, dicts and scalars."""
    return decode(encode(value))


def as_text(value: object) -> str:
    return value if isinstance(value, str) else encode(value).decode()


def fingerprint(value: object) -> str:
    """Tells values apart. It has no key, so it is stored only inside sealed values, or made of names."""
    return hashlib.blake2b(_canonical(value), digest_size=12).hexdigest()


def json_schema(kind: Any) -> dict[str, Json]:
    """The schema with its top level written out, as providers require."""
    schema = msgspec.json.schema(kind, schema_hook=_describe)
    if reference := schema.pop("$ref", None):
        definitions, name = schema.pop("$defs"), reference.rpartition("/")[2]
        schema = {key: value for key, value in definitions[name].items() if key != "title"}
        if f'"{reference}"'.encode() not in encode(definitions):
            del definitions[name]
        if definitions:
            schema["$defs"] = definitions
    return schema
