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
from gpupool.runtime.tiers.moves import MOST_WANTED, Move, Moves, Receipt, Tier

MAX_ROWS = 4096  # in a step

_Count = Annotated[int, Meta(ge=0, lt=2**31)]
_Moved = list[tuple[_Count, Annotated[bytes, Meta(min_length=32, max_length=32)]]]


class BadParcel(GpupoolError):
    pass


class Parcel(NamedTuple):
    number: int  # counts up from 1 within an epoch
    step: Step  # with no tokens. On the last hop, with no spans either
    states: torch.Tensor  # float32 [rows, hidden size]. On the last hop, only the step's output rows
    spoiled_by: int | None = None  # the first member whose states were not finite, by its own fault
    receipt: Receipt | None = None  # of the members so far, if the step only restores pages. It has no rows
    overflowed: bool = False  # some states are not finite, and a member has found their input to be the cause


class _Packed(Struct, array_like=True):
    number: _Count
    spans: list[tuple[_Count, _Count, bytes, _Count]]  # as `Span`, with page ids as int32
    layers: tuple[_Count, _Count] | None
    states: bytes
    spoiled_by: _Count | None
    moves: tuple[_Moved, _Moved, bool] | None = None  # as `Moves`
    receipt: tuple[list[Tier], Annotated[float, Meta(ge=0, le=1e6)]] | None = None
    labels: Annotated[set[Annotated[str, Meta(max_length=256)]], Meta(max_length=MAX_ROWS)] = set()
    overflowed: bool = False


_DECODER = msgspec.msgpack.Decoder(_Packed)


def pack(parcel: Parcel) -> bytes:
    spans = [(span.start, span.length, span.pages.tobytes(), span.outputs) for span in parcel.step.spans]
    states = serialize_tensor(parcel.states)
    layers = (kept.start, kept.stop) if (kept := parcel.step.layers) else None
    packed = _Packed(parcel.number, spans, layers, states, parcel.spoiled_by)
    packed.labels, packed.overflowed = parcel.step.labels, parcel.overflowed
    if moves := parcel.step.moves:
        packed.moves = list(moves.evicted), list(moves.wanted), moves.patient
    if receipt := parcel.receipt:
        packed.receipt = list(receipt.tiers), receipt.seconds
    return msgspec.msgpack.encode(packed)


def unpack(data: bytes, sender: int, hidden_size: int) -> Parcel:
    """Raises `BadParcel`. NaN that no member has accounted for is laid at the sender's door."""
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
    if spoiled_by is None and not packed.overflowed and not is_finite(states):
        spoiled_by = sender
    moves = None
    if packed.moves:
        evicted, wanted, patient = packed.moves
        moves = Moves([Move(*each) for each in evicted], [Move(*each) for each in wanted], patient)
    step = Step(spans, [], range(*packed.layers) if packed.layers else None, moves, packed.labels)
    receipt = Receipt(*packed.receipt) if packed.receipt else None
    return Parcel(packed.number, step, states, spoiled_by, receipt, packed.overflowed)


def is_finite(states: torch.Tensor) -> bool:
    return bool(np.isfinite(states.numpy()).all())


def check_step(parcel: Parcel, pages: int, context: int) -> None:
    """Raises `BadParcel` for whatever would make a kernel read or write outside its memory."""
    spans, moves = parcel.step.spans, parcel.step.moves or Moves()
    if len(moves.evicted) > min(pages, MAX_ROWS) or len(moves.wanted) > MOST_WANTED:
        raise BadParcel("it moves too many pages")
    if any(each.page >= pages for each in (*moves.evicted, *moves.wanted)):
        raise BadParcel("it moves a page that is not here")
    if parcel.receipt or moves.wanted:
        if spans or len(parcel.states) or not parcel.receipt:
            raise BadParcel("it restores pages, but has rows or no receipt")
        return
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
    if not parcel.step.keeps_within(pages):
        raise BadParcel("it names a page that is not here")
