"""Where a server keeps its state: in its data folder, unless it is given another database."""

from pathlib import Path

from sqlalchemy import URL

from gpupool.config.datadir import DataDir
from gpupool.server.store.database import DatabaseError, name_of, parse_url, sqlite_url

DATABASE_FILE = "gpupool.db"
FILES_FOLDER = "files"

_NOTE = "database"  # names the one that holds the folder's pool, if that is not its own


def own_url(data: DataDir) -> URL:
    return sqlite_url(data.path / DATABASE_FILE)


def default_url(data: DataDir) -> URL:
    """For a server that is given none. In a file that a move left behind, revoked keys would work again."""
    url, elsewhere = own_url(data), data.read(_NOTE)
    if elsewhere.startswith("postgresql:") and Path(url.database or "").exists():
        raise DatabaseError(
            f"The pool of {data.path} has moved to {elsewhere}. Give that as --database-url, "
            f"or sqlite:///{url.database} to go back to the pool as it was before"
        )
    return url


def note_database(data: DataDir, url: URL) -> None:
    if url == own_url(data):
        data.remove(_NOTE)
    else:
        data.write(_NOTE, name_of(url))


def existing_url(data: DataDir, given: str | None) -> URL:
    """For a command that reads the pool. It is never the file that a move to PostgreSQL left behind."""
    if not given and (elsewhere := data.read(_NOTE)):
        raise DatabaseError(f"The pool of {data.path} is in {elsewhere}. Give that database's URL")
    url = parse_url(given) if given else own_url(data)
    if url.get_backend_name() == "sqlite" and not Path(url.database or "").exists():
        raise DatabaseError(
            f"There is no database at {url.database}. Give the server's --data-dir, or its database's URL"
        )
    return url
