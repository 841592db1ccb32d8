"""A worker's models: each is loaded while the machine lends and there is room, and they take turns if not."""

import asyncio
import logging
import math
import time
from collections.abc import Callable, Coroutine, Sequence
from typing import Any, NamedTuple, NoReturn

from gpupool.config import WorkerConfig
from gpupool.errors import ModelError
from gpupool.protocol.lanes import Lane
from gpupool.protocol.timing import Timing
from gpupool.worker.lookout import Activity
from gpupool.worker.model import Model
from gpupool.worker.placement import Claim, Share, Space, fits_without, make_way, place
from gpupool.worker.stay import Stay, cancel, claim_of, load_keys
from gpupool.worker.stock import Stock
from gpupool.worker.workload import URGENCY, turn_seconds

log = logging.getLogger(__name__)

_UNASKED_FETCHES = 2  # of pool models at once. Each is a process, and takes its part of the line


class _Want(NamedTuple):
    lane: Lane | None  # None: no request asked, so it loads only if it fits
    until: float = math.inf


class Shelf:
    def __init__(
        self, config: WorkerConfig, timing: Timing, program: Sequence[str], on_stock: Callable[[], None]
    ) -> None:
        """`on_stock` is called when the machine has been measured."""
        self.models: list[Model] = []
        self.stock = Stock(config, program, self._spawn, self._fail, on_stock)
        self._gpu = config.gpu
        self._timing = timing
        self._program = program
        self._open = False
        self._wants: dict[Model, _Want] = {}  # the oldest first
        self._stays: dict[Model, Stay] = {}
        self._loading = asyncio.Lock()
        self._stirred = asyncio.Event()
        self._group = asyncio.TaskGroup()

    @property
    def processes(self) -> list[asyncio.Task[Any]]:
        """A task for each child process. It is done once that has ended."""
        return [*self.stock.errands.values(), *(stay.task for stay in self._stays.values())]

    @property
    def servers(self) -> list[Model]:
        """The models that take tasks: all but the later stages of split ones."""
        return [model for model in self.models if model.status.takes_tasks]

    def activity(self, seconds: float) -> Activity:
        """What the engines may have been doing to the card in the last so many seconds."""
        recently = time.monotonic() - seconds
        if any(each.status.state == "ready" and each.worked_at > recently for each in self._stays):
            return "serving"
        loading = Space in self.stock.errands or any(each.status.state != "ready" for each in self._stays)
        return "loading" if loading else "none"

    async def run(self) -> NoReturn:
        async with self._group:
            while True:
                await self._stirred.wait()
                self._stirred.clear()
                self._arrange(time.monotonic())
        raise AssertionError("the loop never ends")

    def add(self, model: Model) -> None:
        self.models.append(model)
        self.offer(model)

    def offer(self, model: Model) -> None:
        """Load it unasked, if it is a model that is loaded so."""
        if self._open and (model.kept or not model.on_demand) and not self._is_staying(model):
            self._wants[model] = _Want("live" if model.kept else None)
            model.report("loading")
        self.stir()

    def remove(self, model: Model) -> None:
        self.models.remove(model)
        self.stock.stop_fetching(model)
        self.unload(model, "since it is no longer wanted here")

    def refuse(self, model: Model, error: ModelError) -> None:
        self.stock.stop_fetching(model)
        self._fail(model, error)

    def unload(self, model: Model, why: str) -> None:
        """Its live requests get a while to finish."""
        self._wants.pop(model, None)
        if self._is_staying(model):
            self._stays[model].notice(time.monotonic() + turn_seconds(self._timing), why)
        if model.status.state != "failed":
            model.report("idle")
        self.stir()

    def open(self) -> None:
        """Load the models, as far as they fit. One that failed before is tried again."""
        self._open = True
        self.stock.forget_space()
        for model in self.models:
            model.report("idle")
            self.offer(model)
        self.stir()

    def close(self, reason: str) -> None:
        """Hand over every task, and end every process."""
        self._open = False
        self._wants.clear()
        for model in dict.fromkeys((*self.models, *self._stays)):
            if model.status.state != "failed" or model in self._stays:
                model.report("idle")
            if not model.status.assigned:  # a pool model's stays, as a sign that its files have yet to come
                model.show_download(None)
            model.hand_over(reason)
        for task in self.processes:
            cancel(task)

    def want(self, model: Model, lane: Lane) -> None:
        """A request asks for a model. Unless it is loaded, it will be once the lane may have the room."""
        status = model.status
        if (
            not self._open
            or self._is_staying(model)
            or status.state == "failed"
            or status.layers
            or model.kept
        ):
            return
        if earlier := self._wants.get(model):
            lane = min(lane, earlier.lane or lane, key=URGENCY.index)
        self._wants[model] = _Want(lane, time.monotonic() + self._timing.load_wait)
        if lane == "live":
            model.report("loading")
        self.stir()

    def beat(self) -> None:
        for model in self._stays:
            model.beat()
        self.stir()

    def stir(self) -> None:
        self._stirred.set()

    def _is_staying(self, model: Model) -> bool:
        return model in self._stays and not self._stays[model].leaving

    def _arrange(self, now: float) -> None:
        stock = self.stock
        self._stays = {model: stay for model, stay in self._stays.items() if not stay.task.done()}
        for model, stay in self._stays.items():
            if why := stay.why_go(now):
                self._put_out(model, why)
        for model, want in list(self._wants.items()):
            if want.until < now and model not in stock.errands:
                self._drop_want(model)
        if not self._open or not (self._wants or stock.surveys):
            return
        usable = [each for each in self.models if each.status.state != "failed" or each in self._stays]
        if len(usable) == 1 and self._gpu.cards == [self._gpu.card] and not stock.surveys:
            if not self.processes:
                self._start(usable[0], None)
        elif stock.fault:
            for model in list(self._wants):
                self._fail(model, stock.fault)
        elif stock.space is None or any(stay.share is None for stay in self._stays.values()):
            self._survey()
        else:
            self._share_out(usable, stock.space, now)

    def _put_out(self, model: Model, why: str) -> None:
        log.info("Unloading %s %s", model.title, why)
        cancel(self._stays[model].task)
        if model.kept and model in self.models:
            self.offer(model)
        model.report("loading" if model in self._wants else "idle")
        model.hand_over(f"{model.name} was unloaded {why}.")

    def _survey(self) -> None:
        """Measure the space, which takes an empty machine."""
        self.stock.forget_space()
        for model, stay in self._stays.items():
            if not stay.leaving:
                self._wants[model] = _Want(None)
                self._put_out(model, "so that another model can share its memory")
        if not self.processes:
            self.stock.measure()

    def _share_out(self, usable: list[Model], space: Space, now: float) -> None:
        due = [each for each in usable if each in self._wants or each.status.assigned or not each.on_demand]
        for model in due:
            urgent = model in self._wants or not model.status.assigned
            if model.need is None and (urgent or len(self.stock.errands) < _UNASKED_FETCHES):
                self.stock.fetch(model, space, [name for each in self.models for name in each.downloads])
        unsized = any(each.need is None and not each.on_demand for each in due)
        if unsized and now < self.stock.measured_at + self._timing.silence:
            return  # after that the others load without knowing a slow download's size
        for model in sorted(self._wants, key=lambda each: URGENCY.index(self._wants[each].lane or "batch")):
            if model in self._stays or model.need is None:
                continue
            claim, lane = claim_of(model), self._wants[model].lane
            absent = [each for each in due if each is not model and each not in self._stays]
            absent.sort(key=lambda each: (not each.kept, each not in self._wants))
            held = [stay.share for stay in self._stays.values() if stay.share]
            if share := place(claim, [claim_of(each, claim.bytes) for each in absent], held, space):
                self._start(model, share)
            elif lane is None:
                log.info("%s does not fit beside the other models. They will take turns", model.name)
                self._drop_want(model)
            elif self._clear_room(model, claim, lane, space, now):
                model.report("loading")
                return  # the room is spoken for
            elif lane != "live" and model in self._wants:
                model.report("idle")  # so that a live request knows to ask

    def _clear_room(self, model: Model, claim: Claim, lane: Lane, space: Space, now: float) -> bool:
        """Tell models to leave, if enough of them may be. Their live requests get a while to finish."""
        tenants = {
            each: stay.tenant(now, kept=each.kept and each in self.models)
            for each, stay in self._stays.items()
        }
        if (model.kept or model.status.assigned) and not fits_without(claim, tenants, tenants, space):
            message = f"{model.title} does not fit beside the models that this machine keeps loaded."
            self._fail(model, ModelError(message))
            return False
        going = make_way(claim, lane, tenants, space)
        for each in going or ():
            if not tenants[each].leaving:
                self.unload(each, "to make way for another model")
        return going is not None

    def _start(self, model: Model, share: Share | None) -> None:
        if model.on_demand:
            log.info("Loading %s", model.title)
        keys = load_keys(model, share, self.stock.space)
        asked = self._wants.pop(model).lane is not None and not model.kept
        self._stays[model] = Stay(
            model, share, self._spawn(self._serve(model, keys)), self._timing.silence * asked
        )
        model.report("loading")

    def _drop_want(self, model: Model) -> None:
        del self._wants[model]
        model.report("idle")

    def _spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = self._group.create_task(work)
        task.add_done_callback(lambda _: self.stir())
        return task

    async def _serve(self, model: Model, keys: dict[str, Any]) -> None:
        try:
            await model.serve(keys, self._program, self._loading)
        except ModelError as error:
            self._fail(model, error)

    def _fail(self, model: Model, error: ModelError) -> None:
        self._wants.pop(model, None)
        if model.announced:
            log.error("Going on without %s: %s", model.title, error)
        model.fail(error)
