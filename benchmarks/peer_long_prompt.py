"""The workload of a long prompt that arrives while streams are running."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from itertools import pairwise
from typing import NamedTuple

from gpupool.client.bench import Workload
from gpupool.client.endpoint import BrokenOff, Endpoint, EndpointError, Message
from gpupool.client.prompts import random_words

STREAMS = 4
LONG_TOKENS = 4000
_TEMPLATE_TOKENS = 30  # the model's chat template adds these to the words, which are one token each
_STREAM_TOKENS = 512  # more than any stream needs: each is hung up when the long prompt is answered
_LEAD = 4  # pieces that every stream has had before the long prompt is sent

LONG_WORKLOADS = {
    "long_first_token": Workload(f"{LONG_TOKENS:,} tokens in, beside {STREAMS} streams", "s", False),
    "longest_gap": Workload("in those streams, meanwhile", "s", False),
}


class LongRound(NamedTuple):
    first_token: float  # seconds
    gap: float


def long_prompt(endpoint: Endpoint, model: str) -> LongRound:
    """Raises `BrokenOff` if no stream lasted throughout."""
    answered, under_way = threading.Event(), threading.Semaphore(0)

    def stream() -> list[float]:
        """When its pieces came. A server that ends it early only leaves fewer gaps."""
        story = [Message(role="user", content=f"Write a very long story about these: {random_words(20)}")]
        pieces = endpoint.chat(model, story, max_tokens=_STREAM_TOKENS, temperature=0, ignore_eos=True)
        times: list[float] = []
        try:
            with closing(pieces), suppress(BrokenOff):
                for _ in filter(lambda piece: piece.text, pieces):
                    is_last = answered.is_set()
                    times.append(time.perf_counter())
                    if len(times) == _LEAD:
                        under_way.release()
                    if is_last:
                        break
        finally:
            if len(times) < _LEAD:
                under_way.release()
        return times

    with ThreadPoolExecutor(STREAMS) as pool:
        streams = [pool.submit(stream) for _ in range(STREAMS)]
        try:
            for _ in streams:
                under_way.acquire()
            sent, first = _first_token(endpoint, model)
        finally:
            answered.set()
    return LongRound(first - sent, longest_gap([each.result() for each in streams], sent, first))


def longest_gap(streams: list[list[float]], start: float, end: float) -> float:
    """Of the gaps between a stream's pieces that overlap the time from `start` to `end`."""
    if not any(times and times[0] <= start and end <= times[-1] for times in streams):
        raise BrokenOff("No stream lasted as long as the long prompt's prefill")
    return max(b - a for times in streams for a, b in pairwise(times) if start < b and a < end)


def _first_token(endpoint: Endpoint, model: str) -> tuple[float, float]:
    """When the long prompt was sent, and when its first token came."""
    prompt = [Message(role="user", content=random_words(LONG_TOKENS - _TEMPLATE_TOKENS))]
    sent, times, counted = time.perf_counter(), [], 0
    for piece in endpoint.chat(
        model, prompt, max_tokens=1, temperature=0, stream_options={"include_usage": True}
    ):
        if piece.text or piece.finish_reason:
            times.append(time.perf_counter())
        counted = piece.usage.prompt_tokens if piece.usage else counted
    if abs(counted - LONG_TOKENS) > LONG_TOKENS / 100:
        raise EndpointError(f"The server counted {counted} tokens in a prompt of {LONG_TOKENS}")
    return sent, times[0]
