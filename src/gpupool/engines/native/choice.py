"""One answer to one prompt: its request to the runtime, and the deltas that its progress releases."""

import itertools
from collections.abc import Sequence
from dataclasses import replace

from gpupool.engines.native.model import TextModel
from gpupool.engines.text.detokenizer import Detokenizer
from gpupool.engines.text.dialects import HERMES
from gpupool.engines.text.guide import Guide, Rules
from gpupool.engines.text.reply import ReplyForm, ReplyReader
from gpupool.engines.text.tokenizer import Tokenizer
from gpupool.protocol.events import Accepted, Delta, FinishReason, Logprob, TaskError
from gpupool.protocol.tasks import ChatPrompt, GenerateTask, TokenPrompt
from gpupool.runtime.request import Progress, Request, SamplingParams, TokenScore

_request_ids = itertools.count()
_PROMPT_TAIL = 16  # tokens, enough to hold the marker that opens thinking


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
        is_reply = isinstance(prompt, ChatPrompt) or (isinstance(prompt, TokenPrompt) and prompt.chat)
        form = _reply_form(task, ids, tokenizer) if is_reply else ReplyForm(schema=task.schema)
        if form.bound and not model.stop_tokens:
            raise TaskError(
                "invalid_request", f"{model.name} has no end token, so it cannot follow a schema."
            )
        rules = Rules(form, tokenizer.matchers)
        self._guide = Guide(rules, model.vocabulary, model.stop_tokens) if rules.bind else None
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
            stop_tokens=frozenset() if sampling.ignore_eos and not form.bound else model.stop_tokens,
            choice=index % task.n,
            generated=generated,
            cache_salt=task.cache_salt,
            background=task.lane == "batch",
            speculate=sampling.speculation,
            logprobs=task.logprobs,
            score_prompt=self._owes_echo and task.logprobs is not None,
            mask=self._guide,
            label=task.request_id,
        )

        after = () if is_reply and not task.prefill else ids
        self._text = Detokenizer(tokenizer, after, show_markers=form != ReplyForm())
        self._reply = ReplyReader(form, sampling.stop, f"{task.id}/{index}", rules.conforms)
        self._tokens: list[int] = []
        self.finish: FinishReason | None = None
        for token in generated:
            if self.finish is None:
                self._take(token)
        self._reply.release()
        if task.count_only or (self.request.max_tokens == 0 and index in task.generated):
            self.finish = "length"
        self._prepare_mask()

    def advance(self, progress: Progress) -> list[Delta]:
        deltas = [self._echo(progress.prompt_scores)] if self._owes_echo else []
        self._owes_echo = False
        start = len(self._tokens)
        logprobs: list[Logprob] = []
        for position, token in enumerate(progress.tokens):
            if progress.scores:
                logprobs.append(_logprob(self._text, token, progress.scores[position]))
            self._take(token)
            if self.finish:
                break
        if progress.finish and not self.finish:
            self._end(progress.finish)
        self._prepare_mask()
        if (tokens := tuple(self._tokens[start:])) or self.finish:
            reasoning, text, calls = self._reply.release()
            cached, stop = progress.cached if self.finish else 0, self._reply.stops.match
            deltas.append(
                Delta(self.index, tokens, text, tuple(logprobs), self.finish, cached, reasoning, calls, stop)
            )
        return deltas

    def _prepare_mask(self) -> None:
        """The next step has been launched, so a card or a ring works meanwhile."""
        if self._guide and not self.finish:
            self._guide.prepare(self._tokens)

    def _take(self, token: int) -> None:
        self._tokens.append(token)
        if token in self.request.stop_tokens:
            self._end("stop")
            return
        self._reply.push(self._text.push(token))
        if self._reply.stops.matched or len(self._tokens) >= self.request.max_tokens:
            self._end("length")

    def _end(self, reason: FinishReason) -> None:
        """A stop string outranks `reason`."""
        self._reply.push(self._text.flush())
        self._reply.end()
        if reason == "length" and not self._reply.stops.matched:
            self.finish = "length"
        else:
            self.finish = "tool_calls" if self._reply.call_count else "stop"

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


def _reply_form(task: GenerateTask, prompt: Sequence[int], tokenizer: Tokenizer) -> ReplyForm:
    """Read from the prompt's ids, which are all that a resumed task has."""
    template, tools = tokenizer.template, task.callable_tools
    dialect = (template and template.dialect) or HERMES
    thinking, thinks = template.thinking if template else None, False
    if thinking and task.prefill:
        thinks = task.prefill.rfind(thinking.start) > task.prefill.rfind(thinking.end)
        thinking = thinking if thinks else None
    elif thinking:
        ending = b"".join(map(tokenizer.spell, prompt[-_PROMPT_TAIL:])).rstrip()
        thinks = ending.endswith(thinking.start.encode())
        if ending.endswith(thinking.end.encode()):
            thinking = None
    form = ReplyForm(thinking, thinks, tools, dialect, task.schema)
    if form.bound and task.thinking is False and not thinks:
        form = replace(form, thinking=None)
    return replace(form, dialect=dialect.flagged()) if form.bound and not form.must_call else form


def _logprob(stream: Detokenizer, token: int, score: TokenScore | None) -> Logprob:
    if score is None:
        return Logprob(stream.spell(token), None)
    top = tuple((stream.spell(rival), logprob) for rival, logprob in score.top)
    return Logprob(stream.spell(token), score.logprob, top)
