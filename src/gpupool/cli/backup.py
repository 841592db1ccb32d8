"""`gpupool backup`, and how it and its two relatives report."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from gpupool.cli.options import AsJson
from gpupool.cli.server import DatabaseUrl, StateFolder
from gpupool.errors import GpupoolError

if TYPE_CHECKING:
    from gpupool.server.backup import Manifest


def backup(
    file: Annotated[Path, typer.Argument(help="The file to write. It will hold the pool's secrets.")],
    database_url: DatabaseUrl = None,
    as_json: AsJson = False,
    data_dir: StateFolder = None,
) -> None:
    """Save a pool to one file. Its servers may keep running."""
    from gpupool.config.datadir import DataDir
    from gpupool.server.backup import back_up

    manifest = back_up(DataDir(data_dir), database_url, file.expanduser())
    report(manifest, f"Saved to {manifest.saved_as(file)}.", as_json)
    if manifest.lost_files:
        raise GpupoolError("The backup holds all but those contents. Check that --data-dir is the server's")


def report(manifest: "Manifest", done: str, as_json: bool) -> None:
    from gpupool.cli.display import print_fields, print_json
    from gpupool.cli.terminal import inert, tell

    rows = {name: entry.rows for name, entry in manifest.tables.items()}
    files, lost = len(manifest.files), manifest.lost_files
    if as_json:
        print_json({"taken_at": manifest.taken_at, "rows": rows, "files": files, "lost_files": lost})
    else:
        counts = {name.title(): rows.get(name, 0) for name in ("workers", "jobs", "batches")}
        print_fields({"As of": manifest.taken_at, "Keys": rows.get("api_keys", 0), **counts, "Files": files})
        print(inert(done))
    if lost:
        more = f" and {len(lost) - 5:,} more" if len(lost) > 5 else ""
        tell(f"The pool had already lost the contents of {', '.join(lost[:5])}{more}.")
