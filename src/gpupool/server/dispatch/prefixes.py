"""Guessing which engine has the start of a prompt cached, with no tokenizer and no text kept."""

from collections import OrderedDict
from collections.abc import Hashable, Iterator, Sequence
from itertools import islice
from typing import NamedTuple

from gpupool.protocol.tasks import ChatPrompt, Prompt, TextPrompt
from gpupool.server.dispatch.machine import Offer

_CHARACTERS_PER_TOKEN = 4
_TEMPLATE_TOKENS = 4  # around each message
_BLOCK_TOKENS = 128
_MAX_MARKS = 256  # of one prompt
_HOLDERS = 4  # engines remembered for one prefix


class Mark(NamedTuple):
    """Stands for a prompt up to some point. It means nothing outside this process."""

    digest: int
    tokens: int  # about how many come before that point


def estimate_tokens(prompt: Prompt) -> int:
    if isinstance(prompt, ChatPrompt):
        characters = sum(len(message.content) for message in prompt.messages)
        return characters // _CHARACTERS_PER_TOKEN + _TEMPLATE_TOKENS * len(prompt.messages)
    return len(prompt.text) // _CHARACTERS_PER_TOKEN if isinstance(prompt, TextPrompt) else len(prompt.ids)


def marks(prompt: Prompt, model: str, salt: str) -> tuple[Mark, ...]:
    """One after each block of text and each message. Equal marks mean equal salts and prompts so far."""
    found = [Mark(hash((model, salt)), 0)]
    for piece, tokens in islice(_pieces(prompt), _MAX_MARKS):
        found.append(Mark(hash((found[-1].digest, piece)), found[-1].tokens + tokens))
    return tuple(found[1:])


def _pieces(prompt: Prompt) -> Iterator[tuple[Hashable, int]]:
    if isinstance(prompt, ChatPrompt):
        for message in prompt.messages:
            yield from _blocks(message.content, _CHARACTERS_PER_TOKEN)
            yield (message.role, message.tool_calls), _TEMPLATE_TOKENS
    elif isinstance(prompt, TextPrompt):
        yield from _blocks(prompt.text, _CHARACTERS_PER_TOKEN)
    else:
        yield from _blocks(prompt.ids, 1)


def _blocks(whole: str | tuple[int, ...], per_token: int) -> Iterator[tuple[Hashable, int]]:
    size = _BLOCK_TOKENS * per_token
    for start in range(0, len(whole), size):
        block = whole[start : start + size]
        yield block, len(block) // per_token


class Prefixes:
    """Where prompts were sent. Past `capacity` marks, the least recently used is forgotten."""

    def __init__(self, capacity: int = 2**16) -> None:
        self._capacity = capacity
        self._holders: OrderedDict[int, tuple[tuple[Offer, int], ...]] = OrderedDict()  # each with its epoch

    def __len__(self) -> int:
        return len(self._holders)

    def remember(self, prompt: Sequence[Mark], offer: Offer) -> None:
        holder = offer, offer.epoch
        for mark in reversed(prompt):  # a mark is of no use once an earlier one is forgotten
            others = [each for each in self._holders.pop(mark.digest, ()) if each[0] is not offer]
            self._holders[mark.digest] = holder, *others[: _HOLDERS - 1]
        while len(self._holders) > self._capacity:
            self._holders.popitem(last=False)

    def cached(self, prompt: Sequence[Mark]) -> dict[Offer, int]:
        """About how many of the prompt's tokens each engine holds."""
        found = {}
        for mark in prompt:
            if mark.digest not in self._holders:
                break
            for offer, epoch in self._holders[mark.digest]:
                if epoch == offer.epoch:
                    found[offer] = mark.tokens
        return found
