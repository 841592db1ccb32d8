"""Random Llama-shaped models, the same maths in plain torch, and a way to step sequences through a shard."""

import random
from array import array
from dataclasses import replace

import torch
from torch.nn.functional import linear, silu

from gpupool.runtime.cpu.linear import PackedLinear
from gpupool.runtime.cpu.llama import CpuLlama
from gpupool.runtime.kv_pool import KVCachePool
from gpupool.runtime.llama import LlamaLayer, LlamaShape
from gpupool.runtime.quantized import Quantized
from gpupool.runtime.step import PAGE_SIZE, Span, Step

DTYPES = [torch.float32, torch.bfloat16, torch.float16]
VOCABULARY = 101
LAYERS = range(3)


def noise(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed + sum(shape)))


def assert_near(actual, exact, tolerance=2e-5):
    """`exact` is float64: the tolerance covers our float32 rounding alone."""
    assert actual.dtype == torch.float32
    torch.testing.assert_close(actual.double(), exact, rtol=tolerance, atol=tolerance)


def frequencies(head_dim):
    return 10000 ** -(torch.arange(0, head_dim, 2) / head_dim)


class RandomWeights:
    """`extras` adds what only some families have: biases, head norms, a window and an untied output."""

    def __init__(self, dtype=torch.bfloat16, heads=6, kv_heads=2, head_dim=10, extras=False):
        self.dtype, self.extras = dtype, extras
        scale = 1.1 if extras else 1.0
        self.shape = LlamaShape(53, 75, heads, kv_heads, head_dim, 1e-5, frequencies(head_dim), scale)

    def matrix(self, outputs, inputs, seed):
        return (noise(outputs, inputs, seed=seed) / inputs**0.5).to(self.dtype)

    def layer(self, index):
        s, seed = self.shape, 1000 * index
        qkv = (s.heads + 2 * s.kv_heads) * s.head_dim
        return LlamaLayer(
            attention_norm=1 + noise(s.hidden, seed=seed + 1) / 4,
            qkv=self.matrix(qkv, s.hidden, seed + 2),
            qkv_bias=noise(qkv, seed=seed + 3) if self.extras else None,
            query_norm=1 + noise(s.head_dim, seed=seed + 4) / 4 if self.extras else None,
            key_norm=1 + noise(s.head_dim, seed=seed + 5) / 4 if self.extras else None,
            window=37 if self.extras and index != 1 else None,
            out=self.matrix(s.hidden, s.heads * s.head_dim, seed + 6),
            mlp_norm=1 + noise(s.hidden, seed=seed + 7) / 4,
            gate=self.matrix(s.intermediate, s.hidden, seed + 8),
            up=self.matrix(s.intermediate, s.hidden, seed + 9),
            down=self.matrix(s.hidden, s.intermediate, seed + 10),
        )

    def embedding(self):
        return self.matrix(VOCABULARY, self.shape.hidden, 11)

    def final_norm(self):
        return 1 + noise(self.shape.hidden, seed=12) / 4

    def output(self):
        return self.matrix(VOCABULARY, self.shape.hidden, 13) if self.extras else None


def rms_norm(x, weight, eps):
    return x if weight is None else x * (x.square().mean(-1, keepdim=True) + eps).rsqrt() * weight


def rope(x, positions, frequencies, scale):
    """`x` is [tokens, heads, head size]."""
    angles = (positions.float()[:, None] * frequencies).double()[:, None]
    cos, sin = angles.cos() * scale, angles.sin() * scale
    a, b = x.chunk(2, -1)
    return torch.cat([a * cos - b * sin, b * cos + a * sin], -1)


def attention(q, k, v, window):
    """All are [tokens, heads, head size], and the queries are those of the last tokens."""
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    distance = torch.arange(len(k) - len(q), len(k))[:, None] - torch.arange(len(k))
    unseen = (distance < 0) | (distance >= (window or len(k)))
    scores = torch.einsum("qhd,khd->hqk", q, k) / q.shape[2] ** 0.5
    return torch.einsum("hqk,khd->qhd", scores.masked_fill(unseen, -torch.inf).softmax(-1), v)


def exact_logits(weights, tokens):
    s, positions = weights.shape, torch.arange(len(tokens))
    h = weights.embedding().double()[tokens]
    for layer in map(weights.layer, LAYERS):
        qkv = linear(rms_norm(h, layer.attention_norm, s.eps), layer.qkv.double())
        qkv += 0 if layer.qkv_bias is None else layer.qkv_bias
        q, k, v = qkv.view(len(h), -1, s.head_dim).split([s.heads, s.kv_heads, s.kv_heads], 1)
        q = rope(rms_norm(q, layer.query_norm, s.eps), positions, s.frequencies, s.rope_scale)
        k = rope(rms_norm(k, layer.key_norm, s.eps), positions, s.frequencies, s.rope_scale)
        h = h + linear(attention(q, k, v, layer.window).flatten(1), layer.out.double())
        x = rms_norm(h, layer.mlp_norm, s.eps)
        gated = silu(linear(x, layer.gate.double())) * linear(x, layer.up.double())
        h = h + linear(gated, layer.down.double())
    output = weights.embedding() if weights.output() is None else weights.output()
    return linear(rms_norm(h, weights.final_norm(), s.eps), output.double())


def make_shard(kernels, weights, layers=LAYERS, pages=100):
    """Its pages start as NaN, so a read of an unwritten slot shows."""
    shard = CpuLlama(kernels, weights, layers)
    pool = KVCachePool(
        layers, pages, weights.shape.kv_heads, weights.shape.head_dim, torch.float32, shard.device
    )
    for layer in layers:
        pool[layer].fill_(torch.nan)
    shard.attach(pool)
    return shard


def prompt(length):
    return random.Random(length).choices(range(VOCABULARY), k=length)


def page_tables(lengths, pages):
    """Scattered pages for sequences of these lengths."""
    free = random.Random(0).sample(range(pages), pages)
    return [array("i", [free.pop() for _ in range(0, length, PAGE_SIZE)]) for length in lengths]


def run_prompts(shards, prompts, chunk=10**6):
    """Each prompt's logits, from steps that take up to `chunk` tokens of every unfinished prompt."""
    tables = page_tables(map(len, prompts), shards[0].pool.pages)
    logits = [[] for _ in prompts]
    for start in range(0, max(map(len, prompts)), chunk):
        pieces = {i: tokens[start : start + chunk] for i, tokens in enumerate(prompts) if start < len(tokens)}
        spans = [Span(start, len(piece), tables[i]) for i, piece in pieces.items()]
        hidden = shards[0].forward(Step(spans, [token for piece in pieces.values() for token in piece]))
        for shard in shards[1:]:
            hidden = shard.forward(Step(spans, []), hidden)
        for i, rows in zip(pieces, shards[0].logits(hidden).split([s.length for s in spans]), strict=True):
            logits[i].append(rows)
    return [torch.cat(rows) for rows in logits]


def check_block(kernels, weights):
    """The block agrees with torch, and chunking it changes no bit."""
    tokens = prompt(150)
    [whole] = run_prompts([make_shard(kernels, weights)], [tokens])
    assert_near(whole, exact_logits(weights, tokens))
    for chunk in (1, 7):
        assert torch.equal(run_prompts([make_shard(kernels, weights)], [tokens], chunk)[0], whole)


def check_widening(kernels, dtype):
    """All 65,536 weights of a 16-bit dtype come back exactly, subnormals and infinities among them."""
    weight = torch.arange(-(2**15), 2**15).short().view(dtype)[:, None]
    layer = PackedLinear(kernels, weight, None)
    for widened in (layer(torch.ones(1)), layer.rows(torch.arange(2**16))[:, 0]):
        torch.testing.assert_close(widened, weight[:, 0].float(), rtol=0, atol=0, equal_nan=True)


def random_codes(bits, group, outputs, inputs, dtype=torch.bfloat16, shuffled=False, seed=0):
    """A quantised matrix, and its exact weights in float64."""
    generator = torch.Generator().manual_seed(seed)
    middle, groups = 2 ** (bits - 1), -(-inputs // group)
    levels = torch.randint(-middle, middle, (outputs, inputs), generator=generator, dtype=torch.int8)
    scales, offsets = (torch.randn(2, outputs, groups, generator=generator) / middle / inputs**0.5).to(dtype)
    group_of = torch.arange(inputs) // group
    exact = levels * scales.double()[:, group_of] + (offsets.double()[:, group_of] if bits == 4 else 0)
    weight = Quantized.pack(bits, group, levels, scales, offsets if bits == 4 else None)
    if not shuffled:
        return weight, exact
    order = torch.randperm(inputs, generator=torch.Generator().manual_seed(inputs))
    return replace(weight, order=order), exact[:, order.argsort()]


def check_quantized(kernels, weight, exact):
    """Products are right to the 16 bits of their inputs, rows come back, and batching changes no bit."""
    outputs, inputs = exact.shape
    layer, x = PackedLinear(kernels, weight, noise(outputs)), noise(53, inputs)
    whole = layer(x)
    assert_near(whole, linear(x.double(), exact, noise(outputs).double()), 2e-4)
    assert_near(layer.rows(torch.arange(outputs)), exact, 1e-6)
    for rows in [*range(10), 49]:
        assert torch.equal(layer(x[3 : 3 + rows]), whole[3 : 3 + rows])
