"""Loading: the choice of path, checkpoints as they come, and one line for whatever is wrong."""

import json
import shutil
import threading
import weakref
from contextlib import closing

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, Gemma3Config

from gpupool.errors import ModelError
from gpupool.runtime import loader
from gpupool.runtime.checkpoint import Checkpoint
from gpupool.runtime.cpu.library import KernelsUnavailable
from gpupool.runtime.executor import LocalExecutor
from gpupool.runtime.load import load_layers
from gpupool.runtime.options import LoadOptions
from gpupool.runtime.request import Request, SamplingParams
from tests.runtime.tiny import (
    LAYERS,
    SHAPE,
    VARIANTS,
    YARN,
    answers,
    finish,
    greedy,
    random_ids,
    reference,
    running,
    save_packed,
    save_tiny,
)

PROMPT = random_ids(30, seed=3)


@pytest.fixture
def folder(tiny, tmp_path):
    return shutil.copytree(tiny("qwen3"), tmp_path / "model")


@pytest.fixture(scope="module")
def expected(tiny):
    return greedy(reference(tiny("qwen3")), PROMPT, 8)


def answer(folder, **options):
    with running(folder, **options) as runner:
        return answers(runner, [Request(0, PROMPT, 8)])[0]


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edit_weights(folder, change):
    path = folder / "model.safetensors"
    save_file(change({name: tensor.clone() for name, tensor in load_file(path).items()}), path)


def test_a_checkpoint_in_many_files(tmp_path, expected):
    save_tiny(tmp_path, *VARIANTS["qwen3"], max_shard_size="100KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 3
    assert answer(tmp_path) == expected


def test_older_bin_weights(folder, expected):
    torch.save(load_file(folder / "model.safetensors"), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    assert answer(folder) == expected


def test_names_without_the_base_models_prefix(folder, expected):
    edit_weights(
        folder, lambda tensors: {name.removeprefix("model."): value for name, value in tensors.items()}
    )
    assert answer(folder) == expected


def test_a_stored_output_layer_outranks_a_config_that_ties_it(folder, expected):
    edit_config(folder, tie_word_embeddings=True)
    assert answer(folder) == answer(folder, tuned=False) == expected == greedy(reference(folder), PROMPT, 8)


@pytest.mark.parametrize("names", [["lm_head.weight"], ["lm_head.weight", "model.embed_tokens.weight"]])
def test_a_tied_embedding_counts_once_under_any_name(tiny, weights_of, tmp_path, names):
    def store(tensors):
        table = tensors.pop("model.embed_tokens.weight")
        return tensors | {name: table.clone() for name in names}

    folder = shutil.copytree(tiny("llama"), tmp_path / "model")
    edit_weights(folder, store)
    assert weights_of(folder).spec == weights_of(tiny("llama")).spec
    assert answer(folder) == answer(tiny("llama"))


def save_gemma_with_vision(folder, published_names=True):
    torch.manual_seed(0)
    text = SHAPE | VARIANTS["gemma3_text"][1] | {"rope_scaling": {"rope_type": "linear", "factor": 8.0}}
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    model = AutoModelForCausalLM.from_config(Gemma3Config(text_config=text, vision_config=vision))
    for parameter in model.parameters():
        parameter.data += torch.randn_like(parameter) * 0.1
    model.save_pretrained(folder, save_original_format=published_names)
    return folder


def test_the_awq_release_of_a_gemma_that_takes_pictures(tmp_path):
    plain = save_gemma_with_vision(tmp_path / "plain")
    packed = save_packed(tmp_path / "packed", plain, {"quant_method": "awq", "group_size": 32})
    assert answer(packed) == greedy(reference(plain), PROMPT, 8)


@pytest.mark.parametrize("published_names", [True, False])
def test_the_text_model_of_a_gemma_that_takes_pictures_is_paged(tmp_path, published_names):
    save_gemma_with_vision(tmp_path, published_names)
    assert ("language_model.model.norm.weight" in Checkpoint(tmp_path).shapes) == published_names
    logprobs = reference(tmp_path)(torch.tensor([PROMPT])).logits[0].log_softmax(-1)
    with running(tmp_path) as runner:
        assert runner.info.paged
        [progress] = finish(runner, [Request(0, PROMPT, 0, logprobs=0, score_prompt=True)])[0]
    expected = logprobs[range(len(PROMPT) - 1), PROMPT[1:]].tolist()
    assert [score.logprob for score in progress.prompt_scores] == pytest.approx(expected, abs=1e-4)


def test_yarn_lengthens_the_context_past_the_stated_one(folder):
    edit_config(
        folder, max_position_embeddings=16, rope_parameters=YARN | {"original_max_position_embeddings": 16}
    )
    with running(folder) as runner:
        assert runner.info.context == 64
        assert answers(runner, [Request(0, PROMPT, 8)]) == [greedy(reference(folder), PROMPT, 8)]


def test_a_config_that_asks_for_tuples_answers_alike(tiny, tmp_path):
    folder = shutil.copytree(tiny("phi3"), tmp_path / "model")
    edit_config(folder, return_dict=False)
    assert answer(folder) == answer(tiny("phi3"))


@pytest.mark.parametrize("variant", ["qwen3", "phi3"])
def test_the_largest_matrices_are_packed_while_memory_is_empty(tiny, monkeypatch, variant):
    names, read = [], Checkpoint.read
    monkeypatch.setattr(Checkpoint, "read", lambda self, name: names.append(name) or read(self, name))
    answer(tiny(variant))
    assert names[:2] == ["model.embed_tokens.weight", "lm_head.weight"]


def test_auto_takes_the_weights_dtype_and_not_the_configs(folder):
    edit_config(folder, dtype="bfloat16")
    for dtype, stored in (("auto", "float32"), ("float16", "float16")):
        with running(folder, dtype=dtype) as runner:
            assert runner.info.dtype == stored


def test_without_a_compiler_it_runs_on_torch_and_says_the_cost(folder, expected, monkeypatch, caplog):
    def fail(threads):
        raise KernelsUnavailable("No C compiler was found.")

    monkeypatch.setattr(loader, "load_kernels", fail)
    assert answer(folder) == expected
    assert "times slower. No C compiler was found." in caplog.text


def test_longrope_is_paged_only_below_its_original_length(tmp_path):
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.5] * 8, "long_factor": [9.0] * 8}
    save_tiny(tmp_path, "phi3", {"rope_parameters": rope, "original_max_position_embeddings": 40})
    with running(tmp_path) as runner:
        assert runner.info.context == 40
        assert answers(runner, [Request(0, PROMPT, 10)]) == [greedy(reference(tmp_path), PROMPT, 10)]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: (folder / "model.safetensors").unlink(), "has no model.safetensors"),
        (
            lambda folder: (path := folder / "model.safetensors").write_bytes(path.read_bytes()[:-9]),
            "it ends before",
        ),
        (
            lambda folder: (folder / "model.safetensors").write_text("version https://git-lfs"),
            "no safetensors header",
        ),
        (lambda folder: (folder / "config.json").write_text("{"), "config"),
        (lambda folder: edit_config(folder, model_type="unheard_of"), "unheard_of"),
        (lambda folder: edit_config(folder, intermediate_size=32), "config.json needs"),
        (lambda folder: edit_config(folder, hidden_act="unheard_of"), "config.json .* no model.*unheard_of"),
        (lambda folder: edit_config(folder, num_key_value_heads=0), "config.json .* no model"),
        (lambda folder: edit_config(folder, model_type="olmo2", hidden_act="unheard_of"), "unheard_of"),
        (
            lambda folder: edit_config(folder, quantization_config={"bits": 4, "group_size": 64}),
            "Choose its unquantised release",
        ),
        (
            lambda folder: edit_weights(
                folder, lambda all: {k: v for k, v in all.items() if "lm_head" not in k}
            ),
            "lack lm_head",
        ),
    ],
)
def test_a_damaged_model_gives_one_line(folder, damage, message):
    damage(folder)
    with pytest.raises(ModelError, match=message) as caught:
        answer(folder)
    assert "\n" not in str(caught.value)


def test_a_model_past_the_cap_names_the_setting(folder):
    with pytest.raises(ModelError, match=r"too large.*raise gpu\.max_memory_gb"):
        answer(folder, max_memory_bytes=100_000)


def test_a_folders_own_code_is_not_run(folder):
    (folder / "own.py").write_text(f"open({str(folder / 'ran')!r}, 'w').close()")
    edit_config(folder, model_type="own", auto_map={"AutoConfig": "own.Config"})
    with pytest.raises(ModelError, match="set trust_remote_code"):
        answer(folder)
    assert not (folder / "ran").exists()


def exhaust_card(*args):
    raise torch.OutOfMemoryError


def exhaust_ram(*args):
    torch.empty(2**60)


def test_running_out_of_ram_while_loading_gives_one_line(folder, monkeypatch):
    monkeypatch.setattr(loader, "KVCachePool", exhaust_ram)
    with pytest.raises(ModelError, match="out of memory"):
        answer(folder)


@pytest.mark.parametrize("exhausted", [exhaust_card, exhaust_ram, lambda *args: bytes(2**60)])
def test_running_out_of_memory_fails_that_step_alone(folder, expected, monkeypatch, exhausted):
    with running(folder, max_batch=1) as runner:
        runner.add(Request(0, PROMPT, 8))
        runner.add(Request(1, PROMPT, 8))
        with monkeypatch.context() as patch:
            patch.setattr(LocalExecutor, "_run", exhausted)
            runner.launch()
            [failure] = runner.collect()
        assert (failure.id, "out of memory" in failure.error) == (0, True)
        got = []
        while runner.busy:
            runner.launch()
            got += runner.collect()
    assert [item.tokens[0] for item in got] == expected
    assert got[0].cached == 0  # the failed step's pages were never written


def test_a_spoilt_page_fails_one_request_and_then_leaves_the_prefix_cache(folder):
    request = Request(0, random_ids(40, seed=3), 4)
    with closing(load_layers(folder, range(LAYERS), LoadOptions("cpu"))) as model:
        runner = model.alone()
        expected = answers(runner, [request])
        model.shards[0].pool[0][0] = torch.nan
        assert "not finite" in finish(runner, [request])[0][0].error
        assert answers(runner, [request]) == expected


class TestWholeModelFallBack:
    @pytest.fixture(
        params=[("lfm2", {"layer_types": ["conv", "full_attention"] * 2}), ("gpt_neox", {})],
        ids=["lfm2", "gpt_neox"],
    )
    def other(self, request, tmp_path):
        return save_tiny(tmp_path, *request.param)

    def test_it_equals_generate_and_says_so(self, other, caplog):
        expected = greedy(reference(other), PROMPT, 8)
        generation = {"repetition_penalty": 9.0, "eos_token_id": expected[1]}
        (other / "generation_config.json").write_text(json.dumps(generation))
        with running(other) as runner:
            assert not runner.info.paged
            stopping = Request(1, PROMPT, 8, stop_tokens=frozenset(expected[:1]))
            assert answers(runner, [Request(0, PROMPT, 8), stopping]) == [expected, expected[:1]]
        assert "runs whole" in caplog.text

    def test_it_resumes_a_seeded_answer_after_a_cancel(self, other):
        sampling = SamplingParams(1.0, 5, frequency_penalty=0.5)
        with running(other) as runner:
            [whole] = answers(runner, [Request(0, PROMPT, 12, sampling)])
            runner.add(Request(1, PROMPT, 200, sampling))
            runner.launch()
            begun = [runner.collect()[0].tokens[0] for _ in range(4)]
            runner.cancel(1)
            assert begun + answers(runner, [Request(2, PROMPT, 12, sampling, generated=begun)])[0] == whole

    def test_a_batch_line_steps_aside_for_a_live_request_and_then_goes_on(self, other):
        sampling, begun, arrived = SamplingParams(1.0, 5), threading.Event(), threading.Event()

        def held():
            begun.set()
            arrived.wait()
            return {}

        with running(other) as runner:
            [whole] = answers(runner, [Request(0, PROMPT, 12, sampling)])
            runner.add(Request(1, PROMPT, 12, sampling, background=True, inputs=held))
            runner.launch()
            begun.wait()
            runner.add(Request(2, PROMPT, 3))
            runner.launch()
            arrived.set()
            got = []
            while runner.busy:
                runner.launch()
                got += runner.collect()
        assert [item.id for item in got] == [1, 2, 2, 2, *[1] * 11]
        assert [item.tokens[0] for item in got if item.id == 1] == whole

    def test_a_failed_request_frees_its_tensors_and_a_broken_card_ends_the_runner(self, other):
        tensors = []

        def exhausting():
            tensors.append(weakref.ref(held := torch.ones(1)))
            exhaust_card(held)

        def breaking():
            raise torch.AcceleratorError("an illegal memory access was encountered")

        with running(other) as runner:
            [failure] = finish(runner, [Request(0, PROMPT, 8, inputs=exhausting)])[0]
            assert ("out of memory" in failure.error, tensors[0]()) == (True, None)
            with pytest.raises(torch.AcceleratorError):
                finish(runner, [Request(1, PROMPT, 8, inputs=breaking)])

    def test_it_scores_a_prompt(self, other):
        logprobs = reference(other)(torch.tensor([PROMPT])).logits[0].log_softmax(-1)
        with running(other) as runner:
            [progress] = finish(runner, [Request(0, PROMPT, 0, logprobs=0, score_prompt=True)])[0]
        expected = logprobs[range(len(PROMPT) - 1), PROMPT[1:]].tolist()
        assert [score.logprob for score in progress.prompt_scores] == pytest.approx(expected, abs=1e-4)
