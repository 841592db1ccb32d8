"""Where a server keeps its state: in its data folder, unless it is given another database."""

import logging
from pathlib import Path

from sqlalchemy import URL

from gpupool.config.datadir import DataDir
from gpupool.server.store.database import DatabaseError, name_of, parse_url, sqlite_url

log = logging.getLogger(__name__)

DATABASE_FILE = "gpupool.db"
FILES_FOLDER = "files"

_NOTE = "database"  # names the one that the folder's server last ran on, if that was not its own


def own_url(data: DataDir) -> URL:
    return sqlite_url(data.path / DATABASE_FILE)


def note_database(data: DataDir, url: URL) -> None:
    if url == own_url(data):
        if elsewhere := data.read(_NOTE):
            log.warning("This server last ran on %s. With no --database-url, it now uses SQLite", elsewhere)
        data.remove(_NOTE)
    else:
        data.write(_NOTE, name_of(url))


def existing_url(data: DataDir, given: str | None) -> URL:
    """For a command that reads the pool. It is never the file that a move to PostgreSQL left behind."""
    if not given and (elsewhere := data.read(_NOTE)):
        raise DatabaseError(f"The server of {data.path} last ran on {elsewhere}. Give that database's URL")
    url = parse_url(given) if given else own_url(data)
    if url.get_backend_name() == "sqlite" and not Path(url.database or "").exists():
        raise DatabaseError(
            f"There is no database at {url.database}. Give the server's --data-dir, or its database's URL"
        )
    return url
