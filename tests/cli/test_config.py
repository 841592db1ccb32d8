"""`gpupool config show`."""

import json
import os
import re
import subprocess
import sys

import pytest

from gpupool.config import WorkerConfig
from gpupool.config.datadir import DataDir
from gpupool.worker.identity import Identity, keep_identity

FILE = """\
name: "[red]a\\e[2J\\nb"
region: null
direct: {api_key: hunter2}
gpu: {enable_cpu_offload: false}
load_control: {working_hours_start: 22, working_hours_end: "6:30"}
engines:
  llm:
    - {model_id: org/a, kv_ram_gb: 1}
    - model_id: org/b
      api_key: hunter2
      server_url: http://me:hunter2@backend.test/v1
      vllm: {extra_args: [--api-key, hunter2]}
  whisper:
    - model_id: org/ears
"""


@pytest.fixture
def show(tmp_path):
    def show(*flags, **variables):
        command = [sys.executable, "-m", "gpupool", "config", "show", "--data-dir", "data", *flags]
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("GPU_")}
        return subprocess.run(
            command, cwd=tmp_path, env=inherited | variables, capture_output=True, text=True
        )

    (tmp_path / "config.yaml").write_text(FILE)
    (tmp_path / ".env").write_text("GPU_CITY=Bergen\nHF_TOKEN=hunter2")
    keep_identity(DataDir(tmp_path / "data"), Identity("w-1", "hunter2", "https://pool.test"))
    return show


def test_the_table_gives_each_value_and_its_source(show):
    done = show(GPU_LLM_MODEL="org/c")
    rows = {key: tuple(rest) for key, *rest in (re.split(" {2,}", line) for line in done.stdout.splitlines())}
    assert rows["name"] == (r'"[red]a\u001b[2J\nb"', "config.yaml, line 1")
    assert rows["region"] == ("asia-east", "default")
    assert rows["city"] == ("Bergen", "GPU_CITY in .env")
    assert rows["server.url"] == ("https://pool.test", "enrolment")
    assert rows["token"] == ("********", "enrolment")
    assert rows["engines.llm[0].model_id"] == ("org/c", "GPU_LLM_MODEL in the environment")
    assert rows["engines.llm[1].model_id"] == ("org/b", "config.yaml, line 9")
    assert rows["engines.llm[0].enable_cpu_offload"] == ("false", "config.yaml, line 4")
    assert rows["engines.whisper.model_id"] == ("org/ears", "config.yaml, line 14")
    assert rows["peer.port"] == ("null", "default")
    assert "hunter2" not in done.stdout + done.stderr
    assert "kv_ram_gb" not in done.stderr


def test_json_is_shaped_like_the_file(show):
    done = show("--json")
    keys = json.loads(done.stdout)
    assert "hunter2" not in done.stdout
    assert (keys["worker_id"], keys["supported_types"]) == ("w-1", ["llm", "whisper"])
    assert [keys["load_control"][f"working_hours_{edge}"] for edge in ("start", "end")] == [22, "06:30"]
    assert keys["engines"]["whisper"]["model_id"] == "org/ears"
    assert keys["engines"]["llm"][1]["server_url"] == "http://********@backend.test/v1"
    assert WorkerConfig.parse(keys).engines.llm[0].enable_cpu_offload is False


def test_a_mistake_is_one_line(show):
    done = show("--config", "missing.yaml")
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (1, "", 1)
    assert "missing.yaml" in done.stderr
