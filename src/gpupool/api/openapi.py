"""Tells the OpenAPI document what FastAPI cannot see: msgspec bodies, credentials and errors."""

from typing import Any

import msgspec

from gpupool.api.auth import is_public
from gpupool.api.errors import AnthropicErrorBody, ErrorBody, is_anthropic

_REF = "#/components/schemas/{name}"
_CARRIED = "x-schemas"  # where an operation holds its body's schemas, until they join the components
_CREDENTIALS = {
    "bearer": {"type": "http", "scheme": "bearer"},
    "apiKey": {"type": "apiKey", "in": "header", "name": "X-API-Key"},
}


def request_body(schema: type) -> dict[str, Any]:
    """The `openapi_extra` of a route that reads its own body."""
    schemas = _schemas(schema)
    for field in getattr(schema, "refused", ()):
        del schemas[schema.__name__]["properties"][field]
    return {"requestBody": {"required": True, "content": _json(schema)}, _CARRIED: schemas}


def form_body(fields: dict[str, Any], *required: str) -> dict[str, Any]:
    """The `openapi_extra` of a route that reads a form with a `file`. `fields` holds the others' schemas."""
    properties = {"file": {"type": "string", "format": "binary"}, **fields}
    schema = {"type": "object", "required": ["file", *required], "properties": properties}
    return {"requestBody": {"required": True, "content": {"multipart/form-data": {"schema": schema}}}}


def complete_spec(spec: dict[str, Any]) -> dict[str, Any]:
    components = spec.setdefault("components", {})
    components.setdefault("schemas", {}).update(_schemas(ErrorBody) | _schemas(AnthropicErrorBody))
    components["securitySchemes"] = _CREDENTIALS
    for path, operations in spec["paths"].items():
        error = _json(AnthropicErrorBody if is_anthropic(path) else ErrorBody)
        for method, operation in operations.items():
            components["schemas"].update(operation.pop(_CARRIED, {}))
            operation["responses"].pop("422", None)  # a validation error is a 400 here
            operation["responses"]["default"] = {"description": "An error", "content": error}
            if not is_public(method.upper(), path):
                operation["security"] = [{name: []} for name in _CREDENTIALS]
    return spec


def _schemas(schema: type) -> dict[str, Any]:
    return msgspec.json.schema_components([schema], ref_template=_REF)[1]


def _json(schema: type) -> dict[str, Any]:
    return {"application/json": {"schema": {"$ref": _REF.format(name=schema.__name__)}}}
