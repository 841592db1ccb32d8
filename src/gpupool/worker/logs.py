"""Where the log of a worker, and of its engines' processes, goes."""

import logging


def log_to_stderr(level: int) -> None:
    """`level` is for gpupool alone: at their lower levels, libraries log URLs, headers and payloads."""
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", datefmt="%H:%M:%S")
    logging.getLogger("gpupool").setLevel(level)
