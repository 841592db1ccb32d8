"""Reads a request's body within the limits: JSON, whatever its content type says, or a form with a file."""

from collections.abc import AsyncGenerator, AsyncIterator, Callable
from contextlib import AbstractContextManager, asynccontextmanager, nullcontext
from typing import TypeVar

from fastapi import HTTPException, Request
from starlette.datastructures import FormData, UploadFile
from starlette.formparsers import MultiPartException, MultiPartParser

from gpupool.protocol.limits import Limits
from gpupool.protocol.openai.decoding import decode, invalid

_FORM_BYTES = 2**16  # of a form's fields and boundaries, beside its file

T = TypeVar("T")


async def read_json(request: Request, schema: type[T], limits: Limits) -> T:
    def check(size: int) -> None:
        if size > limits.max_body_bytes:
            raise HTTPException(413, limits.excess("max_body_bytes", "The size of the body in bytes"))

    check(int(request.headers.get("content-length", 0)))
    body = bytearray()
    async for chunk in request.stream():
        check(len(body) + len(chunk))
        body += chunk
    return decode(bytes(body), schema, limits)


@asynccontextmanager
async def uploaded(
    request: Request,
    limits: Limits,
    limit: str,
    how: str,
    disk_errors: Callable[[], AbstractContextManager[object]] = nullcontext,
) -> AsyncIterator[tuple[UploadFile, FormData]]:
    """A form's `file`, and the form. `how` tells a client what to send.

    The file goes to a temporary one as it arrives, and no further than the field of `limits` named `limit`.
    """

    def check(size: int) -> None:
        if size > getattr(limits, limit):
            raise HTTPException(413, limits.excess(limit, "The size of the file in bytes"))

    async def bounded() -> AsyncGenerator[bytes, None]:
        size = 0
        async for chunk in request.stream():
            size += len(chunk)
            check(size - _FORM_BYTES)
            yield chunk

    check(int(request.headers.get("content-length", 0)) - _FORM_BYTES)
    if not request.headers.get("content-type", "").lower().startswith("multipart/form-data"):
        raise invalid(None, f"The body is not a form. {how}")
    try:
        with disk_errors():
            form = await MultiPartParser(request.headers, bounded(), max_files=1, max_fields=32).parse()
    except MultiPartException as error:
        raise invalid(None, f"The form cannot be read: {error.message} {how}") from None
    try:
        if not isinstance(upload := form.get("file"), UploadFile):
            raise invalid("file", f"`file` is missing, or has no file name. {how}")
        check(upload.size or 0)
        yield upload, form
    finally:
        await form.close()
