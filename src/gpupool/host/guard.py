"""The program that runs another, and ends it and all that it started once the parent is gone.

Start it with `spawn`, followed by the command. Its output is the command's, and then how that ended.
"""

import ctypes
import os
import subprocess
import sys
import threading

from gpupool.host.processes import exit_group, spell_exit

_EXTENDED_LIMITS = 9
_KILL_ON_JOB_CLOSE = 0x2000


def _bind_descendants() -> None:
    """Windows has no process groups to kill. It ends a job's processes when the job's owner ends."""
    if sys.platform == "win32":
        kernel = ctypes.windll.kernel32
        job = kernel.CreateJobObjectW(None, None)
        limits = (ctypes.c_uint32 * 36)(0, 0, 0, 0, _KILL_ON_JOB_CLOSE)
        kernel.SetInformationJobObject(job, _EXTENDED_LIMITS, limits, ctypes.sizeof(limits))
        kernel.AssignProcessToJobObject(job, ctypes.c_void_p(-1))  # this process


def _follow_parent() -> None:
    os.read(0, 1)  # nothing is ever written, so it returns only when the pipe ends
    exit_group()


def _main(command: list[str]) -> None:
    _bind_descendants()
    threading.Thread(target=_follow_parent, daemon=True).start()
    try:
        try:
            ending = spell_exit(subprocess.call(command, stdin=subprocess.DEVNULL, stderr=subprocess.STDOUT))
        except OSError as error:
            ending = str(error)
        os.write(1, os.fsencode(f"\n({ending})\n"))
    finally:
        exit_group()


if __name__ == "__main__":
    _main(sys.argv[1:])
