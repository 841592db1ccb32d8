"""`gpupool pause`: take this machine back from its pool."""

from gpupool.cli.server import StateFolder
from gpupool.cli.terminal import inert
from gpupool.errors import GpupoolError


def pause(data_dir: StateFolder = None) -> None:
    """Stop lending this machine, and free its memory. It stays paused after a restart."""
    from gpupool.config.datadir import DataDir
    from gpupool.worker.control import request

    data = DataDir(data_dir)
    status = request(data, "pause")
    if status is None:
        print(inert(f"No worker is running on {data.path}. One that starts there will be paused."))
    elif status.processes:
        raise GpupoolError(
            "The machine is paused, but an engine that was killed has not exited, so it may still hold "
            "memory. Check the card's driver."
        )
    else:
        print("Paused: the memory is free. `gpupool resume` lends this machine again.")
