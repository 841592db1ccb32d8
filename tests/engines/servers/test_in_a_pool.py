"""Other servers behind a real pool. Ollama runs only if GPUPOOL_TEST_OLLAMA names its program."""

import json
import os
import socket
import subprocess
from contextlib import suppress

import httpx2
import openai
import psutil
import pytest

from tests.end_to_end.pool import pool
from tests.engines.servers.mock_backend import MODEL, MockBackend
from tests.host.liveness import wait_until, wait_until_gone

FRANCE = [{"role": "user", "content": "What is the capital of France?"}]


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    with pool(tmp_path_factory.mktemp("pool")) as shared:
        yield shared


def add_worker(shared, name, *engines):
    config = shared.folder / f"{name}.yaml"
    config.write_text(json.dumps({"engines": {"llm": engines}}))
    flags = ["--config", config, "--server", shared.server.root, "--join", shared.invite()["token"]]
    return shared.add_worker(name, model=engines[0]["model_id"], flags=flags)


def check_chat(sdk, model, prompt_tokens=37):
    question = {"model": model, "messages": FRANCE, "temperature": 0, "max_tokens": 7}
    reply = sdk.chat.completions.create(**question)
    assert reply.choices[0].message.content == "The capital of France is Paris."
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (prompt_tokens, 7)
    chunks = list(sdk.chat.completions.create(**question, stop=" is", stream=True))
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == "The capital of France"
    assert chunks[-1].choices[0].finish_reason == "stop"


def test_llama_cpp_serves_a_chat_survives_its_crash_and_dies_with_the_worker(shared, llama_server, smol_gguf):
    worker = add_worker(shared, "gguf", {"model_id": str(smol_gguf), "alias": "smol", "threads": 1})
    sdk = shared.server.sdk
    check_chat(sdk, "smol")

    story = {"model": "smol", "prompt": "1, 2, 3, 4,", "temperature": 0, "max_tokens": 60}
    whole = sdk.completions.create(**story).choices[0].text
    (server,) = (child for child in worker.children() if child.name() == "llama-server")
    stream = sdk.completions.create(**story, stream=True)
    first = next(stream)
    server.kill()
    chunks = [first, *stream]
    assert "".join(chunk.choices[0].text for chunk in chunks) == whole
    assert chunks[-1].gpupool["recoveries"] == 1
    assert "llama.cpp stopped. Its last lines:" in worker.stderr

    family = worker.children()
    assert "llama-server" in [child.name() for child in family]
    worker.kill()
    wait_until_gone(family)


def test_a_broken_stream_goes_on_from_its_ids_or_ends_in_an_error(shared):
    def text(model, pieces):
        server.fault = 2, "cut"
        for chunk in sdk.chat.completions.create(model=model, messages=FRANCE, stream=True):
            pieces.append(chunk.choices[0].delta.content or "")
        return "".join(pieces)

    with MockBackend() as server:
        keys, sdk = {"model_id": MODEL, "server_url": server.url}, shared.server.sdk
        add_worker(shared, "ids", keys | {"backend": "sglang", "alias": "ids"})
        add_worker(shared, "plain", keys | {"alias": "plain", "images": True})
        assert text("ids", []) == "One two three four"
        with pytest.raises(openai.APIError, match="broke"):
            text("plain", pieces := [])
        assert "".join(pieces) == "One two"

        picture = {"type": "image_url", "image_url": {"url": "data:image/png;base64,iVBORw=="}}
        reply = sdk.chat.completions.create(model="plain", messages=[{"role": "user", "content": [picture]}])
        assert server.bodies("/v1/chat/completions")[-1]["messages"][0]["content"] == [picture]
        assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (3, 4)


def test_ollama_is_attached_to(shared, request, tmp_path):
    if not (program := os.environ.get("GPUPOOL_TEST_OLLAMA")):
        pytest.skip("set GPUPOOL_TEST_OLLAMA to the path of an `ollama` program")
    (tmp_path / "Modelfile").write_text(
        f"FROM {request.getfixturevalue('smol_gguf')}\nPARAMETER num_thread 1\n"
    )
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    env = os.environ | {"HOME": str(tmp_path), "OLLAMA_HOST": address, "OLLAMA_NO_CLOUD": "1"}

    def listens():
        with suppress(httpx2.TransportError):
            return httpx2.get(f"http://{address}", trust_env=False)

    ollama = psutil.Popen([program, "serve"], env=env)
    try:
        wait_until(listens)
        subprocess.run([program, "create", "small"], cwd=tmp_path, env=env, check=True)
        add_worker(shared, "ollama", {"model_id": "small", "server_url": f"http://{address}/v1"})
        check_chat(shared.server.sdk, "small", 16)  # its own template adds no system prompt
    finally:
        for process in (*ollama.children(recursive=True), ollama):
            process.kill()
        ollama.wait()
