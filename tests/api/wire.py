"""Reads and writes HTTP below the SDK, which hides mistakes."""

import asyncio
import json
from contextlib import asynccontextmanager
from urllib.parse import urlsplit

from tests.api.scripted import KEY


def _reject(constant):
    raise ValueError(f"{constant} is not JSON")


def strict_json(text):
    return json.loads(text, parse_constant=_reject)


def events(response):
    """The data of each event, parsed unless it is `[DONE]`."""
    assert response.status_code == 200, response.text
    assert response.text.endswith("\n\n")
    data = [line.removeprefix("data: ") for line in response.text.splitlines() if line]
    return [item if item == "[DONE]" else strict_json(item) for item in data]


def chunks(response):
    *found, end = events(response)
    assert end == "[DONE]"
    return found


def error_of(response, status):
    assert response.status_code == status, response.text
    assert response.headers["content-type"] == "application/json"
    error = response.json()["error"]
    assert set(error) == {"message", "type", "param", "code"}
    return error


@asynccontextmanager
async def raw_post(url, path, body=b"", *, length=None, key=KEY):
    """Gives the reply's reader, and hangs up on leaving. `length` may promise more than is sent."""
    address = urlsplit(url)
    reader, writer = await asyncio.open_connection(address.hostname, address.port)
    head = f"POST {path} HTTP/1.1\r\nHost: test\r\nX-API-Key: {key}\r\nContent-Length: {length or len(body)}"
    writer.write(f"{head}\r\n\r\n".encode() + body)
    try:
        async with asyncio.timeout(60):
            yield reader
    finally:
        writer.close()
