"""Turns every failure into a status code and OpenAI's error shape."""

import math
from collections.abc import Callable, Coroutine, Mapping
from http import HTTPStatus
from typing import Any

import msgspec
from fastapi import Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from gpupool.protocol.events import ErrorCode, Failed, TaskError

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
_LONGEST_WAIT = 86_400  # a worker may name any number, even an infinite one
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


def _retry_headers(failure: Failed) -> dict[str, str]:
    headers = {"X-Should-Retry": "false"} if failure.code in _FINAL else {}
    wait = _USUAL_WAIT.get(failure.code) if failure.retry_after is None else failure.retry_after
    if wait is not None:
        headers["Retry-After"] = str(math.ceil(min(max(1, wait), _LONGEST_WAIT)))
    return headers


async def _task_failed(request: Request, error: TaskError) -> Response:
    return json_response(error_body(error), _STATUS[error.failure.code], _retry_headers(error.failure))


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
