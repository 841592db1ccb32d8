"""What a client has been given of an answer, and the task that goes on from there. No I/O."""

from msgspec.structs import replace

from gpupool.protocol.events import Accepted, Delta, Output
from gpupool.protocol.tasks import ChatPrompt, Prompt, Task, TextPrompt, TokenPrompt


class Delivered:
    """`accepted` and `context` are those of the attempt that began the answer."""

    def __init__(self, task: Task, accepted: Accepted, context: int) -> None:
        self.accepted = accepted
        self._task = task
        self._context = context
        self._choices = len(task.prompts) * task.n
        self._tokens: dict[int, list[int]] = {}  # for each choice that has had a delta
        self._finished: set[int] = set()

    @property
    def begun(self) -> bool:
        return bool(self._tokens)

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
        return all(
            0 <= delta.choice < min(self._choices, len(self.accepted.prompts) * self._task.n)
            for delta in output.deltas
        )

    def cut_short(self, output: Output, context: int) -> bool:
        """Whether a choice ends here only because this engine has less context than the first one had."""
        return any(
            delta.finish == "length"
            and delta.choice not in self._finished
            and context <= self._length_after(delta) < self._limit(delta.choice)
            for delta in output.deltas
        )

    def take(self, output: Output, *, own_cache: bool) -> Output | None:
        """What is new in it. A hit in a cache that this task itself filled (`own_cache`) saved nothing."""
        deltas = []
        for delta in output.deltas:
            is_echo = self._task.echo and not delta.tokens and not delta.finish
            if delta.choice in self._finished or (is_echo and delta.choice in self._tokens):
                continue
            self._tokens.setdefault(delta.choice, []).extend(delta.tokens)
            if delta.finish:
                self._finished.add(delta.choice)
            deltas.append(replace(delta, cached=0) if own_cache and delta.cached else delta)
        last = output.last or len(self._finished) == self._choices
        return Output(tuple(deltas), last) if deltas or last else None

    def resumed(self) -> Task:
        task = self._task
        prompts = tuple(map(self._as_tokens, task.prompts, self.accepted.prompts))
        generated = {
            choice: tuple(tokens)
            for choice, tokens in self._tokens.items()
            if tokens or choice in self._finished
        }
        return replace(task, prompts=prompts, sampling=self.accepted.sampling, generated=generated)

    def _as_tokens(self, prompt: Prompt, ids: tuple[int, ...]) -> TokenPrompt:
        text = prompt.text if self._task.echo and isinstance(prompt, TextPrompt) else None
        return TokenPrompt(ids, chat=isinstance(prompt, ChatPrompt), text=text)

    @property
    def _longest_prompt(self) -> int:
        return max(map(len, self.accepted.prompts), default=0)

    def _prompt_length(self, choice: int) -> int:
        return len(self.accepted.prompts[choice // self._task.n])

    def _length_after(self, delta: Delta) -> int:
        return self._prompt_length(delta.choice) + len(self._tokens.get(delta.choice, ())) + len(delta.tokens)

    def _limit(self, choice: int) -> int:
        cap = self.accepted.sampling.max_tokens
        return self._context if cap is None else min(self._context, self._prompt_length(choice) + cap)
