"""The image engine on tiny random pipelines, beside diffusers' own pictures."""

import base64
import io
import logging
import threading
from contextlib import contextmanager

import pytest
import torch
from accelerate import cpu_offload
from diffusers import (
    DiffusionPipeline,
    FlowMatchEulerDiscreteScheduler,
    ZImagePipeline,
    ZImageTransformer2DModel,
)
from PIL import Image
from transformers import AutoTokenizer, Qwen3Config, Qwen3Model

from gpupool.engines import TaskError, get_engine
from gpupool.engines.image.recipes import Recipe, offload, recipe
from gpupool.errors import ModelError
from gpupool.protocol.media import ImageTask
from tests.engines.image.tiny import autoencoder, drawn, stable_diffusion
from tests.engines.oneshot.events import Watched


@contextmanager
def loaded(folder, **keys):
    engine = get_engine("image_gen")({"model_id": str(folder)} | keys)
    engine.load_model()
    yield engine
    engine.unload_model()


def pixels(png):
    return Image.open(io.BytesIO(base64.b64decode(png) if isinstance(png, str) else png)).tobytes()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    stable_diffusion().save_pretrained(folder := tmp_path_factory.mktemp("painter"))
    return folder


@pytest.fixture(scope="module")
def library(folder):
    return DiffusionPipeline.from_pretrained(folder)


@pytest.fixture(scope="module")
def engine(folder):
    with loaded(folder, default_steps=3) as engine:
        yield engine


def test_a_picture_equals_the_librarys_pixel_for_pixel(engine, library):
    asked = {"negative_prompt": "dog", "width": 40, "height": 24}
    result = engine.inference({"prompt": "a cat", "seed": 7, "steps": 2} | asked)
    assert pixels(result.pop("image_base64")) == drawn(library, "a cat", 7, num_inference_steps=2, **asked)
    assert result == {"width": 40, "height": 24, "seed": 7, "format": "png"}


def test_the_seed_that_was_chosen_draws_the_picture_again(engine, library):
    result = engine.inference({"prompt": "a cat"})
    assert (result["width"], result["height"]) == (32, 32)
    assert pixels(result["image_base64"]) == drawn(library, "a cat", result["seed"], num_inference_steps=3)


def test_two_requests_at_once_each_equal_their_solo_results(engine, library):
    cats, dog = Watched(engine, ImageTask, "cat", 1, n=2), Watched(engine, ImageTask, "dog", 1, steps=4)
    assert list(map(pixels, cats.end().pngs)) == [
        drawn(library, "cat", n, num_inference_steps=3) for n in (1, 2)
    ]
    assert pixels(dog.end().pngs[0]) == drawn(library, "dog", 1, num_inference_steps=4)


def test_a_cancel_stops_it_between_steps_and_leaves_no_trace(engine, library):
    steps, cancelled = [], threading.Event()

    def after_step(*_):
        steps.append(None)
        if len(steps) == 2:
            engine.cancel("endless")
            cancelled.set()

    with engine._running[0]._denoiser.register_forward_hook(after_step):
        Watched(engine, ImageTask, "cat", 1, steps=100, id="endless")
        assert cancelled.wait(60)
        [png] = Watched(engine, ImageTask, "dog", 5).end().pngs
    assert len(steps) == 2 + 3
    assert pixels(png) == drawn(library, "dog", 5, num_inference_steps=3)


@pytest.mark.parametrize(
    ("params", "cause"),
    [
        ({"width": 30}, "multiples of 8"),
        ({"width": 20_000, "height": 20_000}, "GPUPOOL_MAX_IMAGE_PIXELS"),
        ({"steps": 201}, "GPUPOOL_MAX_IMAGE_STEPS"),
        ({"prompt": ""}, "`prompt`"),
        ({"size": "8x8"}, "'size' is not a param"),
    ],
)
def test_bad_params_are_refused_with_their_cause(engine, params, cause):
    with pytest.raises(TaskError, match=cause) as refusal:
        engine.inference({"prompt": "cat"} | params)
    assert refusal.value.failure.code == "invalid_request"


def test_running_out_of_memory_fails_that_picture_and_leaves_no_trace(engine, library):
    decoder = engine._running[0]._pipeline.vae

    def widen_and_fail(*_):
        decoder.double()
        torch.empty(2**60, dtype=torch.uint8)

    hook = decoder.decoder.register_forward_pre_hook(widen_and_fail)
    with hook, pytest.raises(TaskError, match="ran out of memory"):
        engine.inference({"prompt": "cat"})
    result = engine.inference({"prompt": "cat", "seed": 1})
    assert pixels(result["image_base64"]) == drawn(library, "cat", 1, num_inference_steps=3)


@pytest.mark.parametrize("way", ["components", "layers"])
def test_an_offloaded_pipeline_draws_the_same_picture_after_a_failure(folder, library, way):
    """With the CPU in the card's place."""
    with loaded(folder, default_steps=2) as engine:
        painter = engine._running[0]
        if way == "components":
            painter._pipeline.enable_model_cpu_offload(device="cpu")
        else:  # as enable_sequential_cpu_offload does, whose "cpu:0" torch takes for another device
            for name in ("text_encoder", "unet", "vae"):
                cpu_offload(painter._pipeline.components[name], torch.device("cpu"))
        hook = painter._denoiser.register_forward_hook(lambda *_: torch.empty(2**60, dtype=torch.uint8))
        with hook, pytest.raises(TaskError, match="ran out of memory"):
            engine.inference({"prompt": "cat"})
        result = engine.inference({"prompt": "cat", "seed": 1})
    assert pixels(result["image_base64"]) == drawn(library, "cat", 1, num_inference_steps=2)


def test_the_end_of_a_long_prompt_is_never_logged(engine, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("diffusers"), "propagate", True)
    engine.inference({"prompt": "a " * 80 + "secret", "steps": 1})
    assert "secret" not in caplog.text


def test_a_picture_that_the_safety_checker_blacks_out_is_an_error(engine, monkeypatch):
    monkeypatch.setattr(engine._running[0]._pipeline, "run_safety_checker", lambda image, *_: (image, [True]))
    with pytest.raises(TaskError, match="safety checker"):
        engine.inference({"prompt": "cat", "steps": 1})


@pytest.mark.parametrize(("dtype", "variant"), [(torch.float16, "fp16"), (torch.bfloat16, "bf16")])
def test_weights_that_exist_only_in_half_precision_load(tmp_path, dtype, variant):
    stable_diffusion().to(dtype).save_pretrained(tmp_path, variant=variant)
    with loaded(tmp_path, default_width=16, default_height=8) as engine:
        result = engine.inference({"prompt": "cat", "steps": 1})
    assert (result["width"], result["height"]) == (16, 8)


def test_the_default_models_family_runs_with_the_settings_that_suit_it(tmp_path, smol):
    torch.manual_seed(0)
    shape = {"dim": 32, "n_layers": 1, "n_refiner_layers": 1, "n_heads": 2, "n_kv_heads": 2}
    text = Qwen3Config(
        vocab_size=49152,
        hidden_size=16,
        intermediate_size=16,
        num_hidden_layers=2,
        num_attention_heads=2,
        num_key_value_heads=2,
    )
    transformer = ZImageTransformer2DModel(**shape, cap_feat_dim=16, axes_dims=[8, 4, 4])
    for token in (transformer.x_pad_token, transformer.cap_pad_token):
        torch.nn.init.ones_(token)
    ZImagePipeline(
        FlowMatchEulerDiscreteScheduler(),
        autoencoder(16, shift_factor=0.1),
        Qwen3Model(text),
        AutoTokenizer.from_pretrained(smol),
        transformer,
    ).save_pretrained(folder := tmp_path / "Z-Image-Turbo")
    size = {"width": 32, "height": 32}
    expected = drawn(
        ZImagePipeline.from_pretrained(folder), "cat", 1, **size, num_inference_steps=8, guidance_scale=0
    )
    with loaded(folder) as engine:
        assert pixels(engine.inference({"prompt": "cat", "seed": 1} | size)["image_base64"]) == expected
        with pytest.raises(TaskError, match="would ignore a negative prompt"):
            engine.inference({"prompt": "cat", "negative_prompt": "dog"})
    assert len(set(expected)) > 16


def test_a_recipe_goes_by_the_models_own_name_or_its_files():
    assert recipe("StableDiffusionXLPipeline", "stabilityai/sdxl-turbo", distilled=False) == Recipe(4, 0)
    assert recipe("FluxPipeline", "models/mine", distilled=True) == Recipe(4, 0)
    assert recipe("ZImagePipeline", "turbo-disk/Z-Image/", distilled=False) == Recipe()


def test_weights_are_offloaded_only_as_far_as_they_do_not_fit():
    assert [offload([6, 3, 1], room, allowed=True) for room in (10, 9, 6, 5)] == [
        "none",
        "components",
        "components",
        "layers",
    ]
    with pytest.raises(ModelError, match=r"take 3\.0 GB.*room for 2\.0 GB.*enable_cpu_offload"):
        offload([2**31, 2**30], 2**31, allowed=False)


def test_a_model_past_the_owners_cap_is_refused(folder):
    with pytest.raises(ModelError, match="too large"), loaded(folder, max_memory_gb=1e-5):
        pass
