"""Writing a file from byte ranges of others, so that a broken download goes on where it stopped."""

import os
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import NamedTuple

import httpx2
from tqdm import tqdm

from gpupool.host.logs import log_format
from gpupool.hub.storage import partial_of, size_of

Progress = Callable[[int, int], None]  # the bytes done, and those of the whole download

_BAR_FROM_BYTES = 2**23
_REPORT_SECONDS = 0.25
_PAUSES = (0.1, 0.5, 2.0, 5.0)  # seconds before each new try that follows no progress
_REQUEST_BYTES = 2**32  # hubs refuse to send more than 50 GB at once
_watchers: list[Progress] = []


def watch_downloads(watcher: Progress) -> None:
    """Hear of every download in this process, from any thread."""
    _watchers.append(watcher)


def listeners(progress: Progress | None) -> list[Progress]:
    return [*_watchers, progress] if progress else _watchers


class Span(NamedTuple):
    file: str
    start: int
    end: int


class Target(NamedTuple):
    """A file to be made of `prefix` and then the spans."""

    path: Path
    spans: tuple[Span, ...]
    prefix: bytes = b""

    @property
    def size(self) -> int:
        return len(self.prefix) + sum(span.end - span.start for span in self.spans)

    @property
    def copy_of(self) -> str | None:
        """The source's file, unless it is cut from parts of some."""
        return None if self.prefix else self.spans[0].file

    @property
    def is_whole(self) -> bool:
        return self.path.is_file() and self.path.stat().st_size == self.size

    @property
    def begun(self) -> int:
        """The bytes that an earlier try left."""
        size = size_of(partial_of(self.path))
        return size if len(self.prefix) <= size <= self.size else 0


class Abandoned(Exception):
    """Another part of the same download has failed."""


class Meter:
    """Counts a download's bytes for its listeners, and in a bar that a log shows too, now and then."""

    def __init__(self, name: str, total: int, listeners: Sequence[Progress]) -> None:
        self.abandoned = False
        self._total, self._done, self._listeners = total, 0, listeners
        self._reported = -_REPORT_SECONDS
        self._lock = threading.Lock()
        interval = 0.2 if sys.stderr.isatty() else 10
        self._bar = tqdm(
            desc=name,
            total=total,
            unit="B",
            unit_scale=True,
            unit_divisor=1024,
            mininterval=interval,
            disable=total < _BAR_FROM_BYTES or log_format() == "json",
        )

    def add(self, size: int) -> None:
        if self.abandoned:
            raise Abandoned
        with self._lock:
            self._done += size
            self._bar.update(size)
            now = time.monotonic()
            if now - self._reported >= _REPORT_SECONDS or self._done == self._total:
                self._reported = now
                for listener in self._listeners:
                    listener(self._done, self._total)

    def close(self) -> None:
        self.abandoned = True
        self._bar.close()


Request = Callable[[str, dict[str, str]], AbstractContextManager[httpx2.Response]]


class Reader(NamedTuple):
    request: Request  # a GET of a file, with these headers
    check: Callable[[httpx2.Response], object]  # raises for a refusal

    def read(self, span: Span) -> Iterator[bytes]:
        """Asks again from where it is, for as long as that brings something."""
        position, pauses = span.start, iter(_PAUSES)
        while position < span.end:
            try:
                for chunk in self._read_once(span.file, position, min(span.end, position + _REQUEST_BYTES)):
                    position, pauses = position + len(chunk), iter(_PAUSES)
                    yield chunk
            except httpx2.HTTPError as error:
                status = getattr(getattr(error, "response", None), "status_code", 500)
                if (status < 500 and status not in (408, 429)) or (pause := next(pauses, None)) is None:
                    raise
                time.sleep(pause)

    def write(self, target: Target, meter: Meter) -> Path:
        """Returns the partial file, now complete."""
        partial, skip = partial_of(target.path), target.begun
        partial.parent.mkdir(parents=True, exist_ok=True)
        with partial.open("ab" if skip else "wb") as file:
            skip = skip or file.write(target.prefix)
            meter.add(skip)
            skip -= len(target.prefix)
            for span in target.spans:
                for chunk in self.read(span._replace(start=span.start + skip)):
                    file.write(chunk)
                    file.flush()
                    meter.add(len(chunk))
                skip = max(skip - (span.end - span.start), 0)
            file.flush()
            os.fsync(file.fileno())
        return partial

    def _read_once(self, file: str, start: int, end: int) -> Iterator[bytes]:
        headers = {"Range": f"bytes={start}-{end - 1}", "Accept-Encoding": "identity"}
        with self.request(file, headers) as response:
            self.check(response)
            at = 0  # a mirror that knows no ranges sends the file from its start
            if response.status_code == 206:
                at = int(response.headers["Content-Range"].removeprefix("bytes ").partition("-")[0])
            if at > start:
                raise ValueError(f"it sent another part of {file} than was asked for")
            for chunk in response.iter_bytes():
                if wanted := chunk[max(start - at, 0) : max(end - at, 0)]:
                    yield wanted
                at += len(chunk)
                if at >= end and response.status_code != 206:
                    break
        if at < end and (response.status_code != 206 or at <= start):  # some mirrors limit a range's length
            raise ValueError(f"{file} is shorter than its listing says")
