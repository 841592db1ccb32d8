"""The program of an engine's process: load one model and run the worker's tasks on it, or only measure."""

import gc
import logging
import math
import os
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, cast

import msgspec

from gpupool.engines.base import BaseEngine
from gpupool.engines.member import RingMember
from gpupool.errors import AccessError, GpupoolError
from gpupool.host.logs import log_to_stderr
from gpupool.host.processes import exit_group, parent_pipes
from gpupool.hub import watch_downloads
from gpupool.protocol.assignments import Download
from gpupool.protocol.events import Event, Failed, TaskError
from gpupool.protocol.frames import Events, Submit
from gpupool.protocol.media import ModelType
from gpupool.worker.pipe import (
    LENGTH,
    Cancel,
    Command,
    FindModel,
    Found,
    Join,
    Leave,
    Load,
    Loaded,
    LoadFailed,
    MeasureModel,
    MeasureSpace,
    Need,
    Passed,
    Progress,
    Reply,
    Reported,
    Start,
    pack,
)
from gpupool.worker.placement import Space

log = logging.getLogger("gpupool.worker.child")  # `__name__` is "__main__"
_COMMANDS: msgspec.msgpack.Decoder[Command] = msgspec.msgpack.Decoder(Command)
_PROGRESS_EVERY = 1.0  # seconds. Each report becomes a `Status`


class EngineHost:
    _engine: BaseEngine  # set before the worker hears `Loaded`, and so before any command

    def __init__(self) -> None:
        self._from_worker, self._to_worker = parent_pipes()
        self._writing = threading.Lock()
        self._progress_due = 0.0

    def run(self, make_engine: Callable[[ModelType, dict[str, Any]], BaseEngine]) -> None:
        thresholds = gc.get_threshold()
        gc.set_threshold(100_000, 50, 100)  # full collections would take a fifth of the imports' time
        start = msgspec.msgpack.decode(self._read(), type=Start)
        errand = start.errand
        log_to_stderr(start.log_level, start.log_format)
        threading.excepthook = _crash
        # It reads during the load as well, since the end of the pipe tells of the worker's death.
        threading.Thread(target=self._obey, name="commands", daemon=True).start()
        watch_downloads(self.show_progress)
        try:
            if isinstance(errand, MeasureSpace):
                self._send(self.measure_space(errand))
            elif isinstance(errand, MeasureModel):
                self._send(self.measure_model(errand))
            elif isinstance(errand, FindModel):
                self._send(self.find_model(errand))
            else:
                self._engine = make_engine(errand.kind, errand.keys)
                self._engine.load_model()
                self._progress_due = math.inf
                gc.freeze()  # so that no stream pauses while all of torch's objects are searched
                gc.set_threshold(*thresholds)
                self._send(Loaded(self._engine.describe()))
                with suppress(Exception):  # an engine logs its own breakdown
                    self._engine.wait()
        except GpupoolError as error:
            self._send(LoadFailed(str(error), isinstance(error, AccessError)))
        except Exception as error:
            log.debug("The load failed", exc_info=True)
            cause = " ".join(f"{type(error).__name__}: {error}".split())
            subject = errand.keys["model_id"] if isinstance(errand, Load | MeasureModel) else "a model"
            self._send(LoadFailed(f"Cannot load {subject} ({cause}). Set GPU_LOG_LEVEL=debug to see where."))
        os._exit(1)

    # Each errand imports what it needs, which the others need not wait for.
    def measure_space(self, errand: MeasureSpace) -> Space:
        from gpupool.worker.space import measure_space

        return measure_space(errand)

    def measure_model(self, errand: MeasureModel) -> Need:
        from gpupool.worker.sizing import measure_model

        return measure_model(errand)

    def find_model(self, errand: FindModel) -> Found:
        from gpupool.worker.sizing import find_model

        return find_model(errand)

    def show_progress(self, done: int, total: int) -> None:
        now = time.monotonic()
        if now >= self._progress_due or (done == total and self._progress_due < math.inf):
            self._progress_due = now + _PROGRESS_EVERY
            self._send(Progress(Download(done, total)))

    def _obey(self) -> None:
        while True:
            match command := _COMMANDS.decode(self._read()):
                case Passed():
                    self._member.receive(command.data)
                case Submit():
                    self._submit(command)
                case Cancel():
                    self._engine.cancel(command.task)
                case Join():
                    self._join(command)
                case Leave():
                    self._member.leave()

    @property
    def _member(self) -> RingMember:
        """A worker speaks of rings only to an engine that says that it holds a part."""
        return cast(RingMember, self._engine)

    def _join(self, join: Join) -> None:
        self._member.join(
            join.ring,
            join.index,
            lambda data: self._send(Passed(join.ring.epoch, data)),
            lambda report: self._send(Reported(report)),
        )

    def _submit(self, submit: Submit) -> None:
        try:
            self._engine.submit(submit.task, self._send_events)
        except TaskError as error:
            self._send_events([Event(*submit.attempt, 0, error.failure)])
        except Exception:  # a task that trips the engine must not take its neighbours along
            log.exception("The engine could not start task %s", submit.task.id)
            failure = Failed("engine_error", "The engine could not start the request.")
            self._send_events([Event(*submit.attempt, 0, failure)])

    def _send_events(self, events: Sequence[Event]) -> None:
        if any(isinstance(each.body, Failed) and each.body.code == "engine_crashed" for each in events):
            os._exit(1)  # the worker says so instead, once no retry can reach this broken engine
        self._send(Events(list(events)))

    def _send(self, reply: Reply) -> None:
        data = pack(reply)
        with self._writing:
            try:
                self._to_worker.write(data)
                self._to_worker.flush()
            except OSError:
                exit_group()

    def _read(self) -> bytes:
        (size,) = LENGTH.unpack(self._read_exactly(LENGTH.size))
        return self._read_exactly(size)

    def _read_exactly(self, size: int) -> bytes:
        data = self._from_worker.read(size)
        if len(data) < size:
            exit_group()
        return data


def _crash(failure: threading.ExceptHookArgs) -> None:
    """An engine that has lost a thread would only look alive. Exit, and the worker starts another."""
    log.error("A thread of the engine died", exc_info=failure.exc_value)
    os._exit(1)


def _engine(kind: ModelType, keys: dict[str, Any]) -> BaseEngine:
    from gpupool.engines import create_llm_engine, get_engine

    return create_llm_engine(keys) if kind == "llm" else get_engine(kind)(keys)


if __name__ == "__main__":
    EngineHost().run(_engine)
