"""`gpupool job`."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from gpupool.cli.connect import connect
from gpupool.cli.display import cell, print_fields, print_json, print_table
from gpupool.cli.options import ApiKey, AsJson, DataFolder, Timeout, Wait, group
from gpupool.cli.terminal import inert, tell
from gpupool.cli.times import about
from gpupool.errors import GpupoolError

if TYPE_CHECKING:
    from gpupool.client import Client, Job

job = group("Queue work that outlives restarts, and collect its result.")

_PROMPT_PARAMS = {
    "vision": "question",
    "image_gen": "prompt",
    "whisper": "prompt",
    "embedding": "texts",
    "rerank": "query",
}

JobId = Annotated[str, typer.Argument(metavar="ID", help="From `gpupool job submit` or `gpupool job list`.")]


@job.command()
def submit(
    prompt: Annotated[list[str] | None, typer.Argument(help="The message, prompt or query.")] = None,
    job_type: Annotated[str, typer.Option("--type", help="The type of job.")] = "llm",
    params: Annotated[
        str | None, typer.Option(help="Its params as a JSON object, or @FILE. Flags outrank them.")
    ] = None,
    model: Annotated[str | None, typer.Option(help="Needed if several serve the type.")] = None,
    system: Annotated[str | None, typer.Option(help="A system prompt.")] = None,
    max_tokens: Annotated[int | None, typer.Option(help="The longest answer.")] = None,
    temperature: Annotated[float | None, typer.Option(help="0 always takes the likeliest token.")] = None,
    priority: Annotated[int | None, typer.Option(help="Higher goes first. Default: 0.")] = None,
    region: Annotated[str | None, typer.Option(help="Prefer this region's workers.")] = None,
    cross_region: Annotated[bool, typer.Option(help="Whether another region may take it.")] = True,
    timeout_seconds: Annotated[
        float | None, typer.Option(metavar="SECONDS", help="Fail it if a run takes longer. Default: 300.")
    ] = None,
    idempotency_key: Annotated[
        str | None, typer.Option(help="Submitting again with the same one makes no second job.")
    ] = None,
    wait: Wait = False,
    timeout: Timeout = None,
    as_json: AsJson = False,
    api_key: ApiKey = None,
    data_dir: DataFolder = None,
) -> None:
    """Queue a job and print its id, or with --wait its answer."""
    flags = {"model": model, "max_tokens": max_tokens, "temperature": temperature}
    given = _read_params(params) | {name: value for name, value in flags.items() if value is not None}
    text = " ".join(prompt or ()).strip()
    if text and not system and job_type in _PROMPT_PARAMS:
        given[_PROMPT_PARAMS[job_type]] = text
    elif text:
        opening = [{"role": "system", "content": system}] if system else []
        given["messages"] = [*opening, {"role": "user", "content": text}]
    elif params is None or system:
        raise GpupoolError('The prompt is missing: try gpupool job submit "Hello", or give only --params')

    with connect(api_key, data_dir) as client:
        queued = client.submit(
            job_type,
            given,
            priority=priority,
            region=region,
            allow_cross_region=cross_region,
            timeout_seconds=timeout_seconds,
            idempotency_key=idempotency_key,
        )
        if wait or timeout is not None:
            _follow(client, queued.job_id, timeout, as_json)
        elif as_json:
            print_json(queued)
        else:
            print(cell(queued.job_id), flush=True)
            if queued.waiting_reason:
                tell(f"It waits. {queued.waiting_reason}")


@job.command()
def show(
    job_id: JobId,
    wait: Wait = False,
    timeout: Timeout = None,
    as_json: AsJson = False,
    api_key: ApiKey = None,
    data_dir: DataFolder = None,
) -> None:
    """Show a job: why it waits, or its result."""
    with connect(api_key, data_dir) as client:
        found = client.get(job_id)
        if wait or timeout is not None:
            _follow(client, job_id, timeout, as_json)
            return
    if as_json:
        print_json(found)
        return
    print_fields(
        {
            "Job": found.job_id,
            "Status": _standing(found),
            "Waiting": found.waiting_reason,
            "Error": found.error and found.error.message,
            "Model": found.model,
            "Worker": found.worker_id,
            "Region": found.region,
            "Created": found.created_at,
            "Started": found.started_at,
            "Ended": found.completed_at,
        }
    )
    if found.result is not None:
        print()
        _print_result(found.result)


@job.command("list")
def list_jobs(
    limit: Annotated[int, typer.Option(min=1, metavar="N", help="How many.")] = 20,
    as_json: AsJson = False,
    api_key: ApiKey = None,
    data_dir: DataFolder = None,
) -> None:
    """List this key's newest jobs."""
    with connect(api_key, data_dir) as client:
        jobs = client.jobs(limit=limit)
    if as_json:
        print_json(jobs)
    elif not jobs:
        print("This key has no jobs.")
    else:
        print_table(
            {"id": each.job_id, "status": each.status, "created": each.created_at, "model": each.model}
            for each in jobs
        )


@job.command()
def cancel(
    job_id: JobId,
    purge: Annotated[
        bool, typer.Option("--purge", help="Also erase it, with its prompt and result.")
    ] = False,
    as_json: AsJson = False,
    api_key: ApiKey = None,
    data_dir: DataFolder = None,
) -> None:
    """Cancel a job that has not ended."""
    with connect(api_key, data_dir) as client:
        ended = client.cancel(job_id, purge=purge)
    if as_json:
        print_json(ended)
    elif purge or ended.status == "cancelled":
        print(cell(f"{'Erased' if purge else 'Cancelled'} {ended.job_id}."))
    else:
        print(cell(f"{ended.job_id} had already {ended.status}."))


def _read_params(text: str | None) -> dict[str, Any]:
    if text is None:
        return {}
    try:
        params = json.loads(Path(text[1:]).read_bytes() if text.startswith("@") else text)
    except OSError as error:
        raise GpupoolError(f"Cannot read {text[1:]}: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise GpupoolError(f"--params is not JSON ({error}): correct it, or name a file as @FILE") from None
    if not isinstance(params, dict):
        raise GpupoolError('--params is not a JSON object: write it like {"seed": 1}')
    return params


def _follow(client: "Client", job_id: str, timeout: float | None, as_json: bool) -> None:
    from gpupool.cli.progress import following
    from gpupool.client.jobs import result_of

    with following("job", job_id) as bar:
        ended = client.wait(
            job_id,
            timeout=timeout,
            progress=lambda now: bar.show(f"{job_id} is {_standing(now)}", reason=now.waiting_reason),
        )
    if as_json:
        print_json(ended)
    result = result_of(ended)
    if not as_json:
        _print_result(result)


def _standing(found: "Job") -> str:
    place, seconds = found.queue_position, found.estimated_wait_seconds
    parts = [found.status, place and f"number {place:,} in line", seconds and f"{about(seconds)} to wait"]
    return ", ".join(str(part) for part in parts if part)


def _print_result(result: dict[str, Any]) -> None:
    if isinstance(answer := result.get("response"), str):
        print(inert(answer), flush=True)
    else:
        print_json(result)
    if result.get("finish_reason") == "length":
        tell("[the answer reached the length limit]")
