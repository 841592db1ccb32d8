"""The shape of a text completion's choices."""

import codecs

from gpupool.api.generation import Generation
from gpupool.api.openai.envelope import Envelope, Json, finite
from gpupool.protocol.events import Delta, Logprob
from gpupool.protocol.tasks import TextPrompt


class CompletionFormat(Envelope):
    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"

    def __init__(self, generation: Generation, *, include_usage: bool) -> None:
        super().__init__(generation, include_usage=include_usage)
        self._cursors: dict[int, _Cursor] = {}

    def _whole_choice(self, delta: Delta) -> Json:
        logprobs = None if self._task.logprobs is None else self._logprobs(delta)
        return {
            "index": delta.choice,
            "text": delta.text,
            "logprobs": logprobs,
            "finish_reason": delta.finish,
        }

    def _chunk_choices(self, delta: Delta) -> list[Json]:
        return [self._whole_choice(delta)] if delta.text or delta.logprobs or delta.finish else []

    def _logprobs(self, delta: Delta) -> Json:
        cursor = self._cursor(delta.choice)
        return {
            "tokens": [_spell(entry.token) for entry in delta.logprobs],
            "token_logprobs": [finite(entry.logprob) for entry in delta.logprobs],
            "top_logprobs": [_alternatives(entry) for entry in delta.logprobs],
            "text_offset": [cursor.advance(entry.token) for entry in delta.logprobs],
        }

    def _cursor(self, choice: int) -> "_Cursor":
        """Offsets count from the start of the prompt, echoed or not, where its text is known."""
        if choice not in self._cursors:
            prompt = self._task.prompts[choice // self._task.n]
            unseen = prompt.text if isinstance(prompt, TextPrompt) and not self._task.echo else ""
            self._cursors[choice] = _Cursor(len(unseen))
        return self._cursors[choice]


class _Cursor:
    """Counts characters through tokens that may begin or end inside one."""

    def __init__(self, offset: int) -> None:
        self._offset = offset
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def advance(self, token: bytes) -> int:
        start = self._offset
        self._offset += len(self._decoder.decode(token))
        return start


def _alternatives(entry: Logprob) -> dict[str, float | None] | None:
    """The likeliest tokens and the chosen one. Of two that are spelt alike, the likelier is kept."""
    if entry.logprob is None:
        return None
    scores: dict[str, float | None] = {}
    for token, logprob in (*entry.top, (entry.token, entry.logprob)):
        scores.setdefault(_spell(token), finite(logprob))
    return scores


def _spell(token: bytes) -> str:
    """OpenAI's spelling, in which parts of characters stay distinct."""
    try:
        return token.decode()
    except UnicodeDecodeError:
        return "bytes:" + token.decode("ascii", "backslashreplace")
