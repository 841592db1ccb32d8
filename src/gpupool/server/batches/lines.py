"""Reads a batch's input file: a request on each line, which is checked as its endpoint would check it."""

import codecs
import io
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import IO, Annotated, NamedTuple

from msgspec import Meta, Raw, Struct

from gpupool.protocol.batches import Endpoint, LineError
from gpupool.protocol.embeddings import EmbeddingRequest, RerankRequest
from gpupool.protocol.events import TaskError
from gpupool.protocol.images import ImageRequest
from gpupool.protocol.limits import Limits
from gpupool.protocol.media import ModelType
from gpupool.protocol.openai.chat import ChatRequest
from gpupool.protocol.openai.completions import CompletionRequest
from gpupool.protocol.openai.decoding import decode, invalid
from gpupool.protocol.openai.generation import required
from gpupool.protocol.orders import Order

MAX_ERRORS = 100  # bad lines reported, after which the reading stops

_SHAPE = "Each line holds one object, with `custom_id` and `body`."
_BLANKS_PER_LINE = 9  # blank lines are free up to this many times the limit on lines

_Request = ChatRequest | CompletionRequest | EmbeddingRequest | RerankRequest | ImageRequest
_ENDPOINTS: dict[Endpoint, tuple[type[_Request], ModelType]] = {
    "/v1/chat/completions": (ChatRequest, "llm"),
    "/v1/completions": (CompletionRequest, "llm"),
    "/v1/embeddings": (EmbeddingRequest, "embedding"),
    "/v1/rerank": (RerankRequest, "rerank"),
    "/v1/images/generations": (ImageRequest, "image_gen"),
}


class _InputLine(Struct, frozen=True):
    custom_id: Annotated[str, Meta(min_length=1, max_length=512)]
    body: Raw
    method: str | None = None
    url: str | None = None


class Line(NamedTuple):
    custom_id: str
    offset: int
    size: int


@dataclass
class Contents:
    model: str | None = None
    lines: list[Line] = field(default_factory=list)
    errors: list[LineError] = field(default_factory=list)


def split(file: IO[bytes], limits: Limits) -> Iterator[tuple[int, int, bytes]]:
    """The number, offset and bytes of each line that is not blank. Raises `TaskError` past a limit."""
    # Latin-1 keeps one character to a byte, so offsets stay exact while every kind of line end is found.
    text = io.TextIOWrapper(file, "latin-1", newline="")
    number = offset = requests = 0
    try:
        while line := text.readline(limits.max_body_bytes + 1).encode("latin-1"):
            number += 1
            if len(line) > limits.max_body_bytes:
                raise invalid("file", limits.excess("max_body_bytes", f"The size of line {number} in bytes"))
            requests += (filled := bool(line.removeprefix(codecs.BOM_UTF8).strip()))
            if max(requests, (number - requests) / _BLANKS_PER_LINE) > limits.max_batch_lines:
                raise invalid("file", limits.excess("max_batch_lines", "The number of lines in the file"))
            if filled:
                yield number, offset, line
            offset += len(line)
    finally:
        text.detach()  # the file stays open for its owner


def parse(line: bytes, endpoint: Endpoint, limits: Limits) -> tuple[str, Order]:
    """Its `custom_id`, and its order, whose task has no id yet. Raises `TaskError`."""
    try:
        request = decode(line, _InputLine, limits)
    except TaskError as error:
        cause = str(error).replace("The body", "It", 1)
        raise invalid(error.failure.param, f"{cause} {_SHAPE}") from None
    if "\0" in request.custom_id:
        raise invalid("custom_id", "`custom_id` holds a NUL. Leave that out.")
    if (request.method or "POST").upper() != "POST":
        raise invalid("method", "`method` must be POST.")
    if request.url not in (None, endpoint):
        raise invalid("url", f"`url` must be the batch's endpoint, {endpoint}.")
    try:
        return request.custom_id, _order(decode(bytes(request.body), _ENDPOINTS[endpoint][0], limits), limits)
    except TaskError as error:
        param = error.failure.param
        raise invalid(f"body.{param}" if param else "body", str(error)) from None


def _order(body: _Request, limits: Limits) -> Order:
    match body:
        case EmbeddingRequest():
            return Order(body.to_task("", limits), {"base64": body.encoding_format == "base64"})
        case RerankRequest():
            notes = {
                "top_n": body.top_n or len(body.documents),
                "documents": body.return_documents is not False,
            }
            return Order(body.to_task("", limits), dict(notes))
        case ImageRequest():
            required(body.model, "model")
            return Order(body.to_task("", limits), {"urls": body.response_format == "url"})
    return Order(body.to_task("", "", limits))


def model_type(endpoint: Endpoint) -> ModelType:
    return _ENDPOINTS[endpoint][1]


def survey(file: IO[bytes], endpoint: Endpoint, limits: Limits) -> Contents:
    contents = Contents()
    numbers: dict[str, int] = {}  # by custom id

    def report(number: int, code: str, param: str | None, message: str) -> None:
        contents.errors.append(LineError(code, f"Line {number}: {message}", param, number))

    for number, offset, line in split(file, limits):
        if len(contents.errors) == MAX_ERRORS:
            break
        try:
            custom_id, order = parse(line, endpoint, limits)
        except TaskError as error:
            report(number, "invalid_request", error.failure.param, str(error))
            continue
        contents.model = contents.model or order.task.model
        if (first := numbers.setdefault(custom_id, number)) != number:
            message = f"`custom_id` {custom_id!r} is also that of line {first}. Give each line its own."
            report(number, "duplicate_custom_id", "custom_id", message)
        elif order.task.model.casefold() != contents.model.casefold():
            message = f"The lines before it name the model {contents.model!r}. Make a batch for each model."
            report(number, "mismatched_model", "body.model", message)
        contents.lines.append(Line(custom_id, offset, len(line)))
    if not contents.lines and not contents.errors:
        contents.errors.append(
            LineError("empty_file", "The file is empty. Give a request on each line.", None, None)
        )
    return contents
