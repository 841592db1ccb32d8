"""The two forms of the log."""

import json
import subprocess
import sys

import pytest

PROGRAM = """
import logging, sys, warnings
from gpupool.host.logs import log_format, log_to_stderr, request_id, trace

log_to_stderr(int(sys.argv[2]), sys.argv[1])
assert log_format() == sys.argv[1]
trace("task.ended", "one", model='a"\\n\\x1b\\ud800', tokens=0, route=None)
request_id.set("two")
logging.getLogger("gpupool.test").error("%s failed", "It", exc_info=ValueError("two\\nlines"))
if sys.argv[1] == "json":
    warnings.warn("of a library")
"""


def logged(form, level):
    run = subprocess.run([sys.executable, "-c", PROGRAM, form, str(level)], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    return run.stderr.splitlines()


def test_json_is_one_object_on_each_line():
    traced, failed, warned = map(json.loads, logged("json", 20))
    assert traced.pop("time").endswith("+00:00")
    assert traced == {
        "level": "info",
        "logger": "gpupool.trace",
        "message": "task.ended",
        "request_id": "one",
        "model": 'a"\n\x1b\ud800',
        "tokens": 0,
    }
    assert (failed["message"], failed["request_id"]) == ("It failed", "two")
    assert failed["exception"] == "ValueError: two\nlines"
    assert "of a library" in warned["message"]


@pytest.mark.parametrize("level", [10, 20])
def test_text_follows_requests_only_when_debugging(level):
    *traced, failed, _, _ = (line.partition(" ")[2] for line in logged("text", level))
    assert failed == 'ERROR It failed request_id="two"'
    expected = r'INFO task.ended request_id="one" model="a\"\n\u001b\ud800" tokens=0'
    assert traced == [expected] * (level == 10)
