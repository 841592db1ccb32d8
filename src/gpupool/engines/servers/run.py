"""One task on another server: its admission, a request for each of its choices, and its events."""

import asyncio
import itertools
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing

from msgspec.structs import replace

from gpupool.engines.servers.call import UNKNOWN, Call
from gpupool.engines.servers.dialect import Dialect
from gpupool.engines.settling import check_ids, check_length, check_text, settle
from gpupool.engines.text.stops import StopStrings
from gpupool.protocol.events import Accepted, Delta, Event, Failed, Output, TaskError
from gpupool.protocol.tasks import ChatPrompt, GenerateTask, Prompt, Sampling, TokenPrompt

_SEEDS = 2**31  # the range that every server takes
_REFUSAL_SECONDS = 10  # for which `Accepted` waits to hear whether the server refuses the request


class Run:
    def __init__(self, task: GenerateTask, dialect: Dialect, emit: Callable[[Event], None]) -> None:
        self.task = task
        self.advanced = False  # it has delivered tokens
        self._dialect = dialect
        self._emit = emit
        self._index = itertools.count()
        self._unsent: Accepted | None = None
        self._unfinished = len(task.prompts) * task.n

    async def answer(self, fingerprint: str) -> None:
        """Raises `TaskError`, which is for the caller to pass to `fail`."""
        task, keys = self.task, self._dialect.keys
        prompts = tuple([await self._ids(prompt) for prompt in task.prompts])
        room = max(self._dialect.context - min(map(len, prompts)), 0)
        by_ids = all(prompts) and all(self._dialect.goes_by_ids(task, prompt) for prompt in task.prompts)
        self._check(by_ids)
        sampling = settle(task, room, keys.temperature, keys.max_new_tokens)
        self._unsent = accepted = Accepted(prompts, sampling, fingerprint, resumable=by_ids)
        if by_ids and not sampling.logit_bias and not isinstance(task.prompts[0], TokenPrompt):
            self._accept()  # nothing is left that the server might refuse
        patience = asyncio.get_running_loop().call_later(_REFUSAL_SECONDS, self._accept)
        try:
            async with asyncio.TaskGroup() as group:
                for choice in range(self._unfinished):
                    group.create_task(self._choose(choice, accepted))
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None
        finally:
            patience.cancel()

    def fail(self, failure: Failed) -> None:
        if self._unfinished:
            self._unfinished = 0
            self._send(failure)

    async def _ids(self, prompt: Prompt) -> tuple[int, ...]:
        task, dialect = self.task, self._dialect
        param = "messages" if isinstance(prompt, ChatPrompt) else "prompt"
        if isinstance(prompt, ChatPrompt):
            text = "".join(message.content for message in prompt.messages) + task.prefill
            check_text(text, dialect.context, param)
        elif not isinstance(prompt, TokenPrompt):
            check_text(prompt.text, dialect.context, param)
        ids = await dialect.ids(task, prompt)
        answered = not task.count_only and task.sampling.max_tokens != 0
        if ids is None:
            return () if answered else await self._count(prompt)
        if not task.count_only:
            check_length(len(ids), dialect.context, param, answered=answered)
        return ids

    async def _count(self, prompt: Prompt) -> tuple[int, ...]:
        """Only an answer tells the length of a prompt that the server alone can read."""
        call = Call(self.task, prompt, (), Sampling(max_tokens=1, temperature=0, seed=0), by_ids=False)
        *_, last = [delta async for delta in self._dialect.deltas(call)]
        return (UNKNOWN,) * last.prompt_tokens

    def _check(self, by_ids: bool) -> None:
        task, model, title = self.task, self._dialect.model, self._dialect.client.title
        if task.generated and (not by_ids or any(UNKNOWN in ids for ids in task.generated.values())):
            message = f"The answer broke off, and {title} cannot go on from there. Send the request again."
            raise TaskError("engine_error", message)
        if task.prefill and not by_ids:
            message = f"{title} cannot continue this message. End `messages` with the user's turn."
            raise TaskError("invalid_request", message, "messages")
        if task.echo and (task.logprobs is not None or None in map(_written, task.prompts)):
            message = f"{title} can `echo` only text, without `logprobs`. Use the native backend."
            raise TaskError("invalid_request", message, "echo")
        if model.meta and model.meta.n_vocab:
            check_ids(task.sampling.logit_bias, model.meta.n_vocab, task.model, "logit_bias")

    async def _choose(self, choice: int, accepted: Accepted) -> None:
        task, dialect, sampling = self.task, self._dialect, accepted.sampling
        assert sampling.max_tokens is not None
        assert sampling.seed is not None
        prompt, generated = task.prompts[choice // task.n], task.generated.get(choice, ())
        ids = accepted.prompts[choice // task.n] + generated
        cap = min(sampling.max_tokens - len(generated), dialect.context - dialect.spare - len(ids))
        if task.echo and not generated:
            self._deliver(Delta(choice, text=_written(prompt) or ""))
        if task.count_only or cap <= 0:
            self._deliver(Delta(choice, finish="length"))
            return
        own = replace(
            sampling,
            max_tokens=cap if ids or cap < dialect.context - dialect.spare else None,
            seed=(sampling.seed + choice % task.n) % _SEEDS,
        )
        deltas = dialect.deltas(Call(task, prompt, ids, own, accepted.resumable))
        if accepted.resumable:
            deltas = _in_step(deltas, StopStrings(sampling.stop))
        async with aclosing(deltas):
            async for delta in deltas:
                cached = 0
                if delta.finish:
                    length = len(ids) - len(generated) or delta.prompt_tokens
                    dialect.cached += (cached := min(delta.cached, length))
                    dialect.computed += length - cached
                self._deliver(replace(delta, choice=choice, cached=cached))

    def _deliver(self, delta: Delta) -> None:
        self._accept()
        self.advanced |= bool(delta.tokens)
        self._unfinished -= bool(delta.finish)
        self._send(Output((delta,), last=not self._unfinished))

    def _accept(self) -> None:
        if accepted := self._unsent:
            self._unsent = None
            self._send(accepted)

    def _send(self, body: Accepted | Output | Failed) -> None:
        self._emit(Event(self.task.id, self.task.attempt, next(self._index), body))


def _written(prompt: Prompt) -> str | None:
    return None if isinstance(prompt, ChatPrompt) else prompt.text


async def _in_step(deltas: AsyncGenerator[Delta, None], stops: StopStrings) -> AsyncGenerator[Delta, None]:
    """Ids go out only with all of their text, so that an attempt that goes on from them holds nothing back.

    Stop strings are found here for that reason: a server would hold back text, and not say so.
    """
    tokens: list[int] = []
    safe, length = "", 0  # of the text that those tokens stand for
    async with aclosing(deltas):
        async for delta in deltas:
            tokens += delta.tokens
            length += len(delta.text)
            safe += stops.push(delta.text)
            if stops.matched:
                yield replace(delta, tokens=tuple(tokens), text=safe, finish="stop", stop_text=stops.match)
                return
            if delta.finish:
                yield replace(delta, tokens=tuple(tokens), text=safe + stops.flush())
            elif delta.text and len(safe) == length:
                yield Delta(0, tuple(tokens), safe)
                tokens, safe, length = [], "", 0
