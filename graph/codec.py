"""Values to JSON and back, by their declared types. Nothing in a run is ever pickled."""

import hashlib
import json
from collections.abc import Iterable
from typing import Any

import msgspec

from sluiceway.store.records.base import Json

_CONTAINERS = list, dict


def _dump(value: Any) -> Any:
    if hasattr(value, "model_dump"):  # Pydantic
        return value.model_dump(mode="json", by_alias=True)
    raise TypeError(f"a {type(value).__name__} cannot be stored as JSON")


def _load(kind: Any, value: Any) -> Any:
    return kind.model_validate(value) if hasattr(kind, "model_validate") else value


def _describe(kind: Any) -> dict[str, Any]:
    if hasattr(kind, "model_json_schema"):
        return dict(kind.model_json_schema())
    raise TypeError(f"the type `{kind.__name__}` has no JSON form.")


encode = msgspec.json.Encoder(enc_hook=_dump).encode


def decode(data: bytes | str | msgspec.Raw, kind: Any = Any) -> Any:
    return None if kind is None else msgspec.json.decode(data, type=kind, dec_hook=_load)


def plain(value: object) -> Json:
    """The value as lists, dicts and scalars, with each set in an order that every process agrees on."""
    data = decode(encode(value))
    if type(data) in _CONTAINERS:
        _sort_sets(value, data)
    return data


def as_text(value: object) -> str:
    return value if isinstance(value, str) else encode(plain(value)).decode()


def fingerprint(value: object) -> str:
    """Tells values apart. It has no key, so it is stored only inside sealed values, or made of names."""
    return hashlib.blake2b(_canonical(plain(value)).encode(), digest_size=12).hexdigest()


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


def _canonical(data: Json) -> str:
    """By the standard library, whose spelling of numbers and escapes does not move between releases."""
    return json.dumps(data, sort_keys=True, separators=(",", ":"))


def _sort_sets(value: object, data: Json) -> None:
    """Sort each list in `data` that was a set in `value`. A set's own order follows the hash seed."""
    inner = data.values() if isinstance(data, dict) else data
    for source, each in zip(_sources(value, data), inner, strict=False):
        if type(each) in _CONTAINERS:
            _sort_sets(source, each)
    if isinstance(value, set | frozenset) and isinstance(data, list):
        data.sort(key=_canonical)


def _sources(value: Any, data: Json) -> Iterable[object]:
    """What each entry of `data` was made from."""
    if isinstance(value, dict):
        return value.values()
    if isinstance(value, list | tuple | set | frozenset):
        return value
    if isinstance(value, msgspec.Struct):
        names: dict[str, str] = dict(
            zip(value.__struct_encode_fields__, value.__struct_fields__, strict=True)
        )
    else:  # a Pydantic model may rename its fields too, and a dataclass does not
        fields = getattr(type(value), "model_fields", {})
        names = {field.serialization_alias: name for name, field in fields.items()}
    keys: Iterable[str] = data if isinstance(data, dict) else ()
    return [getattr(value, names.get(key, key), None) for key in keys]
