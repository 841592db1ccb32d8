"""A model's own processor, which turns a rendered chat and its pictures into ids and tensors."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from PIL import Image
from transformers import AutoProcessor, BatchFeature
from transformers.models.auto.processing_auto import (  # type: ignore[attr-defined]
    PROCESSOR_MAPPING_NAMES,
    processor_class_from_name,
)

from gpupool.errors import ModelError, one_line
from gpupool.modelspec.files import check_configs, read_object
from gpupool.protocol.events import TaskError

_MARKS = ("image_token", "video_token", "boi_token")


class Processor:
    def __init__(self, folder: Path, trust_remote_code: bool) -> None:
        check_configs(folder)
        try:
            self._inner = inner = _loader(folder).from_pretrained(folder, trust_remote_code=trust_remote_code)
        except Exception as error:  # a model's own code may raise anything
            if "trust_remote_code" in str(error):
                message = f"The model in {folder} needs its own code. If you trust it, set trust_remote_code."
            else:
                message = f"The model in {folder} cannot read pictures here: {one_line(error):.300}"
            raise ModelError(message) from error
        if not hasattr(inner, "image_processor"):
            raise ModelError(
                f"The model in {folder} reads no pictures. Name it under `llm`, or choose another."
            )
        self.tokenizer = inner.tokenizer
        self.tokenizer.chat_template = inner.chat_template or self.tokenizer.chat_template
        self.identity: str = inner.image_processor.to_json_string()
        # The tokens that stand for a picture's place, or for its patches.
        names = {
            str(mark)
            for owner in (inner, inner.tokenizer)
            for name in _MARKS
            if (mark := getattr(owner, name, None))
        }
        self.marks: dict[str, int] = {
            name: token for name, token in self.tokenizer.get_added_vocab().items() if name in names
        }

    def count(self, sizes: Sequence[tuple[int, int]]) -> int:
        """About how many tokens pictures of these widths and heights take. It decodes nothing."""
        shapes = [(height, width) for width, height in sizes]
        if counter := getattr(self._inner, "_get_num_multimodal_tokens", None):
            return int(sum(counter(image_sizes=shapes, **self._options(sizes)).num_image_tokens))
        return sum(width * height for width, height in sizes) // 32**2

    def placeholders(self, count: int) -> str:
        """A chat that holds nothing but so many pictures."""
        turn = {"role": "user", "content": [{"type": "image"}] * count}
        return str(self.tokenizer.apply_chat_template([turn], tokenize=False))

    def __call__(self, text: str, images: Sequence[Image.Image]) -> BatchFeature:
        options = self._options([image.size for image in images])
        try:
            inputs: BatchFeature = self._inner(
                text=[text], images=[list(images)], add_special_tokens=False, return_tensors="pt", **options
            )
        except (ValueError, IndexError, StopIteration) as error:
            message = f"The model cannot take these pictures: {one_line(error):.200}"
            raise TaskError("invalid_request", message, "messages") from error
        return inputs

    def _options(self, sizes: Sequence[tuple[int, int]]) -> dict[str, Any]:
        """SmolVLM and Idefics3 would enlarge even a thumbnail to 17 tiles, at 17 times the cost."""
        images = self._inner.image_processor
        if not (getattr(images, "do_image_splitting", False) and hasattr(images, "max_image_size")):
            return {}
        tile, longest = images.max_image_size["longest_edge"], max(map(max, sizes))
        return {"size": {"longest_edge": min(math.ceil(longest / tile) * tile, images.size["longest_edge"])}}


def _loader(folder: Path) -> Any:
    """The part of a processor that reads videos needs torchvision, so it is left out."""
    name = PROCESSOR_MAPPING_NAMES.get(read_object(folder / "config.json").get("model_type", ""))
    whole = name and processor_class_from_name(name)
    if not whole or "video_processor" not in (parts := whole.get_attributes()):
        return AutoProcessor
    kept = [part for part in parts if part != "video_processor"]
    return type(whole.__name__, (whole,), {"get_attributes": classmethod(lambda _: list(kept))})
