"""A model on a Hugging Face hub or mirror, and its copy in the cache."""

import errno
import os
import shutil
import sys
from functools import partial
from pathlib import Path
from typing import Any

import httpx2
from huggingface_hub import HfApi, constants, errors, get_cached_repo_tree
from huggingface_hub.utils.tqdm import tqdm

from gpupool.errors import ModelError
from gpupool.hub.selection import Listing, Wanted, has_tokenizer, list_folder, spell_bytes
from gpupool.hub.storage import Storage, sweep

_PUBLIC_HUB = "https://huggingface.co"
_ANSWER_SECONDS = 15
_BAR_FROM_BYTES = 2**23
_NO_BAR: Any = partial(tqdm, disable=True)


class Repository:
    def __init__(
        self, wanted: Wanted, revision: str | None, cache_dir: Path | None, storage: Storage | None
    ) -> None:
        self._storage = storage
        self._wanted = wanted
        self._name = wanted.name
        self._revision = revision
        self._cache = (cache_dir or Path(constants.HF_HUB_CACHE)).expanduser()
        self._api = HfApi(endpoint=(os.environ.get("HF_ENDPOINT") or _PUBLIC_HUB).rstrip("/"))
        if self._api.endpoint != _PUBLIC_HUB and "HF_HUB_DISABLE_XET" not in os.environ:
            # Xet takes large files from the public hub's own storage, past the mirror.
            constants.HF_HUB_DISABLE_XET = True

    def fetch(self) -> Path:
        try:
            return self._cached() or self._download()
        # Xet fails with RuntimeError. An answer that is not a hub's raises one of the last three.
        except (
            OSError,
            httpx2.HTTPError,
            httpx2.InvalidURL,
            RuntimeError,
            ValueError,
            KeyError,
            TypeError,
        ) as e:
            raise ModelError(self._explain(e)) from e

    def _cached(self) -> Path | None:
        """The snapshot, if it has every file that is needed."""
        try:
            folder = self._snapshot(local_files_only=True)
        except errors.LocalEntryNotFoundError:
            return None
        held = list_folder(folder)
        try:
            listing = self._listing()
        except errors.CachedRepoTreeNotFoundError:
            # Older libraries kept no listing, so the folder has to speak for itself.
            listing = held
            if not has_tokenizer(held):
                return None
        try:
            files = self._wanted.files(listing, folder.joinpath)
        except FileNotFoundError:
            return None
        except ModelError:
            if listing is held:
                return None
            raise
        return folder if all(_is_whole(folder / file, listing[file]) for file in files) else None

    def _download(self) -> Path:
        # Asked first, because the library's downloads hide a refusal behind the cache, and set no deadline.
        info = self._api.model_info(self._name, revision=self._revision, timeout=_ANSWER_SECONDS)
        if info.siblings:
            self._wanted.check_format([file.rfilename for file in info.siblings])
        folder = self._snapshot(local_files_only=False)
        listing = self._listing()
        sweep(folder.parents[1])

        def get(file: str) -> Path:
            bar = _progress_bar(file) if listing[file] >= _BAR_FROM_BYTES else _NO_BAR
            path = folder / file
            damaged = path.exists() and not _is_whole(path, listing[file])
            self._api.hf_hub_download(
                self._name,
                file,
                revision=folder.name,
                cache_dir=self._cache,
                force_download=damaged,
                tqdm_class=bar,
            )
            return path

        missing = [f for f in self._wanted.files(listing, get) if not _is_whole(folder / f, listing[f])]
        size = sum(listing[file] for file in missing)
        if size > (free := shutil.disk_usage(self._cache).free):
            raise ModelError(self._no_room(f"it needs {spell_bytes(size)}, and {spell_bytes(free)} is free"))
        if missing and self._storage:
            self._storage.claim(self._name, {folder / file: listing[file] for file in missing})
        if missing:
            print(f"Downloading {self._name} ({spell_bytes(size)}) to {self._cache}", file=sys.stderr)
        for file in missing:
            get(file)
        return folder

    def _snapshot(self, *, local_files_only: bool) -> Path:
        """The revision's folder. Online, this also stores the revision's listing and config in the cache."""
        if not local_files_only:
            self._cache.mkdir(parents=True, exist_ok=True)
        folder = self._api.snapshot_download(
            self._name,
            revision=self._revision,
            cache_dir=self._cache,
            local_files_only=local_files_only,
            allow_patterns="config.json",
            tqdm_class=_NO_BAR,
        )
        return Path(folder)

    def _listing(self) -> Listing:
        files = get_cached_repo_tree(self._name, revision=self._revision, cache_dir=self._cache)
        return {file.path: file.size for file in files}

    def _no_room(self, detail: str) -> str:
        return (
            f"The disk of {self._cache} has no room for {self._name}: {detail}. "
            "Free some space, or set storage.models_dir (GPU_MODELS_DIR) to another disk"
        )

    def _explain(self, error: BaseException) -> str:
        if isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__:
            error = error.__cause__
        name = self._name
        hub = self._api.endpoint.rpartition("@")[2]  # A mirror's URL may hold a password.
        detail = " ".join(str(error).split())[:200] or type(error).__name__
        match error:
            case errors.GatedRepoError():
                return f"{name} is gated: accept its terms at {hub}/{name}, and set HF_TOKEN to your token"
            case errors.RevisionNotFoundError():
                return f"{name} has no revision {self._revision!r}: set `revision` to a branch, tag or commit"
            case errors.RepositoryNotFoundError() | errors.HFValidationError():
                return (
                    f"{name} is neither a folder here nor a model at {hub}: "
                    "check the spelling, or set HF_TOKEN if it is private"
                )
            case errors.HfHubHTTPError():
                status = error.response.status_code
                advice = "check the name, HF_TOKEN and HF_ENDPOINT"
                if status == 429 or status >= 500:
                    advice = "try again later, or name a mirror in HF_ENDPOINT"
                return f"{hub} answered {status} {error.response.reason_phrase} for {name}: {advice}"
            case errors.OfflineModeIsEnabled():
                return f"{name} is not fully downloaded, and HF_HUB_OFFLINE forbids it: unset that variable"
            case httpx2.HTTPError() | httpx2.InvalidURL():
                return (
                    f"Cannot reach {hub} to download {name} ({detail}): "
                    "check the connection, or name a mirror in HF_ENDPOINT"
                )
            case OSError(errno=errno.ENOSPC | errno.EDQUOT):
                return self._no_room("it filled up")
            case OSError(errno=int()):
                return (
                    f"Cannot keep {name} in {self._cache}: {error.strerror}. "
                    "Set storage.models_dir (GPU_MODELS_DIR) to a folder that you can write to"
                )
        return (
            f"Downloading {name} from {hub} failed ({detail}): try again, and check HF_ENDPOINT if it is set"
        )


def _is_whole(file: Path, size: int) -> bool:
    return file.is_file() and file.stat().st_size == size


def _progress_bar(file: str) -> Any:
    """A bar that is shown in a log too, though redrawn there only now and then."""
    interval = 0.2 if sys.stderr.isatty() else 10
    ours = {"desc": file, "disable": False, "unit_divisor": 1024, "mininterval": interval}
    return lambda **theirs: tqdm(**theirs | ours)  # type: ignore[no-untyped-call]
