"""Reads single tensors from a model folder."""

import json
import pickle
import zipfile
from collections.abc import Callable
from pathlib import Path

import torch

from gpupool.errors import ModelError
from gpupool.modelspec.headers import TensorEntry, read_header


class Checkpoint:
    """Safetensors are read, not mapped, so that a weight is in memory only where its caller puts it."""

    def __init__(self, folder: Path, rename: Callable[[str], str | None] = str) -> None:
        """`rename` gives each stored tensor its name here, or None to leave it out."""
        self.folder = folder
        self._entries: dict[str, tuple[Path, TensorEntry]] = {}
        self._pickled: dict[str, torch.Tensor] = {}
        try:
            for path in self._files("model.safetensors"):
                with path.open("rb") as file:
                    header = read_header(file, path.stat().st_size, str(path))
                self._entries |= {name: (path, entry) for name, entry in header.items()}
            for path in [] if self._entries else self._files("pytorch_model.bin"):
                self._pickled |= torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
        except (OSError, ValueError, KeyError, RuntimeError, EOFError, pickle.UnpicklingError) as error:
            cause = str(error).partition("\n")[0]
            raise ModelError(
                f"The weights in {folder} cannot be read ({cause}). Download them again."
            ) from error
        self._entries = {new: entry for name, entry in self._entries.items() if (new := rename(name))}
        self._pickled = {new: tensor for name, tensor in self._pickled.items() if (new := rename(name))}
        self.shapes = {name: entry.shape for name, (_, entry) in self._entries.items()}
        self.shapes |= {name: tuple(tensor.shape) for name, tensor in self._pickled.items()}
        if not self.shapes:
            raise ModelError(f"{folder} has no model.safetensors. Name a folder that transformers saved.")

    @property
    def dtype(self) -> torch.dtype:
        """Of the largest floating-point tensor. A config often names another."""
        sizes = [
            (entry.end - entry.start, getattr(torch, entry.dtype)) for _, entry in self._entries.values()
        ]
        sizes += [(tensor.nbytes, tensor.dtype) for tensor in self._pickled.values()]
        usable = [pair for pair in sizes if pair[1] in (torch.float32, torch.bfloat16, torch.float16)]
        dtype: torch.dtype = max(usable, key=lambda pair: pair[0], default=(0, torch.float32))[1]
        return dtype

    def read(self, name: str) -> torch.Tensor:
        if name in self._pickled:
            return self._pickled[name].clone(memory_format=torch.contiguous_format)
        path, entry = self._entries[name]
        data = torch.empty(entry.end - entry.start, dtype=torch.uint8)
        with path.open("rb") as file:
            file.seek(entry.start)
            file.readinto(data.numpy().data)
        return data.view(getattr(torch, entry.dtype)).view(entry.shape)

    def _files(self, name: str) -> list[Path]:
        single, index = self.folder / name, self.folder / f"{name}.index.json"
        if single.exists():
            return [single]
        if not index.exists():
            return []
        parts = set(json.loads(index.read_bytes())["weight_map"].values())
        return [self.folder / Path(part).name for part in sorted(parts)]
