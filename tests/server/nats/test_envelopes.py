"""Whatever a broker loses, repeats or alters, what is opened is a whole batch that was sent, in order."""

from hypothesis import given
from hypothesis import strategies as st

from gpupool.server.nats.envelopes import Opener, Sealer

KEY = b"k" * 32
BATCHES = [bytes([n]) * size for n, size in enumerate((1, 4, 5, 11))]


def sealed(sealer, subject="it"):
    return [piece for batch in BATCHES for piece in sealer.pieces(subject, batch, 4)]


def opened(pieces, opener=None):
    return list(filter(None, map((opener or Opener(KEY, "it")).feed, pieces)))


def test_two_senders_pieces_may_alternate():
    pairs = zip(sealed(Sealer(KEY)), sealed(Sealer(KEY)), strict=True)
    assert opened(piece for pair in pairs for piece in pair) == [each for each in BATCHES for _ in range(2)]


@given(st.lists(st.integers(0, 6), max_size=30))
def test_no_order_of_pieces_gives_a_batch_twice_late_or_in_part(order):
    pieces = sealed(Sealer(KEY))
    found = opened(pieces[index] for index in order)
    assert found == [batch for batch in BATCHES if batch in found]


def test_a_piece_of_another_key_or_subject_or_with_any_byte_changed_is_dropped():
    piece = sealed(Sealer(KEY))[0]
    altered = [piece[:at] + bytes([piece[at] ^ 1]) + piece[at + 1 :] for at in range(len(piece))]
    assert (
        opened([*sealed(Sealer(b"o" * 32)), *sealed(Sealer(KEY), "other"), *altered, b"", piece[:-1]]) == []
    )


def test_a_batch_that_stops_growing_is_forgotten():
    *_, first, second, third = sealed(Sealer(KEY))
    for sweeps, expected in (1, BATCHES[-1:]), (2, []):
        opener = Opener(KEY, "it")
        opener.feed(first)
        for _ in range(sweeps):
            opener.sweep()
        assert opened([second, third], opener) == expected
