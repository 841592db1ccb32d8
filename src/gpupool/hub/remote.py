"""A model that lies elsewhere, and how much of it the cache needs: its sizes, some layers, or the whole."""

from abc import abstractmethod
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

import msgspec

from gpupool.errors import ModelError
from gpupool.hub import layers as parts
from gpupool.hub.outlines import header_in, outline_files, outline_folder, outline_headers, read_headers
from gpupool.hub.snapshot import Snapshot, holds
from gpupool.hub.source import Source
from gpupool.hub.storage import lock_on
from gpupool.modelspec.files import read_object
from gpupool.modelspec.model_types import ModelType
from gpupool.modelspec.outline import Outline


class Remote(Source):
    def fetch(self, layers: range | None = None) -> Path:
        wanted = self._wanted if layers is None else replace(self._wanted, max_weight_bytes=None)
        with self._explained():
            if snapshot := self._local():
                if holds(snapshot, wanted):
                    return snapshot.folder
                if layers is not None and _holds_layers(snapshot.layers_folder, layers):
                    return snapshot.layers_folder
            snapshot = self._connect()
            files = wanted.files(snapshot.listing, partial(self._get, snapshot))
            if layers is not None and (whole := self._survey(snapshot, files, layers)):
                return self._fetch_layers(snapshot, files, whole, layers)
            spare = parts.begun_parts(snapshot.layers_folder)
            self._download(snapshot, [snapshot.target(file) for file in files], spare, {})
            return snapshot.folder

    def outline(self, kind: ModelType | None, dtype: str) -> Outline:
        with self._explained():
            if snapshot := self._local():
                with suppress(FileNotFoundError, ModelError):  # the cache has too little of it
                    return self._outline_cached(snapshot, kind, dtype)
            snapshot = self._connect()
            get, header = partial(self._get, snapshot), partial(self._header, snapshot)
            outline = outline_files(self._wanted, kind, dtype, snapshot.listing, get, header)
            return replace(outline, revision=snapshot.revision)

    def missing_bytes(self) -> int:
        """Of the files that `fetch` would download."""
        with self._explained():
            if (snapshot := self._local()) and holds(snapshot, self._wanted):
                return 0
            snapshot = self._connect()
            files = self._wanted.files(snapshot.listing, partial(self._get, snapshot))
            with self._request(snapshot, files[0], {"Range": "bytes=0-0"}) as response:
                self._check(response)  # anyone may list a gated model's files
            return sum(target.size for target in map(snapshot.target, files) if not target.is_whole)

    @abstractmethod
    def _local(self) -> Snapshot | None:
        """What the cache knows, with no request."""

    @abstractmethod
    def _connect(self) -> Snapshot: ...

    def _outline_cached(self, snapshot: Snapshot, kind: ModelType | None, dtype: str) -> Outline:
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
        unfinished_whole = {snapshot.target(file).path for file in whole.headers}
        spare = (parts.begun_parts(folder) | unfinished_whole) - {target.path for target in targets}
        copies = {folder / file: snapshot.listing[file] for file in small if not (folder / file).exists()}
        try:
            self._download(snapshot, [*map(snapshot.target, small), *targets], spare, copies)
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


def _holds_layers(folder: Path, layers: range) -> bool:
    listed = set(read_object(folder / parts.INDEX).get("weight_map", {}).values())
    held = {file.name for file in parts.held_parts(folder)}
    return (
        bool(layers and parts.read_whole(folder)) and set(parts.part_names(layers)) <= held and held == listed
    )
