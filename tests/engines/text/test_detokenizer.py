"""Streamed text equals the tokenizer's own decode, for byte-level and SentencePiece vocabularies."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoTokenizer

from gpupool.engines.text.detokenizer import Detokenizer
from gpupool.engines.text.tokenizer import Tokenizer
from tests.engines.tiny import BOS, ID, PIECES, byte_ids, ids, sentencepiece

SENTENCEPIECE = sentencepiece()
TINY = Tokenizer(SENTENCEPIECE)

# Whole characters only: where bytes are broken, SentencePiece's decoder also discards their sound neighbours.
whole_pieces = st.sampled_from([(ID[piece],) for piece in PIECES if not piece.startswith("<0x")])
spaces = st.sampled_from([ids("▁"), ids("▁▁"), ids("▁Hello"), byte_ids(b" "), (BOS,), (len(PIECES) + 1,)])
spelled_out = st.characters(codec="utf-8").map(lambda character: byte_ids(character.encode()))
sentencepiece_ids = st.lists(whole_pieces | spaces | spelled_out).map(lambda groups: sum(groups, ()))


@pytest.fixture(scope="module")
def byte_level(smol):
    return AutoTokenizer.from_pretrained(smol), Tokenizer.load(smol)


def stream(tokenizer, tokens, after=()):
    detokenizer = Detokenizer(tokenizer, after)
    return [*map(detokenizer.push, tokens), detokenizer.flush()]


@given(st.lists(st.integers(0, 300) | st.integers(0, 49_200)))
def test_byte_level_stream_equals_the_whole_decode(byte_level, tokens):
    reference, tokenizer = byte_level
    assert "".join(stream(tokenizer, tokens)) == reference.decode(tokens, skip_special_tokens=True)


@given(sentencepiece_ids)
def test_sentencepiece_stream_equals_the_whole_decode(tokens):
    assert "".join(stream(TINY, tokens)) == SENTENCEPIECE.decode(list(tokens), skip_special_tokens=True)


@given(st.text(), st.data())
def test_a_prompt_and_its_continuation_join_up_wherever_they_are_cut(byte_level, text, data):
    for reference, tokenizer in (byte_level, (SENTENCEPIECE, TINY)):
        tokens = tokenizer.encode_document(text)
        cut = data.draw(st.integers(0, len(tokens)))
        pieces = stream(tokenizer, tokens[:cut])[:-1] + stream(tokenizer, tokens[cut:], after=tokens[:cut])
        assert "".join(pieces) == reference.decode(tokens, skip_special_tokens=True)


def test_every_tokens_bytes_decode_as_the_token_does(byte_level):
    reference, tokenizer = byte_level
    for token in range(len(reference)):
        assert tokenizer.spell(token).decode(errors="replace") == reference.decode([token])


def test_the_bytes_of_partial_tokens_are_exact(byte_level):
    text = "naïve 中文 🫠 \ufffd"
    for tokenizer in (byte_level[1], TINY):
        assert b"".join(map(tokenizer.spell, tokenizer.encode(text))).lstrip() == text.encode()


def test_an_emoji_over_four_tokens_is_held_back():
    assert stream(TINY, byte_ids("🫠".encode())) == ["", "", "", "🫠", ""]


def test_a_text_that_ends_inside_a_character_ends_in_a_replacement():
    assert stream(TINY, byte_ids("a🫠".encode()[:3])) == ["a", "", "", "\ufffd"]


def test_the_leading_space_is_dropped_only_where_a_text_opens():
    assert stream(TINY, ids("▁world"))[0] == "world"
    assert stream(TINY, ids("▁world"), after=(BOS,))[0] == "world"
    assert stream(TINY, ids("▁world"), after=(BOS, ID["▁Hello"]))[0] == " world"
