"""Commands that a shell reads back unchanged."""

import json
import subprocess
import sys

import pytest

from gpupool.host.shell import posix_line, powershell_line

AWKWARD = """it's "$(echo é)" `x`; * \u2019"""


@pytest.mark.skipif(sys.platform == "win32", reason="it runs sh")
def test_posix():
    show = "import json, os, sys; print(json.dumps([os.environ['A'], sys.argv[1]]))"
    line = posix_line({"A": AWKWARD}, [sys.executable, "-c", show, AWKWARD])
    assert json.loads(subprocess.check_output(line, shell=True)) == [AWKWARD, AWKWARD]


def test_powershell_doubles_every_kind_of_single_quote():
    line = powershell_line({"A": "b"}, ["run", "--url", "https://a:1/b", AWKWARD])
    assert line == """$env:A='b'; run --url https://a:1/b 'it''s "$(echo é)" `x`; * \u2019\u2019'"""
