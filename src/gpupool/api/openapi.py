"""Tells the OpenAPI document what FastAPI cannot see: msgspec bodies, credentials and errors."""

from typing import Any

import msgspec

from gpupool.api.auth import is_public
from gpupool.api.errors import ErrorBody
from gpupool.protocol.openai.chat import ChatRequest
from gpupool.protocol.openai.completions import CompletionRequest

_REF = "#/components/schemas/{name}"
_REQUESTS = (ChatRequest, CompletionRequest)
_CREDENTIALS = {
    "bearer": {"type": "http", "scheme": "bearer"},
    "apiKey": {"type": "apiKey", "in": "header", "name": "X-API-Key"},
}


def request_body(schema: type) -> dict[str, Any]:
    """The `openapi_extra` of a route that reads its own body."""
    return {"requestBody": {"required": True, "content": _json(schema)}}


def complete_spec(spec: dict[str, Any]) -> dict[str, Any]:
    _, schemas = msgspec.json.schema_components([*_REQUESTS, ErrorBody], ref_template=_REF)
    for request in _REQUESTS:
        for field in request.refused:
            del schemas[request.__name__]["properties"][field]
    components = spec.setdefault("components", {})
    components.setdefault("schemas", {}).update(schemas)
    components["securitySchemes"] = _CREDENTIALS
    for path, operations in spec["paths"].items():
        for method, operation in operations.items():
            operation["responses"].pop("422", None)  # a validation error is a 400 here
            operation["responses"]["default"] = {"description": "An error", "content": _json(ErrorBody)}
            if not is_public(method.upper(), path):
                operation["security"] = [{name: []} for name in _CREDENTIALS]
    return spec


def _json(schema: type) -> dict[str, Any]:
    return {"application/json": {"schema": {"$ref": _REF.format(name=schema.__name__)}}}
