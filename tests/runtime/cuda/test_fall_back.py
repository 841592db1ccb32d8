"""What a card does when its kernels are wrong or Triton is missing, with a CPU in the card's place."""

import sys

import pytest

from gpupool.runtime.cuda import linear
from gpupool.runtime.cuda.linear import TritonMatrix
from gpupool.runtime.kv_pool import KVCachePool
from gpupool.runtime.self_check import PAGES, KernelMismatch, check_shard
from gpupool.runtime.stock import StockShard


def test_the_self_check_finds_a_fault_that_only_a_long_prompt_meets(tiny, weights_of, device, monkeypatch):
    weights = weights_of(tiny("llama"), "int8")
    spec, dtype = weights.spec, weights.dtype
    tuned = StockShard(weights, range(1, 2), device, lambda *parts: TritonMatrix(*parts, device, dtype))
    plain = StockShard(weights, range(1, 2), device)
    for shard in (tuned, plain):
        shard.attach(KVCachePool(shard.layers, PAGES, spec.kv_heads, spec.head_dim, dtype, device))
    monkeypatch.setattr(linear, "_unpacked_product", lambda inputs, weight, out: out.zero_())
    with pytest.raises(KernelMismatch, match="a long prefill"):
        check_shard(tuned, plain, weights.config.hidden_size)


def test_the_self_check_tries_the_8_bit_output_layer_of_a_4_bit_head(
    tiny, loader_of, device, monkeypatch, caplog
):
    monkeypatch.setattr("gpupool.runtime.loader.check_shard", lambda *_: None)  # slow in the interpreter
    loader = loader_of(tiny("llama"), quantization="int4", device=device)
    assert loader._card_kernels_work(range(2), device)
    monkeypatch.setattr(linear, "_fused_product", lambda inputs, weight, out: out.zero_())
    assert loader._card_kernels_work(range(1, 2), device)
    assert not loader._card_kernels_work(range(2), device)
    assert "the output layer differs" in caplog.text


def test_without_triton_the_loader_says_so_and_goes_on(tiny, loader_of, device, monkeypatch, caplog):
    for name in [name for name in sys.modules if name.startswith("gpupool.runtime.cuda.")]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, "triton", None)
    assert not loader_of(tiny("llama"), quantization="int4")._card_kernels_work(range(1), device)
    assert "torch alone" in caplog.text
    assert "triton" in caplog.text
