"""Compiling the Triton kernels with no card."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

KERNELS = {"attend", "merge", "_add_norm", "_rope_store", "_silu_gate", "multiply", "add_splits", "unpack"}
GAMING_SHARED_MEMORY = 99 * 1024


@pytest.mark.parametrize("capability", [86, 90])
def test_every_kernel_compiles_and_fits_a_gaming_card(tmp_path, capability):
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, Path(__file__).with_name("compile_for.py"), str(capability)]
    output = subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True).stdout
    names, shared_bytes, machine_code_bytes = zip(*map(json.loads, output.splitlines()), strict=True)
    assert set(names) == KERNELS
    assert min(machine_code_bytes) > 0
    if capability == 86:
        assert max(shared_bytes) <= GAMING_SHARED_MEMORY
