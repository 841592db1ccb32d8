"""`gpupool resume`: end a pause."""

from gpupool.cli.server import StateFolder
from gpupool.cli.terminal import inert


def resume(data_dir: StateFolder = None) -> None:
    """Lend this machine again after a pause. Its hours and other rules still hold."""
    from gpupool.config.datadir import DataDir
    from gpupool.worker.control import request

    data = DataDir(data_dir)
    status = request(data, "resume")
    if status is None:
        print(inert(f"Not paused, but no worker is running on {data.path}. `gpupool worker` starts one."))
    elif status.lending.reason:
        print(inert(f"Not paused, but not lending yet: {status.lending.reason}."))
    else:
        print("Lending again.")
