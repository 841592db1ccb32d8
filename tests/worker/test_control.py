"""The owner's channel to a worker."""

import asyncio
import socket

import psutil
import pytest

from gpupool.config import ConfigError
from gpupool.config.datadir import DataDir
from gpupool.errors import GpupoolError
from gpupool.worker.control import request
from tests.worker.lender import lender


async def test_a_pause_outlasts_the_worker_and_needs_none(tmp_path):
    assert request(DataDir(tmp_path / "data"), "pause") is None
    for _ in range(2):
        async with lender(tmp_path) as it:
            assert await it.add().loaded() is None
            assert "paused" in (await it.ask("status")).lending.reason
    assert request(it.data, "resume") is None
    assert not it.journal("loading")
    async with lender(tmp_path) as it:
        await it.load()


@pytest.mark.parametrize("line", [b"pause\n", b"%s pause\n" % (b"0" * 64), b"\xff" * 5000])
async def test_nothing_is_obeyed_or_told_without_the_secret(tmp_path, line):
    async with lender(tmp_path) as it:
        assert psutil.WINDOWS or (it.data.path / "control").stat().st_mode & 0o077 == 0
        reader, writer = await asyncio.open_connection("127.0.0.1", it.data.read("control").split()[0])
        writer.write(line)
        assert await reader.read() == b""
        writer.close()
        assert (await it.ask("status")).lending.state == "online"


def test_the_port_of_a_worker_that_died_is_not_called(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as successor:
        data = DataDir(tmp_path)
        data.write("control", f"{successor.getsockname()[1]} secret")
        assert request(data, "status") is None
        successor.setblocking(False)
        with pytest.raises(BlockingIOError):
            successor.accept()


async def test_a_pause_that_cannot_be_stored_still_frees_the_card(tmp_path, monkeypatch):
    def full(*_):
        raise ConfigError("No space left on device")

    async with lender(tmp_path) as it:
        await it.load()
        monkeypatch.setattr(DataDir, "write", full)
        with pytest.raises(ConfigError, match="No space"):
            await it.ask("pause")
        assert (it.alive, (await it.ask("status")).lending.state) == ([], "paused")
        assert (await it.ask("resume")).lending.state == "online"


async def test_a_second_worker_cannot_take_the_channel_over(tmp_path):
    async with lender(tmp_path, name="first") as it:
        with pytest.raises(GpupoolError, match="Another worker"):
            async with lender(tmp_path):
                pass
        assert (await it.ask("status")).name == "first"


async def test_stop_returns_once_the_worker_has_gone(tmp_path):
    stop = asyncio.Event()
    async with lender(tmp_path, stop=stop) as it:
        await it.load()
        stopping = asyncio.create_task(it.ask("stop"))
        await stop.wait()
        assert not stopping.done()
    assert (await stopping).lending.state == "draining"
    assert (it.alive, await it.ask("status")) == ([], None)
