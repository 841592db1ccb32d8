"""One model over several workers: sessions of hidden states, and the parts that stages are made of."""

from gpupool.distributed.manager import SessionManager
from gpupool.distributed.ranges import get_layer_range_for_worker
from gpupool.distributed.session import (
    DistributedInferenceSession,
    SessionConfig,
    SessionState,
    WorkerSession,
)
from gpupool.distributed.tensors import deserialize_tensor, serialize_tensor
from gpupool.protocol.rings import BlockRange
from gpupool.protocol.routes import Route, SessionError, WorkerInfo
from gpupool.runtime.kv_pool import KVCachePool
from gpupool.runtime.loader import ShardedModelLoader
from gpupool.runtime.pages import PagedKVCache
from gpupool.runtime.shard import ModelShard
from gpupool.runtime.tiers.manager import DistributedKVCacheManager

__all__ = [
    "BlockRange",
    "DistributedInferenceSession",
    "DistributedKVCacheManager",
    "KVCachePool",
    "ModelShard",
    "PagedKVCache",
    "Route",
    "SessionConfig",
    "SessionError",
    "SessionManager",
    "SessionState",
    "ShardedModelLoader",
    "WorkerInfo",
    "WorkerSession",
    "deserialize_tensor",
    "get_layer_range_for_worker",
    "serialize_tensor",
]
