"""`gpupool copy-database`: moving a pool from SQLite to PostgreSQL, or back."""

from typing import Annotated

import typer

from gpupool.cli.backup import report
from gpupool.cli.options import AsJson
from gpupool.cli.server import StateFolder


def copy_database(
    target: Annotated[
        str,
        typer.Option("--to", metavar="URL", help="An empty database: postgresql://USER:PASSWORD@HOST/NAME"),
    ],
    source: Annotated[
        str | None, typer.Option("--from", metavar="URL", help="Default: the SQLite file in the data folder.")
    ] = None,
    as_json: AsJson = False,
    data_dir: StateFolder = None,
) -> None:
    """Copy a stopped pool to another database, such as PostgreSQL."""
    from gpupool.config.datadir import DataDir
    from gpupool.server import backup

    manifest = backup.copy_database(DataDir(data_dir), source, target)
    report(manifest, "Copied. From now on, give the server that URL as --database-url.", as_json)
