"""Admits a task that holds pictures, and gives each of its requests the model's view of them."""

import dataclasses
import math
import threading
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from msgspec.structs import replace
from transformers import BatchFeature

from gpupool.engines.native.admission import admit
from gpupool.engines.native.choice import Choice
from gpupool.engines.native.model import TextModel
from gpupool.engines.vision.pictures import PictureFile
from gpupool.engines.vision.processor import Processor
from gpupool.protocol.events import Accepted, TaskError
from gpupool.protocol.limits import Limits
from gpupool.protocol.task_types import pictures_in
from gpupool.protocol.tasks import ChatPrompt, GenerateTask, Message, Prompt
from gpupool.runtime.request import Request

_AT_ONCE = 2  # tasks whose pictures are being decoded: one picture can take a gigabyte meanwhile
_JOINER = "\u2060"  # it has no width, and parts the letters of a special token


class Sight:
    """Nothing is kept from one task to the next, so no picture can be taken for another."""

    def __init__(self, processor: Processor, device: torch.device, dtype: torch.dtype) -> None:
        self._processor, self._device, self._dtype = processor, device, dtype
        self._turn = threading.Semaphore(_AT_ONCE)

    def prepare(self, task: GenerateTask, model: TextModel) -> tuple[Accepted, list[Choice]]:
        views: dict[tuple[bytes, ...], BatchFeature] = {}
        limits = Limits.model_construct(max_image_pixels=task.max_image_pixels)

        def see(text: str, files: Sequence[bytes]) -> tuple[int, ...]:
            view = views[tuple(files)] = self._look(text, files, model, limits)
            return tuple(view["input_ids"][0].tolist())

        task = replace(task, prompts=tuple(map(self._plain, task.prompts)))
        accepted = admit(task, model, see)
        choices = [Choice(index, task, accepted, model) for index in range(len(task.prompts) * task.n)]
        for choice in choices:
            if files := pictures_in(task.prompts[choice.index // task.n]):
                if files not in views:  # it was resumed, from its ids
                    see(self._processor.placeholders(len(files)), files)
                choice.request = self._with_view(choice.request, views[files])
        return accepted, choices

    def _look(self, text: str, files: Sequence[bytes], model: TextModel, limits: Limits) -> BatchFeature:
        if len(files) > model.context:
            raise _too_many(f"there are {len(files)} pictures", model)
        names = ["the picture"] if len(files) == 1 else [f"picture {n}" for n in range(1, len(files) + 1)]
        pictures = [PictureFile(file, name, limits) for file, name in zip(files, names, strict=True)]
        if (tokens := self._processor.count([picture.size for picture in pictures])) > model.context:
            raise _too_many(f"the pictures alone take about {tokens}", model)
        with self._turn:
            return self._processor(text, [picture.read() for picture in pictures])

    def _plain(self, prompt: Prompt) -> Prompt:
        """A text that spells a picture's token, such as <image>, stays text."""
        if isinstance(prompt, ChatPrompt) and pictures_in(prompt):
            return replace(prompt, messages=tuple(map(self._plain_message, prompt.messages)))
        return prompt

    def _plain_message(self, message: Message) -> Message:
        def plain(text: str) -> str:
            for mark in self._processor.marks:
                text = text.replace(mark, mark[0] + _JOINER + mark[1:])
            return text

        pictures = tuple(
            replace(each, at=len(plain(message.content[: each.at]))) for each in message.pictures
        )
        calls = tuple(replace(call, arguments=plain(call.arguments)) for call in message.tool_calls)
        return replace(message, content=plain(message.content), pictures=pictures, tool_calls=calls)

    def _with_view(self, request: Request, view: BatchFeature) -> Request:
        # An answer that held a picture's token could not be resumed: it would want one more patch.
        bias = {**request.sampling.logit_bias, **dict.fromkeys(self._processor.marks.values(), -math.inf)}
        return dataclasses.replace(
            request,
            sampling=dataclasses.replace(request.sampling, logit_bias=bias),
            inputs=partial(self._inputs, view, [*request.prompt, *request.generated]),
        )

    def _inputs(self, view: BatchFeature, ids: list[int]) -> dict[str, Any]:
        inputs = {name: value for name, value in view.items() if name not in ("input_ids", "attention_mask")}
        for name in [name for name in inputs if name.endswith("token_type_ids")]:
            # They tell patches from text, and must cover the answer so far too.
            kinds = dict(zip(view["input_ids"][0].tolist(), view[name][0].tolist(), strict=True))
            inputs[name] = torch.tensor([[kinds.get(token, 0) for token in ids]])
        return dict(BatchFeature(inputs).to(self._device, dtype=self._dtype))


def _too_many(size: str, model: TextModel) -> TaskError:
    message = (
        f"This model's maximum context length is {model.context} tokens, but {size}. "
        "Send fewer or smaller pictures."
    )
    return TaskError("context_length_exceeded", message, "messages")
