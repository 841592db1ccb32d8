"""The shape of Anthropic's message, and of its stream events."""

from collections.abc import Mapping

import msgspec

from gpupool.api.blocks import Block, BlockFormat
from gpupool.api.errors import anthropic_error_body
from gpupool.api.openai.envelope import Json
from gpupool.api.service import provenance

_STOP_REASON = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use", None: None}
_DELTA = {  # its type, and the field that holds the piece
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


class MessageFormat(BlockFormat):
    def opening(self) -> bytes:
        usage = {"input_tokens": len(self._generation.stream.accepted.prompts[0]), "output_tokens": 0}
        return self._encode([{"type": "message_start", "message": self._message(usage)}])

    def closing(self) -> bytes:
        ending = {
            "delta": self._stop(),
            "usage": self._usage(),
            "gpupool": provenance(self._generation.stream),
        }
        return self._encode([{"type": "message_delta", **ending}, {"type": "message_stop"}])

    def failure(self, error: Exception) -> bytes:
        return self._encode([anthropic_error_body(error)])

    def _opened(self, block: Block) -> list[Json]:
        return [{"type": "content_block_start", "index": block.index, "content_block": _content(block)}]

    def _grew(self, block: Block, piece: str) -> list[Json]:
        kind, field = _DELTA[block.kind]
        return [{"type": "content_block_delta", "index": block.index, "delta": {"type": kind, field: piece}}]

    def _closed(self, block: Block) -> list[Json]:
        return [{"type": "content_block_stop", "index": block.index}]

    def _answer(self) -> Json:
        return self._message(self._usage()) | {"gpupool": provenance(self._generation.stream)}

    def _message(self, usage: Mapping[str, int]) -> Json:
        return {
            "id": f"msg_{self._task.id}",
            "type": "message",
            "role": "assistant",
            "model": self._task.model,
            "content": [_content(block) for block in self._blocks],
            **self._stop(),
            "usage": usage,
        }

    def _stop(self) -> Json:
        if self._last.finish == "stop" and self._last.stop_text:
            return {"stop_reason": "stop_sequence", "stop_sequence": self._last.stop_text}
        return {"stop_reason": _STOP_REASON[self._last.finish], "stop_sequence": None}

    def _usage(self) -> dict[str, int]:
        """Anthropic's `input_tokens` leaves out those that were cached."""
        usage = self._generation.usage()
        return {
            "input_tokens": usage.prompt_tokens - usage.cached_tokens,
            "cache_read_input_tokens": usage.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": usage.completion_tokens,
        }


def _content(block: Block) -> Json:
    if block.kind == "call":
        return {"type": "tool_use", "id": block.call.id, "name": block.call.name, "input": _input(block.text)}
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": block.text, "signature": ""}
    return {"type": "text", "text": block.text}


def _input(arguments: str) -> dict[str, msgspec.Raw]:
    """Empty for a call that has only begun, or that the cap cut short."""
    try:
        return msgspec.json.decode(arguments, type=dict[str, msgspec.Raw])
    except (msgspec.DecodeError, RecursionError):
        return {}
