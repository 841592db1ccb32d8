"""Children that do not outlive their parent."""

import subprocess
import sys

import psutil
import pytest

from tests.host.liveness import wait_until_gone

PARENT = """
import asyncio, sys
from gpupool.host.processes import spawn

async def main():
    async with spawn([sys.executable, "-c", sys.argv[1]]) as child:
        await child.reader.readline()
        print(child.process.pid, flush=True)
        await asyncio.sleep(600)

asyncio.run(main())
"""
CHILD = """
import ctypes, sys, time
from gpupool.host.processes import exit_group, parent_pipes
from_parent, to_parent = parent_pipes()
{before}
to_parent.write(b"ready\\n")
to_parent.flush()
{after}
"""
linux = pytest.mark.skipif(sys.platform != "linux", reason="it needs prctl")


@pytest.mark.parametrize(
    ("before", "after"),
    [
        pytest.param("", "time.sleep(600)", id="by the kernel", marks=linux),
        pytest.param(
            "if sys.platform == 'linux': ctypes.CDLL(None).prctl(1, 0)",
            "from_parent.read(); exit_group()",
            id="by the end of its pipe",
        ),
    ],
)
def test_a_child_dies_with_a_parent_that_is_killed_outright(before, after):
    command = [sys.executable, "-c", PARENT, CHILD.format(before=before, after=after)]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as parent:
        try:
            child = psutil.Process(int(parent.stdout.readline()))
        finally:
            parent.kill()
    wait_until_gone([child])
