"""The options under which a model that is too large would fit."""

from collections.abc import Sequence

from msgspec import Struct

from gpupool.modelspec.footprint import Footprint
from gpupool.modelspec.outline import Outline
from gpupool.modelspec.quantization import GRIDS
from gpupool.planning.costs import Costs
from gpupool.planning.division import covers, pack
from gpupool.planning.pool import Host

_USEFUL_CONTEXT = 4096  # tokens. Quantising loses less than a context below this
_LEAST_CONTEXT = 512


class Option(Struct, frozen=True):
    quantization: str | None
    context: int


def what_would_fit(
    outline: Outline, hosts: Sequence[Host], quantization: str | None = None, context: int | None = None
) -> list[Option]:
    """For each quantisation from the one asked for down, the longest context. The least loss comes first."""
    asked = outline.footprint(quantization, context).context
    contexts = [asked, *(2**power for power in range(31, 0, -1) if _LEAST_CONTEXT <= 2**power < asked)]
    coarser = [name for name in GRIDS if name in outline.quantized]
    if quantization in coarser:
        coarser = coarser[coarser.index(quantization) + 1 :]
    free = [host for host in hosts if host.refusal is None and host.pinned is None]
    options = []
    for name in (quantization, *coarser):
        if fitting := next((each for each in contexts if _fits(outline.footprint(name, each), free)), None):
            options.append(Option(name, fitting))
    return sorted(options, key=lambda option: option.context < min(asked, _USEFUL_CONTEXT))


def _fits(model: Footprint, hosts: Sequence[Host]) -> bool:
    if model.whole_only:
        return any(model.need(None, host.on_card) <= host.free for host in hosts)
    return covers(pack(Costs(model, hosts, {}), hosts, range(model.layers)), range(model.layers))
