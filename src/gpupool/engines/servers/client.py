"""HTTP to another server, whose every failure becomes a `TaskError`."""

import re
from collections.abc import AsyncGenerator, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, TypeVar

import httpx2
import msgspec
from msgspec import Struct

from gpupool.errors import one_line
from gpupool.protocol.events import ErrorCode, TaskError
from gpupool.transport.url import reach

T = TypeVar("T")
Body = Mapping[str, Any]

_TIMEOUT = httpx2.Timeout(3600, connect=10)  # a first token can wait behind a long prefill on a CPU
_QUICK_SECONDS = 30
_JSON = {"Content-Type": "application/json"}
_TOO_LONG = re.compile(r"context[ _](length|size|window)|maximum (allowed|model) length", re.IGNORECASE)


class Frame(Struct):
    """An event of a stream."""

    error: Any = None


F = TypeVar("F", bound=Frame)


class BrokenOff(TaskError):
    """The connection failed, or a stream ended before its answer did."""

    def __init__(self, title: str, cause: str = "the stream ended early") -> None:
        super().__init__("engine_error", f"The connection to {title} broke ({cause}).")


class Client:
    """It never sends a request twice. Its errors reach the pool's clients, so they hold no URL."""

    def __init__(self, title: str, url: str, key: str | None) -> None:
        self.title = title
        self._key = key
        self._http = httpx2.AsyncClient(
            base_url=url,
            headers={"Authorization": f"Bearer {key}"} if key else {},
            timeout=_TIMEOUT,
            # llama.cpp drops a connection after a stream, without saying so.
            limits=httpx2.Limits(max_connections=None, max_keepalive_connections=0),
            trust_env=reach(url) == "public",  # prompts for a server nearby go through no proxy
        )

    async def aclose(self) -> None:
        await self._http.aclose()

    async def status(self, path: str) -> int:
        with self._explained():
            return (await self._http.get(path, timeout=_QUICK_SECONDS)).status_code

    async def get(self, path: str, reply: type[T]) -> T:
        with self._explained():
            response = await self._http.get(path, timeout=_QUICK_SECONDS)
            return msgspec.json.decode(await self._checked(response), type=reply)

    async def post(self, path: str, body: Body, reply: type[T]) -> T:
        with self._explained():
            return msgspec.json.decode(await self.send(path, body), type=reply)

    async def send(self, path: str, body: Body) -> bytes:
        with self._explained():
            content = msgspec.json.encode(body)
            return await self._checked(await self._http.post(path, content=content, headers=_JSON))

    async def stream(self, path: str, body: Body, frame: type[F]) -> AsyncGenerator[F, None]:
        """Closing the generator hangs up."""
        content = msgspec.json.encode({**body, "stream": True})
        with self._explained():
            async with self._http.sse(path, method="POST", content=content, headers=_JSON) as events:
                if not events.response.is_success:
                    await self._checked(events.response)
                async for event in events:
                    if event.data and event.data != "[DONE]":
                        read = msgspec.json.decode(event.data, type=frame)
                        if read.error:
                            raise self.refusal(read.error)
                        yield read

    def refusal(self, error: Any, status: int = 500) -> TaskError:
        """From an error as any of the servers spells it."""
        while isinstance(error, dict):
            code = error.get("code") or error.get("status_code")
            status = code if isinstance(code, int) else status
            error = error.get("error") or error.get("message") or error.get("detail") or str(error)
        if status in (401, 403):
            cause = "refused the key" if self._key else "needs a key"
            return TaskError("engine_error", f"{self.title} {cause}. Check engines.llm.api_key.")
        said = one_line(error)
        said = said.replace(self._key, "********") if self._key and len(self._key) >= 8 else said
        kind: ErrorCode = "overloaded" if status in (429, 503) else "engine_error"
        if status in (400, 413, 422):
            kind = "context_length_exceeded" if _TOO_LONG.search(said) else "invalid_request"
        return TaskError(kind, f"{self.title} answered {status}: {said[:500]}")

    async def _checked(self, response: httpx2.Response) -> bytes:
        content = await response.aread()
        if response.is_success:
            return content
        try:
            error = msgspec.json.decode(content)
        except ValueError:
            error = response.reason_phrase
        raise self.refusal(error, response.status_code)

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (httpx2.SSEError, msgspec.DecodeError, UnicodeDecodeError) as error:
            raise TaskError("engine_error", f"{self.title} sent a reply of another form ({error}).") from None
        except httpx2.HTTPError as error:
            raise BrokenOff(self.title, str(error).rstrip(".") or type(error).__name__) from None
