"""The engine for images: loads a pipeline, and places its weights."""

import logging
from pathlib import Path
from typing import Any

import torch
from diffusers.pipelines.pipeline_utils import DiffusionPipeline

from gpupool.config import ImageGenConfig
from gpupool.engines.image.painter import Painter
from gpupool.engines.image.recipes import offload, recipe
from gpupool.engines.oneshot.engine import OneShotEngine
from gpupool.runtime.device import CPU

log = logging.getLogger(__name__)

_DECODER_BYTES = 2 * 2**30  # kept free on a card: decoding a large picture takes far more than a step


class ImageGenEngine(OneShotEngine[ImageGenConfig]):
    job_type = "image_gen"
    keys_type = ImageGenConfig
    offloads = True

    def _load(self, folder: Path, device: torch.device) -> Painter:
        pipeline: Any = DiffusionPipeline.from_pretrained(
            folder,
            dtype=super()._dtype(device) or half_precision(folder),
            variant=_variant(folder),
            local_files_only=True,
            use_safetensors=self.keys.pool_model or None,
            trust_remote_code=self.keys.trust_remote_code,
        )
        pipeline.set_progress_bar_config(disable=True)
        # Its warnings quote the end of a prompt that it cuts, and prompts are never logged.
        logging.getLogger(type(pipeline).__module__).setLevel(logging.ERROR)
        suited = recipe(type(pipeline).__name__, self.config["model_id"], distilled=_is_distilled(pipeline))
        painter = Painter(pipeline, suited, self.keys)
        if device != CPU:
            painter.spilled_bytes = self._place(pipeline, device)
        return painter

    def _dtype(self, device: torch.device) -> torch.dtype:
        """These models are published in float32, and run in 16 bits. Only their files tell in which."""
        return super()._dtype(device) or torch.bfloat16

    def _place(self, pipeline: Any, device: torch.device) -> int:
        """Gives the bytes that stay in RAM."""
        networks = [each for each in pipeline.components.values() if isinstance(each, torch.nn.Module)]
        sizes = [sum(tensor.nbytes for tensor in network.parameters()) for network in networks]
        allowed = self.keys.enable_cpu_offload and device.type == "cuda"  # Apple's GPU shares the RAM
        how = offload(sizes, self._room(device, _DECODER_BYTES), allowed=allowed)
        if how == "none":
            pipeline.to(device)
            return 0
        log.warning("The model does not fit the card, so its %s take turns there, which is slower.", how)
        if how == "components":
            pipeline.enable_model_cpu_offload(device=device)
            return int(sum(sizes) - max(sizes))
        pipeline.enable_sequential_cpu_offload(device=device)
        return int(sum(sizes))


def half_precision(folder: Path) -> torch.dtype:
    """A U-Net is made for float16. A transformer can overflow it, and then draws black pictures."""
    return torch.float16 if (folder / "unet").is_dir() else torch.bfloat16


def _variant(folder: Path) -> str | None:
    """Some repositories have a component's weights only under a name such as `NAME.fp16.safetensors`."""
    for component in folder.iterdir():
        weights = [*component.glob("*.safetensors"), *component.glob("*.bin")]
        for variant in ("fp16", "bf16"):
            if weights and all(f".{variant}" in file.name for file in weights):
                return variant
    return None


def _is_distilled(pipeline: Any) -> bool:
    """Where its files say so. FLUX.1-schnell is the FLUX.1 that takes no guidance."""
    if type(pipeline).__name__ == "FluxPipeline":
        return not pipeline.transformer.config.guidance_embeds
    return bool(pipeline.config.get("is_distilled"))
