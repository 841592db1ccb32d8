"""A model that the admin has added, and how it is asked of a worker."""

import hashlib
from dataclasses import dataclass
from functools import cached_property

import msgspec
from msgspec import Struct

from gpupool.modelspec.footprint import Footprint
from gpupool.modelspec.outline import Outline
from gpupool.protocol.assignments import Assignment, DraftFiles
from gpupool.protocol.rings import BlockRange

FILES_PATH = "/api/v1/model-files"


class FolderFile(Struct, frozen=True):
    name: str  # its path in the folder, with forward slashes
    size: int
    sha256: str


@dataclass(frozen=True)
class PoolModel:
    model: str  # a hub id, or a folder on the server
    outline: Outline
    added_at: float
    alias: str | None = None
    quantization: str | None = None
    context: int | None = None  # as asked for
    keep_loaded: bool = False
    files: tuple[FolderFile, ...] | None = None  # of a folder
    unloaded_at: float | None = None  # when the admin unloaded it, until a task brings it back
    draft: "PoolModel | None" = None  # its outline is also in this one's

    @property
    def name(self) -> str:
        return self.model.casefold()

    @property
    def names(self) -> set[str]:
        return {self.name, self.alias.casefold()} if self.alias else {self.name}

    @cached_property
    def footprint(self) -> Footprint:
        return self.outline.footprint(self.quantization, self.context)

    @property
    def generates_text(self) -> bool:
        return self.outline.kind in ("llm", "vision")

    @cached_property
    def version(self) -> str | None:
        """Names a folder's contents."""
        return hashlib.sha256(msgspec.json.encode(self.files)).hexdigest()[:32] if self.files else None

    @property
    def served(self) -> str | None:
        return self.version and f"{FILES_PATH}/{self.version}"

    def assignment(
        self, layers: BlockRange | None, card: int | None, size: int | None, loaded: bool
    ) -> Assignment:
        draft = None if layers and layers.start else self.draft
        return Assignment(
            self.model,
            self.alias,
            self.outline.kind,
            self.outline.revision,
            self.quantization,
            self.footprint.context if self.generates_text else None,
            layers,
            card,
            size,
            loaded,
            served=self.served,
            draft=DraftFiles(draft.model, draft.outline.revision, draft.served) if draft else None,
        )

    def is_in(self, held: Assignment) -> bool:
        """Whether that is this model, or a part of it, with the options that it has now."""
        wanted = self.assignment(held.layers, held.card, held.bytes, held.loaded)
        inside = not held.layers or 0 <= held.layers.start < held.layers.end <= self.outline.layers
        return inside and wanted == msgspec.structs.replace(held, alias=self.alias, ring=None)
