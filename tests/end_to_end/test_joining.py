"""Real servers and workers: joining by the printed line, restarting, draining, revoking and leaving."""

import json
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import openai
import pytest

from gpupool.config.datadir import DataDir
from gpupool.hub.storage import Storage
from gpupool.server.certificate import own_certificate
from tests.end_to_end.launch import Program, launch
from tests.end_to_end.pool import MODEL, Pool, gpupool, patched, pool
from tests.host.liveness import wait_until, wait_until_gone

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the SDK's word on /v1/completions


def ask(server, stream=False, **script):
    return server.sdk.completions.create(model=MODEL, prompt=json.dumps(script), stream=stream)


def route(server):
    return ask(server, tokens=2).gpupool["route"]


def refusal(result):
    assert result.returncode == 1
    (line,) = result.stderr.splitlines()
    return line


def test_the_printed_line_joins_over_tls_and_both_sides_can_restart(tmp_path):
    with pool(tmp_path, "--tls", "auto") as it:
        server, invited = it.server, it.command("invite", "--no-install", env={"HF_ENDPOINT": ""})
        assert "only on the server's own machine" in invited.stderr
        flags = [word for word in shlex.split(invited.stdout) if "=" not in word][2:]
        worker = it.add_worker(flags=flags)
        assert route(server) == ["one"]
        assert MODEL.encode() in subprocess.run(server.curl, shell=True, capture_output=True).stdout
        plain = ["curl", "--noproxy", "*", "--cacert", server.data / "tls-cert.pem", f"{server.root}/ready"]
        assert b"ready" in subprocess.check_output(plain)
        if sys.platform == "linux":
            assert "libtorch" not in Path(f"/proc/{server.process.pid}/maps").read_text()

        server.restart()
        wait_until(lambda: worker.view["status"] == "online")
        assert (route(server), len(worker.journal("loading"))) == (["one"], 1)
        assert f"No link to {server.root} (server.url)" in worker.stderr

        assert worker.stop(signal.SIGTERM) == 0
        server.restart()
        assert (worker.view["name"], worker.view["status"]) == ("one", "offline")
        first = worker.id
        assert worker.restart().id == first  # by the same line
        assert "has been used" in refusal(gpupool(tmp_path / "other", "worker", *flags))

        (worker.folder / "config.yaml").write_text("server:\n  url: http://127.0.0.1:1\n")
        worker.words = ["worker"]
        assert worker.restart().id == first
        assert "server.url (config.yaml, line 2) is passed over" in worker.stderr


def test_a_second_server_or_worker_on_one_folder_is_refused(tmp_path):
    with pool(tmp_path) as it:
        worker = it.add_worker()
        assert "A server is already running" in refusal(it.command("server", "--port", "0"))
        assert "A worker is already running" in refusal(worker.command("worker"))
        assert route(it.server) == ["one"]
        assert it.command("invite").returncode == 0  # the folder still leads to the first


def test_a_given_admin_key_stays_out_of_the_log(tmp_path):
    server = Program(tmp_path, ["server", "--port", "0"], {"GPUPOOL_ADMIN_KEY": "a-long-secret"})
    try:
        server.wait_for(lambda: "\ncurl " in server.stdout)
    finally:
        server.kill()
    assert "GPUPOOL_ADMIN_KEY" in server.stdout
    assert "a-long-secret" not in server.stdout + server.stderr
    assert "#link=" not in server.stdout


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["worker"], "`gpupool invite`"),
        (["worker", "--join", "gpi-cut"], "whole invite"),
        (["server", "--tls-cert", "cert.pem"], "--tls-key"),
        (["server", "--port", "0", "--database-url", "nonsense"], "--database-url"),
    ],
)
def test_a_mistake_is_one_line(tmp_path, words, cause):
    assert cause in refusal(gpupool(tmp_path, *words))


def test_others_join_an_up_and_sigterm_lets_its_own_workers_stream_finish(tmp_path):
    own_certificate(DataDir(tmp_path), ["pool.example"])
    tls = "--tls-cert", tmp_path / "tls-cert.pem", "--tls-key", tmp_path / "tls-key.pem"
    mirror = {"HF_ENDPOINT": "https://me:secret@mirror.example"}
    program = patched("local_pool", {}, scripted=True)
    with launch(tmp_path / "up", "--model", MODEL, *tls, program=program, env=mirror) as up:
        with Pool(tmp_path, up.wait_ready(), {}) as it:
            made = json.loads(
                it.command("invite", "--json", "--os", "windows", env={"HF_ENDPOINT": ""}).stdout
            )
            assert made["command"] == (
                f"$env:HF_ENDPOINT='https://mirror.example'; "
                f"gpupool worker --server {up.root} --join {made['token']} --model {MODEL}"
            )
            assert (
                it.add_worker(flags=["--server", up.root, "--join", made["token"]]).view["status"] == "online"
            )
            assert "part of `gpupool up`" in refusal(it.command("revoke", "local"))
            assert "part of `gpupool up`" in refusal(it.command("leave"))
        assert b'"0 1 2 ' in subprocess.run(up.curl, shell=True, capture_output=True).stdout
        finish_through_sigterm(up)


def test_sigterm_lets_a_remote_workers_stream_finish(tmp_path):
    with pool(tmp_path) as it:
        it.add_worker()
        finish_through_sigterm(it.server)


def finish_through_sigterm(server):
    """The stream is too large for the buffers on its way, so it cannot end until it is read."""
    with ask(server, stream=True, tokens=1200, pad=20_000) as chunks:
        next(chunks)
        server.process.terminate()
        wait_until(lambda: server.http.get("/ready").status_code == 503)
        with pytest.raises(openai.InternalServerError, match="shutting down"):
            route(server)
        rest = [chunk.choices[0] for chunk in chunks]
    assert "".join(each.text for each in rest).replace(".", "").split()[-1199:] == [*map(str, range(1, 1200))]
    assert rest[-1].finish_reason == "length"
    assert server.process.wait(30) == 0


def test_ctrl_c_cuts_draining_short(tmp_path):
    with pool(tmp_path) as it:
        it.add_worker()
        with ask(it.server, stream=True, tokens=9, fault="stall", at=2) as chunks:
            next(chunks)
            it.server.process.terminate()
            wait_until(lambda: it.server.http.get("/ready").status_code == 503)
            assert it.server.stop(signal.SIGINT) == 0
            with pytest.raises(openai.APIError, match="shutting down"):
                list(chunks)


def test_a_revoked_worker_stops_and_its_stream_moves(tmp_path):
    name = "[red]\x1b[2J\n$(x), é"
    with pool(tmp_path) as it:
        worker = it.add_worker(name)
        engines = worker.children()
        with ask(it.server, stream=True, tokens=5, fault="stall", at=2, only=name) as chunks:
            text = next(chunks).choices[0].text
            it.add_worker("two")
            revoked = it.command("revoke", name)
            assert text + "".join(chunk.choices[0].text for chunk in chunks) == "0 1 2 3 4 "
        assert worker.id in revoked.stdout
        assert "\x1b" not in revoked.stdout + it.server.stderr + worker.stdout
        assert worker.process.wait(30) == 1
        assert worker.stderr.splitlines()[-1].startswith("error: This worker was revoked")
        wait_until_gone(engines)
        assert worker.view is None


def test_an_identity_can_come_from_the_settings(tmp_path):
    with pool(tmp_path) as it:
        first = it.add_worker()
        first.kill()
        kept = json.loads((first.data / "identity.json").read_text())
        env = {"GPU_WORKER_ID": first.id, "GPU_WORKER_TOKEN": kept["token"], "GPU_SERVER_URL": kept["url"]}
        assert it.add_worker("renamed", flags=[], env=env).id == first.id
        assert route(it.server) == ["renamed"]
        stranger = it.add_worker(flags=[], env=env | {"GPU_WORKER_TOKEN": "wrong"}, wait=False)
        assert stranger.process.wait(60) == 1
        assert "does not know this worker's token" in stranger.stderr


def test_leaving_with_the_server_up_and_purging_with_it_down(tmp_path):
    with pool(tmp_path) as it:
        one, two = it.add_worker("one"), it.add_worker("two")
        assert one.command("leave").returncode == 0
        assert (one.process.wait(30), one.view) == (0, None)
        assert "('one') left the pool" in it.server.stderr
        assert "`gpupool invite`" in refusal(one.command("worker"))

        ours, theirs = tmp_path / "downloaded", two.data / "notes.txt"
        Storage(two.data).claim(MODEL, {ours: 1})
        for file in (ours, theirs):
            file.write_text("x")
        (pages := two.data / "kv-cache" / "pool").mkdir(parents=True)
        (pages / "0.page").write_bytes(bytes(100))
        assert '"kv_cache_bytes": 100' in two.command("status", "--local", "--json").stdout
        it.server.kill()
        left = two.command("leave", "--purge")
        assert (left.returncode, two.process.wait(30)) == (0, 0)
        assert f"gpupool revoke {two.id}" in left.stderr
        assert not ours.exists()
        assert {file.name for file in two.data.iterdir()} - {"worker.lock"} == {"notes.txt"}
