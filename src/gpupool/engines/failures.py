"""What a task's client is told of an exception in an engine."""

import logging

from gpupool.protocol.events import Failed, TaskError

NOT_LOADED = Failed("unavailable", "The model is not loaded. Call load_model() first.")
UNLOADED = Failed("unavailable", "The model was unloaded. Try again.")

log = logging.getLogger(__name__)


def failure_of(error: Exception) -> Failed:
    if isinstance(error, TaskError):
        return error.failure
    log.error("A task failed", exc_info=error)
    return Failed("engine_error", f"The engine failed on this request: {one_line(error)}")


def breakdown(error: BaseException) -> Failed:
    return Failed("engine_crashed", f"The engine broke down: {one_line(error)}")


def one_line(error: BaseException) -> str:
    return " ".join(f"{type(error).__name__}: {error}".split())
