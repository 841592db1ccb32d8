"""The SDK's calls for files and batches."""

import io
import json
import uuid
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import cast, get_args

import msgspec

from gpupool.client.base import Base, PathLike
from gpupool.client.errors import BadBatchError
from gpupool.client.session import segment
from gpupool.client.waiting import Deadline, until_ended
from gpupool.errors import GpupoolError
from gpupool.protocol.batches import Batch, BatchRequest, Deleted, Endpoint, File, ResultLine

Sent = Callable[[int, int], object]  # the bytes sent so far, and the file's size

_FILES, _BATCHES = "/v1/files", "/v1/batches"
_CHECK_SECONDS = 600  # the server reads every line of a batch before it answers
_FIRST_LINE_BYTES = 2**25


class _Upload(io.FileIO):
    def __init__(self, path: Path, progress: Sent | None) -> None:
        try:
            if path.exists() and not path.is_file():  # A pipe has no size, and cannot be sent again.
                raise GpupoolError(f"{path} is not a file: name one")
            super().__init__(path)
            self._size = path.stat().st_size
        except OSError as error:
            raise GpupoolError(f"Cannot read {path}: {error.strerror}") from None
        self._progress = progress

    def read(self, size: int | None = -1, /) -> bytes:
        piece = super().read(size)
        if self._progress:
            self._progress(self.tell(), self._size)
        return piece


class BatchCalls(Base):
    async def upload_file(
        self, path: PathLike, *, purpose: str = "batch", progress: Sent | None = None
    ) -> File:
        """`progress` is given the bytes sent so far, and the file's size."""
        path = Path(path)
        with _Upload(path, progress) as content:
            file = path.name.encode(errors="replace").decode(), content
            form = {"purpose": purpose}
            return await self._server.request("POST", _FILES, File, form=form, file=file, repeatable=True)

    async def files(self) -> list[File]:
        return await self._server.pages(_FILES, File)

    async def file_content(self, file_id: str) -> bytes:
        return await self._server.request("GET", f"{_FILES}/{segment(file_id)}/content", bytes)

    async def delete_file(self, file_id: str) -> None:
        await self._server.request("DELETE", f"{_FILES}/{segment(file_id)}", Deleted)

    async def submit_batch(
        self,
        path: PathLike,
        *,
        endpoint: Endpoint | None = None,
        metadata: Mapping[str, str] | None = None,
        progress: Sent | None = None,
    ) -> Batch:
        """Upload a file of OpenAI's batch lines, and queue them. `endpoint` defaults to the first line's."""
        file = await self.upload_file(path, progress=progress)
        return await self.create_batch(file.id, endpoint=endpoint or _endpoint(Path(path)), metadata=metadata)

    async def create_batch(
        self,
        file_id: str,
        *,
        endpoint: Endpoint = "/v1/chat/completions",
        metadata: Mapping[str, str] | None = None,
        idempotency_key: str | None = None,
    ) -> Batch:
        """Queue the lines of an uploaded file. If any is bad, none runs, and `BadBatchError` says which."""
        batch = await self._server.request(
            "POST",
            _BATCHES,
            Batch,
            body=BatchRequest(file_id, endpoint, metadata=dict(metadata) if metadata else None),
            idempotency_key=idempotency_key or uuid.uuid4().hex,
            seconds=max(self._server.timeout, _CHECK_SECONDS),
        )
        if batch.errors and (errors := batch.errors.data):
            more = f" `gpupool batch show {batch.id}` lists more faults." if errors[1:] else ""
            raise BadBatchError(f"The batch was not started. {errors[0].message}{more}", errors)
        return batch

    async def batches(self) -> list[Batch]:
        """This key's batches, newest first."""
        return await self._server.pages(_BATCHES, Batch)

    async def get_batch(self, batch_id: str) -> Batch:
        return await self._server.request("GET", _path(batch_id), Batch)

    async def wait_batch(
        self,
        batch_id: str,
        *,
        timeout: float | None = None,  # noqa: ASYNC109
        progress: Callable[[Batch], object] | None = None,
    ) -> Batch:
        """The batch once it has ended, in any way. `progress` sees it about once a second until then."""
        server, path, deadline = self._server, _path(batch_id), Deadline(timeout)

        async def look() -> Batch:
            return await server.request(
                "GET", path, Batch, seconds=deadline.allow(server.timeout), retry=False
            )

        return await until_ended(server.wire, batch_id, look, deadline, progress)

    async def batch_results(self, batch_id: str) -> list[ResultLine]:
        """The lines that have ended so far, in the order of the file. Each has a `response` or an `error`."""
        content = await self._server.request("GET", f"{_path(batch_id)}/results", bytes)
        try:
            return msgspec.json.Decoder(ResultLine).decode_lines(content)
        except msgspec.DecodeError as error:
            raise self._server.foreign(error) from None

    async def retry_batch(self, batch_id: str) -> Batch:
        """Queue its failed and cancelled lines again."""
        return await self._server.request("POST", f"{_path(batch_id)}/retry", Batch, repeatable=True)

    async def cancel_batch(self, batch_id: str) -> Batch:
        """The lines that have ended keep their results."""
        return await self._server.request("POST", f"{_path(batch_id)}/cancel", Batch, repeatable=True)

    async def delete_batch(self, batch_id: str) -> None:
        """Erase a batch that has ended. Its files stay."""
        await self._server.request("DELETE", _path(batch_id), Deleted)


def _path(batch_id: str) -> str:
    return f"{_BATCHES}/{segment(batch_id)}"


def _endpoint(path: Path) -> Endpoint:
    """What is wrong with a first line that cannot be read here is left for the server to say."""
    with suppress(ValueError, RecursionError), path.open("rb") as file:
        match json.loads(file.read(_FIRST_LINE_BYTES).lstrip().partition(b"\n")[0]):
            case {"url": url} if url in get_args(Endpoint):
                return cast("Endpoint", url)
    return "/v1/chat/completions"
