"""The contents of files, in a folder and in PostgreSQL alike."""

import random
import time

import pytest

from gpupool.protocol.events import TaskError
from gpupool.server.batches.blobs import FolderBlobs
from gpupool.server.batches.database_blobs import PART_BYTES, open_blobs
from gpupool.server.batches.files import enter
from gpupool.server.store.database import open_database


@pytest.fixture
async def blobs(database_url, tmp_path):
    async with open_database(database_url) as db:
        yield await open_blobs(db, tmp_path / "files")


def keep(blobs, name, data):
    with blobs.writing(name) as blob:
        blob.write(data)


def is_kept(blobs, name):
    try:
        blobs.read(name, 0, -1)
    except TaskError as error:
        return error.failure.code != "not_found"
    return True


async def test_any_span_is_read_back(blobs):
    for size in (0, PART_BYTES, 2 * PART_BYTES + 5):
        keep(blobs, name := f"of-{size}", data := random.randbytes(size))
        with blobs.reading(name) as file:
            assert file.read() == blobs.read(name, 0, -1) == data
    for offset, size in (3, 4), (PART_BYTES - 2, 4), (1, PART_BYTES + 9), (2 * PART_BYTES, 99):
        assert blobs.read(name, offset, size) == data[offset : offset + size]
    blobs.remove(name)
    assert not is_kept(blobs, name)


async def test_a_write_that_fails_leaves_nothing_and_one_that_is_repeated_no_more(blobs):
    def fail():
        with blobs.writing("it") as blob:
            blob.write(b"half")
            raise LookupError

    with pytest.raises(LookupError):
        fail()
    assert not is_kept(blobs, "it")
    for _ in range(2):
        keep(blobs, "it", b"whole")
    assert blobs.read("it", 0, -1) == b"whole"


async def test_postgresql_takes_in_a_folders_files_and_sweeps_out_what_no_row_names(postgres, tmp_path):
    keep(FolderBlobs(tmp_path), "old", b"from the folder")
    async with open_database(postgres.new_database()) as db:
        await db.write(lambda c: [enter(c, name, "key", "", "batch", 0) for name in ("old", "lost")])
        blobs = await open_blobs(db, tmp_path)
        keep(blobs, "stray", b"")
        blobs.remove_drafts(0)
        assert is_kept(blobs, "stray")
        blobs.remove_drafts(time.time() + 1)
        assert (blobs.read("old", 0, -1), is_kept(blobs, "stray")) == (b"from the folder", False)
