"""`gpupool transcribe`."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from enum import StrEnum
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from gpupool.cli.connect import connect
from gpupool.cli.options import ApiKey, DataFolder
from gpupool.cli.recordings import Recording, find_recordings
from gpupool.cli.terminal import inert, tell
from gpupool.errors import GpupoolError
from gpupool.host.installation import install_advice

if TYPE_CHECKING:
    from gpupool.cli.transcribing import Compress, Errand
    from gpupool.protocol.jobs import Job


class Format(StrEnum):
    TEXT = "text"
    SRT = "srt"
    VTT = "vtt"
    JSON = "json"


def transcribe(
    paths: Annotated[list[Path], typer.Argument(metavar="PATH...", help="Recordings, or folders of them.")],
    out: Annotated[Path, typer.Option("--out", "-o", metavar="DIR", help="Where the transcripts go.")],
    form: Annotated[Format, typer.Option("--format", case_sensitive=False)] = Format.SRT,
    model: Annotated[str | None, typer.Option(help="Default: the pool's only speech model.")] = None,
    language: Annotated[str | None, typer.Option(help="Such as de. Default: told by ear.")] = None,
    prompt: Annotated[str | None, typer.Option(help="Names and terms, spelt as they should be.")] = None,
    translate: Annotated[bool, typer.Option("--translate", help="Into English.")] = False,
    api_key: ApiKey = None,
    data_dir: DataFolder = None,
) -> None:
    """Write a transcript of each recording that has none yet. Run it again to go on after a stop."""
    from gpupool.cli.transcribing import Errand

    recordings = find_recordings(paths, out, ".txt" if form is Format.TEXT else f".{form}")
    if not recordings:
        raise GpupoolError("No sound or video file is there. Name a file outright if its suffix is unusual")
    try:
        out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise GpupoolError(f"Cannot make the folder {out}: {error.strerror}") from None
    given = {"model": model, "language": language, "prompt": prompt, "task": translate and "translate"}
    params = {name: value for name, value in given.items() if value}
    wanted = [recording for recording in recordings if not recording.done]
    failed: list[Recording] = []
    if wanted:
        with connect(api_key, data_dir) as client:
            try:
                _run([Errand(client, recording, params) for recording in wanted], form, failed)
            except KeyboardInterrupt:
                tell("What was uploaded goes on. Run the same command again to fetch it.")
                raise
    summary = f"{len(wanted) - len(failed)} transcribed, {len(recordings) - len(wanted)} already done"
    if failed:
        raise GpupoolError(f"{summary}, {len(failed)} failed. The same command tries those again")
    tell(f"{summary}.")


def _run(errands: Sequence["Errand"], form: Format, failed: list[Recording]) -> None:
    from gpupool.cli.progress import bar

    def show(doing: str, done: int, job: "Job | None" = None) -> None:
        reason = job.waiting_reason if job else None
        shown.show(f"{doing} {done + 1} of {len(errands)}", done, len(errands), reason)

    compress = _compressor()
    with bar() as shown:
        for done, errand in enumerate(errands):
            show("Uploading", done)
            with _alone(errand.recording, failed):
                errand.submit(compress)
        for done, errand in enumerate(errands):
            if errand.recording not in failed:
                with _alone(errand.recording, failed):
                    errand.collect(form, partial(show, "Transcribing", done))
                    print(inert(str(errand.recording.transcript)), flush=True)


@contextmanager
def _alone(recording: Recording, failed: list[Recording]) -> Iterator[None]:
    """A fault of one recording stops no other. One of the key, the model or the server stops them all."""
    from gpupool.client.errors import RefusedError, RequestError

    try:
        yield
    except (GpupoolError, OSError) as error:
        own = isinstance(error, RefusedError) and (error.status in (413, 429, 507) or error.param == "file")
        if isinstance(error, RequestError) and not own:
            raise
        tell(f"{recording.source}: {error}")
        failed.append(recording)


def _compressor() -> "Compress | None":
    if not (find_spec("av") and find_spec("numpy")):
        tell(f"Recordings are uploaded as they are. To compress them first, {install_advice('av', 'numpy')}.")
        return None
    from gpupool.engines.speech.compress import compressed

    return compressed
