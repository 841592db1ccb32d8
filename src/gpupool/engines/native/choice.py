"""One answer to one prompt: its request to the runtime, and the deltas that its progress releases."""

import itertools
from collections.abc import Sequence

from gpupool.engines.native.model import TextModel
from gpupool.engines.text.detokenizer import Detokenizer
from gpupool.engines.text.stops import StopStrings
from gpupool.protocol.events import Accepted, Delta, FinishReason, Logprob
from gpupool.protocol.tasks import ChatPrompt, GenerateTask, TokenPrompt
from gpupool.runtime.request import Progress, Request, SamplingParams, TokenScore

_request_ids = itertools.count()


class Choice:
    """Where earlier attempts delivered tokens, it starts as they left it, and may be finished already."""

    def __init__(self, index: int, task: GenerateTask, accepted: Accepted, model: TextModel) -> None:
        self.index = index
        self._tokenizer = tokenizer = model.tokenizer
        self._prompt = prompt = task.prompts[index // task.n]
        ids = accepted.prompts[index // task.n]
        sampling = accepted.sampling
        assert sampling.max_tokens is not None
        assert sampling.temperature is not None
        assert sampling.seed is not None
        generated = task.generated.get(index, ())
        self._owes_echo = task.echo and not generated
        self.request = Request(
            id=next(_request_ids),
            prompt=ids,
            max_tokens=min(sampling.max_tokens, model.context - len(ids)),
            sampling=SamplingParams(
                temperature=sampling.temperature,
                seed=sampling.seed,
                top_k=sampling.top_k,
                top_p=sampling.top_p,
                min_p=sampling.min_p,
                presence_penalty=sampling.presence_penalty,
                frequency_penalty=sampling.frequency_penalty,
                repetition_penalty=sampling.repetition_penalty,
                logit_bias=sampling.logit_bias,
            ),
            stop_tokens=frozenset() if sampling.ignore_eos else model.stop_tokens,
            choice=index % task.n,
            generated=generated,
            cache_salt=task.cache_salt,
            background=task.lane == "batch",
            logprobs=task.logprobs,
            score_prompt=self._owes_echo and task.logprobs is not None,
        )

        # A reply in a chat opens a new text.
        is_reply = isinstance(prompt, ChatPrompt) or (isinstance(prompt, TokenPrompt) and prompt.chat)
        self._text = Detokenizer(tokenizer, after=() if is_reply else ids)
        self._stops = StopStrings(sampling.stop)
        self._length = 0
        self.finish: FinishReason | None = None
        for token in generated:
            if self.finish is None:
                self._take(token)
        if self.request.max_tokens == 0 and index in task.generated:
            self.finish = "length"

    def advance(self, progress: Progress) -> list[Delta]:
        deltas = [self._echo(progress.prompt_scores)] if self._owes_echo else []
        self._owes_echo = False
        text = ""
        tokens: list[int] = []
        logprobs: list[Logprob] = []
        for position, token in enumerate(progress.tokens):
            if progress.scores:
                logprobs.append(_logprob(self._text, token, progress.scores[position]))
            tokens.append(token)
            text += self._take(token)
            if self.finish:
                break
        if progress.finish and not self.finish:
            text += self._end(progress.finish)
        if tokens or self.finish:
            cached = progress.cached if self.finish else 0
            deltas.append(Delta(self.index, tuple(tokens), text, tuple(logprobs), self.finish, cached))
        return deltas

    def _take(self, token: int) -> str:
        self._length += 1
        if token in self.request.stop_tokens:
            return self._end("stop")
        text = self._stops.push(self._text.push(token))
        if self._stops.matched or self._length >= self.request.max_tokens:
            text += self._end("length")
        return text

    def _end(self, reason: FinishReason) -> str:
        """Whatever was held back. A stop string outranks `reason`."""
        text = self._stops.push(self._text.flush()) + self._stops.flush()
        self.finish = "stop" if self._stops.matched else reason
        return text

    def _echo(self, scores: Sequence[TokenScore]) -> Delta:
        tokenizer, ids = self._tokenizer, self.request.prompt
        stream = Detokenizer(tokenizer, show_special=True)
        pieces: list[str] = []
        logprobs: list[Logprob] = []
        for position, token in enumerate(ids):
            if self.request.score_prompt:
                logprobs.append(_logprob(stream, token, scores[position - 1] if position else None))
            pieces.append(stream.push(token))
        written = None if isinstance(self._prompt, ChatPrompt) else self._prompt.text
        if ids[0] == tokenizer.added_bos and not (written and written.startswith(pieces[0])):
            # The tokenizer's own BOS is no part of the text, and must not shift its offsets.
            pieces[0], logprobs[:1] = "", [Logprob(b"", None)] if logprobs else []
        return Delta(self.index, text=written or "".join(pieces), logprobs=tuple(logprobs))


def _logprob(stream: Detokenizer, token: int, score: TokenScore | None) -> Logprob:
    if score is None:
        return Logprob(stream.spell(token), None)
    top = tuple((stream.spell(rival), logprob) for rival, logprob in score.top)
    return Logprob(stream.spell(token), score.logprob, top)
