"""A model that lies elsewhere, and its copy in the cache: whole, or only some layers."""

import errno
import io
import os
import re
import shutil
import sys
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import httpx2
import msgspec

from gpupool.errors import ModelError
from gpupool.hub import layers as parts
from gpupool.hub.identity import span_digest
from gpupool.hub.outlines import (
    Header,
    header_in,
    outline_files,
    outline_folder,
    outline_headers,
    read_headers,
)
from gpupool.hub.selection import Listing, Wanted, spell_bytes
from gpupool.hub.storage import Storage, cache_folder, lock_on
from gpupool.hub.transfer import Meter, Progress, Reader, Span, Target, listeners
from gpupool.modelspec.files import read_object
from gpupool.modelspec.headers import MAX_HEADER_BYTES, read_header
from gpupool.modelspec.outline import ModelKind, Outline

_CONNECTIONS = 4
_SHA256 = re.compile(r"[0-9a-f]{64}")
# Xet fails with RuntimeError. An answer that is not a hub's raises one of the last three.
_FAILURES = (OSError, httpx2.HTTPError, httpx2.InvalidURL, RuntimeError, ValueError, KeyError, TypeError)


class Snapshot(NamedTuple):
    """One revision of a model."""

    folder: Path  # in the cache, as MODEL/snapshots/NAME
    listing: Listing
    digests: Mapping[str, str]  # SHA-256 by file. A hub knows those of large files only
    revision: str | None
    complete: bool = True  # False: the listing is only of what happens to be in the folder

    @property
    def layers_folder(self) -> Path:
        return self.folder.parents[1] / "layers" / self.folder.name

    def target(self, file: str) -> Target:
        if re.search(r"[\\:\0]|(^|/)(\.{0,2})(/|$)", file):
            raise ValueError(f"it lists the file {file!r}, which is outside the model's folder")
        return Target(self.folder / file, (Span(file, 0, self.listing[file]),))


class Remote(ABC):
    def __init__(
        self, wanted: Wanted, cache_dir: Path | None, storage: Storage | None, progress: Progress | None
    ) -> None:
        self._wanted = wanted
        self._name = wanted.name
        self._cache = cache_folder(cache_dir)
        self._storage = storage
        self._progress = progress

    def fetch(self, layers: range | None = None) -> Path:
        wanted = self._wanted if layers is None else replace(self._wanted, max_weight_bytes=None)
        with self._explained():
            if snapshot := self._local():
                if _holds(snapshot, wanted):
                    return snapshot.folder
                if layers is not None and _holds_layers(snapshot.layers_folder, layers):
                    return snapshot.layers_folder
            snapshot = self._connect()
            files = wanted.files(snapshot.listing, partial(self._get, snapshot))
            if layers is not None and (whole := self._survey(snapshot, files, layers)):
                return self._fetch_layers(snapshot, files, whole, layers)
            self._download(snapshot, [snapshot.target(file) for file in files])
            return snapshot.folder

    def outline(self, kind: ModelKind | None, dtype: str) -> Outline:
        with self._explained():
            if snapshot := self._local():
                with suppress(FileNotFoundError, ModelError):  # the cache has too little of it
                    return self._outline_cached(snapshot, kind, dtype)
            snapshot = self._connect()
            get, header = partial(self._get, snapshot), partial(self._header, snapshot)
            outline = outline_files(self._wanted, kind, dtype, snapshot.listing, get, header)
            return replace(outline, revision=snapshot.revision)

    @abstractmethod
    def _local(self) -> Snapshot | None:
        """What the cache knows, with no request."""

    @abstractmethod
    def _connect(self) -> Snapshot: ...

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

    def _outline_cached(self, snapshot: Snapshot, kind: ModelKind | None, dtype: str) -> Outline:
        if kind in (None, "llm") and parts.read_whole(snapshot.layers_folder):
            outline = outline_folder(snapshot.layers_folder, "llm", dtype)
        else:
            get, header = snapshot.folder.joinpath, partial(header_in, snapshot.folder)
            outline = outline_files(self._wanted, kind, dtype, snapshot.listing, get, header)
        return replace(outline, revision=snapshot.revision)

    def _survey(self, snapshot: Snapshot, files: list[str], layers: range) -> parts.Whole | None:
        """None where the model is better fetched whole."""
        if whole := parts.read_whole(snapshot.layers_folder):
            parts.check_range(self._name, layers, whole.layers)
            return whole
        weights = self._wanted.weights(snapshot.listing, snapshot.folder.joinpath)
        if not all(file.endswith(".safetensors") and file in snapshot.digests for file in weights):
            return None
        headers = read_headers(weights, partial(self._header, snapshot))
        outline = outline_headers("llm", read_object(self._get(snapshot, "config.json")), headers, "auto")
        if layers == range(outline.layers):
            return None
        if outline.whole_only:
            raise ModelError(f"{self._name} must run whole: {outline.whole_only}. Leave `layers` unset")
        parts.check_range(self._name, layers, outline.layers)
        digests = tuple(snapshot.digests[file] for file in weights)
        return parts.Whole(outline.layers, digests, headers, sum(snapshot.listing[file] for file in files))

    def _fetch_layers(self, snapshot: Snapshot, files: list[str], whole: parts.Whole, layers: range) -> Path:
        folder, config = snapshot.layers_folder, read_object(self._get(snapshot, "config.json"))
        targets = parts.cut(folder, whole, config, layers)
        self._wanted.check_size(sum(target.size for target in targets))
        small = [file for file in files if file not in whole.headers]
        spare = set(parts.held_parts(folder)) - {target.path for target in targets}
        try:
            self._download(snapshot, [*map(snapshot.target, small), *targets], spare)
        finally:
            if folder.is_dir():
                self._furnish(snapshot, small, whole)
        return folder

    def _furnish(self, snapshot: Snapshot, small: list[str], whole: parts.Whole) -> None:
        """Put the config, the tokenizer and an index beside the layers."""
        folder, config = snapshot.layers_folder, read_object(snapshot.folder / "config.json")
        if not all(snapshot.target(file).is_whole for file in small):
            return
        with lock_on(self._cache, folder):
            contents = {file: (snapshot.folder / file).read_bytes() for file in small}
            contents[parts.WHOLE] = msgspec.json.encode(whole)
            contents[parts.INDEX] = parts.index_of(folder, whole, config)
            if self._storage:
                self._storage.record(folder / file for file in contents)
            for file, content in contents.items():
                (draft := folder / ".draft").write_bytes(content)
                draft.replace(folder / file)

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

    def _download(self, snapshot: Snapshot, targets: Sequence[Target], spare: Collection[Path] = ()) -> None:
        """`spare` files are deleted if the cap leaves no other way."""
        with ExitStack() as stack:
            if self._storage and self._storage.max_bytes is not None:  # or two would count on the same room
                stack.enter_context(lock_on(self._cache, self._storage.folder))
            if not (missing := [target for target in targets if not target.is_whole]):
                return
            to_come = {target.path: target.size - target.begun for target in missing}
            if (size := sum(to_come.values())) > (free := shutil.disk_usage(self._cache).free):
                raise ModelError(
                    self._no_room(f"it needs {spell_bytes(size)}, and {spell_bytes(free)} is free")
                )
            if self._storage:
                self._storage.claim(self._name, to_come, spare)
            print(f"Downloading {self._name} ({spell_bytes(size)}) to {self._cache}", file=sys.stderr)
            threads = stack.enter_context(ThreadPoolExecutor(_CONNECTIONS))
            meter = Meter(self._name, sum(target.size for target in missing), listeners(self._progress))
            stack.enter_context(closing(meter))
            for done in as_completed([threads.submit(self._make, snapshot, each, meter) for each in missing]):
                done.result()

    def _make(self, snapshot: Snapshot, target: Target, meter: Meter) -> None:
        meter.add(0)
        file = target.spans[0].file if not target.prefix else None
        if file and file not in snapshot.digests:
            self._get_unhashed(snapshot, file)
            return meter.add(target.size)
        with lock_on(self._cache, target.path):
            if file:
                _link_blob(snapshot, file)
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
            if file and _link_blob(snapshot, file, written):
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


def one_line(error: BaseException) -> str:
    return " ".join(str(error).split())[:200] or type(error).__name__


def _holds(snapshot: Snapshot, wanted: Wanted) -> bool:
    try:
        files = wanted.files(snapshot.listing, snapshot.folder.joinpath)
    except FileNotFoundError:
        return False
    except ModelError:
        if snapshot.complete:
            raise
        return False
    return all(snapshot.target(file).is_whole for file in files)


def _holds_layers(folder: Path, layers: range) -> bool:
    listed = set(read_object(folder / parts.INDEX).get("weight_map", {}).values())
    held = {file.name for file in parts.held_parts(folder)}
    return (
        bool(layers and parts.read_whole(folder)) and set(parts.part_names(layers)) <= held and held == listed
    )


def _link_blob(snapshot: Snapshot, file: str, written: Path | None = None) -> bool:
    """Keep a file as the hub's library does: named by its checksum, and linked from each snapshot."""
    target, digest = snapshot.target(file), snapshot.digests[file]
    if not _SHA256.fullmatch(digest):
        raise ValueError(f"the checksum of {file} is no SHA-256")
    blob = snapshot.folder.parents[1] / "blobs" / digest
    if target.is_whole or not (written or target._replace(path=blob).is_whole):
        return False
    for folder in (blob.parent, target.path.parent):
        folder.mkdir(parents=True, exist_ok=True)
    target.path.unlink(missing_ok=True)
    try:
        target.path.symlink_to(os.path.relpath(blob, target.path.parent))
    except OSError:  # Windows lets few users make links
        return False
    if written:
        written.replace(blob)
    return True
