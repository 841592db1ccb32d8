"""Cutting messages into pieces and joining them again."""

import random
from contextlib import suppress

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpupool.protocol.events import Accepted, Delta, Event, Logprob, Output
from gpupool.protocol.frames import Events, Submit, ToServer, ToWorker
from gpupool.protocol.tasks import GenerateTask, Sampling, TextPrompt
from gpupool.transport.link import decode, encode
from gpupool.transport.pieces import (
    CONTROL,
    PAYLOAD_BYTES,
    PIECE_BYTES,
    TOKENS,
    Assembler,
    LinkError,
    Outbox,
)

LANES = (CONTROL, TOKENS, "a", "b", "c")
sizes = st.builds(
    lambda whole, off: max(2, whole * PAYLOAD_BYTES + off), st.integers(0, 3), st.integers(-2, 9)
)
SAMPLING = Sampling(5, 0.5, -(2**63), logit_bias={7: -1.0}, stop=("é",))
SCORED = Delta(0, (1,), "é", (Logprob(b"\xc3", float("-inf"), ((b"", -1.0),)),), "stop")
FRAMES = (
    (ToWorker, Submit(GenerateTask("t", "m", (TextPrompt("hi"),), SAMPLING, generated={0: (1, 2)}))),
    (
        ToServer,
        Events([Event("t", 0, 0, Accepted(((1,),), SAMPLING, "f")), Event("t", 0, 1, Output((SCORED,)))]),
    ),
)


def received(outbox):
    assembler = Assembler()
    return [message for piece in iter(outbox.take, None) if (message := assembler.feed(piece)) is not None]


@given(st.lists(st.tuples(st.sampled_from(LANES), sizes, st.integers(0, 3)), max_size=12))
def test_every_lane_delivers_its_messages_whole_and_in_order(script):
    outbox, assembler, sent, pieces = Outbox(), Assembler(), [], []
    for number, (lane, size, takes) in enumerate(script):
        sent.append(bytes([LANES.index(lane), number]) + random.Random(number).randbytes(size - 2))
        assert outbox.put(sent[-1], lane)
        pieces += filter(None, (outbox.take() for _ in range(takes)))
    pieces += iter(outbox.take, None)
    assert all(len(piece) <= PIECE_BYTES for piece in pieces)
    arrived = list(filter(None, map(assembler.feed, pieces)))
    assert sorted(arrived, key=lambda message: message[0]) == sorted(sent)


def test_control_goes_first_then_tokens_and_a_long_message_holds_up_no_short_one():
    outbox, long = Outbox(), bytes(10 * PIECE_BYTES)
    for message, lane in ((long, "a"), (b"short", "b"), (b"tokens", TOKENS), (b"control", CONTROL)):
        outbox.put(message, lane)
    assert received(outbox) == [b"control", b"tokens", b"short", long]


def test_a_full_outbox_refuses_bulk_but_not_control_and_regains_its_room():
    outbox = Outbox(capacity=1600)
    for _ in range(2):
        assert outbox.put(bytes(1400), "a")
        assert not outbox.put(b"x", "b")
        assert outbox.put(b"x", CONTROL)
        assert len(received(outbox)) == 2


def test_a_dropped_lane_gives_back_its_room_and_ends_only_the_message_that_it_has_begun():
    outbox, assembler, long = Outbox(capacity=16 * PIECE_BYTES), Assembler(), bytes(2 * PIECE_BYTES)
    for lane in "aabbc":
        outbox.put(long, lane)
    assembler.feed(outbox.take())
    for lane in "abd":
        outbox.drop(lane)
    assert [outbox.holds(lane) for lane in "abc"] == [True, False, True]
    assert [each for each in map(assembler.feed, iter(outbox.take, None)) if each] == [long, long]
    assert outbox.put(bytes(14 * PIECE_BYTES), "a")


def test_unfinished_messages_are_bounded_and_finished_ones_are_not():
    outbox, assembler = Outbox(), Assembler(capacity=2 * PIECE_BYTES)
    for _ in range(5):
        outbox.put(bytes(3 * PAYLOAD_BYTES), "a")
        assert [assembler.feed(outbox.take()) is None for _ in range(3)] == [True, True, False]
    for lane in "abc":
        outbox.put(bytes(2 * PAYLOAD_BYTES), lane)
    assembler.feed(outbox.take())
    assembler.feed(outbox.take())
    with pytest.raises(LinkError, match="too large"):
        assembler.feed(outbox.take())


@given(st.lists(st.tuples(st.binary(max_size=9), st.sampled_from([0, PAYLOAD_BYTES, PIECE_BYTES]))))
def test_any_bytes_give_a_message_or_a_link_error(pieces):
    assembler = Assembler()
    for start, padding in pieces:
        with suppress(LinkError):
            assembler.feed(start + bytes(padding))


@pytest.mark.parametrize(("kind", "frame"), FRAMES)
@given(st.lists(st.tuples(st.integers(0, 999), st.integers(0, 2), st.binary(max_size=4)), max_size=4))
def test_a_frame_survives_the_trip_and_a_damaged_one_raises_only_a_link_error(kind, frame, edits):
    decoder, message = msgspec.msgpack.Decoder(kind), encode(frame)
    assert decode(decoder, message) == frame
    for position, removed, inserted in edits:
        position %= len(message)
        message = message[:position] + inserted + message[position + removed :]
    with suppress(LinkError):
        assert isinstance(decode(decoder, message), kind)
