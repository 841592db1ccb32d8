"""Time the transcription of ten minutes of speech beside faster-whisper, on the CPU.

Both compute in float32, decode greedily with timestamps, skip silence and tell the language by ear. A run
takes the file's bytes to text. The exit status is 1 if gpupool is slower than faster-whisper's better way.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from queue import SimpleQueue

from spoken import recording, word_error_rate

from gpupool.engines import BaseEngine, get_engine
from gpupool.engines.inference import read_events
from gpupool.errors import GpupoolError
from gpupool.hub import fetch_model
from gpupool.protocol.events import Event
from gpupool.protocol.media import SpeechTask, Transcript
from gpupool.protocol.orders import result_of
from gpupool.protocol.speech import whole_text

PEER = "faster-whisper==1.2.1"
WAYS = ("gpupool", "batched", "sequential")


def prepare_peer(root: Path, model: str) -> tuple[Path, Path]:
    """Its Python, and the model converted from the checkpoint that gpupool reads."""
    python, converted = root / "bin" / "python", root / model.replace("/", "--")
    if not python.exists():
        subprocess.run([sys.executable, "-m", "venv", root], check=True)
        subprocess.run([python, "-m", "pip", "install", "--quiet", PEER], check=True)
    if not (converted / "model.bin").exists():
        # The converter needs torch and transformers, so it runs here, and finds itself there.
        packages = next(root.glob("lib/*/site-packages"))
        script = (
            "import sys; sys.path.append(sys.argv.pop(1)); "
            "from ctranslate2.converters.transformers import main; main()"
        )
        flags = [
            "--model",
            str(fetch_model(model, kind="whisper")),
            "--output_dir",
            str(converted),
            "--force",
        ]
        subprocess.run(
            [sys.executable, "-c", script, packages, *flags, "--copy_files", "tokenizer.json"], check=True
        )
    return python, converted


def ours(engine: BaseEngine, file: Path) -> tuple[float, str]:
    start = time.perf_counter()
    arrivals: SimpleQueue[Event] = SimpleQueue()
    engine.submit(SpeechTask(file.read_bytes(), id="timed", model=""), lambda events: arrivals.put(events[0]))
    events = [arrivals.get()]
    while not events[-1].final:
        events.append(arrivals.get())
    return time.perf_counter() - start, whole_text(result_of(read_events(events)[1], Transcript).segments)


def theirs(peer: "subprocess.Popen[str]", way: str, file: Path) -> tuple[float, str]:
    assert peer.stdin
    assert peer.stdout
    print(json.dumps([way, str(file)]), file=peer.stdin, flush=True)
    if not (line := peer.stdout.readline()):
        raise GpupoolError("faster-whisper failed: see its output above")
    seconds, text = json.loads(line)
    return seconds, text


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peer", type=Path, help="a folder for faster-whisper's environment and model")
    parser.add_argument("--model", default="openai/whisper-base")
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()

    python, converted = prepare_peer(args.peer, args.model)
    engine = get_engine("whisper")({"model_id": args.model, "threads": args.threads, "dtype": "float32"})
    engine.load_model()
    if engine.device != "cpu":
        raise GpupoolError("This compares processors: hide the card with CUDA_VISIBLE_DEVICES=''")
    sound, said = recording(60 * args.minutes)
    script = Path(__file__).with_name("peer_whisper.py")
    command: list[str | Path] = [python, script, converted, f"--threads={args.threads}"]
    with (
        tempfile.TemporaryDirectory() as scratch,
        subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as peer,
    ):

        def run(way: str, file: Path) -> tuple[float, str]:
            return ours(engine, file) if way == "gpupool" else theirs(peer, way, file)

        (warm := Path(scratch, "warm.wav")).write_bytes(recording(1, seed=1)[0])
        (file := Path(scratch, "speech.wav")).write_bytes(sound)
        for way in WAYS:
            run(way, warm)
        rounds = [{way: run(way, file) for way in WAYS} for _ in range(args.rounds)]
    engine.unload_model()

    seconds = {way: statistics.median(each[way][0] for each in rounds) for way in WAYS}
    for way in WAYS:
        name = way if way == "gpupool" else f"faster-whisper, {way}"
        print(
            f"{name:28}{seconds[way]:6.1f} s   {word_error_rate(said, rounds[0][way][1]):.1%} of words wrong"
        )
    ratio = min(seconds["batched"], seconds["sequential"]) / seconds["gpupool"]
    print(f"gpupool runs at {ratio:.2f} times the speed of faster-whisper's better way. The target is 1.")
    return int(ratio < 1)


if __name__ == "__main__":
    try:
        sys.exit(main())
    except GpupoolError as error:
        sys.exit(f"error: {error}")
