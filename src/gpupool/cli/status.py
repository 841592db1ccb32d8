"""`gpupool status`."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated

import typer

from gpupool.cli.connect import connect
from gpupool.cli.display import cell, print_json, print_table
from gpupool.cli.options import ApiKey, AsJson, DataFolder
from gpupool.cli.placements import downloading, print_placement
from gpupool.cli.times import about
from gpupool.errors import GpupoolError

if TYPE_CHECKING:
    from gpupool.protocol.pool import LaneCounts, RegionQueue, WorkerView

Row = dict[str, object]


def status(
    local: Annotated[
        bool, typer.Option("--local", help="Show this machine's worker instead. It needs no key.")
    ] = False,
    as_json: AsJson = False,
    api_key: ApiKey = None,
    data_dir: DataFolder = None,
) -> None:
    """Show the pool's workers, its models with their rings and downloads, and the queue."""
    from gpupool.config import ConfigError
    from gpupool.config.datadir import DataDir
    from gpupool.worker.identity import read_identity

    if local:
        from gpupool.cli.local_status import show

        show(DataDir(data_dir), as_json)
        return
    try:
        client = connect(api_key, data_dir)
    except ConfigError as error:
        if read_identity(DataDir(data_dir)):
            raise GpupoolError(f"{error}. For this machine's worker, run `gpupool status --local`") from None
        raise
    with client:
        workers, queue, placed = client.workers(), client.queue(), client.pool_models()
    if as_json:
        print_json({"url": client.url, "workers": workers, "queue": queue, "models": placed})
        return
    lending = sum(worker.status == "online" for worker in workers)
    summary = f"{lending} of {len(workers)} lending" if workers else "none. `gpupool invite` adds one"
    print(cell(f"Workers at {client.url}: {summary}."))
    busy = [region for region in queue if _counts(region.running) or _counts(region.waiting)]
    below = {(part.worker_id, model.model) for model in placed for part in model.parts}
    models = [row for worker in workers for row in _models(worker, below)]
    for rows in ([*map(_worker, workers)], models, [*map(_queue, busy)]):
        if rows:
            print()
            print_table(rows)
    for model in placed:
        print()
        print_placement(model)


def _worker(worker: "WorkerView") -> Row:
    machine = worker.hardware
    cards = [f"{name} ({memory / 2**30:.0f} GB)" for name, memory in machine.cards] if machine else []
    return {
        "worker": worker.name,
        "id": worker.id,
        "status": worker.status + (", guest" if worker.guest else ""),
        "region": worker.region,
        "tasks": worker.running_tasks,
        "limit": worker.seats,
        "hardware": cards or (machine and f"{machine.cores} cores, {machine.ram_bytes / 2**30:.0f} GB"),
        "why not lending": worker.reason,
    }


def _models(worker: "WorkerView", below: set[tuple[str, str]]) -> Iterator[Row]:
    """`below` are the workers' ids and models whose states the placements show."""

    def row(model: str, state: str) -> Row:
        return {"model": model, "worker": worker.name, "context": None, "tokens/s": None, "state": state}

    for engine in worker.engines:
        spill = f", {engine.spilled_bytes / 2**30:.1f} GB of it in RAM" if engine.spilled_bytes else ""
        name = f"{engine.model} ({engine.alias})" if engine.alias else engine.model
        speed = engine.tokens_per_second and f"{engine.tokens_per_second:.1f}"
        held = f"layers {engine.layers.start}:{engine.layers.end} " if engine.layers else ""
        state = f"{held}loaded on {engine.device}, {engine.kernels} kernels{spill}"
        yield row(name, state) | {"context": engine.context, "tokens/s": speed}
    waiting = dict.fromkeys(worker.idle_models, "not loaded") | dict.fromkeys(
        worker.loading_models, "loading"
    )
    waiting |= {model: downloading(download) for model, download in worker.downloads.items()}
    yield from (row(model, state) for model, state in waiting.items() if (worker.id, model) not in below)
    yield from (row(failed.model, f"failed: {failed.problem}") for failed in worker.failed_models)


def _queue(region: "RegionQueue") -> Row:
    return {
        "queue": region.region or "any region",
        "running": _counts(region.running),
        "waiting": _counts(region.waiting),
        "longest wait": about(region.longest_wait_seconds) if region.longest_wait_seconds else None,
    }


def _counts(lanes: "LaneCounts") -> list[str]:
    named = {"live": lanes.live, "job": lanes.job, "batch": lanes.batch}
    return [f"{count:,} {lane}" for lane, count in named.items() if count]
