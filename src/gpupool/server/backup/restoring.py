"""Restores a backup into an empty database, whole or not at all."""

import re
import shutil
import tempfile
from contextlib import ExitStack
from pathlib import Path
from zipfile import BadZipFile

from sqlalchemy import Connection, Table, func, insert, inspect, select

from gpupool.config.datadir import DataDir
from gpupool.server.backup import archive
from gpupool.server.backup.access import opened, refusal, tables_of, transaction
from gpupool.server.backup.archive import IDENTITY, BackupError, Manifest, Reader
from gpupool.server.backup.taking import back_up
from gpupool.server.batches.blobs import FolderBlobs
from gpupool.server.batches.database_blobs import put
from gpupool.server.store import migrations
from gpupool.server.store.database import parse_url
from gpupool.server.store.place import FILES_FOLDER, note_database, own_url
from gpupool.server.store.schema import pool_secrets
from gpupool.server.store.slices import SLICE

_BYTES_AT_ONCE = 2**23
_BLOB_NAME = re.compile(r"file-[\w-]{1,200}", re.ASCII)
_TAKEN = (
    "it is not empty. Name a new database, or a new --data-dir. "
    "The old pool is never overwritten: move it away or drop it yourself"
)


def restore(data: DataDir, database_url: str | None, path: Path) -> Manifest:
    with data.claim("server"):
        return _restore(data, database_url, path)


def copy_database(data: DataDir, source_url: str | None, target_url: str) -> Manifest:
    """The source is only read. Its server must have stopped, or later writes would be left behind."""
    with data.claim("server"), tempfile.TemporaryDirectory(prefix="copy-", dir=data.path) as folder:
        with opened(target_url) as engine, transaction(engine, writes=False) as connection:
            _check_empty(connection)  # before the long part
        if lost := back_up(data, source_url, path := Path(folder) / "pool.zip").lost_files:
            raise BackupError(
                f"Nothing was copied: {data.path} lacks the contents of {lost[0]}. Give the server's "
                "--data-dir. If they are lost, `gpupool backup` and `gpupool restore` move the rest"
            )
        manifest = _restore(data, target_url, path)
        note_database(data, parse_url(target_url))
        return manifest


def _restore(data: DataDir, database_url: str | None, path: Path) -> Manifest:
    with archive.reading(path) as reader:
        manifest = reader.manifest
        if manifest.revision not in migrations.revisions():
            raise archive.newer_backup(path)
        if not all(map(_BLOB_NAME.fullmatch, manifest.files)) or not set(manifest.identity) <= set(IDENTITY):
            raise BadZipFile("it names a file that no server keeps")
        with opened(database_url or own_url(data)) as engine, ExitStack() as undo:
            with transaction(engine, writes=True) as connection:
                _check_empty(connection)
                _fill_tables(connection, reader)
                if engine.name == "postgresql":
                    _keep_in_database(connection, reader)
                else:
                    _keep_in_folder(data, reader, undo)
            undo.pop_all()
    return manifest


def _check_empty(connection: Connection) -> None:
    if inspect(connection).get_table_names():
        raise refusal(connection.engine, _TAKEN)
    if connection.dialect.name == "postgresql":
        from gpupool.server.store import postgres  # its driver is an extra

        if problem := postgres.obstacle(connection):
            raise refusal(connection.engine, problem)


def _fill_tables(connection: Connection, reader: Reader) -> None:
    """The rows go into the tables of their own release, and are then migrated as that release's would be."""
    migrations.upgrade(connection, reader.manifest.revision)
    tables = tables_of(connection)
    for name, entry in reader.manifest.tables.items():
        if name not in tables and not entry.rows:
            continue
        if name not in tables or set(entry.columns) != set(tables[name].columns.keys()):
            raise BadZipFile(f"its table {name} is not as gpupool makes it")
        _fill(connection, tables[name], reader)
    migrations.upgrade(connection)


def _fill(connection: Connection, table: Table, reader: Reader) -> None:
    rows, held = [], 0
    for row, size in reader.rows(table.name):
        rows.append(row)
        held += size
        if len(rows) == SLICE or held > _BYTES_AT_ONCE:
            connection.execute(insert(table), rows)
            rows, held = [], 0
    if rows:
        connection.execute(insert(table), rows)
    if connection.dialect.name == "postgresql" and (serial := table.autoincrement_column) is not None:
        counter = func.pg_get_serial_sequence(table.name, serial.name)
        connection.execute(select(func.setval(counter, func.max(serial))))  # or new rows would collide


def _identity(reader: Reader) -> dict[str, str]:
    def text(name: str) -> str:
        with reader.open(f"identity/{name}") as member:
            return member.read().decode(errors="replace")

    return {name: text(name) for name in reader.manifest.identity}


def _keep_in_database(connection: Connection, reader: Reader) -> None:
    for name in reader.manifest.files:
        with reader.open(f"files/{name}") as contents:
            put(connection, name, contents)
    for name, text in _identity(reader).items():
        connection.execute(insert(pool_secrets).values(name=name, text=text))


def _keep_in_folder(data: DataDir, reader: Reader, undo: ExitStack) -> None:
    """`undo` removes only what was not there before."""
    identity, folder = _identity(reader), data.path / FILES_FOLDER
    for name, text in identity.items():
        if not (found := data.read(name)):
            undo.callback(data.remove, name)
            data.write(name, text)
        elif found != text and name != "tls-cert.pem":  # which each server issues for its own address
            raise BackupError(f"{data.path / name} is another pool's. Move it away, or give a new --data-dir")
    blobs = FolderBlobs(folder)
    for name in reader.manifest.files:
        if not (folder / name).exists():
            undo.callback(blobs.remove, name)
        with reader.open(f"files/{name}") as contents, blobs.writing(name) as blob:
            shutil.copyfileobj(contents, blob)
