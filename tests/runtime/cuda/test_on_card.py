"""What only a real card can show: graphs, the self-check, spilling to RAM, and never waiting for it."""

import logging

import pytest
import torch

from gpupool.errors import ModelError
from gpupool.modelspec.quantization import GRIDS
from gpupool.runtime.cuda import llama
from gpupool.runtime.cuda.linear import linear
from gpupool.runtime.device import CPU, measure_bandwidth
from gpupool.runtime.executor import LocalExecutor
from gpupool.runtime.noise import draw_key, gumbel_noise
from gpupool.runtime.quantize import quantize
from gpupool.runtime.request import Request, SamplingParams
from gpupool.runtime.sampler import choose
from gpupool.runtime.sequence import Sequence
from tests.runtime.tiny import (
    LAYERS,
    VARIANTS,
    VOCABULARY,
    answers,
    finish,
    greedy,
    logits_through,
    random_ids,
    reference,
    relative_error,
    running,
    save_packed,
    save_tiny,
)

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA or ROCm card")

FIRST, SECOND = random_ids(70, seed=1), random_ids(41, seed=2)
EVERYTHING = SamplingParams(0.9, 7, 40, 0.9, 0.01, 0.3, 0.2, 1.2, {5: 1.0})


def mixed_requests(count):
    return [
        Request(n, random_ids(5 + n * 7 % 60, seed=n), 4 + n % 23, EVERYTHING if n % 2 else SamplingParams())
        for n in range(count)
    ]


@pytest.mark.parametrize("tuned", [True, False], ids=["tuned", "plain"])
@pytest.mark.parametrize("variant", VARIANTS)
def test_logits_equal_transformers(tiny, loader_of, device, variant, tuned):
    model, loader = reference(tiny(variant)), loader_of(tiny(variant), tuned)
    shards = [loader.load(layers, device, pages=16) for layers in (range(1), range(1, LAYERS))]
    assert {shard.kernels for shard in shards} == {"tuned" if tuned else "plain"}
    for got, ids in zip(logits_through(LocalExecutor(shards), FIRST, SECOND), (FIRST, SECOND), strict=True):
        assert relative_error(got, model(torch.tensor([ids])).logits[0].detach()) < 1e-4


@pytest.mark.parametrize("stored", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("variant", ["qwen2", "qwen3", "gemma3_text", "gpt_oss"])
def test_16_bits_are_as_close_to_float32_as_transformers_is(tiny, loader_of, device, variant, stored):
    folder, ids = tiny(variant, stored), torch.tensor([FIRST])
    exact = reference(folder)(ids).logits[0].detach()
    theirs = (
        type(reference(folder)).from_pretrained(folder, dtype=stored).to(device)(ids.to(device)).logits[0]
    )
    loader = loader_of(folder)
    whole, split = (
        logits_through(LocalExecutor([loader.load(layers, device, 16) for layers in ranges]), FIRST, SECOND)[
            0
        ]
        for ranges in ([range(LAYERS)], [range(2), range(2, LAYERS)])
    )
    assert relative_error(whole, exact) < 1.5 * relative_error(theirs.detach(), exact)
    assert torch.equal(split, whole)


def test_every_batch_size_preempted_or_not_answers_as_the_cpu_does(tiny):
    requests = mixed_requests(70)
    with running(tiny("qwen2")) as runner:
        expected = answers(runner, requests)
    for pool_bytes in (2**24, 2**19):
        with running(tiny("qwen2"), device="cuda", kv_cache_bytes=pool_bytes) as runner:
            assert runner.info.kernels == "tuned"
            assert answers(runner, requests) == expected
            assert (runner.stats.preemptions > 0) == (pool_bytes == 2**19)


@pytest.mark.parametrize(("length", "modelled"), [("auto", False), (5, False), (5, True), (20, True)])
def test_drafts_within_the_graphs_and_past_them_change_no_answer(tiny, length, modelled):
    requests = [*mixed_requests(9), Request(9, [7] * 40, 30, SamplingParams(logit_bias={7: 100.0}))]
    with running(tiny("qwen2")) as runner:
        expected = answers(runner, requests)
    draft = tiny("qwen2") if modelled else None
    with running(tiny("qwen2"), device="cuda", draft_tokens=length, draft=draft) as runner:
        assert answers(runner, requests) == expected
        assert length == "auto" or runner.stats.accepted_tokens > 0


@pytest.mark.parametrize("limit", [None, 500_000], ids=["on the card", "spilled"])
def test_pages_leave_the_card_and_come_back_without_waiting_for_it_to_evict(tiny, monkeypatch, limit):
    monkeypatch.setattr("gpupool.runtime.tiers.costs.Costs.prefilled", lambda *_: None)
    first, other = (Request(0, random_ids(81, seed), 8, logprobs=0) for seed in range(2))
    caps = {"context": 96, "max_batch": 1, "kv_ram_bytes": 2**24, "max_memory_bytes": limit}
    with running(tiny("llama"), device="cuda", **caps) as runner:
        _, warm = (finish(runner, [first]) for _ in range(2))
        runner.add(other)
        torch.cuda.set_sync_debug_mode("default" if limit else "error")
        try:
            runner.launch()
        finally:
            torch.cuda.set_sync_debug_mode("default")
        while runner.busy:
            runner.collect()
            runner.launch()
        assert finish(runner, [first]) == warm
        assert runner.stats.ram_hits == 80


def test_the_noise_is_the_cpus(device):
    keys = [draw_key(seed, 0, 3) for seed in range(4)]
    torch.testing.assert_close(gumbel_noise(keys, 150_000, device).cpu(), gumbel_noise(keys, 150_000, CPU))


def test_launching_a_step_and_choosing_tokens_never_wait_for_the_card(tiny, device):
    requests = mixed_requests(8)
    sequences = [
        Sequence(Request(n, FIRST, 9, request.sampling, generated=[4])) for n, request in enumerate(requests)
    ]
    with running(tiny("qwen2"), device="cuda") as runner:
        for request in requests:
            runner.add(request)
        for _ in ("prefill", "decode"):
            torch.cuda.set_sync_debug_mode("error")
            try:
                runner.launch()
                choose(torch.randn(len(sequences), VOCABULARY, device=device), sequences)
            finally:
                torch.cuda.set_sync_debug_mode("default")
            assert len(runner.collect()) == len(requests)


@pytest.mark.parametrize(
    "fault", [lambda gate_up: gate_up.chunk(2, dim=1)[0].contiguous(), None], ids=["wrong", "raises"]
)
def test_a_faulty_kernel_falls_back_loudly(tiny, monkeypatch, caplog, fault):
    monkeypatch.setattr(llama, "silu_gate", fault)
    with caplog.at_level(logging.WARNING), running(tiny("llama"), device="cuda") as runner:
        assert runner.info.kernels == "plain"
        assert answers(runner, [Request(0, FIRST, 8)]) == [greedy(reference(tiny("llama")), FIRST, 8)]
    assert "do not work on this card" in caplog.text


@pytest.mark.parametrize("variant", ["llama", "granite"])
def test_layers_that_do_not_fit_spill_to_ram(tiny, variant):
    with running(tiny(variant), device="cuda", max_memory_bytes=500_000) as runner:
        assert runner.info.device.startswith("cuda")
        assert runner.info.spilled_bytes > 0
        assert answers(runner, [Request(0, FIRST, 12)]) == [greedy(reference(tiny(variant)), FIRST, 12)]
    refused = pytest.raises(ModelError, match="enable_cpu_offload")
    with refused, running(tiny(variant), device="cuda", max_memory_bytes=500_000, cpu_offload=False):
        pass


def test_another_family_runs_whole_on_the_card(tmp_path):
    save_tiny(tmp_path, "gpt_neox", {})
    with running(tmp_path, device="cuda") as runner:
        assert not runner.info.paged
        assert runner.info.device.startswith("cuda")
        assert answers(runner, [Request(0, FIRST, 8)]) == [greedy(reference(tmp_path), FIRST, 8)]


def test_scores_equal_the_cpus(tiny):
    scores = []
    for device in ("cpu", "cuda"):
        with running(tiny("qwen3"), device=device) as runner:
            [progress] = finish(runner, [Request(0, FIRST, 1, logprobs=2, score_prompt=True)])[0]
        scores.append([score.logprob for score in progress.prompt_scores + progress.scores])
    assert scores[1] == pytest.approx(scores[0], abs=1e-3)


def test_closing_gives_the_memory_back(tiny):
    def held_after_a_load():
        with running(tiny("qwen2"), device="cuda") as runner:
            answers(runner, mixed_requests(3))
            during = torch.cuda.memory_allocated()
        assert torch.cuda.memory_allocated() < during
        return torch.cuda.memory_allocated()

    assert held_after_a_load() == held_after_a_load()


def test_bandwidth_is_measured_on_the_card(device):
    assert measure_bandwidth(device) > measure_bandwidth(CPU)


@pytest.mark.parametrize("name", GRIDS)
def test_the_card_quantises_as_the_cpu_does(device, dtype, name):
    matrix = (torch.randn(512, 4096, generator=torch.Generator().manual_seed(0)) / 50).to(dtype)
    on_card, on_cpu = (quantize(matrix, GRIDS[name], where) for where in (device, CPU))
    assert torch.equal(on_card.codes.cpu(), on_cpu.codes)
    assert torch.equal(on_card.scales.cpu(), on_cpu.scales)


@pytest.mark.parametrize("tuned", [True, False], ids=["tuned", "plain"])
@pytest.mark.parametrize(("variant", "name"), [("llama", "int8"), ("qwen2", "int4"), ("qwen3_moe", "int4")])
def test_a_quantised_model_answers_as_on_the_cpu(tiny, variant, name, tuned):
    with running(tiny(variant), quantization=name) as runner:
        expected = answers(runner, mixed_requests(5))
    with running(tiny(variant), quantization=name, device="cuda", tuned=tuned) as runner:
        assert runner.info.kernels == ("tuned" if tuned else "plain")
        assert answers(runner, mixed_requests(5)) == expected


@pytest.mark.parametrize(
    "stated", [{"quant_method": "awq"}, {"quant_method": "gptq", "desc_act": True}], ids=str
)
def test_packed_checkpoints_run_on_the_kernels(tmp_path, stated):
    plain = save_tiny(tmp_path / "plain", *VARIANTS["qwen2"])
    with running(
        save_packed(tmp_path / "packed", plain, stated | {"group_size": 32}), device="cuda"
    ) as runner:
        assert runner.info.kernels == "tuned"
        assert answers(runner, [Request(0, FIRST, 12)]) == [greedy(reference(plain), FIRST, 12)]


@pytest.mark.parametrize("name", GRIDS)
def test_quantised_products_at_a_real_models_size(device, name):
    """Long pipelined loops show faults that small shapes do not."""
    torch.manual_seed(0)
    weight = quantize(torch.randn(3584, 18944, dtype=torch.bfloat16, device=device), GRIDS[name], device)
    for rows in (1, 16, 69, 300):
        inputs = torch.randn(rows, 18944, dtype=torch.bfloat16, device=device)
        assert relative_error(linear(inputs, weight), inputs.float() @ weight[:].float().T) < 0.01
