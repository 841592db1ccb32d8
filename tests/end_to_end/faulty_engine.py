"""The real engine's process, with faults that a file in its working folder switches on.

Each step takes a while, so that a test can act in the middle of an answer. The file `fault` holds "block" or
"nan", which strikes each step, or "die", which kills the worker in the first step that it is given.
"""

import os
import signal
import threading
import time
from pathlib import Path

from gpupool.engines import create_llm_engine
from gpupool.worker.child import EngineHost


def faulty(kind, keys):
    from gpupool.distributed import member

    run_shards = member.run_shards

    def run(shards, step, hidden):
        fault = Path("fault").read_text() if Path("fault").exists() else None
        if fault == "die":
            Path("fault").resolve().unlink()
            os.kill(os.getppid(), signal.SIGKILL)
        if fault in ("block", "die"):
            threading.Event().wait()
        time.sleep(0.01)
        states = run_shards(shards, step, hidden)
        return states * float("nan") if fault == "nan" else states

    member.run_shards = run
    member.Member._deadline = lambda self, step: 2.0 if Path("fault").exists() else 600.0
    return create_llm_engine(keys)


if __name__ == "__main__":
    EngineHost().run(faulty)
