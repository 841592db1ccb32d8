"""All that reads another machine's bytes refuses them by its own error, or finds them sound."""

import math
import struct
from array import array
from contextlib import suppress

import msgspec
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from gpupool.distributed.parcel import BadParcel, Parcel, _Packed, check_step, pack, unpack
from gpupool.distributed.tensors import TensorError, deserialize_tensor, serialize_tensor
from gpupool.protocol.enrolment import Join, Joined, Refusal
from gpupool.protocol.frames import Hello, ToServer, ToWorker
from gpupool.runtime.step import PAGE_SIZE, Span, Step
from gpupool.runtime.tiers.moves import Move, Moves
from gpupool.transport.link import decode, encode
from gpupool.transport.pieces import LinkError
from tests.fuzz.values import damaged, values

PAGES, CONTEXT, WIDTH = 8, 32, 4
SPANS = [Span(15, 2, array("i", [0, 7]), 1), Span(0, 1, array("i", [3]), 0)]
STEP = Step(SPANS, [], range(2, 4), Moves([Move(1, bytes(32))]), {"req"})


@pytest.mark.parametrize("kind", [ToServer, ToWorker, Hello, Join, Joined | Refusal])
@given(data=st.data())
def test_every_frame_survives_the_trip_and_a_damaged_one_raises_only_a_link_error(kind, data):
    decoder, message = msgspec.msgpack.Decoder(kind), encode(data.draw(values(kind)))
    assert encode(decode(decoder, message)) == message  # as bytes, since NaN differs from itself
    with suppress(LinkError):
        encode(decode(decoder, data.draw(damaged(message))))  # what is taken can be passed on


@given(
    st.integers(0, 11),
    st.lists(st.sampled_from([0, 1, 2, 3, 2**16, 2**31, 2**32 - 1]), max_size=9),
    st.sampled_from([1, 2, 4, 8]),
    st.binary(min_size=1, max_size=8),
)
def test_a_tensor_under_any_header_is_refused_or_has_that_shape(code, shape, item_bytes, filler):
    size = min(math.prod(shape) * item_bytes, 4096)
    data = b"gpt1" + struct.pack(f"<BB{len(shape)}I", code, len(shape), *shape) + (filler * size)[:size]
    with suppress(TensorError):
        tensor = deserialize_tensor(data)
        assert (list(tensor.shape), tensor.nbytes) == (shape, size)
        assert tensor.dtype == torch.bool or serialize_tensor(tensor) == data


@given(damaged(pack(Parcel(1, STEP, torch.ones(3, WIDTH)))) | values(_Packed).map(encode))
def test_any_step_is_refused_or_stays_within_the_pool_and_can_be_passed_on(data):
    try:
        check_step(parcel := unpack(data, 0, WIDTH), PAGES, CONTEXT)
    except BadParcel:
        return
    step = parcel.step
    assert all(0 <= move.page < PAGES for move in (step.moves or Moves()).evicted)
    assert all(0 <= slot < PAGES * PAGE_SIZE for slot in step.layout.slots)
    assert all(0 <= row < len(parcel.states) for row in step.output_rows)
    assert unpack(pack(parcel), 0, WIDTH).step.spans == step.spans
