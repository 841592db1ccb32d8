"""A machine's identity, and what it is told when it cannot join."""

import asyncio
import json
import socket
import stat
import sys

import pytest

from gpupool.config import ConfigError, WorkerConfig
from gpupool.config.datadir import DataDir
from gpupool.errors import GpupoolError
from gpupool.protocol.enrolment import InviteToken
from gpupool.server.certificate import own_certificate
from gpupool.worker import membership
from gpupool.worker.identity import read_identity
from gpupool.worker.membership import accept_invite
from tests.mock_http import MockServer
from tests.server.rig import server

SECRET = "gpi-" + "s" * 43


def settings(url, **keys):
    return WorkerConfig(server={"url": url, **keys})


async def failure(folder, url, pin=None, **keys):
    with pytest.raises(GpupoolError, match=r"server\.url") as caught:
        await accept_invite(InviteToken(SECRET, pin), settings(url, **keys), DataDir(folder))
    assert read_identity(DataDir(folder)) is None
    return str(caught.value)


async def accept(rig, data, token=None):
    token = token or (await rig.http.post("/api/v1/invites")).json()["token"]
    await accept_invite(InviteToken.parse(token), settings(rig.url), data)
    return token


async def test_a_join_whose_reply_was_lost_can_be_repeated_and_then_needs_no_server(tmp_path, monkeypatch):
    async def unanswered(*arguments, real=membership.join):
        await real(*arguments)
        raise GpupoolError("lost")

    data = DataDir(tmp_path / "machine")
    async with server(tmp_path) as rig:
        token = (await rig.http.post("/api/v1/invites")).json()["token"]
        with monkeypatch.context() as patch:
            patch.setattr(membership, "join", unanswered)
            with pytest.raises(GpupoolError, match="lost"):
                await accept(rig, data, token)
        await accept(rig, data, token)
        (worker,) = await rig.server.enrolment.workers()
    await accept(rig, data, token)
    assert read_identity(data).worker_id == worker.id
    if sys.platform != "win32":
        assert {stat.S_IMODE(file.stat().st_mode) for file in data.path.iterdir()} == {0o600}


async def test_a_new_invite_replaces_the_identity_only_if_it_works(tmp_path):
    data = DataDir(tmp_path / "machine")
    async with server(tmp_path) as rig:
        await accept(rig, data)
        first = read_identity(data)
        with pytest.raises(GpupoolError, match="did not make this invite"):
            await accept(rig, data, SECRET)
        assert read_identity(data) == first
        await accept(rig, data)
        (worker,) = await rig.server.enrolment.workers()
        assert worker.id == read_identity(data).worker_id != first.worker_id


@pytest.mark.parametrize(
    ("text", "advice"), [(json.dumps({"version": 2}), "Upgrade gpupool"), ('{"worker_id": ', "Delete it")]
)
def test_an_identity_that_cannot_be_read(tmp_path, text, advice):
    (tmp_path / "identity.json").write_text(text)
    with pytest.raises(ConfigError, match=advice):
        read_identity(DataDir(tmp_path))


@pytest.mark.parametrize(
    "host", ["your-server", "你的服务器地址", "<服务器IP>", "YOUR_SERVER_IP", "服务器:端口"]
)
async def test_a_placeholder_is_named(tmp_path, monkeypatch, host):
    def no_such_host(*_, **__):
        raise socket.gaierror(socket.EAI_NONAME, "unknown")

    monkeypatch.setattr(socket, "getaddrinfo", no_such_host)  # so that no question leaves this machine
    monkeypatch.setenv("no_proxy", "*")
    message = await failure(tmp_path, f"http://{host}:8880")
    assert host.lower() in message.lower()
    assert "placeholder" in message or "not valid" in message


async def test_a_wrong_port_is_named_with_what_is_there(tmp_path):
    class Other(MockServer):
        def answer(self, exchange):
            exchange.protocol_version = "HTTP/1.1"
            exchange.reply(b"<html>", *self.reply)

    with socket.socket() as closed, socket.create_server(("127.0.0.1", 0)) as mute, Other() as other:
        closed.bind(("127.0.0.1", 0))
        assert "nothing listens" in await failure(tmp_path, f"127.0.0.1:{closed.getsockname()[1]}")
        assert "server.timeout" in await failure(tmp_path, f"127.0.0.1:{mute.getsockname()[1]}", timeout=0.1)
        other.reply = (404,)
        assert "answered 404" in await failure(tmp_path, other.url)
        other.reply = 302, {"Location": "/elsewhere"}
        assert "redirects to '/elsewhere'" in await failure(tmp_path, other.url)
    async with server(tmp_path) as rig:
        assert "use http://" in await failure(tmp_path, rig.url.replace("http", "https"))


async def test_a_secret_goes_only_to_a_trusted_certificate(tmp_path):
    real, other = (own_certificate(DataDir(tmp_path / name), ["127.0.0.1"]) for name in "ab")
    heard = asyncio.Queue()

    async def listen(reader, writer):
        if data := await reader.read(9999):
            heard.put_nowait(data)
        writer.close()

    async with await asyncio.start_server(listen, "127.0.0.1", ssl=real.context) as listener:
        plain = f"http://127.0.0.1:{listener.sockets[0].getsockname()[1]}"
        url = plain.replace("http", "https")
        assert "not the one that the invite pinned" in await failure(
            tmp_path, url, other.pin, verify_ssl=False
        )
        assert "must start with https://" in await failure(tmp_path, plain, real.pin)
        assert "server.verify_ssl" in await failure(tmp_path, url)
        assert "needs https://" in await failure(tmp_path, plain)
        assert heard.empty()
        for pin, verify in ((real.pin, True), (None, False)):
            await failure(tmp_path, url, pin, verify_ssl=verify)
            assert SECRET.encode() in heard.get_nowait()
