"""Quantised models: their error, their size, and answers that batching leaves alone."""

from array import array
from statistics import median

import pytest
import torch

from gpupool.errors import ModelError
from gpupool.modelspec.quantization import GRIDS
from gpupool.runtime.device import CPU
from gpupool.runtime.executor import LocalExecutor
from gpupool.runtime.quantize import quantize
from gpupool.runtime.request import Request
from gpupool.runtime.step import Span, Step
from tests.runtime.tiny import (
    LAYERS,
    VARIANTS,
    answers,
    greedy,
    logits_through,
    random_ids,
    reference,
    relative_error,
    running,
    save_packed,
    save_tiny,
)

FIRST, SECOND = random_ids(40, seed=1), random_ids(20, seed=2)
AWQ = {"quant_method": "awq", "group_size": 32, "version": "GEMM"}
GPTQ = {"quant_method": "gptq", "group_size": 32}


@pytest.mark.parametrize(("name", "error"), [("int8", 0.007), ("int4", 0.076)])
@pytest.mark.parametrize("inputs", [37, 576])
def test_rounding_error_on_normal_weights(name, error, inputs):
    """Rounding each group of 32 over its range, with no fit, loses 0.078 at 4 bits."""
    matrix = torch.randn(200, inputs, generator=torch.Generator().manual_seed(0))
    assert 0 < relative_error(quantize(matrix, GRIDS[name], CPU)[:], matrix) < error


@pytest.mark.parametrize("name", GRIDS)
def test_constant_rows_survive(name):
    matrix = torch.tensor([[0.0], [2.0], [-1e-3]]).repeat(1, 64)
    torch.testing.assert_close(quantize(matrix, GRIDS[name], CPU)[:], matrix)


@pytest.mark.parametrize(("name", "error"), [("int8", 0.05), ("int4", 0.5)])
@pytest.mark.parametrize("variant", ["llama", "qwen3", "gpt2", "qwen3_moe", "gpt_oss"])
def test_a_quantised_model_stays_near_the_original_and_splits_exactly(tiny, loader_of, variant, name, error):
    exact = reference(tiny(variant))(torch.tensor([FIRST])).logits[0].detach()
    loader = loader_of(tiny(variant), quantization=name)
    whole, split = (
        logits_through(LocalExecutor([loader.load(layers, CPU, 16) for layers in ranges]), FIRST, SECOND)[0]
        for ranges in ([range(LAYERS)], [range(1), range(1, LAYERS)])
    )
    # The median, since the least change can send a token to another expert.
    assert 1e-3 < median(map(relative_error, whole, exact)) < error
    assert torch.equal(split, whole)


@pytest.mark.parametrize("name", GRIDS)
@pytest.mark.parametrize("variant", ["llama", "qwen2", "gpt2"])
def test_the_kernels_agree_with_torch_on_the_same_codes(tiny, loader_of, variant, name):
    shards = [loader_of(tiny(variant), tuned, name).load(range(LAYERS), CPU, 16) for tuned in (True, False)]
    assert [shard.kernels for shard in shards] == ["tuned", "plain"]
    tuned, plain = (torch.cat(logits_through(LocalExecutor([shard]), FIRST, SECOND)) for shard in shards)
    assert relative_error(tuned, plain) < 1e-3


@pytest.mark.parametrize("name", GRIDS)
def test_chunks_and_neighbours_change_no_bit(tiny, loader_of, name):
    executor = LocalExecutor([loader_of(tiny("qwen3"), quantization=name).load(range(LAYERS), CPU, 16)])
    executor.submit(Step([Span(0, len(FIRST), array("i", range(3)), len(FIRST))], FIRST))
    assert torch.equal(executor.collect(), logits_through(executor, FIRST, SECOND)[0])


@pytest.mark.parametrize(("variant", "name"), [("llama", "int4"), ("gpt2", "int8"), ("qwen2", "awq")])
def test_layers_that_spill_from_a_card_are_quantised_without_it(tmp_path, tiny, loader_of, variant, name):
    folder = tiny(variant)
    if name == "awq":
        folder = save_packed(tmp_path / "packed", save_tiny(tmp_path / "plain", *VARIANTS[variant]), AWQ)
    spilled, usual = (
        LocalExecutor([loader_of(folder, True, name, device).load(range(LAYERS), CPU, 16)])
        for device in (torch.device("cuda", 0), CPU)
    )
    assert torch.equal(logits_through(spilled, FIRST, SECOND)[0], logits_through(usual, FIRST, SECOND)[0])


@pytest.mark.parametrize("kind", [*GRIDS, AWQ, AWQ | {"group_size": 256}, AWQ | {"group_size": -1}], ids=str)
def test_the_planned_size_is_the_size_held(tmp_path, weights_of, kind):
    plain = save_tiny(tmp_path / "plain", "llama", {"hidden_size": 256, "intermediate_size": 512})
    packed = isinstance(kind, dict)
    weights = weights_of(*(save_packed(tmp_path / "packed", plain, kind), None) if packed else (plain, kind))
    held = 2 * 256 * 4  # the norms
    for part in (*(f"self_attn.{letter}" for letter in "qkvo"), "mlp.gate", "mlp.up", "mlp.down"):
        matrix = weights.matrix(f"model.layers.1.{part}_proj.weight")
        held += sum(
            tensor.nbytes for tensor in (matrix.codes, matrix.scales, matrix.offsets) if tensor is not None
        )
    assert weights.spec.weight_bytes(range(1, 2)) == held


@pytest.mark.parametrize(
    ("variant", "stated"),
    [
        ("qwen2", AWQ),
        ("qwen3_moe", AWQ),
        ("qwen2", GPTQ),
        ("qwen2", GPTQ | {"desc_act": True}),
        ("qwen2", GPTQ | {"group_size": -1, "checkpoint_format": "gptq_v2"}),
        ("qwen2", GPTQ | {"format": "gptq_v2"}),
    ],
    ids=str,
)
def test_a_packed_checkpoint_answers_as_its_weights_do(tmp_path, variant, stated):
    plain = save_tiny(tmp_path / "plain", *VARIANTS[variant])
    with running(save_packed(tmp_path / "packed", plain, stated)) as runner:
        assert (runner.info.quantization, runner.info.kernels) == (stated["quant_method"], "tuned")
        assert answers(runner, [Request(0, FIRST, 12)]) == [greedy(reference(plain), FIRST, 12)]


def test_a_setting_that_contradicts_the_checkpoint_is_refused(tmp_path):
    plain = save_tiny(tmp_path / "plain", *VARIANTS["qwen2"])
    packed = save_packed(tmp_path / "packed", plain, AWQ)
    other = save_tiny(tmp_path / "other", "gpt_neox", {})
    for folder, asked, message in [
        (plain, "awq", "not in the awq format"),
        (packed, "int8", "already quantised"),
        (other, "int4", "cannot run as int4: the gpt_neox family"),
    ]:
        with pytest.raises(ModelError, match=message), running(folder, quantization=asked):
            pass
