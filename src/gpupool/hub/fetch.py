"""From the name of a model to a complete folder on this machine."""

import os
import re
from difflib import get_close_matches
from pathlib import Path

from gpupool.errors import ModelError
from gpupool.hub.layers import check_held, read_whole
from gpupool.hub.outlines import outline_folder
from gpupool.hub.remote import Remote
from gpupool.hub.selection import GGUF_ADVICE, Wanted, list_folder
from gpupool.hub.served import Served, ServedFolder
from gpupool.hub.storage import Storage
from gpupool.hub.transfer import Progress
from gpupool.modelspec.model_types import ModelType
from gpupool.modelspec.outline import Outline

_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)


def fetch_model(
    model_id: str,
    *,
    revision: str | None = None,
    cache_dir: str | os.PathLike[str] | None = None,
    allow_pickle: bool = False,
    allow_code: bool = False,
    max_weight_bytes: int | None = None,
    storage: Storage | None = None,
    kind: ModelType = "llm",
    layers: range | None = None,
    progress: Progress | None = None,
    served: Served | None = None,
) -> Path:
    """The folder that holds `model_id`: a folder already, a hub id, or with `served` one on the server.

    With `layers` it may hold no others. What is in the cache costs no request, and a broken download goes on
    where it stopped. Progress also goes to stderr. Every failure is a `ModelError`; weights past
    `max_weight_bytes` or `storage`'s cap are refused before they are downloaded.
    """
    wanted = Wanted(model_id, allow_pickle, allow_code, max_weight_bytes, kind)
    try:
        source = _source(wanted, revision, cache_dir, storage, progress, served)
        if isinstance(source, Remote):
            return source.fetch(layers)
        if whole := read_whole(source):
            check_held(source, whole, layers)
        else:
            checked = wanted if layers is None else Wanted(model_id, allow_pickle, allow_code)
            checked.files(list_folder(source), source.joinpath)
    except OSError as error:
        raise _unreadable(model_id, error) from None
    return source


def inspect_model(
    model_id: str,
    *,
    revision: str | None = None,
    kind: ModelType | None = None,
    dtype: str = "auto",
    cache_dir: str | os.PathLike[str] | None = None,
    allow_pickle: bool = False,
    allow_code: bool = False,
    served: Served | None = None,
) -> Outline:
    """What a model is and how large, with no weights downloaded. Without `kind`, its files tell that."""
    wanted = Wanted(model_id, allow_pickle, allow_code)
    try:
        source = _source(wanted, revision, cache_dir, None, None, served)
        if isinstance(source, Remote):
            return source.outline(kind, dtype)
        return outline_folder(source, kind, dtype, wanted)
    except OSError as error:
        raise _unreadable(model_id, error) from None


def _source(
    wanted: Wanted,
    revision: str | None,
    cache_dir: str | os.PathLike[str] | None,
    storage: Storage | None,
    progress: Progress | None,
    served: Served | None,
) -> Path | Remote:
    model_id, cache = wanted.name, Path(cache_dir) if cache_dir else None
    if served:
        return ServedFolder(wanted, served, cache, storage, progress)
    folder = Path(os.path.expanduser(model_id))  # noqa: PTH111 (Path's raises for an unknown ~user)
    if model_id and folder.is_dir():
        return folder.resolve()
    if folder.is_file() or not _HUB_ID.fullmatch(model_id):
        raise ModelError(_why_not_a_model(model_id, folder))

    # The hub's library reads its variables when it is imported, which must be after `.env` is loaded.
    from gpupool.hub.repository import Repository

    return Repository(wanted, revision, cache, storage, progress)


def _unreadable(model_id: str, error: OSError) -> ModelError:
    return ModelError(f"Cannot read {model_id}: {error.strerror}. Check the path and its permissions")


def _why_not_a_model(model_id: str, path: Path) -> str:
    if "://" in model_id:
        return f"{model_id} is a URL: give the model's id, as in OWNER/NAME, and any mirror in HF_ENDPOINT"
    if path.suffix.lower() == ".gguf" or re.fullmatch(r"[\w.-]+/[\w.-]+:\w+", model_id):
        return f"{model_id} names GGUF weights: {GGUF_ADVICE}"
    if path.is_file():
        return f"{model_id} is a file: name the model's folder, {path.absolute().parent}"
    beside = [entry.name for entry in path.parent.iterdir() if entry.is_dir()] if path.parent.is_dir() else []
    close = get_close_matches(path.name, beside, n=1)
    advice = f"did you mean {path.parent / close[0]}?" if close else "check the spelling"
    return f"{model_id!r} is neither a folder nor a hub id of the form OWNER/NAME: {advice}"
