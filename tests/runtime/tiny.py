"""Tiny random models of each family, and ways to run them beside transformers."""

import json
from array import array
from contextlib import contextmanager

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM

from gpupool.runtime.load import load_runner
from gpupool.runtime.options import LoadOptions
from gpupool.runtime.pages import pages_for
from gpupool.runtime.step import Span, Step

VOCABULARY = 211
LAYERS = 4
SHAPE = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": LAYERS,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
MIXED = ["sliding_attention", "full_attention"] * 2
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 10000.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
YARN = {"rope_type": "yarn", "rope_theta": 10000.0, "factor": 4.0, "original_max_position_embeddings": 64}

# Each sets what is particular to its family, at values that change the answer.
VARIANTS = {
    "llama": ("llama", {"tie_word_embeddings": True, "rope_parameters": LLAMA3_ROPE}),
    "llama-biased": ("llama", {"attention_bias": True, "mlp_bias": True}),
    "mistral": ("mistral", {"sliding_window": 20, "head_dim": 24}),
    "qwen2": ("qwen2", {"use_sliding_window": True, "sliding_window": 20, "layer_types": MIXED}),
    "qwen3": ("qwen3", {"head_dim": 32, "rope_parameters": YARN}),
    "qwen3_moe": ("qwen3_moe", {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}),
    "phi3": ("phi3", {"sliding_window": 20, "partial_rotary_factor": 0.5}),
    "gemma2": (
        "gemma2",
        {"head_dim": 16, "sliding_window": 20, "attn_logit_softcapping": 0.2, "final_logit_softcapping": 3.0},
    ),
    "gemma3_text": ("gemma3_text", {"head_dim": 16, "sliding_window": 20, "layer_types": MIXED}),
    "granite": (
        "granite",
        {
            "embedding_multiplier": 3.0,
            "residual_multiplier": 0.5,
            "attention_multiplier": 0.1,
            "logits_scaling": 2.0,
        },
    ),
    "gpt_oss": (
        "gpt_oss",
        {"head_dim": 16, "sliding_window": 20, "num_local_experts": 4, "num_experts_per_tok": 2},
    ),
    "gpt2": ("gpt2", {"scale_attn_by_inverse_layer_idx": True}),
}


def save_tiny(folder, model_type, settings, dtype=torch.float32, **save):
    """Every parameter is random, norms and biases too, so that none can be skipped unnoticed."""
    torch.manual_seed(0)
    shape = dict(SHAPE)
    if model_type == "gpt2":
        del shape["num_key_value_heads"]
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **shape | settings))
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter) * 0.1)
    model.to(dtype).save_pretrained(folder, **save)
    return folder


def reference(folder):
    return AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager"
    ).eval()


def random_ids(count, seed, vocabulary=VOCABULARY):
    return torch.randint(3, vocabulary, (count,), generator=torch.Generator().manual_seed(seed)).tolist()


def logits_through(executor, first, second):
    """Both sequences' logits at every position, from chunks and single tokens on scattered pages."""
    tables = [array("i", range(2 * pages_for(len(first)), 0, -2)), array("i", range(1, 99, 2))]
    rows, done = [[], []], [0, 0]
    for lengths in [(23, 1), (len(first) - 26, 2), (1, len(second) - 5), (1, 1), (1, 1)]:
        spans, tokens = [], []
        for index, (ids, length) in enumerate(zip((first, second), lengths, strict=True)):
            start, done[index] = done[index], done[index] + length
            spans.append(Span(start, length, tables[index][: pages_for(start + length)], length))
            tokens += ids[start : start + length]
        executor.submit(Step(spans, tokens))
        for index, part in enumerate(executor.collect().cpu().split(lengths)):
            rows[index].append(part)
    return [torch.cat(parts) for parts in rows]


@contextmanager
def running(folder, **options):
    runner = load_runner(folder, LoadOptions(**{"device": "cpu"} | options))
    try:
        yield runner
    finally:
        runner.close()


def finish(runner, requests):
    """Each request's progress, by its id."""
    progress = {request.id: [] for request in requests}
    for request in requests:
        runner.add(request)
    while runner.busy:
        runner.launch()
        for item in runner.collect():
            progress[item.id].append(item)
    return progress


def churn(runner, requests, rng, arrivals, cancels=0.04):
    """Requests arrive at random, last first, and some are cancelled. Gives the progress, and those ids."""
    pending, progress, cancelled = list(requests), {request.id: [] for request in requests}, set()
    while pending or runner.busy:
        if pending and rng.random() < arrivals:
            runner.add(pending.pop())
        runner.launch()
        if rng.random() < cancels:
            cancelled.add(victim := rng.randrange(len(pending) - 1, len(requests)))
            runner.cancel(victim)
        for item in runner.collect():
            progress[item.id].append(item)
    return progress, cancelled


def answers(runner, requests):
    return [[token for item in items for token in item.tokens] for items in finish(runner, requests).values()]


def greedy(model, prompt, count):
    ids = torch.tensor([prompt])
    output = model.generate(
        ids, attention_mask=torch.ones_like(ids), do_sample=False, max_new_tokens=count, eos_token_id=None
    )
    return output[0, len(prompt) :].tolist()


def relative_error(got, expected):
    """Infinite where there is a NaN, so that `max` cannot hide one."""
    got, expected = got.float().cpu(), expected.float().cpu()
    return float(((got - expected).norm() / expected.norm()).nan_to_num(torch.inf))


def save_packed(folder, source, stated, packer=None):
    """An AWQ or GPTQ checkpoint of random codes in `folder`. `source` then holds its weights, plain."""
    generator, group = torch.Generator().manual_seed(0), stated["group_size"]
    tensors, packed = {name: t.clone() for name, t in load_file(source / "model.safetensors").items()}, {}

    def words(codes, columns):
        """Nibble `i` of a word holds column `columns[i]` of each eight."""
        return (
            sum(codes[:, column::8] << 4 * nibble for nibble, column in enumerate(columns)).int().contiguous()
        )

    for name, weight in tensors.items():
        if not name.endswith("_proj.weight"):
            packed[name] = weight
            continue
        outputs, inputs = weight.shape
        group_of = torch.arange(inputs) // (group if group > 0 else inputs)
        if stated.get("desc_act"):
            group_of = group_of[torch.randperm(inputs, generator=torch.Generator().manual_seed(inputs))]
        codes = torch.randint(16, (inputs, outputs), generator=generator)
        zeros = torch.randint(6, 11, (int(group_of.max()) + 1, outputs), generator=generator)
        scales = (torch.rand(zeros.shape, generator=generator) / 64 + 0.01).half()
        tensors[name] = ((codes - zeros[group_of]) * scales[group_of].float()).T.contiguous()
        if packer:
            parts = packer(tensors[name], scales, zeros, group_of)
        elif stated["quant_method"] == "awq":
            columns = (0, 2, 4, 6, 1, 3, 5, 7)
            parts = {"qweight": words(codes, columns), "qzeros": words(zeros, columns)}
        else:
            stored_zeros = zeros if "gptq_v2" in stated.values() else zeros - 1
            qweight = words(codes.T, range(8)).T.contiguous()
            parts = {"qweight": qweight, "qzeros": words(stored_zeros, range(8)), "g_idx": group_of.int()}
        packed |= {
            name.removesuffix("weight") + part: value for part, value in (parts | {"scales": scales}).items()
        }
    folder.mkdir()
    save_file(packed, folder / "model.safetensors")
    save_file(tensors, source / "model.safetensors")
    config = json.loads((source / "config.json").read_text()) | {"quantization_config": {"bits": 4} | stated}
    (folder / "config.json").write_text(json.dumps(config))
    return folder
