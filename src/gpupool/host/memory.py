"""How much RAM a new load could take without swapping."""

import ctypes
import os
import subprocess
import sys
from pathlib import Path

if sys.platform == "win32":

    def available_ram() -> int:
        # MEMORYSTATUSEX: its size and a percentage in the first word, then total and available RAM.
        status = (ctypes.c_uint64 * 8)(64)
        ctypes.windll.kernel32.GlobalMemoryStatusEx(status)
        return int(status[2])

elif sys.platform == "darwin":

    def available_ram() -> int:
        percent = int(subprocess.check_output(["/usr/sbin/sysctl", "-n", "kern.memorystatus_level"]))
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") * percent // 100

else:

    def available_ram() -> int:
        available = _figure(Path("/proc/meminfo"), "MemAvailable:") * 1024
        # A container sees the whole machine in /proc, and its own limit here.
        limit = Path("/sys/fs/cgroup/memory.max")
        if limit.exists() and (text := limit.read_text().strip()) != "max":
            return min(available, int(text) - _figure(limit.with_name("memory.stat"), "anon"))
        return available

    def _figure(table: Path, name: str) -> int:
        words = table.read_text().split()
        return int(words[words.index(name) + 1])
