"""What one model costs on each host and over each hop, in bytes and seconds."""

from bisect import bisect_right
from collections.abc import Iterable, Sequence
from itertools import accumulate
from typing import NamedTuple

from gpupool.modelspec.footprint import Footprint
from gpupool.modelspec.steps import STATE_BYTES
from gpupool.planning.pool import Host, Link, Links, Pace, Stage
from gpupool.protocol.rings import BlockRange

CROWDING = 0.25  # a further stage must make a token this much quicker: it is one more machine to lose
STEP_SECONDS = 0.001  # the head's scheduling and sampling
HOP_SECONDS = 0.0013  # from one engine through both workers to the next, the network aside

# Assumed until they are measured.
_CPU, _CARD = Pace(15e9, 100e9), Pace(300e9, 20e12)
_UPLINK = Link(0.02, 5e6)
_IN_REGION = 0.02  # seconds, there and back
_IN_MACHINE = Link(0.0002, 1e9)


class Way(NamedTuple):
    """From one stage to the next."""

    delay: float  # seconds
    bytes_per_second: float
    relayed: bool


class Costs:
    def __init__(self, model: Footprint, hosts: Iterable[Host], links: Links) -> None:
        self.model = model
        self.hosts = {host.id: host for host in hosts}
        self.read = [0.0, *accumulate(size * model.active for size in model.layer_bytes)]  # up to each layer
        self._links = links
        self._needs = {  # on a card or not, up to each boundary
            on_card: [0, *(model.need(range(end + 1), on_card) for end in range(model.layers))]
            for on_card in (False, True)
        }

    def need(self, host: Host, start: int, end: int) -> int:
        needs = self._needs[host.on_card]
        return needs[end] - needs[start]

    def reach(self, host: Host, start: int) -> int:
        """Where the longest range from `start` that fits a host ends."""
        needs = self._needs[host.on_card]
        return max(bisect_right(needs, needs[start] + host.free) - 1, start)

    def stage(self, host: Host, start: int, end: int) -> Stage:
        return Stage(host.id, BlockRange(start, end), self.need(host, start, end))

    def spilled(self, stage: Stage) -> int:
        host = self.hosts[stage.host]
        return max(self.need(host, stage.layers.start, stage.layers.end) - host.free, 0) if host.spill else 0

    def compute(self, host: Host, start: int, end: int) -> float:
        """Seconds for one token."""
        read = self.read[end] - self.read[start] + (self.model.output_bytes if start == 0 else 0)
        return read / pace_of(host).bandwidth

    def hop(self, source: Host, target: Host) -> float:
        """Seconds for one token."""
        if source is target:
            return 0.0
        delay, bytes_per_second, relayed = self.way(source, target)
        return delay + self.model.hidden * STATE_BYTES / bytes_per_second + HOP_SECONDS * (1 + relayed)

    def way(self, source: Host, target: Host) -> Way:
        if source.worker is not None and source.worker == target.worker:
            return Way(_IN_MACHINE.round_trip / 2, _IN_MACHINE.bytes_per_second, False)
        if link := self._links.get((source.id, target.id)):
            return Way(link.round_trip / 2, link.bytes_per_second, False)
        relayed = not target.reachable or (source.id, target.id) in self._links
        if not relayed and (link := self._links.get((target.id, source.id))):
            return Way(link.round_trip / 2, link.inward or link.bytes_per_second, False)
        up, down = source.uplink or _UPLINK, target.uplink or _UPLINK
        round_trip = up.round_trip + down.round_trip
        if (
            not relayed and source.region == target.region
        ):  # no shorter than their distances to the server allow
            round_trip = max(min(round_trip, _IN_REGION), abs(up.round_trip - down.round_trip))
        return Way(round_trip / 2, min(up.bytes_per_second, down.inward or down.bytes_per_second), relayed)

    def seconds(self, stages: Sequence[Stage]) -> float:
        """For one token, round the ring."""
        hosts = [self.hosts[stage.host] for stage in stages]
        total = STEP_SECONDS + sum(self.hop(hosts[index - 1], host) for index, host in enumerate(hosts))
        for host, stage in zip(hosts, stages, strict=True):
            total += self.compute(host, stage.layers.start, stage.layers.end)
            total += self.spilled(stage) * self.model.active / _CPU.bandwidth
        return total

    def score(self, stages: Sequence[Stage]) -> float:
        """What the planner makes as small as it can."""
        return self.seconds(stages) * crowding(len(stages))

    def prefill(self, stage: Stage, before: int, rows: int) -> float:
        """Seconds for so many of a prompt's tokens, after the first `before`."""
        host, layers = self.hosts[stage.host], stage.layers
        attention = 4 * self.model.hidden * (before + rows / 2)
        work = rows * (layers.end - layers.start) * (self.model.layer_flops + attention)
        in_ram = self.spilled(stage) / (self.need(host, layers.start, layers.end) or 1)
        return work * ((1 - in_ram) / pace_of(host).flops + in_ram / _CPU.flops)


def pace_of(host: Host) -> Pace:
    return host.pace or (_CARD if host.on_card else _CPU)


def crowding(stages: float) -> float:
    return 1 + CROWDING * (stages - 1)
