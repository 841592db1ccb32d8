"""What a `vision` job asks and gives."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, cast

from msgspec import Struct
from msgspec.structs import replace

from gpupool.protocol.events import Accepted, FinishReason, Output
from gpupool.protocol.inline import read_file
from gpupool.protocol.jobs import LLMUsage, llm_result, llm_task
from gpupool.protocol.limits import Limits
from gpupool.protocol.orders import JobKind, Order, read_params
from gpupool.protocol.tasks import ChatPrompt, Message, Picture

VisionTask = Literal["image_qa", "image_caption", "ocr"]

_SAMPLING = ("model", "max_tokens", "temperature", "top_p", "top_k", "stop", "seed")
_MAX_TOKENS = 1024
_INSTRUCTIONS = {
    "image_qa": "What is in this image?",
    "image_caption": "Describe this image in detail.",
    "ocr": "Write out all the text in this image, exactly as it appears.",
}


class _VisionParams(Struct, frozen=True):
    image_base64: str
    task: VisionTask = "image_qa"
    question: str = ""  # it stands in for the task's own instruction


class VisionResult(Struct, frozen=True):
    response: str
    task: VisionTask
    finish_reason: FinishReason
    usage: LLMUsage


def _order(params: Mapping[str, Any], task_id: str, limits: Limits) -> Order:
    asked = read_params(params, _VisionParams, limits, (*_VisionParams.__struct_fields__, *_SAMPLING))
    picture = Picture(read_file(asked.image_base64, "image_base64"), 0)
    message = Message("user", asked.question.strip() or _INSTRUCTIONS[asked.task], pictures=(picture,))
    sampling = {"temperature": 0} if asked.task == "ocr" else {}  # a copy has no use for chance
    sampling |= {key: params[key] for key in _SAMPLING if key in params}
    task = llm_task({"messages": [{"role": "user", "content": "?"}], **sampling}, task_id, "", limits, None)
    task = replace(task, prompts=(ChatPrompt((message,)),), default_max_tokens=_MAX_TOKENS)
    return Order(task, {"task": asked.task})


def _result(order: Order, accepted: Accepted, outputs: Sequence[Output]) -> VisionResult:
    answer, task = llm_result(accepted, outputs), cast("VisionTask", order.notes["task"])
    return VisionResult(answer.response.strip(), task, answer.finish_reason, answer.usage)


VISION_JOB = JobKind(_order, _result)
