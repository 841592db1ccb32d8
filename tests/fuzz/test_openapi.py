"""Schemathesis on the server's own OpenAPI document: no 500, no hang, and every error in its stated shape.

GPUPOOL_TEST_FUZZ=EXAMPLES:SEED makes a long run on PostgreSQL, with every boundary and chains of requests.
"""

import os
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path

import pytest

from tests.end_to_end.launch import environment, launch
from tests.end_to_end.pool import MODEL, patched
from tests.hub.mock_hub import MockHub
from tests.services import Postgres

HERE = Path(__file__).parent
LONG = os.environ.get("GPUPOOL_TEST_FUZZ")


def fuzz(server, folder):
    examples, seed = (LONG or "4:1").split(":")
    command = [
        *(sys.executable, "-m", "schemathesis.cli", "--config-file", HERE / "schemathesis.toml", "run"),
        *(f"{server.root}/openapi.json", "--header", f"Authorization: Bearer {server.key}"),
        *("--max-examples", examples, "--seed", seed),
        *("--phases", "coverage,fuzzing,stateful" if LONG else "fuzzing"),
    ]
    settings = environment({"SCHEMATHESIS_HOOKS": str(HERE / "hooks.py"), "no_proxy": "*"})
    return subprocess.run(command, cwd=folder, env=settings)


@pytest.mark.timeout(0 if LONG else 600)
def test_no_request_breaks_the_server(tmp_path):
    engine = (sys.executable, "-m", "tests.fuzz.brief_engine")
    paths = os.pathsep.join([str(HERE.parents[1]), os.environ.get("PYTHONPATH", "")])
    # Any text may be taken for a model's id.
    with MockHub() as hub, Postgres() if LONG else nullcontext() as postgres:
        settings = {"HF_ENDPOINT": hub.url, "HF_HOME": "hf", "SCRIPTED_FOLDER": ".", "PYTHONPATH": paths}
        settings |= {"GPUPOOL_DATABASE_URL": postgres.new_database()} if postgres else {}
        program = patched("local_pool", {}, engine)
        with launch(tmp_path / "up", "--model", MODEL, env=settings, program=program) as up:
            run = fuzz(up.wait_ready(), tmp_path)
            assert run.returncode == 0, up.stderr[-5000:]
            assert "Traceback" not in up.stderr
            assert "submitted" in (up.folder / "journal").read_text()
            assert up.sdk.completions.create(model=MODEL, prompt="hi").choices[0].text == "0"
