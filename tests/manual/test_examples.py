"""The manual's examples, as they are written, on a real pool. Only the server's port differs."""

import json
import os
import subprocess
import sysconfig

import pytest

from tests.end_to_end.forking import forking
from tests.end_to_end.launch import environment
from tests.end_to_end.pool import pool
from tests.manual.pages import examples, run

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
BRIEF = {"engines": {"llm": {"max_new_tokens": 48, "temperature": 0}}}


@pytest.fixture(scope="module")
def it(tmp_path_factory):
    with forking() as engine, pool(folder := tmp_path_factory.mktemp("manual"), silence=60) as it:
        (file := folder / "brief.yaml").write_text(json.dumps(BRIEF))
        flags = ["--config", file, "--server", it.server.root, "--join", it.invite()["token"]]
        it.add_worker(model=MODEL, flags=flags, engine=engine)
        yield it


@pytest.fixture
def written(it, tmp_path, monkeypatch):
    """A page's examples in one language. The current folder holds the batch file of the jobs page."""
    monkeypatch.chdir(tmp_path)
    for name in ("requests.jsonl", "questions.jsonl"):
        (tmp_path / name).write_text(examples("docs/jobs.md", "json")[0].replace("MODEL", MODEL))
    return lambda page, language: [
        each.replace("http://127.0.0.1:8000", it.server.root) for each in examples(page, language)
    ]


@pytest.fixture
def shell(it):
    path = os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]])
    env = {
        "GPUPOOL_URL": it.server.root,
        "GPUPOOL_API_KEY": it.server.key,
        "GPUPOOL_ADMIN_KEY": it.server.key,
    }
    env = environment(env | {"PATH": path, "no_proxy": "*"})
    return lambda script: subprocess.check_output(["sh", "-ec", script], env=env, text=True, timeout=120)


def test_the_readmes_chat(written, shell):
    (chat,) = [each for each in written("README.md", "sh") if each.startswith("gpupool chat")]
    assert "blue" in shell(chat)


def test_curl_for_a_chat_a_job_a_key_and_its_usage(written, shell):
    assert json.loads(shell(written("docs/api.md", "sh")[0]))["choices"][0]["message"]["content"]
    assert json.loads(shell(written("docs/jobs.md", "sh")[0]))["status"] == "completed"
    key, usage = map(shell, written("docs/keys.md", "sh"))
    assert json.loads(key)["requests_per_minute"] == 60
    assert "worker_name" in usage.splitlines()[0]


def test_a_batch_by_commands_and_by_openais_sdk(it, written, shell, tmp_path, capsys):
    (commands,) = [each for each in written("docs/commands.md", "sh") if "batch submit" in each]
    shell(commands)
    assert json.loads((tmp_path / "answers.jsonl").read_text())["response"]["status_code"] == 200
    run(*written("docs/jobs.md", "python"), client=it.server.sdk)
    assert json.loads(capsys.readouterr().out)["custom_id"] == "a"


def test_schemas_and_tools(it, written):
    left = run(*written("docs/tools.md", "python"), key=it.server.key, model=MODEL)
    assert left["call"].function.name == "get_weather"


def test_responses_and_messages(it, written, capsys):
    for example in written("docs/chat-protocols.md", "python"):
        run(example, key=it.server.key, model=MODEL)
        assert "Hello" in capsys.readouterr().out


def test_the_caches_tiers(capsys):
    run(*examples("docs/cache.md", "python"))
    assert "tensor(1.)" in capsys.readouterr().out
