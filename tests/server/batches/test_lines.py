"""Reading a batch's input file."""

import codecs
import io
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpupool.protocol.events import TaskError
from gpupool.protocol.limits import Limits
from gpupool.server.batches.lines import MAX_ERRORS, parse, survey

CHAT = "/v1/chat/completions"
LIMITS = Limits()


def line(custom_id="a", body=None, **fields):
    chat = {"model": "m", "messages": [{"role": "user", "content": "é\x85\u2028\x0c Å"}]} | (body or {})
    request = {"custom_id": custom_id, "method": "POST", "url": CHAT, "body": chat} | fields
    return json.dumps(request, ensure_ascii=False).encode()


def read(data, limits=LIMITS):
    return survey(io.BytesIO(data), CHAT, limits)


@pytest.mark.parametrize("end", [b"\n", b"\r\n", b"\r", b"\n\n", b" \t\r\n \r\n", b"\n" + codecs.BOM_UTF8])
@pytest.mark.parametrize("start", [b"", codecs.BOM_UTF8, codecs.BOM_UTF8 + b"\r\n"])
def test_a_file_reads_alike_however_it_was_saved(start, end):
    clean = [line("a"), line("ü")]
    for data in (start + end.join(clean), start + end.join(clean) + end):
        contents = read(data)
        assert (contents.errors, [each.custom_id for each in contents.lines]) == ([], ["a", "ü"])
        stored = [data[each.offset : each.offset + each.size] for each in contents.lines]
        assert [parse(each, CHAT, LIMITS) for each in stored] == [parse(each, CHAT, LIMITS) for each in clean]


@pytest.mark.parametrize(
    ("bad", "code", "param", "words"),
    [
        (line("b")[:-9], "invalid_request", "content", "It is not valid JSON"),
        (b"[]", "invalid_request", None, "Expected `object`"),
        (b'{"body": {}}', "invalid_request", "custom_id", "required"),
        (line(7), "invalid_request", "custom_id", "Expected `str`"),
        (line("b\0"), "invalid_request", "custom_id", "NUL"),
        (line("b").decode().encode("cp1252", "ignore"), "invalid_request", "content", "not UTF-8"),
        (line("b", method="GET"), "invalid_request", "method", "must be POST"),
        (line("b", url="/v1/completions"), "invalid_request", "url", CHAT),
        (line("b", {"temperature": 9}), "invalid_request", "body.temperature", "<= 2"),
        (line("b", {"model": "other"}), "mismatched_model", "body.model", "'m'"),
        (line("a"), "duplicate_custom_id", "custom_id", "also that of line 1"),
    ],
)
def test_a_bad_line_is_reported_by_its_number(bad, code, param, words):
    [error] = read(b"\r\n".join([line("a"), b"", bad, line("z", {"model": "M"})])).errors
    assert (error.line, error.code, error.param) == (3, code, param)
    assert error.message.startswith("Line 3: ")
    assert words in error.message


def test_a_file_of_another_kind_gives_few_errors():
    assert len(read(b"a,b\n" * 1000).errors) == MAX_ERRORS
    assert "UTF-8" in read(line().decode().encode("utf-16")).errors[0].message
    assert [error.code for error in read(b" \r\n").errors] == ["empty_file"]


@pytest.mark.parametrize(
    ("data", "limit"),
    [(b"x\n" * 10**6, "LINES"), (b"\n" * 10**6, "LINES"), (b"x" * 10**6, "BODY_BYTES")],
    ids=["lines", "blanks", "length"],
)
def test_a_file_past_a_limit_is_refused_before_it_is_all_read(data, limit):
    file = io.BytesIO(data)
    with pytest.raises(TaskError, match=limit):
        survey(file, CHAT, Limits(max_batch_lines=3, max_body_bytes=1000))
    assert file.tell() < 10**5


def test_blank_lines_do_not_count_against_the_limit():
    assert len(read(b"\n\n".join(map(line, "abc")), Limits(max_batch_lines=3)).lines) == 3


@settings(derandomize=True, deadline=None, database=None)
@given(st.integers(0, 300), st.integers(0, 9), st.binary(max_size=6))
def test_any_damage_gives_errors_or_lines_that_can_run(at, cut, patch):
    data = line("a") + b"\n" + line("b")
    data = data[:at] + patch + data[at + cut :]
    contents = read(data)
    assert contents.errors or contents.lines
    for each in contents.lines:
        assert parse(data[each.offset : each.offset + each.size], CHAT, LIMITS)[0] == each.custom_id
