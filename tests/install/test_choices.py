"""What the installer asks of uv, which is a stand-in here."""

import re
import sys
from pathlib import Path

import pytest

from gpupool.cli.installer import install
from gpupool.errors import GpupoolError
from tests.install.machine import ROOT, Machine, stand_in


@pytest.fixture
def asked(tmp_path, monkeypatch):
    """Installs with these variables, and gives uv's `tool install` command."""
    script = f"""
    case "$1 $2" in
      "tool install") echo "$* index=$UV_DEFAULT_INDEX backend=$UV_TORCH_BACKEND" > {tmp_path}/asked ;;
      "tool dir") echo {tmp_path} ;;
    esac
    [ "$1 $2" != "$FAILS" ]"""
    uv = stand_in(tmp_path, "uv", script)
    for name in ("GPUPOOL_EXTRAS", "GPUPOOL_TORCH", "UV_TORCH_BACKEND", "UV_DEFAULT_INDEX", "UV_INDEX_URL"):
        monkeypatch.delenv(name, raising=False)

    def run(**variables):
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        assert install(str(uv), "git+file:///repository") == tmp_path / "gpupool"
        return (tmp_path / "asked").read_text()

    return run


def test_by_default_every_engine_comes_and_the_driver_picks_torch(asked):
    command = asked()
    assert "--torch-backend auto gpupool[worker,vision,image,whisper,embedding] @ git+file:///repo" in command
    assert "ziglang" not in command


def test_uv_is_given_the_very_python_that_the_script_chose(asked):
    python = Path(re.search(r"--python (\S+)", asked())[1])
    assert python.samefile(sys.executable)
    assert not python.is_relative_to(sys.prefix) or sys.prefix == sys.base_prefix


def test_running_it_again_loses_no_extra(asked, tmp_path):
    (tmp_path / "gpupool").mkdir()
    receipt = '[tool]\nrequirements = [{ name = "gpupool", extras = ["scale", "worker"] }]'
    (tmp_path / "gpupool" / "uv-receipt.toml").write_text(receipt)
    assert "gpupool[worker,vision,image,whisper,embedding,scale] @" in asked()


def test_ziglang_comes_where_no_compiler_works(asked):
    assert "--with ziglang" in asked(CC="false")


def test_a_server_gets_neither_torch_nor_ziglang(asked):
    command = asked(GPUPOOL_EXTRAS="None", CC="false")
    assert " gpupool @ " in command
    assert "torch" not in command
    assert "ziglang" not in command


def test_where_pytorchs_index_gives_nothing_the_package_index_serves_and_it_says_so(asked, capsys):
    command = asked(FAILS="pip install", UV_TORCH_BACKEND="auto", PIP_INDEX_URL="https://mirror.example")
    assert "--torch-backend" not in command
    assert command.endswith("index=https://mirror.example backend=\n")
    assert "package index's is taken" in capsys.readouterr().err


def test_a_build_that_the_owner_names_is_never_replaced(asked):
    assert "--torch-backend cu126" in asked(FAILS="pip install", GPUPOOL_TORCH="CU126")


@pytest.mark.parametrize(
    ("variables", "cause"),
    [({"GPUPOOL_EXTRAS": "worker, wisper"}, "'wisper'"), ({"FAILS": "tool install"}, "UV_DEFAULT_INDEX")],
)
def test_a_failure_names_its_cause(asked, variables, cause):
    with pytest.raises(GpupoolError, match=cause):
        asked(**variables)


def test_the_script_fetches_uv_where_there_is_none_and_leaves_nothing_behind(tmp_path):
    machine = Machine(tmp_path, "mkdir", "cp")
    (machine.bin / "uv").unlink()
    stand_in(machine.bin, "curl", "exit 6")
    assert "Cannot fetch uv" in machine.run(f"sh {ROOT}/install.sh").stderr

    uv = stand_in(tmp_path, "fetched", 'echo "the fetched uv was asked for a $1" >&2; exit 1')
    its_installer = f'mkdir -p "$UV_UNMANAGED_INSTALL" && cp {uv} "$UV_UNMANAGED_INSTALL/uv"'
    stand_in(machine.bin, "curl", f"while [ $1 != -o ]; do shift; done; echo '{its_installer}' > $2")
    done = machine.run(f"sh {ROOT}/install.sh")
    assert (done.returncode, list(machine.temporary.iterdir())) == (1, [])
    assert "the fetched uv was asked for a venv" in done.stderr


def test_a_piped_script_with_no_source_says_so(tmp_path):
    assert "GPUPOOL_SOURCE" in Machine(tmp_path).run(f"cat {ROOT}/install.sh | sh -s -- up").stderr
