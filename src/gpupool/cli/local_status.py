"""`gpupool status --local`: what this machine's worker runs, or why it does not lend."""

from collections.abc import Iterator

import msgspec

from gpupool.cli.display import print_json
from gpupool.cli.placements import downloading
from gpupool.cli.terminal import inert
from gpupool.config.datadir import DataDir
from gpupool.hub.selection import spell_bytes
from gpupool.hub.storage import used_bytes
from gpupool.worker.control import LocalModel, LocalStatus, is_paused, request


def show(data: DataDir, as_json: bool) -> None:
    status, paused, disk = request(data, "status"), is_paused(data), used_bytes(data.path)
    cached = data.kv_cache_bytes()
    if as_json:
        report = {
            "running": status is not None,
            "paused": paused,
            "disk_bytes": disk,
            "kv_cache_bytes": cached,
        }
        print_json(report | (msgspec.to_builtins(status) or {}))
        return
    absent = f"none is running on {data.path}" + (". It will start paused" if paused else "")
    rows = list(_rows(status)) if status else [("Worker", absent)]
    prompts = f", {spell_bytes(cached)} of cached prompts" if cached else ""
    for label, text in (*rows, ("Disk", f"{spell_bytes(disk)} of downloaded models{prompts}")):
        print(inert(f"{label + ':':9}{' '.join(text.splitlines())}"))


def _rows(status: LocalStatus) -> Iterator[tuple[str, str]]:
    lending = status.lending
    yield (
        "Worker",
        f"{status.name} (process {status.pid}), {'' if status.linked else 'not '}linked to its server",
    )
    if lending.reason:
        yield "Lending", f"no: {lending.reason}"
    else:
        hours, minutes = divmod(round((lending.ends_in or 0) / 60), 60)
        yield "Lending", "yes" if lending.ends_in is None else f"yes, for another {hours} h {minutes} min"
        if status.resting:
            yield "Resting", status.resting
    for model in status.models:
        yield "Model", f"{model.status.names[0]}: {_state(model, lending=not lending.reason)}"
    running = sum(sum(model.tasks.values()) for model in status.models)
    yield "Tasks", f"{running:,} running, {status.tasks_finished:,} finished since it started"
    yield (
        "Traffic",
        f"{status.sent_bytes / 2**20:,.2f} MB sent, {status.received_bytes / 2**20:,.2f} MB received",
    )


def _state(model: LocalModel, lending: bool) -> str:
    status = model.status
    if status.download:
        return downloading(status.download) if lending else "its download waits until lending starts"
    if status.state == "ready" and status.info:
        tasks = ", ".join(f"{count} {lane}" for lane, count in model.tasks.items())
        held = f"layers {status.layers.start}:{status.layers.end} " if status.layers else ""
        return f"{held}loaded on {status.info.device}" + (f", running {tasks}" if tasks else "")
    return {"idle": "not loaded", "loading": "loading"}.get(status.state) or f"failed: {status.problem}"
