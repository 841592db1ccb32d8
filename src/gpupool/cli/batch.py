"""`gpupool batch`."""

from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from gpupool.cli.connect import connect
from gpupool.cli.display import cell, print_fields, print_json, print_table
from gpupool.cli.options import ApiKey, AsJson, DataFolder, Timeout, Wait, group
from gpupool.cli.terminal import tell
from gpupool.cli.times import about
from gpupool.errors import GpupoolError

if TYPE_CHECKING:
    from gpupool.client import Batch, Client

batch = group("Run a file of requests on the pool's spare room.")

BatchId = Annotated[str, typer.Argument(metavar="ID", help="From `gpupool batch submit` or `list`.")]


@batch.command()
def submit(
    file: Annotated[Path, typer.Argument(help="JSON lines, each with custom_id, method, url and body.")],
    wait: Wait = False,
    timeout: Timeout = None,
    as_json: AsJson = False,
    api_key: ApiKey = None,
    data_dir: DataFolder = None,
) -> None:
    """Upload a file in OpenAI's batch format, queue its lines, and print the batch's id."""
    from gpupool.cli.progress import bar

    def uploading(sent: int, size: int) -> None:
        doing = f"Uploading, {sent / 2**20:.1f} of {size / 2**20:.1f} MiB"
        shown.show(doing if sent < size else "Checking the lines", sent, size)

    with connect(api_key, data_dir) as client:
        with bar(lines=False) as shown:
            queued = client.submit_batch(file, progress=uploading)
        if not as_json:
            print(cell(queued.id), flush=True)
        if wait or timeout is not None:
            _follow(client, queued.id, timeout, as_json)
        elif as_json:
            print_json(queued)
        else:
            lines = _lines(queued.request_counts.total)
            tell(f"Queued {lines}. Follow with `gpupool batch show {queued.id} --wait`.")


@batch.command()
def show(
    batch_id: BatchId,
    wait: Wait = False,
    timeout: Timeout = None,
    as_json: AsJson = False,
    api_key: ApiKey = None,
    data_dir: DataFolder = None,
) -> None:
    """Show a batch's progress, when it should end, and why it waits."""
    with connect(api_key, data_dir) as client:
        _report(client, client.get_batch(batch_id), wait, timeout, as_json)


@batch.command("list")
def list_batches(as_json: AsJson = False, api_key: ApiKey = None, data_dir: DataFolder = None) -> None:
    """List this key's batches, newest first."""
    with connect(api_key, data_dir) as client:
        batches = client.batches()
    if as_json:
        print_json(batches)
    elif not batches:
        print("This key has no batches.")
    else:
        print_table(
            {"id": each.id, "status": each.status, "created": _created(each), "progress": _progress(each)}
            for each in batches
        )


@batch.command()
def results(
    batch_id: BatchId,
    out: Annotated[Path | None, typer.Option("--out", "-o", help="Write them to this file.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="One JSON array, not a line for each.")] = False,
    api_key: ApiKey = None,
    data_dir: DataFolder = None,
) -> None:
    """Print a JSON line for each line that has ended so far, in the order of the file."""
    import msgspec

    with connect(api_key, data_dir) as client:
        total = client.get_batch(batch_id).request_counts.total
        lines = client.batch_results(batch_id)
    if out:
        encoder = msgspec.json.Encoder()
        try:
            out.write_bytes(encoder.encode(lines) if as_json else encoder.encode_lines(lines))
        except OSError as error:
            raise GpupoolError(f"Cannot write {out}: {error.strerror}") from None
    elif as_json:
        print_json(lines)
    else:
        for line in lines:
            print_json(line, indent=None)
    unanswered = sum(line.error is not None for line in lines)
    if out or unanswered or len(lines) < total:
        errors = f", {unanswered:,} with an error" if unanswered else ""
        tell(f"Results for {len(lines):,} of {_lines(total)}{errors}.")


@batch.command()
def retry(
    batch_id: BatchId,
    wait: Wait = False,
    timeout: Timeout = None,
    as_json: AsJson = False,
    api_key: ApiKey = None,
    data_dir: DataFolder = None,
) -> None:
    """Queue a batch's failed and cancelled lines again."""
    with connect(api_key, data_dir) as client:
        _report(client, client.retry_batch(batch_id), wait, timeout, as_json)


@batch.command()
def cancel(
    batch_id: BatchId, as_json: AsJson = False, api_key: ApiKey = None, data_dir: DataFolder = None
) -> None:
    """Stop a batch. The lines that have ended keep their results."""
    with connect(api_key, data_dir) as client:
        _report(client, client.cancel_batch(batch_id), False, None, as_json)


def _report(client: "Client", found: "Batch", wait: bool, timeout: float | None, as_json: bool) -> None:
    if wait or timeout is not None:
        _follow(client, found.id, timeout, as_json)
    elif as_json:
        print_json(found)
    else:
        print_fields(
            {
                "Batch": found.id,
                "Status": found.status,
                "Progress": _progress(found),
                "Waiting": found.gpupool.waiting_reason,
                "Model": found.model,
                "Created": _created(found),
            }
        )
        for error in found.errors.data if found.errors else ():
            print(cell(error.message))


def _follow(client: "Client", batch_id: str, timeout: float | None, as_json: bool) -> None:
    """Fails unless every line gets an answer."""
    from gpupool.cli.progress import following

    def update(now: "Batch") -> None:
        counts = now.request_counts
        if not now.ended:
            bar.show(
                _progress(now), counts.completed + counts.failed, counts.total, now.gpupool.waiting_reason
            )

    with following("batch", batch_id) as bar:
        ended = client.wait_batch(batch_id, timeout=timeout, progress=update)
    if as_json:
        print_json(ended)
    if ended.status == "failed":
        raise GpupoolError(f"The batch was not started: `gpupool batch show {batch_id}` says why")
    summary = f"{_progress(ended)}. `gpupool batch results {batch_id}` prints them"
    if ended.request_counts.completed < ended.request_counts.total:
        raise GpupoolError(f"{summary}, and `gpupool batch retry {batch_id}` runs the rest again")
    tell(f"{summary}.")


def _progress(found: "Batch") -> str:
    counts, more = found.request_counts, found.gpupool
    if found.status == "failed":
        return "not started, because of faults in its file"
    others = {"failed": counts.failed, "cancelled": more.cancelled, "running": more.running}
    parts = [f"{counts.completed:,} of {_lines(counts.total)} answered"]
    parts += [f"{count:,} {name}" for name, count in others.items() if count]
    if more.estimated_seconds_left is not None and not found.ended:
        parts.append(f"{about(more.estimated_seconds_left)} left")
    return ", ".join(parts)


def _lines(count: int) -> str:
    return "1 line" if count == 1 else f"{count:,} lines"


def _created(found: "Batch") -> datetime:
    return datetime.fromtimestamp(found.created_at, UTC)
