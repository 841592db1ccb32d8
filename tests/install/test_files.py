"""The scripts and the Docker files, as far as they can be checked with no Docker engine."""

import json
import os
import re
import subprocess

import pytest
import yaml

from tests.install.machine import ROOT, opt_in
from tests.manual.pages import text
from tests.manual.test_pages import parse

DOCKERFILES = ["docker/server.Dockerfile", "docker/worker.Dockerfile"]
SETTINGS = dict.fromkeys(["PUBLIC_URL", "GPUPOOL_ADMIN_KEY", "POSTGRES_PASSWORD", "NATS_TOKEN"], "given")


def test_gpupool_takes_the_containers_commands(monkeypatch):
    server, worker = (json.loads(re.search("^CMD (.*)", text(file), re.M)[1]) for file in DOCKERFILES)
    assert parse(server)["host"] == "0.0.0.0"
    assert "join" in parse(worker)
    service = yaml.safe_load(text("docker/compose.yaml"))["services"]["replica-2"]
    for name, value in service["environment"].items():
        monkeypatch.setenv(name, value)
    replica = parse(service["command"])
    assert replica["database_url"].startswith("postgresql://")
    assert replica["nats_url"].startswith("nats://")


def test_powershells_script_is_ascii_which_every_code_page_reads_alike():
    assert text("install.ps1").isascii()


@opt_in
@pytest.mark.parametrize(
    "command", [["shellcheck", "install.sh"], *(["dockerfile-utils", "lint", file] for file in DOCKERFILES)]
)
def test_linters_pass(command):
    subprocess.run(command, cwd=ROOT, check=True)


@opt_in
def test_compose_reads_its_file_and_publishes_only_nginx():
    command = ["docker-compose", "--file", ROOT / "docker" / "compose.yaml", "config", "--format", "json"]
    services = json.loads(subprocess.check_output(command, env=os.environ | SETTINGS))["services"]
    assert [name for name, service in services.items() if service.get("ports")] == ["nginx"]
    assert "--public-url=given" in services["replica-2"]["command"]
