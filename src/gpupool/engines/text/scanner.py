"""Reads text that is still arriving. A `Reading` is a generator that yields whenever it needs more."""

import re
from collections.abc import Callable, Generator
from typing import TypeVar

T = TypeVar("T")
Reading = Generator[None, None, T]

_SPACES = re.compile(r"\s*")
_IN_STRING = re.compile(r'[^"\\]*')
_BETWEEN_BRACKETS = re.compile(r'[^"\[\]{}]*')


class Scanner:
    """No reading decides before it has the text that settles it, so how the text is cut changes nothing."""

    def __init__(self) -> None:
        self.text = ""  # what has arrived and was not taken
        self.at = 0
        self.ended = False

    def take(self) -> str:
        """Removes and gives what has been read. Positions from before no longer hold."""
        read, self.text, self.at = self.text[: self.at], self.text[self.at :], 0
        return read

    def since(self, start: int) -> str:
        return self.text[start : self.at]

    def flow(self, reading: Reading[None], sink: Callable[[str], None]) -> Reading[None]:
        """Hands on all that has been read, as `reading` goes."""
        for _ in reading:
            sink(self.take())
            yield
        sink(self.take())

    def peek(self) -> Reading[str]:
        """The next character, or none at the end."""
        while self.at == len(self.text) and not self.ended:
            yield
        return self.text[self.at : self.at + 1]

    def sees(self, literal: str) -> Reading[bool]:
        while True:
            ahead = self.text[self.at : self.at + len(literal)]
            if ahead == literal or self.ended or not literal.startswith(ahead):
                return ahead == literal
            yield

    def skip(self, literal: str) -> Reading[bool]:
        if seen := (yield from self.sees(literal)):
            self.at += len(literal)
        return seen

    def span(self, run: re.Pattern[str] = _SPACES) -> Reading[None]:
        """`run` matches any number of the characters of one class."""
        while (yield from self.peek()):
            match = run.match(self.text, self.at)
            assert match is not None
            self.at = match.end()
            if self.at < len(self.text):
                return

    def until(self, literal: str) -> Reading[str | None]:
        """Passes the next `literal`, and gives what stood before it. None if the text ends first."""
        start = self.at
        while (found := self.text.find(literal, max(start, self.at - len(literal)))) < 0:
            self.at = len(self.text)
            if self.ended:
                return None
            yield
        self.at = found + len(literal)
        return self.text[start:found]

    def brackets(self) -> Reading[None]:
        """Passes the JSON object or array that starts here, by its brackets and strings alone."""
        depth = 0
        while character := (yield from self.peek()):
            self.at += 1
            if character == '"':
                yield from self._string()
            else:
                depth += 1 if character in "[{" else -1
            if depth <= 0:
                return
            yield from self.span(_BETWEEN_BRACKETS)

    def _string(self) -> Reading[None]:
        while True:
            yield from self.span(_IN_STRING)
            if not (yield from self.skip("\\")):
                yield from self.skip('"')
                return
            if (yield from self.peek()):
                self.at += 1
