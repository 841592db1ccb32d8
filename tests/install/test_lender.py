"""A machine with no gpupool runs an invite's line, with the real uv, and later updates itself.

To be quick it takes no torch, and its worker is attached to a mock of another server.
"""

import json
import re

import pytest

from tests.end_to_end.pool import pool
from tests.engines.servers.mock_backend import MODEL, MockBackend
from tests.host.liveness import wait_until
from tests.install.machine import ROOT, Machine, opt_in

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


@pytest.fixture(params=["linux", pytest.param("windows", marks=opt_in)])
def attempt(request, tmp_path):
    """What an invite's line says as it fails, perhaps after a change to it. It must leave nothing."""

    def run(invite, old="", new=""):
        line = invite["commands"][request.param].replace(old, new)
        said = machine.run(machine.in_powershell(line) if request.param == "windows" else line).stderr
        assert not [*tmp_path.glob(".local/bin/*"), *machine.temporary.glob("*/*")]
        return said

    machine = Machine(tmp_path)
    return run


def test_an_invite_that_was_withdrawn_says_so(it, attempt):
    made = it.invite()
    it.server.admin.delete(f"/api/v1/workers/{made['worker_id']}").raise_for_status()
    assert "This invite has expired" in attempt(made)


def test_the_script_and_the_package_come_only_from_the_pinned_key(it, attempt):
    made, other = it.invite(), "A" * 43
    of_script = re.search(r"sha256//[\w+/]+", made["commands"]["linux"])[0]
    assert "does not match pinned public key" in attempt(made, of_script, f"sha256//{other}")
    assert "does not match pinned public key" in attempt(made, made["token"][-44:], f".{other}")
