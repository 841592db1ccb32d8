"""Fits a process to hold thousands of connections."""

import gc
import sys

# Systems commonly allow 1,024 or 256 unless asked. macOS grants no more than this, whatever it reports.
_OPEN_FILES = 10_240 if sys.platform == "darwin" else 2**16
# Messages in flight outlive the default 700 allocations, and so set off full collections, again and again.
_ALLOCATIONS_A_COLLECTION = 100_000


def prepare_for_crowds() -> None:
    """Call it once the program's modules are imported."""
    gc.freeze()
    gc.set_threshold(_ALLOCATIONS_A_COLLECTION)
    if sys.platform != "win32":
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        wanted = _OPEN_FILES if hard == resource.RLIM_INFINITY else min(hard, _OPEN_FILES)
        if soft != resource.RLIM_INFINITY and soft < wanted:
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
