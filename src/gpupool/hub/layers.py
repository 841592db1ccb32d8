"""A folder with some of a model's layers: a safetensors file for each, and one for the head."""

import json
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from gpupool.errors import ModelError
from gpupool.hub.storage import partial_of
from gpupool.hub.transfer import Span, Target
from gpupool.modelspec.headers import TensorEntry, write_header
from gpupool.modelspec.outline import layer_of

INDEX = "model.safetensors.index.json"
WHOLE = "whole-model.json"


class Whole(Struct, frozen=True):
    """What such a folder records of the model that it was cut from."""

    layers: int
    digests: tuple[str, ...]  # of its weight files
    headers: dict[str, dict[str, TensorEntry]]  # by weight file
    download_bytes: int


def read_whole(folder: Path) -> Whole | None:
    """None for any other folder."""
    try:
        return msgspec.json.decode((folder / WHOLE).read_bytes(), type=Whole)
    except (FileNotFoundError, msgspec.DecodeError):
        return None


def part_names(layers: range) -> list[str]:
    return [_part_name(part) for part in (*["head"] * (layers.start == 0), *layers)]


def held_parts(folder: Path) -> list[Path]:
    return sorted(folder.glob("*.safetensors"))


def begun_parts(folder: Path) -> set[Path]:
    """The parts that are held, and those whose download broke off."""
    unfinished = folder.glob(partial_of(Path("*.safetensors")).name)
    return {*held_parts(folder), *(folder / file.stem.removeprefix(".") for file in unfinished)}


def check_range(name: str, layers: range, count: int) -> None:
    if not 0 <= layers.start < layers.stop <= count:
        raise ModelError(
            f"{name} has {count} layers, so it has no range {layers.start}:{layers.stop}. "
            f"Set `layers` within 0:{count}"
        )


def check_held(folder: Path, whole: Whole, layers: range | None) -> None:
    layers = range(whole.layers) if layers is None else layers
    check_range(str(folder), layers, whole.layers)
    for name in part_names(layers):
        if not (folder / name).is_file():
            raise ModelError(f"{folder} holds only some layers, and lacks {name}: name the model by its id")


def cut(folder: Path, whole: Whole, config: Mapping[str, Any], layers: range) -> list[Target]:
    """The files for these layers, each as a new header and the bytes of the model's files that follow it."""
    parts: dict[str, list[tuple[str, str, TensorEntry]]] = defaultdict(list)
    for file, header in whole.headers.items():
        for name, entry in sorted(header.items(), key=lambda each: each[1].start):
            if (part := layer_of(config, name)) is not None:
                parts[_part_name(part)].append((file, name, entry))
    targets = []
    for part_name in part_names(layers):
        spans: list[Span] = []
        for file, _, entry in parts[part_name]:
            joins = spans and (spans[-1].file, spans[-1].end) == (file, entry.start)
            spans.append(Span(file, spans.pop().start if joins else entry.start, entry.end))
        prefix = write_header({name: entry for _, name, entry in parts[part_name]})
        targets.append(Target(folder / part_name, tuple(spans), prefix))
    return targets


def index_of(folder: Path, whole: Whole, config: Mapping[str, Any]) -> bytes:
    """Lists every part that is there, since engines with other ranges may share the folder."""
    held = {file.name for file in held_parts(folder)}
    parts = {name: _part_name(layer_of(config, name)) for header in whole.headers.values() for name in header}
    weight_map = {name: part for name, part in parts.items() if part in held}
    return json.dumps({"metadata": {}, "weight_map": weight_map}).encode()


def _part_name(part: int | str | None) -> str:
    return f"layer-{part:03}.safetensors" if isinstance(part, int) else f"{part}.safetensors"
