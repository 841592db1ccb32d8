"""A model that is a folder on the pool's server: what the server lists, and how a worker fetches it."""

import ssl
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import httpx2

from gpupool.errors import ModelError
from gpupool.hub.identity import file_digest, name_weights
from gpupool.hub.remote import Remote
from gpupool.hub.selection import Wanted, list_folder
from gpupool.hub.snapshot import Snapshot
from gpupool.hub.source import brief
from gpupool.hub.storage import Storage, served_home
from gpupool.hub.transfer import Progress, Span
from gpupool.modelspec.model_types import ModelType

_ANSWER_SECONDS = 120  # the server reads a span before it gives its checksum


class SharedFile(NamedTuple):
    name: str  # its path in the folder, with forward slashes
    size: int
    sha256: str


class Served(NamedTuple):
    """`url/SHA256` gives a file or a range of it, and `url/SHA256/digest?start=&end=` a range's checksum."""

    url: str
    files: Sequence[SharedFile]
    headers: Mapping[str, str]
    verify: ssl.SSLContext | bool = True
    proxied: bool = True  # False: the proxy variables are ignored

    @classmethod
    def ask(
        cls, url: str, headers: Mapping[str, str], verify: ssl.SSLContext | bool = True, proxied: bool = True
    ) -> "Served":
        """With the files that `url/manifest` lists."""
        served = cls(url, (), headers, verify, proxied)
        try:
            with served.client() as client:
                listed = client.get("manifest").raise_for_status().json()
            return served._replace(files=[SharedFile(**file) for file in listed])
        except (httpx2.HTTPError, ValueError, TypeError) as error:
            raise _failure("the list of a model's files", error) from error

    def client(self) -> httpx2.Client:
        return httpx2.Client(
            base_url=self.url,
            headers=dict(self.headers),
            verify=self.verify,
            timeout=_ANSWER_SECONDS,
            trust_env=self.proxied,
        )


def share_folder(folder: Path, kind: ModelType = "llm") -> list[SharedFile]:
    """The files that a worker needs: never pickled weights, and no code. The first call reads them all."""
    asked: list[str] = []  # the indexes, which a worker has to read too

    def get(file: str) -> Path:
        asked.append(file)
        return folder / file

    try:
        listing = list_folder(folder)
        files = Wanted(str(folder), kind=kind).files(listing, get)
        return [
            SharedFile(file, listing[file], file_digest(folder / file)) for file in sorted({*files, *asked})
        ]
    except OSError as error:
        raise ModelError(
            f"Cannot read {folder}: {error.strerror}. Check the path and its permissions"
        ) from None


class ServedFolder(Remote):
    def __init__(
        self,
        wanted: Wanted,
        served: Served,
        cache_dir: Path | None,
        storage: Storage | None,
        progress: Progress | None,
    ) -> None:
        super().__init__(wanted, cache_dir, storage, progress)
        self._served = served

    def _local(self) -> Snapshot:
        digests = {file.name: file.sha256 for file in self._served.files}
        version = name_weights(f"{name}\0{digest}" for name, digest in sorted(digests.items()))
        folder = self._cache / served_home(self._name) / "snapshots" / version
        return Snapshot(folder, {file.name: file.size for file in self._served.files}, digests, None)

    def _connect(self) -> Snapshot:
        snapshot = self._local()
        snapshot.folder.mkdir(parents=True, exist_ok=True)
        return snapshot

    @contextmanager
    def _request(self, snapshot: Snapshot, file: str, headers: dict[str, str]) -> Iterator[httpx2.Response]:
        with (
            self._served.client() as client,
            client.stream("GET", snapshot.digests[file], headers=headers) as response,
        ):
            yield response

    def _digest(self, snapshot: Snapshot, span: Span) -> str:
        if known := super()._digest(snapshot, span):
            return known
        with self._served.client() as client:
            asked = {"start": span.start, "end": span.end}
            return client.get(f"{snapshot.digests[span.file]}/digest", params=asked).raise_for_status().text

    def _explain(self, error: BaseException) -> ModelError:
        trouble = self._disk_trouble(error)
        return ModelError(trouble) if trouble else _failure(self._name, error)


def _failure(what: str, error: BaseException) -> ModelError:
    cause = brief(error)
    if isinstance(error, httpx2.HTTPStatusError):
        cause = f"it answered {error.response.status_code} {error.response.reason_phrase}"
    return ModelError(
        f"Fetching {what} from the server failed ({cause}): "
        "check the connection, and add the model again if its folder has changed"
    )
