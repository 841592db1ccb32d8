"""The worker as a service. The managers are stand-ins, and the unit's own command is run by hand."""

import os
import plistlib
import shlex
import shutil
import subprocess
import sys
from xml.etree import ElementTree

import pytest
from msgspec.structs import replace

from gpupool.config.datadir import DataDir
from gpupool.errors import GpupoolError
from gpupool.host import services
from gpupool.worker.identity import keep_identity, read_identity
from tests.end_to_end.launch import after, environment
from tests.end_to_end.pool import MODEL, patched, pool
from tests.host.liveness import wait_until
from tests.install.machine import stand_in

ODD = """/a b/"c" $HOME %h \\ <é> & ;"""
COMMAND = [sys.executable, "-m", "gpupool", ODD]
linux = pytest.mark.skipif(sys.platform != "linux", reason="it needs systemd's way")


@pytest.fixture
def calls(tmp_path, monkeypatch):
    """Gives what the managers were asked. A call that holds $REFUSED fails."""
    script = f"""echo "${{0##*/}} $*" >> {tmp_path}/calls
    case "$*" in *"${{REFUSED:-nothing}}"*) echo No bus >&2; exit 1 ;; esac"""
    for name in ("systemctl", "loginctl"):
        stand_in(tmp_path / "bin", name, script)
    monkeypatch.setenv("PATH", f"{tmp_path}/bin:{os.environ['PATH']}")
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    return lambda: (tmp_path / "calls").read_text().splitlines()


@linux
def test_it_takes_over_keeps_its_settings_and_ends_for_good_when_revoked(tmp_path, calls):
    def service(*words, **env):
        program = after("import os\nos.getuid = lambda: 1000")
        command = [sys.executable, *program, *words, "--data-dir", "data"]
        options = {"cwd": worker.folder, "env": environment(env), "capture_output": True, "text": True}
        return subprocess.run(command, check=True, **options).stdout

    with pool(tmp_path) as it:
        worker = it.add_worker()
        (worker.folder / "config.yaml").write_text("name: kept")
        printed = service("service", "install", "--model", MODEL, GPU_REGION="shed", HF_TOKEN="hf_secret")
        assert worker.process.wait(30) == 0
        assert "at boot" in printed
        (unit,) = (tmp_path / "systemd" / "user").iterdir()
        assert f"systemctl --user enable --now {unit.name}" in calls()
        assert "hf_secret" not in unit.read_text()
        assert (worker.data / "service.json").stat().st_mode & 0o777 == 0o600

        words = shlex.split(unit.read_text().partition("ExecStart=:")[2].splitlines()[0])
        assert words[:4] == [sys.executable, "-P", "-m", "gpupool"]
        command = [sys.executable, *patched("lender", {}, scripted=True), *words[4:]]
        with subprocess.Popen(command, cwd=tmp_path, env=environment()) as started:
            try:
                wait_until(lambda: worker.view["loaded_models"] == [MODEL] and worker.view["name"] == "kept")
                assert worker.view["region"] == "shed"
                it.server.admin.delete(f"/api/v1/workers/{worker.id}").raise_for_status()
                assert started.wait(60) == 0
            finally:
                started.kill()

        identity = read_identity(DataDir(worker.data))
        keep_identity(DataDir(worker.data), replace(identity, token="unknown"))
        assert subprocess.run(command, env=environment(), check=False).returncode == 1  # so it is tried again

        assert "Removed its service" in service("leave")
        assert (calls()[-1], unit.exists()) == (f"systemctl --user disable --now {unit.name}", False)
        assert "`gpupool invite`" in worker.command("service", "install").stderr


@linux
def test_where_lingering_is_refused_it_starts_at_login(calls, monkeypatch):
    monkeypatch.setenv("REFUSED", "enable-linger")
    assert (
        services.systemd_unit("a", COMMAND, 1000).enable().startswith("when you log in. To start it at boot")
    )


@linux
def test_where_systemd_does_not_run_nothing_is_left(calls, monkeypatch):
    monkeypatch.setenv("REFUSED", "daemon-reload")
    unit = services.systemd_unit("a", COMMAND, 1000)
    with pytest.raises(GpupoolError, match="daemon-reload` failed: No bus"):
        unit.enable()
    assert not unit.file.exists()


@linux
@pytest.mark.parametrize("user", [0, 1000])
def test_systemd_reads_the_unit_and_its_command(tmp_path, user):
    if not shutil.which("systemd-analyze"):
        (pytest.fail if os.environ.get("CI") else pytest.skip)(
            "needs systemd-analyze: apt-get install systemd"
        )
    (file := tmp_path / "a.service").write_bytes(services.systemd_unit("a", COMMAND, user).content)
    env = os.environ | {"SYSTEMD_LOG_LEVEL": "debug"}
    done = subprocess.run(["systemd-analyze", "verify", file], env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    read = done.stdout.partition("Command Line: ")[2].splitlines()[0]
    assert subprocess.check_output(f"printf '%s\\n' {read}", shell=True, text=True).splitlines() == COMMAND


def test_launchd_gets_the_command_unchanged():
    assert plistlib.loads(services.launch_agent("a", COMMAND, 501).content)["ProgramArguments"] == COMMAND


def test_the_task_scheduler_gets_the_command_unchanged(tmp_path):
    task = ElementTree.fromstring(services.scheduled_task("a", COMMAND, tmp_path).content)
    assert task.findtext(".//{*}Arguments") == f"--headless {subprocess.list2cmdline(COMMAND)}"
