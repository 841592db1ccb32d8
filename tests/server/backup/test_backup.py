"""Backing up a live pool, restoring it, and copying it between SQLite and PostgreSQL."""

import asyncio
import json
import random
import shutil
import sqlite3
import stat
import sys
from contextlib import closing
from zipfile import ZipFile

import pytest
from sqlalchemy import inspect, select

from gpupool.cli import COMMANDS
from gpupool.cli.app import run
from gpupool.config.datadir import DataDir
from gpupool.errors import GpupoolError
from gpupool.server.backup import back_up, copy_database, restore
from gpupool.server.backup.access import opened, tables_of, transaction
from gpupool.server.backup.taking import _Moment
from gpupool.server.certificate import own_certificate
from gpupool.server.pool_secrets import shared_secrets
from gpupool.server.store.database import open_database, parse_url
from gpupool.server.store.place import default_url, note_database, own_url
from tests.end_to_end.test_upgrade import MADE, STORED
from tests.server.batches.test_api import answers, finished, lines_of, sdk_of, start, upload
from tests.server.jobs.calls import STALL, begun, counted, ended, new_key, show, submit
from tests.server.rig import pool, server
from tests.services import Postgres

CONTENTS = random.Random(0).randbytes(2**21 + 1)


@pytest.fixture(scope="module")
def postgres():
    with Postgres() as postgres:
        yield postgres


@pytest.fixture
def old(tmp_path):
    """The data folder of a stopped server of the first release."""
    shutil.copytree(STORED / "server", folder := tmp_path / "old")
    with closing(sqlite3.connect(folder / "gpupool.db")) as database:
        database.executescript((STORED / "gpupool.sql").read_text(encoding="utf-8"))
    return DataDir(folder)


def contents_of(data):
    return {
        file.relative_to(data.path): file.read_bytes()
        for file in data.path.rglob("*")
        if file.is_file() and file.suffix != ".lock" and file.stat().st_size
    }


def rows_of(url):
    with opened(url) as engine, transaction(engine, writes=False) as connection:
        return {
            name: sorted(map(repr, connection.execute(select(table))))
            for name, table in tables_of(connection).items()
        }


def refusal(work, *arguments):
    with pytest.raises(GpupoolError) as caught:
        work(*arguments)
    assert "\n" not in str(caught.value)
    return str(caught.value)


def rewritten(path, change):
    """`change` edits the manifest and the other members."""
    with ZipFile(path) as source:
        members = {name: source.read(name) for name in source.namelist()}
    change(manifest := json.loads(members["manifest.json"]), members)
    with ZipFile(changed := path.with_name("changed.zip"), "w") as target:
        for name, data in (members | {"manifest.json": json.dumps(manifest)}).items():
            target.writestr(name, data)
    return changed


@pytest.mark.parametrize("kinds", ["sqlite>postgresql", "postgresql>sqlite"])
async def test_a_live_pool_is_restored_on_the_other_database(tmp_path, postgres, kinds):
    before, after = (postgres.new_database() if each == "postgresql" else None for each in kinds.split(">"))
    await shared_secrets(before, data := DataDir(tmp_path / "a" / "server"), "auto", None)
    pin = own_certificate(data, ["localhost"]).pin
    async with pool(tmp_path / "a", database_url=before) as rig:
        admin_key, (_, as_user) = rig.key, await new_key(rig, models=["Org/Model"])
        done = await ended(rig, await submit(rig, headers=as_user), as_user)
        batch = await finished(rig, await start(rig, [{"tokens": 2}]))
        file = await sdk_of(rig).files.create(file=("录音.wav", CONTENTS), purpose="user_data")
        running = await begun(rig, await submit(rig, STALL | {"only": "one"}))
        anywhere = DataDir(tmp_path / "elsewhere") if before else data
        await asyncio.to_thread(back_up, anywhere, before, saved := tmp_path / "pool.zip")
    assert stat.S_IMODE(saved.stat().st_mode) == 0o600

    restore(data := DataDir(tmp_path / "b" / "server"), after, saved)
    await shared_secrets(after, data, "auto", None)
    assert own_certificate(data, ["localhost"]).pin == pin
    async with server(tmp_path / "b", database_url=after) as rig:
        assert rig.key == admin_key
        assert await show(rig, done, as_user) == done
        assert (await sdk_of(rig).files.content(file.id)).content == CONTENTS
        assert answers(await lines_of(rig, batch.output_file_id)) == [counted(2)]
        assert (await rig.http.post("/v1/files", files={"file": b""}, data={"purpose": "batch"})).is_success
        await new_key(rig)  # these two and the next job take new numbers
        await rig.add_worker("two")
        for job, tokens in ((running, 9), (await submit(rig), 3)):
            assert (await ended(rig, job))["result"]["response"] == counted(tokens)


async def test_a_copy_to_postgresql_and_back_changes_no_row_and_leaves_its_source(old, postgres, tmp_path):
    untouched, url, back = contents_of(old), postgres.new_database(), DataDir(tmp_path / "back")
    copy_database(old, None, url)
    assert untouched.items() <= contents_of(old).items()
    assert "has moved" in refusal(default_url, old)
    assert "not empty" in refusal(copy_database, old, None, url)
    copy_database(back, url, str(own_url(back)))

    async with open_database(own_url(old)):  # which migrates it
        assert rows_of(own_url(back)) == rows_of(own_url(old))
    assert len(rows_of(url)["jobs"]) == 6
    kept = {path: data for path, data in untouched.items() if path.name not in ("gpupool.db", "pin")}
    assert kept.items() <= contents_of(back).items()
    assert back.read("admin-key") == MADE["admin_key"]


async def test_a_file_that_is_deleted_during_a_backup_is_in_it_whole_or_not_at_all(tmp_path, monkeypatch):
    def deleting_first(moment, name, writer):
        if name == doomed.id:
            asyncio.run_coroutine_threadsafe(sdk_of(rig).files.delete(name), loop).result()
        return keep_file(moment, name, writer)

    loop, keep_file = asyncio.get_running_loop(), _Moment.keep_file
    monkeypatch.setattr(_Moment, "keep_file", deleting_first)
    async with server(tmp_path) as rig:
        kept, doomed = await upload(rig, b"kept"), await upload(rig, b"doomed")
        manifest = await asyncio.to_thread(back_up, DataDir(tmp_path / "server"), None, tmp_path / "pool.zip")
    assert (manifest.files, manifest.lost_files, manifest.tables["files"].rows) == ([kept.id], [], 1)


def test_the_commands_report_and_a_lost_file_is_named(old, tmp_path, monkeypatch, capsys):
    def gpupool(*words, data=old.path):
        monkeypatch.setattr(sys, "argv", ["gpupool", *map(str, words), "--data-dir", str(data)])
        return run(COMMANDS) or 0, *capsys.readouterr()

    saved = tmp_path / "a {b} 备份.zip"
    status, out, _ = gpupool("backup", saved, "--json")
    assert (status, json.loads(out)["files"], json.loads(out)["rows"]["workers"]) == (0, 3, 1)
    assert gpupool("backup", saved)[0] == 0  # over the earlier one
    whole, lost = saved.read_bytes(), next((old.path / "files").iterdir())
    lost.rename(tmp_path / "aside")
    status, out, err = gpupool("backup", saved)
    assert (status, f"Saved to {saved}.incomplete" in out, lost.name in err) == (1, True, True)
    assert saved.read_bytes() == whole
    assert "Nothing was copied" in gpupool("copy-database", "--to", f"sqlite:///{tmp_path}/copy.db")[2]
    (tmp_path / "aside").rename(lost)
    monkeypatch.chdir(tmp_path)
    (tmp_path / ".env").write_text(f"GPUPOOL_DATABASE_URL=sqlite:///{tmp_path}/restored.db")
    status, out, err = gpupool("restore", f"{saved}.incomplete", data=tmp_path / "new")
    assert (status, "Restored" in out, lost.name in err) == (0, True, True)
    assert gpupool("copy-database", "--to", f"sqlite:///{tmp_path}/copy.db")[0] == 0
    assert rows_of(f"sqlite:///{tmp_path}/copy.db") == rows_of(f"sqlite:///{tmp_path}/restored.db")


def test_a_backup_refuses_the_wrong_source_or_file_and_changes_nothing(old, tmp_path, postgres):
    saved, empty = tmp_path / "pool.zip", DataDir(tmp_path / "empty")
    assert "no database" in refusal(back_up, empty, None, saved)
    assert not empty.path.exists()
    assert "is empty" in refusal(back_up, old, postgres.new_database(), saved)
    away = refusal(back_up, old, postgres.url("nowhere").replace("@", ":secret@"), saved)
    assert ("nowhere" in away, "secret" in away) == (True, False)
    assert "No such file" in refusal(back_up, old, None, tmp_path / "no" / "pool.zip")
    untouched = contents_of(old)
    for precious in (old.path / "gpupool.db", old.path):
        assert "not a backup" in refusal(back_up, old, None, precious)
    with old.claim("server"):
        assert "Stop it" in refusal(copy_database, old, None, postgres.new_database())
    assert contents_of(old) == untouched

    note_database(old, parse_url("postgresql://me:secret@db/pool"))
    assert "is in postgresql://me:***@db/pool" in refusal(back_up, old, None, saved)
    note_database(old, own_url(old))
    with closing(sqlite3.connect(old.path / "gpupool.db")) as database, database:
        database.execute("UPDATE gpupool_version SET version_num = '9999'")
    assert "newer release" in refusal(back_up, old, None, saved)
    assert [*tmp_path.iterdir()] == [old.path]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda manifest, _: manifest.update(revision="9999"), "newer release"),
        (lambda manifest, _: manifest.update(format=2, tables=None), "newer release"),
        (lambda manifest, _: manifest["files"].append("../escaped"), "damaged"),
        (lambda manifest, _: manifest["identity"].append("../escaped"), "damaged"),
        (lambda manifest, _: manifest["tables"]["jobs"]["columns"].pop(), "damaged"),
        (lambda manifest, members: members.pop(f"files/{manifest['files'][-1]}"), "damaged"),
        (lambda _, members: members.update({"tables/jobs": b""}), "0 of its 6 rows"),
        (lambda _, members: members.update({"tables/jobs": members["tables/jobs"][:-3]}), "damaged"),
    ],
)
def test_a_bad_backup_is_refused_and_leaves_nothing(old, tmp_path, change, cause):
    back_up(old, None, saved := tmp_path / "pool.zip")
    assert cause in refusal(restore, new := DataDir(tmp_path / "new"), None, rewritten(saved, change))
    assert contents_of(new) == {}


def test_a_restore_refuses_damage_and_overwrites_no_pool(old, tmp_path, postgres):
    back_up(old, None, saved := tmp_path / "pool.zip")
    new, url, whole = DataDir(tmp_path / "new"), postgres.new_database(), saved.read_bytes()
    with ZipFile(saved) as members:
        at = members.filelist[1].header_offset - 9  # within the first file, which is restored after the rows
    for bad in (b"", whole[:-40], whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :]):
        (damaged := tmp_path / "damaged.zip").write_bytes(bad)
        assert "damaged" in refusal(restore, new, url, damaged)
    with opened(url) as engine:
        assert inspect(engine).get_table_names() == []
    assert "No such file" in refusal(restore, new, None, tmp_path / "none.zip")

    untouched = contents_of(old)
    assert "not empty" in refusal(restore, old, None, saved)
    assert contents_of(old) == untouched
    own_key = new.write("admin-key", "gp-other")
    assert "another pool's" in refusal(restore, new, None, saved)
    assert [*contents_of(new).values()] == [f"{own_key}\n".encode()]


async def test_a_newer_releases_postgresql_database_is_refused_untouched(postgres):
    async with open_database(url := postgres.new_database()) as db:
        await db.write(lambda each: each.exec_driver_sql("UPDATE gpupool_version SET version_num = '9999'"))
    before = rows_of(url)
    with pytest.raises(GpupoolError, match="newer release"):
        async with open_database(url):
            pass
    assert rows_of(url) == before
