"""Takes a backup: the database at one moment, the contents of the files that it names, and the identity."""

from collections.abc import Iterator
from datetime import UTC, datetime
from functools import partial
from importlib.metadata import version
from pathlib import Path

from sqlalchemy import Connection, Table, select

from gpupool.config.datadir import DataDir
from gpupool.server.backup import archive
from gpupool.server.backup.access import opened, refusal, tables_of, transaction
from gpupool.server.backup.archive import IDENTITY, BackupError, Manifest, Writer
from gpupool.server.batches.database_blobs import PART_BYTES, parts
from gpupool.server.batches.tables import blob_parts
from gpupool.server.store import migrations
from gpupool.server.store.place import FILES_FOLDER, existing_url
from gpupool.server.store.schema import pool_secrets

_ROWS_AT_ONCE = 32  # one may hold a whole request or result


def back_up(data: DataDir, database_url: str | None, path: Path) -> Manifest:
    """Servers may run meanwhile."""
    with opened(existing_url(data, database_url)) as engine, archive.writing(path) as writer:
        kept: set[str] = set()
        missed: set[str] = set()
        while True:
            with transaction(engine, writes=False) as connection:
                if problem := migrations.obstacle(connection):
                    raise refusal(engine, problem)
                if (revision := max(migrations.applied(connection), default=None)) is None:
                    raise refusal(engine, "it is empty. Name the pool's with --database-url")
                moment = _Moment(connection, data)
                named = moment.files()
                kept.update(name for name in named - kept if moment.keep_file(name, writer))
                # A folder is outside the transaction. So a missing file may just have been deleted, and a
                # later moment will not name it. One that is named and missing twice is lost.
                if named - kept <= missed:
                    return moment.finish(writer, revision, sorted(named & kept), sorted(named - kept))
                missed |= named - kept


class _Moment:
    def __init__(self, connection: Connection, data: DataDir) -> None:
        self._connection = connection
        self._data = data
        self._at = datetime.now(UTC)
        self._tables: dict[str, Table] = tables_of(connection)
        # What these two hold is kept in the form that suits a folder too.
        self._has_blobs = self._tables.pop(blob_parts.name, None) is not None
        self._has_secrets = self._tables.pop(pool_secrets.name, None) is not None

    def files(self) -> set[str]:
        table = self._tables.get("files")
        return set() if table is None else set(self._connection.scalars(select(table.c.id)))

    def keep_file(self, name: str, writer: Writer) -> bool:
        """False if its contents are not there."""
        stored = select(blob_parts.c.name).filter_by(name=name, start=0)
        if self._has_blobs and self._connection.scalar(stored):
            writer.add(f"files/{name}", parts(self._connection, name))
            return True
        path = self._data.path / FILES_FOLDER / name
        try:
            file = path.open("rb")
        except FileNotFoundError:
            return False
        except OSError as error:
            raise BackupError(
                f"Cannot read {path}: {error.strerror}. Run this as the server's user"
            ) from None
        with file:
            writer.add(f"files/{name}", iter(partial(file.read, PART_BYTES), b""))
        return True

    def finish(self, writer: Writer, revision: str, files: list[str], lost: list[str]) -> Manifest:
        identity = self._identity()
        for name, text in identity.items():
            writer.add(f"identity/{name}", [text.encode()])
        tables = {
            name: writer.add_table(name, [*map(str, table.columns.keys())], self._rows(table))
            for name, table in self._tables.items()
        }
        manifest = Manifest(version("gpupool"), revision, self._at, tables, files, lost, [*identity])
        writer.finish(manifest)
        return manifest

    def _rows(self, table: Table) -> Iterator[tuple[object, ...]]:
        query = select(table).execution_options(yield_per=_ROWS_AT_ONCE)
        with self._connection.execute(query) as rows:
            yield from map(tuple, rows)

    def _identity(self) -> dict[str, str]:
        """As a server finds it: the database's outranks the folder's."""
        found = {name: self._data.read(name) for name in IDENTITY}
        if self._has_secrets:
            found.update(map(tuple, self._connection.execute(select(*pool_secrets.c["name", "text"]))))
        return {name: found[name] for name in IDENTITY if found[name]}
