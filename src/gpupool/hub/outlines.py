"""A model's outline, from its files wherever they are."""

from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from gpupool.hub.layers import read_whole
from gpupool.hub.selection import Listing, Wanted, guess_kind, list_folder
from gpupool.modelspec.files import read_object
from gpupool.modelspec.headers import TensorEntry, read_header
from gpupool.modelspec.model_types import ModelType
from gpupool.modelspec.outline import Outline, outline_model

Header = dict[str, TensorEntry]

_WINDOW = "sentence_bert_config.json"  # an encoder may take fewer tokens than it has positions


def outline_folder(
    folder: Path, kind: ModelType | None = None, dtype: str = "auto", wanted: Wanted | None = None
) -> Outline:
    """Of the whole model, also where the folder holds only some of its layers."""
    if whole := read_whole(folder):
        outline = outline_headers("llm", read_object(folder / "config.json"), whole.headers, dtype)
        return replace(outline, download_bytes=whole.download_bytes)
    wanted = wanted or Wanted(str(folder), allow_pickle=True)
    return outline_files(
        wanted, kind, dtype, list_folder(folder), folder.joinpath, partial(header_in, folder)
    )


def outline_files(
    wanted: Wanted,
    kind: ModelType | None,
    dtype: str,
    listing: Listing,
    get: Callable[[str], Path],
    header: Callable[[str], Header],
) -> Outline:
    described = next((file for file in ("model_index.json", "config.json") if file in listing), None)
    config = read_object(get(described)) if described else {}
    wanted = replace(wanted, kind=kind or guess_kind(listing, config))
    encodes = wanted.kind in ("embedding", "rerank") and _WINDOW in listing
    if encodes and (window := read_object(get(_WINDOW)).get("max_seq_length")):
        config["max_position_embeddings"] = window
    size = sum(listing[file] for file in wanted.files(listing, get))
    weights = wanted.weights(listing, get)
    headers = read_headers([file for file in weights if file.endswith(".safetensors")], header)
    opaque = sum(listing[file] for file in weights if file not in headers)
    return replace(outline_headers(wanted.kind, config, headers, dtype, opaque), download_bytes=size)


def outline_headers(
    kind: ModelType, config: Mapping[str, Any], headers: Mapping[str, Header], dtype: str, opaque: int = 0
) -> Outline:
    # A pipeline's components may have tensors of the same name.
    tensors = {
        file[: file.rfind("/") + 1] + name: entry
        for file, header in headers.items()
        for name, entry in header.items()
    }
    return outline_model(kind, config, tensors, dtype, opaque)


def read_headers(files: list[str], header: Callable[[str], Header]) -> dict[str, Header]:
    with ThreadPoolExecutor(8) as threads:
        return dict(zip(files, threads.map(header, files), strict=True))


def header_in(folder: Path, file: str) -> Header:
    path = folder / file
    with path.open("rb") as stream:
        return read_header(stream, path.stat().st_size, str(path))
