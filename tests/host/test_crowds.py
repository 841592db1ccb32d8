"""A server may open more files than a shell's default allows."""

import subprocess
import sys

PROGRAM = """
import resource, socket
from gpupool.host.crowds import prepare_for_crowds
resource.setrlimit(resource.RLIMIT_NOFILE, (256, 1000))
prepare_for_crowds()
print(len([socket.socket() for _ in range(900)]))
"""


def test_the_limit_on_open_files_is_raised_as_far_as_the_system_lets_it():
    assert subprocess.check_output([sys.executable, "-c", PROGRAM], text=True) == "900\n"
