"""`gpupool revoke`: putting a worker out of the pool."""

from typing import Annotated

import typer

from gpupool.cli.connect import connect
from gpupool.cli.options import ApiKey, AsJson, DataFolder
from gpupool.errors import GpupoolError


def revoke(
    worker: Annotated[str, typer.Argument(help="Its id or its name, as `gpupool status` lists them.")],
    as_json: AsJson = False,
    api_key: ApiKey = None,
    data_dir: DataFolder = None,
) -> None:
    """Close a worker's link, and refuse it from now on."""
    from gpupool.cli.display import print_json
    from gpupool.cli.lifetime import say
    from gpupool.protocol.enrolment import WORKER_ID

    with connect(api_key, data_dir) as client:
        # A worker chooses its own name, so a name never outranks an id.
        ids = [worker] if WORKER_ID.fullmatch(worker) else []
        ids = ids or [each.id for each in client.workers() if worker in (each.id, each.name)]
        if not ids:
            raise GpupoolError(f"No worker has the id or name {worker!r:.100}. `gpupool status` lists them")
        if len(ids) > 1:
            raise GpupoolError(f"{len(ids)} workers have that name. Give one of their ids: {', '.join(ids)}")
        revoked = client.revoke_worker(ids[0])
    if as_json:
        print_json(revoked)
    else:
        say(f"Revoked {revoked.id}" + (f" ({revoked.name!r})." if revoked.name else "."))
