"""Opening an SQLite database, and refusing a file or a URL that will not do."""

import sqlite3
import stat
import sys
from contextlib import closing

import pytest
from sqlalchemy import func, select, text

from gpupool.protocol.events import TaskError
from gpupool.server import audit
from gpupool.server.store import migrations, schema
from gpupool.server.store.database import DatabaseError, open_database, sqlite_url


@pytest.fixture
def path(tmp_path):
    return tmp_path / "state" / "pool.db"


@pytest.fixture
async def db(path):
    async with open_database(sqlite_url(path), patience=0.05) as db:
        yield db


def note(connection, subject="it"):
    audit.record(connection, "test", subject)


def count(connection):
    return connection.scalar(select(func.count()).select_from(schema.audit))


def run_outside(path, *statements):
    with closing(sqlite3.connect(path, isolation_level=None)) as outsider:
        return [outsider.execute(statement).fetchall() for statement in statements][-1]


async def make(path):
    async with open_database(sqlite_url(path)) as db:
        await db.write(lambda connection: [note(connection, "x" * 1000) for _ in range(100)])


async def refusal(url):
    with pytest.raises(DatabaseError) as raised:
        async with open_database(url):
            pass
    assert "\n" not in str(raised.value)
    return str(raised.value)


async def untouched_refusal(path):
    before = {file: file.read_bytes() for file in path.parent.iterdir()}
    message = await refusal(sqlite_url(path))
    assert {file: file.read_bytes() for file in path.parent.iterdir()} == before
    assert str(path) in message
    return message


async def test_every_connection_is_durable_and_checks_references(db):
    def pragmas(connection):
        names = ("journal_mode", "synchronous", "foreign_keys")
        return [connection.scalar(text(f"PRAGMA {name}")) for name in names]

    assert await db.read(pragmas) == await db.write(pragmas) == ["wal", 2, 1]


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no file modes")
@pytest.mark.parametrize("restored", [False, True])
async def test_only_the_owner_can_read_the_files(path, restored):
    if restored:
        await make(path)
        path.chmod(0o644)
    async with open_database(sqlite_url(path)) as db:
        await db.write(note)
        modes = {file.name: stat.S_IMODE(file.stat().st_mode) for file in path.parent.iterdir()}
    assert modes == dict.fromkeys(["pool.db", "pool.db-wal", "pool.db-shm"], 0o600)


async def test_rows_outlast_a_restart_at_any_path(tmp_path):
    path = tmp_path / "100%25 my #数据" / "pool.db"
    await make(path)
    async with open_database(sqlite_url(path)) as db:
        assert await db.read(count) == 100
    assert path.exists()


async def test_a_tilde_in_a_url_is_the_home_folder(tmp_path, monkeypatch):
    for variable in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(variable, str(tmp_path))
    async with open_database("sqlite:///~/pool.db"):
        assert (tmp_path / "pool.db").exists()


async def test_a_full_database_refuses_the_write_and_keeps_the_rest(db):
    def overflow(connection):
        connection.execute(text("PRAGMA max_page_count = 1"))  # it stops at the present size
        note(connection, "x" * 1_000_000)

    await db.write(note)
    with pytest.raises(TaskError) as raised:
        await db.write(overflow)
    assert raised.value.failure.code == "storage_full"
    assert await db.read(count) == 1


@pytest.mark.parametrize("journal", ["WAL", "DELETE"])
async def test_a_newer_releases_database_is_refused_untouched(path, journal):
    await make(path)
    newer = f"UPDATE {migrations.VERSION_TABLE} SET version_num = '9999'"
    run_outside(path, newer, f"PRAGMA journal_mode = {journal}")
    assert "Upgrade gpupool" in await untouched_refusal(path)


async def test_another_programs_database_is_refused_untouched(tmp_path):
    run_outside(tmp_path / "theirs.db", "CREATE TABLE recipes (name)")
    assert "another program" in await untouched_refusal(tmp_path / "theirs.db")


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"Dear diary, this is no database.\n" * 100,
        lambda data: data[: len(data) // 2],
        lambda data: data[:-8192] + b"\xff" * 8192,
    ],
    ids=["text", "cut short", "overwritten far from the header"],
)
async def test_a_damaged_database_is_refused_untouched(path, damage):
    await make(path)
    path.write_bytes(damage(path.read_bytes()))
    assert "damaged" in await untouched_refusal(path)


@pytest.mark.parametrize(
    "url",
    [
        "",
        "pool.db",
        "sqlite://",
        "sqlite:///:memory:",
        "sqlite://pool.db",
        "sqlite:///pool.db?mode=ro",
        "sqlite+aiosqlite:///pool.db",
        "postgresql://me:hunter2@127.0.0.1:port/pool",
        "postgresql+asyncpg://me:hunter2@127.0.0.1/pool",
        "mysql://me:hunter2@127.0.0.1/pool",
    ],
)
async def test_a_bad_url_is_told_the_right_forms_without_its_password(url, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    message = await refusal(url)
    assert "sqlite:///PATH" in message
    assert "hunter2" not in message
    assert not list(tmp_path.iterdir())


async def test_a_missing_driver_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "psycopg", None)
    assert "[scale]" in await refusal("postgresql://me:hunter2@127.0.0.1/pool")


async def test_a_path_that_cannot_be_a_file_is_named(tmp_path):
    (tmp_path / "file").touch()
    for path in (tmp_path, tmp_path / "file" / "pool.db"):
        assert str(path) in await refusal(sqlite_url(path))
