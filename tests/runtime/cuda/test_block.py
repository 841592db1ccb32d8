"""Whole models on the Triton kernels give transformers' logits."""

import pytest
import torch

from gpupool.runtime.cuda.attention import TritonAttention
from gpupool.runtime.cuda.llama import CudaLlama
from gpupool.runtime.executor import LocalExecutor
from gpupool.runtime.kv_pool import KVCachePool
from gpupool.runtime.llama_weights import LlamaReader
from gpupool.runtime.stock import StockShard
from tests.runtime.tiny import VARIANTS, logits_through, random_ids, reference, relative_error, save_tiny

FIRST, SECOND = random_ids(30, seed=1), random_ids(15, seed=2)


@pytest.mark.parametrize("variant", ["qwen2", "qwen3", "gpt_oss"])
def test_two_stages_equal_transformers(tmp_path, weights_of, device, variant):
    model_type, settings = VARIANTS[variant]
    small = {"num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 1}
    if "layer_types" in settings:
        small["layer_types"] = settings["layer_types"][:2]
    weights = weights_of(save_tiny(tmp_path, model_type, settings | small))
    shards = []
    for layers in (range(1), range(1, 2)):
        if weights.spec.family.llama_shaped:
            shards.append(CudaLlama(LlamaReader(weights), layers, device, weights.spec.context))
        else:
            shards.append(StockShard(weights, layers, device, attention=TritonAttention))
        shards[-1].attach(KVCachePool(layers, 8, 1, weights.spec.head_dim, torch.float32, device))
    model = reference(tmp_path)
    for got, ids in zip(logits_through(LocalExecutor(shards), FIRST, SECOND), (FIRST, SECOND), strict=True):
        assert relative_error(got, model(torch.tensor([ids])).logits[0].detach()) < 1e-4
