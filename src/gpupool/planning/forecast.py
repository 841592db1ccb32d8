"""The speed that a placement should have."""

from collections.abc import Sequence

from msgspec import Struct

from gpupool.modelspec.footprint import Footprint
from gpupool.modelspec.steps import CARD_STEP_ROWS, CPU_STEP_ROWS, STATE_BYTES, ring_step_rows
from gpupool.planning.costs import Costs
from gpupool.planning.pool import Host, Links, Stage

LONG_PROMPT = 2000  # tokens


class Forecast(Struct, frozen=True):
    tokens_per_second: float  # of one answer that has the model to itself
    prompt_tokens: int
    prompt_seconds: float  # the wait for such a prompt's first token
    relayed: tuple[bool, ...]  # of the hop from each stage to the next, and from the last to the head


def forecast(
    model: Footprint,
    stages: Sequence[Stage],
    hosts: Sequence[Host],
    links: Links | None = None,
    prompt_tokens: int = LONG_PROMPT,
) -> Forecast:
    costs = Costs(model, hosts, links or {})
    ring = [costs.hosts[stage.host] for stage in stages]
    ways = [costs.way(*pair) for pair in zip(ring, [*ring[1:], ring[0]], strict=True)] if ring[1:] else []
    tokens, alone = min(prompt_tokens, model.context), CARD_STEP_ROWS if ring[0].on_card else CPU_STEP_ROWS
    chunk = ring_step_rows(len(ring), model.hidden) if ways else alone

    # Chunks follow one another through stages and hops, each of which works on one at a time.
    stage_free, way_free = [0.0] * len(stages), [0.0] * len(ways)
    returned = [0.0] * len(stages)  # the head keeps as many in flight as there are stages
    for before in range(0, tokens, chunk):
        rows, now = min(chunk, tokens - before), returned[-len(stages)]
        for index, stage in enumerate(stages):
            now = stage_free[index] = max(now, stage_free[index]) + costs.prefill(stage, before, rows)
            if ways:
                sent = rows if index < len(stages) - 1 else 1  # only rows that need logits come back
                sending = sent * model.hidden * STATE_BYTES / ways[index].bytes_per_second
                way_free[index] = max(now, way_free[index]) + sending
                now = way_free[index] + ways[index].delay
        returned.append(now)
    wait = returned[-1] + costs.compute(ring[0], 0, 0) + (ring[0].uplink.round_trip if ring[0].uplink else 0)
    return Forecast(1 / costs.seconds(stages), tokens, wait, tuple(way.relayed for way in ways))
