"""Launching a server: its flags, its log, and that it never outlives us."""

import json
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from gpupool.config import ConfigError
from gpupool.engines import create_llm_engine, get_recommended_backend, list_engines
from gpupool.errors import ModelError
from tests.engines.scripted import Sink, chat, make_task, run
from tests.engines.servers.mock_backend import install
from tests.host.liveness import wait_until_gone

VLLM_KEYS = {
    "tensor_parallel_size": 2,
    "gpu_memory_utilization": 0.5,
    "max_model_len": 100,
    "max_num_seqs": 3,
    "enable_prefix_caching": False,
    "enable_chunked_prefill": False,
    "enforce_eager": True,
    "dtype": "half",
    "extra_args": "--seed 5",
}
SGLANG_KEYS = {
    "tp_size": 2,
    "mem_fraction_static": 0.5,
    "chunked_prefill_size": 128,
    "enable_prefix_caching": False,
    "max_running_requests": 3,
    "context_length": 100,
    "extra_args": ["--random-seed", "5"],
}


@pytest.fixture
def home(tmp_path, monkeypatch):
    """An environment that is the only place to find programs, on a machine with no card."""
    monkeypatch.setenv("MOCK_NOTE", str(tmp_path / "note.json"))
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    for module in ("backend", "launch"):
        monkeypatch.setattr(f"gpupool.engines.servers.{module}.card_bytes", lambda card: None)
    return tmp_path


@pytest.fixture
def launch(home, load, smol):
    def launch(backend, **keys):
        install(home, backend)
        engine = load(backend=backend, model_id=str(smol), **keys)
        note = json.loads((home / "note.json").read_text())
        return engine, " ".join(note["words"]), note

    return launch


def test_vllm_gets_every_key(launch, smol):
    keys = {"quantization": "int8", "kv_cache_gb": 2, "threads": 3, "trust_remote_code": True, "device_id": 1}
    engine, line, note = launch("vllm", vllm=VLLM_KEYS, **keys)
    assert line.startswith(
        f"serve {smol} --served-model-name {smol} --tensor-parallel-size 2 --gpu-memory-utilization 0.5 "
        "--max-model-len 100 --max-num-seqs 3 --no-enable-prefix-caching --no-enable-chunked-prefill "
        "--enforce-eager --dtype half --quantization int8_per_channel_weight_only "
        f"--kv-cache-memory-bytes {2**30} --trust-remote-code --enable-prompt-tokens-details "
        "--seed 5 --host 127.0.0.1 --port "
    )
    env = {"VLLM_NO_USAGE_STATS": "1", "OMP_NUM_THREADS": "3", "CUDA_VISIBLE_DEVICES": "1,2"}
    assert env.items() <= note["env"].items()
    assert note["key"] not in line
    assert run(engine, chat("Hello")).text == "One two three four"
    assert not engine.supports_prefix_caching()


def test_sglang_gets_every_key(launch):
    engine, line, note = launch("sglang", sglang=SGLANG_KEYS, quantization="gptq", dtype="float16")
    assert (
        "--tp-size 2 --mem-fraction-static 0.5 --chunked-prefill-size 128 --disable-radix-cache "
        "--max-running-requests 3 --context-length 100 --dtype float16 --quantization gptq_marlin"
    ) in line
    assert "--random-seed 5 --host 127.0.0.1 --port " in line
    assert note["key"] not in line
    assert not Path(note["words"][note["words"].index("--config") + 1]).exists()
    assert run(engine, chat("Hello")).text == "One two three four"


def test_the_context_and_the_memory_are_held_to_what_there_is(launch):
    quarter = psutil.virtual_memory().total / 4 / 2**30
    _, line, _ = launch("vllm", context=100_000, max_memory_gb=quarter + 1e-6)
    assert (
        "--gpu-memory-utilization 0.25 --max-model-len 8192 --max-num-seqs 256 --enable-prefix-caching"
        in line
    )


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"backend": "vllm", "quantization": "squeezellm"}, "vllm backend has no squeezellm"),
        ({"backend": "sglang", "quantization": "int4"}, "sglang backend has no int4"),
        ({"backend": "sglang", "kv_cache_gb": 1}, "cannot use kv_cache_gb"),
        ({"backend": "vllm", "layers": "0:4"}, "cannot use layers"),
        ({"backend": "llamacpp", "quantization": "int8"}, "GGUF file fixes it"),
        ({"backend": "vllm", "vllm": {"extra_args": "--host=example.test"}}, "may not hold --host"),
    ],
)
def test_a_key_that_cannot_be_honoured_is_refused(launch, keys, cause):
    with pytest.raises(ConfigError, match=cause):
        launch(**keys)


def test_a_port_that_is_taken_is_named(launch, server):
    with pytest.raises(ConfigError, match=f"port {server.server_port}"):
        launch("sglang", sglang={"port": server.server_port})


def test_a_failed_start_shows_the_first_exception_and_the_last_lines(launch):
    with pytest.raises(ModelError) as caught:
        launch("vllm", vllm={"extra_args": ["--fail"]})
    lines = [line.strip() for line in str(caught.value).splitlines()]
    assert lines[:3] == [
        "vLLM did not start. Its last lines:",
        "ValueError: the real cause, with ********",
        "...",
    ]
    assert lines[-2:] == ["line 39", "(exit code 3)"]


def test_unloading_ends_the_server_and_its_helpers(launch):
    engine, _, note = launch("vllm")
    family = list(map(psutil.Process, note["pids"]))
    engine.unload_model()
    engine.wait()
    wait_until_gone(family)


def test_a_server_that_dies_takes_its_engine_down(launch):
    engine, _, note = launch("vllm", vllm={"extra_args": ["--hang"]})
    server, helper = map(psutil.Process, note["pids"])
    engine.submit(task := make_task(), sink := Sink())
    sink.wait_until(lambda: len(sink.events(task)) == 2)
    server.kill()
    assert sink.answer(task).last.code == "engine_crashed"
    with pytest.raises(ModelError, match=r"(?s)vLLM stopped.*ready.*signal 9"):
        engine.wait()
    wait_until_gone([helper])


def test_the_server_dies_with_a_parent_that_is_killed_outright(home, smol):
    keys = {"backend": "vllm", "model_id": str(smol), "executable": str(install(home / "other", "vllm"))}
    code = f"import sys; from gpupool.engines import create_llm_engine as make; make({keys}).load_model()\n"
    code += "print('torch' in sys.modules, flush=True); input()"
    with subprocess.Popen(
        [sys.executable, "-c", code], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as parent:
        assert parent.stdout.readline() == b"False\n"
        family = psutil.Process(parent.pid).children(recursive=True)
        parent.kill()
    assert len(family) == 3
    wait_until_gone(family)


def test_auto_takes_the_best_backend_that_can_run_here(home):
    def chosen(**keys):
        return create_llm_engine({"backend": "auto", **keys}).backend_type

    def release(name):
        (home / "lib" / "python3.12" / "site-packages" / f"{name}.dist-info").mkdir(parents=True)

    assert get_recommended_backend() == "native"
    install(home, "vllm")
    release("vllm-1.0+cpu")
    assert get_recommended_backend() == chosen() == "vllm"
    assert chosen(layers="0:4") == chosen(quantization="int4") == "native"
    install(home, "sglang")
    assert get_recommended_backend() == "sglang"
    assert chosen(executable=str(home / "bin" / "vllm")) == "vllm"
    release("sglang-1.0")
    assert get_recommended_backend() == "vllm"
    listed = list_engines()
    assert listed["llm_vllm_async"] == listed["openai"] == {"available": True, "reason": None}
    assert "built for a graphics card" in listed["sglang"]["reason"]
    assert "no `llama-server` program on PATH" in listed["llamacpp"]["reason"]


@pytest.mark.parametrize("inside", ["", "bin/python", "bin/vllm"])
def test_another_environment_is_named_by_its_folder_or_a_program(home, inside):
    install(home / "other", "vllm")
    assert (
        create_llm_engine({"backend": "auto", "executable": str(home / "other" / inside)}).backend_type
        == "vllm"
    )
