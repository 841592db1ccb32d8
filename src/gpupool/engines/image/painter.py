"""Draws a task's pictures with a loaded pipeline."""

import inspect
import io
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from PIL.Image import Image

from gpupool.config import ImageGenConfig
from gpupool.engines.image.recipes import Recipe
from gpupool.engines.oneshot.model import OneShotModel, Run
from gpupool.errors import ModelError
from gpupool.protocol.media import MAX_MEDIA_BYTES, Images, ImageTask
from gpupool.protocol.openai.decoding import invalid

_NEEDED = {"prompt", "width", "height", "num_inference_steps", "generator"}
_TRUE_GUIDANCE = 4.0  # for a model that reads a negative prompt only when it is told how strongly


class Painter(OneShotModel[ImageTask]):
    """A pipeline keeps its scheduler's state in itself, so it draws one picture at a time."""

    task_type = ImageTask

    def __init__(self, pipeline: Any, recipe: Recipe, keys: ImageGenConfig) -> None:
        self._pipeline = pipeline
        self._recipe = recipe
        self._keys = keys
        self._takes = inspect.signature(pipeline.__call__).parameters
        self._denoiser = pipeline.components.get("unet") or pipeline.components.get("transformer")
        if self._denoiser is None or not self._takes.keys() >= _NEEDED or "num_frames" in self._takes:
            raise ModelError(
                f"A {type(pipeline).__name__} does not draw from text alone. Choose another model."
            )
        processor = getattr(pipeline, "image_processor", None)
        self._multiple = math.lcm(8, processor.config.vae_scale_factor if processor else 1)  # of a side
        for key in ("default_width", "default_height"):
            if (getattr(keys, key) or 0) % self._multiple:
                raise ModelError(f"This model needs a {key} that is a multiple of {self._multiple}.")

    def step(self, runs: Sequence[Run[ImageTask]]) -> None:
        [run] = runs
        task, settings = run.task, self._settings(run.task)
        pngs: list[bytes] = []
        for seed in range(task.seed, task.seed + task.n):
            picture, file = self._draw(run, settings, seed), io.BytesIO()
            picture.save(file, "PNG", compress_level=1)  # the default takes far longer, to save a tenth
            pngs.append(file.getvalue())
            if sum(map(len, pngs)) > MAX_MEDIA_BYTES:
                raise invalid("n", f"The pictures take over {MAX_MEDIA_BYTES} bytes. Ask for fewer at once.")
        run.finish(Images(tuple(pngs), picture.width, picture.height))

    def _draw(self, run: Run[ImageTask], settings: dict[str, object], seed: int) -> Image:
        steps = 0

        def before_step(*_: object) -> None:
            nonlocal steps
            steps += 1
            run.progress()

        # Not every pipeline takes a callback. Noise from the CPU is the same on every machine.
        with self._denoiser.register_forward_pre_hook(before_step), self._restored():
            try:
                drawn = self._pipeline(**settings, generator=torch.Generator().manual_seed(seed))
            except ValueError as error:
                if steps:
                    raise
                raise invalid(None, f"The model refuses these settings: {error}") from None
        if any(getattr(drawn, "nsfw_content_detected", None) or ()):
            raise invalid("prompt", "The model's own safety checker withheld the picture. Change the prompt.")
        picture: Image = drawn.images[0]
        return picture

    @contextmanager
    def _restored(self) -> Iterator[None]:
        """A pipeline tidies up only when it runs to its end.

        Stopped early, it leaves an offloaded network on the card, where the next call's first does not fit,
        and may leave its decoder widened to float32.
        """
        decoder = self._pipeline.components.get("vae")
        dtype = decoder and decoder.dtype
        try:
            yield
        except Exception:
            if decoder and decoder.dtype != dtype:
                decoder.to(dtype)
            self._pipeline.maybe_free_model_hooks()
            raise

    def _settings(self, task: ImageTask) -> dict[str, object]:
        keys = self._keys
        width, height = task.width or keys.default_width, task.height or keys.default_height
        if any(side % self._multiple for side in (width, height) if side):
            raise invalid(
                "size", f"{task.model} needs a width and a height that are multiples of {self._multiple}."
            )
        settings: dict[str, object] = {
            "prompt": task.prompt,
            "width": width or height,
            "height": height or width,
            "num_inference_steps": task.steps or keys.default_steps or self._recipe.steps,
            "guidance_scale": self._recipe.guidance if "guidance_scale" in self._takes else None,
        }
        if task.negative_prompt:
            if "negative_prompt" not in self._takes or not self._recipe.guided:
                raise invalid(
                    "negative_prompt", f"{task.model} would ignore a negative prompt. Leave it out."
                )
            settings["negative_prompt"] = task.negative_prompt
            if (strength := self._takes.get("true_cfg_scale")) and (strength.default or 0) <= 1:
                settings["true_cfg_scale"] = _TRUE_GUIDANCE
        return {name: value for name, value in settings.items() if value is not None}
