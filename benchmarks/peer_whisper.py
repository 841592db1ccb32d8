"""Transcribe with faster-whisper. This runs in its environment, not in gpupool's.

A line of input names a way, `batched` or `sequential`, and a file. A line of output is its seconds and text.
"""

import argparse
import json
import sys
import time

from faster_whisper import BatchedInferencePipeline, WhisperModel  # type: ignore[import-not-found]

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model")
parser.add_argument("--threads", type=int, required=True)
args = parser.parse_args()

model = WhisperModel(args.model, device="cpu", compute_type="float32", cpu_threads=args.threads)
alike = {"beam_size": 1, "best_of": 1, "vad_filter": True, "without_timestamps": False}
for line in sys.stdin:
    way, recording = json.loads(line)
    start = time.perf_counter()
    if way == "batched":
        segments, _ = BatchedInferencePipeline(model).transcribe(recording, batch_size=16, **alike)
    else:
        segments, _ = model.transcribe(recording, condition_on_previous_text=False, **alike)
    text = "".join(segment.text for segment in segments)
    print(json.dumps([time.perf_counter() - start, text]), flush=True)
