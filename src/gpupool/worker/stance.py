"""Whether the machine lends at this moment: the owner's rules, pause and stop, followed as they change."""

import asyncio
import logging
from collections.abc import Callable

from gpupool.config import WorkerConfig
from gpupool.config.datadir import DataDir
from gpupool.protocol.frames import Lending
from gpupool.worker.control import Request, is_paused
from gpupool.worker.lookout import Lookout
from gpupool.worker.rules import Observed, offer, why_not_lending

log = logging.getLogger(__name__)

_STARTING = "it is starting"
_STOPPING = "it is shutting down"


class Stance:
    def __init__(
        self,
        config: WorkerConfig,
        data: DataDir,
        clock: Callable[[], float],
        on_change: Callable[[str | None], None],
    ) -> None:
        """`on_change` hears each new reason for not lending, and None when lending starts."""
        rules = config.load_control
        self.lookout = Lookout(rules.yield_to, rules.yield_when_busy, config.gpu.cards)
        self.stop = asyncio.Event()
        self._config = config
        self._data = data
        self._clock = clock
        self._on_change = on_change
        self._paused: bool | None = None  # None until the first `check_pause`
        self._pause_unstored = False
        self._why_not: str | None = _STARTING
        self._lending = asyncio.Event()

    @property
    def lending(self) -> Lending:
        if self._why_not is None:
            return offer(self._config.load_control, self._config.zone, self._clock())
        return Lending("draining" if self._why_not is _STOPPING else "paused", self._why_not)

    async def until_lending(self) -> None:
        while self._why_not:
            await self._lending.wait()

    def decide(self) -> str | None:
        """Start or end lending, as the rules say now, and give the reason for not lending."""
        if self._paused is None:
            return _STARTING
        config, lookout = self._config, self.lookout
        seen = Observed(self._paused, lookout.rival, lookout.pressure.busy)
        reason = why_not_lending(config.load_control, config.zone, self._clock(), seen)
        before, self._why_not = self._why_not, _STOPPING if self.stop.is_set() else reason
        if self._why_not == before:
            return before
        if self._why_not is None:
            if before is not _STARTING:
                log.info("Lending again")
            self._lending.set()
        else:
            if self._why_not is not _STOPPING:
                log.info("Not lending this machine: %s", self._why_not)
            self._lending.clear()
        self._on_change(self._why_not)
        return self._why_not

    def check_pause(self) -> None:
        self._paused = self._pause_unstored or is_paused(self._data)
        self.decide()

    def obey(self, request: Request) -> None:
        if request == "stop":
            self.stop.set()
        elif request != "status":
            self._pause_unstored = request == "pause" and not is_paused(self._data)
        self.check_pause()

    async def heed_stop(self) -> None:
        await self.stop.wait()
        self.decide()
