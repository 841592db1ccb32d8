"""An answer as a run of blocks (reasoning, text, a call), which is how the newer APIs write one."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal

import msgspec

from gpupool.api.generation import Generation
from gpupool.api.openai.envelope import Json, escape_separators
from gpupool.protocol.events import CallDelta, Delta, Output

Kind = Literal["reasoning", "text", "call"]


@dataclass
class Block:
    index: int
    kind: Kind
    call: CallDelta  # a call's first piece, which has its id and name
    pieces: list[str] = field(default_factory=list)

    @property
    def text(self) -> str:
        """A call's text is its arguments."""
        return "".join(self.pieces)


_NO_CALL = CallDelta(-1)


def _pieces(delta: Delta) -> Iterator[tuple[Kind, CallDelta, str]]:
    if delta.reasoning:
        yield "reasoning", _NO_CALL, delta.reasoning
    if delta.text:
        yield "text", _NO_CALL, delta.text
    for call in delta.calls:
        yield "call", call, call.arguments


class BlockFormat(ABC):
    """For a task with one choice. An answer has at least one block, be it an empty text."""

    def __init__(self, generation: Generation) -> None:
        self._generation = generation
        self._task = generation.task
        self._blocks: list[Block] = []
        self._last = Delta(0)  # the latest, which in the end says why the answer finished

    @abstractmethod
    def _opened(self, block: Block) -> list[Json]: ...

    @abstractmethod
    def _grew(self, block: Block, piece: str) -> list[Json]: ...

    @abstractmethod
    def _closed(self, block: Block) -> list[Json]: ...

    @abstractmethod
    def _answer(self) -> Json:
        """The finished answer, whole."""

    def whole(self, choices: Sequence[Delta]) -> Json:
        self._take(choices[0])
        return self._answer()

    def events(self, output: Output) -> bytes:
        return self._encode([event for delta in output.deltas for event in self._take(delta)])

    def _take(self, delta: Delta) -> list[Json]:
        events: list[Json] = []
        for kind, call, piece in _pieces(delta):
            if not self._blocks or (self._blocks[-1].kind, self._blocks[-1].call.index) != (kind, call.index):
                events += self._open(kind, call)
            if piece:
                self._blocks[-1].pieces.append(piece)
                events += self._grew(self._blocks[-1], piece)
        self._last = delta
        if delta.finish:
            events += [] if self._blocks else self._open("text", _NO_CALL)
            events += self._closed(self._blocks[-1])
        return events

    def _open(self, kind: Kind, call: CallDelta) -> list[Json]:
        ending = self._closed(self._blocks[-1]) if self._blocks else []
        self._blocks.append(Block(len(self._blocks), kind, call))
        return ending + self._opened(self._blocks[-1])

    def _encode(self, events: list[Json]) -> bytes:
        """Each is named by its type: Anthropic's SDK drops an event that has no name."""
        return b"".join(
            b"event: %b\ndata: %b\n\n"
            % (str(event["type"]).encode(), escape_separators(msgspec.json.encode(event)))
            for event in events
        )
