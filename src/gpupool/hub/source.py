"""A place that has a model's files, and copying those into the cache: resumed, checked and within the cap."""

import errno
import io
import shutil
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager
from functools import partial
from pathlib import Path

import httpx2

from gpupool.errors import ModelError, one_line
from gpupool.host.logs import announce
from gpupool.hub.identity import span_digest
from gpupool.hub.outlines import Header, header_in
from gpupool.hub.selection import Wanted, spell_bytes
from gpupool.hub.snapshot import Snapshot, link_blob
from gpupool.hub.storage import Storage, cache_folder, lock_on
from gpupool.hub.transfer import Meter, Progress, Reader, Span, Target, listeners
from gpupool.modelspec.headers import MAX_HEADER_BYTES, read_header

_CONNECTIONS = 4
# Xet fails with RuntimeError. An answer that is not a hub's raises one of the last three.
_FAILURES = (OSError, httpx2.HTTPError, httpx2.InvalidURL, RuntimeError, ValueError, KeyError, TypeError)


class Source(ABC):
    def __init__(
        self, wanted: Wanted, cache_dir: Path | None, storage: Storage | None, progress: Progress | None
    ) -> None:
        self._wanted = wanted
        self._name = wanted.name
        self._cache = cache_folder(cache_dir)
        self._storage = storage
        self._progress = progress

    @abstractmethod
    def _request(
        self, snapshot: Snapshot, file: str, headers: dict[str, str]
    ) -> AbstractContextManager[httpx2.Response]: ...

    @abstractmethod
    def _explain(self, error: BaseException) -> ModelError: ...

    def _check(self, response: httpx2.Response) -> None:
        response.raise_for_status()

    def _get_unhashed(self, snapshot: Snapshot, file: str) -> None:
        raise ValueError(f"{file} has no checksum")

    def _digest(self, snapshot: Snapshot, span: Span) -> str | None:
        """What these bytes must hash to, if that can be known."""
        return snapshot.digests[span.file] if span == snapshot.target(span.file).spans[0] else None

    def _header(self, snapshot: Snapshot, file: str) -> Header:
        if snapshot.target(file).is_whole:
            return header_in(snapshot.folder, file)
        reader, size = self._reader(snapshot), snapshot.listing[file]
        start = b"".join(reader.read(Span(file, 0, min(size, 8))))
        if (end := 8 + int.from_bytes(start, "little")) <= min(size, MAX_HEADER_BYTES):
            start += b"".join(reader.read(Span(file, 8, end)))
        return read_header(io.BytesIO(start), size, f"{file} of {self._name}")

    def _get(self, snapshot: Snapshot, file: str) -> Path:
        target = snapshot.target(file)
        if not target.is_whole:
            if self._storage:
                self._storage.record([target.path])
            self._make(snapshot, target, Meter(file, 0, ()))
        return target.path

    def _download(
        self,
        snapshot: Snapshot,
        targets: Sequence[Target],
        spare: Collection[Path],
        copies: Mapping[Path, int],
    ) -> None:
        """`spare` files are deleted if the cap leaves no other way. Room is kept for `copies`, by size."""
        with ExitStack() as stack:
            if self._storage and self._storage.max_bytes is not None:  # or two would count on the same room
                stack.enter_context(lock_on(self._cache, self._storage.folder))
            self._link_shared(snapshot, targets)
            if not (missing := [target for target in targets if not target.is_whole]):
                return
            to_come = {target.path: target.size - target.begun for target in missing}
            size, free = sum(to_come.values()), shutil.disk_usage(self._cache).free
            if size > free + (self._storage.excess(size) if self._storage else 0):
                raise ModelError(
                    self._no_room(f"it needs {spell_bytes(size)}, and {spell_bytes(free)} is free")
                )
            if self._storage:
                self._storage.claim(self._name, {**to_come, **copies}, spare)
            announce(f"Downloading {self._name} ({spell_bytes(size)}) to {self._cache}")
            threads = stack.enter_context(ThreadPoolExecutor(_CONNECTIONS))
            meter = Meter(self._name, sum(target.size for target in targets), listeners(self._progress))
            stack.enter_context(closing(meter))
            meter.add(sum(target.size for target in targets if target.path not in to_come))
            for done in as_completed([threads.submit(self._make, snapshot, each, meter) for each in missing]):
                done.result()

    def _link_shared(self, snapshot: Snapshot, targets: Sequence[Target]) -> None:
        """A file that another revision has too takes no room, and must outlast that revision."""
        for target in targets:
            file = target.copy_of
            if file and file in snapshot.digests and link_blob(snapshot, file) and self._storage:
                self._storage.record([target.path])

    def _make(self, snapshot: Snapshot, target: Target, meter: Meter) -> None:
        meter.add(0)
        file = target.copy_of
        if file and file not in snapshot.digests:
            self._get_unhashed(snapshot, file)
            return meter.add(target.size)
        with lock_on(self._cache, target.path):
            if file:
                link_blob(snapshot, file)
            if target.is_whole:  # from another process, or another revision
                return meter.add(target.size)
            resumed = target.begun
            written = self._reader(snapshot).write(target, meter)
            if resumed and self._wrong_span(snapshot, target, written):  # the earlier try may be at fault
                written.unlink()
                meter.add(-target.size)
                self._reader(snapshot).write(target, meter)
                resumed = 0
            if not resumed and (span := self._wrong_span(snapshot, target, written)):
                written.unlink()
                raise ValueError(f"{span.file} arrived with the wrong checksum")
            if file and link_blob(snapshot, file, written):
                return None
            written.replace(target.path)

    def _wrong_span(self, snapshot: Snapshot, target: Target, written: Path) -> Span | None:
        end = len(target.prefix)
        for span in target.spans:
            start, end = end, end + span.end - span.start
            if (digest := self._digest(snapshot, span)) and digest != span_digest(written, start, end):
                return span
        return None

    def _reader(self, snapshot: Snapshot) -> Reader:
        return Reader(partial(self._request, snapshot), self._check)

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except _FAILURES as error:
            raise self._explain(error) from error

    def _disk_trouble(self, error: BaseException) -> str | None:
        match error:
            case OSError(errno=errno.ENOSPC | errno.EDQUOT):
                return self._no_room("it filled up")
            case OSError(errno=int()):
                return (
                    f"Cannot keep {self._name} in {self._cache}: {error.strerror}. "
                    "Set storage.models_dir (GPU_MODELS_DIR) to a folder that you can write to"
                )
        return None

    def _no_room(self, detail: str) -> str:
        return (
            f"The disk of {self._cache} has no room for {self._name}: {detail}. "
            "Free some space, or set storage.models_dir (GPU_MODELS_DIR) to another disk"
        )


def brief(error: BaseException) -> str:
    return one_line(error)[:200] or type(error).__name__
