"""`gpupool up` choosing a model, refusing to start, and being stopped at any moment."""

import signal
import socket
import threading

import openai
import pytest

from tests.end_to_end.launch import ENDLESS, after, launch
from tests.hub.mock_hub import NAME, MockHub

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the SDK's word on /v1/completions


def hub_env(hub, folder):
    return {"HF_ENDPOINT": hub.url, "HF_HOME": str(folder / "hf"), "GPU_MODELS_DIR": str(folder / "models")}


def test_it_passes_over_a_model_that_cannot_be_downloaded_and_ctrl_c_ends_a_stream(tmp_path, smol):
    ranked = (
        f"c.RANKED = c.Candidate('a/vast', 1e15), c.Candidate('a/gone', 1), c.Candidate({str(smol)!r}, 1)"
    )
    program = after(f"import gpupool.worker.catalog as c\n{ranked}")
    with MockHub() as hub, launch(tmp_path, env=hub_env(hub, tmp_path), program=program) as up:
        assert up.wait_ready().model == str(smol)
        assert "Passing over a/gone" in up.stderr
        assert "a/vast" not in up.stdout + up.stderr
        with up.sdk.completions.create(model=up.model, stream=True, **ENDLESS) as chunks:
            next(chunks)
            assert up.stop(signal.SIGINT) == 0
            with pytest.raises(openai.APIError, match="shutting down"):
                list(chunks)


def test_killing_it_outright_leaves_no_engine(tmp_path, smol):
    with launch(tmp_path, "--model", smol) as up:
        up.wait_ready()
        with up.sdk.completions.create(model=up.model, stream=True, **ENDLESS) as chunks:
            next(chunks)
            up.stop(signal.SIGKILL)


@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM", "SIGKILL"])
@pytest.mark.parametrize("moment", ["measuring", "loading"])
def test_stopping_it_while_it_starts(tmp_path, smol, moment, name):
    flags = ("--model", smol) if moment == "loading" else ()
    with launch(tmp_path, *flags, env={"HF_HUB_OFFLINE": "1"}) as up:
        up.wait_for(up.children)
        assert up.stop(signal.Signals[name]) == (-signal.SIGKILL if name == "SIGKILL" else 0)
        assert up.stderr == ""


def test_ctrl_c_during_a_download(tmp_path):
    downloading, finished = threading.Event(), threading.Event()

    class SlowHub(MockHub):
        def answer(self, exchange):
            if exchange.command != "GET" or not exchange.path.endswith("model.safetensors"):
                return super().answer(exchange)
            downloading.set()
            return finished.wait(300)

    with SlowHub() as hub, launch(tmp_path, "--model", NAME, env=hub_env(hub, tmp_path)) as up:
        try:
            up.wait_for(downloading.is_set)
            assert up.stop(signal.SIGINT) == 0
        finally:
            finished.set()


def test_a_port_in_use_is_one_line(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = str(taken.getsockname()[1])
        with launch(tmp_path, "--port", port) as up:
            assert f"port {port}" in up.refusal()
            assert "--port" in up.refusal()


def test_a_gated_model_is_one_line(tmp_path):
    with MockHub() as hub:
        hub.token = "not ours"
        with launch(tmp_path, "--model", NAME, env=hub_env(hub, tmp_path)) as up:
            assert "gated" in up.refusal()


def test_a_model_that_is_too_large_is_one_line(tmp_path, smol):
    env = {"GPU_MAX_MEMORY_GB": "0.05", "GPU_ENABLE_CPU_OFFLOAD": "false"}
    with launch(tmp_path, "--model", smol, env=env) as up:
        assert "max_memory_gb" in up.refusal()


@pytest.mark.parametrize("flags", [(), ("--model", "a/b")])
def test_an_install_without_the_worker_extra_is_one_line(tmp_path, flags):
    (tmp_path / "sitecustomize.py").write_text("import sys\nsys.modules['torch'] = None\n")
    with launch(tmp_path, *flags, env={"PYTHONPATH": str(tmp_path)}) as up:
        assert "gpupool[worker]" in up.refusal()
