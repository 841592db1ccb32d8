"""`gpupool restore`: a pool from its backup."""

from pathlib import Path
from typing import Annotated

import typer

from gpupool.cli.backup import report
from gpupool.cli.options import AsJson
from gpupool.cli.server import DatabaseUrl, StateFolder


def restore(
    file: Annotated[Path, typer.Argument(help="From `gpupool backup`, on either kind of database.")],
    database_url: DatabaseUrl = None,
    as_json: AsJson = False,
    data_dir: StateFolder = None,
) -> None:
    """Put a backup into a new data folder or an empty database."""
    from gpupool.config.datadir import DataDir
    from gpupool.server import backup

    manifest = backup.restore(DataDir(data_dir), database_url, file.expanduser())
    report(
        manifest, "Restored. Start the server at its old address, and its workers will link again.", as_json
    )
