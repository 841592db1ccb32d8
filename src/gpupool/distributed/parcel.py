"""A step on its way round a ring, and the checks on one that another machine sent."""

from array import array
from typing import Annotated, NamedTuple

import msgspec
import numpy as np
import torch
from msgspec import Meta, Struct

from gpupool.distributed.tensors import TensorError, deserialize_tensor, serialize_tensor
from gpupool.errors import GpupoolError
from gpupool.runtime.pages import pages_for
from gpupool.runtime.step import Span, Step

MAX_ROWS = 4096  # in a step

_Count = Annotated[int, Meta(ge=0, lt=2**31)]


class BadParcel(GpupoolError):
    pass


class Parcel(NamedTuple):
    number: int  # counts up from 1 within an epoch
    step: Step  # with no tokens. On the last hop, with no spans either
    states: torch.Tensor  # float32 [rows, hidden size]. On the last hop, only the step's output rows
    spoiled_by: int | None = None  # the first member whose states were not finite


class _Packed(Struct, array_like=True):
    number: _Count
    spans: list[tuple[_Count, _Count, bytes, _Count]]  # as `Span`, with page ids as int32
    layers: tuple[_Count, _Count] | None
    states: bytes
    spoiled_by: _Count | None


_DECODER = msgspec.msgpack.Decoder(_Packed)


def pack(parcel: Parcel) -> bytes:
    spans = [(span.start, span.length, span.pages.tobytes(), span.outputs) for span in parcel.step.spans]
    states = serialize_tensor(parcel.states)
    layers = (kept.start, kept.stop) if (kept := parcel.step.layers) else None
    return msgspec.msgpack.encode(_Packed(parcel.number, spans, layers, states, parcel.spoiled_by))


def unpack(data: bytes, sender: int, hidden_size: int) -> Parcel:
    """Raises `BadParcel`. The receiver, not the sender, sees to it that NaN is laid at the right door."""
    try:
        packed = _DECODER.decode(data)
        states = deserialize_tensor(packed.states)
        spans = [
            Span(start, length, array("i", ids), outputs) for start, length, ids, outputs in packed.spans
        ]
    except (TensorError, msgspec.DecodeError, ValueError, RecursionError) as error:
        raise BadParcel("it cannot be read") from error
    if states.dtype != torch.float32 or states.shape[1:] != (hidden_size,):
        raise BadParcel(f"its states are not float32 rows of {hidden_size}")
    if (spoiled_by := packed.spoiled_by) is not None and spoiled_by > sender:
        raise BadParcel("it blames a member that it has not passed")
    if spoiled_by is None and not np.isfinite(states.numpy()).all():
        spoiled_by = sender
    return Parcel(
        packed.number, Step(spans, [], range(*packed.layers) if packed.layers else None), states, spoiled_by
    )


def check_step(parcel: Parcel, pages: int, context: int) -> None:
    """Raises `BadParcel` for whatever would make a kernel read or write outside its memory."""
    spans = parcel.step.spans
    if not 0 < sum(span.length for span in spans) == len(parcel.states) <= MAX_ROWS:
        raise BadParcel("its spans and its states differ in length")
    for start, length, ids, outputs in spans:
        if (
            not length
            or outputs > length
            or start + length > context
            or len(ids) != pages_for(start + length)
        ):
            raise BadParcel("a span does not match its pages, or passes the model's context")
    named = parcel.step.layout.pages
    if named.min() < 0 or named.max() >= pages:
        raise BadParcel("it names a page that is not here")
