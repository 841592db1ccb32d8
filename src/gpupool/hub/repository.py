"""A model on a Hugging Face hub or mirror."""

import os
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path
from typing import Any

import httpx2
from huggingface_hub import (
    HfApi,
    RepoFile,
    constants,
    errors,
    get_cached_repo_tree,
    get_session,
    hf_hub_url,
    hf_raise_for_status,
)
from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]
from huggingface_hub.utils.tqdm import tqdm

from gpupool.errors import AccessError, ModelError
from gpupool.hub.remote import Remote
from gpupool.hub.selection import Wanted, has_tokenizer, list_folder
from gpupool.hub.snapshot import Snapshot
from gpupool.hub.source import brief
from gpupool.hub.storage import Storage, sweep
from gpupool.hub.transfer import Progress

_PUBLIC_HUB = "https://huggingface.co"
_ANSWER_SECONDS = 15
_CONFIGS = ["config.json", "model_index.json"]
_ANY_FILE = [".gitattributes"]  # the library warns if it is asked for none
_NO_BAR: Any = partial(tqdm, disable=True)


class Repository(Remote):
    def __init__(
        self,
        wanted: Wanted,
        revision: str | None,
        cache_dir: Path | None,
        storage: Storage | None,
        progress: Progress | None = None,
    ) -> None:
        super().__init__(wanted, cache_dir, storage, progress)
        self._revision = revision
        self._api = HfApi(endpoint=(os.environ.get("HF_ENDPOINT") or _PUBLIC_HUB).rstrip("/"))
        if self._api.endpoint != _PUBLIC_HUB and "HF_HUB_DISABLE_XET" not in os.environ:
            # Xet takes large files from the public hub's own storage, past the mirror.
            constants.HF_HUB_DISABLE_XET = True

    def _local(self) -> Snapshot | None:
        try:
            folder = self._snapshot(_CONFIGS, local_files_only=True)
        except errors.LocalEntryNotFoundError:
            return None
        try:
            files = get_cached_repo_tree(self._name, revision=self._revision, cache_dir=self._cache)
        except errors.CachedRepoTreeNotFoundError:
            # Older libraries kept no listing, so the folder has to speak for itself.
            held = list_folder(folder)
            return Snapshot(folder, held, {}, folder.name, complete=False) if has_tokenizer(held) else None
        return Snapshot(folder, {file.path: file.size for file in files}, {}, folder.name)

    def _connect(self) -> Snapshot:
        # Asked first, because the library's downloads hide a refusal behind the cache, and set no deadline.
        info = self._api.model_info(self._name, revision=self._revision, timeout=_ANSWER_SECONDS)
        names = {file.rfilename for file in info.siblings or ()}
        self._cache.mkdir(parents=True, exist_ok=True)
        folder = self._snapshot(_CONFIGS if names & {*_CONFIGS} else _ANY_FILE, local_files_only=False)
        folder.mkdir(parents=True, exist_ok=True)
        sweep(folder.parents[1])
        # The listing that the library keeps does not give out the checksums.
        tree = self._api.list_repo_tree(self._name, revision=folder.name, recursive=True)
        files = [file for file in tree if isinstance(file, RepoFile)]
        digests = {file.path: file.lfs.sha256 for file in files if file.lfs}
        return Snapshot(folder, {file.path: file.size for file in files}, digests, folder.name)

    def _snapshot(self, files: list[str], *, local_files_only: bool) -> Path:
        """The revision's folder. Online, this also stores the revision's listing and config in the cache."""
        folder = self._api.snapshot_download(
            self._name,
            revision=self._revision,
            cache_dir=self._cache,
            local_files_only=local_files_only,
            allow_patterns=files,
            tqdm_class=_NO_BAR,
        )
        return Path(folder)

    def _get_unhashed(self, snapshot: Snapshot, file: str) -> None:
        self._api.hf_hub_download(
            self._name,
            file,
            revision=snapshot.revision,
            cache_dir=self._cache,
            force_download=(snapshot.folder / file).exists(),
            tqdm_class=_NO_BAR,
        )

    def _request(
        self, snapshot: Snapshot, file: str, headers: dict[str, str]
    ) -> AbstractContextManager[httpx2.Response]:
        return get_session().stream(
            "GET",
            hf_hub_url(self._name, file, revision=snapshot.revision, endpoint=self._api.endpoint),
            headers=build_hf_headers() | headers,
            follow_redirects=True,
            timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT,
        )

    def _check(self, response: httpx2.Response) -> None:
        hf_raise_for_status(response)

    def _explain(self, error: BaseException) -> ModelError:
        if isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__:
            error = error.__cause__
        denied = isinstance(error, errors.RepositoryNotFoundError)  # gated, or private for all that we know
        return (AccessError if denied else ModelError)(self._disk_trouble(error) or self._hub_trouble(error))

    def _hub_trouble(self, error: BaseException) -> str:
        name = self._name
        hub = self._api.endpoint.rpartition("@")[2]  # A mirror's URL may hold a password.
        detail = brief(error)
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
        return (
            f"Downloading {name} from {hub} failed ({detail}): try again, and check HF_ENDPOINT if it is set"
        )
