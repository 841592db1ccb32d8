"""Checks that the models can be fetched, and that the disks have room for them."""

import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from gpupool.cli.checkup.finding import Finding
from gpupool.config import EnginesConfig, LLMConfig, WorkerConfig
from gpupool.config.datadir import DataDir
from gpupool.engines.servers.backend import attached_url
from gpupool.engines.servers.choice import choose_backend
from gpupool.errors import ModelError
from gpupool.hub import inspect_model
from gpupool.hub.gguf import missing_gguf_bytes
from gpupool.hub.selection import spell_bytes
from gpupool.hub.storage import cache_folder, size_of
from gpupool.worker.catalog import RANKED
from gpupool.worker.named import Named, named_models

_FULL = 256 * 2**20  # bytes free, below which not even the smallest chat model fits
_TIGHT = 5 * 2**30
_MOVE_MODELS = "set storage.models_dir (GPU_MODELS_DIR) to another disk"


def check_disks(config: WorkerConfig, data: DataDir) -> Iterator[Finding]:
    yield _judge_disk("The data folder", data.path, "give --data-dir another folder", _FULL)
    yield _judge_disk("The models' folder", cache_folder(config.storage.models_dir), _MOVE_MODELS, _TIGHT)


def check_models(config: WorkerConfig) -> Iterator[Finding]:
    """Of each, only the config and the weights' headers are read."""
    for model in (named := named_models(config)):
        try:
            yield from _check_model(model)
        except ModelError as error:
            yield Finding("problem", "models", str(error))
    if not named:
        try:
            with tempfile.TemporaryDirectory() as empty:  # so that the cache cannot answer for the hub
                inspect_model(RANKED[-1].model_id, kind="llm", cache_dir=empty)
            yield Finding("ok", "models", "The hub answers. `--model ID` tries one model")
        except ModelError as error:
            yield Finding("warning", "models", f"A trial of the hub failed. {error}")


def _check_model(model: Named) -> Iterator[Finding]:
    name, keys = model.keys["model_id"], EnginesConfig.entry(*model)
    llm = keys if isinstance(keys, LLMConfig) else LLMConfig()
    if (backend := choose_backend(llm)) == "openai" or attached_url(llm, backend):
        return  # another server reads its files
    cache, to_come = cache_folder(keys.models_dir), 0
    if backend == "llamacpp":
        to_come = missing_gguf_bytes(name, revision=keys.revision, cache_dir=keys.models_dir)
    else:
        outline = inspect_model(
            name,
            revision=keys.revision,
            kind=model.kind,
            cache_dir=keys.models_dir,
            allow_pickle=True,
            allow_code=keys.trust_remote_code,
        )
        if outline.revision and not llm.layers:
            snapshot = cache / f"models--{name.replace('/', '--')}" / "snapshots" / outline.revision
            held = sum(size_of(each) for each in snapshot.rglob("*") if each.is_file())
            to_come = outline.download_bytes - held
    if to_come > 0 and to_come > (free := shutil.disk_usage(_existing(cache)).free):
        text = f"{name} needs {spell_bytes(to_come)} more in {cache}, and {spell_bytes(free)} is free"
        yield Finding("problem", "models", text, f"free some space, or {_MOVE_MODELS}")
    else:
        left = f", with {spell_bytes(to_come)} to download" if to_come > 0 else ""
        yield Finding("ok", "models", f"{name} can be read{left}")


def _judge_disk(what: str, folder: Path, move: str, ample: int) -> Finding:
    try:
        free = shutil.disk_usage(place := _existing(folder)).free
        if free >= _FULL:
            tempfile.TemporaryFile(dir=place).close()
    except OSError as error:
        text = f"{what}, {folder}, cannot be written to: {error.strerror}"
        return Finding("problem", "disk", text, f"run gpupool as its owner, or {move}")
    text = f"{what}, {folder}, has {spell_bytes(free)} free"
    if free >= ample:
        return Finding("ok", "disk", text)
    return Finding("problem" if free < _FULL else "warning", "disk", text, f"free some space, or {move}")


def _existing(folder: Path) -> Path:
    """The nearest that exists, in which it would be made."""
    folder = folder.absolute()
    return next((each for each in (folder, *folder.parents) if each.exists()), folder)
