"""Turns every failure into a status code and the error shape of the route's API."""

import math
from collections.abc import Callable, Coroutine, Mapping
from http import HTTPStatus
from typing import Any, Literal, TypedDict

import msgspec
from fastapi import Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import Scope

from gpupool.protocol.events import ErrorCode, Failed, TaskError

ANTHROPIC_PATH = "/v1/messages"  # errors under it have Anthropic's shape, and all others OpenAI's

_STATUS: dict[ErrorCode, int] = {
    "invalid_request": 400,
    "context_length_exceeded": 400,
    "model_not_found": 404,
    "engine_error": 500,
    "overloaded": 503,
    "unavailable": 503,
    "timeout": 504,
    "forbidden": 403,
    "not_found": 404,
    "conflict": 409,
    "rate_limited": 429,
    "budget_exceeded": 429,
    "storage_full": 507,
    "declined": 503,
    "interrupted": 503,
    "engine_crashed": 500,
}
_USUAL_WAIT: dict[ErrorCode, float] = {  # seconds, for a failure that names none
    "overloaded": 1,
    "unavailable": 5,
    "rate_limited": 1,
    "declined": 5,
    "interrupted": 1,
}
# OpenAI's SDKs would send these twice more: in vain, or to break another engine.
_FINAL: frozenset[ErrorCode] = frozenset({"engine_error", "engine_crashed", "budget_exceeded", "conflict"})
_ANTHROPIC_TYPE = {
    400: "invalid_request_error",
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    405: "invalid_request_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
    504: "timeout_error",
}
_LONGEST_WAIT = 86_400  # a worker may name any number, even an infinite one
HUNG_UP = 499  # nginx's code; it reaches only the access log


class ErrorDetail(msgspec.Struct):
    message: str
    type: str
    param: str | None
    code: str


class ErrorBody(msgspec.Struct):
    error: ErrorDetail


class AnthropicErrorDetail(TypedDict):
    type: str
    message: str


class AnthropicErrorBody(TypedDict):
    type: Literal["error"]
    error: AnthropicErrorDetail


def is_anthropic(path: str) -> bool:
    return f"{path}/".startswith(f"{ANTHROPIC_PATH}/")


def _body(status: int, message: str, code: str, param: str | None = None) -> ErrorBody:
    return ErrorBody(
        ErrorDetail(message, "invalid_request_error" if status < 500 else "server_error", param, code)
    )


def _in_anthropic_shape(status: int, body: ErrorBody) -> AnthropicErrorBody:
    # Anthropic's errors have no code, so agents know an overflow by these words.
    opening = "prompt is too long: " if body.error.code == "context_length_exceeded" else ""
    kind = _ANTHROPIC_TYPE.get(status, "api_error")
    return {"type": "error", "error": {"type": kind, "message": opening + body.error.message}}


def _status(error: Exception) -> int:
    return _STATUS[error.failure.code] if isinstance(error, TaskError) else 500


def error_body(error: Exception) -> ErrorBody:
    """What a client may see of an exception. The text of an unexpected one stays in the log."""
    if isinstance(error, TaskError):
        return _body(_status(error), error.failure.message, error.failure.code, error.failure.param)
    return _body(500, "The server failed unexpectedly. Its log has the cause.", "internal_error")


def anthropic_error_body(error: Exception) -> dict[str, object]:
    return dict(_in_anthropic_shape(_status(error), error_body(error)))


def json_response(content: object, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(msgspec.json.encode(content), status, headers, media_type="application/json")


def _response(
    scope: Scope, status: int, body: ErrorBody, headers: Mapping[str, str] | None = None
) -> Response:
    anthropic = is_anthropic(scope["path"])
    return json_response(_in_anthropic_shape(status, body) if anthropic else body, status, headers)


def error_response(
    scope: Scope, status: int, message: str, code: str, headers: Mapping[str, str] | None = None
) -> Response:
    return _response(scope, status, _body(status, message, code), headers)


def _retry_headers(failure: Failed) -> dict[str, str]:
    headers = {"X-Should-Retry": "false"} if failure.code in _FINAL else {}
    wait = _USUAL_WAIT.get(failure.code) if failure.retry_after is None else failure.retry_after
    if wait is not None:
        headers["Retry-After"] = str(math.ceil(min(max(1, wait), _LONGEST_WAIT)))
    return headers


async def _task_failed(request: Request, error: TaskError) -> Response:
    return _response(request.scope, _status(error), error_body(error), _retry_headers(error.failure))


async def _refused(request: Request, error: HTTPException) -> Response:
    status, message = error.status_code, str(error.detail)
    if status in (404, 405) and message == HTTPStatus(status).phrase:
        message = (
            f"There is no route for {request.method} {request.scope['path']:.200}. /docs lists the routes."
        )
    code = {404: "not_found", 405: "method_not_allowed", 413: "request_too_large"}.get(
        status, f"http_{status}"
    )
    return error_response(request.scope, status, message, code, error.headers)


async def _invalid(request: Request, error: RequestValidationError) -> Response:
    fault = error.errors()[0]
    source, *path = fault["loc"]
    param = ".".join(map(str, path)) or source
    return await _task_failed(
        request, TaskError("invalid_request", f"`{param}` is invalid: {fault['msg']}.", param)
    )


async def _hung_up(request: Request, error: ClientDisconnect) -> Response:
    return Response(status_code=HUNG_UP)


async def _crashed(request: Request, error: Exception) -> Response:
    return _response(request.scope, 500, error_body(error))


HANDLERS: dict[int | type[Exception], Callable[[Request, Any], Coroutine[Any, Any, Response]]] = {
    TaskError: _task_failed,
    HTTPException: _refused,
    RequestValidationError: _invalid,
    ClientDisconnect: _hung_up,
    Exception: _crashed,
}
