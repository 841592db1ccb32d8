"""Whole installs, torch and all, each of which must chat on the tuned path. They take minutes."""

import json
import shutil
import subprocess

import pytest

from tests.install.machine import COMPILER, ROOT, Machine, opt_in, stand_in

pytestmark = [opt_in, pytest.mark.timeout(1800)]

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
UP = f"up --port 0 --tls auto --model {MODEL}"


@pytest.fixture
def machines(tmp_path):
    yield lambda name, *programs: Machine(tmp_path / name, *programs, GPU_WORKER_NAME=name)
    shutil.rmtree(tmp_path)


def assert_it_chats_on_tuned_kernels(admin, name):
    assert "Paris" in admin.output("gpupool chat What is the capital of France?")
    (worker,) = [
        each for each in json.loads(admin.output("gpupool status --json"))["workers"] if each["engines"]
    ]
    assert (worker["name"], worker["engines"][0]["kernels"]) == (name, "tuned")


def assert_it_hands_itself_on(admin, lender, system="linux"):
    admin.output("gpupool pause")
    line = admin.output(f"gpupool invite --os {system}")
    if system == "windows":
        line = lender.in_powershell(line)
    with lender.running(line, "The worker is ready"):
        assert_it_chats_on_tuned_kernels(admin, "lender")
        assert "another version" not in lender.output("gpupool doctor")


def test_from_a_wheel_and_then_by_its_invite_with_no_compiler(machines):
    admin, lender = machines("admin", *COMPILER), machines("lender")
    subprocess.run([admin.bin / "uv", "build", "--quiet", "--out-dir", admin.home, ROOT], check=True)
    (wheel,) = admin.home.glob("*.whl")  # which uv builds from the sdist
    with admin.running(f"cat {ROOT}/install.sh | sh -s -- {UP}", "\ncurl ", GPUPOOL_SOURCE=wheel.name):
        assert_it_chats_on_tuned_kernels(admin, "admin")
        assert_it_hands_itself_on(admin, lender)
    assert [(each.packages / "ziglang").exists() for each in (admin, lender)] == [False, True]


def test_from_git_and_then_by_its_invite_in_powershell(machines):
    """It installs the last commit."""
    admin, lender = machines("admin", "git", *COMPILER), machines("lender", *COMPILER)
    source = f"git+{ROOT.as_uri()}"
    with admin.running(f"cat {ROOT}/install.sh | sh -s -- {UP}", "\ncurl ", GPUPOOL_SOURCE=source):
        assert_it_chats_on_tuned_kernels(admin, "admin")
        assert_it_hands_itself_on(admin, lender, "windows")


def test_from_a_clone_with_no_uv_where_only_the_package_index_can_be_reached(machines):
    admin = machines("admin", *COMPILER)
    (admin.bin / "uv").unlink()
    stand_in(admin.bin, "curl", "exit 6")
    (admin.bin / "python3").symlink_to(f"{admin.env['UV_PYTHON']}/bin/python3")
    with admin.running(f"sh {ROOT}/install.sh {UP}", "\ncurl "):
        assert_it_chats_on_tuned_kernels(admin, "admin")
