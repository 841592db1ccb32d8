"""What a server hands out, to whom, and the lines that fetch it."""

import base64
import csv
import hashlib
import io
import os
import shlex
import time
import zipfile

import httpx2
import pytest

from gpupool.config.datadir import DataDir
from gpupool.protocol.enrolment import InviteToken, Join
from gpupool.protocol.join_lines import INSTALLER_PATHS, PACKAGE_PATH, JoinLines, shareable_mirrors
from gpupool.server import package
from gpupool.transport.dial import Remote
from gpupool.worker.membership import accept_invite, member_settings
from gpupool.worker.uplink import join
from tests.install.machine import ROOT
from tests.server.rig import server

SECRET, TOKEN = "gpi-" + "s" * 43, "t" * 40


def test_the_wheel_holds_every_source_file_and_a_true_record():
    wheel = package.own_wheel()
    with zipfile.ZipFile(io.BytesIO(wheel.content)) as archive:
        files = {name: archive.read(name) for name in archive.namelist()}
    for path in (ROOT / "src" / "gpupool").rglob("*"):
        if path.is_file() and path.suffix != ".pyc":
            assert files[path.relative_to(ROOT / "src").as_posix()] == path.read_bytes()
    *rows, last = csv.reader(io.StringIO(wheel.read_metadata("RECORD")))
    assert {row[0] for row in (*rows, last)} == files.keys()
    for name, digest, _ in rows:
        stated = base64.urlsafe_b64decode(digest.removeprefix("sha256=") + "=")
        assert stated == hashlib.sha256(files[name]).digest()
    assert wheel.read_metadata("extra_metadata/constraints.txt") == (ROOT / "constraints.txt").read_text()


def test_the_version_follows_the_code_but_not_line_ends_or_hidden_files(tmp_path, monkeypatch):
    monkeypatch.setattr(package, "PACKAGE", tmp_path)

    def version(name, content):
        (tmp_path / name).write_bytes(content)
        return package.own_wheel().version

    first = version("a.py", b"a\n")
    assert (
        version("a.py", b"a\r\n") == version(".env", b"HF_TOKEN=secret") == first != version("a.py", b"b\n")
    )


async def test_only_an_invite_or_a_worker_gets_them(tmp_path, monkeypatch):
    async with server(tmp_path) as rig, httpx2.AsyncClient(base_url=rig.url, trust_env=False) as http:

        async def statuses(secret):
            paths = (*INSTALLER_PATHS.values(), PACKAGE_PATH)
            return [(await http.get(path, headers={"X-API-Key": secret})).status_code for path in paths]

        spent, unused = [(await rig.http.post("/api/v1/invites")).json() for _ in range(2)]
        key = (await rig.http.post("/api/v1/keys", json={})).json()["key"]
        await join(Remote(rig.url), spent["token"], Join(TOKEN, "desk", "here"))
        for secret in ("", SECRET, key):
            assert await statuses(secret) == [401] * 3
        for secret in (spent["token"], unused["token"], TOKEN):
            assert await statuses(secret) == [200] * 3

        monkeypatch.setattr(time, "time", lambda: unused["expires_at"] + 1)
        assert await statuses(unused["token"]) == [200, 200, 401]
        assert await statuses(spent["token"]) == [200] * 3
        await rig.http.delete(f"/api/v1/workers/{spent['worker_id']}")
        assert await statuses(spent["token"]) == [200, 200, 401]
        assert await statuses(TOKEN) == [401] * 3


@pytest.mark.parametrize("variable", ["UV_DEFAULT_INDEX", "UV_INDEX_URL", "PIP_INDEX_URL"])
def test_a_line_passes_mirrors_on_without_their_passwords(variable):
    given = {variable: "https://me:secret@packages.example/simple/", "HF_ENDPOINT": "https://models.example"}
    line = JoinLines("https://pool.example", InviteToken(SECRET, None), "a/b", shareable_mirrors(given))
    assert shlex.split(line.installing("macos").partition(" | ")[2]) == [
        *("HF_ENDPOINT=https://models.example", "UV_DEFAULT_INDEX=https://packages.example/simple"),
        *("sh", "-s", "--", "worker", "--server", "https://pool.example", "--join", SECRET, "--model", "a/b"),
    ]
    assert "--insecure" not in line.installing("linux") + line.installing("windows")


async def test_a_machine_keeps_the_mirrors_that_it_joined_with_unless_it_names_others(tmp_path, monkeypatch):
    data = DataDir(tmp_path / "lender")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(
        os, "environ", {"HF_ENDPOINT": "https://m.example", "PIP_INDEX_URL": "https://p.example"}
    )
    async with server(tmp_path) as rig:
        invite = InviteToken.parse((await rig.http.post("/api/v1/invites")).json()["token"])
        await accept_invite(invite, member_settings(None, data, server=rig.url), data)
    monkeypatch.setattr(os, "environ", {"UV_INDEX_URL": "https://mine.example"})
    member_settings(None, data)
    assert os.environ == {"UV_INDEX_URL": "https://mine.example", "HF_ENDPOINT": "https://m.example"}
