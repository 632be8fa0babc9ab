"""Every operation, and their OpenAPI description."""

import functools
import re
from typing import Any

import msgspec

from sluiceway.gateway.admin.api import costs, tenants, users
from sluiceway.gateway.admin.api.operations import AdminRequest, Operation
from sluiceway.policy.yaml_files import as_written

REFERENCE = "#/components/schemas/{name}"


class Problem(msgspec.Struct):
    message: str
    type: str
    code: str


class Error(msgspec.Struct):
    error: Problem


async def get_description(request: AdminRequest) -> None:
    """Describes the admin API in OpenAPI 3.1."""
    await request.http.reply(description())


OPERATIONS = [
    *(each for module in (tenants, users, costs) for each in module.OPERATIONS),
    Operation("GET", "/admin/openapi.json", get_description, dict[str, Any]),
]
ROUTES = [each.route() for each in OPERATIONS]


@functools.cache
def description() -> dict[str, Any]:
    kinds = [Error, *(kind for each in OPERATIONS for kind in (each.reply, each.body) if kind)]
    found, components = msgspec.json.schema_components(kinds, ref_template=REFERENCE)
    schemas = dict(zip(kinds, found, strict=True))
    paths: dict[str, dict[str, Any]] = {}
    for each in OPERATIONS:
        described = paths.setdefault(each.path, {})[each.method.lower()] = _operation(each, schemas)
        if each.body:
            described["requestBody"] = {"required": True, "content": _json(schemas[each.body])}
            body = components[each.body.__name__]
            body["properties"] = {
                name: it for name, it in body["properties"].items() if name not in each.without
            }
            body["required"] = []
    return {
        "openapi": "3.1.0",
        "info": {"title": "Sluiceway admin API", "version": "1"},
        "security": [{"admin": []}],
        "paths": paths,
        "components": {
            "schemas": as_written(components),
            "securitySchemes": {"admin": {"type": "http", "scheme": "bearer"}},
        },
    }


def _operation(operation: Operation, schemas: dict[Any, dict[str, Any]]) -> dict[str, Any]:
    text = {"type": "string"}
    query = msgspec.json.schema_components([operation.query])[1][operation.query.__name__]["properties"]
    replies = {str(status): ("Done.", operation.reply) for status in operation.statuses}
    return {
        "operationId": operation.handler.__name__,
        "summary": operation.handler.__doc__,
        "parameters": [
            *(
                {"name": name, "in": "path", "required": True, "schema": text}
                for name in re.findall(r"{(\w+)}", operation.path)
            ),
            *({"name": name, "in": "query", "schema": schema} for name, schema in query.items()),
            *(
                {"name": name, "in": "header", "description": about, "schema": text}
                for name, about in operation.headers.items()
            ),
        ],
        "responses": {
            status: {
                "description": about,
                "content": {"text/csv": {}} if kind is str else _json(schemas[kind]),
            }
            for status, (about, kind) in (replies | {"default": ("Refused.", Error)}).items()
        },
    }


def _json(schema: dict[str, Any]) -> dict[str, Any]:
    return {"application/json": {"schema": schema}}
