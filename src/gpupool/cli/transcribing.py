"""Takes one recording to the pool as a job, and its transcript back. It can be stopped at any point."""

import tempfile
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path

import msgspec

from gpupool.cli.recordings import Recording
from gpupool.client import Client
from gpupool.client.errors import RefusedError
from gpupool.client.jobs import result_of
from gpupool.errors import GpupoolError
from gpupool.protocol.jobs import Job
from gpupool.protocol.speech import SpeechResult
from gpupool.protocol.subtitles import WRITERS

Compress = Callable[[Path, Path], Path]


class _Receipt(msgspec.Struct):
    """Lies beside a transcript that is still to come, so that a later run can fetch it."""

    job_id: str
    file_id: str
    asked: tuple[int, int, dict[str, str]]  # the recording's size and time, and the job's params


class Errand:
    def __init__(self, client: Client, recording: Recording, params: Mapping[str, str]) -> None:
        self.recording = recording
        self._client, self._params = client, dict(params)
        self._note = recording.transcript.with_name(f".{recording.transcript.name}.job")

    def submit(self, compress: Compress | None) -> None:
        """Unless an earlier run has."""
        client, source = self._client, self.recording.source
        stat = source.stat()
        asked = stat.st_size, stat.st_mtime_ns, self._params
        if earlier := self._earlier():
            self._receipt, job = earlier
            if self._receipt.asked == asked and job.status not in ("failed", "cancelled"):
                return
            client.cancel(job.job_id)
            self._tidy()
        self._note.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory() as scratch:
            upload = compress(source, Path(scratch, f"{source.stem:.50}.ogg")) if compress else source
            file = client.upload_file(upload, purpose="user_data")
        try:
            job = client.submit("whisper", {**self._params, "file_id": file.id})
        except RefusedError:
            client.delete_file(file.id)
            raise
        self._receipt = _Receipt(job.job_id, file.id, asked)
        self._note.write_bytes(msgspec.json.encode(self._receipt))

    def collect(self, form: str, progress: Callable[[Job], object]) -> None:
        """Waits for the job, and writes its transcript whole or not at all."""
        job = self._client.wait(self._receipt.job_id, progress=progress)
        try:
            result = msgspec.convert(result_of(job), SpeechResult)
        except GpupoolError:
            self._tidy()
            raise
        write = WRITERS.get(form)
        draft = self._note.with_suffix(".part")
        draft.write_bytes(write(result.segments).encode() if write else msgspec.json.encode(result) + b"\n")
        draft.replace(self.recording.transcript)
        self._tidy()

    def _earlier(self) -> tuple[_Receipt, Job] | None:
        try:
            receipt = msgspec.json.decode(self._note.read_bytes(), type=_Receipt)
            return receipt, self._client.get(receipt.job_id)
        except (FileNotFoundError, msgspec.DecodeError):
            return None
        except RefusedError as error:
            if error.status != 404:
                raise
            return None

    def _tidy(self) -> None:
        with suppress(RefusedError):  # someone has deleted it already
            self._client.delete_file(self._receipt.file_id)
        self._note.unlink(missing_ok=True)
