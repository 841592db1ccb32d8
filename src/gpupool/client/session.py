"""Requests to one server: typed replies, errors that name the cause, and retries where they are safe."""

import json
import random
import ssl
import string
import time
from collections.abc import Mapping
from contextlib import suppress
from email.utils import parsedate_to_datetime
from typing import IO, TypeVar, cast
from urllib.parse import quote

import httpx2
import msgspec

from gpupool.client.address import Address
from gpupool.client.errors import RefusedError, RequestError, UnreachableError
from gpupool.client.wire import Wire
from gpupool.protocol.batches import Page

T = TypeVar("T")

_CONNECT_SECONDS = 10
_LONGEST_ID = 256
_PAGE_ITEMS = 100
_FIRST_PAUSE, _LONGEST_PAUSE = 0.25, 5.0
_LONGEST_RETRY_AFTER = 60  # a caller would rather hear of a longer wait than sit through it
_NOT_DONE = (429, 503)  # the server turned the request away
_MAYBE_DONE = (408, 502, 504)  # a proxy lost sight of it


class _Fault(msgspec.Struct):
    message: str
    code: str | None = None
    param: str | None = None


class _ErrorReply(msgspec.Struct):
    error: _Fault


def segment(name: str) -> str:
    """`name` as one part of a path, so that no id can lead to another route."""
    if not name.strip(".") or "/" in name or len(name) > _LONGEST_ID:
        raise RequestError(f"{name!r:.80} is not an id: copy one from the reply that made it")
    return quote(name, errors="backslashreplace")


def pause_after(error: RequestError, failures: int) -> float:
    """Seconds before the next try. They vary, so that clients do not all return at one moment."""
    asked = error.retry_after if isinstance(error, RefusedError) else None
    return (asked or min(_FIRST_PAUSE * 2.0 ** min(failures, 16), _LONGEST_PAUSE)) * random.uniform(1, 1.25)


class Session:
    def __init__(self, address: Address, wire: Wire, timeout: float, max_retries: int) -> None:
        self.address = address
        self.wire = wire
        self.timeout = timeout
        self._max_retries = max_retries

    async def request(
        self,
        method: str,
        path: str,
        reply: type[T],
        *,
        body: object = None,
        query: Mapping[str, str | float | None] | None = None,
        form: Mapping[str, str] | None = None,
        file: tuple[str, IO[bytes]] | None = None,
        idempotency_key: str | None = None,
        seconds: float | None = None,
        repeatable: bool = False,
        retry: bool = True,
    ) -> T:
        """A reply of type `bytes` is the body as it came. `seconds` replaces the session's timeout.

        A POST that may have been carried out is sent again only if it is `repeatable`, or has a key.
        """
        headers = {}
        if idempotency_key:
            headers["Idempotency-Key"] = quote(idempotency_key, string.punctuation, errors="backslashreplace")
        if self.address.key:
            headers["Authorization"] = f"Bearer {self.address.key}"
        if body is not None:
            headers["Content-Type"] = "application/json"
        seconds = self.timeout if seconds is None else seconds
        timeout = httpx2.Timeout(seconds, connect=min(seconds, _CONNECT_SECONDS), pool=None)
        request = httpx2.Request(
            method,
            self.address.root + path,
            params={name: value for name, value in (query or {}).items() if value is not None},
            headers=headers,
            content=None if body is None else _encode(body),
            data=form,
            files={"file": file} if file else None,
            extensions={"timeout": timeout.as_dict()},
        )
        repeatable = repeatable or method != "POST" or bool(idempotency_key)
        failures = 0
        while True:
            try:
                return self._decode(await self._send(request), reply)
            except RequestError as error:
                if not (retry and failures < self._max_retries and _worth_retrying(error, repeatable)):
                    raise
                await self.wire.sleep(pause_after(error, failures))
                failures += 1

    async def pages(self, path: str, item: type[T]) -> list[T]:
        """All of one of OpenAI's lists."""
        items: list[T] = []
        after = None
        while True:
            reply = Page[item]  # type: ignore[valid-type]
            page = await self.request("GET", path, reply, query={"limit": _PAGE_ITEMS, "after": after})
            items += page.data
            after = page.last_id
            if not page.has_more:
                return items

    def foreign(self, error: Exception) -> RequestError:
        """For a reply that is not of its type."""
        return RequestError(
            f"{self.address.root} does not answer as gpupool does ({error}): "
            "check the URL, and that both sides run the same version"
        )

    async def _send(self, request: httpx2.Request) -> httpx2.Response:
        url = self.address.root
        try:
            response = await self.wire.send(request)
        except (httpx2.ConnectError, httpx2.ConnectTimeout, httpx2.ProxyError) as error:
            raise unreachable(url, error) from None
        except httpx2.TimeoutException:
            raise RequestError(f"{url} did not answer in time: see the server's log", passing=True) from None
        except httpx2.HTTPError as error:
            cause = str(error) or type(error).__name__
            advice = "see the server's log" + (", or try https://" if url.startswith("http:") else "")
            raise RequestError(f"The connection to {url} broke ({cause}): {advice}", passing=True) from None
        if not response.is_success:
            raise self._refusal(response)
        return response

    def _decode(self, response: httpx2.Response, reply: type[T]) -> T:
        if reply is bytes:
            return cast(T, response.content)
        try:
            return msgspec.json.decode(response.content, type=reply)
        except (msgspec.DecodeError, UnicodeError) as error:
            raise self.foreign(error) from None

    def _refusal(self, response: httpx2.Response) -> RefusedError:
        status, url = response.status_code, self.address.root
        try:
            fault = msgspec.json.decode(response.content, type=_ErrorReply).error
        except (msgspec.DecodeError, UnicodeError):
            advice = "check that the URL is that of a running gpupool server"
            if response.has_redirect_location:
                advice = f"it has moved to {response.headers['location']}"
            elif status == 413:
                advice = "raise the limit on a request's size in the proxy before the server"
            fault = _Fault(f"{url} answered {status} {response.reason_phrase}: {advice}")
        if status == 401:
            cause = "refused the key" if self.address.key else "needs a key"
            fault.message = f"{url} {cause}: give a valid one in GPUPOOL_API_KEY"
        passing = (
            status in (*_NOT_DONE, *_MAYBE_DONE)
            and fault.code != "budget_exceeded"
            and response.headers.get("X-Should-Retry") != "false"
        )
        retry_after = _seconds(response.headers.get("Retry-After", ""))
        return RefusedError(fault.message, status, fault.code, fault.param, retry_after, passing=passing)


def _encode(body: object) -> bytes:
    """msgspec would write NaN as null, which means the default."""
    try:
        return json.dumps(msgspec.to_builtins(body), ensure_ascii=False, allow_nan=False).encode()
    except (TypeError, ValueError, RecursionError) as error:
        raise RequestError(f"The request cannot be written as JSON: {error}") from None


def _worth_retrying(error: RequestError, repeatable: bool) -> bool:
    untouched = isinstance(error, UnreachableError)
    if isinstance(error, RefusedError):
        if (error.retry_after or 0) > _LONGEST_RETRY_AFTER:
            return False
        untouched = error.status in _NOT_DONE
    return error.passing and (repeatable or untouched)


def unreachable(url: str, error: Exception) -> UnreachableError:
    cause: BaseException | None = error
    while cause and not isinstance(cause, ssl.SSLError):
        cause = cause.__cause__ or cause.__context__
    if isinstance(cause, ssl.SSLCertVerificationError):
        return UnreachableError(
            f"Cannot trust {url} ({getattr(cause, 'verify_message', cause)}): "
            "if it signs its own certificate, ask its admin for the pin, and set GPUPOOL_PIN"
        )
    if isinstance(cause, ssl.SSLError) and cause.reason in ("WRONG_VERSION_NUMBER", "RECORD_LAYER_FAILURE"):
        return UnreachableError(f"{url} does not speak TLS: write the URL with http://")
    advice = "start it with `gpupool up` or `gpupool server`, or check the URL"
    return UnreachableError(
        f"Cannot reach a server at {url} ({str(error) or 'no answer'}): {advice}", passing=True
    )


def _seconds(retry_after: str) -> float | None:
    """The header holds a number of seconds, or a date."""
    with suppress(ValueError, OverflowError):
        if retry_after.replace(".", "").isdecimal():
            return float(retry_after)
        return max(parsedate_to_datetime(retry_after).timestamp() - time.time(), 0)
    return None
