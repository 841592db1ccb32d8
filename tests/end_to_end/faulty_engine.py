"""The real engine, with faults that files switch on.

`fault`, in the worker's folder, holds "block" or "nan", which strikes each step, or "die", which kills the
worker in the first step that it is given. While the pool's folder has `hold`, steps from the position that it
holds wait, so that a test can act in the middle of an answer.
"""

import math
import os
import signal
import threading
import time
from pathlib import Path

from gpupool.distributed import member
from gpupool.engines import create_llm_engine

FAULT, HOLD = Path("fault"), Path("../hold")


def _read(file):
    try:
        return file.read_text()
    except FileNotFoundError:
        return None


def faulty(kind, keys):
    run_shards = member.run_shards

    def run(shards, step, hidden):
        while not shards[0].layers.start and step.spans[0].start >= float(_read(HOLD) or math.inf):
            time.sleep(0.02)
        fault = _read(FAULT)
        if fault == "die":
            FAULT.resolve().unlink()
            os.kill(int(os.environ["WORKER_PID"]), signal.SIGKILL)
        if fault in ("block", "die"):
            threading.Event().wait()
        states = run_shards(shards, step, hidden)
        return states * math.nan if fault == "nan" else states

    member.run_shards = run
    member.Member._deadline = lambda self, step: 1.0 if _read(FAULT) == "block" else 600.0
    return create_llm_engine(keys)
