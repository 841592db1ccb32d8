"""A worker's models: each is loaded while the machine lends and there is room, and they take turns if not."""

import asyncio
import logging
import math
import time
from collections.abc import Coroutine, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn

from gpupool.config import GPUConfig
from gpupool.errors import ModelError
from gpupool.protocol.lanes import Lane
from gpupool.protocol.timing import Timing
from gpupool.worker.engine_process import measure_model, measure_space
from gpupool.worker.lookout import Activity
from gpupool.worker.model import Model
from gpupool.worker.placement import Share, Space, Tenant, make_way, place
from gpupool.worker.workload import URGENCY, turn_seconds

log = logging.getLogger(__name__)


class _Want(NamedTuple):
    lane: Lane | None  # None: no request asked, so it loads only if it fits
    until: float


@dataclass
class _Stay:
    share: Share | None  # None: it is the only model, and sizes itself
    task: asyncio.Task[None]
    asked: bool  # for by a request
    leave_by: float | None = None


class Shelf:
    def __init__(self, gpu: GPUConfig, timing: Timing, program: Sequence[str]) -> None:
        self.models: dict[str, Model] = {}
        self._gpu = gpu
        self._timing = timing
        self._program = program
        self._open = False
        self._space: Space | None = None
        self._needs: dict[Model, int] = {}  # bytes
        self._measured_by = 0.0  # after which the others load without knowing a slow download's size
        self._measuring: dict[object, asyncio.Task[Any]] = {}  # by what each measures
        self._wants: dict[Model, _Want] = {}  # the oldest first
        self._stays: dict[Model, _Stay] = {}
        self._loading = asyncio.Lock()
        self._stirred = asyncio.Event()
        self._group = asyncio.TaskGroup()

    @property
    def processes(self) -> list[asyncio.Task[Any]]:
        """A task for each child process. It is done once that has ended."""
        return [*self._measuring.values(), *(stay.task for stay in self._stays.values())]

    def activity(self, seconds: float) -> Activity:
        """What the engines may have been doing to the card in the last so many seconds."""
        recently = time.monotonic() - seconds
        states = {
            model.status.state
            for model in self._stays
            if model.status.state != "ready" or max(model.used_at, model.loaded_at) > recently
        }
        return "serving" if "ready" in states else "loading" if states else "none"

    async def run(self) -> NoReturn:
        async with self._group:
            while True:
                await self._stirred.wait()
                self._stirred.clear()
                self._arrange(time.monotonic())
        raise AssertionError("the loop never ends")

    def add(self, model: Model) -> None:
        self.models[model.name] = model
        if self._open:
            self._load_if_it_fits(model)

    def open(self) -> None:
        """Load the models, as far as they fit. One that failed before is tried again."""
        self._open = True
        for model in self.models.values():
            self._load_if_it_fits(model)

    def close(self, reason: str) -> None:
        """Hand over every task, and end every process."""
        self._open, self._space = False, None
        self._wants.clear()
        for model in self.models.values():
            if model.status.state != "failed" or model in self._stays:
                model.report("idle")
            model.hand_over(reason)
        for task in self.processes:
            _cancel(task)

    def want(self, model: Model, lane: Lane) -> None:
        """A request asks for a model. Unless it is loaded, it will be once the lane may have the room."""
        stay = self._stays.get(model)
        staying = stay and stay.leave_by is None and not stay.task.cancelling()
        if not self._open or staying or model.status.state == "failed":
            return
        if earlier := self._wants.get(model):
            lane = min(lane, earlier.lane or lane, key=URGENCY.index)
        self._wants[model] = _Want(lane, time.monotonic() + self._timing.load_wait)
        if lane == "live":
            model.report("loading")
        self._stirred.set()

    def supervise(self, task: asyncio.Task[Any]) -> None:
        """Have another's task, which runs a process on the card, cancelled when lending ends."""
        self._measuring[task] = task

    def beat(self) -> None:
        for model in self.models.values():
            model.beat()
        self._stirred.set()

    def _load_if_it_fits(self, model: Model) -> None:
        self._wants[model] = _Want(None, math.inf)
        model.report("loading")
        self._stirred.set()

    def _arrange(self, now: float) -> None:
        self._stays = {model: stay for model, stay in self._stays.items() if not stay.task.done()}
        self._measuring = {key: task for key, task in self._measuring.items() if not task.done()}
        for model, stay in self._stays.items():
            self._review(model, stay, now)
        for model, want in list(self._wants.items()):
            if want.until < now and (model in self._needs or model not in self._measuring):
                self._drop_want(model)
        if not self._wants:
            return
        usable = [
            each for each in self.models.values() if each.status.state != "failed" or each in self._stays
        ]
        if len(usable) == 1 and self._gpu.cards == [self._gpu.card]:
            if not self.processes:
                self._start(usable[0], None)
        elif self._space is None or any(stay.share is None for stay in self._stays.values()):
            self._survey()
        else:
            self._share_out(usable, self._space, now)

    def _review(self, model: Model, stay: _Stay, now: float) -> None:
        """Put a model out if it has been idle too long, or has been told to leave and may now."""
        if stay.task.cancelling():
            return
        if stay.leave_by is not None:
            if now >= stay.leave_by or not model.work.lanes["live"]:
                self._put_out(model, "to make way for another model")
        elif limit := model.keys.get("idle_unload_seconds"):
            tenant = self._tenant(model, stay, now)
            if not tenant.arriving and not tenant.busy and tenant.used >= limit:
                self._put_out(model, f"after {limit:g} idle seconds")

    def _put_out(self, model: Model, why: str) -> None:
        log.info("Unloading %s %s", model.name, why)
        model.report("loading" if model in self._wants else "idle")
        model.hand_over(f"{model.name} was unloaded {why}.")
        _cancel(self._stays[model].task)

    def _survey(self) -> None:
        """Measure the space, which takes an empty machine."""
        self._space = None
        for model, stay in self._stays.items():
            if not stay.task.cancelling():
                self._load_if_it_fits(model)
                self._put_out(model, "so that another model can share its memory")
        if not self.processes:
            self._measuring[Space] = self._spawn(self._measure_space())

    def _share_out(self, usable: list[Model], space: Space, now: float) -> None:
        unknown = [model for model in usable if model not in self._needs]
        for model in unknown:
            if model not in self._measuring:
                self._measuring[model] = self._spawn(self._measure_model(model, space))
        if unknown and now < self._measured_by:
            return
        for model in sorted(self._wants, key=lambda each: URGENCY.index(self._wants[each].lane or "batch")):
            if model in self._stays or (need := self._needs.get(model)) is None:
                continue
            absent = [each for each in usable if each is not model and each not in self._stays]
            held = [stay.share for stay in self._stays.values() if stay.share]
            if share := place(need, [self._needs.get(each, need) for each in absent], held, space):
                self._start(model, share)
            elif (lane := self._wants[model].lane) is None:
                log.info("%s does not fit beside the other models. They will take turns", model.name)
                self._drop_want(model)
            elif self._clear_room(need, lane, space, now):
                model.report("loading")
                return  # the room is spoken for
            elif lane != "live":
                model.report("idle")  # so that a live request knows to ask

    def _clear_room(self, need: int, lane: Lane, space: Space, now: float) -> bool:
        """Tell models to leave, if enough of them may be. Their live requests get a while to finish."""
        tenants = {model.name: self._tenant(model, stay, now) for model, stay in self._stays.items()}
        going = make_way(need, lane, tenants, space)
        for model, stay in self._stays.items():
            if model.name in (going or ()) and not tenants[model.name].leaving:
                stay.leave_by = now + turn_seconds(self._timing)
                model.report("idle")
                self._review(model, stay, now)
        return going is not None

    def _tenant(self, model: Model, stay: _Stay, now: float) -> Tenant:
        model.note_use()
        unused = model.used_at < model.loaded_at
        awaited = stay.asked and unused and now - model.loaded_at < self._timing.silence
        return Tenant(
            stay.share or Share(self._gpu.card, 0),
            leaving=stay.leave_by is not None or bool(stay.task.cancelling()),
            arriving=awaited or model.status.state == "loading",
            busy=bool(model.work.lanes.total()),
            loaded=now - model.loaded_at,
            used=now - max(model.used_at, model.loaded_at),
            used_live=now - model.used_live_at,
        )

    def _start(self, model: Model, share: Share | None) -> None:
        keys = dict(model.keys)
        if share and self._space:
            keys["device_id"] = share.card
            if self._space.greedy:
                keys["max_memory_gb"] = max(share.bytes, 1) / 2**30
        asked = self._wants.pop(model).lane is not None
        self._stays[model] = _Stay(share, self._spawn(self._serve(model, keys)), asked)
        model.report("loading")

    def _drop_want(self, model: Model) -> None:
        del self._wants[model]
        model.report("idle")

    def _spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = self._group.create_task(work)
        task.add_done_callback(lambda _: self._stirred.set())
        return task

    async def _serve(self, model: Model, keys: dict[str, Any]) -> None:
        try:
            await model.serve(keys, self._program, self._loading)
        except ModelError as error:
            self._fail(model, error)

    async def _measure_space(self) -> None:
        try:
            self._space = await measure_space(self._program, self._gpu)
        except ModelError as error:
            for model in list(self._wants):
                self._fail(model, error)
        self._measured_by = time.monotonic() + self._timing.silence

    async def _measure_model(self, model: Model, space: Space) -> None:
        try:
            self._needs[model] = await measure_model(self._program, model.status.type, model.keys, space)
        except ModelError as error:
            self._fail(model, error)

    def _fail(self, model: Model, error: ModelError) -> None:
        self._wants.pop(model, None)
        if model.announced:
            log.error("Going on without %s: %s", model.name, error)
        model.report("failed", str(error))


def _cancel(task: asyncio.Task[None]) -> None:
    if not task.cancelling():  # a second cancel would cut short the wait for its process to end
        task.cancel()
