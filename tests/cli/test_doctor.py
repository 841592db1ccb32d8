"""`gpupool doctor` on each usual trouble: made for real where that needs no card, and else described."""

import json
import os
import re
import shutil
import sys
from dataclasses import replace

import pytest
from msgspec.structs import replace as changed

from gpupool.cli.checkup import storage
from gpupool.cli.checkup.link import check_link
from gpupool.cli.checkup.machine import Drivers, check_engines, check_torch, judge_kernels, judge_torch
from gpupool.config import WorkerConfig
from gpupool.config.datadir import DataDir
from gpupool.hub import fetch_model
from gpupool.hub.gguf import fetch_gguf
from gpupool.runtime.trial import Trial
from gpupool.worker.identity import keep_identity, read_identity
from gpupool.worker.membership import member_settings
from tests.end_to_end.pool import MODEL, pool
from tests.hub.conftest import hub, tiny, tiny_hub  # noqa: F401
from tests.hub.mock_hub import NAME
from tests.mock_http import MockServer

CPU = Trial("2.13.0+cpu", None, None, (), "cpu", None, None)
CUDA = replace(CPU, torch="2.13.0+cu130", cuda="13.0")
ON_CARD = replace(CUDA, cards=("RTX 4090",), device="cuda:0")
CARD = Drivers(("RTX 4090",), (13, 0))


def said(*findings):
    return "\n".join(f"{each.status}: {each.text} -> {each.fix}" for each in findings)


@pytest.fixture(scope="module")
def it(tmp_path_factory):
    with pool(tmp_path_factory.mktemp("pool"), "--tls", "auto") as it:
        it.add_worker()
        yield it


@pytest.fixture
def link(tmp_path, monkeypatch):
    """What it says of the link of a machine with this identity, or of the way to `server`."""
    monkeypatch.chdir(tmp_path)

    def check(identity=None, server=None):
        data = DataDir(tmp_path)
        if identity:
            keep_identity(data, identity)
        return said(*check_link(member_settings(None, data, server=server), data, asked=bool(server)))

    return check


def test_a_sound_lender_passes_and_its_worker_keeps_its_link(it, tiny_hub):  # noqa: F811
    (worker,) = it.workers
    done = worker.command("doctor", "--json", "--model", NAME, env={"GPU_MODELS_DIR": "models"})
    found = {each["topic"]: each for each in json.loads(done.stdout)}
    assert done.returncode == 0, done.stdout
    assert {found[topic]["status"] for topic in ("torch", "kernels", "models", "link", "worker")} == {"ok"}
    assert "it knows this machine" in found["link"]["text"]
    assert "No link" not in worker.stderr
    assert it.server.admin.post("/v1/completions", json={"model": MODEL, "prompt": "{}"}).is_success


def test_a_missing_compiler_and_broken_settings_are_both_told(it, tmp_path):
    (tmp_path / "bad.yaml").write_text("regoin: x")
    env = {"CC": "false", "CUDA_VISIBLE_DEVICES": ""}
    done = it.workers[0].command("doctor", "--config", tmp_path / "bad.yaml", env=env)
    settings, kernels = [line for line in done.stdout.splitlines() if line.startswith("PROBLEM")]
    assert (done.returncode, done.stderr) == (1, "")
    assert "regoin" in settings
    assert "point CC at GCC or Clang" in kernels


@pytest.mark.parametrize(
    ("code", "cause"),
    [("raise ImportError('libcudnn.so.9: no such file')", "libcudnn"), ("import os; os.abort()", "signal 6")],
)
def test_a_torch_that_cannot_start(tmp_path, monkeypatch, code, cause):
    (tmp_path / "torch.py").write_text(code)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(tmp_path), os.environ.get("PYTHONPATH", "")]))
    (finding,) = check_torch(WorkerConfig())
    assert (finding.status, cause in finding.text, "--torch-backend auto" in finding.fix) == ("problem", 1, 1)


@pytest.mark.parametrize(
    ("trial", "drivers", "expected"),
    [
        (CPU, Drivers(), "ok: .* No card"),
        (ON_CARD, CARD, "ok: .* cuda:0: RTX 4090"),
        (CPU, CARD, "problem: .* without CUDA.* RTX 4090 -> .*--torch-backend auto"),
        (CUDA, replace(CARD, newest_cuda=(12, 4)), "problem: .* CUDA 13.0.* only 12.4 -> update NVIDIA's"),
        (replace(CUDA, cuda="13.2"), CARD, "problem: .* cannot open .* -> restart"),
        (replace(ON_CARD, device_error="no kernel image"), CARD, "problem: .*no kernel image -> .*torch"),
        (CUDA, Drivers(nvidia_error="Driver Not Loaded"), "problem: .*Not Loaded.* -> install NVIDIA's"),
        (CUDA, Drivers(hidden_by="-1"), "warning: .*CUDA_VISIBLE_DEVICES='-1'"),
        (CPU, Drivers(amd=True), "warning: .*AMD.* -> install ROCm"),
        (replace(CPU, rocm="7.1"), Drivers(amd=True), "warning: .* -> add this user"),
    ],
)
def test_a_card_that_torch_cannot_see(trial, drivers, expected):
    assert re.match(expected, said(judge_torch(trial, drivers)))


@pytest.mark.parametrize(
    ("error", "system", "fix"),
    [
        ("Failed to find C compiler", "linux", "gcc python3-dev"),
        ("No module named 'triton'", "linux", "--reinstall-package torch"),
        ("No module named 'triton'", "win32", "WSL"),
    ],
)
def test_a_card_without_its_kernels(error, system, fix):
    assert fix in judge_kernels(replace(ON_CARD, kernel_error=error), system).fix


def test_an_engine_that_is_asked_for_but_not_installed(monkeypatch):
    monkeypatch.setitem(sys.modules, "silero_vad", None)
    assert "problem: The settings ask for whisper" in said(
        *check_engines(WorkerConfig(supported_types=["whisper"]))
    )


def test_a_backend_needs_its_program_unless_it_is_attached():
    def found(**keys):
        keys |= {"model_id": NAME, "backend": "vllm", "executable": "/nowhere/vllm"}
        return said(*check_engines(WorkerConfig(engines={"llm": keys})))

    assert re.fullmatch("problem: .* finds no `vllm` program .*", found())
    assert found(server_url="http://127.0.0.1:1").startswith("ok: ")


class WithoutUpgrades(MockServer):
    """A proxy as nginx is by default: it forwards neither `Upgrade` nor `Connection`."""

    def __init__(self, behind):
        super().__init__()
        self.behind = behind

    def answer(self, exchange):
        reply = self.behind.get(exchange.path)
        exchange.reply(reply.content, reply.status_code)


def test_a_proxy_that_drops_websockets(it, link):
    with WithoutUpgrades(it.server.http) as proxy:
        assert re.match("problem: .* drops WebSockets -> .*Upgrade", link(server=proxy.url))
    assert re.match("problem: .* nothing listens there", link(server=proxy.url))


def test_a_certificate_and_a_token(it, link, monkeypatch):
    joined = read_identity(DataDir(it.workers[0].data))
    assert re.match("problem: .* not trusted: .*SSL_CERT_FILE", link(server=it.server.root))
    assert re.match("problem: .* not the one that the invite pinned", link(changed(joined, pin="A" * 43)))
    assert re.match("problem: .* does not know this worker's token", link(changed(joined, token="wrong")))
    monkeypatch.setenv("GPU_SERVER_VERIFY_SSL", "false")
    assert "warning: The server's certificate is not checked" in link(changed(joined, pin=None))


def test_the_pools_pin_is_not_asked_of_another_server(it, link, monkeypatch):
    joined = read_identity(DataDir(it.workers[0].data))
    assert link(joined, server=it.server.root).startswith("ok: WebSockets reach")
    monkeypatch.setenv("SSL_CERT_FILE", re.search("^Cert: +(.*)", it.server.stdout, re.M)[1])
    assert link(changed(joined, pin="A" * 43), server=it.server.root).startswith("ok: WebSockets reach")


def test_a_server_of_another_version(it, link, monkeypatch, tmp_path):
    monkeypatch.setattr("gpupool.server.package.PACKAGE", tmp_path)
    assert "-> run `gpupool update`" in link(read_identity(DataDir(it.workers[0].data)))


def named(folder):
    return WorkerConfig(engines={"llm": {"model_id": NAME}}, storage={"models_dir": folder})


def test_a_gated_model(tiny_hub, tmp_path):  # noqa: F811
    tiny_hub.token = "not ours"
    assert re.match("problem: .* is gated: accept its terms", said(*storage.check_models(named(tmp_path))))


def test_a_gguf_model(hub, tmp_path):  # noqa: F811
    def found(model):
        config = WorkerConfig(engines={"llm": {"model_id": model}}, storage={"models_dir": tmp_path})
        return said(*storage.check_models(config))

    hub.files = {"tiny-Q8_0.gguf": b"weights"}
    assert re.match("ok: .* with .* to download", found(f"{NAME}:Q8_0"))
    assert re.match("problem: .* has no Q4_0 file", found(f"{NAME}:Q4_0"))
    assert re.match("problem: Cannot read .*gone.gguf", found(str(tmp_path / "gone.gguf")))
    hub.token = "not ours"
    assert re.match("problem: .* is gated", found(f"{NAME}:Q8_0"))
    hub.token = None
    fetch_gguf(f"{NAME}:Q8_0", cache_dir=tmp_path)
    assert found(f"{NAME}:Q8_0") == f"ok: {NAME}:Q8_0 can be read -> None"


def test_a_hub_that_cannot_be_reached(hub):  # noqa: F811
    hub.stop()
    assert re.match("warning: .*Cannot reach .* HF_ENDPOINT", said(*storage.check_models(WorkerConfig())))


@pytest.mark.filterwarnings("ignore:Not enough free disk")
def test_a_full_disk_matters_to_a_model_only_until_it_is_downloaded(tiny_hub, tmp_path, monkeypatch):  # noqa: F811
    fetch_model(NAME, cache_dir=tmp_path / "held")
    usage = shutil.disk_usage(tmp_path)._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    assert [each.status for each in storage.check_disks(named(tmp_path), DataDir(tmp_path))] == [
        "problem"
    ] * 2
    assert re.match(
        "problem: .* needs .*GPU_MODELS_DIR", said(*storage.check_models(named(tmp_path / "new")))
    )
    assert said(*storage.check_models(named(tmp_path / "held"))) == f"ok: {NAME} can be read -> None"


def test_a_folder_that_cannot_be_made(tmp_path):
    (tmp_path / "file").touch()
    assert "cannot be written to" in said(
        *storage.check_disks(named(tmp_path / "file" / "x"), DataDir(tmp_path))
    )
