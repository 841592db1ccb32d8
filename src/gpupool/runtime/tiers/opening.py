"""Gives a model's loaded layers their tiers."""

import hashlib
import logging
from collections.abc import Sequence
from pathlib import Path

import torch
import transformers

from gpupool.runtime.memory import GIB, MemoryPlan
from gpupool.runtime.options import LoadOptions
from gpupool.runtime.pages import pages_for
from gpupool.runtime.shard import ModelShard
from gpupool.runtime.tiers.manager import DistributedKVCacheManager
from gpupool.runtime.weights import ModelWeights

log = logging.getLogger(__name__)

_RUNTIME = Path(__file__).parents[1]


def open_tiers(
    weights: ModelWeights,
    shards: Sequence[ModelShard],
    plan: MemoryPlan,
    step_rows: int,
    options: LoadOptions,
) -> DistributedKVCacheManager:
    pools = [shard.pool for shard in shards]
    if not options.prefix_cache:
        return DistributedKVCacheManager(pools)
    if plan.ram_tier < (options.kv_ram_bytes or 0):
        log.warning("The KV cache's RAM tier has room for only %.2f GiB of kv_ram_gb.", plan.ram_tier / GIB)
    if (disk := options.kv_disk) is None:
        return DistributedKVCacheManager(pools, plan.ram_tier)
    step_bytes = pages_for(step_rows) * sum(block[:, 0].nbytes for pool in pools for block in pool.blocks)
    fingerprint = _fingerprint(disk.weights, weights, shards)
    return DistributedKVCacheManager(
        pools, plan.ram_tier, disk.max_bytes, disk.folder, fingerprint, max(plan.backlog, 2 * step_bytes)
    )


def _fingerprint(checkpoint: str, weights: ModelWeights, shards: Sequence[ModelShard]) -> str:
    """Stricter than a stream's: it also names whatever could change a page's rounding or its layout."""
    identity = (
        checkpoint,
        weights.config.to_json_string(),
        str(weights.dtype),
        weights.quantization,
        [(type(shard).__name__, shard.kernels, _processor(shard.device)) for shard in shards],
        torch.__version__,
        transformers.__version__,
    )
    digest = hashlib.sha256(repr(identity).encode())
    for source in sorted(file for file in _RUNTIME.rglob("*") if file.suffix in (".py", ".c", ".h")):
        digest.update(source.read_bytes())
    return digest.hexdigest()


def _processor(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return f"{device.type} {torch.backends.cpu.get_cpu_capability()}"
