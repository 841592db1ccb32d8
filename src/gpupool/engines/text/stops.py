"""Finds stop strings in streamed text, holding back whatever may yet become one."""

from collections.abc import Sequence


class StopStrings:
    """The first stop string to be completed ends the text, however the text is cut into pieces."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = [stop for stop in stops if stop]
        self._held = ""
        self.match: str | None = None

    @property
    def matched(self) -> bool:
        return self.match is not None

    def push(self, piece: str) -> str:
        """The text that is now safe to show. Once `matched`, there is no more."""
        if self.matched:
            return ""
        text = self._held + piece
        spans = [(start + len(stop), start) for stop in self._stops if (start := text.find(stop)) >= 0]
        if spans:
            end, start = min(spans)
            self.match, self._held = text[start:end], ""
            return text[:start]
        safe = next((start for start in range(len(text)) if self._may_stop(text[start:])), len(text))
        self._held = text[safe:]
        return text[:safe]

    def flush(self) -> str:
        """What was held for a match that never came."""
        held, self._held = self._held, ""
        return held

    def _may_stop(self, tail: str) -> bool:
        return any(stop.startswith(tail) for stop in self._stops)
