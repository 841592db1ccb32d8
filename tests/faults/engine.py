"""The real engine on a tiny model, slowed so that faults find it at work. A file shows its pages in use."""

import os
import threading
import time
from pathlib import Path

from gpupool.engines import create_llm_engine
from gpupool.engines.native.engine import LLMEngine
from gpupool.protocol.timing import Timing
from gpupool.runtime import pace
from gpupool.runtime.paged_runner import PagedRunner
from tests.faults import sabotage
from tests.faults.schedule import TIMING

_STEP_SECONDS = 0.04
_launch = PagedRunner.launch


def _launch_slowly(runner):
    time.sleep(_STEP_SECONDS * runner.busy)
    _launch(runner)


PagedRunner.launch = _launch_slowly
LLMEngine.timing = Timing(**TIMING)
pace.measure_pace = lambda *_: (1e10, 1e11)  # measuring would take a second of each worker's start


def watched(kind, keys):
    sabotage.apply(sabotage.IN_ENGINES)
    engine, file = create_llm_engine(keys), Path(f"pages-{os.getpid()}")

    def watch():
        shown = None
        while True:
            if shown != (shown := engine.get_status().get("pages_in_use", 0)):
                file.with_suffix(".new").write_text(str(shown))
                file.with_suffix(".new").replace(file)
            time.sleep(0.5)

    threading.Thread(target=watch, daemon=True).start()
    return engine
