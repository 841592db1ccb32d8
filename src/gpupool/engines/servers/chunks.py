"""Reads a stream in OpenAI's form, of a chat or a completion, as deltas."""

import uuid
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct, field
from msgspec.structs import replace

from gpupool.engines.servers.call import UNKNOWN, Call
from gpupool.engines.servers.client import Body, BrokenOff, Client, Frame
from gpupool.protocol.events import CallDelta, Delta, FinishReason, Logprob, TaskError

_CUT_OFF = ("abort", "error", "content_filter")
_Count = Annotated[int, Meta(ge=0, le=2**24)]


class _Function(Struct):
    name: str | None = None
    arguments: Any = None  # text, though some servers send the object


class _ToolCall(Struct):
    index: int | None = None
    id: str | None = None
    function: _Function | None = None


class _Change(Struct):
    content: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[_ToolCall] | None = None


class _Score(Struct):
    token: str
    logprob: float | None = None
    spelling: list[int] | None = field(name="bytes", default=None)
    top_logprobs: "list[_Score] | None" = None

    def read(self) -> bytes:
        return bytes(self.spelling) if self.spelling else self.token.encode()


class _Scores(Struct):
    content: list[_Score] | None = None
    # The older form, of completions.
    tokens: list[str] | None = None
    token_logprobs: list[float | None] | None = None
    top_logprobs: list[dict[str, float] | None] | None = None


class _Choice(Struct):
    delta: _Change | None = None
    text: str | None = None
    token_ids: list[int] | None = None
    logprobs: _Scores | None = None
    finish_reason: str | None = None
    stop_reason: Any = None  # vLLM's word for the stop string, or token, that ended it
    matched_stop: Any = None  # SGLang's


class _Details(Struct):
    cached_tokens: int | None = None


class _Usage(Struct):
    prompt_tokens: _Count | None = None
    completion_tokens: _Count | None = None
    prompt_tokens_details: _Details | None = None


class _Chunk(Frame):
    choices: list[_Choice] | None = None
    usage: _Usage | None = None


async def read_chunks(client: Client, path: str, body: Body, call: Call) -> AsyncGenerator[Delta, None]:
    """Without ids, a chunk counts as one token, and the last delta makes up the server's own count."""
    calls, usage, counted = _Calls(), _Usage(), 0
    last: Delta | None = None
    async with aclosing(client.stream(path, body, _Chunk)) as chunks:
        async for chunk in chunks:
            usage = chunk.usage or usage
            if not chunk.choices or last:
                continue
            choice = chunk.choices[0]
            change = choice.delta or _Change()
            delta = Delta(
                0,
                text=choice.text or change.content or "",
                logprobs=_logprobs(choice.logprobs, call.task.logprobs),
                reasoning=change.reasoning or change.reasoning_content or "",
                calls=calls.read(change.tool_calls or []),
            )
            if call.by_ids and choice.token_ids:
                delta = replace(delta, tokens=tuple(choice.token_ids))
            elif (delta != Delta(0) or change.tool_calls) and counted != call.sampling.max_tokens:
                delta = replace(delta, tokens=(UNKNOWN,))
            counted += len(delta.tokens)
            if choice.finish_reason:  # the usage is yet to come
                stop = choice.stop_reason or choice.matched_stop
                finish = _finish(choice.finish_reason, bool(calls.openings), client.title)
                last = replace(delta, finish=finish, stop_text=stop if isinstance(stop, str) else None)
            elif delta != Delta(0):
                yield delta
    if last is None:
        raise BrokenOff(client.title)
    if last.finish == "stop" and call.task.tools and call.task.tools.choice == "required":
        message = f"{client.title} called no tool, although `tool_choice` demands one. Leave it at auto."
        raise TaskError("invalid_request", message, "tool_choice")
    yield replace(
        last,
        tokens=last.tokens + (UNKNOWN,) * ((usage.completion_tokens or 0) - counted),
        calls=last.calls + calls.rest(),
        cached=(usage.prompt_tokens_details or _Details()).cached_tokens or 0,
        prompt_tokens=0 if call.ids else usage.prompt_tokens or 0,
    )


class _Calls:
    """Numbers the calls itself: some servers give them all index 0, or no id, or repeat the name.

    Only the first is streamed, since a server may interleave them and our clients may not see that.
    """

    def __init__(self) -> None:
        self.openings: list[_ToolCall] = []
        self._later: list[CallDelta] = []

    def read(self, pieces: list[_ToolCall]) -> tuple[CallDelta, ...]:
        deltas = list(map(self._number, pieces))
        self._later += [delta for delta in deltas if delta.index]
        return tuple(delta for delta in deltas if not delta.index)

    def rest(self) -> tuple[CallDelta, ...]:
        return tuple(sorted(self._later, key=lambda delta: delta.index))

    def _number(self, piece: _ToolCall) -> CallDelta:
        function = piece.function or _Function()
        given = "" if function.arguments is None else function.arguments
        arguments = given if isinstance(given, str) else msgspec.json.encode(given).decode()
        for index, opening in reversed(list(enumerate(self.openings))):
            if piece.index in (None, opening.index) and piece.id in (None, "", opening.id):
                return CallDelta(index, arguments=arguments)
        self.openings.append(piece)
        call_id = piece.id or uuid.uuid4().hex[:9]  # the form that Mistral's template demands
        return CallDelta(len(self.openings) - 1, call_id, function.name or "", arguments)


def _finish(reason: str, called: bool, title: str) -> FinishReason:
    if reason in _CUT_OFF:
        raise TaskError("engine_error", f"{title} cut the answer off ({reason}).")
    return "length" if reason == "length" else "tool_calls" if called else "stop"


def _logprobs(scores: _Scores | None, rivals: int | None) -> tuple[Logprob, ...]:
    if scores is None or rivals is None:
        return ()
    tokens = scores.tokens or []
    tops = scores.top_logprobs or [None] * len(tokens)
    listed = scores.content or [
        _Score(token, logprob, None, [_Score(*rival) for rival in (top or {}).items()])
        for token, logprob, top in zip(tokens, scores.token_logprobs or (), tops, strict=False)
    ]

    def best(score: _Score) -> tuple[tuple[bytes, float], ...]:
        pairs = [(each.read(), each.logprob) for each in score.top_logprobs or () if each.logprob is not None]
        return tuple(sorted(pairs, key=lambda pair: -pair[1])[:rivals])

    return tuple(Logprob(score.read(), score.logprob, best(score)) for score in listed)
