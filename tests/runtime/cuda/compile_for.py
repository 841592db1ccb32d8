"""Compiles the kernels for a card that need not be here, as the real launchers call them, and lists them.

It runs as a program of its own, since a process that has Triton's interpreter on cannot compile.
"""

import json
import sys
from array import array
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from gpupool.modelspec.quantization import GRIDS
from gpupool.runtime.attention import AttentionRule
from gpupool.runtime.cuda.attention import TritonAttention
from gpupool.runtime.cuda.linear import linear
from gpupool.runtime.cuda.pointwise import QkvExtras, add_norm, rope_store, silu_gate
from gpupool.runtime.llama import LlamaShape
from gpupool.runtime.quantize import quantize
from gpupool.runtime.step import PAGE_SIZE, Span, Step

target = GPUTarget("cuda", int(sys.argv[1]), 32)
triton.runtime.driver.set_active(
    SimpleNamespace(
        get_current_target=lambda: target, get_current_device=lambda: 0, get_current_stream=lambda _: 0
    )
)
for launcher in ("attention", "linear"):
    sys.modules[f"gpupool.runtime.cuda.{launcher}"].is_before_ampere = lambda _: target.arch < 80
run = triton.JITFunction.run


def compile_only(kernel, *args, **kwargs):
    compiled = run(kernel, *args, **kwargs | {"warmup": True})
    print(json.dumps([compiled.name, compiled.metadata.shared, len(compiled.asm["cubin"])]))


triton.JITFunction.run = compile_only

step = Step([Span(0, 20, array("i", [0, 1])), Span(3, 1, array("i", [2]))], [])
for dtype, heads, head_dim, rule in [
    (torch.bfloat16, 28, 128, AttentionRule(1.0)),
    (torch.float16, 8, 256, AttentionRule(1.0, 4096, 50.0, torch.zeros(8))),
]:
    cache = torch.zeros(3, 2, 4, PAGE_SIZE, head_dim, dtype=dtype)
    TritonAttention(step, cache.device).attend(cache, torch.zeros(21, heads, head_dim, dtype=dtype), rule)

hidden, vector = torch.zeros(2, 3584), torch.zeros(4608)
add_norm(hidden, hidden.bfloat16(), vector, 1e-6, torch.bfloat16)
silu_gate(hidden.bfloat16())
rope_store(
    torch.zeros(2, 4608, dtype=torch.bfloat16),
    torch.zeros(2, 128),
    torch.zeros(2, dtype=torch.int32),
    torch.zeros(1, 2, 4, PAGE_SIZE, 128, dtype=torch.bfloat16),
    QkvExtras(vector, vector, vector),
    LlamaShape(3584, 18944, 28, 4, 128, 1e-6, vector, 1.0),
)
for grid in GRIDS.values():
    weight = quantize(hidden.bfloat16(), grid, hidden.device)
    for rows in (1, 64, 512):
        linear(torch.zeros(rows, 3584, dtype=torch.bfloat16), weight)
