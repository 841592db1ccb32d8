"""Parts a reply, as it streams, into reasoning, text and tool calls."""

import hashlib
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from gpupool.engines.text.calls import Call, CallReader
from gpupool.engines.text.dialects import HERMES, Dialect, Thinking
from gpupool.engines.text.scanner import Reading, Scanner
from gpupool.engines.text.stops import StopStrings
from gpupool.protocol.events import CallDelta
from gpupool.protocol.tasks import Tools

_ANYTHING = re.compile(r".*", re.DOTALL)
_PLAIN = re.compile(r"[^\s<\[]*")  # neither space, which is dropped before a marker, nor a marker's start
_AFTER_CALL = re.compile(r"[\s,;]*")


@dataclass(frozen=True)
class ReplyForm:
    """What a reply may hold. The default is plain text."""

    thinking: Thinking | None = None
    thinks: bool = False  # the prompt has opened the thinking
    tools: Tools | None = None
    dialect: Dialect = HERMES
    schema: str | None = None

    @property
    def bound(self) -> bool:
        """Whether a grammar governs the whole reply."""
        return self.schema is not None or self.must_call

    @property
    def must_call(self) -> bool:
        return bool(self.tools and (self.tools.choice == "required" or self.tools.forced))


class Released(NamedTuple):
    reasoning: str
    text: str
    calls: tuple[CallDelta, ...]


class ReplyReader:
    """A call under a grammar streams as it is written. Any other is held until it has proved well formed.

    Stop strings count only in the text. `seed` fixes the ids of the calls.
    """

    def __init__(
        self,
        form: ReplyForm,
        stops: Sequence[str] = (),
        seed: str = "",
        conforms: Callable[[Call], bool] = lambda _: True,
    ) -> None:
        self.stops = StopStrings(stops)
        self.call_count = 0
        self._form = form
        self._seed = seed
        self._conforms = conforms
        self._scanner = Scanner()
        self._reasoning = self._text = ""
        self._calls: list[CallDelta] = []
        self._reading = self._read()

    def push(self, piece: str) -> None:
        self._scanner.text += piece
        next(self._reading, None)

    def end(self) -> None:
        """Lets go of whatever was held back."""
        self._scanner.ended = True
        next(self._reading, None)
        self._text += self.stops.flush()

    def release(self) -> Released:
        """What has become certain since the last time."""
        released = Released(self._reasoning, self._text, tuple(self._calls))
        self._reasoning, self._text, self._calls = "", "", []
        return released

    def _read(self) -> Reading[None]:
        form, scanner = self._form, self._scanner
        if form.thinking:
            yield from self._thought(form.thinking)
        if form.bound:
            yield from scanner.span()
            scanner.take()
            if form.tools:
                yield from self._bound_calls(form.dialect)
        elif form.tools:
            yield from self._free_calls(form.tools)
        yield from scanner.flow(scanner.span(_ANYTHING), self._say)

    def _thought(self, markers: Thinking) -> Reading[None]:
        scanner = self._scanner
        yield from scanner.span()
        if not (yield from scanner.skip(markers.start)) and not self._form.thinks:
            scanner.at = 0
            return
        yield from scanner.span()
        scanner.take()
        while not (yield from scanner.skip(markers.end)) and (yield from scanner.peek()):
            scanner.at += 1
            yield from scanner.flow(scanner.span(_PLAIN), self._reason)
            yield from scanner.span()
        yield from scanner.span()
        scanner.take()

    def _bound_calls(self, dialect: Dialect) -> Reading[None]:
        """The grammar has written all but the names and the arguments."""
        scanner = self._scanner
        if not self._form.must_call and not (yield from scanner.sees(dialect.opening + dialect.head)):
            return
        while (yield from scanner.until(dialect.head)) is not None:
            if (name := (yield from scanner.until(dialect.middle))) is not None:
                scanner.take()
                self._open_call(name)
                yield from scanner.flow(scanner.brackets(), self._argue)
        scanner.take()

    def _free_calls(self, tools: Tools) -> Reading[None]:
        scanner = self._scanner
        reader = CallReader(scanner, {tool.name: tool for tool in tools.offered}, self._conforms)
        after_text = False
        yield from scanner.span()
        while (yield from scanner.peek()):
            start = scanner.at
            if calls := (yield from reader.read(bare=not after_text or scanner.since(0).endswith("\n"))):
                for call in calls:
                    if tools.parallel or not self.call_count:
                        self._open_call(call.name)
                        self._argue(call.arguments)
                scanner.take()
                yield from scanner.span(_AFTER_CALL)
            else:
                # Space that the attempt passed is read again: a call may follow it.
                scanner.at = start + max(len(scanner.since(start).rstrip()), 1)
                yield from scanner.flow(scanner.span(_PLAIN), self._say)
                yield from scanner.span()
            after_text = not calls
        if self.call_count and not after_text:
            scanner.take()

    def _reason(self, text: str) -> None:
        self._reasoning += text

    def _say(self, text: str) -> None:
        self._text += self.stops.push(text)

    def _open_call(self, name: str) -> None:
        if not self.stops.matched:
            self._text += self.stops.flush()
            digest = hashlib.sha256(f"{self._seed}/{self.call_count}".encode()).hexdigest()
            self._calls.append(CallDelta(self.call_count, f"call_{digest[:24]}", name))
            self.call_count += 1

    def _argue(self, text: str) -> None:
        if text and not self.stops.matched:
            self._calls.append(CallDelta(self.call_count - 1, arguments=text))
