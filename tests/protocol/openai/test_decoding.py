"""Malformed JSON, and the limits on a body's structure."""

import json
from typing import Any

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpupool.protocol.events import TaskError
from gpupool.protocol.limits import Limits
from gpupool.protocol.openai.chat import ChatRequest
from gpupool.protocol.openai.decoding import decode

LIMITS = Limits()
SHALLOW = Limits(max_json_depth=8)
PUNCTUATION = st.text('"\\[]{},: a', max_size=8)
DOCUMENTS = st.recursive(
    PUNCTUATION | st.integers(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(PUNCTUATION, inner, max_size=3),
    max_leaves=12,
)


def failure(body, schema=ChatRequest, limits=LIMITS):
    with pytest.raises(TaskError) as raised:
        decode(body, schema, limits)
    assert raised.value.failure.code == "invalid_request"
    return raised.value.failure


def depth(value):
    if isinstance(value, dict):
        value = list(value.values())
    return 1 + max(map(depth, value), default=0) if isinstance(value, list) else 0


@pytest.mark.parametrize(
    ("body", "param"),
    [
        (b'{"model": "m", "temperature": NaN, "n": 1}', "temperature"),
        (b'{"model": "m", "top_p": -Infinity, "n": 1}', "top_p"),
        (b'{"model": "m", "min_p": 1e999, "n": 1}', "min_p"),
        (b'{"model": "m", "logit_bias": {"1": 2, "3": NaN}, "n": 1}', "logit_bias"),
        (b'{"model": "m", "seed": ' + b"9" * 5000 + b', "n": 1}', "seed"),
        (b'{"messages": [{"content": "a,\\"b\\": \\ud83d", "role": "user"}], "n": 1}', "content"),
        (b'{"messages": [{"content": "\\ude00 and more", "role": "user"}], "n": 1}', "content"),
        (b'{"messages": [{"content": "caf\xe9", "role": "user"}], "n": 1}', "content"),
        (b'{"stop": "\\ud83d", "n": 1, "model": "m"}', "stop"),
        (b'{"model": "m", "stop": "\\ud83d"}', "stop"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_value_that_json_cannot_hold_names_its_field(body, param):
    found = failure(body)
    assert found.param == param
    assert f"`{param}`" in found.message


@pytest.mark.parametrize("body", [b"", b"null", b"[]", b"{", b"model=m", "{}".encode("utf-16")])
def test_a_body_that_is_no_json_object_is_refused(body):
    assert failure(body).message.startswith("The body is")


@given(DOCUMENTS, st.integers(0, 9))
def test_the_depth_limit_is_exact_whatever_strings_hold(document, wraps):
    for _ in range(wraps):
        document = [[], document]
    body = json.dumps(document).encode()
    if depth(document) <= 8:
        assert decode(body, Any, SHALLOW) == document
    else:
        assert "GPUPOOL_MAX_JSON_DEPTH" in failure(body, Any, SHALLOW).message


@pytest.mark.parametrize("level", [b"[", b'{"a":', b"[[],"])
def test_nesting_that_never_closes_is_refused_unparsed(level):
    assert "limit of 64" in failure(b'{"unknown":' + level * 100_000).message


@pytest.mark.parametrize("item", [1, "a,[", ""])
def test_the_number_of_values_is_bounded(item):
    limits = Limits(max_json_values=10)
    assert len(decode(json.dumps([item] * 10).encode(), Any, limits)) == 10
    for count in (11, 100):
        assert "GPUPOOL_MAX_JSON_VALUES" in failure(json.dumps([item] * count).encode(), Any, limits).message


def test_punctuation_in_a_long_string_is_not_counted():
    document = ['[{,"\\' * 100_000] * 3
    assert decode(json.dumps(document).encode(), Any, Limits(max_json_values=3)) == document
