"""A machine with no gpupool runs an invite's line, with the real uv, and later updates itself.

To be quick it takes no torch, and its worker is attached to a mock of another server.
"""

import json
import re

import pytest

from tests.end_to_end.pool import pool
from tests.engines.servers.mock_backend import MODEL, MockBackend
from tests.host.liveness import wait_until
from tests.install.machine import ROOT, Machine

READY = "The worker is ready"


@pytest.fixture(scope="module")
def it(tmp_path_factory):
    with pool(tmp_path_factory.mktemp("pool"), "--tls", "auto") as it:
        yield it


def test_the_line_installs_and_joins_and_update_brings_the_servers_code(it, tmp_path):
    machine = Machine(tmp_path / "Zoë's home", GPUPOOL_EXTRAS="none")
    line = it.command("invite").stdout
    errors = (ROOT / "src" / "gpupool" / "errors.py").read_text()
    with MockBackend() as backend:
        llm = {"model_id": MODEL, "backend": "openai", "server_url": backend.url}
        (machine.home / "config.yaml").write_text(json.dumps({"name": "friend", "engines": {"llm": llm}}))
        with machine.running(line, READY):
            wait_until(lambda: it.server.sdk.models.list().data)
            question = [{"role": "user", "content": "Hello"}]
            reply = it.server.sdk.chat.completions.create(model=MODEL, messages=question)
            assert reply.gpupool["route"] == ["friend"]
            assert not list(machine.temporary.glob("tmp*"))
            assert not (machine.packages / "torch").exists()
            assert "is the server's version already" in machine.output("gpupool update")

            (stale := machine.packages / "gpupool" / "errors.py").unlink()  # it is a link into uv's cache
            stale.write_text(errors + "\nOLD = True\n")
            assert "Stop it with Ctrl-C" in machine.run("gpupool update").stderr
    assert re.match(r"Updated gpupool from \S+ \(\w+\) to", machine.output("gpupool update"))
    assert stale.read_text() == errors


def test_an_invite_that_was_withdrawn_says_so_and_installs_nothing(it, tmp_path):
    machine, made = Machine(tmp_path), it.invite()
    it.server.admin.delete(f"/api/v1/workers/{made['worker_id']}").raise_for_status()
    done = machine.run(made["commands"]["linux"])
    assert (done.returncode, done.stderr[:30]) == (1, "error: This invite has expired")
    assert not (tmp_path / ".local").exists()


def test_the_script_and_the_package_come_only_from_the_pinned_key(it, tmp_path):
    machine, made = Machine(tmp_path), it.invite()
    line, pin = made["commands"]["linux"], made["token"].partition(".")[2]
    for altered in (
        re.sub(r"sha256//\S+", f"sha256//{'A' * 43}=", line),
        line.replace(f".{pin}", "." + "A" * 43),
    ):
        assert "does not match pinned public key" in machine.run(altered).stderr
    assert not (tmp_path / ".local").exists()
