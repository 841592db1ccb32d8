"""Models in llama.cpp's format, named as a `.gguf` file or as OWNER/NAME:QUANT."""

import os
import re
import struct
from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

from gpupool.errors import ModelError
from gpupool.hub.selection import Listing, Wanted
from gpupool.hub.storage import Storage
from gpupool.hub.transfer import Progress
from gpupool.modelspec.footprint import Footprint
from gpupool.modelspec.outline import DEFAULT_CONTEXT, Outline

_ON_HUB = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?::([\w.-]+))?", re.ASCII)
_PART = re.compile(r"-(\d{5})-of-(\d{5})(?=\.gguf$)", re.IGNORECASE)
_USUAL_QUANT = "Q4_K_M"

HEAD_BYTES = 2**20  # the sizes stand before the tokenizer, well within this much of the file

_STRING, _ARRAY = 8, 9
_FORMATS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))


@dataclass(frozen=True)
class WantedGGUF(Wanted):
    quant: str | None = None  # None: the only one, else the usual one

    def files(self, listing: Listing, get: Callable[[str], Path]) -> list[str]:
        weights = self.weights(listing, get)
        self.check_size(sum(listing[file] for file in weights))
        return weights

    def weights(self, listing: Listing, get: Callable[[str], Path]) -> list[str]:
        self.check_format(listing)
        models = _models(listing)
        quant = self.quant or _USUAL_QUANT
        ending = re.compile(rf"(^|[-._/]){re.escape(quant)}(\.gguf)?$", re.IGNORECASE)
        chosen = [file for file in models if ending.search(_PART.sub("", file))]
        if self.quant is None and len(models) == 1:
            chosen = models
        if not chosen:
            names = ", ".join(sorted({re.split(r"[-./]", _PART.sub("", file))[-2] for file in models}))
            raise ModelError(f"{self.name} has no {quant} file: name one of {names}, as in {self.name}:QUANT")
        parts = _parts(min(chosen, key=len))
        if lacking := [part for part in parts if part not in listing]:
            raise ModelError(f"{self.name} lacks {lacking[0]}: choose another quantisation")
        return parts

    def check_format(self, files: Collection[str]) -> None:
        if not _models(files):
            raise ModelError(
                f"{self.name} has no GGUF file, which llama.cpp needs: name one, or choose another backend"
            )


def is_gguf(model_id: str) -> bool:
    on_hub = _ON_HUB.fullmatch(model_id)
    return model_id.lower().endswith(".gguf") or bool(on_hub and on_hub[2])


def gguf_wanted(model_id: str, max_weight_bytes: int | None = None) -> WantedGGUF | None:
    """What to take from a hub. None if `model_id` is a path on this machine."""
    on_hub = _ON_HUB.fullmatch(model_id)
    if not on_hub or (not on_hub[2] and (is_gguf(model_id) or Path(model_id).exists())):
        return None
    return WantedGGUF(on_hub[1], max_weight_bytes=max_weight_bytes, quant=on_hub[2])


def fetch_gguf(
    model_id: str,
    *,
    revision: str | None = None,
    cache_dir: Path | None = None,
    max_weight_bytes: int | None = None,
    storage: Storage | None = None,
    progress: Progress | None = None,
) -> Path:
    """The model's file, or the first of its parts. Otherwise as `fetch_model`."""
    if wanted := gguf_wanted(model_id, max_weight_bytes):
        from gpupool.hub.repository import Repository  # only after `.env` is loaded

        folder = Repository(wanted, revision, cache_dir, storage, progress).fetch()
        held = {file.relative_to(folder).as_posix(): 0 for file in folder.rglob("*")}
        return folder / wanted.weights(held, folder.joinpath)[0]
    file = Path(os.path.expanduser(model_id)).absolute()  # noqa: PTH111 (Path's raises for an unknown ~user)
    Wanted(model_id, max_weight_bytes=max_weight_bytes).check_size(outline_file(file).download_bytes)
    return file


def missing_gguf_bytes(model_id: str, *, revision: str | None = None, cache_dir: Path | None = None) -> int:
    """What `fetch_gguf` would download. It refuses the same models."""
    if wanted := gguf_wanted(model_id):
        from gpupool.hub.repository import Repository

        return Repository(wanted, revision, cache_dir, None, None).missing_bytes()
    fetch_gguf(model_id)
    return 0


def outline_file(file: Path) -> Outline:
    try:
        with file.open("rb") as head:
            return outline_gguf(head, sum(part.stat().st_size for part in parts_of(file)), str(file))
    except OSError as error:
        raise ModelError(
            f"Cannot read {error.filename}: {error.strerror}. Name a .gguf file, or OWNER/NAME:QUANT"
        ) from None


def parts_of(file: Path) -> list[Path]:
    return [file.with_name(name) for name in _parts(file.name)]


def _parts(first: str) -> list[str]:
    if not (part := _PART.search(first)):
        return [first]
    return [_PART.sub(f"-{number:05}-of-{part[2]}", first) for number in range(1, int(part[2]) + 1)]


def _models(files: Collection[str]) -> list[str]:
    """The first file of each. A projector for images is no model."""
    weights = (file for file in files if file.lower().endswith(".gguf") and "mmproj" not in file.lower())
    return sorted(file for file in weights if _parts(file)[:1] == [file])


def outline_gguf(head: BinaryIO, size: int, name: str) -> Outline:
    """`head` is the start of the first file, and `size` the bytes of all the files."""
    try:
        settings = _settings(head)
        family = str(settings["general.architecture"])

        def number(key: str) -> int:
            value = settings.get(f"{family}.{key}", 0)
            return int(max(value) if isinstance(value, list) else value)  # a list has one for each layer

        hidden, heads = number("embedding_length"), number("attention.head_count") or 1
        head_size = number("attention.key_length") or hidden // heads
        layers = min(number("block_count"), 4096) or 1
        footprint = Footprint(
            layer_bytes=(0,) * layers,
            head_bytes=size,
            context=number("context_length") or DEFAULT_CONTEXT,
            kv_values=2 * (number("attention.head_count_kv") or heads) * head_size,
            whole_only="GGUF models run whole",
            hidden=hidden,
            output_bytes=size,
            layer_flops=2 * size / layers,  # as if a weight took one byte
        )
    except (struct.error, LookupError, ValueError, TypeError, OverflowError, RecursionError):
        raise ModelError(f"{name} is not a GGUF model, or is damaged: get a complete copy") from None
    return Outline("llm", family, "float16", footprint, {}, download_bytes=size, gguf=True)


def _settings(head: BinaryIO) -> dict[str, Any]:
    """llama.cpp's own reader needs numpy and the whole file, and takes seconds over the vocabulary."""

    def unpack(form: str) -> Any:
        return struct.unpack(f"<{form}", head.read(struct.calcsize(f"<{form}")))[0]

    def value(kind: int) -> Any:
        if kind == _STRING:
            return head.read(min(unpack("Q"), HEAD_BYTES)).decode(errors="replace")
        if kind == _ARRAY:
            inner = unpack("I")
            return [value(inner) for _ in range(min(unpack("Q"), HEAD_BYTES))]
        return unpack(_FORMATS[kind])

    if head.read(4) != b"GGUF" or unpack("I") < 2:
        raise ValueError
    unpack("Q")  # the number of tensors
    settings = {}
    for _ in range(unpack("Q")):
        if (key := value(_STRING)) == "tokenizer.ggml.tokens":
            break
        settings[key] = value(unpack("I"))
    return settings
