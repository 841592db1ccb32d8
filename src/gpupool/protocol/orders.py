"""The shape of a type of job: its params become an order, and the task's events become its result."""

import json
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Annotated, Any, NamedTuple, TypeVar

from msgspec import Meta, Struct

from gpupool.protocol.events import Accepted, Output, TaskError
from gpupool.protocol.limits import Limits
from gpupool.protocol.openai.decoding import decode, invalid
from gpupool.protocol.tasks import Task

T = TypeVar("T")
P = TypeVar("P", bound=Struct)

DEFAULT_TIMEOUT_SECONDS = 300.0

ModelName = Annotated[str, Meta(min_length=1, max_length=1024)]


class Order(Struct, frozen=True, omit_defaults=True, tag="order"):
    """A job's params, once they are checked."""

    task: Task
    notes: dict[str, str | int] = {}  # params that shape only the result
    file_id: str | None = None  # an uploaded file, which the server reads into a `SpeechTask.audio`


class JobKind(NamedTuple):
    """`order` takes the params, with `model` filled in and no null, and the task's id.

    `result` takes all of a finished task's outputs, and gives what is written as JSON.
    """

    order: Callable[[Mapping[str, Any], str, Limits], Order]
    result: Callable[[Order, Accepted, Sequence[Output]], object]
    seconds_per_byte: float = 0.0  # of its input, added to the default timeout

    def default_timeout(self, media_bytes: int) -> float:
        return DEFAULT_TIMEOUT_SECONDS + round(self.seconds_per_byte * media_bytes)


def read_params(
    params: Mapping[str, Any], schema: type[P], limits: Limits, known: Collection[str] | None = None
) -> P:
    """Read as a request's body is, but a key must be `known`: by default, a field of the schema."""
    known = known or schema.__struct_fields__
    for key in params.keys() - known:
        raise invalid(
            f"{key!s:.64}", f"{key!r:.64} is not a param of this job. They are: {', '.join(known)}."
        )
    try:
        body = json.dumps(dict(params))
    except (TypeError, ValueError) as error:
        raise invalid(None, f"Params may hold only what JSON can: {error}.") from error
    return decode(body.encode(), schema, limits)


def result_of(outputs: Sequence[Output], expected: type[T]) -> T:
    """What a one-shot task gave, from its outputs."""
    if outputs and isinstance(result := outputs[-1].result, expected):
        return result
    raise TaskError("engine_error", "The engine ended the task without its result.")
