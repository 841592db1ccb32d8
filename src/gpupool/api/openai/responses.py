"""The shape of a response, and of its typed stream events."""

import time
from itertools import count

from gpupool.api.blocks import Block, BlockFormat
from gpupool.api.errors import error_body
from gpupool.api.generation import Generation
from gpupool.api.openai.envelope import Json
from gpupool.api.service import provenance
from gpupool.protocol.openai.responses import ResponsesRequest
from gpupool.protocol.openai.responses_tools import custom_input, offers

_ID_PREFIX = {"reasoning": "rs", "text": "msg", "call": "fc"}
_EVENT_STEM = {"reasoning": "reasoning_text", "text": "output_text", "call": "function_call_arguments"}


class ResponsesFormat(BlockFormat):
    def __init__(self, generation: Generation, *, request: ResponsesRequest) -> None:
        super().__init__(generation)
        self._numbers = count()
        self._offers = {offer.function.name: offer for offer in offers(request.tools or (), "tools")}
        sampling = generation.stream.accepted.sampling
        self._head: Json = {
            "id": f"resp_{self._task.id}",
            "object": "response",
            "created_at": int(time.time()),
            "model": self._task.model,
            "status": "in_progress",
            "output": [],
            "error": None,
            "incomplete_details": None,
            "usage": None,
            "instructions": request.instructions,
            "max_output_tokens": request.max_output_tokens,
            "metadata": request.metadata or {},
            "parallel_tool_calls": request.parallel_tool_calls is not False,
            "previous_response_id": None,
            "store": False,
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
            "text": {"format": request.text_format},
            "tool_choice": request.tool_choice or "auto",
            "tools": request.tools or (),
            "truncation": "disabled",
        }

    def opening(self) -> bytes:
        stages = ("created", "in_progress")
        return self._encode([{"type": f"response.{stage}", "response": self._head} for stage in stages])

    def closing(self) -> bytes:
        answer = self._answer()
        return self._encode([{"type": f"response.{answer['status']}", "response": answer}])

    def failure(self, error: Exception) -> bytes:
        """OpenAI's SDK raises only at a top-level `error`. Other clients wait for `response.failed`."""
        detail = error_body(error).error
        cause: Json = {"code": detail.code, "message": detail.message, "param": detail.param}
        failed = self._head | {"status": "failed", "error": cause | {"code": "server_error"}}
        return self._encode(
            [{"type": "error", "error": detail, **cause}, {"type": "response.failed", "response": failed}]
        )

    def _encode(self, events: list[Json]) -> bytes:
        return super()._encode([event | {"sequence_number": next(self._numbers)} for event in events])

    def _opened(self, block: Block) -> list[Json]:
        item = self._item(block, "in_progress") | ({} if block.kind == "call" else {"content": []})
        added: Json = {"type": "response.output_item.added", "output_index": block.index, "item": item}
        return [added, *self._part_event(block, "added")]

    def _grew(self, block: Block, piece: str) -> list[Json]:
        """A custom tool's text is known only once the JSON around it is whole."""
        return [] if self._is_custom(block) else [self._text_event(block, "delta") | {"delta": piece}]

    def _closed(self, block: Block) -> list[Json]:
        item = self._item(block, self._status(block))
        held: list[Json] = []
        whole: Json = {"text": block.text}
        if self._is_custom(block):
            held, whole = (
                [self._text_event(block, "delta") | {"delta": item["input"]}],
                {"input": item["input"]},
            )
        elif block.kind == "call":
            whole = {"arguments": block.text, "name": item["name"]}
        return [
            *held,
            self._text_event(block, "done") | whole,
            *self._part_event(block, "done"),
            {"type": "response.output_item.done", "output_index": block.index, "item": item},
        ]

    def _answer(self) -> Json:
        usage, cut = self._generation.usage(), self._last.finish == "length"
        return self._head | {
            "status": "incomplete" if cut else "completed",
            "incomplete_details": {"reason": "max_output_tokens"} if cut else None,
            "output": [self._item(block, self._status(block)) for block in self._blocks],
            "usage": {
                "input_tokens": usage.prompt_tokens,
                "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
                "output_tokens": usage.completion_tokens,
                "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
                "total_tokens": usage.prompt_tokens + usage.completion_tokens,
            },
            "gpupool": provenance(self._generation.stream),
        }

    def _status(self, block: Block) -> str:
        return "incomplete" if self._last.finish == "length" and block is self._blocks[-1] else "completed"

    def _id(self, block: Block) -> str:
        return f"{_ID_PREFIX[block.kind]}_{self._task.id}_{block.index}"

    def _item(self, block: Block, status: str) -> Json:
        item: Json = {"id": self._id(block), "status": status}
        if block.kind == "call":
            return item | self._call(block)
        if block.kind == "reasoning":
            return item | {"type": "reasoning", "summary": [], "content": [_part(block)]}
        return item | {"type": "message", "role": "assistant", "content": [_part(block)]}

    def _call(self, block: Block) -> Json:
        call: Json = {"call_id": block.call.id, "name": block.call.name}
        if (offer := self._offers.get(block.call.name or "")) and offer.namespace:
            call |= {"name": offer.name, "namespace": offer.namespace}
        if self._is_custom(block):
            return call | {"type": "custom_tool_call", "input": custom_input(block.text)}
        return call | {"type": "function_call", "arguments": block.text}

    def _is_custom(self, block: Block) -> bool:
        offer = self._offers.get(block.call.name or "")
        return offer is not None and offer.custom

    def _place(self, block: Block) -> Json:
        place: Json = {"item_id": self._id(block), "output_index": block.index}
        return place if block.kind == "call" else place | {"content_index": 0}

    def _text_event(self, block: Block, stage: str) -> Json:
        stem = "custom_tool_call_input" if self._is_custom(block) else _EVENT_STEM[block.kind]
        event = {"type": f"response.{stem}.{stage}", **self._place(block)}
        return event | {"logprobs": []} if block.kind == "text" else event

    def _part_event(self, block: Block, stage: str) -> list[Json]:
        if block.kind == "call":
            return []
        return [{"type": f"response.content_part.{stage}", **self._place(block), "part": _part(block)}]


def _part(block: Block) -> Json:
    if block.kind == "reasoning":
        return {"type": "reasoning_text", "text": block.text}
    return {"type": "output_text", "text": block.text, "annotations": [], "logprobs": []}
