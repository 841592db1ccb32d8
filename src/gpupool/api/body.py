"""Reads a request's JSON body within the limits, whatever its content type says."""

from typing import TypeVar

from fastapi import HTTPException, Request

from gpupool.protocol.limits import Limits
from gpupool.protocol.openai.decoding import decode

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
