"""Turns every failure into a status code and OpenAI's error shape."""

from collections.abc import Callable, Coroutine, Mapping
from http import HTTPStatus
from typing import Any

import msgspec
from fastapi import Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from gpupool.protocol.events import ErrorCode, TaskError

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
_HEADERS: dict[ErrorCode, dict[str, str]] = {
    "overloaded": {"Retry-After": "1"},
    "unavailable": {"Retry-After": "5"},
    # OpenAI's SDKs would send the request twice more, and it may be what broke the engine.
    "engine_error": {"X-Should-Retry": "false"},
}
_HUNG_UP = 499  # nginx's code; it reaches only the access log


class ErrorDetail(msgspec.Struct):
    message: str
    type: str
    param: str | None
    code: str


class ErrorBody(msgspec.Struct):
    error: ErrorDetail


def _body(status: int, message: str, code: str, param: str | None = None) -> ErrorBody:
    return ErrorBody(
        ErrorDetail(message, "invalid_request_error" if status < 500 else "server_error", param, code)
    )


def error_body(error: Exception) -> ErrorBody:
    """What a client may see of an exception. The text of an unexpected one stays in the log."""
    if isinstance(error, TaskError):
        failure = error.failure
        return _body(_STATUS[failure.code], failure.message, failure.code, failure.param)
    return _body(500, "The server failed unexpectedly. Its log has the cause.", "internal_error")


def json_response(content: object, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(msgspec.json.encode(content), status, headers, media_type="application/json")


def error_response(
    status: int, message: str, code: str, headers: Mapping[str, str] | None = None
) -> Response:
    return json_response(_body(status, message, code), status, headers)


async def _task_failed(request: Request, error: TaskError) -> Response:
    code = error.failure.code
    return json_response(error_body(error), _STATUS[code], _HEADERS.get(code))


async def _refused(request: Request, error: HTTPException) -> Response:
    status, message = error.status_code, str(error.detail)
    if status in (404, 405) and message == HTTPStatus(status).phrase:
        message = (
            f"There is no route for {request.method} {request.scope['path']:.200}. /docs lists the routes."
        )
    code = {404: "not_found", 405: "method_not_allowed", 413: "request_too_large"}.get(
        status, f"http_{status}"
    )
    return error_response(status, message, code, error.headers)


async def _invalid(request: Request, error: RequestValidationError) -> Response:
    fault = error.errors()[0]
    source, *path = fault["loc"]
    param = ".".join(map(str, path)) or source
    return await _task_failed(
        request, TaskError("invalid_request", f"`{param}` is invalid: {fault['msg']}.", param)
    )


async def _hung_up(request: Request, error: ClientDisconnect) -> Response:
    return Response(status_code=_HUNG_UP)


async def _crashed(request: Request, error: Exception) -> Response:
    return json_response(error_body(error), 500)


HANDLERS: dict[int | type[Exception], Callable[[Request, Any], Coroutine[Any, Any, Response]]] = {
    TaskError: _task_failed,
    HTTPException: _refused,
    RequestValidationError: _invalid,
    ClientDisconnect: _hung_up,
    Exception: _crashed,
}
