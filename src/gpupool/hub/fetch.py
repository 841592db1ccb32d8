"""From the name of a model to a complete folder on this machine."""

import os
import re
from difflib import get_close_matches
from pathlib import Path

from gpupool.errors import ModelError
from gpupool.hub.selection import GGUF_ADVICE, Wanted, list_folder
from gpupool.hub.storage import Storage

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
) -> Path:
    """The folder that holds `model_id`, which is a folder already or a hub id.

    A model that is whole in the cache costs no request. Progress goes to stderr. Every failure is a
    `ModelError`; weights past `max_weight_bytes` or `storage`'s cap are refused before they are downloaded.
    """
    wanted = Wanted(model_id, allow_pickle, allow_code, max_weight_bytes)
    folder = Path(os.path.expanduser(model_id))  # noqa: PTH111 (Path's raises for an unknown ~user)
    try:
        if model_id and folder.is_dir():
            wanted.files(list_folder(folder), folder.joinpath)
            return folder.resolve()
        if folder.is_file() or not _HUB_ID.fullmatch(model_id):
            raise ModelError(_why_not_a_model(model_id, folder))
    except OSError as error:
        raise ModelError(
            f"Cannot read {model_id}: {error.strerror}. Check the path and its permissions"
        ) from None

    # The hub's library reads its variables when it is imported, which must be after `.env` is loaded.
    from gpupool.hub.repository import Repository

    return Repository(wanted, revision, Path(cache_dir) if cache_dir else None, storage).fetch()


def _why_not_a_model(model_id: str, path: Path) -> str:
    if "://" in model_id:
        return f"{model_id} is a URL: give the model's id, as in OWNER/NAME, and any mirror in HF_ENDPOINT"
    if path.suffix.lower() == ".gguf" or re.fullmatch(r"[\w.-]+/[\w.-]+:\w+", model_id):
        return f"{model_id} names GGUF weights, which gpupool cannot load: {GGUF_ADVICE}"
    if path.is_file():
        return f"{model_id} is a file: name the model's folder, {path.absolute().parent}"
    beside = [entry.name for entry in path.parent.iterdir() if entry.is_dir()] if path.parent.is_dir() else []
    close = get_close_matches(path.name, beside, n=1)
    advice = f"did you mean {path.parent / close[0]}?" if close else "check the spelling"
    return f"{model_id!r} is neither a folder nor a hub id of the form OWNER/NAME: {advice}"
