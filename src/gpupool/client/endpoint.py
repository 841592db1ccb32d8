"""The two OpenAI routes that the commands use: the list of models, and streamed chat."""

import json
from collections.abc import Generator, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Self, TypedDict

import httpx2
import msgspec
from msgspec import Struct

from gpupool.client.address import Address
from gpupool.client.session import unreachable
from gpupool.errors import GpupoolError

# A first token can wait behind a model's load and a long prefill.
_TIMEOUT = httpx2.Timeout(600, connect=10)


class EndpointError(GpupoolError):
    """A server could not be reached, refused a request, or broke off its answer."""


class BrokenOff(EndpointError):
    """A stream ended with no finish reason."""


class Message(TypedDict):
    role: str
    content: str


class Usage(Struct, frozen=True):
    prompt_tokens: int
    completion_tokens: int


class Piece(Struct, frozen=True):
    """What one event of a stream adds to the answer."""

    text: str = ""
    reasoning: str = ""
    finish_reason: str | None = None
    usage: Usage | None = None


class _Delta(Struct):
    content: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None


class _Choice(Struct):
    delta: _Delta | None = None
    finish_reason: str | None = None


class _Chunk(Struct):
    choices: list[_Choice] | None = None
    usage: Usage | None = None
    error: Any = None


class _Model(Struct):
    id: str


class _Models(Struct):
    data: list[_Model] | None


_decode_chunk = msgspec.json.Decoder(_Chunk).decode


class Endpoint:
    """A connection to one server, which several threads may share."""

    def __init__(self, address: Address) -> None:
        self.url = address.url
        self._has_key = bool(address.key)
        self._http = address.http(
            httpx2.Client,
            base_url=address.url,
            headers={"Authorization": f"Bearer {address.key}"} if address.key else {},
            timeout=_TIMEOUT,
            limits=httpx2.Limits(max_keepalive_connections=0),  # llama.cpp drops one after a stream
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._http.close()

    def first_model(self) -> str:
        with self._explained():
            response = self._http.get("models", timeout=30)
            self._check(response)
            models = msgspec.json.decode(response.content, type=_Models).data
        if not models:
            raise EndpointError(
                f"{self.url} serves no model now: give --model, or see why in `gpupool status`"
            )
        return models[0].id

    def chat(
        self, model: str, messages: Sequence[Message], **options: object
    ) -> Generator[Piece, None, None]:
        """Stream one answer. Closing the generator hangs up, which stops the server's work."""
        body = json.dumps({"model": model, "messages": messages, "stream": True, **options})
        headers = {"Content-Type": "application/json"}
        finished = False
        with (
            self._explained(),
            self._http.sse("chat/completions", method="POST", content=body, headers=headers) as events,
        ):
            self._check(events.response)
            for event in events:
                if event.data and event.data != "[DONE]":
                    piece = self._piece(_decode_chunk(event.data))
                    finished = finished or piece.finish_reason is not None
                    yield piece
        if not finished:
            raise BrokenOff(f"{self.url} broke off its answer: see the server's log, and try again")

    def _piece(self, chunk: _Chunk) -> Piece:
        if chunk.error:
            raise EndpointError(f"{self.url} failed during its answer: {_error_text(chunk.error)}")
        choice = chunk.choices[0] if chunk.choices else _Choice()
        delta = choice.delta or _Delta()
        reasoning = delta.reasoning or delta.reasoning_content or ""
        return Piece(delta.content or "", reasoning, choice.finish_reason or None, chunk.usage)

    def _check(self, response: httpx2.Response) -> None:
        if response.is_success:
            return
        if response.status_code in (401, 403):
            cause = "refused the key" if self._has_key else "needs a key"
            raise EndpointError(f"{self.url} {cause}: give a valid one in GPUPOOL_API_KEY or --api-key")
        if response.has_redirect_location:
            raise EndpointError(f"{self.url} has moved to {response.headers['location']}: use that URL")
        try:
            detail = _error_text(json.loads(response.read()))
        except ValueError:
            detail = "check that the URL is that of a running OpenAI-compatible server"
        raise EndpointError(f"{response.url} answered {response.status_code}: {detail}")

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (httpx2.ConnectError, httpx2.ConnectTimeout) as error:
            raise EndpointError(str(unreachable(str(self.url), error))) from None
        except (httpx2.SSEError, msgspec.DecodeError, UnicodeError) as error:
            raise EndpointError(
                f"{self.url} does not answer as OpenAI does ({error}): check the URL"
            ) from None
        except httpx2.HTTPError as error:
            cause = str(error) or type(error).__name__
            raise EndpointError(
                f"The connection to {self.url} broke ({cause}): see the server's log"
            ) from None


def _error_text(error: object) -> str:
    if isinstance(error, dict) and (
        inner := error.get("error") or error.get("message") or error.get("detail")
    ):
        return _error_text(inner)
    return str(error)[:500]
