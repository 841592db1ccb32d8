"""The shape of a chat completion's choices."""

from gpupool.api.openai.envelope import Envelope, Json, finite
from gpupool.protocol.events import CallDelta, Delta, FinishReason, Logprob


class ChatFormat(Envelope):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def opening(self) -> bytes:
        """Announces the choices in order, which the SDK's stream helper relies on."""
        role: Json = {"role": "assistant", "content": ""}
        return self._chunks([_chunk_choice(index, role) for index in range(self._generation.choices)])

    def _whole_choice(self, delta: Delta) -> Json:
        message: Json = {"role": "assistant", "content": delta.text, "refusal": None}
        if delta.reasoning:
            message |= _reasoning(delta.reasoning)
        if delta.calls:
            message |= {"content": delta.text or None, "tool_calls": [_call(call) for call in delta.calls]}
        return {
            "index": delta.choice,
            "message": message,
            "logprobs": None if self._task.logprobs is None else _logprobs(delta.logprobs),
            "finish_reason": delta.finish,
        }

    def _chunk_choices(self, delta: Delta) -> list[Json]:
        choices = [_chunk_choice(delta.choice, _reasoning(delta.reasoning))] if delta.reasoning else []
        if delta.text or delta.logprobs:
            logprobs = _logprobs(delta.logprobs) if delta.logprobs else None
            choices.append(_chunk_choice(delta.choice, {"content": delta.text}, logprobs))
        for call in delta.calls:
            choices.append(_chunk_choice(delta.choice, {"tool_calls": [{"index": call.index} | _call(call)]}))
        if delta.finish:
            choices.append(_chunk_choice(delta.choice, {}, finish=delta.finish))
        return choices


def _chunk_choice(
    index: int, delta: Json, logprobs: Json | None = None, finish: FinishReason | None = None
) -> Json:
    return {"index": index, "delta": delta, "logprobs": logprobs, "finish_reason": finish}


def _reasoning(text: str) -> Json:
    """OpenAI has no such field, and clients read one or the other of these."""
    return {"reasoning_content": text, "reasoning": text}


def _call(call: CallDelta) -> Json:
    if call.name is None:
        return {"function": {"arguments": call.arguments}}
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}


def _logprobs(logprobs: tuple[Logprob, ...]) -> Json:
    content = [
        _score(entry.token, entry.logprob) | {"top_logprobs": [_score(*other) for other in entry.top]}
        for entry in logprobs
    ]
    return {"content": content, "refusal": None}


def _score(token: bytes, logprob: float | None) -> Json:
    return {
        "token": token.decode(errors="backslashreplace"),
        "logprob": finite(logprob),
        "bytes": list(token),
    }
