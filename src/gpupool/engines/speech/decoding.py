"""Writes the tokens of a batch of windows, under Whisper's rules for times."""

import math
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch

from gpupool.engines.speech.network import Cache, Whisper
from gpupool.engines.speech.vocabulary import Vocabulary
from gpupool.runtime.noise import draw_key, gumbel_noise

_LATEST_OPENING = 50  # ticks: a window begins with speech, so its first time is within a second
_LOOP_TOKENS = 96  # a draft that ends in this many tokens of one repeated phrase will not recover


@dataclass(eq=False)
class Draft:
    """One try at one window."""

    seed: int
    temperature: float
    tokens: list[int] = field(default_factory=list)  # without the end token
    logprob: float = 0.0  # summed
    no_speech: float = 0.0
    clock: int = 0  # the last time written, in ticks

    @property
    def mean_logprob(self) -> float:
        return self.logprob / (len(self.tokens) + 1)


def compression_ratio(text: str) -> float:
    """High where a text repeats itself."""
    return len(text.encode()) / len(zlib.compress(text.encode()))


class Decoder:
    def __init__(self, network: Whisper, vocabulary: Vocabulary) -> None:
        self._network, self._vocabulary = network, vocabulary
        self._ids = torch.arange(network.config.vocab_size, device=network.device)
        self._suppressed = torch.tensor(vocabulary.suppressed, device=network.device)

    def language(self, cache: Cache, weights: Sequence[int]) -> str:
        """The likeliest over the cache's first rows, each counting by its weight."""
        codes, ids = zip(*self._vocabulary.languages.items(), strict=True)
        states = self._network.decode(torch.full((len(weights), 1), self._vocabulary.start), 0, cache)
        chances = self._network.logits(states[:, 0])[:, ids].softmax(1).cpu()
        return str(codes[int((torch.tensor(weights).float() @ chances).argmax())])

    def write(
        self, drafts: Sequence[Draft], opening: list[int], cache: Cache, between_steps: Callable[[], None]
    ) -> None:
        """Draft `i` hears the cache's row `i`. One that ends gives its row to another, which spoils both."""
        network, vocabulary, live = self._network, self._vocabulary, list(drafts)
        states = network.decode(torch.tensor([opening] * len(live)), 0, cache)
        first = network.logits(states[:, opening.index(vocabulary.start)]).softmax(1)
        for draft, chance in zip(live, first[:, vocabulary.no_speech].tolist(), strict=True):
            draft.no_speech = chance
        for length in range(len(opening), network.config.max_target_positions):
            between_steps()
            choices = self._choose(network.logits(states[:, -1]), live)
            for row, (token, logprob) in reversed(list(enumerate(choices))):
                if not self._take(live[row], token, logprob):
                    last = live.pop()
                    if row < len(live):
                        live[row] = last
                        cache.move(len(live), row, length)
            if not live:
                return
            states = network.decode(torch.tensor([draft.tokens[-1:] for draft in live]), length, cache)

    def _take(self, draft: Draft, token: int, logprob: float) -> bool:
        """Whether the draft goes on."""
        vocabulary = self._vocabulary
        draft.logprob += logprob
        if token == vocabulary.end:
            return False
        draft.tokens.append(token)
        if token >= vocabulary.first_time:
            draft.clock = token - vocabulary.first_time
        tail = draft.tokens[-_LOOP_TOKENS:]
        return len(tail) < _LOOP_TOKENS or all(tail[n:] != tail[:-n] for n in range(1, _LOOP_TOKENS // 6))

    def _choose(self, logits: torch.Tensor, drafts: Sequence[Draft]) -> list[tuple[int, float]]:
        end, first_time, device = self._vocabulary.end, self._vocabulary.first_time, logits.device
        # [rows, 1] each: the first token below the times that may follow, and the first and last time.
        floor, earliest, latest = torch.tensor([self._bounds(d) for d in drafts], device=device).T[:, :, None]
        words, times = logits[:, :first_time], logits[:, first_time:]
        logits.index_fill_(1, self._suppressed, -math.inf)
        ticks = self._ids[: times.shape[1]]
        times.masked_fill_((ticks < earliest) | (ticks > latest), -math.inf)
        words[:, : end + 1].masked_fill_(self._ids[: end + 1] < floor, -math.inf)
        # Many times share the chance that a phrase ends here, so together they compete with each word.
        words.masked_fill_(times.logsumexp(1, keepdim=True) > words.amax(1, keepdim=True), -math.inf)

        scores = logprobs = logits.log_softmax(1)
        if any(draft.temperature for draft in drafts):
            keys = [draw_key(draft.seed, 0, len(draft.tokens)) for draft in drafts]
            heat = torch.tensor([[draft.temperature] for draft in drafts], device=device)
            scores = logprobs + heat * gumbel_noise(keys, logits.shape[1], device)
        tokens = scores.max(1, keepdim=True).indices
        return list(zip(tokens[:, 0].tolist(), logprobs.gather(1, tokens)[:, 0].tolist(), strict=True))

    def _bounds(self, draft: Draft) -> tuple[int, int, int]:
        """A phrase is a time, words and a later time. Times never run backwards."""
        end, first_time = self._vocabulary.end, self._vocabulary.first_time
        last = self._network.config.max_source_positions
        match [token >= first_time for token in draft.tokens[-2:]]:
            case []:
                return end + 1, 0, _LATEST_OPENING
            case [True] | [True, True]:  # a phrase was opened
                return 0, 0, -1
            case [False, True]:  # one was closed
                return end, draft.clock, last
            case _:
                return 0, draft.clock + 1, last
