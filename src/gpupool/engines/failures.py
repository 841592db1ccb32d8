"""What a task's client is told of an exception in an engine."""

import logging

from gpupool.errors import one_line
from gpupool.protocol.events import Failed, TaskError

NOT_LOADED = Failed("unavailable", "The model is not loaded. Call load_model() first.")
UNLOADED = Failed("unavailable", "The model was unloaded. Try again.")

log = logging.getLogger(__name__)


def failure_of(error: Exception) -> Failed:
    if isinstance(error, TaskError):
        return error.failure
    log.error("A task failed", exc_info=error)
    return Failed("engine_error", f"The engine failed on this request: {_named(error)}")


def breakdown(error: BaseException) -> Failed:
    return Failed("engine_crashed", f"The engine broke down: {_named(error)}")


def _named(error: BaseException) -> str:
    return one_line(f"{type(error).__name__}: {error}")
