"""How long `gpupool --help` takes, from the start of its process to the end.

python benchmarks/startup.py
"""

import statistics
import subprocess
import sys
import time

ROUNDS, TARGET_SECONDS = 21, 0.5
COMMANDS = {"python alone": ("-c", "pass"), "gpupool --help": ("-m", "gpupool", "--help")}


def seconds(words: tuple[str, ...]) -> float:
    start = time.perf_counter()
    subprocess.run([sys.executable, *words], stdout=subprocess.DEVNULL, check=True)
    return time.perf_counter() - start


def main() -> int:
    _, *rounds = [{name: seconds(words) for name, words in COMMANDS.items()} for _ in range(ROUNDS + 1)]
    medians = {name: statistics.median(each[name] for each in rounds) for name in COMMANDS}
    for name, median in medians.items():
        print(f"{name:16}{median * 1000:5.0f} ms, at most {max(each[name] for each in rounds) * 1000:.0f}")
    return int(medians["gpupool --help"] >= TARGET_SECONDS)


if __name__ == "__main__":
    sys.exit(main())
