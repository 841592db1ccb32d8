"""What a client has been given of an answer, and the task that goes on from there. No I/O."""

import math

from msgspec.msgpack import encode
from msgspec.structs import replace

from gpupool.protocol.events import Accepted, Output, TaskError
from gpupool.protocol.task_types import pictures_in
from gpupool.protocol.tasks import ChatPrompt, GenerateTask, Prompt, Sampling, TextPrompt, TokenPrompt

MOST_TOKENS = 2**31  # that a worker may claim for a prompt
MAX_BYTES = 2**26  # of one answer, as its frames hold it. The server keeps it in memory, and a job's in a row


def is_sound(task: GenerateTask, accepted: Accepted) -> bool:
    """Whether another engine could go on from it. Engines trust their settings, which the server checks."""
    chosen = accepted.sampling
    return (
        len(accepted.prompts) == len(task.prompts)
        and (chosen.max_tokens or 0) >= 0
        and 0 <= (chosen.temperature or 0) < math.inf
        and -(2**63) <= (chosen.seed or 0) < 2**63
    )


class Delivered:
    """`accepted` and `context` are those of the attempt that began the answer."""

    def __init__(self, task: GenerateTask, accepted: Accepted, context: int) -> None:
        self.accepted = accepted
        self._task = task
        self._context = context
        self._choices = len(task.prompts) * task.n
        self._tokens: dict[int, list[int]] = {}  # for each choice that has had a delta
        self._finished: set[int] = set()
        self._bytes = 0
        self._prompt_tokens = list(map(len, accepted.prompts))  # some engines tell them only at the end

    @property
    def begun(self) -> bool:
        return bool(self._tokens)

    @property
    def prompt_tokens(self) -> int:
        """Those that the model has read. Counting a prompt spends nothing of a key's budget."""
        return 0 if self._task.count_only else sum(self._prompt_tokens)

    @property
    def full_window(self) -> int:
        """With this much context, no choice is cut off sooner than it would have been."""
        cap = self.accepted.sampling.max_tokens
        return self._context if cap is None else min(self._context, self._longest_prompt + cap)

    @property
    def least_window(self) -> int:
        """With this much, every choice can grow."""
        lengths = (self._prompt_length(choice) + len(tokens) for choice, tokens in self._tokens.items())
        return min(self.full_window, max(self._longest_prompt, *lengths, 0) + 1)

    def is_valid(self, output: Output) -> bool:
        if not all(
            0 <= delta.choice < self._choices and 0 <= delta.prompt_tokens < MOST_TOKENS
            for delta in output.deltas
        ):
            return False
        ending = (delta.choice for delta in output.deltas if delta.finish)
        return not output.last or len(self._finished.union(ending)) == self._choices

    def cut_short(self, output: Output, context: int) -> bool:
        """Whether a choice ends here only because this engine has less context than the first one had."""
        added = output.token_counts()
        return any(
            delta.finish == "length"
            and delta.choice not in self._finished
            and context <= self._length(delta.choice) + added[delta.choice] < self._limit(delta.choice)
            for delta in output.deltas
        )

    def take(self, output: Output, *, own_cache: bool) -> Output | None:
        """What is new in it. A hit in a cache that this task itself filled (`own_cache`) saved nothing."""
        self._bytes += len(encode(output))
        if self._bytes > MAX_BYTES:
            message = f"The answer is over {MAX_BYTES} bytes. Ask for fewer choices, tokens or logprobs."
            raise TaskError("engine_error", message)
        deltas = []
        for delta in output.deltas:
            is_echo = self._task.echo and not delta.tokens and not delta.finish
            if delta.choice in self._finished or (is_echo and delta.choice in self._tokens):
                continue
            self._tokens.setdefault(delta.choice, []).extend(delta.tokens)
            if delta.finish:
                self._finished.add(delta.choice)
                if delta.prompt_tokens:
                    self._prompt_tokens[delta.choice // self._task.n] = delta.prompt_tokens
            deltas.append(replace(delta, cached=0) if own_cache and delta.cached else delta)
        last = output.last or len(self._finished) == self._choices
        return Output(tuple(deltas), last) if deltas or last else None

    def resumed(self) -> GenerateTask:
        task = self._task
        prompts = tuple(map(self._as_tokens, task.prompts, self.accepted.prompts))
        generated = {
            choice: tuple(tokens)
            for choice, tokens in self._tokens.items()
            if tokens or choice in self._finished
        }
        return replace(task, prompts=prompts, sampling=self._settled(), generated=generated)

    def _settled(self) -> Sampling:
        """The request's settings, with the first worker's word only for what they left open."""
        asked, chosen = self._task.sampling, self.accepted.sampling
        caps = (cap for cap in (asked.max_tokens, chosen.max_tokens) if cap is not None)
        return replace(
            asked,
            max_tokens=min(caps, default=None),
            temperature=chosen.temperature if asked.temperature is None else asked.temperature,
            seed=chosen.seed if asked.seed is None else asked.seed,
        )

    def _as_tokens(self, prompt: Prompt, ids: tuple[int, ...]) -> TokenPrompt:
        text = prompt.text if self._task.echo and isinstance(prompt, TextPrompt) else None
        return TokenPrompt(ids, chat=isinstance(prompt, ChatPrompt), text=text, pictures=pictures_in(prompt))

    @property
    def _longest_prompt(self) -> int:
        return max(map(len, self.accepted.prompts), default=0)

    def _prompt_length(self, choice: int) -> int:
        return len(self.accepted.prompts[choice // self._task.n])

    def _length(self, choice: int) -> int:
        return self._prompt_length(choice) + len(self._tokens.get(choice, ()))

    def _limit(self, choice: int) -> int:
        cap = self.accepted.sampling.max_tokens
        return self._context if cap is None else min(self._context, self._prompt_length(choice) + cap)
