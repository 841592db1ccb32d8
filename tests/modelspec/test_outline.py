"""A model's size as known without torch, beside what the runtime makes of the same files."""

import json

import msgspec
import pytest
import torch
from transformers import AutoConfig

from gpupool.errors import ModelError
from gpupool.hub import outline_folder
from gpupool.modelspec.families import FAMILIES
from gpupool.modelspec.outline import Outline, outline_model, text_config
from gpupool.modelspec.quantization import GRIDS, tensor_bytes
from gpupool.runtime.checkpoint import Checkpoint
from gpupool.runtime.memory import Room, plan_memory
from gpupool.runtime.options import LoadOptions
from gpupool.runtime.quantize import quantize
from gpupool.runtime.weights import ModelWeights
from tests.runtime.tiny import VARIANTS, save_tiny


@pytest.mark.parametrize("variant", VARIANTS)
def test_the_need_is_just_what_the_runtime_takes_for_a_full_context(tmp_path, variant):
    folder = save_tiny(tmp_path, *VARIANTS[variant], torch.bfloat16)
    outline, config = outline_folder(folder), AutoConfig.from_pretrained(folder)
    assert msgspec.json.decode(msgspec.json.encode(outline), type=Outline) == outline
    for quantization in (None, "int4"):
        spec = ModelWeights(config, Checkpoint(folder), torch.bfloat16, quantization).spec
        footprint = outline.footprint(quantization, context=100)
        assert outline.context == spec.context
        for on_card in (False, True):
            need = footprint.need(on_card=on_card)

            def context(room, spec=spec, on_card=on_card):
                options = LoadOptions(context=100, max_memory_bytes=room, cpu_offload=False)
                return plan_memory(spec, 2, Room(room, 0) if on_card else Room(None, room), options).context

            assert context(need) == 100
            with pytest.raises(ModelError, match="too large"):
                context(need - 1)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_silent_config_means_what_it_does_to_transformers(family):
    theirs = AutoConfig.for_model(family)
    for key, value in FAMILIES[family].defaults.items():
        assert getattr(theirs, key) == (value or theirs.num_attention_heads), key
    assert theirs.tie_word_embeddings == bool(text_config({"model_type": family}).get("tie_word_embeddings"))


@pytest.mark.parametrize("grid", GRIDS.values())
def test_quantised_sizes_count_the_padding(grid):
    held = quantize(torch.ones(8, 96, dtype=torch.bfloat16), grid, torch.device("cpu"))
    size = sum(part.nbytes for part in (held.codes, held.scales, held.offsets) if part is not None)
    assert tensor_bytes("weight", (8, 96), 2, grid) == size


def test_a_real_model_by_layer(smol):
    footprint = outline_folder(smol).footprint()
    pages = 8192 * 2 * 3 * 64 * 4
    assert footprint.need() == 2 * 134_515_008 + 30 * pages
    assert footprint.need(range(10)) + footprint.need(range(10, 30)) == footprint.need()
    assert footprint.need(range(1)) - footprint.need(range(1, 2)) == 2 * (49152 * 576 + 576)


@pytest.mark.parametrize(
    "change", [{"num_hidden_layers": 10**9}, {"num_attention_heads": "many"}, {"rope_scaling": 3}]
)
def test_a_config_that_describes_no_model_is_refused(smol, tmp_path, change):
    (tmp_path / "model.safetensors").symlink_to(smol / "model.safetensors")
    (tmp_path / "config.json").write_text(
        json.dumps(json.loads((smol / "config.json").read_bytes()) | change)
    )
    with pytest.raises(ModelError, match="describes no llama model"):
        outline_folder(tmp_path)


def test_a_quantisation_that_cannot_run_is_refused_with_those_that_can(smol):
    with pytest.raises(ModelError, match=r"cannot run as 'awq'\. Choose int8 or int4"):
        outline_folder(smol).footprint("awq")


def test_a_speech_model_is_not_taken_for_a_language_model():
    with pytest.raises(ModelError, match="GPU_WHISPER_MODEL"):
        outline_model("llm", {"model_type": "whisper"}, {})
